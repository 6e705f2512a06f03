"""RocketKV's rules in NumPy, one head and one token at a time."""

import jax.numpy as jnp
import numpy as np

from tests.sparse.served import attention, softmax


def kept_of_prompt(params, queries, keys):
    """`queries` are one KV head's, `[tokens, group, dim]`."""
    early = len(keys) - params.window_size
    if len(keys) <= params.prompt_budget:
        return list(range(len(keys)))
    logits = queries[early:].astype(float) @ keys[:early].T / keys.shape[1] ** 0.5
    votes, width = softmax(logits).sum(axis=(0, 1)), params.kernel_size
    pooled = [votes[max(i - width // 2, 0) : i + (width + 1) // 2].max() for i in range(early)]
    best = sorted(range(early), key=lambda i: -pooled[i])
    return [*sorted(best[: params.prompt_budget - params.window_size]), *range(early, len(keys))]


def numbers_of(name):
    """Every finite value of a format, in order."""
    dtype = jnp.dtype(name)
    values = np.arange(256**dtype.itemsize).astype(f"u{dtype.itemsize}").view(dtype)
    values = values.astype(np.float32)
    return np.sort(values[np.isfinite(values)])


NUMBERS = {name: numbers_of(name) for name in ("float8_e5m2", "bfloat16")}


def chosen_pages(params, page_size, query, keys):
    """`query` is one KV head's, `[group, dim]`, and `keys` are those that it has kept."""
    numbers, size, dim = NUMBERS[params.kt_cache_dtype], params.page_size, keys.shape[1]
    blocks = [keys[i : i + size] for i in range(0, len(keys), size)]
    low = numbers[numbers.searchsorted([b.min(axis=0) for b in blocks], side="right") - 1]
    high = numbers[numbers.searchsorted([b.max(axis=0) for b in blocks], side="left")]
    query = query.astype(float)
    query[:, np.argsort(-abs(query).sum(axis=0), kind="stable")[params.topr :]] = 0
    scores = softmax(query @ np.where(query.sum(axis=0) > 0, high, low).T / dim**0.5).mean(axis=0)
    best = np.argsort(-scores, kind="stable")[: params.topk]
    return {*(best * size // page_size).tolist(), (len(keys) - 1) // page_size}


def rocket(spec, q, k, v, prompt, position, *, selects=True):
    """The output of the token at `position`."""
    if position < prompt:
        return attention(q[position], k, v, [range(position + 1)] * k.shape[1])
    grouped, lists = q.reshape(len(q), k.shape[1], -1, q.shape[2]), []
    for head in range(k.shape[1]):
        kept = kept_of_prompt(spec.sparse, grouped[:prompt, head], k[:prompt, head])
        kept += range(prompt, position + 1)
        pages = chosen_pages(spec.sparse, spec.page_size, grouped[position, head], k[kept, head])
        lists.append([x for i, x in enumerate(kept) if not selects or i // spec.page_size in pages])
    return attention(q[position], k, v, lists)

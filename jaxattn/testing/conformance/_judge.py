"""Attention in NumPy and float64, written from its definition, and the comparison with it."""

import math
from typing import Any, NamedTuple

import chex
import jax.numpy as jnp
import numpy as np

import jaxattn as ja


class Inputs(NamedTuple):
    """The positional arguments of `paged_attention`."""

    q: Any
    k_pages: Any
    v_pages: Any
    page_table: Any
    kv_lens: Any
    q_starts: Any


class Errors(NamedTuple):
    """The largest errors against float64, each as a fraction of what is allowed."""

    out: float
    lse: float


def attention(
    given: Inputs,
    *,
    mask: Any,
    scale: float | None = None,
    soft_cap: float | None = None,
    sinks: Any = None,
    bias: Any = None,
    v_dim: int | None = None,
    allowed: np.ndarray | None = None,
    plain: bool = False,
) -> tuple[np.ndarray, np.ndarray]:
    """Paged attention and its log-sum-exp.

    `allowed` is bool `[tokens, kv_heads, keys]`: what a sparse method keeps of the visible keys.
    The function of a `CustomMask` or a `CustomScore` is called on whole NumPy arrays.

    With `plain`, it is computed as an ordinary implementation would: in float32, with dequantized
    int8 pages, the weights and the output rounded to the queries' dtype.
    """
    q, table, kv_lens, q_starts = map(np.asarray, (given.q, *given[3:]))
    work = np.float32 if plain else np.float64
    rounded = q.dtype if plain else work
    k_pages = _numbers(given.k_pages, rounded)
    v_pages = k_pages[..., :v_dim] if given.v_pages is None else _numbers(given.v_pages, rounded)
    (tokens, heads, dim), (_, kv_heads, page_size, _) = q.shape, v_pages.shape
    sinks = np.full(heads, -np.inf, work) if sinks is None else np.asarray(sinks, work)
    out, lse = np.zeros((tokens, heads, v_pages.shape[3])), np.full((tokens, heads), -np.inf)
    for seq, kv_len in enumerate(kv_lens):
        lse[q_starts[seq] : q_starts[seq + 1]] = sinks
        visible, distance = look(mask, seq, range(q_starts[seq], q_starts[seq + 1]), kv_len)
        rows, keys = np.flatnonzero(visible.any(axis=1)), np.flatnonzero(visible.any(axis=0))
        if not len(rows):
            continue
        q_pos = -distance[rows, :1]
        visible, distance = (x[np.ix_(rows, keys)] for x in (visible, distance))
        rows += q_starts[seq]
        for head in range(heads):
            slots = table[seq, keys // page_size], head // (heads // kv_heads), keys % page_size
            logits = q[rows, head].astype(work) @ k_pages[slots].astype(work).T
            logits *= dim**-0.5 if scale is None else scale
            if soft_cap is not None:
                logits = soft_cap * np.tanh(logits / soft_cap)
            place = seq, head, q_pos, q_pos + distance
            if isinstance(bias, ja.CustomScore):
                logits = bias.fn(logits, *place, *map(np.asarray, bias.args)).astype(work)
            elif bias is not None:
                logits += _bias(bias, head, distance).astype(work)
            kept = True if allowed is None else allowed[rows, slots[1]][:, keys]
            if isinstance(mask, ja.CustomMask):
                kept = kept & mask.fn(*place, *map(np.asarray, mask.args))
            logits = np.where(visible & kept, logits, -np.inf)
            peak = np.maximum(logits.max(axis=1, keepdims=True), sinks[head])
            peak = np.maximum(peak, np.finfo(work).min)
            total = np.exp(logits - peak).sum(axis=1, keepdims=True) + np.exp(sinks[head] - peak)
            weights = (np.exp(logits - peak) / np.maximum(total, 1)).astype(rounded).astype(work)
            out[rows, head] = (weights @ v_pages[slots].astype(work)).astype(rounded)
            own_lse = np.where(total > 0, peak + np.log(np.maximum(total, 1)), -np.inf)
            lse[rows, head] = own_lse[:, 0]
    return out, lse


def compare(result: tuple[Any, Any], given: Inputs, **options: Any) -> Errors:
    """Asserts that `(out, lse)` is right, to twice the error of a plain implementation.

    A few roundings are allowed on top, since that error can be near 0 by luck. `options` are
    those of `attention`.
    """
    exact = attention(given, **options)
    plain = attention(given, plain=True, **options)
    chex.assert_type(list(result), [given.q.dtype, jnp.float32])
    chex.assert_trees_all_equal_shapes(tuple(result), exact)
    out, lse = (np.asarray(x).astype(np.float64) for x in result)
    sees = np.isfinite(exact[1])
    np.testing.assert_array_equal(out[~sees], 0, "A row that sees no key must be 0.")
    np.testing.assert_array_equal(lse[~sees], -np.inf, "A row that sees no key has an LSE of -inf.")

    fractions = []
    for name, got, want, usual in zip(Errors._fields, (out, lse), exact, plain, strict=True):
        got, want, usual = got[sees], want[sees], usual[sees]
        size = np.abs(want).max(initial=1e-3)
        if name == "lse":  # A capped logit is rounded as a fraction of the cap.
            size = max(size, options.get("soft_cap") or 0)
        rounding = jnp.finfo(given.q.dtype).eps / 4 if name == "out" else 0
        slack = size * max(float(rounding), 8 * float(np.finfo(np.float32).eps))
        allowed = 2 * np.abs(usual - want).max(initial=0) + slack
        error = np.abs(got - want).max(initial=0)
        if not error <= allowed:
            raise AssertionError(f"{name} is off by {error:.3g}; {allowed:.3g} is allowed.")
        fractions.append(float(error / allowed))
    return Errors(*fractions)


def look(mask: Any, seq: int, rows: range, kv_len: int) -> tuple[np.ndarray, np.ndarray]:
    """For a sequence's rows of `q` and each of its keys: is it visible, and how far ahead."""
    count, cached = len(rows), kv_len - len(rows)
    index = np.arange(min(cached, 0), kv_len)  # More queries than keys begin before key 0.
    position, new = index.copy(), slice(len(index) - count, None)
    visible = index <= index[new, None]
    if isinstance(mask, ja.Full) or not getattr(mask, "causal", True):
        visible[:] = True
    elif isinstance(mask, ja.Cached):
        visible[:, new] = False
    elif isinstance(mask, ja.ImageSpans):
        ids = np.asarray(mask.ids)[rows]
        run = np.cumsum(np.diff(ids, prepend=0) != 0)
        visible[:, new] |= (run == run[:, None]) & (ids > 0)
    elif isinstance(mask, ja.Tree) and count <= mask.visible.shape[-1]:
        matrix = np.asarray(mask.visible)
        visible[:, new] = (matrix if matrix.ndim == 2 else matrix[seq])[:count, :count]
        position[new] = cached + visible[:, new].sum(axis=1) - 1

    own = position[new, None]
    if getattr(mask, "window", None):
        visible &= position > own - mask.window
    if getattr(mask, "chunk", None):
        visible &= position >= own // mask.chunk * mask.chunk
    return visible[:, index >= 0], (position - own)[:, index >= 0]


def _numbers(pages: Any, rounded: Any) -> np.ndarray:
    if not isinstance(pages, ja.Quantized):
        return np.asarray(pages)
    values, scale = np.asarray(pages.values), np.asarray(pages.scale, np.float64)
    if values.dtype == np.int8:
        return (values * scale).astype(rounded)
    if pages.block_scales is not None:
        codes = np.stack([values & 15, values >> 4], axis=4).reshape(pages.shape)
        steps = np.asarray(pages.block_scales).view(jnp.float8_e4m3fn).repeat(16, axis=3)
        scale = steps.astype(np.float64) * scale.reshape(-1, 1, 1)
        return codes.view(jnp.float4_e2m1fn).astype(np.float64) * scale
    return values.view(jnp.float8_e4m3fn).astype(np.float64) * scale.reshape(-1, 1, 1)


def _bias(bias: Any, head: int, distance: np.ndarray) -> np.ndarray:
    if isinstance(bias, ja.Alibi):
        return np.asarray(bias.slopes, np.float64)[head] * distance
    return np.asarray(bias.table, np.float64)[head, relative_buckets(bias, distance)]


def relative_buckets(bias: ja.RelativeBias, distance: np.ndarray) -> np.ndarray:
    count = bias.table.shape[1] // (1 + bias.bidirectional)

    def bucket(ahead: int) -> int:
        far, exact = abs(ahead) if bias.bidirectional else max(-ahead, 0), count // 2
        if far >= exact:
            growth = math.log2(far / exact) / math.log2(bias.max_distance / exact)
            far = min(exact + int(growth * (count - exact)), count - 1)
        return far + count * (bias.bidirectional and ahead > 0)

    distinct, where = np.unique(distance, return_inverse=True)
    return np.array([bucket(int(ahead)) for ahead in distinct])[where].reshape(distance.shape)

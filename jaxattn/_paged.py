"""Stateless paged attention, for callers who have their own page allocator."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec as P

from jaxattn import _checks, _run, backends
from jaxattn._batch import Batch, Pages
from jaxattn._errors import Unsupported
from jaxattn._masks import Causal, Mask, check_mask
from jaxattn._mesh import Placement, spec_of
from jaxattn.backends._registry import Choice

_CAUSAL = Causal()


def append_pages(
    k: jax.Array,
    v: jax.Array,
    k_pages: jax.Array,
    v_pages: jax.Array,
    page_table: jax.Array,
    kv_lens: jax.Array,
    q_starts: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    """Writes each sequence's new keys and values at its last positions, and returns the pages.

    `k` is `[tokens, kv_heads, dim]` and `v` is `[tokens, kv_heads, v_dim]`; the rest is as for
    `paged_attention`. Padding rows write nothing, nor does a token whose table entry is negative
    or past the pool. Inside a `jit` that donates the pages, they are updated in place.
    """
    table, batch = _check_pages(k_pages, v_pages, page_table, kv_lens, q_starts)
    for name, new, pages in ("k", k, k_pages), ("v", v, v_pages):
        _checks.array(name, new, "tokens, kv_heads, dim")
        shape = k.shape[0], pages.shape[1], pages.shape[3]
        _checks.same_shape(name, new, shape, f"the tokens of k, the heads and dim of {name}_pages")
        _checks.same_dtype(name, new, f"{name}_pages", pages.dtype)
    _check_values(batch, table, k_pages, tokens=k.shape[0], max_q_len=k.shape[0])
    if k.shape[0] == 0:
        return k_pages, v_pages
    return _append(_placement(k_pages, k), k, v, k_pages, v_pages, table, batch)


def paged_attention(
    q: jax.Array,
    k_pages: jax.Array,
    v_pages: jax.Array,
    page_table: jax.Array,
    kv_lens: jax.Array,
    q_starts: jax.Array,
    *,
    mask: Mask = _CAUSAL,
    scale: float | jax.Array | None = None,
    soft_cap: None = None,
    sinks: None = None,
    max_q_len: int | None = None,
    return_lse: bool = False,
    backend: str = "auto",
) -> Any:
    """Attends each sequence's new tokens to its pages. Prefill and decode mix in any order.

    Args:
        q: `[tokens, heads, dim]`: the new tokens of all sequences, packed. Rows outside every
            sequence are padding.
        k_pages: `[pages, kv_heads, page_size, dim]`, with the new tokens' keys already in it.
        v_pages: `[pages, kv_heads, page_size, v_dim]`.
        page_table: int32 `[seqs, max_pages]`. Unused entries and slots may hold anything.
        kv_lens: int32 `[seqs]`: cached plus new tokens.
        q_starts: int32 `[seqs + 1]`: where each sequence starts in `q`.
        mask: `Causal(window=...)` or `Full()`.
        scale: Multiplies `q · k`; `1 / sqrt(dim)` by default.
        soft_cap: Not implemented; must be `None`.
        sinks: Not implemented; must be `None`.
        max_q_len: A static bound on one sequence's new tokens. Pass 1 for a pure decode step.
            Inside `jit`, where it cannot be refused, a sequence that passes it gets NaN.
        return_lse: Also return each row's log-sum-exp.
        backend: "auto", "reference", "xla", "mosaic", or a registered name.

    Returns:
        `[tokens, heads, v_dim]` in `q`'s dtype; with `return_lse`, also float32 `[tokens, heads]`,
        in natural log. Padding, and a row that sees no key, give 0 and -inf.
    """
    _run.refuse_unimplemented(soft_cap=soft_cap, sinks=sinks)
    check_mask(mask)
    table, batch = _check_pages(k_pages, v_pages, page_table, kv_lens, q_starts)
    _checks.array("q", q, "tokens, heads, dim")
    tokens, heads, _ = q.shape
    _, kv_heads, page_size, dim = k_pages.shape
    _checks.same_shape("q", q, (tokens, heads, dim), "its dim is that of k_pages")
    _checks.same_dtype("q", q, "k_pages", k_pages.dtype)
    _checks.heads_divide(heads, kv_heads)
    bound = tokens if max_q_len is None else min(_checks.count("max_q_len", max_q_len), tokens)
    scale = _checks.scale(scale, dim)
    _check_values(batch, table, k_pages, tokens=tokens, max_q_len=bound)

    placement = _placement(k_pages, q)
    shards = placement.shards(placement.head_axis)
    problem = backends.Problem(
        tokens=tokens,
        seqs=table.shape[0],
        max_q_len=bound,
        heads=heads // shards,
        kv_heads=kv_heads // shards,
        head_dim=dim,
        v_dim=v_pages.shape[3],
        page_size=page_size,
        dtype=jnp.dtype(q.dtype),
        mask=mask,
    )
    choice = backends.select(backend, problem)
    if tokens == 0:
        out, lse = jnp.zeros((0, heads, problem.v_dim), q.dtype), jnp.zeros((0, heads), "float32")
    else:
        arrays = _run.no_gradient((q, k_pages, v_pages, _run.hold_static(scale)))
        with _run.explaining_no_gpu():
            out, lse = _attend(placement, choice, problem, *arrays, table, batch)
    return (out, lse) if return_lse else out


@functools.partial(jax.jit, static_argnums=0)
def _append(placement: Placement, *arrays: Any) -> tuple[jax.Array, jax.Array]:
    def shard(
        k: jax.Array, v: jax.Array, k_pages: jax.Array, v_pages: jax.Array, table: Any, batch: Batch
    ) -> tuple[jax.Array, jax.Array]:
        batch = batch.clamped(tokens=k.shape[0], max_len=_checks.INT32_MAX)
        pages = _whole_table(k_pages, v_pages, table).append(batch, k, v)
        return pages.k, pages.v

    heads = P(None, placement.head_axis)
    return placement.map(shard, (heads, heads, heads, heads, P(), P()), heads)(*arrays)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _attend(
    placement: Placement, choice: Choice, problem: backends.Problem, *arrays: Any
) -> tuple[jax.Array, jax.Array]:
    def shard(
        q: jax.Array, k_pages: jax.Array, v_pages: jax.Array, scale: Any, table: Any, given: Batch
    ) -> tuple[jax.Array, jax.Array]:
        batch = given.clamped(tokens=problem.tokens, max_len=_table_tokens(table, k_pages))
        pages = _whole_table(k_pages, v_pages, table)
        out, lse = _run.run_backend(choice, problem, None, batch, q, pages, _run.unwrap(scale))
        if problem.max_q_len == problem.tokens:
            return out, lse
        seq, _, real = batch.locate(problem.tokens)
        too_many = real & (batch.spans.tokens[seq] > problem.max_q_len)
        return _run.poison(out, too_many), _run.poison(lse, too_many)

    heads = P(None, placement.head_axis)
    return placement.map(shard, (heads, heads, heads, P(), P(), P()), heads)(*arrays)


def _whole_table(k_pages: jax.Array, v_pages: jax.Array, table: jax.Array) -> Pages:
    return Pages(k_pages, v_pages, table, jnp.arange(len(table), dtype=jnp.int32), jnp.int32(0))


def _table_tokens(table: Any, k_pages: Any) -> int:
    return min(table.shape[1] * k_pages.shape[2], _checks.MAX_SEQ_LEN)


def _placement(k_pages: jax.Array, new: jax.Array) -> Placement:
    """Splits the work by heads if the pages are split so, along an Explicit axis."""
    placement = Placement().following(k_pages, new)
    if placement.mesh is None:
        return placement
    return placement._replace(head_axis=(*spec_of(k_pages), None, None)[1])


def _check_pages(
    k_pages: Any, v_pages: Any, page_table: Any, kv_lens: Any, q_starts: Any
) -> tuple[jax.Array, Batch]:
    if v_pages is None:
        raise Unsupported("v_pages=None (a latent cache) is not implemented. Pass value pages.")
    _checks.array("k_pages", k_pages, "pages, kv_heads, page_size, dim")
    _checks.array("v_pages", v_pages, "pages, kv_heads, page_size, v_dim")
    _checks.float_dtype("k_pages", k_pages.dtype)
    _checks.same_dtype("v_pages", v_pages, "k_pages", k_pages.dtype)
    shape = (*k_pages.shape[:3], v_pages.shape[3])
    _checks.same_shape("v_pages", v_pages, shape, "all but its last axis are those of k_pages")
    table = _checks.indices("page_table", page_table, "seqs, max_pages")
    for name, array in ("k_pages", k_pages), ("v_pages", v_pages), ("page_table", table):
        if 0 in array.shape:
            raise ValueError(f"{name} has shape {array.shape}. Give every axis at least 1 entry.")
    batch = Batch(
        _checks.indices("kv_lens", kv_lens, "seqs"),
        _checks.indices("q_starts", q_starts, "seqs + 1"),
    )
    seqs = table.shape[0]
    _checks.same_shape("kv_lens", batch.kv_lens, (seqs,), "one per row of page_table")
    _checks.same_shape("q_starts", batch.q_starts, (seqs + 1,), "one more than rows of page_table")
    return table, batch


def _check_values(batch: Batch, table: Any, k_pages: Any, *, tokens: int, max_q_len: int) -> None:
    """Checks the lengths, unless they are traced."""
    if _checks.known(batch.kv_lens):
        kv_lens, limit = np.asarray(batch.kv_lens), _table_tokens(table, k_pages)
        if kv_lens.min() < 0 or kv_lens.max() > limit:
            raise ValueError(
                f"kv_lens must lie in [0, {limit}], the tokens that a row of page_table holds, but "
                f"runs from {kv_lens.min()} to {kv_lens.max()}. Fix it, or widen page_table."
            )
    if _checks.known(batch.q_starts):
        q_starts = np.asarray(batch.q_starts, np.int64)
        counts = np.diff(q_starts)
        if q_starts[0] < 0 or q_starts[-1] > tokens or counts.min() < 0:
            raise ValueError(
                f"q_starts must be sorted and lie in [0, {tokens}], got {q_starts}. Pass 0 and "
                "then the running total of each sequence's new tokens."
            )
        if counts.max() > max_q_len:
            raise ValueError(
                f"max_q_len={max_q_len}, but q_starts gives sequence {counts.argmax()} "
                f"{counts.max()} new tokens. Raise max_q_len, or leave it out."
            )

"""Attends one tile of a sequence's queries to a range of its keys, with an online softmax."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxattn._batch import Pages
from jaxattn.backends._base import Problem
from pallas_kernels.merge import Partial
from pallas_kernels.schedule import Tiles

# On the CPU, older XLA converts a whole bfloat16 array to float32 to gather from it or update it.
WIDENS_BFLOAT16 = jax.__version_info__ < (0, 11, 2)


class Tiling(NamedTuple):
    """The static sizes of the work."""

    queries: int  # Tokens in a tile.
    keys: int  # Keys in a step: whole pages.
    stride: int = 0  # Steps taken at once, unmasked, where every query sees every key; 0 for never.


class _Softmax(NamedTuple):
    """The running state, in float32. `peak` is a score before scaling."""

    weighted: jax.Array  # [kv_heads, rows, v_dim]
    peak: jax.Array  # [kv_heads, rows, 1]
    total: jax.Array  # [kv_heads, rows, 1]


def attend_tile(
    problem: Problem,
    tiling: Tiling,
    q: jax.Array,
    pages: Pages,
    scale: float | jax.Array,
    tile: Tiles,
) -> Partial:
    """float32 `[queries, heads, v_dim]` and `[queries, heads]`. Rows past `tile.rows` are junk."""
    kv_heads, group, visibility = problem.kv_heads, problem.group, problem.mask.visibility
    token = tile.first_row + jnp.arange(tiling.queries, dtype=jnp.int32)
    queries = _take(q, token).reshape(tiling.queries, kv_heads, group, -1)
    queries = queries.swapaxes(0, 1).reshape(kv_heads, tiling.queries * group, -1)
    # Only the sign can go into 16-bit queries exactly. What is left is positive, so the largest
    # score can be found before scaling, which saves a pass over the scores.
    scale = jnp.asarray(scale, jnp.float32)
    queries *= jnp.sign(scale).astype(queries.dtype)
    scale = jnp.where(scale == 0, 1.0, jnp.abs(scale))

    def seen_by(row: jax.Array | int) -> tuple[jax.Array, jax.Array]:
        position = jnp.minimum(tile.first_row + row + tile.shift, tile.kv_len - 1)
        return visibility.keys(position, tile.kv_len)

    def take_steps(first: jax.Array, steps: int, state: _Softmax, *, masked: bool) -> _Softmax:
        per_step = tiling.keys // problem.page_size
        ids = pages.ids(tile.seq, first * per_step + jnp.arange(steps * per_step, dtype=jnp.int32))
        scores = _product("hqd,hkd->hqk", queries, _gather(pages.k, ids))
        if not masked:
            # Gathered after the keys are used, the values take over their buffer, still in cache.
            scores, ids = lax.optimization_barrier((scores, ids))
        values = _gather(pages.v, ids)
        if masked:
            key = first * tiling.keys + jnp.arange(steps * tiling.keys, dtype=jnp.int32)
            start, stop = seen_by(jnp.repeat(jnp.arange(tiling.queries, dtype=jnp.int32), group))
            visible = (key[None] >= start[:, None]) & (key[None] < stop[:, None])
            scores = jnp.where(visible[None], scores, -jnp.inf)
            # A weight of 0 does not hide a NaN in an unused slot.
            live = (key >= tile.live_start) & (key < tile.kv_len)
            values = jnp.where(live[None, :, None], values, 0)
        return _update(state, scores, values, scale)

    zero = jnp.zeros((*queries.shape[:2], 1), jnp.float32)
    weighted = jnp.zeros((*queries.shape[:2], problem.v_dim), jnp.float32)
    state = _Softmax(weighted, zero + jnp.finfo(jnp.float32).min, zero)

    # The steps `[inner, inner + skipped)` need no mask, and are taken in strides.
    inner, skipped = tile.first_step, jnp.int32(0)
    if tiling.stride:
        inner = (seen_by(tile.rows - 1)[0] + tiling.keys - 1) // tiling.keys
        strides = jnp.maximum(seen_by(0)[1] // tiling.keys - inner, 0) // tiling.stride
        skipped = strides * tiling.stride

        def stride(i: jax.Array, state: _Softmax) -> _Softmax:
            return take_steps(inner + i * tiling.stride, tiling.stride, state, masked=False)

        state = lax.fori_loop(0, strides, stride, state)

    def edge(i: jax.Array, state: _Softmax) -> _Softmax:
        return take_steps(jnp.where(i < inner, i, i + skipped), 1, state, masked=True)

    state = lax.fori_loop(tile.first_step, tile.first_step + tile.steps - skipped, edge, state)

    def by_token(x: jax.Array) -> jax.Array:
        x = x.reshape(kv_heads, tiling.queries, group, -1).swapaxes(0, 1)
        return x.reshape(tiling.queries, problem.heads, -1)

    out = jnp.where(state.total == 0, 0.0, state.weighted / state.total)
    return by_token(out), by_token(state.peak * scale + jnp.log(state.total))[..., 0]


def rows_of(problem: Problem, tiling: Tiling, tile: Tiles) -> jax.Array:
    """int32 `[queries]`: where a tile's results go. Junk rows point past the end."""
    token = jnp.arange(tiling.queries, dtype=jnp.int32)
    return jnp.where(token < tile.rows, tile.first_row + token, problem.tokens)


def _update(state: _Softmax, scores: jax.Array, values: jax.Array, scale: jax.Array) -> _Softmax:
    peak = jnp.maximum(state.peak, scores.max(axis=2, keepdims=True))
    weights, decay = jnp.exp((scores - peak) * scale), jnp.exp((state.peak - peak) * scale)
    weighted = _product("hqk,hkd->hqd", weights.astype(values.dtype), values)
    total = weights.sum(axis=2, keepdims=True)
    return _Softmax(state.weighted * decay + weighted, peak, state.total * decay + total)


def _gather(plane: jax.Array, ids: jax.Array) -> jax.Array:
    """The pages `ids` as `[kv_heads, keys, dim]`.

    The transpose fuses into the gather, and one product per head beats one per page and head.
    """
    _, kv_heads, _, dim = plane.shape
    return _take(plane, ids).swapaxes(0, 1).reshape(kv_heads, -1, dim)


def _take(x: jax.Array, indices: jax.Array) -> jax.Array:
    if WIDENS_BFLOAT16 and x.dtype == jnp.bfloat16:
        # In the loop, the conversion fuses into the gather. Hoisted out, it would copy the pool.
        x, indices = lax.optimization_barrier((x, indices))
    return x.at[indices].get(mode="clip", wrap_negative_indices=False)


def _product(spec: str, a: jax.Array, b: jax.Array) -> jax.Array:
    precision = "highest" if a.dtype == jnp.float32 else None
    return jnp.einsum(spec, a, b, precision=precision, preferred_element_type=jnp.float32)

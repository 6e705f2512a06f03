"""Attends one tile of a sequence's queries to a range of its keys, with an online softmax."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxattn._core.batch import Pages
from jaxattn._core.formats import Plane, read, with_head_scale
from jaxattn.backends._base import Problem
from pallas_kernels.merge import Partial, sink_share
from pallas_kernels.schedule import Tiles
from pallas_kernels.scoring import Scoring
from pallas_kernels.sight import Sight, Visibility

# On the CPU, older XLA converts a whole bfloat16 array to float32 to gather from it or update it.
WIDENS_BFLOAT16 = jax.__version_info__ < (0, 11, 2)


class Operands(NamedTuple):
    """What all the tiles of one call share."""

    problem: Problem
    sight: Visibility | Sight
    q: jax.Array
    pages: Pages
    scoring: Scoring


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


def attend_tile(operands: Operands, tiling: Tiling, tile: Tiles) -> Partial:
    """float32 `[queries, heads, v_dim]` and `[queries, heads]`. Rows past `tile.rows` are junk.

    Sinks are in the output, but not yet in the log-sum-exp.
    """
    problem, _, q, pages, scoring = operands
    kv_heads, group = problem.kv_heads, problem.group
    token = tile.first_row + jnp.arange(tiling.queries, dtype=jnp.int32)
    queries = _take(q, token).reshape(tiling.queries, kv_heads, group, -1)
    queries = queries.swapaxes(0, 1).reshape(kv_heads, tiling.queries * group, -1)
    # Only the sign can go into 16-bit queries exactly. What is left is positive, so the largest
    # score can be found before scaling, which saves a pass over the scores.
    scale = jnp.asarray(scoring.scale, jnp.float32)
    queries *= jnp.sign(scale).astype(queries.dtype)
    scale = jnp.where(scale == 0, 1.0, jnp.abs(scale))
    if head_scales := pages.head_scales:
        scale *= head_scales[0][:, None, None]
    if problem.batch_invariant:  # So that the loop compiles alike, whatever is around it.
        queries, scale, tile = lax.optimization_barrier((queries, scale, tile))
    plain = problem.soft_cap is None and scoring.bias is None
    left = scale if plain else jnp.float32(1)  # The factor that the scores still lack.
    sight = _rows_sight(operands.sight, tile, token)

    def take_steps(first: jax.Array, steps: int, state: _Softmax, *, masked: bool) -> _Softmax:
        per_step = tiling.keys // problem.page_size
        ids = pages.ids(tile.seq, first * per_step + jnp.arange(steps * per_step, dtype=jnp.int32))
        key = first * tiling.keys + jnp.arange(steps * tiling.keys, dtype=jnp.int32)
        keys = _gather(pages.k, ids, q.dtype)
        scores = product("hqd,hkd->hqk", queries, keys)
        if not masked:
            # Gathered after the keys are used, the values take over their buffer, still in cache.
            scores, ids = lax.optimization_barrier((scores, ids))
        visible, distance = sight.look(key)
        if not plain:
            scores = _logits(operands, scores * scale, token, key, sight.position, distance)
        if masked:
            scores = jnp.where(jnp.repeat(visible, group, axis=0)[None], scores, -jnp.inf)

        def add(scores: jax.Array) -> _Softmax:
            values = (
                keys[..., : problem.v_dim] if pages.v is None else _gather(pages.v, ids, q.dtype)
            )
            if masked:  # A weight of 0 does not hide a NaN in an unused slot.
                live = (key >= tile.live_start) & (key < tile.live_stop)
                values = jnp.where(live[None, :, None], values, 0)
            return _update(state, scores, values, left)

        if scoring.skip_below is None:
            return add(scores)
        above_peak = (scores.max(axis=2, keepdims=True) - state.peak) * left
        slight = above_peak < scoring.skip_below[tile.seq]
        junk = jnp.arange(queries.shape[1], dtype=jnp.int32) >= tile.rows * group
        skips = (slight | junk[None, :, None]).all(axis=1, keepdims=True)  # For each KV head.
        return lax.cond(skips.all(), lambda: state, lambda: add(jnp.where(skips, -jnp.inf, scores)))

    zero = jnp.zeros((*queries.shape[:2], 1), jnp.float32)
    weighted = jnp.zeros((*queries.shape[:2], problem.v_dim), jnp.float32)
    state = _Softmax(weighted, zero + jnp.finfo(jnp.float32).min, zero)

    # The steps `[inner, inner + skipped)` need no mask, and are taken in strides.
    inner, skipped = tile.clear_first, jnp.int32(0)
    if tiling.stride:
        strides = jnp.maximum(tile.clear_end - inner, 0) // tiling.stride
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
    out = by_token(out * head_scales[1][:, None, None] if head_scales else out)
    lse = by_token(state.peak * left + jnp.log(state.total))[..., 0]
    return out if scoring.sinks is None else out * sink_share(lse, scoring.sinks), lse


def _rows_sight(sight: Visibility | Sight, tile: Tiles, token: jax.Array) -> Sight:
    if isinstance(sight, Sight):
        return jax.tree.map(lambda field: _take(field, token), sight)
    position = jnp.minimum(token + tile.shift, tile.kv_len - 1)
    return Sight(position, *sight.keys(position, tile.kv_len))


def _logits(operands: Operands, scores: jax.Array, *place: jax.Array) -> jax.Array:
    """Caps scaled scores `[kv_heads, queries * group, keys]`, and applies the bias there."""
    problem, bias = operands.problem, operands.scoring.bias
    if problem.soft_cap is not None:
        scores = problem.soft_cap * jnp.tanh(scores * (1 / problem.soft_cap))
    if bias is None:
        return scores
    by_head = scores.reshape(problem.kv_heads, -1, problem.group, scores.shape[2]).swapaxes(1, 2)
    logits = bias.apply(lax.collapse(by_head, 0, 2), *place)
    return logits.reshape(by_head.shape).swapaxes(1, 2).reshape(scores.shape)


def rows_of(problem: Problem, tiling: Tiling, tile: Tiles) -> jax.Array:
    """int32 `[queries]`: where a tile's results go. Junk rows point past the end."""
    token = jnp.arange(tiling.queries, dtype=jnp.int32)
    return jnp.where(token < tile.rows, tile.first_row + token, problem.tokens)


def _update(state: _Softmax, scores: jax.Array, values: jax.Array, scale: jax.Array) -> _Softmax:
    peak = jnp.maximum(state.peak, scores.max(axis=2, keepdims=True))
    weights, decay = jnp.exp((scores - peak) * scale), jnp.exp((state.peak - peak) * scale)
    weighted = product("hqk,hkd->hqd", weights.astype(values.dtype), values)
    total = weights.sum(axis=2, keepdims=True)
    return _Softmax(state.weighted * decay + weighted, peak, state.total * decay + total)


def _gather(plane: Plane, ids: jax.Array, dtype: Any) -> jax.Array:
    """The pages `ids` as `[kv_heads, keys, dim]`.

    The transpose fuses into the gather, and one product per head beats one per page and head.
    """
    _, kv_heads, _, dim = plane.shape
    plane = with_head_scale(plane, jnp.ones(kv_heads, jnp.float32))  # It is applied elsewhere.
    return read(plane, lambda x: _take(x, ids), dtype).swapaxes(0, 1).reshape(kv_heads, -1, dim)


def _take(x: jax.Array, indices: jax.Array) -> jax.Array:
    if WIDENS_BFLOAT16 and x.dtype == jnp.bfloat16:
        # In the loop, the conversion fuses into the gather. Hoisted out, it would copy the pool.
        x, indices = lax.optimization_barrier((x, indices))
    return x.at[indices].get(mode="clip", wrap_negative_indices=False)


def product(spec: str, a: jax.Array, b: jax.Array) -> jax.Array:
    precision = "highest" if a.dtype == jnp.float32 else None
    return jnp.einsum(spec, a, b, precision=precision, preferred_element_type=jnp.float32)

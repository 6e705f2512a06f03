"""The backward pass in plain JAX. It computes each tile's weights again, and keeps none.

Each tile of keys is taken once, with the tiles of queries that see it.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from jaxattn.backends._base import Problem
from jaxattn.backends._xla_tile import product
from pallas_kernels.backward.operands import (
    Backward,
    Gradients,
    Wanted,
    padded_rows,
    query_steps,
    take,
)
from pallas_kernels.functions import Function
from pallas_kernels.scoring import BiasKind
from pallas_kernels.sight import Sight

T = TypeVar("T")
_CPU_TILE, _GPU_TILE = 256, 512
_DROWNED = 2.0**12  # Past this, a log-sum-exp has too few bits left for the log of its sum.


class _Tile(NamedTuple):
    """Scores are `[heads, queries, keys]`."""

    token: jax.Array
    q: jax.Array  # [kv_heads, group * queries, dim]
    raw: jax.Array  # q · k
    logits: jax.Array  # -inf where hidden
    back: Callable[[jax.Array], jax.Array]  # From the logits' gradient to that of `scale * raw`.
    capped: jax.Array
    place: tuple[jax.Array, ...]  # As `BiasTable.apply` takes it.


class _Pass:
    def __init__(self, problem: Problem, x: Backward) -> None:
        self.problem, self.x, self.bias = problem, x, x.scoring.bias
        size = _CPU_TILE if problem.gpu is None else _GPU_TILE
        self.queries, self.keys = min(size, len(x.q)), min(size, len(x.k))
        self.q_rows = padded_rows(x.packing.q_rows, len(x.q), self.queries)
        self.k_rows = padded_rows(x.packing.k_rows, len(x.k), self.keys)
        self.scale = jnp.asarray(x.scoring.scale, jnp.float32)

    def by_kv_head(self, x: jax.Array, token: jax.Array) -> jax.Array:
        rows = take(x, self.q_rows[token]).swapaxes(0, 1)
        return rows.reshape(self.problem.kv_heads, -1, x.shape[-1])

    def keys_and_values(self, key: jax.Array) -> list[jax.Array]:
        return [take(x, self.k_rows[key]).swapaxes(0, 1) for x in (self.x.k, self.x.v)]

    def for_each_key_tile(
        self, sight: Sight, body: Callable[[jax.Array, Callable[..., Any], T], T], state: T
    ) -> T:
        """`body(key, for_each_query_tile, state)`. The loop takes `fn(token, state), state`."""
        ranges = query_steps(sight, len(self.x.k), keys=self.keys, queries=self.queries)

        def one(index: jax.Array, state: T) -> T:
            def loop(fn: Callable[[jax.Array, Any], Any], state: Any) -> Any:
                bounds = ranges.first[index], ranges.end[index]
                return lax.fori_loop(*bounds, lambda i, s: fn(_nth(i, self.queries), s), state)

            return body(_nth(index, self.keys), loop, state)

        live = ranges.end > ranges.first
        end = jnp.max(jnp.where(live, jnp.arange(live.size, dtype=jnp.int32) + 1, 0))
        return lax.fori_loop(jnp.int32(0), end, one, state)

    def tile(self, token: jax.Array, key: jax.Array, k: jax.Array) -> _Tile:
        packing, cap, bias = self.x.packing, self.problem.soft_cap, self.bias
        sight, first_key = jax.tree.map(lambda x: take(x, token, 0), packing[:2])
        visible, distance = sight.look(key)
        place = token, key[None] - first_key[:, None], sight.position, distance
        q = self.by_kv_head(self.x.q, token)
        raw = product("hqd,hkd->hqk", q, k).reshape(self.problem.heads, token.size, key.size)

        def rescored(scaled: jax.Array) -> tuple[jax.Array, jax.Array]:
            capped = scaled if cap is None else cap * jnp.tanh(scaled * (1 / cap))
            return capped if bias is None else bias.apply(capped, *place), capped

        logits, pull, capped = jax.vjp(rescored, raw * self.scale, has_aux=True)
        logits = jnp.where(visible[None], logits, -jnp.inf)

        def back(gradient: jax.Array) -> jax.Array:
            if self.problem.custom_score is None:
                return pull(gradient)[0]
            return jnp.where(logits == -jnp.inf, 0.0, pull(gradient)[0])  # Its slope may be NaN.

        return _Tile(token, q, raw, logits, back, capped, place)

    def normalisers(self) -> tuple[jax.Array, jax.Array]:
        """`[heads, tokens]`: a weight is `exp(logit - the first) * the second`.

        A row whose keys all have a bias such as -1e9 gets its largest logit and its sum anew.
        """
        lse = take(self.x.lse, self.q_rows, -float("inf")).T
        shift, ones = jnp.where(lse == -jnp.inf, jnp.inf, lse), jnp.ones_like(lse)
        if self.problem.bias is not BiasKind.DENSE and self.problem.custom_score is None:
            return shift, ones
        drowned, sight = jnp.isfinite(lse) & (jnp.abs(lse) > _DROWNED), self.x.packing.sight
        sight = sight.within(0, jnp.where(drowned.any(axis=0)[: len(self.x.q)], sight.stop, 0))

        def key_tile(key: jax.Array, loop: Callable[..., Any], state: Any) -> Any:
            k, _ = self.keys_and_values(key)

            def add(token: jax.Array, state: Any) -> Any:
                logits, (peak, total) = self.tile(token, key, k).logits, state
                top = jnp.maximum(peak[:, token], logits.max(axis=2))
                new = total[:, token] * jnp.exp(peak[:, token] - top)
                new += jnp.exp(logits - top[..., None]).sum(axis=2)
                return _put(peak, top, token, axis=1), _put(total, new, token, axis=1)

            return loop(add, state)

        start = ones * jnp.finfo(jnp.float32).min, 0 * ones
        peak, total = self.for_each_key_tile(sight, key_tile, start)
        if (sinks := self.x.scoring.sinks) is not None:
            total += jnp.exp(sinks[:, None] - peak)
        return jnp.where(drowned, peak, shift), jnp.where(drowned, 1 / total, 1.0)

    def weights(self, tile: _Tile, v: jax.Array, normalisers: Any) -> tuple[jax.Array, ...]:
        """With their gradient, and that of the output as `by_kv_head` gives it."""
        shift, factor = (x[:, tile.token, None] for x in normalisers)
        d_out = self.by_kv_head(self.x.d_out, tile.token)
        d_weights = product("hqd,hkd->hqk", d_out, v).reshape(tile.logits.shape)
        return jnp.exp(tile.logits - shift) * factor, d_weights, d_out

    def exactly(self, normalisers: Any) -> tuple[Any, jax.Array]:
        """The normalisers and `out · d_out` from the weights, and not from the rounded results.

        A rounding there moves a whole row one way. That is slight for `q`, `k` and `v`, but a
        scale's or a bias's gradient is a sum in which nearly everything else cancels.
        """

        def key_tile(key: jax.Array, loop: Callable[..., Any], sums: jax.Array) -> Any:
            k, v = self.keys_and_values(key)

            def add(token: jax.Array, sums: jax.Array) -> jax.Array:
                weights, d_weights, _ = self.weights(self.tile(token, key, k), v, normalisers)
                new = jnp.stack([weights * d_weights, weights]).sum(axis=3)
                return _put(sums, sums[..., token] + new, token, axis=2)

            return loop(add, sums)

        (shift, factor), sinks = normalisers, self.x.scoring.sinks
        start = jnp.zeros((2, *shift.shape), jnp.float32)
        weighted, total = self.for_each_key_tile(self.x.packing.sight, key_tile, start)
        total += 0.0 if sinks is None else jnp.exp(sinks[:, None] - shift) * factor
        total = jnp.where(total == 0, 1.0, total)
        return (shift, factor / total), weighted / total

    def add_to_bias(self, total: jax.Array, tile: _Tile, d_logits: jax.Array) -> jax.Array:
        assert self.bias is not None
        token, key, _, distance = tile.place
        if self.bias.kind is BiasKind.SLOPE:
            return total + (d_logits * distance[None].astype(jnp.float32)).sum(axis=(1, 2))
        d_logits = d_logits.sum(axis=0, keepdims=True) if len(total) == 1 else d_logits
        return total.at[:, *self.bias.index(token, key, distance)].add(d_logits)

    def add_to_args(self, totals: list[jax.Array], tile: _Tile, d_logits: jax.Array) -> Any:
        assert self.bias is not None and self.bias.functions is not None
        functions = self.bias.functions
        token, _, position, distance = tile.place
        # The function may be NaN where a key is hidden, so there it is given a visible one.
        shown = tile.logits != -jnp.inf
        inputs = [tile.capped, *functions.places(len(shown), token, position, distance)]
        inputs = [jnp.broadcast_to(x, shown.shape) for x in inputs]
        inputs = [jnp.where(shown, x, x.ravel()[shown.argmax()]) for x in inputs]
        score: Function = functions.score
        wide = [x.astype(jnp.float32) for x in score.floats]
        pull = jax.vjp(lambda floats: score.with_floats(floats).over(*inputs), wide)[1]
        pairs = zip(totals, *pull(d_logits), strict=True)
        return [total + jnp.where(shown.any(), new, 0.0) for total, new in pairs]


def backward(problem: Problem, x: Backward, wanted: Wanted) -> Gradients:
    own, dtype = _Pass(problem, x), problem.dtype
    normalisers, delta = own.normalisers(), take(x.delta, own.q_rows).T
    d_lse = None
    if any(wanted) and x.d_lse is not None:
        (normalisers, delta), d_lse = own.exactly(normalisers), take(x.d_lse, own.q_rows).T

    def key_tile(key: jax.Array, loop: Callable[..., Any], total: Gradients) -> Gradients:
        k, v = own.keys_and_values(key)

        def query_tile(token: jax.Array, total: Gradients) -> Gradients:
            tile = own.tile(token, key, k)
            weights, d_weights, d_out = own.weights(tile, v, normalisers)
            d_weights -= delta[:, token, None]
            d_logits = weights * (d_weights if d_lse is None else d_weights + d_lse[:, token, None])
            d_scaled = tile.back(d_logits)
            p, d = (y.astype(dtype).reshape(len(k), -1, key.size) for y in (weights, d_scaled))
            d_q = product("hqk,hkd->hqd", d, k).reshape(problem.heads, token.size, -1)
            so_far = lax.dynamic_slice_in_dim(total.q, token[0], token.size)
            return Gradients(
                _put(total.q, so_far + d_q.swapaxes(0, 1), token, axis=0),
                total.k + product("hqk,hqd->hkd", d, tile.q),
                total.v + product("hqk,hqd->hkd", p, d_out),
                total.scale + (d_scaled * tile.raw).sum() if wanted.scale else None,
                own.add_to_bias(total.bias, tile, d_logits) if wanted.bias else None,
                own.add_to_args(total.args, tile, d_logits) if wanted.args else None,
            )

        new = loop(query_tile, total._replace(k=_zeros(k), v=_zeros(v)))
        put = functools.partial(_scatter, rows=own.k_rows[key])
        d_k, d_v = (y.swapaxes(0, 1) for y in (new.k * own.scale, new.v))
        return new._replace(k=put(total.k, d_k), v=put(total.v, d_v))

    start = Gradients(
        jnp.zeros((own.q_rows.size, *x.q.shape[1:]), jnp.float32),
        jnp.zeros_like(x.k),
        jnp.zeros_like(x.v),
        *jax.tree.map(_zeros, wanted.arrays(x.scoring)),
    )
    total = own.for_each_key_tile(x.packing.sight, key_tile, start)
    d_q = (total.q * own.scale).astype(dtype)
    if x.packing.q_rows is None:
        return total._replace(q=d_q[: len(x.q)])
    return total._replace(q=_scatter(jnp.zeros_like(x.q), d_q, own.q_rows))


def _nth(index: jax.Array, size: int) -> jax.Array:
    return index * size + jnp.arange(size, dtype=jnp.int32)


def _zeros(like: jax.Array) -> jax.Array:
    return jnp.zeros(like.shape, jnp.float32)


def _put(x: jax.Array, new: jax.Array, token: jax.Array, *, axis: int) -> jax.Array:
    return lax.dynamic_update_slice_in_dim(x, new, token[0], axis)


def _scatter(x: jax.Array, new: jax.Array, rows: jax.Array) -> jax.Array:
    return x.at[rows].set(new.astype(x.dtype), mode="drop", unique_indices=True)

"""The kernel that scores paged index keys, on the tensor cores.

An *item* is a few neighbouring tokens and a *span* of keys. Those of its tokens that are of one
sequence share each load. Spans are short when there are few tokens, so that every SM has work.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.common._inline import gather, scatter
from pallas_kernels.common._launch import run_kernel
from pallas_kernels.common._products import Products
from pallas_kernels.common._rows import copy_rows, from_fp8
from pallas_kernels.common._tiles import (
    Ref,
    by_element,
    copy_layout,
    div,
    for_each_index,
    iota,
    rem,
    tiled_smem,
)
from pallas_kernels.config import ROWS
from pallas_kernels.indexed.operands import STEP, Tokens, most_together, padded_heads
from pallas_kernels.paged._operands import Paged
from pallas_kernels.schedule import cdiv
from pallas_kernels.target import Target

_BLOCKS_PER_SM = 4
_ITEMS_PER_BLOCK = 2
_SHORTEST_SPAN, _LONGEST_SPAN = 4, 64  # In steps. Each span reads its queries again.


class _Inputs(NamedTuple):
    keys: Paged
    tokens: Tokens
    spans: Ref  # int32 [2]: how many a token may have, and the steps in each


def score(target: Target, keys: Paged, tokens: Tokens, *, room: int, max_q_len: int) -> jax.Array:
    """int32 `[tokens, room]`, in the order of the scores, with NaN as infinity.

    Only each token's own range is written. `keys` has one plane, of `q`'s dtype or of fp8's bits
    with a scale for each key.
    """
    count, heads, dim = tokens.q.shape
    together, blocks = (
        min(most_together(target, heads, dim), max_q_len),
        _BLOCKS_PER_SM * target.sms,
    )
    groups, steps = cdiv(count, together), (tokens.stop + (STEP - 1)) // STEP
    each = steps.sum(dtype=jnp.float32) / (together * blocks * _ITEMS_PER_BLOCK)
    span = jnp.clip(each, _SHORTEST_SPAN, _LONGEST_SPAN).astype(jnp.int32)
    spans = jnp.stack([(steps.max() + span - 1) // span, span])
    blocks = min(blocks, groups * cdiv(room, _SHORTEST_SPAN * STEP))

    def body(refs: _Inputs, results: Sequence[Ref], scratch: dict[str, Any]) -> None:
        @for_each_index(lax.axis_index("block"), groups * refs.spans[0], blocks)
        def one_item(index: jax.Array) -> None:
            first, span = lax.div(index, refs.spans[0]) * together, lax.rem(index, refs.spans[0])
            end = jnp.minimum(first + together, count)

            def one_sequence(token: jax.Array) -> jax.Array:
                run = _Run(target, refs, scratch, token, end, together)
                run.score(span, results[0])
                return token + run.count

            lax.while_loop(lambda token: token < end, one_sequence, first)

    shapes = {"q": (together, padded_heads(heads), dim), "k": (STEP, dim)}
    return run_kernel(
        body,
        _Inputs(keys._replace(offset=keys.offset.reshape(1)), tokens, spans),
        [jax.ShapeDtypeStruct((count, room), jnp.int32)],
        name="index_score",
        target=target,
        blocks=blocks,
        scratch={name: tiled_smem(shape, tokens.q.dtype) for name, shape in shapes.items()},
    )[0]


class _Run:
    """The tokens from `first` on that are of one sequence, and the keys that any of them sees."""

    def __init__(
        self,
        target: Target,
        refs: _Inputs,
        scratch: dict[str, Any],
        first: jax.Array,
        end: jax.Array,
        most: int,
    ) -> None:
        self.target, self.refs, self.scratch, self.first = target, refs, scratch, first
        tokens, self.count, self.row = refs.tokens, jnp.int32(0), refs.tokens.rows[first]
        self.start, self.stop = jnp.int32(2**30), jnp.int32(0)
        for offset in range(most):
            token = jnp.minimum(first + offset, end - 1)
            joins = (
                (self.count == offset) & (first + offset < end) & (tokens.rows[token] == self.row)
            )
            sees = joins & (tokens.start[token] < tokens.stop[token])
            self.count += jnp.where(joins, jnp.int32(1), jnp.int32(0))
            self.start = jnp.where(sees, jnp.minimum(self.start, tokens.start[token]), self.start)
            self.stop = jnp.where(sees, jnp.maximum(self.stop, tokens.stop[token]), self.stop)

    def score(self, span: jax.Array, scores: Ref) -> None:
        size = self.refs.spans[1]
        begin = jnp.maximum(span * size, div(self.start, STEP))
        end = jnp.minimum((span + 1) * size, div(self.stop + (STEP - 1), STEP))

        @pl.when(begin < end)
        def some_steps() -> None:
            pl.loop(0, self.count)(self._load_queries)

            @pl.loop(begin, end)
            def one_step(step: jax.Array) -> None:
                self._load_keys(step)
                for half in range(STEP // ROWS):
                    self._multiply(step, half, scores)

    def _load_queries(self, member: jax.Array) -> None:
        tile, q = self.scratch["q"].at[member], self.refs.tokens.q
        shape = tile.shape[0], 64
        layout = copy_layout(shape, q.dtype)
        head = iota(shape[:1], 0, layout.reduce(1))
        place = head < q.shape[1], self.first + member, jnp.minimum(head, q.shape[1] - 1)
        copy_rows(tile, q, *by_element(place, 0, shape, layout), layout=layout)

    def _places(self, key: jax.Array, layout: Any) -> tuple[jax.Array, ...]:
        """Indices into the pool. A key that no token sees stands for the nearest that one does."""
        keys, size = self.refs.keys, self.refs.keys.planes[0].shape[2]
        key = jnp.maximum(jnp.minimum(key, self.stop - 1), self.start)
        column = jnp.minimum(div(key, size), keys.table.shape[1] - 1)
        return (
            keys.in_pool(gather(keys.table, self.row, column, layout=layout)),
            jnp.int32(0),
            rem(key, size),
        )

    def _load_keys(self, step: jax.Array) -> None:
        tile, [plane], shape = self.scratch["k"], self.refs.keys.planes, (STEP, 64)
        layout = copy_layout(shape, tile.dtype)
        key = step * STEP + iota(shape[:1], 0, layout.reduce(1))
        place = (key >= self.start) & (key < self.stop), *self._places(key, layout.reduce(1))
        if not self.refs.keys.scales:
            return copy_rows(tile, plane, *by_element(place, 0, shape, layout), layout=layout)
        strips = range(0, tile.shape[1], 64)
        places = (by_element(place[1:], at, shape, layout) for at in strips)
        loaded = [gather(plane, *each, layout=layout, in_runs=True) for each in places]
        for at, bits in zip(strips, loaded, strict=True):
            tile[:, at : at + 64] = from_fp8(self.target, bits, tile.dtype)

    def _multiply(self, step: jax.Array, half: int, scores: Ref) -> None:
        tokens, keys = self.refs.tokens, self.scratch["k"].at[pl.ds(half * ROWS, ROWS)]
        product = Products(self.target, keys.dtype)
        by_key, by_head = product.layout.reduce(1), product.layout.reduce(0)
        key = step * STEP + half * ROWS + iota((ROWS,), 0, by_key)
        gains = [
            gather(x, *self._places(key, by_key), layout=by_key) for x in self.refs.keys.scales
        ]

        @pl.loop(0, self.count)
        def one_token(member: jax.Array) -> None:
            token, q = self.first + member, self.scratch["q"].at[member]
            head = jnp.minimum(iota(q.shape[:1], 0, by_head), tokens.q.shape[1] - 1)
            weights = gather(tokens.weights, token, head, layout=by_head).astype(jnp.float32)
            logits = jnp.maximum(product(keys, q, turn="right"), 0.0)
            total = (logits * lax.broadcast_in_dim(weights, logits.shape, [1])).sum(axis=1)
            seen = (key >= tokens.start[token]) & (key < tokens.stop[token])
            ordered = _in_order(total * gains[0] if gains else total)
            scatter(scores, (token, key), ordered, seen, layout=by_key)


def _in_order(score: jax.Array) -> jax.Array:
    """Integers that compare as the floats do. The two zeros tie."""
    bits = lax.bitcast_convert_type(score, jnp.int32)
    size = bits & 0x7FFFFFFF
    return jnp.where(size > 0x7F800000, 0x7F800000, jnp.where(bits < 0, -size, size))

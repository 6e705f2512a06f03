"""The kernel that chooses each KV head's pages for a decode step, from summaries of its keys.

A *summary* is a row of a paged plane, and stands for a few consecutive keys. Each query head takes
a softmax over its products with the summaries, and a summary's *score* is the sum of its weights.
The pages that hold the best scores are chosen, and so is the newest. The earlier wins a tie.

A block takes one KV head of one sequence at a time, and its summaries a *span* at a time. The first
span's logits stay in shared memory, so a summary is read twice only if it lies past that span.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common._cutoff import Cutoff, find_cutoff
from pallas_kernels.common._inline import gather, scatter
from pallas_kernels.common._launch import run_kernel
from pallas_kernels.common._rules import nth_slice
from pallas_kernels.common._tiles import (
    LOWEST,
    THREADS,
    Ref,
    copy_layout,
    div,
    for_each_index,
    iota,
    rem,
    store_untiled,
)
from pallas_kernels.paged._operands import Paged
from pallas_kernels.schedule import cdiv
from pallas_kernels.target import Target

MOST_GROUP = 16  # A span's logits for more query heads would not fit in every GPU's shared memory.
_SPAN = 1024
_TILE = 32  # Summaries that are in registers together.
_BLOCKS_PER_SM = 4


class _Inputs(NamedTuple):
    summaries: Paged
    probes: Ref
    kv_lens: Ref


def choose_pages(
    target: Target,
    summaries: Paged,
    probes: jax.Array,
    kv_lens: jax.Array,
    *,
    page_size: int,
    best: int,
) -> jax.Array:
    """`Paged.chosen`, from each head's `best` summaries. A sequence with no keys chooses nothing.

    `summaries` has one plane, `[pages, kv_heads, rows, dim]`, of the leading 8 bits of a float16 or
    the leading 16 of a float32. `probes` is float32 `[seqs, kv_heads, group, dim]`.
    """
    (seqs, heads, group, _), width = probes.shape, summaries.table.shape[1]
    blocks = min(seqs * heads, _BLOCKS_PER_SM * target.sms)
    room = cdiv(width * summaries.planes[0].shape[2], _SPAN) * _SPAN

    def body(refs: _Inputs, results: Sequence[Ref], scratch: dict[str, Any]) -> None:
        chosen, scores = results

        @for_each_index(lax.axis_index("block"), seqs * heads, blocks)
        def one_head(index: jax.Array) -> None:
            seq, head = div(index, heads), rem(index, heads)
            own = _Head(refs, scratch, scores, seq, head, page_size)

            def choose() -> jax.Array:
                own.score()
                return own.list_pages(own.cutoff(best), chosen)

            chosen[seq, head, 0] = lax.cond(own.keys > 0, choose, lambda: jnp.int32(-1))

    return run_kernel(
        body,
        _Inputs(summaries._replace(offset=summaries.offset.reshape(1)), probes, kv_lens),
        [
            jax.ShapeDtypeStruct((seqs, heads, 1 + min(best + 1, width)), jnp.int32),
            jax.ShapeDtypeStruct((blocks, room), jnp.int32),
        ],
        name="paged_choose",
        target=target,
        blocks=blocks,
        scratch={
            "logits": plgpu.SMEM((group, _SPAN), jnp.float32),
            "counts": plgpu.SMEM((THREADS,), jnp.int32),
        },
        reduces=True,
    )[0]


class _Head:
    """Scores are kept as their bits, which have the same order, and -1 is past the last."""

    def __init__(
        self,
        refs: _Inputs,
        scratch: dict[str, Any],
        scores: Ref,
        seq: jax.Array,
        head: jax.Array,
        page_size: int,
    ) -> None:
        self.refs, self.scratch, self.seq, self.head = refs, scratch, seq, head
        self.scores, self.block = scores, lax.axis_index("block")
        self.page_size, self.per_page = page_size, refs.summaries.planes[0].shape[2]
        self.keys = jnp.minimum(refs.kv_lens[seq], refs.summaries.table.shape[1] * page_size)
        each = page_size // self.per_page
        self.length = div(self.keys + (each - 1), each)
        self.spans = div(self.length + (_SPAN - 1), _SPAN)
        self.layout = plgpu.Layout.WG_STRIDED((_SPAN,), vec_size=4)

    def score(self) -> None:
        """A first pass finds each softmax's denominator. It ends with the first span."""
        group = self.refs.probes.shape[2]

        def add_up(back: jax.Array, sums: list[Any]) -> list[Any]:
            span, updated = self.spans - 1 - back, []
            self._multiply(span)
            for member, (peak, total) in enumerate(sums):
                logits = self._logits(span, member)
                top = jnp.maximum(peak, logits.max())
                updated.append((top, total * jnp.exp(peak - top) + jnp.exp(logits - top).sum()))
            return updated

        sums = lax.fori_loop(0, self.spans, add_up, [(jnp.float32(LOWEST), jnp.float32(0))] * group)

        @pl.loop(0, self.spans)
        def weigh(span: jax.Array) -> None:
            pl.when(span > 0)(lambda: self._multiply(span))
            weights = (
                jnp.exp(self._logits(span, member) - peak) * (1 / total)
                for member, (peak, total) in enumerate(sums)
            )
            bits = lax.bitcast_convert_type(functools.reduce(jnp.add, weights), jnp.int32)
            bits = jnp.where(self._index(span) < self.length, jnp.maximum(bits, 0), -1)
            self.scores[self.block, nth_slice(span, _SPAN)] = bits

    def cutoff(self, best: int) -> Cutoff:
        room = self.scores.shape[1]
        return find_cutoff(self._count, best, total=self.length, room=room, signed=False)

    def list_pages(self, cutoff: Cutoff, chosen: Ref) -> jax.Array:
        """Writes the chosen pages' columns in order, and returns how many keys they hold."""
        layout, counts = plgpu.Layout.WG_STRIDED((THREADS,), vec_size=1), self.scratch["counts"]
        thread, newest = iota((THREADS,), 0, layout), div(self.keys - 1, self.page_size)
        counts[...] = thread  # Its barrier lets a thread read the scores that others wrote.

        def some_pages(turn: jax.Array, listed: jax.Array) -> jax.Array:
            column = turn * THREADS + thread
            first = jnp.minimum(column, newest) * self.per_page

            def one_row(row: jax.Array, found: jax.Array) -> jax.Array:
                scores = gather(self.scores, self.block, first + row, layout=layout)
                return found | cutoff.passes(scores, first + row).astype(jnp.int32)

            found = lax.fori_loop(0, self.per_page, one_row, (column == newest).astype(jnp.int32))
            total = found = jnp.where(column <= newest, found, 0)
            for distance in (2**i for i in range(THREADS.bit_length() - 1)):  # A running total.
                counts[...] = total
                before = gather(counts, jnp.maximum(thread - distance, 0), layout=layout)
                total += jnp.where(thread >= distance, before, 0)
            place = self.seq, self.head, listed + total
            scatter(chosen, place, column, found != 0, layout=layout)
            return listed + found.sum()

        listed = lax.fori_loop(0, div(newest, THREADS) + 1, some_pages, jnp.int32(0))
        return self.keys - (newest + 1 - listed) * self.page_size

    def _multiply(self, span: jax.Array) -> None:
        """Fills `logits`. Past the sequence's end, a tile repeats the last summary."""
        pages, probes = self.refs.summaries, self.refs.probes
        (plane,), shape = pages.planes, (_TILE, probes.shape[3])
        layout = copy_layout(shape, jnp.dtype(jnp.bfloat16))
        by_row, by_column = layout.reduce(1), layout.reduce(0)
        channel = iota(shape[1:], 0, by_column)

        def spread(x: jax.Array, axis: int) -> jax.Array:
            return plgpu.layout_cast(lax.broadcast_in_dim(x, shape, [axis]), layout)

        @pl.loop(0, div(jnp.minimum(self.length - span * _SPAN, _SPAN) + (_TILE - 1), _TILE))
        def one_tile(tile: jax.Array) -> None:
            index = span * _SPAN + tile * _TILE + iota((_TILE,), 0, by_row)
            index = jnp.minimum(index, self.length - 1)
            column = div(index, self.per_page)
            page = pages.in_pool(gather(pages.table, pages.rows[self.seq], column, layout=by_row))
            place = spread(page, 0), self.head, spread(rem(index, self.per_page), 0)
            values = _as_float(
                gather(plane, *place, spread(channel, 1), layout=layout, in_runs=True)
            )

            @pl.loop(0, probes.shape[2])
            def one_query(member: jax.Array) -> None:
                place = self.seq, self.head, member, channel
                probe = gather(probes, *place, layout=by_column, in_runs=True)
                into = self.scratch["logits"].at[member, nth_slice(tile, _TILE)]
                store_untiled(into, (values * spread(probe, 1)).sum(axis=1))

    def _index(self, span: jax.Array) -> jax.Array:
        return span * _SPAN + iota((_SPAN,), 0, self.layout)

    def _logits(self, span: jax.Array, member: int) -> jax.Array:
        logits = plgpu.load(self.scratch["logits"].at[member], layout=self.layout, optimized=False)
        return jnp.where(self._index(span) < self.length, logits, -jnp.inf)

    def _count(self, cutoff: Cutoff) -> jax.Array:
        def add(span: jax.Array, total: jax.Array) -> jax.Array:
            own = self.scores.at[self.block, nth_slice(span, _SPAN)]
            scores = plgpu.load(own, layout=self.layout, optimized=False)
            return total + cutoff.passes(scores, self._index(span)).astype(jnp.int32).sum()

        return lax.fori_loop(0, self.spans, add, jnp.int32(0))


def _as_float(bits: jax.Array) -> jax.Array:
    if bits.dtype == jnp.uint8:
        return lax.bitcast_convert_type(bits.astype(jnp.uint16) << 8, jnp.float16).astype("float32")
    return lax.bitcast_convert_type(bits.astype(jnp.uint32) << 16, jnp.float32)

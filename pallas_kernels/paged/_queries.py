"""Moves a warpgroup's 64 query rows into shared memory, and its results out."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.config import MAX_HEAD_DIM, ROWS, Config
from pallas_kernels.paged._rules import nth_slice, rows_for_tma
from pallas_kernels.paged._tiles import (
    Ref,
    changing_zero,
    copy_layout,
    div,
    rem,
    swizzle_columns,
    tiled_smem,
)
from pallas_kernels.paged._work import Item, Part


class QueryRefs(NamedTuple):
    q: Ref
    out: Ref
    lse: Ref


class Rows(NamedTuple):
    """For each of a warpgroup's rows. The token of one that is not live may be out of range."""

    token: jax.Array  # Its index in the batch.
    head: jax.Array  # The query head.
    live: jax.Array


class SlottedQueries:
    """Works for any shape. XLA lays the queries out by KV head, and collects the results.

    `q` is `[kv_heads, tokens * group + padding, dim]`, and each item has its own slot of `out`.
    """

    def __init__(
        self, config: Config, refs: QueryRefs, scratch: dict[str, Any], part: Part
    ) -> None:
        self.config, self.refs, self.scratch, self.part = config, refs, scratch, part
        self.tile = scratch["q"].at[0 if config.shares_queries else part.consumer]

    @classmethod
    def scratch_types(cls, config: Config) -> dict[str, Any]:
        consumers = config.tuning.consumers
        tiles = 1 if config.shares_queries else consumers
        types = {"q": tiled_smem((tiles, ROWS, config.head_dim), config.dtype)}
        if config.shares_queries:
            types["meeting"] = plgpu.Barrier(num_arrivals=consumers)
        if config.stored_rows < ROWS:
            types["staging"] = plgpu.SMEM((consumers, ROWS, config.stored_columns), jnp.float32)
        return types

    def rows(self, item: Item, row: jax.Array) -> Rows:
        row, group = self._first_row(item) + row, self.config.group
        live = row < item.tile.first_row + item.tile.rows
        return Rows(div(row, group), item.head * group + rem(row, group), live)

    def load(self, item: Item) -> Ref:
        source = self.refs.q.at[item.head]
        if not self.config.shares_queries:
            self._retile(source.at[pl.ds(self._first_row(item), ROWS)], self.tile)
            return self.tile
        half, consumer = ROWS // 2, self.part.consumer
        source = source.at[pl.ds(self._first_row(item) + consumer * half, half)]
        self._meet()  # The other has finished with the last item's queries.
        self._retile(source, self.tile.at[nth_slice(consumer, half)])
        self._meet()
        return self.tile

    def in_step(self, q: Ref, step: jax.Array) -> Ref:
        """The loaded queries, as a step should address them."""
        return self.scratch["q"].at[changing_zero(step)] if self.config.has_many_descriptors else q

    def store(self, item: Item, out: jax.Array, lse: jax.Array) -> None:
        @pl.when(self.part.columns == 0 if self.config.column_parts > 1 else True)
        def store_lse() -> None:
            self.refs.lse[item.slot, self.part.rows] = lse

        self._store_output(item, out.astype(self.refs.out.dtype))

    def _meet(self) -> None:
        plgpu.barrier_arrive(self.scratch["meeting"])
        plgpu.barrier_wait(self.scratch["meeting"])

    def _first_row(self, item: Item) -> jax.Array:
        return item.tile.first_row + self.part.rows * self.config.consumer_rows

    def _retile(self, source: Ref, target: Ref) -> None:
        rows, columns = source.shape
        width = columns if columns <= MAX_HEAD_DIM else swizzle_columns(columns)
        layout = copy_layout((rows, width), source.dtype)

        def move(part: Any) -> None:
            target[:, part] = plgpu.load(source.at[:, part], layout=layout, optimized=False)

        if width == columns:
            move(slice(None))
        else:
            pl.loop(0, columns // width, unroll=3)(lambda index: move(nth_slice(index, width)))
        if self.config.target.has_wgmma:
            plgpu.commit_smem()

    def _store_output(self, item: Item, out: jax.Array) -> None:
        slot = self.refs.out.at[item.slot, self.part.rows, self.part.columns]
        pieces, rows, columns = slot.shape
        if rows == ROWS:
            _store_untiled(slot.at[0], out)
            return
        # Registers can be stored only 64 rows at a time.
        staging = self.scratch["staging"].at[self.part.consumer]
        for piece in range(pieces):
            _store_untiled(staging, out[:, piece * columns : (piece + 1) * columns])
            slot[piece] = staging[:rows]


class InPlaceQueries(SlottedQueries):
    """TMA reads `q` and writes `out`, both `[tokens, heads, dim]`, one head of the group at a time.

    So a tile's rows run through its tokens once for each head. A tiled copy could start only at
    every eighth token, so the copies go through an untiled buffer.
    """

    @classmethod
    def scratch_types(cls, config: Config) -> dict[str, Any]:
        consumers = config.tuning.consumers
        return super().scratch_types(config) | {
            "staging": plgpu.SMEM((consumers, ROWS, config.head_dim), config.dtype),
            "staged": plgpu.Barrier(num_arrivals=config.group, num_barriers=consumers),
        }

    @property
    def _length(self) -> int:
        return ROWS // self.config.group

    def rows(self, item: Item, row: jax.Array) -> Rows:
        group, head = self.config.group, div(row, self._length)
        token = self._first_token(item) + rem(row, self._length)
        live = (head < group) & (token * group < item.tile.first_row + item.tile.rows)
        return Rows(token, item.head * group + jnp.minimum(head, group - 1), live)

    def load(self, item: Item) -> Ref:
        staged = self.scratch["staged"].at[self.part.consumer]
        for in_smem, in_gmem in self._views(item, self.refs.q, 0, self._length):
            plgpu.copy_gmem_to_smem(in_gmem, in_smem, staged)
        plgpu.barrier_wait(staged)
        self._retile(self.scratch["staging"].at[self.part.consumer], self.tile)
        return self.tile

    def _first_token(self, item: Item) -> jax.Array:
        return div(self._first_row(item), self.config.group)

    def _views(self, item: Item, array: Ref, token: Any, count: int) -> list[tuple[Ref, Ref]]:
        """For each head: `count` of the tile's tokens in the staging buffer, and in `array`."""
        staging, group = self.scratch["staging"].at[self.part.consumer], self.config.group
        tokens = pl.ds(self._first_token(item) + token, count)
        return [
            (
                rows_for_tma(staging, head * self._length + token, stride=1, count=count),
                array.at[tokens, item.head * group + head],
            )
            for head in range(group)
        ]

    def _store_output(self, item: Item, out: jax.Array) -> None:
        self.tile[...] = out  # A detour, but neither store then has bank conflicts.
        rows = plgpu.load(self.tile, layout=copy_layout(out.shape, out.dtype))
        _store_untiled(self.scratch["staging"].at[self.part.consumer], rows)
        plgpu.commit_smem()

        def copy(token: Any, count: int) -> None:
            for in_smem, in_gmem in self._views(item, self.refs.out, token, count):
                plgpu.copy_smem_to_gmem(in_smem, in_gmem)

        # Rows past the tile's last token belong to the next sequence.
        live = div(item.tile.rows, self.config.group) - self.part.consumer * self._length
        lax.cond(
            live >= self._length,
            functools.partial(copy, 0, self._length),
            lambda: pl.loop(0, jnp.maximum(live, 0))(functools.partial(copy, count=1)),
        )
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)


def _store_untiled(ref: Ref, value: jax.Array) -> None:
    """A store that is allowed to have bank conflicts, which before JAX 0.12 every store was."""
    if hasattr(plgpu, "store"):
        plgpu.store(ref, value, optimized=False)
    else:
        ref[...] = value

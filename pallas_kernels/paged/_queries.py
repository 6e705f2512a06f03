"""Moves a warpgroup's query rows into shared memory, and its results out.

`q` and the result are `[tokens, heads, dim]`, and are read and written where they lie, each row
through an address of its own. So a sequence may start at any token, and a group may have any size.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common._inline import gather, scatter
from pallas_kernels.common._rules import nth_slice
from pallas_kernels.common._tiles import (
    Layout,
    Ref,
    by_element,
    changing_zero,
    copy_layout,
    div,
    iota,
    rem,
    swizzle_columns,
    tiled_smem,
)
from pallas_kernels.config import ROWS, Config
from pallas_kernels.limits import MAX_HEAD_DIM
from pallas_kernels.paged._work import Item, Part


class QueryRefs(NamedTuple):
    """The slots are for the pieces of a segment after its first. With no cuts there are none."""

    q: Ref
    out: Ref
    lse: Ref
    slot_out: Ref = None
    slot_lse: Ref = None


class Rows(NamedTuple):
    """For each of a warpgroup's rows. One that is not live repeats the tile's last."""

    token: jax.Array  # Its index in the batch.
    head: jax.Array  # The query head.
    live: jax.Array
    in_tile: jax.Array  # Its number among the tile's rows.


class Queries:
    def __init__(
        self, config: Config, refs: QueryRefs, scratch: dict[str, Any], part: Part
    ) -> None:
        self.config, self.refs, self.scratch, self.part = config, refs, scratch, part
        self._place = 0 if config.relays else part.consumer
        self.tile = scratch["q"].at[self._place]

    @classmethod
    def scratch_types(cls, config: Config) -> dict[str, Any]:
        return {"q": tiled_smem((config.query_tiles, config.rows, config.head_dim), config.dtype)}

    def rows(self, item: Item, layout: Layout, *, anew: bool = False) -> Rows:
        """As columns beside a tile with this layout.

        `anew` keeps the compiler from holding an earlier call's in registers throughout the loop.
        """
        rows = self.config.rows
        first = self.part.rows * rows + (changing_zero(item.end) if anew else 0)
        own, group = first + iota((rows,), 0, layout.reduce(1)), self.config.group
        row = item.tile.first_row + jnp.minimum(own, item.tile.rows - 1)
        return Rows(div(row, group), item.head * group + rem(row, group), own < item.tile.rows, own)

    def load(self, item: Item) -> Ref:
        height, columns = self.config.rows, self.config.head_dim
        shape = (
            height,
            columns if height * columns <= ROWS * MAX_HEAD_DIM else swizzle_columns(columns),
        )
        layout = copy_layout(shape, self.config.dtype)
        rows = self.rows(item, layout)

        def read(first: jax.Array | int) -> jax.Array:
            index = by_element((rows.token, rows.head), first, shape, layout)
            return gather(self.refs.q, *index, layout=layout, in_runs=True)

        if shape[1] == columns:
            self.tile[...] = read(0)
        else:
            parts = columns // shape[1]

            @pl.loop(0, parts, unroll=next(n for n in (3, 4, 2, 1) if parts % n == 0))
            def some_columns(index: jax.Array) -> None:
                self.tile[:, nth_slice(index, shape[1])] = read(index * shape[1])

        if self.config.reads_smem_itself:
            plgpu.commit_smem()
        return self.tile

    def in_step(self, q: Ref, step: jax.Array) -> Ref:
        """The loaded queries, as a step should address them."""
        if self.config.tuning.q_in_registers or not self.config.has_many_descriptors:
            return q
        return self.scratch["q"].at[self._place + changing_zero(step)]

    def store(self, item: Item, out: jax.Array, lse: jax.Array | None, layout: Layout) -> None:
        """Writes the live rows, to their places or to the item's slot."""
        config, first_layout = self.config, layout
        if not config.split and out.shape == self.tile.shape:
            # A detour through the queries' tile, after which a thread stores 16 bytes and not 4.
            self.tile[...] = out.astype(config.dtype)
            out = plgpu.load(self.tile, layout=(layout := copy_layout(out.shape, config.dtype)))

        def write(to_out: Ref, to_lse: Ref, *, to_slot: bool) -> None:
            first = self.part.columns * config.own_columns
            self._write(item, to_out, out.astype(to_out.dtype), first, layout, to_slot=to_slot)
            if lse is not None:
                self._write_lse(item, to_lse, lse, self.part.columns, first_layout, to_slot=to_slot)

        self._to_its_place(item, write)

    def store_columns(
        self, item: Item, out: jax.Array, first: jax.Array, lse: jax.Array, layout: Layout
    ) -> None:
        """The same for columns from `first` on, where each thread has a row of its own."""

        def write(to_out: Ref, to_lse: Ref, *, to_slot: bool) -> None:
            wide = plgpu.Layout.TCGEN05_TMEM_NATIVE(16 // to_out.dtype.itemsize)
            values = plgpu.layout_cast(plgpu.layout_cast(out.astype(to_out.dtype), layout), wide)
            self._write(item, to_out, values, first, wide, to_slot=to_slot)
            self._write_lse(item, to_lse, lse, first, layout, to_slot=to_slot)

        self._to_its_place(item, write)

    def _to_its_place(self, item: Item, write: Callable[..., None]) -> None:
        refs = self.refs
        if refs.slot_out is None:
            return write(refs.out, refs.lse, to_slot=False)
        return lax.cond(
            item.slot < 0,
            lambda: write(refs.out, refs.lse, to_slot=False),
            lambda: write(refs.slot_out, refs.slot_lse, to_slot=True),
        )

    def _places(self, item: Item, layout: Layout, to_slot: bool) -> tuple[jax.Array, ...]:
        rows = self.rows(item, layout, anew=True)
        return rows.live, *((item.slot, rows.in_tile) if to_slot else (rows.token, rows.head))

    def _write(
        self, item: Item, to: Ref, out: jax.Array, first: jax.Array, layout: Layout, to_slot: bool
    ) -> None:
        live, *index = by_element(self._places(item, layout, to_slot), first, out.shape, layout)
        scatter(to, index, out, live, layout=layout, in_runs=True)

    def _write_lse(
        self, item: Item, to: Ref, lse: jax.Array, first: jax.Array, layout: Layout, to_slot: bool
    ) -> None:
        """It goes with the columns for which `first` is 0."""
        live, *index = self._places(item, layout, to_slot)
        scatter(to, index, lse, live & (first == 0), layout=layout.reduce(1))

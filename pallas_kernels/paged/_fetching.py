"""Brings keys and values in row by row, where whole pages cannot be copied as they are.

That is so for a token's chosen keys, which lie anywhere, and for 4-bit pages, whose rows are too
short for the copy engines. With TMA's GPUs, other warpgroups than the consumers do it, ahead of
them. On the rest, the one consumer does.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common._inline import gather
from pallas_kernels.common._rows import copy_rows, from_fp8, widen_fp4
from pallas_kernels.common._rules import nth_slice
from pallas_kernels.common._tiles import (
    Layout,
    Ref,
    by_element,
    copy_layout,
    iota,
    rem,
    swizzle_columns,
    tiled_smem,
)
from pallas_kernels.config import Config
from pallas_kernels.paged._pipeline import Pipeline, arrive_when_read, spent_barriers
from pallas_kernels.paged._work import Item

_MOST_ELEMENTS = {1: 32 * 128, 3: 128 * 128, 4: 16 * 128}  # In registers at once, by warpgroups.


class Fetching(Pipeline):
    """Of two helpers, one takes the keys and one the values, or each takes half a latent."""

    @classmethod
    def scratch_types(cls, config: Config) -> dict[str, Any]:
        tuning, roles = config.tuning, config.plane_dims
        ring = tuning.stages, tuning.keys
        types: dict[str, Any] = {"rings": [tiled_smem((*ring, n), config.dtype) for n in roles]}
        if config.target.has_tma:
            full = plgpu.Barrier(num_arrivals=_sharers(config), num_barriers=tuning.stages)
            types["full"] = [full] * len(roles)
            types["free"] = [spent_barriers(config, tuning.stages)] * len(roles)
        return types

    def load(self, item: Item, helper: jax.Array) -> None:
        """A helper's part of an item."""
        share = helper if _sharers(self.config) > 1 else jnp.int32(0)

        def run(*roles: int) -> None:
            @pl.loop(item.begin, item.end)
            def one_step(step: jax.Array) -> None:
                for role in roles:
                    free, full = (self._barrier(n, role, item, step) for n in ("free", "full"))
                    pl.when(step + item.lead >= self.stages)(
                        functools.partial(plgpu.barrier_wait, free)
                    )
                    self._fill(role, item, step, share)
                    plgpu.commit_smem()
                    plgpu.barrier_arrive(full)

        if _sharers(self.config) == self.config.helpers:
            return run(*self.roles)
        if self.config.latent:
            return lax.cond(helper == 0, lambda: run(0), lambda: None)
        return lax.cond(helper == 0, lambda: run(0), lambda: run(1))

    def start(self, item: Item) -> None:
        """Nothing is loaded ahead, or else the helpers have started already."""

    def acquire(self, role: int, item: Item, step: jax.Array) -> Ref:
        if self.config.target.has_tma:
            plgpu.barrier_wait(self._barrier("full", role, item, step))
        else:
            self._fill(role, item, step, jnp.int32(0))
        return self.tile(role, item, step)

    def release(self, role: int, item: Item, step: jax.Array) -> None:
        if self.config.target.has_tma:
            arrive_when_read(self.config, self._barrier("free", role, item, step))

    def _barrier(self, name: str, role: int, item: Item, step: jax.Array) -> Ref:
        return self.scratch[name][role].at[self._stage(item, step)]

    def _fill(self, role: int, item: Item, step: jax.Array, share: jax.Array) -> None:
        """Rows that are not in use become 0, and no memory that only they name is read."""
        config, tile = self.config, self.tile(role, item, step)
        rows, columns = self.keys // _sharers(config), tile.shape[1]
        if config.kv_dtype is None:
            layout = copy_layout((rows, 64), config.dtype)
            used, page, slot = self._places(item, step * self.keys, rows, layout)
            place = by_element((used, page, item.head, slot), 0, (rows, 64), layout)
            return copy_rows(tile, self.pages.planes[role], *place, layout=layout)

        # All of a patch's loads start before any is used, so it is as large as registers allow.
        most = _MOST_ELEMENTS[config.tuning.consumers + config.helpers]
        most //= 1 if config.fp4 else 2
        width = swizzle_columns(columns)
        height = next((n for n in (128, 64) if n <= rows and n * columns <= most), 32)
        layout, across = copy_layout((height, width), config.dtype), columns // width
        together = next(
            n
            for n in range(across, 0, -1)
            if across % n == 0 and (n == 1 or n * width * height <= max(most, 32 * 64) * 9 // 8)
        )

        @pl.loop(0, rows // height)
        def some_rows(down: jax.Array) -> None:
            down += share * (rows // height)
            places = self._places(item, step * self.keys + down * height, height, layout)

            @pl.loop(0, across // together)
            def some_columns(turn: jax.Array) -> None:
                strips = [turn * together + i for i in range(together)]
                read = functools.partial(self._read, role, item, places, (height, width), layout)
                for strip, widen in zip(strips, [read(i * width) for i in strips], strict=True):
                    tile[nth_slice(down, height), nth_slice(strip, width)] = widen()

    def _places(
        self, item: Item, first: jax.Array, rows: int, layout: Layout
    ) -> tuple[jax.Array, ...]:
        """For each row from key `first` on: whether it is in use, its page and its slot there."""
        by_row, tile = layout.reduce(1), item.tile
        key, read = first + iota((rows,), 0, by_row), functools.partial(gather, layout=by_row)
        used = (key >= tile.live_start) & (key < tile.live_stop)
        key = jnp.maximum(jnp.minimum(key, tile.live_stop - 1), tile.live_start)
        if self.config.indexed:
            listed = read(self.pages.listed, tile.seq, key)
            key = jnp.where(tile.live_stop > 0, listed, 0)
        return used, self.page(item, key, read), rem(key, self.config.page_size)

    def _read(
        self,
        role: int,
        item: Item,
        places: tuple[jax.Array, ...],
        shape: tuple[int, int],
        layout: Layout,
        first: jax.Array,
    ) -> Any:
        """Loads a patch from column `first`. Returns a function that gives it in 16 bits."""
        config, plane, (used, page, slot) = self.config, self.pages.planes[role], places
        used, *row, column = by_element((used, page, item.head, slot), first, shape, layout)
        if config.fp4:
            scales = gather(self.pages.blocks[role], *row, column >> 4, layout=layout)
            finish = widen_fp4(plane, *row, column, layout=layout)
            return lambda: finish(jnp.where(used, from_fp8(config.target, scales, config.dtype), 0))
        bits = gather(plane, *row, column, layout=layout, in_runs=True)
        if config.fp8:
            return lambda: jnp.where(used, from_fp8(config.target, bits, config.dtype), 0)
        scales = jnp.where(used, gather(self.pages.scales[role], *row, layout=layout), 0.0)
        return lambda: (bits.astype("int32").astype("float32") * scales).astype(config.dtype)


def _sharers(config: Config) -> int:
    """How many helpers fill one tile. Each takes at least 32 rows."""
    return min(max(config.helpers, 1), config.tuning.keys // 32) if config.latent else 1

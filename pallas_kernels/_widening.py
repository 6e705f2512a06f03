"""Turns 8-bit pages into the 16-bit tiles that the tensor cores multiply.

With TMA a warpgroup of its own does it, between the loader and the consumers. Without, the one
consumer does. fp8 converts exactly, and its scales are applied to the scores and the output. An
int8 row is multiplied by its own scale here.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels._inline import gather
from pallas_kernels._pipeline import Pipeline, Source, for_each_strip, zero_unused_rows
from pallas_kernels._tiles import Layout, Ref, div, rem, swizzle_columns, tiled_smem
from pallas_kernels._work import Item
from pallas_kernels.config import Config

_THREADS = 128


class Widening(Source):
    def __init__(self, config: Config, narrow: Pipeline, scratch: dict[str, Any]) -> None:
        self.config, self.narrow, self.scratch = config, narrow, scratch
        self.stages = config.wide_stages

    @classmethod
    def scratch_types(cls, config: Config) -> dict[str, Any]:
        if config.kv_dtype is None:
            return {}
        ring = config.wide_stages, config.tuning.keys
        types: dict[str, Any] = {
            "wide": [tiled_smem((*ring, n), config.dtype) for n in config.plane_dims]
        }
        if not config.fp8:
            types["row_scales"] = plgpu.SMEM((_THREADS,), jnp.float32)
        if config.target.has_tma:
            for name, arrivals in ("widened", 1), ("spent", config.tuning.consumers):
                barriers = plgpu.Barrier(num_arrivals=arrivals, num_barriers=config.wide_stages)
                types[name] = [barriers for _ in config.plane_dims]
        return types

    def convert(self, item: Item) -> None:
        """The converting warpgroup's part of an item."""

        @pl.loop(item.begin, item.end)
        def one_step(step: jax.Array) -> None:
            for role in range(len(self.config.plane_dims)):
                self._hand_over(role, item, step)

    def _hand_over(self, role: int, item: Item, step: jax.Array) -> None:
        spent = self._barrier("spent", role, item, step)
        pl.when(step + item.lead >= self.stages)(lambda: plgpu.barrier_wait(spent))
        self._widen(role, item, step)  # Its release commits these stores too.
        plgpu.barrier_arrive(self._barrier("widened", role, item, step))

    def start(self, item: Item) -> None:
        self.narrow.start(item)

    def acquire(self, role: int, item: Item, step: jax.Array) -> Ref:
        if self.config.target.has_tma:
            plgpu.barrier_wait(self._barrier("widened", role, item, step))
        else:
            self._widen(role, item, step)
        return self.tile(role, item, step)

    def tile(self, role: int, item: Item, step: jax.Array) -> Ref:
        return self.scratch["wide"][role].at[rem(step + item.lead, self.stages)]

    def release(self, role: int, item: Item, step: jax.Array) -> None:
        if self.config.target.has_tma:
            plgpu.barrier_arrive(self._barrier("spent", role, item, step))

    def _barrier(self, name: str, role: int, item: Item, step: jax.Array) -> Ref:
        return self.scratch[name][role].at[rem(step + item.lead, self.stages)]

    def _widen(self, role: int, item: Item, step: jax.Array) -> None:
        config, wide = self.config, self.tile(role, item, step)
        if not config.fp8:
            self.scratch["row_scales"][...] = self._row_scales(role, item, step)
        narrow = self.narrow.acquire(role, item, step)

        def one_strip(rows: Any, row: jax.Array, layout: Layout) -> None:
            if not config.fp8:
                scale = gather(self.scratch["row_scales"], row, layout=layout)
            for first in range(0, wide.shape[1], width := swizzle_columns(wide.shape[1])):
                part = rows, pl.ds(first, width)
                values = plgpu.load(narrow.at[part], layout=layout, optimized=False)
                if config.fp8:  # The GPU converts fp8 only to float16.
                    values = lax.bitcast_convert_type(values, jnp.float8_e4m3fn).astype("float16")
                    values = values if config.dtype == jnp.float16 else values.astype("float32")
                else:
                    values = values.astype("bfloat16").astype("float32") * scale
                wide[part] = values.astype(config.dtype)

        for_each_strip(wide, swizzle_columns(wide.shape[1]), one_strip)
        if role == len(config.plane_dims) - 1:
            zero_unused_rows(config, wide, item, step, swizzle_columns(wide.shape[1]))
        self.narrow.release(role, item, step)

    def _row_scales(self, role: int, item: Item, step: jax.Array) -> jax.Array:
        """Each thread fetches one key's."""
        pages, size, keys = self.narrow.pages, self.config.page_size, self.config.tuning.keys
        layout = plgpu.Layout.WG_STRIDED((_THREADS,), vec_size=1)
        thread = plgpu.broadcasted_iota(jnp.int32, (_THREADS,), 0, layout=layout)
        key = step * keys + jnp.minimum(thread, keys - 1)
        column = jnp.minimum(div(key, size), pages.table.shape[1] - 1)
        listed = gather(pages.table, pages.rows[item.tile.seq], column, layout=layout)
        page = self.narrow.in_pool(listed)
        return gather(pages.scales[role], page, item.head, rem(key, size), layout=layout)

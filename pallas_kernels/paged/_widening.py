"""Turns 8-bit pages into the 16-bit tiles that the tensor cores multiply.

With TMA a warpgroup of its own does it, between the loader and the consumers. Without, the one
consumer does. fp8 converts exactly, and its scales are applied to the scores and the output. An
int8 row is multiplied by its own scale here.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common._inline import gather
from pallas_kernels.common._rows import from_fp8
from pallas_kernels.common._tiles import (
    THREADS,
    Layout,
    Ref,
    changing_zero,
    iota,
    rem,
    store_untiled,
    swizzle_columns,
    tiled_smem,
)
from pallas_kernels.config import Config
from pallas_kernels.paged._pipeline import (
    VALUES,
    Pipeline,
    Source,
    arrive_when_read,
    for_each_patch,
    spent_barriers,
    zero_unused_rows,
)
from pallas_kernels.paged._work import Item


class Widening(Source):
    def __init__(self, config: Config, narrow: Pipeline, scratch: dict[str, Any]) -> None:
        self.config, self.narrow, self.scratch = config, narrow, scratch
        self.stages = config.wide_stages

    @classmethod
    def scratch_types(cls, config: Config) -> dict[str, Any]:
        if not config.widens:
            return {}
        ring = config.wide_stages, config.tuning.keys
        types: dict[str, Any] = {
            "wide": [
                tiled_smem((*ring, n), config.dtype, _swizzle(config, role))
                for role, n in enumerate(config.plane_dims)
            ]
        }
        if not config.fp8:
            types["row_scales"] = plgpu.SMEM((THREADS,), jnp.float32)
        if config.target.has_tma:
            roles, stages = len(config.plane_dims), config.wide_stages
            types["widened"] = [plgpu.Barrier(num_barriers=stages)] * roles
            types["spent"] = [spent_barriers(config, stages)] * roles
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
        lone = self.stages == 1 and self.config.has_many_descriptors
        stage = changing_zero(step) if lone else rem(step + item.lead, self.stages)
        return self.scratch["wide"][role].at[stage]

    def release(self, role: int, item: Item, step: jax.Array) -> None:
        if self.config.target.has_tma:
            arrive_when_read(self.config, self._barrier("spent", role, item, step))

    def _barrier(self, name: str, role: int, item: Item, step: jax.Array) -> Ref:
        return self.scratch[name][role].at[rem(step + item.lead, self.stages)]

    def _widen(self, role: int, item: Item, step: jax.Array) -> None:
        config, wide = self.config, self.tile(role, item, step)
        if not config.fp8:
            self.scratch["row_scales"][...] = self._row_scales(role, item, step)
        narrow = self.narrow.acquire(role, item, step)

        def widen(patch: Any, row: jax.Array, layout: Layout) -> None:
            values = plgpu.load(narrow.at[patch], layout=layout, optimized=False)
            if config.fp8:
                values = from_fp8(config.target, values, config.dtype)
            else:  # Through bfloat16 is faster, but Mosaic's way there needs Hopper or newer.
                values = values.astype("bfloat16" if config.target.has_tma else "int32")
                values = values.astype("float32")
                values *= gather(self.scratch["row_scales"], row, layout=layout)
            if _swizzle(config, role) == width:
                wide[patch] = values.astype(config.dtype)
            else:
                store_untiled(wide.at[patch], values.astype(config.dtype))

        width = swizzle_columns(wide.shape[1])
        # Each patch waits for its loads and at two barriers, so it is as large as registers allow.
        roomy = config.target.has_tma and config.tuning.consumers == 1
        height = min(config.tuning.keys, 128 if roomy else 64 if config.fp8 else 32)
        for_each_patch(wide, wide.shape[1], (height, width), widen)
        if role == len(config.plane_dims) - 1:
            zero_unused_rows(config, wide, item, step, _swizzle(config, role))
        self.narrow.release(role, item, step)

    def _row_scales(self, role: int, item: Item, step: jax.Array) -> jax.Array:
        """Each thread fetches one key's."""
        pages, size, keys = self.narrow.pages, self.config.page_size, self.config.tuning.keys
        layout = plgpu.Layout.WG_STRIDED((THREADS,), vec_size=1)
        thread = iota((THREADS,), 0, layout)
        key = step * keys + jnp.minimum(thread, keys - 1)
        page = self.narrow.page(item, key, functools.partial(gather, layout=layout))
        return gather(pages.scales[role], page, item.head, rem(key, size), layout=layout)


def _swizzle(config: Config, role: int) -> int:
    """The width of a converted tile's swizzle. `wgmma` takes values in squares of that size."""
    width = swizzle_columns(config.plane_dims[role])
    return min(width, config.tuning.keys) if config.wide and role == VALUES else width

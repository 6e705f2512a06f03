"""Brings pages into a ring of shared-memory stages, a step of keys or values at a time.

A consumer calls `acquire` for a step's tile, and `release` once it has finished reading it.
"""

import abc
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels._rules import nth_slice, rows_for_tma
from pallas_kernels._tiles import Ref, copy_layout, div, rem, swizzle_columns, tiled_smem
from pallas_kernels._work import Item
from pallas_kernels.config import Config

KEYS, VALUES = 0, 1


class PageRefs(NamedTuple):
    """The kernel's inputs that locate a key: `planes[role][table[rows[seq], column] + offset]`."""

    planes: tuple[Ref, Ref]
    table: Ref
    rows: Ref
    offset: Ref


def _swizzle(config: Config, columns: int) -> int:
    """The width of a ring's tiles. `cp.async` needs a copy's tiles to divide among four warps."""
    width = swizzle_columns(columns)
    divides = config.copy_rows // 8 * columns // width % 4 == 0
    return width if config.target.has_tma or divides else width // 2


class Pipeline(abc.ABC):
    """What does not depend on the copy instruction."""

    def __init__(self, config: Config, pages: PageRefs, scratch: dict[str, Any]) -> None:
        self.config, self.pages, self.scratch = config, pages, scratch
        self.keys, self.stages = config.tuning.keys, config.tuning.stages

    @classmethod
    def scratch_types(cls, config: Config) -> dict[str, Any]:
        ring = config.tuning.stages, config.tuning.keys
        sizes = config.head_dim, config.v_dim
        return {"rings": [tiled_smem((*ring, n), config.dtype, _swizzle(config, n)) for n in sizes]}

    @abc.abstractmethod
    def start(self, item: Item) -> None:
        """Called by the consumer before an item's first step."""

    @abc.abstractmethod
    def acquire(self, role: int, item: Item, step: jax.Array) -> Ref:
        """Waits for a step's keys or values. Unused rows of the values are 0."""

    @abc.abstractmethod
    def release(self, role: int, item: Item, step: jax.Array) -> None:
        """Lets them be overwritten. Every matmul that reads them must have finished."""

    def _stage(self, item: Item, step: jax.Array) -> jax.Array:
        return rem(step + item.lead, self.stages)

    def tile(self, role: int, item: Item, step: jax.Array) -> Ref:
        return self.scratch["rings"][role].at[self._stage(item, step)]

    def _page(self, item: Item, key: jax.Array) -> jax.Array:
        """The page that the table names for `key`, moved inside the pool if it is not there."""
        table, pool = self.pages.table, self.pages.planes[KEYS].shape[0]
        row = self.pages.rows[item.tile.seq]
        column = jnp.minimum(div(key, self.config.page_size), table.shape[1] - 1)
        return jnp.minimum(jnp.maximum(table[row, column] + self.pages.offset[0], 0), pool - 1)

    def _source(self, role: int, item: Item, page: jax.Array, key: jax.Array) -> Ref:
        rows, whole = self.config.copy_rows, self.pages.planes[role].at[page, item.head]
        if rows == self.config.page_size:
            return whole
        return whole.at[nth_slice(rem(div(key, rows), self.config.page_size // rows), rows)]

    def _has_unused_slots(self, item: Item, step: jax.Array) -> jax.Array:
        first = step * self.keys
        return (first < item.tile.live_start) | (first + self.keys > item.tile.kv_len)

    def _zero_unused_values(self, item: Item, step: jax.Array) -> None:
        """Masking the scores is not enough, since 0 × NaN is NaN."""
        tile, dtype = self.tile(VALUES, item, step), self.config.dtype
        shape = 32, _swizzle(self.config, tile.shape[1])  # Small, for the loader has few registers.
        layout = copy_layout(shape, dtype)

        @pl.loop(0, self.keys // shape[0])
        def strip(index: jax.Array) -> None:
            key = plgpu.broadcasted_iota(jnp.int32, shape, 0, layout=layout)
            key += step * self.keys + index * shape[0]
            used = (key >= item.tile.live_start) & (key < item.tile.kv_len)
            for column in range(0, tile.shape[1], shape[1]):
                part = tile.at[nth_slice(index, shape[0]), pl.ds(column, shape[1])]
                values = plgpu.load(part, layout=layout, optimized=False)
                part[...] = jnp.where(used, values, jnp.zeros((), dtype))


class TmaPipeline(Pipeline):
    """A warpgroup of its own runs `load`, ahead of the consumers and across items."""

    @classmethod
    def scratch_types(cls, config: Config) -> dict[str, Any]:
        tuning = config.tuning
        copies = tuning.keys // config.copy_rows

        def ring(arrivals: int) -> Any:
            return plgpu.Barrier(num_arrivals=arrivals, num_barriers=tuning.stages)

        # Values that the loader must clean report to `landed`; it then fills `full` itself.
        return super().scratch_types(config) | {
            "full": [ring(copies), ring(copies)],
            "free": [ring(tuning.consumers), ring(tuning.consumers)],
            "landed": plgpu.Barrier(num_arrivals=copies),
        }

    @property
    def _loader_cleans(self) -> bool:
        # A lone consumer has time to spare, and then the loader never has to wait for a copy.
        return self.config.tuning.consumers > 1

    def load(self, item: Item) -> None:
        rows, pool = self.config.copy_rows, self.pages.planes[KEYS].shape[0]
        offsets = range(0, self.keys, rows)

        @pl.loop(item.begin, item.end)
        def one_step(step: jax.Array) -> None:
            stage, keys = self._stage(item, step), [step * self.keys + i for i in offsets]
            # TMA fills what lies past the pool with zeros, and reads no memory for it.
            used = [(key < item.tile.kv_len) & (key + rows > item.tile.live_start) for key in keys]
            pages = [
                jnp.where(wanted, self._page(item, key), pool)
                for key, wanted in zip(keys, used, strict=True)
            ]

            def wait_until_free(role: int) -> None:
                free = self.scratch["free"][role].at[stage]
                pl.when(step + item.lead >= self.stages)(lambda: plgpu.barrier_wait(free))

            def copy(role: int, barrier: Ref) -> None:
                for index, (key, page) in enumerate(zip(keys, pages, strict=True)):
                    into = rows_for_tma(self.tile(role, item, step), index, stride=rows, count=rows)
                    plgpu.copy_gmem_to_smem(self._source(role, item, page, key), into, barrier)

            def copy_and_clean() -> None:
                copy(VALUES, self.scratch["landed"])
                plgpu.barrier_wait(self.scratch["landed"])
                self._zero_unused_values(item, step)
                plgpu.commit_smem()
                for _ in offsets:
                    plgpu.barrier_arrive(full[VALUES])

            full = [barriers.at[stage] for barriers in self.scratch["full"]]
            wait_until_free(KEYS)
            copy(KEYS, full[KEYS])
            wait_until_free(VALUES)
            copy_values = functools.partial(copy, VALUES, full[VALUES])
            if self._loader_cleans:
                lax.cond(self._has_unused_slots(item, step), copy_and_clean, copy_values)
            else:
                copy_values()

    def start(self, item: Item) -> None:
        """The loader has started already."""

    def acquire(self, role: int, item: Item, step: jax.Array) -> Ref:
        plgpu.barrier_wait(self.scratch["full"][role].at[self._stage(item, step)])
        if role == VALUES and not self._loader_cleans:

            @pl.when(self._has_unused_slots(item, step))
            def clean() -> None:
                self._zero_unused_values(item, step)
                if self.config.target.has_wgmma:
                    plgpu.commit_smem()

        return self.tile(role, item, step)

    def release(self, role: int, item: Item, step: jax.Array) -> None:
        if not self.config.target.has_wgmma:
            plgpu.commit_smem()  # Orders ordinary loads of the tile before the copy over it.
        plgpu.barrier_arrive(self.scratch["free"][role].at[self._stage(item, step)])


class AsyncCopyPipeline(Pipeline):
    """For GPUs with no TMA: the one consumer refills each stage as it releases it."""

    def start(self, item: Item) -> None:
        @pl.loop(item.begin, jnp.minimum(item.begin + self.stages, item.end))
        def fill(step: jax.Array) -> None:
            self._copy(KEYS, item, step)
            self._copy(VALUES, item, step)

    def acquire(self, role: int, item: Item, step: jax.Array) -> Ref:
        # Copies finish in order. Until the ring begins to drain, every other tile is newer.
        newer = (2 * self.stages - 1) * (self.keys // self.config.copy_rows)
        lax.cond(
            step + self.stages - 1 + role < item.end,
            lambda: plgpu.wait_gmem_to_smem(newer),
            lambda: plgpu.wait_gmem_to_smem(0),
        )
        if role == VALUES:
            clean = functools.partial(self._zero_unused_values, item, step)
            pl.when(self._has_unused_slots(item, step))(clean)
        return self.tile(role, item, step)

    def release(self, role: int, item: Item, step: jax.Array) -> None:
        refill = functools.partial(self._copy, role, item, step + self.stages)
        pl.when(step + self.stages < item.end)(refill)

    def _copy(self, role: int, item: Item, step: jax.Array) -> None:
        rows, tile = self.config.copy_rows, item.tile
        for offset in range(0, self.keys, rows):
            # Every step makes as many copies, so an unused one repeats the nearest used one.
            key = jnp.maximum(
                jnp.minimum(step * self.keys + offset, tile.kv_len - 1), tile.live_start
            )
            plgpu.copy_gmem_to_smem(
                self._source(role, item, self._page(item, key), key),
                self.tile(role, item, step).at[pl.ds(offset, rows)],
                oob_mode=plgpu.OOBFillMode.PROMISE_IN_BOUNDS,
            )

"""Brings pages into a ring of shared-memory stages, a step of keys or values at a time.

A consumer calls `acquire` for a step's tile, and `release` once it has finished reading it.
"""

import abc
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common._rules import nth_slice, rows_for_tma
from pallas_kernels.common._tiles import (
    Layout,
    Ref,
    changing_zero,
    copy_layout,
    div,
    iota,
    rem,
    swizzle_columns,
    tiled_smem,
)
from pallas_kernels.config import Config
from pallas_kernels.paged._operands import Paged
from pallas_kernels.paged._work import Item

KEYS, VALUES = 0, 1


class Source(abc.ABC):
    """Where a consumer gets its tiles."""

    @abc.abstractmethod
    def start(self, item: Item) -> None:
        """Called before an item's first step."""

    @abc.abstractmethod
    def acquire(self, role: int, item: Item, step: jax.Array) -> Ref:
        """Waits for a step's keys or values. Unused rows of the values are 0."""

    @abc.abstractmethod
    def tile(self, role: int, item: Item, step: jax.Array) -> Ref:
        """A tile that has been acquired."""

    @abc.abstractmethod
    def release(self, role: int, item: Item, step: jax.Array) -> None:
        """Lets it be overwritten. Its matmuls must have finished or, with tcgen05, been issued."""


class Latent(Source):
    """The values are some columns of the keys, so one tile is loaded, and serves as both."""

    def __init__(self, keys: Source, columns: pl.Slice) -> None:
        self._keys, self._columns = keys, columns

    def start(self, item: Item) -> None:
        self._keys.start(item)

    def acquire(self, role: int, item: Item, step: jax.Array) -> Ref:
        return (self._keys.acquire if role == KEYS else self.tile)(role, item, step)

    def tile(self, role: int, item: Item, step: jax.Array) -> Ref:
        whole = self._keys.tile(KEYS, item, step)
        return whole if role == KEYS else whole.at[:, self._columns]

    def release(self, role: int, item: Item, step: jax.Array) -> None:
        if role == VALUES:
            self._keys.release(KEYS, item, step)


class SomeValues(Source):
    """Whole keys, and some columns of the values."""

    def __init__(self, whole: Source, columns: pl.Slice) -> None:
        self._whole, self._columns = whole, columns

    def start(self, item: Item) -> None:
        self._whole.start(item)

    def acquire(self, role: int, item: Item, step: jax.Array) -> Ref:
        self._whole.acquire(role, item, step)
        return self.tile(role, item, step)

    def tile(self, role: int, item: Item, step: jax.Array) -> Ref:
        whole = self._whole.tile(role, item, step)
        return whole if role == KEYS else whole.at[:, self._columns]

    def release(self, role: int, item: Item, step: jax.Array) -> None:
        self._whole.release(role, item, step)


def for_each_patch(
    tile: Ref, columns: int, shape: tuple[int, int], body: Callable[[Any, jax.Array, Layout], None]
) -> None:
    """Calls `body(index, row numbers, layout)` for the first `columns`, a `shape` at a time."""
    height, width = shape
    layout, across = copy_layout(shape, tile.dtype), columns // width

    @pl.loop(0, tile.shape[0] // height)
    def strip(down: jax.Array) -> None:
        rows = nth_slice(down, height)
        row = down * height + iota(shape, 0, layout)
        if across > 2:
            pl.loop(0, across)(lambda i: body((rows, nth_slice(i, width)), row, layout))
            return
        for first in range(0, columns, width):
            body((rows, pl.ds(first, width)), row, layout)


def _has_unused_rows(config: Config, item: Item, step: jax.Array) -> jax.Array:
    first = step * config.tuning.keys
    return (first < item.tile.live_start) | (first + config.tuning.keys > item.tile.live_stop)


def zero_unused_rows(
    config: Config, tile: Ref, item: Item, step: jax.Array, width: int, *, commit: bool = False
) -> None:
    """Masking the scores is not enough, since 0 × NaN is NaN."""

    def zero(patch: Any, row: jax.Array, layout: Layout) -> None:
        key = step * config.tuning.keys + row
        used = (key >= item.tile.live_start) & (key < item.tile.live_stop)
        values = plgpu.load(tile.at[patch], layout=layout, optimized=False)
        tile[patch] = jnp.where(used, values, jnp.zeros((), tile.dtype))

    @pl.when(_has_unused_rows(config, item, step))
    def clean() -> None:  # In small patches, for the loader has few registers.
        for_each_patch(tile, config.v_dim, (32, width), zero)
        if commit:
            plgpu.commit_smem()


def spent_barriers(config: Config, stages: int) -> Any:
    """One for each stage of a ring that the consumers read."""
    tuning = config.tuning
    options: Any = {"num_barriers": stages, "orders_tensor_core": tuning.tcgen05}
    return plgpu.Barrier(num_arrivals=tuning.consumers, **options)


def arrive_when_read(config: Config, spent: Ref) -> None:
    """With tensor memory, the matmuls that read the tile need only have been issued."""
    if config.tuning.tcgen05:
        plgpu.tcgen05_commit_arrive(spent)
    else:
        plgpu.barrier_arrive(spent)


def _swizzle(config: Config, columns: int) -> int:
    """The width of a ring's tiles. `cp.async` needs a copy's tiles to divide among four warps."""
    width = swizzle_columns(columns)
    divides = config.copy_rows // 8 * columns // width % 4 == 0
    return width if config.target.has_tma or divides else width // 2


def _entry(ref: Ref, *index: jax.Array) -> jax.Array:
    return ref[index]


class Pipeline(Source):
    """What does not depend on the copy instruction. 8-bit tiles are left for others to clean."""

    def __init__(self, config: Config, pages: Paged, scratch: dict[str, Any]) -> None:
        self.config, self.pages, self.scratch = config, pages, scratch
        self.keys, self.stages = config.tuning.keys, config.tuning.stages
        self.roles = range(len(config.plane_dims))
        self.cleaned = self.roles[-1] if config.kv_dtype is None else None

    @classmethod
    def scratch_types(cls, config: Config) -> dict[str, Any]:
        ring, dtype = (config.tuning.stages, config.tuning.keys), config.stored_dtype
        return {
            "rings": [tiled_smem((*ring, n), dtype, _swizzle(config, n)) for n in config.plane_dims]
        }

    def _stage(self, item: Item, step: jax.Array) -> jax.Array:
        return rem(step + item.lead, self.stages)

    def tile(self, role: int, item: Item, step: jax.Array) -> Ref:
        lone = self.stages == 1 and self.config.has_many_descriptors
        return self.scratch["rings"][role].at[
            changing_zero(step) if lone else self._stage(item, step)
        ]

    def page(self, item: Item, key: jax.Array, read: Callable[..., Any] = _entry) -> jax.Array:
        """The one that holds this key. For an array of keys, `read` must gather."""
        pages, seq, column = self.pages, item.tile.seq, div(key, self.config.page_size)
        if item.has_chosen is not None:
            place = jnp.minimum(column + 1, pages.chosen.shape[2] - 1)
            listed = jnp.maximum(read(pages.chosen, seq, item.head, place), 0)
            column = jnp.where(item.has_chosen, listed, column)
        column = jnp.minimum(column, pages.table.shape[1] - 1)
        return pages.in_pool(read(pages.table, pages.rows[seq], column))

    def _source(self, role: int, item: Item, page: jax.Array, key: jax.Array) -> Ref:
        rows, whole = self.config.copy_rows, self.pages.planes[role].at[page, item.head]
        if rows == self.config.page_size:
            return whole
        return whole.at[nth_slice(rem(div(key, rows), self.config.page_size // rows), rows)]

    def _clean(self, role: int, item: Item, step: jax.Array, *, commit: bool) -> None:
        tile = self.tile(role, item, step)
        width = _swizzle(self.config, tile.shape[1])
        zero_unused_rows(self.config, tile, item, step, width, commit=commit)


class TmaPipeline(Pipeline):
    """A warpgroup of its own runs `load`, ahead of the consumers and across items."""

    @classmethod
    def scratch_types(cls, config: Config) -> dict[str, Any]:
        tuning = config.tuning
        copies = tuning.keys // config.copy_rows

        def ring(arrivals: int) -> Any:
            return plgpu.Barrier(num_arrivals=arrivals, num_barriers=tuning.stages)

        free = ring(1) if config.widens else spent_barriers(config, tuning.stages)
        # Values that the loader must clean report to `landed`; it then fills `full` itself.
        return super().scratch_types(config) | {
            "full": [ring(copies) for _ in config.plane_dims],
            "free": [free for _ in config.plane_dims],
            "landed": [plgpu.Barrier(num_arrivals=copies) for _ in ("in the loop", "after it")],
        }

    @property
    def _loader_cleans(self) -> bool:
        # A lone consumer has time to spare, and then the loader never has to wait for a copy.
        # In tensor memory's prefill, though, the softmax is the slowest part.
        tuning = self.config.tuning
        return tuning.consumers > 1 or (tuning.tcgen05 and not self.config.split)

    def load(self, item: Item) -> None:
        rows, pool = self.config.copy_rows, self.pages.planes[KEYS].shape[0]
        offsets = range(0, self.keys, rows)

        def one_step(landed: Ref, step: jax.Array) -> None:
            stage, keys = self._stage(item, step), [step * self.keys + i for i in offsets]
            # TMA fills what lies past the pool with zeros, and reads no memory for it.
            used = [
                (key < item.tile.live_stop) & (key + rows > item.tile.live_start) for key in keys
            ]
            pages = [
                jnp.where(wanted, self.page(item, key), pool)
                for key, wanted in zip(keys, used, strict=True)
            ]

            def wait_until_free(role: int) -> None:
                free = self.scratch["free"][role].at[stage]
                pl.when(step + item.lead >= self.stages)(lambda: plgpu.barrier_wait(free))

            def copy(role: int, barrier: Ref) -> None:
                for index, (key, page) in enumerate(zip(keys, pages, strict=True)):
                    into = rows_for_tma(self.tile(role, item, step), index, stride=rows, count=rows)
                    plgpu.copy_gmem_to_smem(self._source(role, item, page, key), into, barrier)

            def copy_and_clean(role: int, full: Ref) -> None:
                copy(role, landed)
                plgpu.barrier_wait(landed)
                self._clean(role, item, step, commit=True)
                for _ in offsets:
                    plgpu.barrier_arrive(full)

            for role in self.roles:
                wait_until_free(role)
                full = self.scratch["full"][role].at[stage]
                plain, careful = (functools.partial(f, role, full) for f in (copy, copy_and_clean))
                if role == self.cleaned and landed is not None:
                    lax.cond(_has_unused_rows(self.config, item, step), careful, plain)
                else:
                    plain()

        cleans = self._loader_cleans and self.cleaned is not None
        early, last = self.scratch["landed"] if cleans else (None, None)
        if self.config.split or not cleans:
            pl.loop(item.begin, item.end)(functools.partial(one_step, early))
            return
        # The last step stands apart, so that its wait has a constant parity. Only then does ptxas
        # move the slow path of every wait out of line, which is 12 instructions of the main loop.
        early = early if self.config.has_start else None
        pl.loop(item.begin, item.end - 1)(functools.partial(one_step, early))
        one_step(last, item.end - 1)

    def start(self, item: Item) -> None:
        """The loader has started already."""

    def acquire(self, role: int, item: Item, step: jax.Array) -> Ref:
        plgpu.barrier_wait(self.scratch["full"][role].at[self._stage(item, step)])
        if role == self.cleaned and not self._loader_cleans:
            self._clean(role, item, step, commit=self.config.reads_smem_itself)
        return self.tile(role, item, step)

    def release(self, role: int, item: Item, step: jax.Array) -> None:
        if self.config.reads_smem_itself and not self.config.widens:
            return arrive_when_read(self.config, self._free(role, item, step))
        plgpu.commit_smem()  # Orders ordinary loads of the tile before the copy over it.
        return plgpu.barrier_arrive(self._free(role, item, step))

    def _free(self, role: int, item: Item, step: jax.Array) -> Ref:
        return self.scratch["free"][role].at[self._stage(item, step)]


class AsyncCopyPipeline(Pipeline):
    """For GPUs with no TMA: the one consumer refills each stage as it releases it."""

    def start(self, item: Item) -> None:
        @pl.loop(item.begin, jnp.minimum(item.begin + self.stages, item.end))
        def fill(step: jax.Array) -> None:
            for role in self.roles:
                self._copy(role, item, step)

    def acquire(self, role: int, item: Item, step: jax.Array) -> Ref:
        # Copies finish in order. Until the ring begins to drain, every other tile is newer.
        newer = (len(self.roles) * self.stages - 1) * (self.keys // self.config.copy_rows)
        lax.cond(
            step + self.stages - 1 + role < item.end,
            lambda: plgpu.wait_gmem_to_smem(newer),
            lambda: plgpu.wait_gmem_to_smem(0),
        )
        if role == self.cleaned:
            self._clean(role, item, step, commit=False)
        return self.tile(role, item, step)

    def release(self, role: int, item: Item, step: jax.Array) -> None:
        refill = functools.partial(self._copy, role, item, step + self.stages)
        pl.when(step + self.stages < item.end)(refill)

    def _copy(self, role: int, item: Item, step: jax.Array) -> None:
        rows, tile = self.config.copy_rows, item.tile
        for offset in range(0, self.keys, rows):
            # Every step makes as many copies, so an unused one repeats the nearest used one.
            key = jnp.maximum(
                jnp.minimum(step * self.keys + offset, tile.live_stop - 1), tile.live_start
            )
            plgpu.copy_gmem_to_smem(
                self._source(role, item, self.page(item, key), key),
                self.tile(role, item, step).at[pl.ds(offset, rows)],
                oob_mode=plgpu.OOBFillMode.PROMISE_IN_BOUNDS,
            )

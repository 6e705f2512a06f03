"""Brings a block's tiles into shared memory: the two that it holds, and a ring of the others'."""

import abc
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.backward.config import Config, Job
from pallas_kernels.common._tiles import Ref, rem, tiled_smem
from pallas_kernels.config import ROWS


class Tiles(NamedTuple):
    """Queries and the output's gradient, or keys and values."""

    first: Ref
    second: Ref
    rows: Ref = None  # Of queries, in float32: `lse`, `delta`, and any correction to `lse`.


class Stream(abc.ABC):
    """`source(step)` is in global memory. Steps count from 0 up to `count`."""

    def __init__(
        self, job: Job, scratch: dict[str, Any], source: Callable[[Any], Tiles], count: jax.Array
    ) -> None:
        self.job, self.scratch, self.source, self.count = job, scratch, source, count

    @classmethod
    def scratch_types(cls, config: Config, job: Job) -> dict[str, Any]:
        def pair(*lead: int) -> list[Any]:
            return [tiled_smem((*lead, n), config.dtype) for n in (config.head_dim, config.v_dim)]

        return {"held": pair(job.consumers, ROWS), "ring": pair(job.stages, job.step)}

    def _in_ring(self, step: Any) -> list[Ref]:
        return [ring.at[rem(step, self.job.stages)] for ring in self.scratch["ring"]]

    @abc.abstractmethod
    def hold(self, consumer: jax.Array, source: Tiles) -> Tiles:
        """Loads a consumer's own tiles. They are there once the first step has been acquired."""

    @abc.abstractmethod
    def acquire(self, step: jax.Array) -> Tiles: ...

    @abc.abstractmethod
    def release(self, step: jax.Array, *, by_threads: bool) -> None:
        """Lets a step be overwritten. `by_threads` is whether ordinary loads have read it."""


class TmaStream(Stream):
    """A warpgroup of its own runs `load`, ahead of the consumers."""

    @classmethod
    def scratch_types(cls, config: Config, job: Job) -> dict[str, Any]:
        types = super().scratch_types(config, job)
        if job.holds_keys:
            types["ring"].append(
                plgpu.SMEM((job.stages, 2 + config.renormalises, job.step), jnp.float32)
            )
        return types | {
            "landed": plgpu.Barrier(num_arrivals=2, num_barriers=job.consumers),
            "full": plgpu.Barrier(num_arrivals=len(types["ring"]), num_barriers=job.stages),
            "free": plgpu.Barrier(num_arrivals=job.consumers, num_barriers=job.stages),
        }

    def _barrier(self, name: str, step: jax.Array) -> Ref:
        return self.scratch[name].at[rem(step, self.job.stages)]

    def load(self) -> None:
        @pl.loop(0, self.count)
        def one_step(step: jax.Array) -> None:
            pl.when(step >= self.job.stages)(
                lambda: plgpu.barrier_wait(self._barrier("free", step))
            )
            for source, target in zip(self.source(step), self._in_ring(step), strict=False):
                plgpu.copy_gmem_to_smem(source, target, self._barrier("full", step))

    def hold(self, consumer: jax.Array, source: Tiles) -> Tiles:
        own, landed = (x.at[consumer] for x in self.scratch["held"]), self.scratch["landed"]
        held = Tiles(*own)
        for pair in zip(source[:2], held[:2], strict=True):
            plgpu.copy_gmem_to_smem(*pair, landed.at[consumer])
        plgpu.barrier_wait(landed.at[consumer])
        return held

    def acquire(self, step: jax.Array) -> Tiles:
        plgpu.barrier_wait(self._barrier("full", step))
        return Tiles(*self._in_ring(step))

    def release(self, step: jax.Array, *, by_threads: bool) -> None:
        if by_threads:
            plgpu.commit_smem()  # Orders those loads before the copy over them.
        plgpu.barrier_arrive(self._barrier("free", step))


class AsyncCopyStream(Stream):
    """For GPUs with no TMA: the one consumer refills each stage as it releases it."""

    def hold(self, consumer: jax.Array, source: Tiles) -> Tiles:
        held = Tiles(*(x.at[0] for x in self.scratch["held"]))
        pl.when(self.count > 0)(lambda: self._copy(source, held[:2]))
        pl.loop(0, jnp.minimum(self.job.stages, self.count))(self._fill)
        return held

    def acquire(self, step: jax.Array) -> Tiles:
        # Copies finish in order. Until the ring begins to drain, every other step is newer.
        lax.cond(
            step + self.job.stages <= self.count,
            lambda: plgpu.wait_gmem_to_smem(2 * (self.job.stages - 1)),
            lambda: plgpu.wait_gmem_to_smem(0),
        )
        first, second = self._in_ring(step)
        return Tiles(first, second, self.source(step).rows)  # Those are too few for `cp.async`.

    def release(self, step: jax.Array, *, by_threads: bool) -> None:
        pl.when(step + self.job.stages < self.count)(lambda: self._fill(step + self.job.stages))

    def _fill(self, step: jax.Array) -> None:
        self._copy(self.source(step), self._in_ring(step))

    def _copy(self, source: Tiles, targets: Any) -> None:
        for pair in zip(source[:2], targets, strict=True):
            plgpu.copy_gmem_to_smem(*pair, oob_mode=plgpu.OOBFillMode.PROMISE_IN_BOUNDS)

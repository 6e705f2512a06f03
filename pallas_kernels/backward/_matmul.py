"""A step's products, on each generation's tensor cores."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.backward.config import Config
from pallas_kernels.common._inline import as_left_operand
from pallas_kernels.common._tiles import Ref, full
from pallas_kernels.config import ROWS

_DEPTH = 64  # One swizzle.
T = TypeVar("T")
Pairs = Sequence[tuple[Any, Ref]]
Results = Sequence[Callable[[], jax.Array]]


class Wgmma:
    """Hopper's asynchronous matmul. A product runs while the one before it is used."""

    def __init__(self, config: Config) -> None:
        self.layout = plgpu.Layout.WGMMA

    def scores(self, pairs: Pairs, use: Callable[[Results], T]) -> T:
        """`use` gets a function that waits for each `left @ right.T`. It calls them in order."""

        def run(*accs: Ref) -> T:
            for acc, (left, right) in zip(accs, pairs, strict=True):
                plgpu.wgmma(acc, left, right.transpose((1, 0)))

            def result(index: int) -> Callable[[], jax.Array]:
                later = len(accs) - 1 - index
                return lambda: plgpu.wgmma_accumulator_load(accs[index], wait_n=later)

            return use(list(map(result, range(len(accs)))))

        return pl.run_scoped(run, *(plgpu.ACC((ROWS, x.shape[0]), jnp.float32) for _, x in pairs))

    def add(self, totals: Sequence[jax.Array], pairs: Pairs) -> list[jax.Array]:
        """Each total plus its `left @ right`, with `left` in registers."""

        def run(*accs: Ref) -> list[jax.Array]:
            for acc, total in zip(accs, totals, strict=True):
                acc[...] = total
            for acc, pair in zip(accs, pairs, strict=True):
                plgpu.wgmma(acc, *pair)
            return [acc[...] for acc in accs]

        return pl.run_scoped(run, *(plgpu.ACC((ROWS, x.shape[1]), jnp.float32) for x in totals))


class Mma:
    """The synchronous matmul of every other generation."""

    def __init__(self, config: Config) -> None:
        self.layout = plgpu.Layout.MMA_ACC(config.dtype)
        self._left, self._right = (
            plgpu.Layout.MMA_LHS(config.dtype),
            plgpu.Layout.MMA_RHS(config.dtype),
        )

    def scores(self, pairs: Pairs, use: Callable[[Results], T]) -> T:
        def part(left: Ref, right: Ref, at: int, total: jax.Array) -> jax.Array:
            own = plgpu.load(left.at[:, at : at + _DEPTH], layout=self._left)
            other = right.at[:, at : at + _DEPTH].transpose((1, 0))
            return plgpu.mma(total, own, plgpu.load(other, layout=self._right))

        def result(left: Ref, right: Ref) -> jax.Array:
            total = part(left, right, 0, full((ROWS, right.shape[0]), 0.0, self.layout))
            for at in range(_DEPTH, left.shape[1], _DEPTH):
                # Behind no branch, ptxas would start all the loads at once, and spill.
                always = lax.optimization_barrier(lax.axis_index("block")) >= 0
                more = functools.partial(part, left, right, at)
                total = lax.cond(always, more, lambda total: total, total)
            return total

        return use([functools.partial(result, *pair) for pair in pairs])

    def add(self, totals: Sequence[jax.Array], pairs: Pairs) -> list[jax.Array]:
        def one(total: jax.Array, left: jax.Array, right: Ref) -> jax.Array:
            left = as_left_operand(left)
            for at in range(0, left.shape[1], 16):
                strip = plgpu.load(right.at[at : at + 16], layout=self._right)
                total = plgpu.mma(total, left[:, at : at + 16], strip)
            return total

        return [one(total, *pair) for total, pair in zip(totals, pairs, strict=True)]


Matmul = Wgmma | Mma

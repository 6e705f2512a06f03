"""A step's products, on each generation's tensor cores."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.backward.config import Config, Job
from pallas_kernels.common._products import Products
from pallas_kernels.common._tiles import Ref, tiled_smem
from pallas_kernels.config import ROWS

T = TypeVar("T")
Pairs = Sequence[tuple[Any, Ref]]
Results = Sequence[Callable[[], jax.Array]]


class Wgmma:
    """Hopper's asynchronous matmul. A product runs while the one before it is used."""

    def __init__(self, config: Config, scratch: dict[str, Any]) -> None:
        self.layout = plgpu.Layout.WGMMA

    @classmethod
    def scratch_types(cls, config: Config, job: Job) -> dict[str, Any]:
        return {}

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

        return pl.run_scoped(run, *(plgpu.ACC(x.shape, jnp.float32) for x in totals))


class Mma:
    """The synchronous matmul of every other generation."""

    def __init__(self, config: Config, scratch: dict[str, Any]) -> None:
        self._product, self._lefts = Products(config.target, config.dtype), scratch["lefts"]
        self.layout = self._product.layout

    @classmethod
    def scratch_types(cls, config: Config, job: Job) -> dict[str, Any]:
        return {"lefts": [tiled_smem((ROWS, job.step), config.dtype) for _ in job.outputs]}

    def scores(self, pairs: Pairs, use: Callable[[Results], T]) -> T:
        def result(pair: tuple[Ref, Ref]) -> Callable[[], jax.Array]:
            return lambda: self._product(*pair, turn="right")

        return use(list(map(result, pairs)))

    def add(self, totals: Sequence[jax.Array], pairs: Pairs) -> list[jax.Array]:
        for tile, (left, _) in zip(self._lefts, pairs, strict=True):
            tile[...] = left  # JAX cannot relayout an accumulator as an operand.
        each = zip(self._lefts, pairs, totals, strict=True)
        return [self._product(tile, right, total) for tile, (_, right), total in each]


Matmul = Wgmma | Mma

"""The two products of attention, on each generation's tensor cores."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common._tiles import Ref, full, swizzle_columns, tiled_smem
from pallas_kernels.config import ROWS, Config

Meanwhile = Callable[[], None]


class Wgmma:
    """Hopper's asynchronous matmul, which reads shared memory itself."""

    def __init__(self, config: Config, scratch: dict[str, Any], consumer: jax.Array) -> None:
        self.layout = plgpu.Layout.WGMMA

    @classmethod
    def scratch_types(cls, config: Config) -> dict[str, Any]:
        return {}

    def scores(self, q: Ref, k: Ref, meanwhile: Meanwhile) -> jax.Array:
        """`q @ k.T`. `meanwhile` runs after it has begun."""

        def product(acc: Ref) -> jax.Array:
            plgpu.wgmma(acc, q, k.transpose((1, 0)))
            meanwhile()
            return acc[...]

        return pl.run_scoped(product, plgpu.ACC((ROWS, k.shape[0]), jnp.float32))

    def add_values(
        self, acc: jax.Array, weights: Ref, v: Ref, meanwhile: Meanwhile = lambda: None
    ) -> jax.Array:
        """`acc + weights @ v`. The weights are in registers or in shared memory."""

        def product(acc: Ref) -> None:
            plgpu.wgmma(acc, weights, v)
            meanwhile()

        return pl.run_state(product)(plgpu.ACC.init(acc))

    def both(
        self,
        q: Ref,
        k: Ref,
        acc: jax.Array,
        weights: jax.Array,
        v: Ref,
        meanwhile: Meanwhile,
        with_scores: Callable[[jax.Array], Any],
    ) -> tuple[jax.Array, Any]:
        """`acc + weights @ v`, and what `with_scores(q @ k.T)` makes while that still runs."""

        def first(scores: Ref) -> tuple[jax.Array, Any]:
            def second(total: Ref) -> tuple[jax.Array, Any]:
                total[...] = acc
                plgpu.wgmma(total, weights, v)
                meanwhile()
                result = with_scores(plgpu.wgmma_accumulator_load(scores, wait_n=1))
                return total[...], result

            plgpu.wgmma(scores, q, k.transpose((1, 0)))
            return pl.run_scoped(second, plgpu.ACC((ROWS, v.shape[1]), jnp.float32))

        return pl.run_scoped(first, plgpu.ACC((ROWS, k.shape[0]), jnp.float32))


class Mma:
    """The synchronous matmul of every other generation, which takes its operands in registers."""

    def __init__(self, config: Config, scratch: dict[str, Any], consumer: jax.Array) -> None:
        self.layout = plgpu.Layout.MMA_ACC(config.dtype)
        self._left = plgpu.Layout.MMA_LHS(config.dtype)
        self._right = plgpu.Layout.MMA_RHS(config.dtype)
        self._weights = scratch["weights"].at[consumer]

    @classmethod
    def scratch_types(cls, config: Config) -> dict[str, Any]:
        shape = config.tuning.consumers, ROWS, config.tuning.keys
        return {"weights": tiled_smem(shape, config.dtype)}

    def scores(self, q: Ref, k: Ref, meanwhile: Meanwhile) -> jax.Array:
        acc, width = full((ROWS, k.shape[0]), 0.0, self.layout), swizzle_columns(q.shape[1])
        for first in range(0, q.shape[1], width):
            left = plgpu.load(q.at[:, first : first + width], layout=self._left)
            right = k.at[:, first : first + width].transpose((1, 0))
            acc = plgpu.mma(acc, left, plgpu.load(right, layout=self._right))
        meanwhile()
        return acc

    def add_values(self, acc: jax.Array, weights: jax.Array, v: Ref) -> jax.Array:
        self._weights[...] = weights  # JAX cannot relayout an accumulator as an operand.
        left = plgpu.load(self._weights, layout=self._left)
        for first in range(0, v.shape[0], 16):
            right = plgpu.load(v.at[first : first + 16], layout=self._right)
            acc = plgpu.mma(acc, left[:, first : first + 16], right)
        return acc


Matmul = Wgmma | Mma

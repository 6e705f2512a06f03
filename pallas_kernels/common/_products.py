"""Matmuls of tiles in shared memory, on each generation's tensor cores."""

from typing import Any

import jax
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common._tiles import Ref, full
from pallas_kernels.target import Target

_DEPTH = 64  # Of the left operand, as much as is in registers at once for `mma`.


class Products:
    """`layout` is that of the results."""

    def __init__(self, target: Target, dtype: np.dtype) -> None:
        self._wgmma = target.has_wgmma
        self.layout = plgpu.Layout.WGMMA if self._wgmma else plgpu.Layout.MMA_ACC(dtype)

    def __call__(
        self, left: Ref, right: Ref, plus: jax.Array | None = None, *, turn: str = ""
    ) -> jax.Array:
        """`plus + left @ right`. `turn` names an operand that is to be transposed first."""
        rows, depth = left.shape[::-1] if turn == "left" else left.shape
        shape = rows, right.shape[0 if turn == "right" else 1]

        def part(ref: Ref, side: str, within: Any = slice(None)) -> Ref:
            view = ref.at[:, within] if (side == "left") != (side == turn) else ref.at[within]
            return view.transpose((1, 0)) if side == turn else view

        acc = full(shape, 0.0, self.layout) if plus is None else plus
        if self._wgmma:
            plgpu.commit_smem()
            operands = part(left, "left"), part(right, "right")
            return pl.run_state(lambda acc: plgpu.wgmma(acc, *operands))(plgpu.ACC.init(acc))
        lhs, rhs = plgpu.Layout.MMA_LHS(left.dtype), plgpu.Layout.MMA_RHS(left.dtype)
        # Each warp holds all of the right operand, so that comes in strips, unless those would cut
        # its swizzle.
        strip = _DEPTH if turn == "right" else 16
        for first in range(0, depth, _DEPTH):
            own = plgpu.load(part(left, "left", slice(first, first + _DEPTH)), layout=lhs)
            for at in range(0, _DEPTH, strip):
                view = part(right, "right", slice(first + at, first + at + strip))
                acc = plgpu.mma(acc, own[:, at : at + strip], plgpu.load(view, layout=rhs))
        return acc

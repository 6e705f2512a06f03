"""Copies a chunk's tokens to shared memory."""

import jax
import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common._inline import gather
from pallas_kernels.common._tiles import Ref, iota, rem


def stage(
    tile: Ref, source: Ref, first: jax.Array, count: jax.Array, head: jax.Array, swizzled: int = 64
) -> None:
    """Copies `count` tokens of one head to shared memory, which is swizzled in that many columns.

    Later rows repeat the last, since what follows it may be NaN. Later columns are zero.
    """
    layout = plgpu.Layout.SMEM_GMEM_COPY(tile.shape, tile.dtype, swizzled * tile.dtype.itemsize)
    token = jnp.minimum(first + iota(tile.shape, 0, layout), first + count - 1)
    column, dim = iota(tile.shape, 1, layout), source.shape[2]
    if dim == tile.shape[1]:
        tile[...] = gather(source, token, head, column, layout=layout, in_runs=True)
        return
    values = gather(source, token, head, rem(column, dim), layout=layout, in_runs=True)
    tile[...] = jnp.where(column < dim, values, jnp.zeros((), tile.dtype))


def padded(k_dim: int) -> int:
    """The state's rows are a matmul's, which come in sixty-fours."""
    return -(-k_dim // 64) * 64

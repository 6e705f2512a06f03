"""Small helpers for tiles in registers and in shared memory."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

Ref = Any  # Pallas has no one public type for a reference and its views.
Layout = Any
STRIP = 8
THREADS = 128  # Of a warpgroup.
LOWEST = float(np.finfo(np.float32).min)


def swizzle_columns(columns: int) -> int:
    """The widest swizzle, in 16-bit elements, that divides a row."""
    return math.gcd(columns, 64)


def tiled_smem(shape: tuple[int, ...], dtype: np.dtype, width: int | None = None) -> Any:
    """A buffer in the form that the tensor cores read without bank conflicts."""
    width = width or swizzle_columns(shape[-1])
    tiling = plgpu.TilingTransform((8, width))  # type: ignore[abstract]
    swizzle = plgpu.SwizzleTransform(width * dtype.itemsize)  # type: ignore[abstract]
    return plgpu.SMEM(shape, dtype, transforms=(tiling, swizzle))


def copy_layout(shape: tuple[int, ...], dtype: np.dtype) -> Layout:
    """Spreads a tile over threads in runs of 16 bytes, for moving it rather than multiplying it."""
    return plgpu.Layout.SMEM_GMEM_COPY(shape, dtype, swizzle_columns(shape[1]) * dtype.itemsize)


def one_run_each(length: int) -> tuple[Layout, jax.Array, jax.Array]:
    """A layout in which each thread holds `length` elements, and their threads and places."""
    shape = THREADS, length
    layout = plgpu.Layout.WG_STRIDED(shape, vec_size=length)
    return layout, iota(shape, 0, layout), iota(shape, 1, layout)


def iota(shape: tuple[int, ...], axis: int, layout: Layout) -> jax.Array:
    return plgpu.broadcasted_iota(jnp.int32, shape, axis, layout=layout)


def store_untiled(ref: Ref, value: jax.Array) -> None:
    """A store that is allowed to have bank conflicts, which before JAX 0.12 every store was."""
    if hasattr(plgpu, "store"):
        plgpu.store(ref, value, optimized=False)
    else:
        ref[...] = value


def for_each_index(
    first: jax.Array, end: jax.Array | int, step: int
) -> Callable[[Callable[[jax.Array], None]], None]:
    """A decorator, which runs a function for `range(first, end, step)`. `first` is below `step`."""
    turns = div(end - first + (step - 1), step)
    return lambda body: lax.fori_loop(0, turns, lambda i, _: body(first + i * step), None)


def full(shape: tuple[int, ...], value: float, layout: Layout) -> jax.Array:
    return plgpu.layout_cast(jnp.full(shape, value, jnp.float32), layout)


def by_row(column: jax.Array, like: jax.Array) -> jax.Array:
    return lax.broadcast_in_dim(column, like.shape, [0])


def by_element(
    by_row: Sequence[jax.Array], first: jax.Array | int, shape: tuple[int, ...], layout: Layout
) -> list[jax.Array]:
    """These for each element of a tile, and then its column, counted from `first`.

    With an iota of the whole tile, the compiler could not see which elements share a row.
    """
    columns = first + iota(shape[1:], 0, layout.reduce(0))
    pairs = *((x, 0) for x in by_row), (columns, 1)
    spread = (lax.broadcast_in_dim(x, shape, [axis] * x.ndim) for x, axis in pairs)
    return [plgpu.layout_cast(x, layout) for x in spread]


def strips(tile: jax.Array) -> dict[int, jax.Array]:
    """The tile in strips, by first column. A thread holds the same places in every strip."""
    return {first: tile[:, first : first + STRIP] for first in range(0, tile.shape[1], STRIP)}


def changing_zero(step: jax.Array) -> jax.Array:
    """0, in a form that seems to change with the step.

    Index a wide tile by it, or the compiler keeps all of its descriptors in registers.
    """
    return step >> 31


def div(x: jax.Array, n: int) -> jax.Array:
    """`x // n` for `x >= 0`, without the instructions that correct for a sign."""
    if n & (n - 1):
        return lax.div(x, jnp.int32(n))
    return x >> (n.bit_length() - 1)


def rem(x: jax.Array, n: int) -> jax.Array:
    """`x % n` for `x >= 0`."""
    return lax.rem(x, jnp.int32(n)) if n & (n - 1) else x & (n - 1)

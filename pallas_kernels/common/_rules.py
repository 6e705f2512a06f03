"""Rules of the hardware that a compiler lets pass. They are checked as a kernel is traced."""

import jax
from jax.experimental import pallas as pl

from pallas_kernels.common._tiles import Ref


def rows_for_tma(ref: Ref, index: int | jax.Array, *, stride: int, count: int) -> Ref:
    """`count` rows of shared memory from row `index * stride`, where a TMA copy may start."""
    if (step := stride * ref.shape[1] * ref.dtype.itemsize) % 128:
        raise ValueError(f"TMA needs shared memory aligned to 128 bytes, not to {step}.")
    return ref.at[pl.ds(index * stride, count)]


def nth_slice(index: jax.Array, size: int) -> pl.Slice:
    """The kernel's only `multiple_of` promise. A false one would read the wrong rows."""
    return pl.ds(pl.multiple_of(index * size, size), size)


def check_registers(consumers: int, computing: int, *others: int) -> None:
    """A warpgroup that asks for more registers than the others gave up waits for ever."""
    asked = [*[computing] * consumers, *filter(None, others)]
    shared = 512 // len(asked) // 8 * 8 * len(asked)
    if sum(asked) > shared:
        raise ValueError(f"{len(asked)} warpgroups share {shared} registers, not {asked}.")

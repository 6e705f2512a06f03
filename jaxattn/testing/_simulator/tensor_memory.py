"""Where Blackwell's tensor memory puts an allocation: 128 lanes by 512 columns of four bytes."""

import math
from typing import Any

import jax
import numpy as np
from jax._src.pallas.mosaic_gpu import core as gpu_core
from jax.experimental.mosaic.gpu import tcgen05

from jaxattn.testing._simulator import unions
from jaxattn.testing._simulator.memory import Buffer, Space, poison

LANES, COLUMNS = 128, 512
_CELL_BYTES = 4


def holds(aval: Any) -> bool:
    return bool(aval.memory_space == gpu_core.TMEM)


def columns(aval: Any) -> int:
    """How many columns an allocation takes, with its padding."""
    if isinstance(aval, unions.AbstractRefUnion):
        return int(aval.shape[1])
    used = math.prod(aval.shape) // LANES // _packing(aval)
    return int(gpu_core.align_to(used, gpu_core.TMEM_COL_ALIGNMENT))


def allocate(name: str, aval: Any) -> Buffer:
    if not isinstance(aval, unions.AbstractRefUnion):
        _packing(aval)
        return Buffer(name, Space.TENSOR, poison(aval.shape, aval.dtype))
    lane_bytes = columns(aval) * _CELL_BYTES
    members = {
        key: _member(member, key.offset, lane_bytes)
        for key, member in zip(unions.selectors(aval), jax.tree.leaves(aval.refs), strict=True)
    }
    size = min(member.dtype.itemsize for member in members.values())
    # All ones is NaN in every floating-point type.
    data = poison((LANES, lane_bytes // size), np.dtype(f"u{size}"))
    return Buffer(name, Space.TENSOR, data, members=members)


def _member(aval: Any, column: int, lane_bytes: int) -> unions.Member:
    """A row is a lane, and the matrices of a batch lie side by side."""
    dtype, (*batch, _, width) = np.dtype(aval.dtype), aval.shape
    if _packing(aval) * dtype.itemsize != _CELL_BYTES:
        raise NotImplementedError(f"interpret_gpu needs the members of a RefUnion packed: {aval}.")
    outer = (math.prod(batch[i + 1 :]) * width * dtype.itemsize for i in range(len(batch)))
    strides = (*outer, lane_bytes, dtype.itemsize)
    return unions.Member(column * _CELL_BYTES, aval.shape, dtype, strides)


def _packing(aval: Any) -> int:
    """How many elements share a cell."""
    packing = int(aval.layout.vector_length)
    usual = aval.layout == tcgen05.tmem_default_layout(packing)
    if aval.collective or aval.shape[-2] != LANES or not usual:
        raise NotImplementedError(
            f"interpret_gpu models one block's tensor memory, with {LANES} rows and the default "
            f"layout. It cannot allocate {aval}."
        )
    return packing

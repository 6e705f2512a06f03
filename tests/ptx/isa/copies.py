"""Asynchronous copies: TMA and `cp.async`, and the groups in which a warp waits for them."""

from typing import NamedTuple

import numpy as np

from jaxattn.testing import KernelError, OutOfBoundsError
from tests.ptx.isa.common import instruction
from tests.ptx.memory import IN_FLIGHT, swizzled
from tests.ptx.parser import split, vector

_TENSOR = r"cp\.async\.bulk\.tensor\.\dd"
_TO_SHARED, _TO_GLOBAL = r"shared::(?:cta|cluster)\.global", r"global\.shared::cta"
_COUNTED = r"mbarrier::complete_tx::bytes"


def _lone(values):
    """The value in the one lane that issues a bulk copy."""
    if len(values) != 1:
        raise KernelError(f"{len(values)} lanes issue the same bulk copy.")
    return int(values[0])


class _Box(NamedTuple):
    item: int
    addresses: np.ndarray  # In global memory, of the elements that are inside the tensor.
    inside: np.ndarray
    cells: np.ndarray  # In shared memory, of all the elements.
    starts: list[int]


def _box(operands, tensor, shared):
    """For `[map, {coordinates}]`, innermost first, a function of a warp that gives the `_Box`."""
    descriptor, coordinates = split(tensor[1:-1])
    descriptor, shared = operands.source(descriptor, "b64"), operands.address(shared)
    coordinates = [*map(operands.source, vector(coordinates))]

    def box(warp):
        tensor = warp.block.maps.get(_lone(warp.active(warp.R[descriptor])))
        if tensor is None:
            raise KernelError("A TMA copy's descriptor is no tensor map.")
        starts = [_lone(warp.active(warp.R[slot].view(np.int32))) for slot in coordinates]
        if len(starts) != len(tensor.box) or starts[0] * tensor.item % 16:
            raise KernelError("A TMA copy has the wrong rank, or starts off a 16-byte boundary.")
        addresses, inside = np.array([tensor.base]), np.array([True])
        for axis in reversed(range(len(starts))):
            index = starts[axis] + np.arange(tensor.box[axis])
            addresses = (addresses[:, None] + index * tensor.strides[axis]).ravel()
            inside = (inside[:, None] & (index >= 0) & (index < tensor.sizes[axis])).ravel()
        if (first := _lone(shared(warp))) % 128:
            raise KernelError("A TMA copy's shared address is not aligned to 128 bytes.")
        chunks = swizzled(first + np.arange(0, addresses.size * tensor.item, 16), tensor.swizzle)
        cells = warp.block.shared.cells(chunks, 16, 16).ravel()
        return _Box(tensor.item, addresses[inside], inside, cells, starts)

    return box


def _read_for_store(warp, cells):
    warp.groups["cp.async.bulk"].open.append(cells)
    return warp.block.shared.load(warp, cells, asynchronous=True).view(np.uint8)


@instruction(rf"{_TENSOR}\.{_TO_SHARED}(?:\.tile)?\.{_COUNTED}")
def _tensor_load(operands):
    """Outside the tensor it reads zeros."""
    locate, barrier = _box(operands, operands[1], operands[0]), operands.address(operands[2])

    def load(warp):
        box = locate(warp)
        data = np.zeros((box.inside.size, box.item), np.uint8)
        if box.addresses.size:
            data[box.inside] = warp.memory.load(box.addresses, box.item, box.item)
        warp.block.start_load(warp, box.cells, data.ravel().view(np.uint16), _lone(barrier(warp)))

    return load


@instruction(rf"{_TENSOR}\.{_TO_GLOBAL}(?:\.tile)?\.bulk_group")
def _tensor_store(operands):
    """Past the tensor's end it writes nothing."""
    locate = _box(operands, operands[0], operands[1])

    def store(warp):
        box = locate(warp)
        if min(box.starts) < 0:
            raise OutOfBoundsError("A TMA store starts at a negative coordinate.")
        data = _read_for_store(warp, box.cells).reshape(-1, box.item)
        if box.addresses.size:
            warp.memory.store(box.addresses, data[box.inside], box.item, warp.block.index)

    return store


@instruction(rf"cp\.async\.bulk\.(?:{_TO_GLOBAL}\.bulk_group|{_TO_SHARED}\.({_COUNTED}))")
def _bulk_copy(operands, loads):
    """A run of bytes, with no tensor map."""
    target, source, size = *map(operands.address, operands[:2]), operands.source(operands[2])
    barrier = operands.address(operands[3]) if loads else None

    def copy(warp):
        block, count = warp.block, _lone(warp.active(warp.R[size]))
        if count % 16 or not count:
            raise KernelError(f"A bulk copy of {count} bytes.")
        if loads:
            data = warp.memory.load(source(warp), count, 16).view(np.uint16)
            cells = block.shared.cells(target(warp), count, 16)
            block.start_load(warp, cells, data, _lone(barrier(warp)))
        else:
            data = _read_for_store(warp, block.shared.cells(source(warp), count, 16))
            warp.memory.store(target(warp), data, 16, block.index)

    return copy


@instruction(r"cp\.async\.c[ga]\.shared\.global")
def _lane_copy(operands):
    """A fourth operand is how many bytes to read. The rest become zeros."""
    target, source, size = *map(operands.address, operands[:2]), int(operands[2])
    limits = [operands.source(word, "u32") for word in operands[3:]]

    def copy(warp):
        cells = warp.block.shared.cells(target(warp), size, size)
        data = warp.memory.load(source(warp), size, size).view(np.uint16)
        for limit in limits:
            data = np.where(2 * np.arange(size // 2) < warp.R[limit][:, None], data, 0)
        warp.block.shared.store(warp, cells, data, in_flight=True)
        warp.groups["cp.async"].open.append(cells)

    return copy


@instruction(r"(cp\.async|cp\.async\.bulk|wgmma)\.commit_group(?:\.sync\.aligned)?")
def _commit(operands, kind):
    return lambda warp: warp.groups[kind].commit()


@instruction(r"(cp\.async|cp\.async\.bulk|wgmma)\.wait_group(?:\.read|\.sync\.aligned)?")
def _wait(operands, kind):
    """An operation is the cells that it touches or, as a list, the accumulators that it fills."""
    keep = int(operands[0])

    def wait(warp):
        shared, groups = warp.block.shared, warp.groups[kind]
        times = shared.written if kind == "cp.async" else shared.read[1, warp.index]
        for operation in groups.retire(keep):
            if isinstance(operation, list):
                for accumulator in operation:
                    del warp.pending[id(accumulator)]
            else:
                times[operation] = warp.now
        for operation in groups.unfinished():  # It may touch the same cells.
            if not isinstance(operation, list):
                times[operation] = IN_FLIGHT

    return wait

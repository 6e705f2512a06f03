"""Blackwell's tensor cores and their memory, for one block at a time (`cta_group::1`).

An address in tensor memory has a lane in its upper 16 bits and a column in its lower.
"""

import functools
from typing import NamedTuple

import numpy as np

from jaxattn.testing import KernelError, OutOfBoundsError
from tests.ptx.isa.common import LANES, instruction, uniform
from tests.ptx.isa.tensor_cores import described, numbers
from tests.ptx.machine import BLOCKED
from tests.ptx.memory import FENCED_TENSOR, MULTIPLIED, SMEM_BASE
from tests.ptx.parser import vector
from tests.ptx.tensor_memory import LOADS, MATMULS, STORES

_ONE = r"cta_group::1"
_ROWS, _DEPTH = 128, 16


@instruction(rf"tcgen05\.alloc\.{_ONE}\.sync\.aligned\.shared::cta\.b32")
def _allocate(operands):
    address, count = operands.address(operands[0]), operands.source(operands[1])

    def allocate(warp):
        first = warp.block.tensor.allocate(uniform(warp.R[count]))
        if first is None:
            return BLOCKED
        cells = warp.block.shared.cells(np.array([uniform(address(warp))]), 4, 4)
        return warp.block.shared.store(warp, cells, np.uint32([[first]]).view(np.uint16))

    return allocate


@instruction(rf"tcgen05\.dealloc\.{_ONE}\.sync\.aligned\.b32")
def _free(operands):
    slots = [*map(operands.source, operands.words)]
    return lambda warp: warp.block.tensor.free(warp.tensor, *(uniform(warp.R[s]) for s in slots))


@instruction(rf"tcgen05\.relinquish_alloc_permit\.{_ONE}\.sync\.aligned")
def _relinquish(operands):
    def relinquish(warp):
        warp.block.tensor.may_allocate = False

    return relinquish


@instruction(r"tcgen05\.fence::(before|after)_thread_sync")
def _fence(operands, side):
    def fence(warp):
        passed_on = warp.clock[FENCED_TENSOR]
        np.maximum(passed_on, warp.tensor, out=passed_on if side == "before" else warp.tensor)

    return fence


@instruction(r"tcgen05\.wait::(ld|st)\.sync\.aligned")
def _wait(operands, direction):
    def wait(warp):
        warp.tensor[LOADS if direction == "ld" else STORES, warp.index] = warp.block.tensor.issue()

    return wait


def _fragment(shape, repeats):
    """For each `[register, thread]`, its lane and its column."""
    if shape == "32x32b":
        return np.broadcast_arrays(LANES, np.arange(repeats)[:, None])
    run = {"16x128b": 1, "16x256b": 2}[shape]  # Adjacent columns that one thread has.
    repeat, half, place = (x.reshape(-1, 1) for x in np.indices((repeats, 2, run)))
    return LANES // 4 + 8 * half, (4 * repeat + LANES % 4) * run + place


@instruction(
    r"tcgen05\.(ld|st)\.sync\.aligned\.(32x32b|16x128b|16x256b)\.x(\d+)(\.(?:un)?pack::16b)?\.b32"
)
def _transfer(operands, direction, shape, repeats, halves):
    """With `pack` or `unpack`, a register is the low halves of two adjacent columns.

    Mosaic gives every warp the address of warp 0's lanes, and a card takes it to mean the warp's
    own. A load's registers may be used at once, since ptxas waits for them.
    """
    loads = direction == "ld"
    registers, address = operands.words if loads else operands[::-1]
    slots = [*map(operands.target if loads else operands.source, vector(registers))]
    address, (lane, column) = operands.address(address), _fragment(shape, int(repeats))
    if len(slots) != len(lane):
        raise KernelError(f"{shape}.x{repeats} takes {len(lane)} registers, not {len(slots)}.")
    height, width = int(lane.max()) + 1, (int(column.max()) + 1) * (2 if halves else 1)
    where = (lane[..., None], 4 * column[..., None] + [0, 2]) if halves else (lane, column)

    def cells(warp):
        first, left = divmod(uniform(address(warp)), 2**16)
        own = warp.index % 4 * 32
        first += own if first < 32 else 0
        if first % 16 or not own <= first <= own + 32 - height:
            raise KernelError(f"A warp with lanes {own} to {own + 32} reaches for lane {first}.")
        tensor, spans = warp.block.tensor, (slice(first, first + height), slice(left, left + width))
        kind, number = LOADS if loads else STORES, tensor.issue()
        found = tensor.access(kind, warp.index, warp.tensor, number, *spans, write=not loads)
        return found.view(np.uint16) if halves else found

    def load(warp):
        values = np.ascontiguousarray(cells(warp)[where]).view(np.uint32).reshape(-1, 32)
        for slot, lanes in zip(slots, values, strict=True):
            warp.R[slot] = lanes

    def store(warp):
        values = np.stack([warp.R[slot] for slot in slots])
        cells(warp)[where] = values.view(np.uint16).reshape(-1, 32, 2) if halves else values

    return load if loads else store


class _Form(NamedTuple):
    """What an instruction descriptor says."""

    kind: str
    sign: int
    left_transposed: bool
    right_transposed: bool
    columns: int


@functools.cache
def _form(descriptor):
    def field(first, width=1):
        return descriptor >> first & (2**width - 1)

    kinds, rows, columns = {field(7, 3), field(10, 3)}, field(24, 5) << 4, field(17, 6) << 3
    reserved = field(6) or field(23) or field(29)
    if reserved or kinds not in ({0}, {1}) or rows not in (64, 128) or not 0 < columns <= 256:
        raise KernelError(f"{descriptor:#x} is no instruction descriptor of kind::f16.")
    if field(0, 4) or field(30, 2) or field(4, 2) != 1 or rows != _ROWS:
        raise NotImplementedError("A tcgen05.mma that is not dense, in float32, with 128 rows.")
    sign = -1 if field(13) != field(14) else 1
    return _Form("bf16" if field(7) else "f16", sign, bool(field(15)), bool(field(16)), columns)


def _in_shared(block, descriptor, rows, transposed):
    """The fields are `wgmma`'s, and three more. Mosaic leaves the version, in bit 46, at 0."""
    if descriptor >> 61 & 1 or descriptor >> 52 & 1:
        raise NotImplementedError("A matrix with 32-byte atoms, or an absolute leading address.")
    cells, low, high = described(descriptor, rows, transposed)
    if low < SMEM_BASE or high > block.shared.end:
        raise OutOfBoundsError("An operand of a tcgen05.mma leaves shared memory.")
    return cells


def _issuer(warp):
    """Matmuls are in order, and commits cover them, only within one thread."""
    lanes = warp.active(LANES)
    if len(lanes) != 1:
        raise KernelError(f"{len(lanes)} lanes issue the same tcgen05 instruction.")
    if lanes[0]:
        raise NotImplementedError("A tcgen05 instruction from a lane that was not elected.")
    return warp.block, warp.block.tensor.issue(), warp.clock.copy(), warp.tensor.copy()


@instruction(rf"tcgen05\.mma\.{_ONE}\.kind::f16")
def _mma(operands):
    """Products are summed in float64, and rounded once for each instruction."""
    if len(operands) != 5:
        raise NotImplementedError("A tcgen05.mma that masks lanes or scales its accumulator.")
    in_tensor = operands[1][0] == "["
    addresses = [operands.address(word) for word in operands[: 1 + in_tensor]]
    slots = [operands.source(word, "b64") for word in operands[1 + in_tensor : 3]]
    slots += [operands.source(operands[3]), operands.source(operands[4], "pred")]

    def issue(warp):
        block, number, clock, known = _issuer(warp)
        target, left, right, descriptor, add = (
            *(int(address(warp)[0]) for address in addresses),
            *(int(warp.R[slot][0]) for slot in slots),
        )
        form = _form(descriptor)
        if in_tensor and form.left_transposed:
            raise KernelError("An operand in tensor memory cannot be transposed.")

        def from_tensor(address, width, write):
            if address >> 16:
                raise KernelError(f"A matrix of {_ROWS} rows starts at lane {address >> 16}.")
            spans = slice(0, _ROWS), slice(address, address + width)
            return block.tensor.access(MATMULS, warp.index, known, number, *spans, write=write)

        def from_shared(*matrix):
            return block.shared.multiply(clock, warp.index, number, _in_shared(block, *matrix))

        def multiply():
            if in_tensor:
                x = from_tensor(left, _DEPTH // 2, False).view(np.uint16)
            else:
                x = from_shared(left, _ROWS, form.left_transposed)
            y = from_shared(right, form.columns, form.right_transposed)
            x, y = numbers(x, form.kind), numbers(y, form.kind)
            # In two halves, each too small for BLAS to wait on its threads.
            product = form.sign * (x.reshape(2, -1, _DEPTH) @ y.T).reshape(_ROWS, -1)
            total = from_tensor(target, form.columns, True).view(np.float32)
            total[...] = total + product if add else product

        block.start_in_order(warp, number, multiply)

    return issue


@instruction(rf"tcgen05\.commit\.{_ONE}\.mbarrier::arrive::one(?:\.shared::cluster)?\.b64")
def _commit(operands):
    """It arrives after the thread's earlier matmuls, and is itself a fence before the arrival."""
    address = operands.address(operands[0])

    def commit(warp):
        block, number, clock, known = _issuer(warp)
        barrier = block.mbarrier(int(address(warp)[0]))
        known[MATMULS, warp.index] = clock[MULTIPLIED, warp.index] = number
        np.maximum(clock[FENCED_TENSOR], known, out=clock[FENCED_TENSOR])
        block.start_in_order(warp, number, lambda: barrier.arrive(clock, 1, 0))

    return commit

"""`mma` and `wgmma`. Products are summed in float64, and rounded once for each instruction."""

import functools

import numpy as np

from jaxattn.testing import OutOfBoundsError, RaceError
from tests.ptx.isa.common import instruction, uniform
from tests.ptx.memory import SMEM_BASE, swizzled
from tests.ptx.parser import vector


def numbers(cells, kind):
    if kind == "bf16":
        return (cells.astype(np.uint32) << 16).view(np.float32).astype(np.float64)
    return cells.view(np.float16).astype(np.float64)


def _matrices(warp, slots, kind):
    """A register is an 8 × 8 matrix, of which lane l holds elements 2l and 2l + 1."""
    cells = np.stack([warp.R[slot] for slot in slots]).view(np.uint16)
    return numbers(cells, kind).reshape(-1, 8, 8)


def _left(warp, slots, kind):
    """`[16, 16]`, from its top left, bottom left, top right and bottom right quarters."""
    return _matrices(warp, slots, kind).reshape(2, 2, 8, 8).transpose(1, 2, 0, 3).reshape(16, 16)


def _accumulated(warp, slots, product, *, add):
    """Register 4j + 2h + e of lane l is row l // 4 + 8h, column 8j + 2 (l % 4) + e."""
    product = product.reshape(2, 8, -1, 4, 2).transpose(2, 0, 4, 1, 3).reshape(-1, 32)
    if add:
        before = np.concatenate([warp.R[slot] for slot in slots]).view(np.float32)
        product = product + before.reshape(-1, 32)
    return list(np.ascontiguousarray(product, np.float32).view(np.uint32))


@instruction(r"mma\.sync\.aligned\.m16n8k16\.row\.col\.f32\.(b?f16)\.b?f16\.f32")
def _mma(operands, kind):
    targets = [*map(operands.target, vector(operands[0]))]
    left, right = ([*map(operands.source, vector(word))] for word in operands[1:3])
    addend = [operands.source(word, "f32") for word in vector(operands[3])]

    def mma(warp):  # Each of the right operand's matrices is transposed.
        columns = _matrices(warp, right, kind).swapaxes(1, 2).reshape(16, 8)
        values = _accumulated(warp, addend, _left(warp, left, kind) @ columns, add=True)
        for slot, lanes in zip(targets, values, strict=True):
            warp.R[slot] = lanes

    return mma


@functools.lru_cache(4096)
def described(descriptor, rows, transposed):
    """The shared cells `[M or N, 16]` of a matrix descriptor, and the bytes that they span."""
    start, leading, stride = ((descriptor >> shift & 0x3FFF) << 4 for shift in (0, 16, 32))
    span = (16, 128, 64, 32)[descriptor >> 62]
    if descriptor >> 49 & 7:
        raise NotImplementedError("A matrix descriptor with a base offset.")
    row, k = np.arange(rows)[:, None], np.arange(16)
    if transposed:  # With a swizzle, the stride steps along K and the leading offset along rows.
        across, down = (stride, leading) if span == 16 else (leading, stride)
        offset = row * 2 % span + row * 2 // span * across + k % 8 * span + k // 8 * down
    else:
        along = k % 8 * 2 + k // 8 * leading if span == 16 else k * 2
        offset = row % 8 * span + row // 8 * stride + along
    cells = swizzled(start + offset, span) >> 1
    return cells, 2 * int(cells.min()), 2 * int(cells.max()) + 2


@instruction(r"wgmma\.fence\.sync\.aligned")
def _fence(operands):
    def fence(warp):
        warp.fenced = dict(zip(map(id, warp.R), warp.R, strict=True))

    return fence


@instruction(r"wgmma\.mma_async\.sync\.aligned\.m64n(\d+)k16\.f32\.(b?f16)\.b?f16")
def _wgmma(operands, columns, kind):
    """Each of a warpgroup's warps computes 16 of the 64 rows."""
    targets, in_registers = [*map(operands.target, vector(operands[0]))], operands[1][0] == "{"
    left = [operands.source(word, "b64") for word in vector(operands[1])]
    right, add = operands.source(operands[2], "b64"), operands.source(operands[3], "pred")
    sign = int(operands[4]) * int(operands[5])
    left_transposed, right_transposed = not in_registers and operands[6] == "1", operands[-1] == "1"
    must_be_fenced = targets + left * in_registers

    def from_shared(warp, slot, rows, transposed, own=slice(None)):
        cells, low, high = described(uniform(warp.R[slot]), rows, transposed)
        if low < SMEM_BASE or high > warp.block.shared.end:
            raise OutOfBoundsError("An operand of a wgmma leaves shared memory.")
        warp.groups["wgmma"].open.append(cells[own])
        return numbers(warp.block.shared.load(warp, cells[own], asynchronous=True), kind)

    def wgmma(warp):
        if not all(id(warp.R[slot]) in warp.fenced for slot in must_be_fenced):
            raise RaceError("A register of a wgmma was written after the last wgmma.fence.")
        if in_registers:
            x = _left(warp, left, kind)
        else:
            first = warp.index % 4 * 16
            x = from_shared(warp, left[0], 64, left_transposed, slice(first, first + 16))
        product = sign * x @ from_shared(warp, right, int(columns), right_transposed).T
        values = _accumulated(warp, targets, product, add=warp.R[add][0])
        warp.groups["wgmma"].open.append(values)
        for slot, lanes in zip(targets, values, strict=True):
            # From one wgmma to the next, an accumulator needs no fence.
            warp.R[slot] = warp.pending[id(lanes)] = warp.fenced[id(lanes)] = lanes

    return wgmma

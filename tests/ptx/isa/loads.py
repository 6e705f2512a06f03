"""Loads and stores that a warp waits for. A generic address is taken to be a global one."""

import numpy as np

from tests.ptx.isa.common import TYPES, bits, instruction, lanewise
from tests.ptx.parser import vector

_SPACE = r"(?:\.(global|shared)(?:::cta)?)?"
_TYPE = r"(?:\.v\d)?\.([busf](?:8|16|32|64))"


@instruction(r"cvta\.(?:to\.global|global|param)\.u64")
@instruction(r"ld\.param(?:::entry)?\.[bu]64")
def _pointer(operands):
    return lanewise(operands, ["b64"], lambda x: x, [operands[0], operands[1].strip("[]")])


@instruction(rf"ld{_SPACE}(?:\.nc)?{_TYPE}")
def _load(operands, space, kind):
    """A register that is wider than the type is filled with zeros or, for `s`, with the sign."""
    targets, address = [*map(operands.target, vector(operands[0]))], operands.address(operands[1])
    dtype = TYPES[kind] if kind[0] == "s" else bits(TYPES[kind])
    width, stored = dtype.itemsize * len(targets), operands.dtype(targets[0])

    def load(warp):
        if space == "shared":
            shared = warp.block.shared
            data = shared.load(warp, shared.cells(address(warp), width, width))
        else:
            data = warp.memory.load(address(warp), width, width)
        values = np.zeros((len(targets), 32), stored)
        values[:, slice(None) if warp.mask is None else warp.mask] = data.view(dtype).T
        for slot, lanes in zip(targets, values, strict=True):
            warp.R[slot] = lanes

    return load


@instruction(rf"st{_SPACE}{_TYPE}")
def _store(operands, space, kind):
    address, dtype = operands.address(operands[0]), bits(TYPES[kind])
    slots = [operands.source(word, kind) for word in vector(operands[1])]
    width = dtype.itemsize * len(slots)

    def store(warp):
        block, data = warp.block, warp.active(np.stack([warp.R[s] for s in slots], 1).astype(dtype))
        if space == "shared":
            cells = block.shared.cells(address(warp), width, width)
            block.shared.store(warp, cells, data.view(np.uint16))
        else:
            warp.memory.store(address(warp), data.view(np.uint8), width, block.index)

    return store


@instruction(r"(ld|st)matrix\.sync\.aligned\.m8n8\.x(\d)(\.trans)?\.shared\.b16")
def _matrices(operands, direction, count, transposed):
    """Lanes 8i to 8i + 7 give the rows of matrix i. Lane l holds its elements 2l and 2l + 1."""
    count, loads = int(count), direction == "ld"
    registers, address = operands.words if loads else operands[::-1]
    slots = [*map(operands.target if loads else operands.source, vector(registers))]
    address = operands.address(address)

    def cells(warp):
        rows = warp.block.shared.cells(address(warp)[: 8 * count], 16, 16).reshape(count, 8, 8)
        return (rows.swapaxes(1, 2) if transposed else rows).reshape(count, 64)

    def load(warp):
        matrices = warp.block.shared.load(warp, cells(warp)).view(np.uint32)
        for slot, lanes in zip(slots, matrices, strict=True):
            warp.R[slot] = lanes

    def store(warp):
        data = np.stack([warp.R[slot] for slot in slots]).view(np.uint16)
        warp.block.shared.store(warp, cells(warp), data)

    return load if loads else store

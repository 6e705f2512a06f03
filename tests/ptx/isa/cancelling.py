"""Cluster launch control, with which a block takes over the work of one that has not started.

The answer is opaque. Here it is four 16-bit numbers, whether it succeeded and the block's position,
and then padding. So its 128-bit register is kept in 64 bits, which no other instruction may use.
"""

import numpy as np

from tests.ptx.isa.common import instruction, uniform
from tests.ptx.parser import vector


@instruction(
    r"clusterlaunchcontrol\.try_cancel\.async\.shared::cta\.mbarrier::complete_tx::bytes"
    r"(?:\.multicast::cluster::all)?\.b128"
)
def _try_cancel(operands):
    answer, barrier = map(operands.address, operands.words)

    def try_cancel(warp):
        block, data = warp.block, np.zeros((1, 8), np.uint16)
        [address] = barrier(warp)
        if block.not_started:
            data[0, :4] = 1, *block.not_started.pop()
        block.start_load(warp, block.shared.cells(answer(warp), 16, 16), data, int(address))

    return try_cancel


@instruction(r"ld\.shared\.b128")
def _load_answer(operands):
    target, address = operands.opaque(operands[0]), operands.address(operands[1])

    def load(warp):
        shared = warp.block.shared
        data = shared.load(warp, shared.cells(np.array([uniform(address(warp))]), 16, 16))
        warp.R[target] = np.full(32, data.view(np.uint64)[0, 0])

    return load


@instruction(
    r"clusterlaunchcontrol\.query_cancel\.(?:(is_canceled)\.pred|get_first_ctaid\.v4\.b32)\.b128"
)
def _query(operands, asks_whether):
    targets, answer = [*map(operands.target, vector(operands[0])[:3])], operands.opaque(operands[1])

    def query(warp):
        succeeded, *position = warp.R[answer].view(np.uint16).reshape(32, 4).T
        for slot, lanes in zip(targets, [succeeded] if asks_whether else position, strict=True):
            warp.R[slot] = lanes.astype(operands.dtype(slot))

    return query

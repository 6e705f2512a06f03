"""Branches, exchange among lanes, barriers and fences."""

import numpy as np

from jaxattn.testing import KernelError
from tests.ptx.isa.common import LANES, instruction, lanewise, uniform
from tests.ptx.machine import BLOCKED, EXITED, Mbarrier
from tests.ptx.memory import new_clock

_SHARED = r"shared(?:::cta)?\.b64"


@instruction(r"ret|exit")
def _exit(operands):
    return lambda warp: EXITED


@instruction(r"bra(?:\.uni)?")
def _branch(operands):
    index = operands.label(operands[0])
    return lambda warp: index


@instruction(r"brx\.idx(?:\.uni)?")
def _branch_by_index(operands):
    index, table = operands.source(operands[0]), operands.table(operands[1])

    def branch(warp):
        chosen = warp.active(warp.R[index])
        if chosen.min() != chosen.max():
            raise NotImplementedError("The lanes of a warp diverge at a table of branches.")
        if chosen[0] >= len(table):
            raise KernelError(f"A table of {len(table)} branches has no entry {chosen[0]}.")
        return table[chosen[0]]

    return branch


@instruction(r"fence\.proxy\.async::generic\.\w+\.sync_restrict::shared::\w+\.cluster")
@instruction(r"prefetch\.tensormap|fence\.mbarrier_init\.release\.cluster|bar\.warp\.sync")
def _nothing(operands):
    """A warp's lanes are always in step here, and a block is alone in its cluster."""
    return lambda warp: None


@instruction(r"griddepcontrol\.(wait|launch_dependents)")
def _dependent_launch(operands, action):
    def control(warp):
        warp.early &= action != "wait"

    return control


@instruction(r"elect\.sync")
def _elect(operands):
    lane, flag = map(operands.target, operands[0].split("|"))

    def elect(warp):
        warp.R[lane], warp.R[flag] = np.zeros(32, np.uint32), LANES == 0

    return elect


@instruction(r"shfl\.sync\.(idx|bfly)\.b32")
def _shuffle(operands, mode):
    if operands[3:] != ["31", "-1"] or "|" in operands[0]:
        raise NotImplementedError("A shuffle within part of a warp.")

    def shuffle(x, lane):
        return x[(lane if mode == "idx" else LANES ^ lane) & 31]

    return lanewise(operands, ["b32"] * 2, shuffle, operands[:3])


@instruction(r"vote\.sync\.(any|all|uni|ballot)\.(?:pred|b32)")
def _vote(operands, mode):
    if operands[2] not in ("-1", "0xffffffff"):
        raise NotImplementedError("A vote within part of a warp.")
    negated = operands[1][0] == "!"
    count = {
        "any": np.any,
        "all": np.all,
        "uni": lambda flags: flags.all() or not flags.any(),
        "ballot": lambda flags: np.bitwise_or.reduce(flags << LANES),
    }[mode]
    words = [operands[0], operands[1].lstrip("!")]
    return lanewise(operands, ["pred"], lambda flags: np.full(32, count(flags ^ negated)), words)


class _Meeting:
    """One use of a named barrier."""

    def __init__(self, warps, vote):
        self.form, self.missing, self.clock, self.flags = (warps, vote), warps, new_clock(), []
        self.tensor = new_clock(rows=3)


@instruction(r"(?:bar|barrier)\.(?:sync|red\.(or|and)\.pred)(?:\.aligned)?")
def _named_barrier(operands, vote):
    words = operands[1:-1] if vote else operands.words
    name, *threads = map(operands.source, words)
    if vote:
        result, flag = operands.target(operands[0]), operands.source(operands[-1], "pred")

    def arrive(warp):
        block, number = warp.block, uniform(warp.R[name])
        warps = uniform(warp.R[threads[0]]) // 32 if threads else block.size
        meeting = block.meetings.setdefault(number, _Meeting(warps, vote))
        if number > 15 or meeting.form != (warps, vote):
            raise KernelError(f"Barrier {number} does not exist, or is used in two ways at once.")
        np.maximum(meeting.clock, warp.clock, out=meeting.clock)
        np.maximum(meeting.tensor, warp.tensor, out=meeting.tensor)
        meeting.missing -= 1
        if vote:
            meeting.flags.append(warp.R[flag])
        if not meeting.missing:
            del block.meetings[number]
        return meeting

    def wait(warp):
        meeting = warp.meeting = warp.meeting or arrive(warp)
        if meeting.missing:
            return BLOCKED
        if vote:
            warp.R[result] = np.full(32, (np.any if vote == "or" else np.all)(meeting.flags))
        warp.clock, warp.tensor, warp.meeting = meeting.clock.copy(), meeting.tensor.copy(), None
        return warp.tick()

    return wait


@instruction(r"setmaxnreg\.(inc|dec)\.sync\.aligned\.u32")
def _trade_registers(operands, direction):
    wanted = int(operands[0])

    def trade(warp):
        more = wanted - warp.registers
        if more < 0 if direction == "inc" else more > 0:
            raise KernelError(f"setmaxnreg.{direction} goes from {warp.registers} to {wanted}.")
        if more > warp.block.spare_registers:
            return BLOCKED
        warp.block.spare_registers -= more
        warp.registers = wanted
        return None

    return trade


@instruction(r"fence\.proxy\.async(?:\.shared::cta)?")
def _proxy_fence(operands):
    def fence(warp):
        warp.clock[1] = warp.clock[0]
        warp.tick()

    return fence


@instruction(rf"mbarrier\.init\.{_SHARED}")
def _make_mbarrier(operands):
    address, count = operands.address(operands[0]), operands.source(operands[1])

    def make(warp):
        block, at, arrivals = (
            warp.block,
            uniform(address(warp)),
            uniform(warp.active(warp.R[count])),
        )
        if not 0 < arrivals < 2**20:
            raise KernelError(f"An mbarrier cannot count {arrivals} arrivals.")
        block.mbarriers[at] = Mbarrier(block.size + len(block.mbarriers), arrivals)
        # Never retired, so that any ordinary access to it is a race.
        block.shared.store(warp, block.shared.cells(np.array([at]), 8, 8), 0, in_flight=True)

    return make


@instruction(rf"mbarrier\.arrive(\.expect_tx)?(\.noComplete)?(?:\.release\.cta)?\.{_SHARED}")
def _arrive(operands, expects, must_not_complete):
    """Every active lane arrives, and each expects its own share of the bytes."""
    address = operands.address(operands[1])
    amount = operands.source(operands[2] if len(operands) > 2 else "1")

    def arrive(warp):
        amounts = warp.active(warp.R[amount])
        counts = (len(amounts), int(amounts.sum())) if expects else (int(amounts.sum()), 0)
        barrier = warp.block.mbarrier(uniform(address(warp)))
        if must_not_complete and counts[0] >= barrier.missing:
            raise KernelError("An arrival marked noComplete may complete its phase.")
        barrier.arrive(warp.clock, *counts)
        warp.tick()

    return arrive


@instruction(rf"mbarrier\.try_wait\.parity(?:\.acquire\.cta)?\.{_SHARED}")
def _wait(operands):
    """It never gives up, so the loop around it runs once."""
    passed, address = operands.target(operands[0]), operands.address(operands[1])
    parity, yes = operands.source(operands[2]), np.ones(32, bool)

    def wait(warp):
        if (wanted := uniform(warp.active(warp.R[parity]))) > 1:
            raise KernelError(f"A parity of {wanted}.")
        if not warp.block.mbarrier(uniform(address(warp))).lets_pass(warp, wanted):
            return BLOCKED
        warp.R[passed] = yes
        return None

    return wait

"""Warps, blocks, and the order in which they run.

Blocks run one after another. A block's warps take turns in a random order, each going as far as it
can. TMA loads land at random moments between turns. So do `tcgen05` matmuls, each warp's in order.
"""

import collections
import itertools
import random
import time
from typing import NamedTuple

import numpy as np

from jaxattn.testing import DeadlockError, KernelError, KernelTimeoutError, RaceError
from tests.ptx.memory import MULTIPLIED, SMEM_BASE, SharedMemory, new_clock
from tests.ptx.tensor_memory import TensorMemory

BLOCKED, EXITED = -1, -2
_TURN = 100_000  # Instructions, after which a warp that is in a loop lets the others run.
_REGISTERS_PER_SM = 2**16


class Groups:
    """A warp's asynchronous operations of one kind, in the groups that it commits and waits for."""

    def __init__(self):
        self.open, self.committed = [], []

    def commit(self):
        self.committed.append(self.open)
        self.open = []

    def retire(self, keep):
        """Returns the operations of all groups but the newest `keep`."""
        done = max(len(self.committed) - keep, 0)
        retired, self.committed = self.committed[:done], self.committed[done:]
        return [*itertools.chain(*retired)]

    def unfinished(self):
        return [*itertools.chain(*self.committed, self.open)]


class Warp:
    """All 32 lanes at one statement.

    Attributes:
        R: The slots. Each is an unsigned array of 32 lanes that is replaced and never changed, so
            its identity follows a value through moves.
        mask: The lanes that run the statement, or None for all.
        parts: While its lanes are apart, those that are at each statement.
        tensor: Its clock for tensor memory.
        pending: By identity, the accumulators that a `wgmma` has yet to deliver.
        fenced: By identity, the values that a `wgmma` may use.
        early: Whether the kernel before this one may still be running.
    """

    def __init__(self, block, index, registers):
        self.block, self.index, self.R, self.pc, self.mask = block, index, registers, 0, None
        self.clock, self.tensor, self.parts = new_clock(), new_clock(rows=3), {}
        self.groups = {kind: Groups() for kind in ("cp.async", "cp.async.bulk", "wgmma")}
        self.pending, self.fenced = {}, {}
        self.meeting, self.registers = None, block.program.registers
        self.early = block.dependent
        self.tick()

    @property
    def now(self):
        return self.clock[0, self.index]

    @property
    def memory(self):
        if self.early:
            raise RaceError("A dependent launch touches global memory before griddepcontrol.wait.")
        return self.block.memory

    def tick(self):
        self.clock[0, self.index] += 1

    def active(self, values):
        return values if self.mask is None else values[self.mask]


class Mbarrier:
    """The count of bytes may go below zero: a copy can land before every thread has expected it."""

    def __init__(self, agent, count):
        self.agent, self.count, self.missing, self.bytes, self.phase = agent, count, count, 0, 0
        self._gathering, self._released = new_clock(), new_clock()
        self._waiters = {}  # When each warp saw the last complete phase.

    def arrive(self, clock, arrivals, expected_bytes):
        self.missing, self.bytes = self.missing - arrivals, self.bytes + expected_bytes
        np.maximum(self._gathering, clock, out=self._gathering)
        if self.missing < 0:
            raise KernelError("An mbarrier gets more arrivals than it expects.")
        if abs(self.bytes) >= 2**20:
            raise KernelError("An mbarrier's count of bytes overflows.")
        if self.missing or self.bytes:
            return
        for warp, seen in self._waiters.items():
            if self._gathering[0, warp] < seen:
                raise RaceError(f"An mbarrier can get two phases ahead of warp {warp}.")
        self.phase, self.missing, self._waiters = self.phase + 1, self.count, {}
        self._gathering[0, self.agent] = self.phase
        self._released = self._gathering.copy()

    def lets_pass(self, warp, parity):
        if self.phase % 2 == parity:
            return False
        if warp.clock[0, self.agent] < self.phase - 1:
            raise RaceError("This wait could pass two phases early.")
        np.maximum(warp.clock, self._released, out=warp.clock)
        self._waiters[warp.index] = warp.now
        return True


class _Load(NamedTuple):
    """A TMA load in flight."""

    clock: np.ndarray
    cells: np.ndarray
    data: np.ndarray
    barrier: Mbarrier
    pc: int


class Block:
    """`not_started` has the positions of the blocks whose work this one may take over."""

    def __init__(self, program, spec, memory, index, fill, not_started):
        self.program, self.maps, self.memory, self.index = program, spec.maps, memory, index
        self.size, self.dependent = spec.threads // 32, spec.dependent
        self.shared = SharedMemory(spec.smem, self.size, fill, program.statements)
        self.mbarriers, self.meetings, self.spare_registers, self._loads = {}, {}, 0, []
        self.tensor, self.not_started = TensorMemory(fill), not_started
        self._queues, self._last_queued = collections.defaultdict(collections.deque), {}

    def mbarrier(self, address):
        if address not in self.mbarriers:
            raise KernelError(f"No mbarrier was initialised at shared byte {address - SMEM_BASE}.")
        return self.mbarriers[address]

    def start_load(self, warp, cells, data, barrier):
        self._loads.append(_Load(warp.clock.copy(), cells, data, self.mbarrier(barrier), warp.pc))
        warp.tick()

    def start_in_order(self, warp, number, effect):
        """While a warp's queue of matmuls and commits has any, it stands among the loads."""
        queue, self._last_queued[warp.index] = self._queues[warp.index], number
        if not queue:
            self._loads.append(queue)
        queue.append((effect, warp.pc))
        warp.tick()

    def run(self, warps, rng, deadline):
        """Returns how many instructions the warps ran."""
        total, live = 0, warps.copy()
        while live:
            if time.monotonic() > deadline:
                raise KernelTimeoutError(f"Block {self.index} is still running at the time limit.")
            rng.shuffle(live)
            before, in_flight = total, bool(self._loads)
            for warp in live:
                total += self._advance(warp)
                if self._loads and rng.random() < 0.3:
                    self._land(rng)
            live = [warp for warp in live if warp.pc is not None]
            if total == before and self._loads:
                self._land(rng)
            elif total == before and not in_flight:
                waits = sorted({str(self.program.statements[warp.pc]) for warp in live})
                raise DeadlockError(f"Block {self.index} hangs at:\n  " + "\n  ".join(waits))
        for index, number in self._last_queued.items():
            if all(warp.clock[MULTIPLIED, index] < number for warp in warps):
                raise RaceError(f"Block {self.index} ends while a matmul or commit is in flight.")
        self.tensor.end_block()
        if self._loads or any(barrier.bytes for barrier in self.mbarriers.values()):
            raise RaceError(f"Block {self.index} ends with bytes that an mbarrier has not counted.")
        return total

    def _land(self, rng):
        chosen = self._loads.pop(rng.randrange(len(self._loads)))
        if isinstance(chosen, collections.deque):
            self._drain(chosen, rng.randint(1, len(chosen)))
            return
        clock, cells, data, barrier, pc = chosen
        try:
            self.shared.write(clock, cells, data, barrier.agent, barrier.phase + 1, pc)
            barrier.arrive(clock, 0, -2 * cells.size)
        except KernelError as error:
            raise type(error)(f"{error}\n  in the copy at {self.program.statements[pc]}") from None

    def _drain(self, queue, count):
        for _ in range(count):
            effect, pc = queue.popleft()
            try:
                effect()
            except (KernelError, NotImplementedError) as error:
                raise type(error)(f"{error}\n  in {self.program.statements[pc]}") from None
        if queue:
            self._loads.append(queue)

    def _advance(self, warp):
        code, reads, count = self.program.code, self.program.reads, 0
        try:
            while True:
                if warp.pending and any(id(warp.R[r]) in warp.pending for r in reads[warp.pc]):
                    raise RaceError("An accumulator is used before the wait for its wgmma.")
                after = code[warp.pc](warp)
                if after is None:
                    warp.pc += 1
                elif after == BLOCKED:
                    return count
                elif after == EXITED:
                    if warp.pending or warp.groups["cp.async.bulk"].unfinished():
                        raise RaceError("A warp exits while its wgmma or TMA store is running.")
                    warp.pc = None
                    return count + 1
                else:
                    warp.pc = after
                    if count > _TURN:
                        return count
                count += 1
        except (KernelError, NotImplementedError) as error:
            where = f"block {self.index}, warp {warp.index}, {self.program.statements[warp.pc]}"
            raise type(error)(f"{error}\n  in {where}") from None


def execute(program, spec, memory, fill, seed, deadline):
    """Runs the grid, and returns how many instructions its warps ran."""
    if spec.threads * program.registers > _REGISTERS_PER_SM:
        raise KernelError("A block needs more registers than an SM has.")
    rng, total = random.Random(seed), 0
    not_started, indices = [*np.ndindex(spec.grid)][::-1], itertools.count()
    with np.errstate(all="ignore"):
        while not_started:
            position = not_started.pop()
            block = Block(program, spec, memory, next(indices), fill, not_started)
            registers = (program.new_registers(spec, position, i) for i in range(block.size))
            warps = [Warp(block, i, own) for i, own in enumerate(registers)]
            total += block.run(warps, rng, deadline)
    return total

"""Who has waited for what: warpgroups, barriers and their vector clocks.

Every access is an *event*, numbered in the order simulated, and belongs to a *stream* whose events
finish in order: a warpgroup's own instructions, one of its asynchronous queues, or the loads that
signal one barrier. A clock maps each stream to its last event that is known to have finished.
"""

import collections
import dataclasses
import enum
import time
from collections.abc import Generator, Hashable
from typing import Any, NamedTuple

import numpy as np
from jax._src import source_info_util

from jaxattn.testing._failures import KernelTimeoutError, RaceError

WARPS = 4  # In a warpgroup.


class Kind(enum.IntEnum):
    """What a stream's events are."""

    THREAD = enum.auto()  # A warpgroup's synchronous loads and stores.
    COMMITTED = enum.auto()  # The same events, once a `commit_smem` has followed them.
    WGMMA = enum.auto()
    CP_ASYNC = enum.auto()
    TMA_LOAD = enum.auto()
    TMA_STORE_READ = enum.auto()
    TMA_STORE_WRITE = enum.auto()
    MMA_SHARED = enum.auto()  # What `tcgen05` matmuls and their commits do in shared memory.
    MMA_TENSOR = enum.auto()  # What the same matmuls do in tensor memory.
    TMEM_LOAD = enum.auto()
    TMEM_STORE = enum.auto()
    OTHER_BLOCK = enum.auto()  # Never known to have finished.


IN_TENSOR_MEMORY = frozenset({Kind.MMA_TENSOR, Kind.TMEM_LOAD, Kind.TMEM_STORE})
"""Only a barrier that orders the tensor core tells another thread that these have finished."""


class Stream(NamedTuple):
    kind: Kind
    owner: int  # The number of a warpgroup or warp, or for `TMA_LOAD` of a barrier.


Clock = dict[Stream, int]
Wait = list[tuple["Warpgroup", "Barrier"]]
"""The threads that are blocked, and on what."""


def join(clock: Clock, other: Clock) -> None:
    """Adds to `clock` all that `other` knows."""
    for stream, event in other.items():
        if event > clock.get(stream, 0):
            clock[stream] = event


class Event(NamedTuple):
    action: str
    block: tuple[int, ...]
    warpgroup: int
    warp: int | None
    eqn: Any

    def __str__(self) -> str:
        line = source_info_util.summarize(self.eqn.source_info, num_frames=3).split("\n")[::-1]
        who = f"warpgroup {self.warpgroup} of block {self.block}"
        if self.warp is not None:
            who = f"warp {self.warp} of {who}"
        return f"{self.action} by {who} at " + "\n      called from ".join(line)


@dataclasses.dataclass
class Block:
    """The state that the warpgroups of one block share."""

    arch: str
    position: tuple[int, ...]
    size: int  # In warpgroups.
    events: list[Event]  # Of the whole launch. An event's number is its index plus one.
    deadline: float
    copied_bytes: np.ndarray
    loaded_bytes: np.ndarray
    auto_barriers: bool
    arrivals: int = 0
    tensor_columns: int = 0  # In use.
    barriers: list["Barrier"] = dataclasses.field(default_factory=list)
    scopes: list[Any] = dataclasses.field(default_factory=list)

    def __post_init__(self) -> None:
        self.start = len(self.events)
        self.all_threads = Barrier(self, "the start of a run_scoped", self.size)

    def check_deadline(self) -> None:
        if time.monotonic() > self.deadline:
            raise KernelTimeoutError(
                "The launch ran out of time. If no loop is endless, raise interpret_gpu's timeout."
            )


class _Queues:
    """The asynchronous work that one thread has issued."""

    def __init__(self, owner: int) -> None:
        self.owner = owner
        self.issued: dict[Kind, int] = {}
        self.groups: dict[Kind, collections.deque[int]] = collections.defaultdict(collections.deque)


class Warpgroup:
    """One Pallas thread: a warpgroup, or inside a warp mesh its warp number `warp`."""

    def __init__(
        self,
        block: Block,
        index: int,
        axes: dict[Hashable, tuple[int, int]],
        warp: int | None = None,
    ) -> None:
        self.block, self.index, self.warp = block, index, warp
        self.warps: list[Warpgroup] = []  # Once it has entered a warp mesh.
        number = index if warp is None else block.size + index * WARPS + warp
        self.axes = axes  # The position along each named axis, and its size.
        self.stream = Stream(Kind.THREAD, number)
        self.clock: Clock = {}
        self.eqn: Any = None  # The equation being run.
        self.scopes_entered = 0
        self.registers: int | None = None
        self.queues = _Queues(number)
        self.last_freed_load = 0  # Its last load from tensor memory that has since been freed.

    def describe(self, action: str) -> Event:
        return Event(action, self.block.position, self.index, self.warp, self.eqn)

    def record(self, action: str) -> int:
        """Numbers a new event."""
        events = self.block.events
        events.append(self.describe(action))
        self.clock[self.stream] = len(events)
        return len(events)

    def issue(self, kind: Kind, event: int) -> Stream:
        """Puts `event` in the open group of an asynchronous queue."""
        self.queues.issued[kind] = event
        return Stream(kind, self.queues.owner)

    def close_group(self, kind: Kind) -> None:
        """Closes the open group. As in PTX, an empty one counts."""
        self.queues.groups[kind].append(self.queues.issued.get(kind, 0))

    def wait_groups(self, kind: Kind, allowed: int) -> None:
        """Waits until only the newest `allowed` groups can be in flight."""
        groups = self.queues.groups[kind]
        while len(groups) > allowed:
            self.clock[Stream(kind, self.queues.owner)] = groups.popleft()

    def commit_smem(self) -> None:
        """Lets TMA and matmuls see every synchronous access that is known to have finished."""
        for stream, event in list(self.clock.items()):
            if stream.kind is Kind.THREAD:
                self.clock[Stream(Kind.COMMITTED, stream.owner)] = event


class Barrier:
    """An mbarrier. Each warp that waits on it waits for its phases one by one.

    The hardware keeps only a phase's parity, so two more rules hold: some wait for a phase comes
    before any arrival in the next, and every wait for it comes before the next completes. They
    also make the phase of each arrival independent of the schedule simulated.
    """

    def __init__(
        self, block: Block, name: str, arrivals: int, orders_tensor_core: bool = False
    ) -> None:
        self.name, self.arrivals, self._orders_tensor_core = name, arrivals, orders_tensor_core
        self.loads = Stream(Kind.TMA_LOAD, len(block.barriers))
        block.barriers.append(self)
        self._arrived = 0
        self._completed = 0
        self._gathering: Clock = {}
        self._released: Clock = {}
        self._waits: list[tuple[Stream, int]] = []  # For the last completed phase.
        self._next_phase = [[0] * WARPS for _ in range(block.size)]

    def __str__(self) -> str:
        return f"{self.name}, with {self._arrived} of {self.arrivals} arrivals"

    def arrive(self, group: Warpgroup, after: Clock | None = None) -> None:
        """Arrives, once the asynchronous events of `after` have finished."""
        if self._completed and not any(group.clock.get(s, 0) >= e for s, e in self._waits):
            raise RaceError(
                f"Race on {self.name}: an arrival may come before anyone has waited for the "
                f"previous phase.\n  {group.describe('arrival')}"
            )
        join(self._gathering, group.clock)
        join(self._gathering, after or {})
        group.block.arrivals += 1
        self._arrived += 1
        if self._arrived < self.arrivals:
            return
        for stream, event in self._waits:
            if self._gathering.get(stream, 0) < event:
                raise self._overtaken(group.block.events[event - 1])
        self._released, self._gathering, self._waits = self._gathering, {}, []
        if not self._orders_tensor_core:
            for stream in [s for s in self._released if s.kind in IN_TENSOR_MEMORY]:
                del self._released[stream]
        self._arrived = 0
        self._completed += 1

    def wait(self, group: Warpgroup) -> Generator[Wait, None, None]:
        """Yields until the phase after the last one that `group` saw is complete."""
        phases = self._next_phase[group.index]
        warps = range(WARPS) if group.warp is None else [group.warp]
        phase = phases[warps[0]]
        if any(phases[warp] != phase for warp in warps):
            raise RaceError(
                f"Race on {self.name}: each warp keeps its own parity, and those of this warpgroup "
                f"have waited for {phases} phases.\n  {group.describe('wait')}"
            )
        while self._completed <= phase:
            yield [(group, self)]
        if self._completed > phase + 1:
            raise self._overtaken(group.describe("wait"))
        for warp in warps:
            phases[warp] += 1
        join(group.clock, self._released)
        self._waits.append((group.stream, group.record("wait")))

    def _overtaken(self, wait: Event) -> RaceError:
        return RaceError(
            f"Race on {self.name}: the next phase may complete before this wait, which would "
            f"then miss its own.\n  {wait}"
        )

"""The order in which unused pages are given up."""

import collections
from typing import Any

import numpy as np

from jaxattn._support import undo

Runs = collections.deque[tuple[int, np.ndarray]]  # Blocks that came together, after their stamp.


class EvictionQueue:
    """A set of block ids that leave by lowest priority, then in the order they came.

    Blocks come and go as arrays. `remove` only cancels their stamps, and `pop` skips entries
    whose stamp is no longer current, so each costs what it handles and never what the queue holds.
    """

    def __init__(self, capacity: int) -> None:
        self._stamps = np.zeros(capacity, np.int64)  # 0 for a block that is not in the queue.
        self._runs: dict[int, Runs] = {}  # By priority.
        self._clock = self._size = self._entries = 0

    def __len__(self) -> int:
        return self._size

    def push(self, blocks: np.ndarray, priorities: np.ndarray) -> None:
        """`blocks` are distinct, and not in the queue."""
        if not blocks.size:
            return
        undo.keep_attributes(self)
        undo.keep(self._stamps, blocks)
        self._clock += 1
        self._stamps[blocks] = self._clock
        self._size += blocks.size
        self._entries += blocks.size
        for priority in np.flatnonzero(np.bincount(priorities)).tolist():
            undo.keep(self._runs, priority)
            runs = self._runs.setdefault(priority, Runs())
            undo.record(_shorten, runs, len(runs))
            runs.append((self._clock, blocks[priorities == priority]))
        if self._entries > 2 * self._stamps.size:
            self._sweep()

    def remove(self, blocks: np.ndarray) -> None:
        """`blocks` are distinct. Those that are not in the queue are ignored."""
        if self._size and (leaving := int(np.count_nonzero(self._stamps[blocks]))):
            undo.keep_attributes(self)
            undo.keep(self._stamps, blocks)
            self._size -= leaving
            self._stamps[blocks] = 0

    def pop(self, count: int) -> np.ndarray:
        """The next `count` blocks, or all if there are fewer."""
        popped = [np.empty(0, np.int32)]
        undo.keep_attributes(self)
        while count > 0 and self._size:
            runs = self._runs[priority := min(self._runs)]
            stamp, run = runs[0]
            undo.record(self._put_first, priority, runs, len(runs), runs[0])
            front = run[: count + 64]
            current = np.flatnonzero(self._stamps[front] == stamp)[:count]
            passed = current[-1] + 1 if current.size == count else front.size
            if passed < run.size:
                runs[0] = stamp, run[passed:]
            elif len(runs) > 1:
                runs.popleft()
            else:
                del self._runs[priority]
            popped.append(front[current])
            self.remove(popped[-1])
            self._entries -= passed
            count -= current.size
        return np.concatenate(popped)

    def _sweep(self) -> None:
        """Drops cancelled entries, which would pile up in a cache that never fills."""
        swept = {}
        for priority, runs in self._runs.items():
            current = ((stamp, run[self._stamps[run] == stamp]) for stamp, run in runs)
            if left := Runs(run for run in current if run[1].size):
                swept[priority] = left
        self._runs, self._entries = swept, self._size

    def _put_first(self, priority: int, runs: Runs, count: int, first: Any) -> None:
        if len(runs) < count:
            runs.appendleft(first)
        self._runs[priority], runs[0] = runs, first


def _shorten(runs: Runs, count: int) -> None:
    if len(runs) > count:
        runs.pop()

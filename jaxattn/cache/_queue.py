"""The order in which unused pages are given up."""

import collections

import numpy as np


class EvictionQueue:
    """A set of block ids that leave by lowest priority, then in the order they came.

    Blocks come and go as arrays. `remove` only cancels their stamps, and `pop` skips entries
    whose stamp is no longer current, so each costs what it handles and never what the queue holds.
    """

    def __init__(self, capacity: int) -> None:
        self._stamps = np.zeros(capacity, np.int64)  # 0 for a block that is not in the queue.
        self._runs: dict[int, collections.deque[tuple[int, np.ndarray]]] = {}
        self._clock = self._size = self._entries = 0

    def __len__(self) -> int:
        return self._size

    def push(self, blocks: np.ndarray, priorities: np.ndarray) -> None:
        """`blocks` are distinct, and not in the queue."""
        if not blocks.size:
            return
        self._clock += 1
        self._stamps[blocks] = self._clock
        self._size += blocks.size
        self._entries += blocks.size
        for priority in np.flatnonzero(np.bincount(priorities)).tolist():
            runs = self._runs.setdefault(priority, collections.deque())
            runs.append((self._clock, blocks[priorities == priority]))
        if self._entries > 2 * self._stamps.size:
            self._sweep()

    def remove(self, blocks: np.ndarray) -> None:
        """`blocks` are distinct. Those that are not in the queue are ignored."""
        if self._size:
            self._size -= int(np.count_nonzero(self._stamps[blocks]))
            self._stamps[blocks] = 0

    def pop(self, count: int) -> np.ndarray:
        """The next `count` blocks, or all if there are fewer."""
        popped = [np.empty(0, np.int32)]
        while count > 0 and self._size:
            runs = self._runs[priority := min(self._runs)]
            stamp, run = runs.popleft()
            front = run[: count + 64]
            current = np.flatnonzero(self._stamps[front] == stamp)[:count]
            passed = current[-1] + 1 if current.size == count else front.size
            if passed < run.size:
                runs.appendleft((stamp, run[passed:]))
            elif not runs:
                del self._runs[priority]
            popped.append(front[current])
            self.remove(popped[-1])
            self._entries -= passed
            count -= current.size
        return np.concatenate(popped)

    def _sweep(self) -> None:
        """Drops cancelled entries, which would pile up in a cache that never fills."""
        for priority, runs in list(self._runs.items()):
            current = ((stamp, run[self._stamps[run] == stamp]) for stamp, run in runs)
            self._runs[priority] = collections.deque(run for run in current if run[1].size)
            if not self._runs[priority]:
                del self._runs[priority]
        self._entries = self._size

"""One pool's allocator. A *block* is a page's worth of content, on the device or on the host."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxattn._support import undo
from jaxattn.cache._manager.queue import EvictionQueue

NOTHING = np.empty(0, np.int32)
MAX_PRIORITY = 100

# A block's rank, which counts before its priority. One that has fallen behind a window is of use
# only to a prompt that parts from its sequence there.
PASSED = 0  # Nothing suggests that one will.
MAY_RETURN = 1  # A prompt or an earlier turn ended there.
BRANCH = 2  # A prompt has parted there.
IN_SIGHT = 3  # It has not fallen behind. It competes with `BRANCH` on equal terms.


class Moves(NamedTuple):
    """What must be transferred before a step, each as `(from, to)`.

    All sources are read before any page or slot is written, except that copies come last.
    """

    offloads: tuple[np.ndarray, np.ndarray] = NOTHING, NOTHING  # Pages to host slots.
    restores: tuple[np.ndarray, np.ndarray] = NOTHING, NOTHING  # Host slots to pages.
    copies: tuple[np.ndarray, np.ndarray] = NOTHING, NOTHING  # Pages to pages.


class _Stack:
    """Free ids from `range(size)`."""

    def __init__(self, size: int) -> None:
        self._ids, self._size = np.arange(size, dtype=np.int32)[::-1].copy(), size

    def __len__(self) -> int:
        return self._size

    def take(self, count: int) -> np.ndarray:
        undo.keep_attributes(self)
        self._size -= count
        return self._ids[self._size : self._size + count][::-1].copy()

    def give(self, ids: np.ndarray) -> None:
        undo.keep_attributes(self)
        undo.keep(self._ids, top := slice(self._size, self._size + ids.size))
        self._ids[top] = ids
        self._size += ids.size


class BlockPool:
    """Counts who holds each block, and decides which ones leave when pages run out.

    A block lives while a sequence holds it or it is offered for reuse. It may leave the device
    unless a running sequence holds it. `on_drop` is told of offered blocks that are lost.
    """

    BYTES_PER_BLOCK = 73  # Of the arrays below, with those of the stacks and the queues.

    def __init__(self, pages: int, host_pages: int) -> None:
        self.pages, self.host_pages = pages, host_pages
        self.on_drop: Callable[[np.ndarray], None] = lambda blocks: None
        size = pages + host_pages
        self.page = np.full(size, -1, np.int32)
        self.holders = np.zeros(size, np.int32)
        self.offered = np.zeros(size, np.int32)  # How many of its tokens others may reuse.
        self.rank = np.zeros(size, np.int32)
        self._slot = np.full(size, -1, np.int32)
        self._running = np.zeros(size, np.int32)  # Holders that are not suspended.
        self._priority = np.zeros(size, np.int8)
        self.evictions = self.offloads = self.restores = 0
        self._freed_in, self._call = np.zeros(pages, np.int64), 0
        self._last_seen = np.zeros(size, np.int64)  # Scratch, to drop repeats without sorting.
        self._free_blocks, self._free_pages = _Stack(size), _Stack(pages)
        self._free_slots = _Stack(host_pages)
        self._cached, self._suspended, self._host_cached = (EvictionQueue(size) for _ in range(3))

    @property
    def free(self) -> int:
        return len(self._free_pages)

    @property
    def used(self) -> int:
        return self.pages - self.free - self.cached

    @property
    def cached(self) -> int:
        return len(self._cached)

    @property
    def on_host(self) -> int:
        return self.host_pages - len(self._free_slots)

    def available(self, restoring: int) -> int:
        """How many pages `allocate` can find while that many blocks come back from the host."""
        host_room = len(self._free_slots) + len(self._host_cached) + restoring
        return self.free + self.cached + min(len(self._suspended), host_room)

    def cached_above(self, priority: int) -> int:
        """How many cached blocks on the device have a higher priority. It looks at them all."""
        cached = (self.offered > 0) & (self.holders == 0) & (self.page >= 0)
        return int(np.count_nonzero(cached & (self._priority > priority)))

    def begin_call(self) -> None:
        self._call += 1

    def just_freed(self, pages: np.ndarray) -> np.ndarray:
        """Which pages were in use at `begin_call`, and would be again if the call were undone."""
        return self._freed_in[pages] == self._call

    def hold(self, blocks: np.ndarray, priority: int) -> None:
        self._keep(blocks)
        self._priority[blocks] = np.maximum(self._priority[blocks], priority)
        self._count(blocks, holders=1, running=1)

    def release(self, blocks: np.ndarray, *, suspended: bool = False) -> None:
        """Those that stay cached will be evicted from the last to the first."""
        self._keep(blocks)
        self.rank[blocks] = IN_SIGHT
        self._count(blocks, holders=-1, running=0 if suspended else -1)

    def leave_behind(self, blocks: np.ndarray, ranks: np.ndarray) -> None:
        """Releases blocks of a sequence that goes on without them."""
        self._keep(blocks)
        self.rank[blocks[self.rank[blocks] == IN_SIGHT]] = PASSED
        np.maximum.at(self.rank, blocks, ranks)
        self._count(blocks, holders=-1, running=-1)

    def suspend(self, blocks: np.ndarray) -> None:
        self._keep(blocks)
        self._count(blocks, holders=0, running=-1)

    def resume(self, blocks: np.ndarray) -> None:
        self._keep(blocks)
        self._count(blocks, holders=0, running=1)

    def touch(self, blocks: np.ndarray, priority: int) -> None:
        """Counts as a use, for the order of eviction."""
        self.hold(blocks, priority)
        self.release(blocks)

    def offer(self, block: int, tokens: int) -> None:
        undo.record(self.offered.__setitem__, block, self.offered.item(block))
        self.offered[block] = tokens

    def withdraw(self, blocks: np.ndarray) -> None:
        """Stops offering these blocks, which frees those that nobody holds."""
        self._keep(blocks)
        self.offered[blocks] = 0
        self._file(blocks[self.holders[blocks] == 0])

    def allocate(
        self, priorities: np.ndarray, restore: np.ndarray, *, least_evicted: int = 0
    ) -> tuple[np.ndarray, Moves]:
        """A new held block for each priority, and pages for the held blocks in `restore`.

        The caller has checked `available`.
        """
        moves, slots = Moves(), NOTHING
        if not (priorities.size or restore.size):
            return NOTHING, moves
        undo.keep_attributes(self)
        if restore.size:
            self._keep(restore)
            slots, self._slot[restore] = self._slot[restore], -1
            self._free_slots.give(slots)
        if (short := max(priorities.size + restore.size - self.free, least_evicted)) > 0:
            moves = Moves(offloads=self.evict(short))
        if restore.size:
            self.page[restore] = self._free_pages.take(restore.size)
            self.restores += restore.size
            moves = moves._replace(restores=(slots, self.page[restore]))
        self._keep(blocks := self._free_blocks.take(priorities.size))
        self.page[blocks] = self._free_pages.take(blocks.size)
        self.holders[blocks] = self._running[blocks] = 1
        self._priority[blocks], self.rank[blocks] = priorities, IN_SIGHT
        return blocks, moves

    def evict(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Frees `count` pages, and returns those whose content goes to the host, with its slots."""
        undo.keep_attributes(self)
        cached = self._cached.pop(count)
        self.evictions += cached.size
        if not self.host_pages:
            self._drop(cached)
            return NOTHING, NOTHING
        leaving = np.concatenate([cached, self._suspended.pop(count - cached.size)])
        self._keep(leaving)
        pages, self.page[leaving] = self.page[leaving], -1
        self._give_pages(pages)

        # The newcomers compete for the host's slots with the cached blocks already there.
        self._host_cached.push(cached, self._standing(cached))
        self._drop(self._host_cached.pop(leaving.size - len(self._free_slots)))
        kept = (self.offered[leaving] > 0) | (self.holders[leaving] > 0)
        self._slot[leaving[kept]] = slots = self._free_slots.take(int(kept.sum()))
        self.offloads += slots.size
        return pages[kept], slots

    def _count(self, blocks: np.ndarray, *, holders: int, running: int) -> None:
        """A block may come several times, when several rows give up pages at once."""
        if not blocks.size:
            return
        np.add.at(self.holders, blocks, np.int32(holders))
        np.add.at(self._running, blocks, np.int32(running))
        self._last_seen[blocks] = order = np.arange(blocks.size)
        self._file(blocks[self._last_seen[blocks] == order][::-1])

    def _file(self, blocks: np.ndarray) -> None:
        """Puts each block at the back of the queue that its state calls for, or frees it."""
        for queue in self._cached, self._suspended, self._host_cached:
            queue.remove(blocks)
        idle = blocks[self._running[blocks] == 0]
        held, offered, here = self.holders[idle] > 0, self.offered[idle] > 0, self.page[idle] >= 0
        cached = ~held & offered
        for queue, chosen in (
            (self._cached, idle[cached & here]),
            (self._host_cached, idle[cached & ~here]),
            (self._suspended, idle[held & here]),
        ):
            if chosen.size:
                queue.push(chosen, self._standing(chosen))
        if (dead := idle[~(held | offered)]).size:
            self._free(dead)

    def _drop(self, blocks: np.ndarray) -> None:
        self._keep(blocks)
        self.on_drop(blocks)
        self.offered[blocks] = 0
        self._free(blocks)

    def _free(self, blocks: np.ndarray) -> None:
        pages, slots = self.page[blocks], self._slot[blocks]
        self.page[blocks] = self._slot[blocks] = -1
        self._give_pages(pages[pages >= 0])
        self._free_slots.give(slots[slots >= 0])
        self._free_blocks.give(blocks)

    def _give_pages(self, pages: np.ndarray) -> None:
        self._freed_in[pages] = self._call
        self._free_pages.give(pages)

    def _standing(self, blocks: np.ndarray) -> np.ndarray:
        """The lowest leave first."""
        return np.minimum(self.rank[blocks], BRANCH) * (MAX_PRIORITY + 1) + self._priority[blocks]

    def _keep(self, blocks: np.ndarray) -> None:
        places, counts = (self.page, self._slot), (self.holders, self._running, self.offered)
        undo.keep_rows((*places, *counts, self.rank, self._priority), blocks)

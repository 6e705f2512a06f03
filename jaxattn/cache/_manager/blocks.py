"""One pool's allocator. A *block* is a page's worth of content, on the device or on the host."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from jaxattn._support import undo
from jaxattn.cache._draft import Key
from jaxattn.cache._manager.prefix import Name
from jaxattn.cache._manager.queue import EvictionQueue

NOTHING = np.empty(0, np.int32)
MAX_PRIORITY = 100

# A block's rank, which counts before its priority. One that has fallen behind a window is of use
# only to a prompt that parts from its sequence there.
PASSED = 0  # Nothing suggests that one will.
MAY_RETURN = 1  # A prompt or an earlier turn ended there.
BRANCH = 2  # A prompt has parted there.
IN_SIGHT = 3  # It has not fallen behind. It competes with `BRANCH` on equal terms.

Content = dict[Key, np.ndarray]  # One block, in each of its pool's arrays.
Later = Callable[[], Content]  # It waits for the device, if the content is still on its way.
Reader = Callable[[np.ndarray, np.ndarray], list[Later]]  # Takes pages, and slots where -1.
Rescue = Callable[[Reader], None]


class Watcher(Protocol):
    """Follows the blocks of a pool that a prompt can find. It ignores the others."""

    def named(self, block: int, name: Name) -> None: ...

    def used(self, blocks: np.ndarray) -> None:
        """They come in the order in which they would be evicted."""

    def moved(self, blocks: np.ndarray) -> None:
        """To the device, or to the host."""

    def forget(self, blocks: np.ndarray) -> None: ...

    def rescue(self, blocks: np.ndarray) -> Rescue | None:
        """They are about to be dropped for lack of room."""


class Moves(NamedTuple):
    """What must be transferred before a step, each as `(from, to)`.

    All sources are read before any page or slot is written, except that copies come last.
    """

    offloads: tuple[np.ndarray, np.ndarray] = NOTHING, NOTHING  # Pages to host slots.
    restores: tuple[np.ndarray, np.ndarray] = NOTHING, NOTHING  # Host slots to pages.
    copies: tuple[np.ndarray, np.ndarray] = NOTHING, NOTHING  # Pages to pages.
    loads: tuple[Sequence[Content], np.ndarray] = (), NOTHING  # From outside the cache, to pages.
    rescue: Rescue | None = None  # It reads the blocks that were dropped.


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

    Above a disk tier, a block may also be *staged*: read from there, and waiting for a page. It
    takes no slot in the host tier, and lives only while it is held.
    """

    BYTES_PER_BLOCK = 73  # Of the arrays below, with those of the stacks and the queues.

    def __init__(self, pages: int, host_pages: int, *, above_disk: bool = False) -> None:
        self.pages, self.host_pages = pages, host_pages
        self.has_lower_tier = above_disk or host_pages > 0
        self.watcher: Watcher | None = None
        self.staged: dict[int, Content] = {}  # At most `pages`.
        self.on_drop: Callable[[np.ndarray], None] = lambda blocks: None
        size = pages + host_pages + pages * above_disk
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

    def available(self, restore: np.ndarray) -> int:
        """How many pages `allocate` can find while these blocks come to the device."""
        restoring = int(np.count_nonzero(self._slot[restore] >= 0)) if restore.size else 0
        host_room = len(self._free_slots) + len(self._host_cached) + restoring
        return self.free + self.cached + min(len(self._suspended), host_room)

    def cached_above(self, priority: int) -> int:
        """How many cached blocks on the device have a higher priority. It looks at them all."""
        cached = (self.offered > 0) & (self.holders == 0) & (self.page >= 0)
        return int(np.count_nonzero(cached & (self._priority > priority)))

    def places(self, blocks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Their pages and their host slots, or -1."""
        return self.page[blocks], self._slot[blocks]

    def worth(self, blocks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Their ranks and their priorities, as eviction counts them."""
        return np.minimum(self.rank[blocks], BRANCH), self._priority[blocks]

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
        if self.watcher:
            self.watcher.forget(blocks)
        self.offered[blocks] = 0
        self._file(blocks[self.holders[blocks] == 0])

    def stage(self, contents: Sequence[Content], priority: int) -> np.ndarray:
        """A new held block for each. `allocate` restores them like those on the host."""
        blocks = self._new_blocks(np.full(len(contents), priority))
        for block, content in zip(blocks.tolist(), contents, strict=True):
            undo.keep(self.staged, block)
            self.staged[block] = content
        return blocks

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
            self._free_slots.give(slots[slots >= 0])
        if (short := max(priorities.size + restore.size - self.free, least_evicted)) > 0:
            moves = self.evict(short)
        if restore.size:
            self.page[restore] = pages = self._free_pages.take(restore.size)
            hosted = slots >= 0
            self.restores += int(np.count_nonzero(hosted))
            loads = self._unstage(restore[~hosted]), pages[~hosted]
            moves = moves._replace(restores=(slots[hosted], pages[hosted]), loads=loads)
            if self.watcher:
                self.watcher.moved(restore)
        blocks = self._new_blocks(priorities)
        self.page[blocks] = self._free_pages.take(blocks.size)
        return blocks, moves

    def evict(self, count: int) -> Moves:
        """Frees `count` pages. Their content may go to a lower tier."""
        undo.keep_attributes(self)
        cached = self._cached.pop(count)
        self.evictions += cached.size
        if not self.host_pages:
            rescue = self.watcher.rescue(cached) if self.watcher else None
            self._drop(cached)
            return Moves(rescue=rescue)
        leaving = np.concatenate([cached, self._suspended.pop(count - cached.size)])
        self._keep(leaving)

        # The newcomers compete for the host's slots with the cached blocks already there.
        self._host_cached.push(cached, self._standing(cached))
        dropped = self._host_cached.pop(leaving.size - len(self._free_slots))
        rescue = self.watcher.rescue(dropped) if self.watcher else None
        pages, self.page[leaving] = self.page[leaving], -1
        self._give_pages(pages)
        self._drop(dropped)
        kept = (self.offered[leaving] > 0) | (self.holders[leaving] > 0)
        self._slot[leaving[kept]] = slots = self._free_slots.take(int(kept.sum()))
        self.offloads += slots.size
        if self.watcher:
            self.watcher.moved(leaving[kept])
        return Moves(offloads=(pages[kept], slots), rescue=rescue)

    def _new_blocks(self, priorities: np.ndarray) -> np.ndarray:
        self._keep(blocks := self._free_blocks.take(priorities.size))
        self.holders[blocks] = self._running[blocks] = 1
        self._priority[blocks], self.rank[blocks] = priorities, IN_SIGHT
        return blocks

    def _unstage(self, blocks: np.ndarray) -> list[Content]:
        for block in blocks.tolist():
            undo.keep(self.staged, block)
        return [self.staged.pop(block) for block in blocks.tolist()]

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
        if self.watcher:
            self.watcher.used(blocks)
        idle = blocks[self._running[blocks] == 0]
        if self.staged:
            unwanted = (self.holders[idle] == 0) & (self.page[idle] < 0) & (self._slot[idle] < 0)
            self._unstage(idle[unwanted])
            cached = unwanted & (self.offered[idle] > 0)
            self._drop(idle[cached])
            idle = idle[~cached]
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
        if self.watcher:
            self.watcher.forget(blocks)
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
        ranks, priorities = self.worth(blocks)
        return ranks * (MAX_PRIORITY + 1) + priorities

    def _keep(self, blocks: np.ndarray) -> None:
        places, counts = (self.page, self._slot), (self.holders, self._running, self.offered)
        undo.keep_rows((*places, *counts, self.rank, self._priority), blocks)

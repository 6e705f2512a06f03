"""Follows one pool's reusable blocks, for the events and for the disk tier."""

import functools
import time

import numpy as np

from jaxattn._support import undo
from jaxattn.cache._manager.blocks import BlockPool, Later, Reader, Rescue
from jaxattn.cache._manager.prefix import Name
from jaxattn.cache._manager.store.database import Worth
from jaxattn.cache._manager.store.disk import Disk, Saving
from jaxattn.cache._manager.store.events import EventLog, Tier


class Catalog:
    """A pool's `Watcher`.

    Attributes:
        unsaved: Blocks that have been named or used since the disk last heard of them.
    """

    def __init__(self, pool: BlockPool, events: EventLog, disk: Disk | None) -> None:
        self._pool, self._events, self._disk = pool, events, disk
        self._entries: dict[int, tuple[Name, Tier | None]] = {}  # A staged block has no tier.
        self._by_key: dict[bytes, int] = {}
        self._used, self._clock = np.zeros(pool.page.size, np.int64), 0
        self.unsaved: set[int] = set()

    def named(self, block: int, name: Name) -> None:
        self._forget(block)  # It may have been offered with fewer tokens.
        self._place(block, name)
        if self._disk:
            undo.keep(self._by_key, key := name.key)
            undo.keep_rows([self._used], block)
            self._by_key[key], parent = block, self._by_key.get(name.parent)
            # It must leave the disk before its parent, whose last use was its sequence's start.
            self._used[block] = self._tick(1) if parent is None else self._used[parent] - 1
            self._mark([block])

    def used(self, blocks: np.ndarray) -> None:
        if self._disk:
            undo.keep(self._used, blocks)
            self._used[blocks] = self._tick(blocks.size) + np.arange(blocks.size)
            self._mark(self._known(blocks))

    def moved(self, blocks: np.ndarray) -> None:
        for block in self._known(blocks):
            name, tier = self._entries[block]
            self._place(block, name)
            if tier:
                self._events.add("removed", tier, name)

    def forget(self, blocks: np.ndarray) -> None:
        for block in blocks.tolist():
            self._forget(block)

    def rescue(self, blocks: np.ndarray) -> Rescue | None:
        if not (self._disk and self._disk.owner):
            return None
        return self.saver(self._known(blocks))

    def mark(self, names: list[Name] | None = None) -> None:
        """Has the next flush look at the blocks with these keys, or at all."""
        keys = self._by_key if names is None else (name.key for name in names)
        self._mark([self._by_key[key] for key in keys if key in self._by_key])

    def saver(self, blocks: list[int]) -> Rescue:
        """Notes where the blocks are now, for a function that starts to save them."""
        chosen = np.array(blocks, np.int32)
        worths = zip(
            *(x.tolist() for x in (*self._pool.worth(chosen), self._used[chosen])), strict=True
        )
        savings = [
            Saving(self._entries[b][0], Worth(*w)) for b, w in zip(blocks, worths, strict=True)
        ]
        return functools.partial(self._save, blocks, savings, *self._pool.places(chosen))

    def _save(
        self,
        blocks: list[int],
        savings: list[Saving],
        pages: np.ndarray,
        slots: np.ndarray,
        read: Reader,
    ) -> None:
        """If the writer's queue has no room for all, the best go, and the others stay unsaved."""
        disk = self._disk
        if not (disk and savings):
            return
        there = [i for i, each in enumerate(savings) if each.name in disk.index]
        new = [i for i, each in enumerate(savings) if each.name not in disk.index]
        new.sort(key=lambda i: savings[i].worth, reverse=True)
        del new[disk.room_for(savings[0].name.pool) :]
        staged = {i: self._pool.staged[blocks[i]] for i in new if max(pages[i], slots[i]) < 0}
        placed = [i for i in new if i not in staged]
        contents: dict[int, Later] = dict(
            zip(placed, read(pages[placed], slots[placed]), strict=True)
        )
        contents |= {i: content.copy for i, content in staged.items()}
        saved = self.unsaved.intersection(blocks[i] for i in there + new)
        undo.record(self.unsaved.update, saved)
        self.unsaved -= saved
        disk.save([savings[i]._replace(content=contents.get(i)) for i in there + new])

    def _known(self, blocks: np.ndarray) -> list[int]:
        return [block for block in blocks.tolist() if block in self._entries]

    def _place(self, block: int, name: Name) -> None:
        tier: Tier | None = "device" if self._pool.page.item(block) >= 0 else "host"
        tier = None if block in self._pool.staged else tier
        undo.keep(self._entries, block)
        self._entries[block] = name, tier
        if tier:
            self._events.add("stored", tier, name)

    def _forget(self, block: int) -> None:
        if block not in self._entries:
            return
        undo.keep(self._entries, block)
        name, tier = self._entries.pop(block)
        if tier:
            self._events.add("removed", tier, name)
        if self._disk:
            undo.keep(self._by_key, key := name.key)
            undo.keep(self.unsaved, block)
            del self._by_key[key]
            self.unsaved.discard(block)

    def _mark(self, blocks: list[int]) -> None:
        undo.record(self.unsaved.difference_update, new := set(blocks) - self.unsaved)
        self.unsaved |= new

    def _tick(self, count: int) -> int:
        """The first of that many times, later than any before."""
        undo.keep_attributes(self)
        self._clock = max(time.time_ns(), self._clock) + count
        return self._clock - count

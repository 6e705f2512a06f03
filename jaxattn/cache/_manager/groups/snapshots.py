"""Recurrent states that a later prompt may resume from.

A snapshot is a cached block from the step that writes it, so it is evicted like any other. It gets
its key, a hash of all the tokens before it, once their ids are known and someone looks.
"""

import hashlib
from collections.abc import Hashable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from jaxattn._support import undo
from jaxattn.cache._manager.blocks import BlockPool
from jaxattn.cache._manager.prefix import Name, Part
from jaxattn.cache._manager.sequences import Sequences
from jaxattn.cache._manager.trail import Trail
from jaxattn.cache._spec import CacheSpec


class Snapshot(NamedTuple):
    length: int
    block: int
    serial: int  # The block may since have become another snapshot.
    own: bool = True  # Whether the sequence that lists it wrote it.


class Snapshots:
    def __init__(self, spec: CacheSpec, pool: BlockPool, seqs: Sequences) -> None:
        self._spec, self._pool, self._seqs, self._serial = spec, pool, seqs, 0
        self.number = next(i for i, kind in enumerate(spec.pools) if kind.recurrent)
        self._in_block: dict[int, Snapshot] = {}
        self._key_of: dict[int, bytes] = {}
        self._by_key: dict[bytes, Snapshot] = {}
        self._lengths: dict[int, int] = {}  # How many with a key there are of each.
        self._along: dict[Hashable, tuple[Snapshot, ...]] = {}  # Each sequence's, shortest first.
        self._waiting: set[Hashable] = set()  # Sequences that may have some with no key.
        pool.on_drop = self._forget

    def find(self, trail: Trail, limit: int) -> list[Snapshot]:
        """Those along a new prompt, shortest first."""
        self.name_all()
        keys = _keys(trail, sorted(length for length in self._lengths if length <= limit))
        return [self._by_key[key] for key in keys if key in self._by_key]

    def name_all(self) -> None:
        for seq_id in [*self._waiting]:
            self._name(seq_id)

    def locate(self, trail: Trail, part: Part) -> int:
        found = self._by_key.get(next(_keys(trail, [part.end])))
        return -1 if found is None else found.block

    def adopt(self, trail: Trail, part: Part, block: int) -> None:
        self._file(snapshot := self._offer(part.end, block), next(_keys(trail, [part.end])))
        self._announce(trail, [snapshot])

    def start(self, seq_id: Hashable, along: Iterable[Snapshot]) -> None:
        self._set(seq_id, [each._replace(own=False) for each in along])

    def fork(self, seq_id: Hashable, new_id: Hashable) -> None:
        self.start(new_id, self._along[seq_id])

    def take(self, seq_id: Hashable, length: int, block: int) -> None:
        """Offers a block that the sequence holds, unless no prompt could resume from it."""
        trail = self._seqs.trails[seq_id]
        useful = not trail.closed and (self._spec.recomputable or length <= trail.prompt)
        if useful and self._spec.max_snapshots != 0 and block not in self._in_block:
            self._set(seq_id, sorted([*self._along[seq_id], self._offer(length, block)]))

    def cut(self, seq_id: Hashable, length: int) -> None:
        """The step that was to write those past `length` may not have run."""
        along = self._along[seq_id]
        if along and along[-1].length > length:
            self._withdraw(each for each in along if each.length > length and each.own)
            self._set(seq_id, [each for each in along if each.length <= length])

    def release(self, seq_id: Hashable, priority: int) -> None:
        """Its snapshots will be evicted from the last to the first, but for the one at its end."""
        self._name(seq_id)
        along, others = self._along[seq_id], self._waiting - {seq_id}
        if nameless := [each for each in along if each.block not in self._key_of]:
            forks = {each.serial for other in others for each in self._along[other]}
            self._withdraw(each for each in nameless if each.serial not in forks)
        blocks = [each.block for each in along if self._exists(each)]
        self._pool.touch(np.array(blocks[-1:] + blocks[:-1], np.int32), priority)
        undo.keep(self._along, seq_id)
        undo.keep(self._waiting, seq_id)
        del self._along[seq_id]
        self._waiting.discard(seq_id)

    def withdraw_all(self) -> None:
        self._withdraw([*self._in_block.values()])

    def _offer(self, length: int, block: int) -> Snapshot:
        undo.keep_attributes(self)
        undo.keep(self._in_block, block)
        self._serial += 1
        self._in_block[block] = snapshot = Snapshot(length, block, self._serial)
        self._pool.offer(block, 1)
        return snapshot

    def _file(self, snapshot: Snapshot, key: bytes) -> None:
        undo.keep(self._key_of, snapshot.block)
        undo.keep(self._by_key, key)
        self._key_of[snapshot.block], self._by_key[key] = key, snapshot
        self._count(snapshot.length, 1)

    def _announce(self, trail: Trail, snapshots: list[Snapshot]) -> None:
        if watcher := self._pool.watcher:
            pages = trail.pages_ending((each.length for each in snapshots), self._spec.page_size)
            for each, page in zip(snapshots, pages, strict=True):
                watcher.named(each.block, Name(self.number, *page))

    def _set(self, seq_id: Hashable, along: list[Snapshot]) -> None:
        undo.keep(self._along, seq_id)
        undo.keep(self._waiting, seq_id)
        self._along[seq_id] = tuple(filter(self._exists, along))
        self._waiting.add(seq_id)

    def _exists(self, snapshot: Snapshot) -> bool:
        now = self._in_block.get(snapshot.block)
        return now is not None and now.serial == snapshot.serial

    def _name(self, seq_id: Hashable) -> None:
        """Gives keys to the sequence's snapshots. Of two with one key, the earlier stays."""
        trail, along = self._seqs.trails[seq_id], self._along[seq_id]
        trusted = 0 if trail.closed else trail.known
        nameless = [s for s in along if self._exists(s) and s.block not in self._key_of]
        ready, earlier = [each for each in nameless if each.length <= trusted], {}
        for each, key in zip(ready, _keys(trail, (each.length for each in ready)), strict=True):
            if key in self._by_key:
                earlier[each] = self._by_key[key]._replace(own=False)
            else:
                self._file(each, key)
        self._announce(trail, [each for each in ready if each not in earlier])
        if earlier:
            self._withdraw(earlier)
            self._set(seq_id, [earlier.get(each, each) for each in along])
        if len(ready) == len(nameless):
            undo.keep(self._waiting, seq_id)
            self._waiting.discard(seq_id)

    def _withdraw(self, snapshots: Iterable[Snapshot]) -> None:
        blocks = np.array([each.block for each in snapshots if self._exists(each)], np.int32)
        self._forget(blocks)
        self._pool.withdraw(blocks)

    def _forget(self, blocks: np.ndarray) -> None:
        for block in blocks.tolist():
            undo.keep(self._in_block, block)
            undo.keep(self._key_of, block)
            length = self._in_block.pop(block).length
            if (key := self._key_of.pop(block, None)) is not None:
                undo.keep(self._by_key, key)
                del self._by_key[key]
                self._count(length, -1)

    def _count(self, length: int, change: int) -> None:
        undo.keep(self._lengths, length)
        if count := self._lengths.pop(length, 0) + change:
            self._lengths[length] = count


def _keys(trail: Trail, lengths: Iterable[int]) -> Iterator[bytes]:
    """For rising lengths, in one pass over the ids."""
    running, done = hashlib.sha256(b"state" + trail.keys[0]), 0
    for length in lengths:
        running.update(trail.ids(done, length))
        done = length
        yield running.digest()

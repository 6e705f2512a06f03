"""What `CacheManager.events` reports."""

import collections
import dataclasses
from typing import Literal

import numpy as np

from jaxattn._support import undo
from jaxattn.cache._manager.prefix import Name, root_key

Kind = Literal["stored", "removed"]
Tier = Literal["device", "host", "disk"]
_NO_LABELS = root_key(adapter=None, salt=None, encoder=None)


@dataclasses.dataclass(frozen=True)
class CacheEvent:
    """A reusable page, or a snapshot of recurrent state, has entered or left one tier of one pool.

    Attributes:
        serial: Counts from 0. A gap means that events were lost, since `max_events` were waiting.
        kind: "stored" or "removed".
        pool: An index into `spec.pools`.
        tier: "device", "host" or "disk". A page may be on the disk and in one of the others.
        key: A hash of its tokens and of all before them. It is the same in every pool and process.
        parent: The key of the page before it. A first page has `None`, or a hash of its adapter,
            salt and encoder input if it has any.
        tokens: Its ids, which may not fill it. A snapshot has those of the page that ends with it.
    """

    serial: int
    kind: Kind
    pool: int
    tier: Tier
    key: bytes
    parent: bytes | None
    tokens: tuple[int, ...]


class EventLog:
    """Keeps the newest `most` events."""

    def __init__(self, most: int) -> None:
        self.most, self._serial = most, 0
        self._waiting: collections.deque[tuple[int, Kind, Tier, Name]] = collections.deque()

    def add(self, kind: Kind, tier: Tier, name: Name) -> None:
        if not self.most:
            return
        waiting = self._waiting
        undo.keep_attributes(self)
        undo.record(_take_back, waiting, self._serial, waiting[0] if waiting else None)
        waiting.append((self._serial, kind, tier, name))
        self._serial += 1
        if len(waiting) > self.most:
            waiting.popleft()

    def drain(self) -> list[CacheEvent]:
        undo.keep_attributes(self)
        waiting, self._waiting = self._waiting, collections.deque()
        return [_event(*each) for each in waiting]


def _event(serial: int, kind: Kind, tier: Tier, name: Name) -> CacheEvent:
    parent = None if name.parent == _NO_LABELS else name.parent
    tokens = tuple(np.frombuffer(name.ids, np.int64).tolist())
    return CacheEvent(serial, kind, name.pool, tier, name.key, parent, tokens)


def _take_back(waiting: collections.deque, serial: int, first: tuple | None) -> None:
    if waiting and waiting[-1][0] == serial:
        waiting.pop()
    if first is not None and (not waiting or waiting[0] is not first):
        waiting.appendleft(first)

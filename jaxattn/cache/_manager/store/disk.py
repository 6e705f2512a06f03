"""One manager's disk tier: the blocks in a folder that are of its layout and its weights."""

import contextlib
import errno
import hashlib
import os
import pathlib
import sqlite3
from collections.abc import Sequence
from typing import Any, NamedTuple

from jaxattn._core import checks
from jaxattn._support import undo
from jaxattn.cache._manager.blocks import Content, Later
from jaxattn.cache._manager.prefix import ID_BYTES, Name
from jaxattn.cache._manager.store.database import (
    News,
    Worth,
    is_damage,
    is_locked,
    least_bytes,
    same_file,
)
from jaxattn.cache._manager.store.envelope import unseal
from jaxattn.cache._manager.store.events import EventLog
from jaxattn.cache._manager.store.index import Index
from jaxattn.cache._manager.store.layout import Layout
from jaxattn.cache._manager.store.writer import Item, Job, writer_for

READ_SECONDS = 2.0  # The longest wait for a lock, by a call that needs the disk.
_HEADER_BYTES = 2**20  # More than any value's.
_FAILURES = sqlite3.Error, OSError, UnicodeDecodeError, MemoryError


class Saving(NamedTuple):
    name: Name
    worth: Worth
    content: Later | None = None  # A block that is there already needs none.


class Disk:
    """It rests while it has no owner. A call that is undone takes back its writes.

    Attributes:
        resets: How often it has found the file gone, or replaced.
    """

    def __init__(self, layout: Layout, path: Any, nbytes: int, events: EventLog) -> None:
        if not isinstance(path, str | os.PathLike):
            raise TypeError(f"disk_path must be the path of a folder, got {path!r}.")
        if not os.fspath(path):
            raise ValueError("disk_path is empty. Name a folder.")
        largest = max(pool.page_bytes for pool in layout.spec.pools if not pool.cross)
        if checks.count("disk_bytes", nbytes, least=0) < (least := least_bytes(largest)):
            raise ValueError(f"disk_bytes={nbytes} is too few for a page. Pass {least} or more.")
        self._layout, self._limit, self._digest = layout, int(nbytes), layout.digest
        self.writer = writer_for(_made(path))
        self.index, self.owner = Index(events), b""
        self._serial, self.resets, self._losses = 0, 0, self.writer.failures

    def has_lost(self) -> bool:
        """Whether blocks may have gone, other than by eviction, since it was last asked."""
        undo.keep_attributes(self)
        before, self._losses = self._losses, self.resets + self.writer.failures
        return before != self._losses

    def retry(self) -> None:
        """Has another go at removals that failed."""
        if self.writer.doomed:
            self.writer.submit(Job(self._limit))

    def room_for(self, pool: int) -> int:
        return self.writer.room_for(self._layout.block_bytes(pool))

    def rename(self, model: str | None) -> None:
        """Turns to the blocks of other weights, or with `None` to none."""
        owner = b"" if model is None else hashlib.sha256((self._digest + model).encode()).digest()
        if owner == self.owner:
            return
        for name in [*self.index.pending]:
            self.index.expect(name, None)
        for name in [*self.index.names.values()]:
            self.index.remove(name)
        undo.keep_attributes(self)
        self.owner, self._serial = owner, 0
        for item in self.writer.waiting():  # An earlier manager may have left them.
            if item.owner == owner and item.content:
                self.index.expect(item.name, item)
        self.refresh(wait=True)

    def keep_limit(self) -> None:
        """Shrinks a folder that was filled under a higher limit."""
        with contextlib.suppress(OSError):
            if sum(f.stat().st_size for f in self.writer.database.folder.iterdir()) > self._limit:
                self.writer.submit(Job(self._limit))

    def refresh(self, *, wait: bool = False) -> None:
        """Learns what has been written and removed, by any process, unless the file is locked."""
        if not self.owner:
            return
        index = self.index
        finished = [name for name, item in index.pending.items() if item.content is None]
        try:
            news = self.writer.database.news(self.owner, self._serial, READ_SECONDS * wait)
        except _FAILURES as error:
            if not self._report(error):
                return
            news = News(0, [], None)
        added = dict(filter(None, map(self._checked, news.added)))
        staying = set(added.values())  # A block that was written again has another row.
        for row in [*index.names] if news.removed is None else news.removed:
            if row in index.names and index.names[row] not in staying:
                index.remove(index.names[row])
        for row, name in added.items():
            index.store(row, name)
        for name in finished:
            index.expect(name, None)
        undo.keep_attributes(self)
        self.resets += bool(self._serial) and not same_file(self._serial, news.serial)
        self._serial = news.serial

    def read(self, names: Sequence[Name]) -> tuple[dict[Name, Content], bool]:
        """Those that are whole, and whether the file could be read. The others are forgotten."""
        found, stored = {}, []
        for name in names:
            item = self.index.pending.get(name)
            if item and (tensors := item.tensors()) is not None:
                found[name] = self._layout.from_tensors(name.pool, tensors)
            elif not (item and item.content) and self._address(name) not in self.writer.doomed:
                stored.append(name)
        sizes = (self._layout.block_bytes(name.pool) + _HEADER_BYTES for name in stored)
        wanted = [*zip(map(self._address, stored), sizes, strict=True)]
        try:
            values = self.writer.database.read(wanted, READ_SECONDS) if wanted else []
        except _FAILURES as error:
            self._report(error)
            return found, False
        for name in reversed(stored):  # Each value is freed as its content is made.
            if (content := self._opened(name, values.pop())) is not None:
                found[name] = content
        self.remove([name for name in names if name not in found])
        return found, True

    def save(self, blocks: Sequence[Saving]) -> None:
        """Starts to write those with a content, and to note the use of the others."""
        items, uses = [], []
        for name, worth, content in blocks:
            if content is None:
                uses.append((self._address(name), worth))
            else:
                items.append(
                    Item(self._address(name), self.owner, name, worth, self._layout, content)
                )
                self.index.expect(name, items[-1])
        if items:
            undo.record(self.writer.submit, Job(self._limit, removals=[i.address for i in items]))
        if blocks:
            self.writer.submit(Job(self._limit, items, uses))

    def remove(self, names: Sequence[Name], *, vital: bool = False) -> None:
        for name in names:
            self.index.expect(name, None)
            self.index.remove(name)
        if names:
            self.writer.submit(Job(self._limit, removals=[*map(self._address, names)], vital=vital))

    def _address(self, name: Name) -> bytes:
        return hashlib.sha256(self.owner + name.pool.to_bytes(4) + name.key).digest()

    def _checked(self, fields: Any) -> tuple[int, Name] | None:
        """A row's id and name, unless it is damaged or about to go."""
        row, address, *rest = fields
        name, spec = Name(*rest), self._layout.spec
        if [*map(type, fields)] != [int, bytes, int, bytes, bytes] or len(name.ids) % ID_BYTES:
            return None
        fits = 0 <= name.pool < len(spec.pools) and 0 < name.tokens <= spec.page_size
        if fits and address == self._address(name) and address not in self.writer.doomed:
            return row, name
        return None

    def _opened(self, name: Name, value: bytes | None) -> Content | None:
        if value is None:
            return None
        try:
            header, tensors = unseal(value)
            if header.get("address") == self._address(name).hex():
                return self._layout.from_tensors(name.pool, tensors)
        except ValueError as error:
            self.writer.complain(ValueError(str(error).partition(". ")[0]))
        return None

    def _report(self, error: BaseException) -> bool:
        """Returns whether the file is damaged. The writer then replaces it."""
        if damaged := is_damage(error):
            self.writer.submit(Job(self._limit, damaged=True))
        if not is_locked(error):
            self.writer.complain(error)
        return damaged


def _made(path: Any) -> pathlib.Path:
    folder = pathlib.Path(path).expanduser().resolve()
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):  # A full disk only misses.
            raise ValueError(
                f"disk_path={os.fspath(path)!r} cannot be a folder: {error.strerror}. Pick another."
            ) from None
    return folder

"""The manager's side of exports, imports, the disk tier and events."""

import functools
import hashlib
import secrets
from typing import Any

import numpy as np

from jaxattn._core import checks
from jaxattn._core.errors import Unsupported
from jaxattn._support import undo
from jaxattn.cache._draft import Draft
from jaxattn.cache._kv_cache import KVCache
from jaxattn.cache._manager.blocks import BlockPool
from jaxattn.cache._manager.groups.together import Groups
from jaxattn.cache._manager.prefix import Name
from jaxattn.cache._manager.store import shipping
from jaxattn.cache._manager.store.catalog import Catalog
from jaxattn.cache._manager.store.disk import Disk
from jaxattn.cache._manager.store.events import CacheEvent, EventLog
from jaxattn.cache._manager.store.exported import ExportedPages
from jaxattn.cache._manager.store.finder import find, on_disk
from jaxattn.cache._manager.store.layout import Layout
from jaxattn.cache._manager.trail import Trail


class Storage:
    """With no disk and no events, it watches no pool, and a step never reaches it."""

    def __init__(
        self, groups: Groups, model_id: str | None, path: Any, nbytes: int, max_events: int
    ) -> None:
        self._groups, self._layout = groups, Layout(groups.spec)
        self._model = None if model_id is None else _digest(model_id)
        self._events = EventLog(checks.count("max_events", max_events, least=0))
        if path is None and checks.count("disk_bytes", nbytes, least=0):
            raise ValueError("disk_bytes is the size of a disk tier. Pass its folder as disk_path.")
        if path is not None and model_id is None:
            raise ValueError(
                "disk_path needs a model_id, or pages of other weights could be served. Pass one "
                "that changes with the weights, such as a checkpoint's name and revision."
            )
        self._disk = None if path is None else Disk(self._layout, path, nbytes, self._events)
        self._catalogs: dict[int, Catalog] = {}
        for index in groups.offered if self._disk or max_events else ():
            pool = groups.pools[index]
            pool.watcher = self._catalogs[index] = Catalog(pool, self._events, self._disk)
        if self._disk:
            self._disk.keep_limit()
            self._disk.rename(self._model)

    def rename(self, model_id: str | None) -> None:
        """Weights with no name are unlike all others."""
        undo.keep_attributes(self)
        self._model = secrets.token_hex(32) if model_id is None else _digest(model_id)
        if self._disk:
            self._disk.rename(None if model_id is None else self._model)

    def stage(self, trail: Trail, limit: int, priority: int) -> list[tuple[BlockPool, np.ndarray]]:
        """Offers what the disk adds to a prompt's match. The caller releases those blocks."""
        if not (limit and self._disk and self._disk.owner):
            return []
        self._groups.settle()
        self._disk.refresh()
        read, staged = find(self._groups, self._disk, trail, limit, to_stage=True).read, []
        for index, offered in self._groups.offered.items():
            if parts := [part for part in read if part.name.pool == index]:
                pool = self._groups.pools[index]
                staged.append((pool, pool.stage([read[part] for part in parts], priority)))
                for part, block in zip(parts, staged[-1][1].tolist(), strict=True):
                    offered.adopt(trail, part, block)
        return staged

    def written(self, trail: Trail, start: int, end: int) -> list[Name]:
        """The blocks on disk with a token that this sequence wrote, from `start` to `end`."""
        start, end = max(start, trail.inherited), min(end, trail.known)
        if not self._disk or start >= end:
            return []
        index, size = self._disk.index, self._groups.spec.page_size
        return [p.name for i in self._catalogs for p in on_disk(index, i, trail, start, end, size)]

    def withdraw(self, names: list[Name]) -> None:
        """Removes them from the disk. Any that memory goes on offering may be saved again."""
        if self._disk and names:
            for catalog in self._catalogs.values():
                catalog.mark(names)
            self._disk.remove(names, vital=True)

    def export_pages(self, cache: KVCache, trail: Trail) -> ExportedPages:
        if not cache.tables[0].is_fully_addressable:
            raise Unsupported("export_pages needs its cache in one process. Use a smaller mesh.")
        draft = self._begin(cache)
        if self._disk:
            self._disk.refresh()
        blocks = shipping.take_out(self._groups, self._layout, self._disk, draft, trail)
        ids = trail.ids(0, max((block.end for block in blocks), default=0))
        return ExportedPages(self._layout.digest, self._model, trail.keys[0], ids, blocks)

    def import_pages(self, cache: KVCache, pages: ExportedPages, priority: int) -> KVCache:
        if not isinstance(pages, ExportedPages):
            raise TypeError(
                f"pages must be a ja.ExportedPages, got {type(pages).__name__}. For bytes, pass "
                "ja.ExportedPages.from_bytes(data)."
            )
        if pages._layout != self._layout.digest:
            raise ValueError(
                "pages are of another layout. Give both specs the same layers, page_size, dtypes "
                "and sparse; their capacities may differ."
            )
        if pages._model != self._model:
            raise ValueError(
                "pages are of other weights. Give both managers the same model_id, and after the "
                "weights change, give both the new one with drop_reusable(model_id=)."
            )
        if pages.length > self._groups.spec.max_seq_len:
            raise ValueError(
                f"pages have {pages.length} tokens, past max_seq_len="
                f"{self._groups.spec.max_seq_len}. Export a shorter prefix, or raise that."
            )
        trail = Trail(pages._ids, [pages._root], pages.length)
        return shipping.bring_in(self._groups, self._layout, cache, trail, pages._blocks, priority)

    def flush(self, cache: KVCache, *, wait: bool) -> None:
        if not (disk := self._disk):
            raise ValueError("flush needs a disk tier. Give the manager disk_path and disk_bytes.")
        draft = self._begin(cache)
        disk.retry()
        if not wait:
            if any(catalog.unsaved for catalog in self._catalogs.values()):
                disk.refresh()
            self._save(disk, draft)
            return
        for _ in range(2):  # Writing may show that the file is damaged, and replace it.
            disk.writer.wait()
            disk.refresh(wait=True)
            resets, failures = disk.resets, disk.writer.failures
            while disk.writer.failures == failures and self._save(disk, draft):
                disk.writer.wait()
            disk.refresh(wait=True)
            if disk.resets == resets:
                return

    def events(self) -> list[CacheEvent]:
        self._groups.settle()
        if self._disk and self._events.most:
            self._disk.refresh()
        return self._events.drain()

    def _save(self, disk: Disk, draft: Draft) -> bool:
        """Starts on as many blocks as the writer has room for. Returns whether there were any."""
        if not disk.owner:
            return False
        for catalog in self._catalogs.values() if disk.has_lost() else ():
            catalog.mark()
        unsaved = {i: sorted(each.unsaved) for i, each in self._catalogs.items() if each.unsaved}
        for index, blocks in unsaved.items():
            read = functools.partial(self._groups.transfers[index].read, draft)
            self._catalogs[index].saver(blocks)(read)
        return bool(unsaved)

    def _begin(self, cache: KVCache) -> Draft:
        """Starts a call that reads pages, and leaves the cache good."""
        draft = Draft(cache)
        for transfers in self._groups.transfers:
            transfers.catch_up(draft)
        draft.give_back()
        self._groups.settle()
        return draft


def _digest(model_id: str) -> str:
    if not isinstance(model_id, str):
        raise TypeError(f"model_id must be a str that names the weights, got {model_id!r}.")
    if not model_id:
        raise ValueError("model_id is empty. Name the weights, as by a checkpoint's revision.")
    return hashlib.sha256(model_id.encode(errors="surrogatepass")).hexdigest()

"""Prefix reuse: offers sequences' written pages, and matches new prompts against them."""

import functools
from collections.abc import Sequence

import numpy as np

from jaxattn._support import undo
from jaxattn.cache._manager.blocks import IN_SIGHT, BlockPool
from jaxattn.cache._manager.groups.tables import Holding
from jaxattn.cache._manager.prefix import ID_BYTES, Lookup, Name, Node, Part, PrefixTree, next_key
from jaxattn.cache._manager.trail import NEVER, Trail
from jaxattn.cache._spec import CacheSpec


class Reuse:
    def __init__(self, spec: CacheSpec, pools: Sequence[BlockPool]) -> None:
        self._spec, self._pools, self.tree = spec, pools, PrefixTree(len(pools))
        self._specs = [pool for pool in spec.pools if pool.self_attention]
        self._twinned: list[set[int]] = [set() for _ in pools]  # Blocks that stand in for others.
        self.lost_stand_in = False
        self._windowed = [i for i, p in enumerate(self._specs) if p.window < spec.max_seq_len]
        for index, pool in enumerate(pools):
            pool.on_drop = functools.partial(self._forget, index)

    def match(self, trail: Trail, limit: int, priority: int) -> Holding:
        """The longest prefix, up to `limit`, for which every pool has what it needs."""
        page_size, path = self._spec.page_size, self._path(self.tree, trail, limit)
        length, last = self._longest(self.tree, trail, path, limit)
        whole = length // page_size
        del trail.keys[whole + 1 :]
        trail.inherited = length
        found = []
        for index, pool in enumerate(self._specs):
            gap = self._spec.first_page(pool, length) - pool.sink_pages
            own = path[index, pool.columns(whole, gap)]
            found.append(own if last is None else np.append(own, np.int32(last.blocks[index])))

        seen = np.flatnonzero(path.max(axis=0) >= 0).max(initial=-1).item() + 1
        if seen > whole:  # More would have been reused, had a window pool kept its pages.
            branch = seen * page_size
        else:
            behind = any((self._pools[i].rank[found[i]] < IN_SIGHT).any() for i in self._windowed)
            branch = length * behind
        return Holding(length, priority, found, trail.prompt, reused=length, branch=branch)

    def parts(self, tree: Lookup, trail: Trail, limit: int) -> tuple[int, list[Part]]:
        """The length that `match` would find in another tree, and the pages that it would need."""
        length, last = self._longest(tree, trail, self._path(tree, trail, limit), limit)
        page_size, parts = self._spec.page_size, []
        for index, pool in enumerate(self._specs):
            gap = self._spec.first_page(pool, length) - pool.sink_pages
            for column in pool.columns(length // page_size, gap).tolist():
                name = Name(index, trail.keys[column], self._ids(trail, column, length))
                parts.append(Part(name, (column + 1) * page_size))
            if last is not None:
                parts.append(Part(Name(index, last.parent, last.ids), length))
        return length, parts

    def locate(self, trail: Trail, part: Part) -> int:
        node = self.tree.get(part.name.parent, part.name.ids)
        return -1 if node is None else node.blocks[part.name.pool]

    def adopt(self, trail: Trail, part: Part, block: int) -> None:
        pool, (index, parent, ids) = self._pools[part.name.pool], part.name
        self.tree.insert(parent, ids, index, block)
        pool.offer(block, part.name.tokens)
        if pool.watcher:
            pool.watcher.named(block, part.name)

    def _path(self, tree: Lookup, trail: Trail, limit: int) -> np.ndarray:
        """`[pools, pages]`: the blocks for a prompt's whole pages, or -1. It adds their keys."""
        del trail.keys[1:]  # Of an earlier try.
        sinks, missing = max(p.sink_pages for p in self._specs), [-1] * len(self._pools)
        only_windows, keys, path = len(self._windowed) == len(self._specs), trail.keys, []
        for column in range(limit // self._spec.page_size):
            ids = self._ids(trail, column, limit)
            node = tree.get(keys[-1], ids)
            if node is None and (column < sinks or not only_windows):
                break  # Every longer match would need it.
            path.append(missing if node is None else node.blocks)
            keys.append(next_key(keys[-1], ids))
        return np.array(path, np.int32).reshape(-1, len(self._pools)).T

    def _longest(
        self, tree: Lookup, trail: Trail, blocks: np.ndarray, limit: int
    ) -> tuple[int, Node | None]:
        """The length to reuse, and the node for its last page if only part of that is used."""
        # For each pool and page: the first page from which there is no gap up to that one.
        gaps = np.where(blocks < 0, np.arange(1, blocks.shape[1] + 1), 0)
        unbroken_from = np.pad(np.maximum.accumulate(gaps, axis=1), ((0, 0), (1, 0)))

        def has_earlier_pages(length: np.ndarray | int) -> np.ndarray:
            needed = np.array([self._spec.first_page(pool, length) for pool in self._specs])
            whole = length // self._spec.page_size
            found = (unbroken_from[:, whole] <= needed).all(axis=0)
            for own, pool in zip(unbroken_from, self._specs, strict=True):
                found &= own[np.minimum(whole, pool.sink_pages)] == 0
            return found

        starts = np.arange(blocks.shape[1] + 1) * self._spec.page_size
        hopeful, enough = map(has_earlier_pages, (starts + self._spec.page_size - 1, starts))
        for column in np.flatnonzero(hopeful)[::-1].tolist():
            start, ids = column * self._spec.page_size, self._ids(trail, column, limit)
            shared, node = tree.nearest(trail.keys[column], ids)
            # A node that matches whole was tried with the next column.
            length = start + min(shared, self._spec.page_size - 1)
            if length > start and has_earlier_pages(length):
                return length, node
            if enough[column]:
                return start, None
        return 0, None

    def next_offer(self, trail: Trail) -> int:
        """The length at which `offer` will have something to do, with the ids known now."""
        due = len(trail.keys) * self._spec.page_size
        due = due if trail.prompt_offered else min(due, trail.prompt)
        return due if due <= self._trusted(trail) and not trail.closed else NEVER

    def offer(self, trail: Trail, holding: Holding, *, last_page: bool = False) -> None:
        """Offers the pages that are written and known.

        A partial page is offered only at the end of the prompt, or with `last_page`.
        """
        if trail.closed:
            return
        limit = min(holding.length, self._trusted(trail))
        undo.keep_attributes(trail)
        undo.keep_end(trail.keys)
        undo.keep_end(trail.twins)
        if limit >= trail.prompt and not trail.prompt_offered:
            trail.prompt_offered = last_page = True
        for column in range(len(trail.keys) - 1, limit // self._spec.page_size):
            ids = self._ids(trail, column, limit)
            if self._offer_page(trail, holding, column, ids):
                trail.twins.append(column)
            trail.keys.append(next_key(trail.keys[-1], ids))
        if last_page and limit % self._spec.page_size and limit > trail.inherited:
            column = limit // self._spec.page_size
            self._offer_page(trail, holding, column, self._ids(trail, column, limit))

    def offer_twins(self, trail: Trail, holding: Holding) -> list[np.ndarray]:
        """Offers again the pages that others offered first, in case theirs are gone.

        Returns each pool's blocks that still stand in for this sequence's own.
        """
        stand_ins: list[list[int]] = [[] for _ in self._pools]
        for column in () if trail.closed else trail.twins:
            ids = self._ids(trail, column, holding.length)
            for pool, block in self._offer_page(trail, holding, column, ids).items():
                stand_ins[pool].append(block)
        return [np.array(blocks, np.int32) for blocks in stand_ins]

    def truncate(self, trail: Trail, holding: Holding, length: int, *, whole_step: bool) -> None:
        """Forgets the ids from `length` on, and withdraws what only this sequence has there."""
        for index, blocks in enumerate(self._offered_past(holding, max(length, trail.inherited))):
            self.withdraw(index, blocks[self._pools[index].holders[blocks] == 1])
        trail.cut(length, length // self._spec.page_size, whole_step=whole_step)

    def disown(self, trail: Trail, holding: Holding) -> None:
        """Withdraws the pages that a sequence wrote, whoever holds them, and offers no more."""
        for index, blocks in enumerate(self._offered_past(holding, trail.inherited)):
            self.withdraw(index, blocks)
        # It no longer holds those behind a window, or a prompt's end that it copied.
        first, last = (n // self._spec.page_size for n in (trail.inherited, trail.prompt))
        pages = [(column, trail.known) for column in range(first, len(trail.keys) - 1)]
        if trail.inherited < trail.prompt and last < len(trail.keys):
            pages.append((last, trail.prompt))
        twins = set(trail.twins)
        for column, limit in pages:
            if node := self.tree.get(trail.keys[column], self._ids(trail, column, limit)):
                for index in self._windowed if column in twins else range(len(self._pools)):
                    if node.blocks[index] >= 0:
                        self.withdraw(index, np.array(node.blocks[index : index + 1], np.int32))
        trail.close()

    def withdraw(self, pool: int, blocks: np.ndarray) -> None:
        self._forget(pool, blocks)
        self._pools[pool].withdraw(blocks)

    def withdraw_all(self) -> None:
        undo.keep_attributes(self)
        self.tree = PrefixTree(len(self._pools))
        for pool in self._pools:
            pool.withdraw(np.flatnonzero(pool.offered))

    def _offered_past(self, holding: Holding, length: int) -> list[np.ndarray]:
        """Each pool's held blocks that offer a token after the first `length`."""
        page_size, end, found = self._spec.page_size, self._spec.pages_for(holding.length), []
        for spec, pool, blocks in zip(self._specs, self._pools, holding.blocks, strict=True):
            columns = spec.columns(end, end - blocks.size)
            start = columns.searchsorted(length // page_size)
            offered_to = columns[start:] * page_size + pool.offered[blocks[start:]]
            found.append(blocks[start:][offered_to > length])
        return found

    def _trusted(self, trail: Trail) -> int:
        return trail.trusted(recomputable=self._spec.recomputable)

    def _forget(self, pool: int, blocks: np.ndarray) -> None:
        self.tree.remove(pool, lost := blocks.tolist())
        if stand_ins := self._twinned[pool].intersection(lost):
            undo.keep_attributes(self)
            undo.record(self._twinned[pool].update, stand_ins)
            self._twinned[pool] -= stand_ins
            self.lost_stand_in = True

    def _ids(self, trail: Trail, column: int, limit: int) -> bytes:
        start = column * self._spec.page_size
        return trail.ids(start, min(start + self._spec.page_size, limit))

    def _offer_page(
        self, trail: Trail, holding: Holding, column: int, ids: bytes
    ) -> dict[int, int]:
        """Returns, by pool, the blocks that were offered for these ids earlier."""
        from_end, earlier = self._spec.pages_for(holding.length) - column, {}
        for index, (pool, blocks) in enumerate(zip(self._pools, holding.blocks, strict=True)):
            sinks = self._specs[index].sink_pages
            if column >= sinks and from_end > blocks.size - sinks:  # It is behind the window.
                continue
            block = blocks.item(column if column < sinks else -from_end)
            if pool.offered.item(block) >= len(ids) // ID_BYTES:  # By a fork, or whoever wrote it.
                continue
            if (chosen := self.tree.insert(trail.keys[column], ids, index, block)) == block:
                pool.offer(block, len(ids) // ID_BYTES)
                if pool.watcher:
                    pool.watcher.named(block, Name(index, trail.keys[column], ids))
            else:
                earlier[index] = chosen
                undo.keep(self._twinned[index], chosen)
                self._twinned[index].add(chosen)
        return earlier


class NoPages(Reuse):
    """For a model that has only recurrent layers: no prefix lacks a page."""

    def match(self, trail: Trail, limit: int, priority: int) -> Holding:
        trail.inherited = limit
        return Holding(limit, priority, [], trail.prompt, reused=limit)

    def parts(self, tree: Lookup, trail: Trail, limit: int) -> tuple[int, list[Part]]:
        return limit, []

    def next_offer(self, trail: Trail) -> int:
        return NEVER

    def offer(self, trail: Trail, holding: Holding, *, last_page: bool = False) -> None:
        return

"""Prefix reuse: offers sequences' written pages, and matches new prompts against them."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxattn._checks import MAX_SEQ_LEN
from jaxattn.cache._blocks import BlockPool
from jaxattn.cache._prefix import ID_BYTES, Node, PrefixTree, next_key
from jaxattn.cache._spec import CacheSpec
from jaxattn.cache._tables import Holding

NEVER = MAX_SEQ_LEN + 1  # A length that no sequence reaches.


@dataclasses.dataclass
class Trail:
    """What is known of one sequence's tokens, and how many of its pages have been offered."""

    ids: bytearray
    keys: list[bytes]  # The key before each page, up to the first that is not offered whole.
    prompt: int
    prompt_offered: bool = False
    inherited: int = 0  # Tokens that other sequences wrote.
    twins: list[int] = dataclasses.field(default_factory=list)  # Pages that others offered first.
    owed: int = 0  # Up to here, the caller may take ids for told that are not known.
    closed: bool = False  # Later tokens cannot be trusted to match later ids.

    @property
    def known(self) -> int:
        return len(self.ids) // ID_BYTES

    def fork(self, length: int) -> "Trail":
        copies: Any = {name: getattr(self, name).copy() for name in ("ids", "keys", "twins")}
        return dataclasses.replace(self, inherited=length, owed=max(self.owed, length), **copies)

    def extend(self, ids: bytes, start: int | None) -> None:
        if start is None and self.known < self.owed:
            self.owed = NEVER  # These may be the ids that are owed, or those of later tokens.
            return
        start = self.known if start is None else start
        told = self.ids[start * ID_BYTES : start * ID_BYTES + len(ids)]
        if start > self.known or not ids.startswith(told):
            raise ValueError(
                f"start={start} leaves a gap after the {self.known} ids known, or tokens differs "
                f"from them. Pass the ids from position {self.known} on."
            )
        self.ids += ids[len(told) :]


class Reuse:
    def __init__(self, spec: CacheSpec, pools: Sequence[BlockPool]) -> None:
        self._spec, self._pools, self._tree = spec, pools, PrefixTree(len(pools))
        self._specs = [pool for pool in spec.pools if not pool.cross]
        self._twinned: list[set[int]] = [set() for _ in pools]  # Blocks that stand in for others.
        self.lost_stand_in = False
        self._page_bytes = spec.page_size * ID_BYTES
        for index, pool in enumerate(pools):
            pool.on_drop = functools.partial(self._forget, index)

    def match(self, trail: Trail, limit: int) -> tuple[int, list[np.ndarray]]:
        """The longest prefix, up to `limit`, for which every pool has what it needs."""
        page_size, keys = self._spec.page_size, trail.keys
        path: list[Node] = []
        while (len(path) + 1) * page_size <= limit:
            ids = self._ids(trail, len(path), limit)
            if (node := self._tree.get(keys[-1], ids)) is None:
                break
            path.append(node)
            keys.append(next_key(keys[-1], ids))

        blocks = np.array([node.blocks for node in path], np.int32).reshape(-1, len(self._pools)).T
        length, last = self._longest(trail, blocks, limit)
        whole = length // page_size
        del keys[whole + 1 :]
        trail.inherited = length
        found = []
        for index, pool in enumerate(self._specs):
            gap = self._spec.first_page(pool, length) - pool.sink_pages
            own = blocks[index, pool.columns(whole, gap)]
            found.append(own if last is None else np.append(own, np.int32(last.blocks[index])))
        return length, found

    def _longest(self, trail: Trail, blocks: np.ndarray, limit: int) -> tuple[int, Node | None]:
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
        hopeful = has_earlier_pages(starts + self._spec.page_size - 1)
        for column in np.flatnonzero(hopeful)[::-1].tolist():
            start, ids = column * self._spec.page_size, self._ids(trail, column, limit)
            shared, node = self._tree.nearest(trail.keys[column], ids)
            # A node that matches whole was tried with the next column.
            length = start + min(shared, self._spec.page_size - 1)
            if length > start and has_earlier_pages(length):
                return length, node
            if has_earlier_pages(start):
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
        page_size, end = self._spec.page_size, self._spec.pages_for(holding.length)
        whole, kept = length // page_size, max(length, trail.inherited)
        for index, (pool, blocks) in enumerate(zip(self._pools, holding.blocks, strict=True)):
            columns = self._specs[index].columns(end, end - blocks.size)
            start = columns.searchsorted(kept // page_size)
            blocks = blocks[start:]
            offered_to = columns[start:] * page_size + pool.offered[blocks]
            self.withdraw(index, blocks[(offered_to > kept) & (pool.holders[blocks] == 1)])
        # The rest of a prompt, or a step that is taken back, may come again with no `extend`.
        if whole_step or length < trail.prompt:
            trail.owed = max(trail.owed, trail.known)
        elif trail.known >= trail.owed:
            trail.owed = 0
        del trail.ids[length * ID_BYTES :], trail.keys[whole + 1 :]
        trail.twins = [column for column in trail.twins if column < whole]
        trail.inherited = min(trail.inherited, length)

    def withdraw(self, pool: int, blocks: np.ndarray) -> None:
        self._forget(pool, blocks)
        self._pools[pool].withdraw(blocks)

    def withdraw_all(self) -> None:
        self._tree = PrefixTree(len(self._pools))
        for pool in self._pools:
            pool.withdraw(np.flatnonzero(pool.offered))

    def _trusted(self, trail: Trail) -> int:
        """How many known tokens are cached as a prompt with their ids would be."""
        return trail.known if self._spec.recomputable else min(trail.known, trail.prompt)

    def _forget(self, pool: int, blocks: np.ndarray) -> None:
        self._tree.remove(pool, lost := blocks.tolist())
        if not self._twinned[pool].isdisjoint(lost):
            self._twinned[pool].difference_update(lost)
            self.lost_stand_in = True

    def _ids(self, trail: Trail, column: int, limit: int) -> bytes:
        start = column * self._page_bytes
        return bytes(trail.ids[start : min(start + self._page_bytes, limit * ID_BYTES)])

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
            if (chosen := self._tree.insert(trail.keys[column], ids, index, block)) == block:
                pool.offered[block] = len(ids) // ID_BYTES
            else:
                earlier[index] = chosen
                self._twinned[index].add(chosen)
        return earlier

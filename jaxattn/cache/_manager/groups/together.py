"""All of a cache's pools and groups, and the work that spans them."""

from collections.abc import Collection, Hashable, Iterator
from typing import Any

import numpy as np

from jaxattn.cache._draft import Draft
from jaxattn.cache._kv_cache import KVCache
from jaxattn.cache._manager.blocks import BlockPool
from jaxattn.cache._manager.groups.base import GroupManager, Step
from jaxattn.cache._manager.groups.cross import CrossGroup
from jaxattn.cache._manager.groups.paged import PagedGroup
from jaxattn.cache._manager.groups.prompt_budget import BudgetedGroup
from jaxattn.cache._manager.groups.recurrent import RecurrentGroup
from jaxattn.cache._manager.groups.tables import Holding
from jaxattn.cache._manager.host import host_pages_for
from jaxattn.cache._manager.sequences import Sequences
from jaxattn.cache._manager.trail import Trail
from jaxattn.cache._manager.transfers import Transfers
from jaxattn.cache._spec import CacheSpec


class Groups:
    """Iterates over the groups, in the order of their pools."""

    def __init__(self, spec: CacheSpec, host_bytes: int, above_disk: bool) -> None:
        host_pages = host_pages_for(spec, host_bytes, above_disk=above_disk)
        self.spec = spec
        self.seqs = seqs = Sequences(spec.max_seqs)
        self.pools = [
            BlockPool(kind.pages, hosted, above_disk=above_disk and not kind.cross)
            for kind, hosted in zip(spec.pools, host_pages, strict=True)
        ]
        self.transfers = [Transfers(spec, i, pool) for i, pool in enumerate(self.pools)]
        self.paged = (  # A sequence's length is its length in this group.
            BudgetedGroup(spec, self.pools, seqs, self.transfers)
            if any(pool.prompt_budget for pool in spec.pools)
            else PagedGroup(spec, self.pools, seqs)
        )
        self.cross = CrossGroup(spec, self.pools[-1]) if spec.pools[-1].cross else None
        self._groups: list[GroupManager] = [self.paged]
        for kind, pool in zip(spec.pools, self.pools, strict=True):
            if kind.recurrent:
                self._groups.append(RecurrentGroup(spec, pool, seqs))
        if self.cross:
            self._groups.append(self.cross)
        self.offered = {i: own for group in self._groups for i, own in group.offered().items()}

    def __iter__(self) -> Iterator[GroupManager]:
        return iter(self._groups)

    def settle(self) -> None:
        """Counts the last step as written, and offers all that a new prompt could reuse."""
        for group in self._groups:
            group.settle()

    def match(self, trail: Trail, limit: int, priority: int) -> Holding:
        """The longest start of a prompt whose pages are cached, at which every group can resume."""
        stops = [group.reusable(trail, limit) for group in self._groups]
        if not (some := [{0, *lengths} for lengths in stops if lengths is not None]):
            return self.paged.match(trail, limit, priority)
        while True:  # A window pool may serve a length, and miss a shorter one.
            limit = max(length for length in set.intersection(*some) if length <= limit)
            if (found := self.paged.match(trail, limit, priority)).length == limit:
                return found
            limit = found.length

    def begin(self, cache: KVCache) -> Draft:
        """Starts a call that takes pages."""
        draft = Draft(cache)
        for pool, transfers in zip(self.pools, self.transfers, strict=True):
            pool.begin_call()
            transfers.catch_up(draft)
        for group in self._groups:
            group.catch_up(draft)
        return draft

    def grown(
        self, seq_ids: Collection[Hashable], rows: np.ndarray, counts: np.ndarray
    ) -> np.ndarray:
        lengths = self.paged.tables.length[rows] + counts
        if np.count_nonzero(lengths > self.spec.max_seq_len):
            raise ValueError(
                f"The step takes seq_id={list(seq_ids)[lengths.argmax()]!r} to {lengths.max()} "
                f"tokens, past max_seq_len={self.spec.max_seq_len}. Stop it, or raise that."
            )
        return lengths

    def make_room(
        self, cache: KVCache, step: Step
    ) -> tuple[Draft, list[np.ndarray], dict[str, Any]]:
        """Returns the cache, each pool's table edits, and the groups' fields of the metadata."""
        for group in self._groups:
            group.check_step(step)
        draft, changes, fields = self.begin(cache), [], dict[str, Any]()
        for group in self._groups:
            changes += group.apply_step(draft, step)
            fields |= group.describe(step.rows)
        for transfers, change in zip(self.transfers, changes, strict=True):
            transfers.apply(draft, change.moves)
            fields |= change.fields
        return draft, [change.edits for change in changes], fields

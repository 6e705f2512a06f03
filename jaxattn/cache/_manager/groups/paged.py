"""The self-attention pools: their tables, and the prefixes that they keep for reuse."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from jaxattn._support import undo
from jaxattn.cache._draft import Draft
from jaxattn.cache._manager.blocks import BlockPool
from jaxattn.cache._manager.groups.base import Offered, Step, TableGroup
from jaxattn.cache._manager.groups.offers import Offers
from jaxattn.cache._manager.groups.reuse import NoPages, Reuse
from jaxattn.cache._manager.groups.tables import Changes, Holding, Tables
from jaxattn.cache._manager.sequences import Sequences
from jaxattn.cache._manager.trail import Trail
from jaxattn.cache._metadata import Prompts
from jaxattn.cache._spec import CacheSpec


class PagedGroup(TableGroup):
    """Settle its `offers` before a row gets or loses a sequence."""

    def __init__(self, spec: CacheSpec, pools: Sequence[BlockPool], seqs: Sequences) -> None:
        own = {i: pool for i, pool in enumerate(pools) if spec.pools[i].self_attention}
        self._spec, self._seqs = spec, seqs
        self.reuse = (Reuse if own else NoPages)(spec, list(own.values()))
        super().__init__(Tables(spec, own, self.reuse.withdraw))
        self.offers = Offers(self.reuse, self.tables, seqs)

    def match(self, trail: Trail, limit: int, priority: int) -> Holding:
        """The cached start of a new prompt, of at most `limit` tokens."""
        self._replace_stand_ins()
        return self.reuse.match(trail, self.most_reused(trail, limit), priority)

    def most_reused(self, trail: Trail, limit: int) -> int:
        return limit

    def offered(self) -> dict[int, Offered]:
        return dict.fromkeys(range(len(self.tables.pools)), self.reuse)

    def settle(self) -> None:
        self.offers.settle()
        self._replace_stand_ins()

    def _replace_stand_ins(self) -> None:
        if self.reuse.lost_stand_in:
            undo.keep_attributes(self.reuse)
            self.reuse.lost_stand_in = False
            for other, its in self._seqs.trails.items():
                if its.twins:
                    self.reuse.offer_twins(its, self.holding(other, self._seqs.running.get(other)))

    def add(self, seq_id: Hashable, row: int, found: Holding, encoder_len: int) -> None:
        self._start(row, found)

    def release(self, seq_id: Hashable, row: int | None) -> None:
        trail, holding = self._seqs.trails[seq_id], self._take(seq_id, row)
        self.reuse.offer(trail, holding, last_page=True)
        stand_ins = self.reuse.offer_twins(trail, holding)
        self._give_back(holding, suspended=row is None)
        for pool, others in zip(self.tables.pools, stand_ins, strict=True):
            pool.touch(others, holding.priority)  # Its pages' parents must outlive them.

    def disown(self, seq_id: Hashable, row: int | None) -> None:
        self.reuse.disown(self._seqs.trails[seq_id], self.holding(seq_id, row))

    def drop_reusable(self) -> None:
        self.reuse.withdraw_all()

    def commit(self, seq_id: Hashable, row: int, written: int) -> None:
        self.tables.cut(row, self.tables.length[row] + written)
        self.offers.note_growth(np.array([row]))

    def cut(self, seq_id: Hashable, row: int, length: int) -> None:
        if not self.tables.can_cut(row, length):
            raise ValueError(
                f"length={length} needs tokens that a window pool has given back, with max_rollback"
                f"={self._spec.max_rollback}. Raise that to {self.tables.length[row] - length}."
            )
        trail, whole_step = self._seqs.trails[seq_id], length == self.tables.step_start.item(row)
        self.reuse.truncate(trail, self.tables.read(row), length, whole_step=whole_step)
        self.tables.cut(row, length)
        self.offers.schedule(row)

    def catch_up(self, draft: Draft) -> None:
        self.offers.settle(lazily=True)

    def apply_step(self, draft: Draft, step: Step) -> list[Changes]:
        return self.tables.grow(step.rows, step.counts, step.lengths)

    def describe(self, rows: np.ndarray) -> dict[str, Any]:
        if self._spec.recomputable:
            return {}
        return {"prompts": Prompts(self.tables.prompt[rows], self.tables.evicted[rows])}

    def _fill(self, row: int, holding: Holding) -> None:
        super()._fill(row, holding)
        self.offers.schedule(row)

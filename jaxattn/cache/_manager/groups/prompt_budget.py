"""The self-attention pools of a cache that evicts from long prompts, with a `prompt_budget`."""

from collections.abc import Hashable, Sequence

import numpy as np

from jaxattn._support import undo
from jaxattn.cache._draft import Draft
from jaxattn.cache._manager.blocks import NOTHING, BlockPool
from jaxattn.cache._manager.groups import compaction
from jaxattn.cache._manager.groups.base import Step
from jaxattn.cache._manager.groups.paged import PagedGroup
from jaxattn.cache._manager.groups.tables import Changes
from jaxattn.cache._manager.sequences import Sequences
from jaxattn.cache._manager.trail import Trail
from jaxattn.cache._manager.transfers import RowState, Saved, Transfers
from jaxattn.cache._spec import CacheSpec


class BudgetedGroup(PagedGroup):
    """A prompt longer than the budget is *pending* until it is compacted, and *due* once read."""

    def __init__(
        self, spec: CacheSpec, pools: Sequence[BlockPool], seqs: Sequences, movers: list[Transfers]
    ) -> None:
        super().__init__(spec, pools, seqs)
        self._pool = next(i for i, pool in enumerate(spec.pools) if pool.prompt_budget)
        self._budget, self._transfers = spec.pools[self._pool].prompt_budget or 0, movers
        self._tail = max(s.sparse.keeps().prompt_tail for s in spec.stacks if s.sparse)
        self._state = RowState(spec)
        self._saved: dict[Hashable, Saved] = {}  # The state of suspended sequences.

    def most_reused(self, trail: Trail, limit: int) -> int:
        return min(limit, trail.prompt - self._tail) if trail.prompt > self._budget else limit

    def fork(self, seq_id: Hashable, row: int, new_id: Hashable, new_row: int) -> None:
        super().fork(seq_id, row, new_id, new_row)
        if self._has_state(row):
            self._state.load(new_row, self._state.save(row))

    def suspend(self, seq_id: Hashable, row: int) -> None:
        super().suspend(seq_id, row)
        if self._has_state(row):
            undo.keep(self._saved, seq_id)
            self._saved[seq_id] = self._state.save(row, to_host=True)

    def resume(self, seq_id: Hashable, row: int) -> None:
        super().resume(seq_id, row)
        if seq_id in self._saved:
            undo.keep(self._saved, seq_id)
            self._state.load(row, self._saved.pop(seq_id))

    def release(self, seq_id: Hashable, row: int | None) -> None:
        super().release(seq_id, row)
        undo.keep(self._saved, seq_id)
        self._saved.pop(seq_id, None)

    def cut(self, seq_id: Hashable, row: int, length: int) -> None:
        if self.tables.evicted[row] and length < (prompt := self.tables.prompt[row]):
            raise ValueError(
                f"length={length} is inside the prompt of seq_id={seq_id!r}, which has been "
                f"compacted. Keep its {prompt} tokens, or release it and add a shorter one."
            )
        super().cut(seq_id, row, length)

    def apply_step(self, draft: Draft, step: Step) -> list[Changes]:
        for row in self._due(step):
            self._compact(draft, row)
        return super().apply_step(draft, step)

    def _due(self, step: Step) -> list[int]:
        """The step's rows to compact first. If there are any, it raises unless the step fits."""
        tables, (seq_ids, rows, counts, *_) = self.tables, step
        if not (pending := self._pending(rows)).any():
            return []
        left = tables.prompt[rows] - tables.length[rows]
        if (past := np.flatnonzero(pending & (left > 0) & (counts > left))).size:
            raise ValueError(
                f"The step runs past the prompt of seq_id={list(seq_ids)[past[0]]!r}, which must "
                f"be compacted first. End the step with the prompt's last {left[past[0]]} tokens."
            )
        if not (due := pending & (left == 0)).any():
            return []
        tables.check_compaction(self._pool, rows, counts, due)
        return rows[due].tolist()

    def catch_up(self, draft: Draft) -> None:
        """Moves the state of the sequences that were forked, suspended or resumed."""
        self._state.catch_up(draft)
        super().catch_up(draft)

    def _compact(self, draft: Draft, row: int) -> None:
        """The prompt's pages are given back first, so it may get some again."""
        self.offers.settle()
        trail = self._seqs.trail_at[row]
        self.reuse.offer_twins(trail, self.tables.view(row))
        trail.close()  # The dense pages stay on offer, and no later one joins them.
        tables, pool, rows = self.tables, self.tables.pools[self._pool], np.array([row])
        restores = tables.grow(rows, 0 * rows, tables.length[rows])
        for transfers, change in zip(self._transfers, restores, strict=False):
            transfers.apply(draft, change.moves)
        holding = tables.read(row)
        blocks = list(holding.blocks)
        sources = pool.page[blocks[self._pool]]
        pool.release(blocks[self._pool])
        priorities = np.full(self._spec.pages_for(self._budget), holding.priority)
        blocks[self._pool], moves = pool.allocate(priorities, NOTHING)
        self._transfers[self._pool].apply(draft, moves)
        tables.write(row, holding._replace(blocks=blocks, evicted=holding.length - self._budget))
        targets = pool.page[blocks[self._pool]]
        self._transfers[self._pool].protect(draft, targets)
        compaction.compact(draft, self._pool, row, holding.length, sources, targets)

    def warm_up(self, draft: Draft) -> None:
        targets = np.zeros(self._spec.pages_for(self._budget), np.int32)
        for width in compaction.widths(self._spec, self._pool):
            compaction.compact(draft, self._pool, 0, 0, np.zeros(width, np.int32), targets)
        self._state.warm_up(draft)

    def _pending(self, rows: np.ndarray | int) -> np.ndarray:
        return (self.tables.prompt[rows] > self._budget) & (self.tables.evicted[rows] == 0)

    def _has_state(self, row: int) -> bool:
        unread = self.tables.prompt[row] - self.tables.length[row]
        return bool(self._pending(row) and unread < self._tail)

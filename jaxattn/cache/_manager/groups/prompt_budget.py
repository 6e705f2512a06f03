"""The manager's part in evicting from long prompts, for a pool that has a `prompt_budget`."""

from collections.abc import Collection, Hashable, Sequence

import numpy as np

from jaxattn._support import undo
from jaxattn.cache._draft import Draft
from jaxattn.cache._manager.blocks import NOTHING
from jaxattn.cache._manager.groups import compaction
from jaxattn.cache._manager.groups.tables import Tables
from jaxattn.cache._manager.transfers import RowState, Saved, Transfers
from jaxattn.cache._spec import CacheSpec


class PromptBudget:
    """A prompt longer than the budget is *pending* until it is compacted, and *due* once read."""

    def __init__(
        self, spec: CacheSpec, pool: int, tables: Tables, transfers: Sequence[Transfers]
    ) -> None:
        self._spec, self._pool, self._tables, self._transfers = spec, pool, tables, transfers
        self._budget = spec.pools[pool].prompt_budget or 0
        self._tail = max(s.sparse.keeps().prompt_tail for s in spec.stacks if s.sparse)
        self._state = RowState(spec)
        self._suspended: dict[Hashable, Saved] = {}

    def most_reuse(self, prompt: int) -> int:
        return prompt - self._tail if prompt > self._budget else prompt

    def fork(self, seq_id: Hashable, row: int, new_id: Hashable, new_row: int) -> None:
        if self._has_state(row):
            self._state.load(new_row, self._state.save(row))

    def suspend(self, seq_id: Hashable, row: int) -> None:
        if self._has_state(row):
            undo.keep(self._suspended, seq_id)
            self._suspended[seq_id] = self._state.save(row, to_host=True)

    def resume(self, seq_id: Hashable, row: int) -> None:
        if seq_id in self._suspended:
            undo.keep(self._suspended, seq_id)
            self._state.load(row, self._suspended.pop(seq_id))

    def release(self, seq_id: Hashable, row: int | None) -> None:
        undo.keep(self._suspended, seq_id)
        self._suspended.pop(seq_id, None)

    def check_cut(self, seq_id: Hashable, row: int, length: int) -> None:
        if self._tables.evicted[row] and length < (prompt := self._tables.prompt[row]):
            raise ValueError(
                f"length={length} is inside the prompt of seq_id={seq_id!r}, which has been "
                f"compacted. Keep its {prompt} tokens, or release it and add a shorter one."
            )

    def due(self, seq_ids: Collection[Hashable], rows: np.ndarray, counts: np.ndarray) -> list[int]:
        """The step's rows to compact first. If there are any, it raises unless the step fits."""
        tables = self._tables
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

    def compact(self, draft: Draft, row: int) -> None:
        """The prompt's pages are given back first, so it may get some again."""
        tables, pool, rows = self._tables, self._tables.pools[self._pool], np.array([row])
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
        return (self._tables.prompt[rows] > self._budget) & (self._tables.evicted[rows] == 0)

    def _has_state(self, row: int) -> bool:
        unread = self._tables.prompt[row] - self._tables.length[row]
        return bool(self._pending(row) and unread < self._tail)

"""The host's copy of the page tables: which blocks each row holds, and how a step extends them."""

import collections
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxattn._core.errors import CacheFull
from jaxattn._support import undo
from jaxattn.cache._manager.blocks import BRANCH, MAY_RETURN, NOTHING, PASSED, BlockPool, Moves
from jaxattn.cache._pools import sized_by
from jaxattn.cache._spec import CacheSpec


class Holding(NamedTuple):
    """All that a sequence holds: its length, and each pool's blocks up to its newest."""

    length: int
    priority: int
    blocks: Sequence[np.ndarray]
    prompt: int = 0
    evicted: int = 0  # Tokens of the prompt that a pool with a `prompt_budget` has lost.
    reused: int = 0
    branch: int = 0  # Where the prompt parts from a sequence whose window has moved on, or 0.


class Changes(NamedTuple):
    """What the device must do for one pool before a step."""

    moves: Moves
    edits: np.ndarray  # [3, n]: table rows, columns and page ids
    fields: Mapping[str, Any] = {}  # Of the step's metadata.


class _Needs(NamedTuple):
    """One pool's part of a step, other than pages for new tokens."""

    restore: np.ndarray  # Blocks that are not on the device.
    copy: np.ndarray  # Rows whose last page must be copied before it is written to.
    take_over: np.ndarray  # Offered blocks that are written to in place, for lack of room.


class Tables:
    """Row `r` holds `blocks[pool][r, : end[pool][r]]`, but for `gap[pool, r]` after the sinks.

    `pools` are those that follow the same tokens, by their index in `spec.pools`.
    """

    def __init__(
        self,
        spec: CacheSpec,
        pools: Mapping[int, BlockPool],
        withdraw: Callable[[int, np.ndarray], None],
    ) -> None:
        self.spec, self.pools, self._withdraw = spec, list(pools.values()), withdraw
        self._numbers, self._specs = list(pools), [spec.pools[index] for index in pools]
        widths = map(spec.table_width, self._specs)
        self.blocks = [np.zeros((spec.max_seqs, width), np.int32) for width in widths]
        self.gap = np.zeros((len(pools), spec.max_seqs), np.int64)
        self.length, self.priority, self.prompt, self.evicted = np.zeros((4, spec.max_seqs), int)
        self._reused, self._branch = np.zeros((2, spec.max_seqs), int)
        self.step_start = np.zeros(spec.max_seqs, int)  # Each row's length before its last step.
        # Pools that hold as many tokens share their ends, which a step works out once.
        self._evicts = [pool.prompt_budget is not None for pool in self._specs]
        self._ends = {evicts: np.zeros(spec.max_seqs, np.int64) for evicts in self._evicts}
        self.end = [self._ends[evicts] for evicts in self._evicts]
        self._unsent: set[int] = set()  # Rows whose blocks the device may not have seen.
        # Rows that have not written since they were filled or cut. Any other is the one writer of
        # its last page, and appends past all that the page's other holders read.
        self._unchecked: set[int] = set()

    def held(self, pool: int, row: int) -> np.ndarray:
        return self.blocks[pool][row, self._columns(pool, row, self.end[pool][row])]

    def _columns(self, pool: int, row: int, end: int) -> slice | np.ndarray:
        spec, gap = self._specs[pool], self.gap.item(pool, row)
        return spec.columns(end, gap) if gap and spec.sink_pages else slice(gap, end)

    def view(self, row: int) -> Holding:
        """Good until the row changes. Pages that are only reserved are left out."""
        length, evicted = self.length.item(row), self.evicted.item(row)
        blocks = [
            table[
                row, self._columns(i, row, self.spec.pages_for(length - evicted * self._evicts[i]))
            ]
            for i, table in enumerate(self.blocks)
        ]
        marks = self.prompt.item(row), evicted, self._reused.item(row), self._branch.item(row)
        return Holding(length, self.priority.item(row), blocks, *marks)

    def read(self, row: int) -> Holding:
        holding = self.view(row)
        return holding._replace(blocks=[blocks.copy() for blocks in holding.blocks])

    def write(self, row: int, holding: Holding) -> None:
        """Fills a row. The caller counts the holders."""
        self._keep(row)
        undo.keep(self._unchecked, row)
        self._reused[row], self._branch[row] = holding.reused, holding.branch
        self.length[row], self.priority[row] = holding.length, holding.priority
        self.prompt[row], self.evicted[row] = holding.prompt, holding.evicted
        self._unsent.add(row)
        self._unchecked.add(row)
        for pool, blocks in enumerate(holding.blocks):
            self.end[pool][row] = end = self._end(pool, row, holding.length)
            self.gap[pool, row] = end - blocks.size
            undo.keep(self.blocks[pool], place := (row, self._columns(pool, row, end)))
            self.blocks[pool][place] = blocks

    def can_cut(self, row: int, length: int) -> bool:
        """Whether every pool still has what the token after the first `length` would see."""
        end = self.spec.pages_for(length)
        return all(
            self.spec.first_page(pool, length, rollback=0) >= min(pool.sink_pages + gap, end)
            for pool, gap in zip(self._specs, self.gap[:, row], strict=True)
        )

    def cut(self, row: int, length: int) -> None:
        """Sets a row's length, within the pages that it holds, and releases those past it."""
        self._keep(row)
        undo.keep(self._unchecked, row)
        ends = [self._end(index, row, length) for index in range(len(self.pools))]
        for index, (pool, end) in enumerate(zip(self.pools, ends, strict=True)):
            gap = min(self.gap[index, row], max(end - self._specs[index].sink_pages, 0))
            pool.release(self.held(index, row)[end - gap :])
            self.gap[index, row] = gap
        for own, end in zip(self.end, ends, strict=True):
            own[row] = end
        self.length[row] = length
        self._unchecked.add(row)

    def vacate(self, row: int) -> None:
        """Releases a row's reserved pages. The caller takes over the others."""
        if any(end[row] > self._end(i, row, self.length[row]) for i, end in enumerate(self.end)):
            self.cut(row, self.length[row])
        for rows in self._unsent, self._unchecked:
            undo.keep(rows, row)
            rows.discard(row)

    def take_step(self, rows: np.ndarray, lengths: np.ndarray) -> None:
        undo.keep_rows((self.step_start, self.length), rows)
        self.step_start[rows], self.length[rows] = self.length[rows], lengths

    def release_stale(self, rows: np.ndarray) -> None:
        """Gives back the pages that have fallen behind these rows' windows."""
        for index, pool in enumerate(self._specs):
            if pool.window == self.spec.max_seq_len:
                continue
            first = self.gap[index, rows] + pool.sink_pages
            counts = np.maximum(self.spec.first_page(pool, self.length[rows]) - first, 0)
            if np.count_nonzero(counts):
                # Reversed, so that the pages furthest behind are evicted first.
                own, columns = (x[::-1] for x in runs(rows, first, counts))
                self._leave_behind(index, own, columns, self.blocks[index][own, columns])
                undo.keep(self.gap, (index, rows))
                self.gap[index, rows] += counts

    def grow(self, rows: np.ndarray, counts: np.ndarray, lengths: np.ndarray) -> list[Changes]:
        """Makes `counts` more tokens of each row writable, up to `lengths`."""
        new_ends, new = {}, {}
        for evicts, ends in self._ends.items():
            end, held = ends[rows], lengths - self.evicted[rows] if evicts else lengths
            new_ends[evicts] = new_end = self.spec.pages_for(held)
            new[evicts] = runs(rows, end, new_end - end)
        unsent, writers = self._unsent_and_writers(rows, counts)
        needs = [
            self._needs(i, new[e][0].size, unsent, writers) for i, e in enumerate(self._evicts)
        ]

        changes = [self._extend(i, needs[i], new[e], unsent) for i, e in enumerate(self._evicts)]
        for evicts, ends in self._ends.items():
            undo.keep(ends, rows)
            ends[rows] = new_ends[evicts]
        for marked, done in (self._unsent, unsent), (self._unchecked, writers.tolist()):
            undo.record(marked.update, done)
            marked.difference_update(done)
        return changes

    def check_compaction(
        self, index: int, rows: np.ndarray, counts: np.ndarray, due: np.ndarray
    ) -> None:
        """Raises `CacheFull` unless pool `index` can compact the rows `due`, and all then grow."""
        pool, budget = self.pools[index], self._specs[index].prompt_budget
        unsent, writers = self._unsent_and_writers(rows, counts)
        lengths, fresh = self.length[rows] + counts, self.spec.pages_for(budget)
        for other in set(range(len(self.pools))) - {index}:
            new = self.spec.pages_for(lengths) - self.end[other][rows]
            self._needs(other, int(new.sum()), unsent, writers)

        # Each row gives back the pages that it alone still holds, and then takes fresh ones.
        holders, taken, most = pool.holders.copy(), 0, 0
        for row in rows[due].tolist():
            holders[blocks := self.held(index, row)] -= 1
            taken += fresh - np.count_nonzero(holders[blocks] == 0)
            most = max(most, taken)
        ends = self.spec.pages_for(np.where(due, budget + counts, lengths - self.evicted[rows]))
        new = ends - np.where(due, fresh, self.end[index][rows])
        self._needs(index, most, unsent, NOTHING)
        self._needs(index, taken + int(new.sum()), unsent, writers[~np.isin(writers, rows[due])])

    def _keep(self, row: int) -> None:
        marks = self.priority, self.prompt, self.evicted, self._reused, self._branch
        undo.keep_rows((self.length, *marks, *self._ends.values(), *self.gap), row)

    def _leave_behind(
        self, index: int, rows: np.ndarray, columns: np.ndarray, blocks: np.ndarray
    ) -> None:
        """Releases a window pool's blocks, ranked by how likely a later prompt is to need them."""

        def needed_at(length: np.ndarray) -> np.ndarray:
            first = self.spec.first_page(self._specs[index], length - 1)
            return (length > 0) & (first <= columns) & (columns <= length // self.spec.page_size)

        ended = needed_at(self.prompt[rows]) | needed_at(self._reused[rows])
        ranks = np.where(needed_at(self._branch[rows]), BRANCH, np.where(ended, MAY_RETURN, PASSED))
        self.pools[index].leave_behind(blocks, ranks.astype(np.int32))

    def _end(self, pool: int, row: int, length: int) -> int:
        """The column after a row's last, when it has this length."""
        return self.spec.pages_for(length - self.evicted.item(row) * self._evicts[pool])

    def _unsent_and_writers(
        self, rows: np.ndarray, counts: np.ndarray
    ) -> tuple[list[int], np.ndarray]:
        if not (self._unchecked or self._unsent):  # As in a steady run of decode steps.
            return [], NOTHING
        writing = [row for row in rows[counts > 0].tolist() if row in self._unchecked]
        return [row for row in rows.tolist() if row in self._unsent], np.array(writing, np.int64)

    def _needs(self, index: int, new: int, unsent: list[int], writers: np.ndarray) -> _Needs:
        pool, restore, shared, offered = self.pools[index], NOTHING, NOTHING, NOTHING
        if unsent:
            blocks = np.concatenate([self.held(index, row) for row in unsent])
            restore = np.unique(blocks[pool.page[blocks] < 0])
        if writers.size:
            shared, offered = self._last_pages_to_copy(index, writers)
        needed, available = new + restore.size + shared.size, pool.available(restore)
        if needed > available:
            raise CacheFull(
                f"The step needs {needed} more pages of {self.spec.page_size} tokens in pool "
                f"{self._numbers[index]}, and {available} can be had. Release a sequence, ask for "
                f"fewer tokens, or raise {sized_by(self.spec, self._specs[index])}."
            )
        if needed + offered.size > available:
            last = self.end[index][offered] - 1
            return _Needs(restore, shared, self.blocks[index][offered, last])
        return _Needs(restore, np.append(shared, offered) if offered.size else shared, NOTHING)

    def _last_pages_to_copy(self, index: int, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Rows whose next token would land in a page that another holds, or on an offered token."""
        pool, shared, offered = self.pools[index], [], []
        copies: collections.Counter[int] = collections.Counter()
        for row in rows.tolist():
            held = self.length.item(row) - self.evicted.item(row) * self._evicts[index]
            column, filled = divmod(held, self.spec.page_size)
            if not filled:
                continue
            block = self.blocks[index][row, column]
            if pool.holders[block] - copies[block] > 1:
                copies[block] += 1
                shared.append(row)
            elif pool.offered[block] > filled:
                offered.append(row)
        return np.array(shared, np.int64), np.array(offered, np.int64)

    def _extend(
        self, index: int, needs: _Needs, new: tuple[np.ndarray, np.ndarray], unsent: list[int]
    ) -> Changes:
        pool, table, (rows, columns) = self.pools[index], self.blocks[index], new
        if needs.take_over.size:
            self._withdraw(index, needs.take_over)
        if needs.copy.size:
            last = self.end[index][needs.copy] - 1
            sources = table[needs.copy, last]
            rows, columns = np.append(needs.copy, rows), np.append(last, columns)
        blocks, moves = pool.allocate(self.priority[rows], needs.restore)
        undo.keep(table, (rows, columns))
        table[rows, columns] = blocks
        if needs.copy.size:
            moves = moves._replace(copies=(pool.page[sources], pool.page[table[needs.copy, last]]))
            undo.record(self._unsent.update, needs.copy.tolist())  # The edit may have been sent.
            if self._specs[index].window < self.spec.max_seq_len and not self._specs[index].cross:
                self._leave_behind(index, needs.copy, last, sources)
            else:
                pool.release(sources)
        if unsent:
            gap = self.gap[index, unsent]
            old = runs(np.array(unsent), 0 * gap, self.end[index][unsent] - gap)
            past_sinks = old[1] >= self._specs[index].sink_pages
            old[1][past_sinks] += self.gap[index, old[0][past_sinks]]
            rows, columns = np.append(rows, old[0]), np.append(columns, old[1])
            blocks = table[rows, columns]
        return Changes(moves, np.array([rows, columns, pool.page[blocks]]))


def runs(rows: np.ndarray, first: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Indices of `counts` consecutive table entries from column `first` of each row."""
    every, columns = rows.repeat(counts), first.repeat(counts)
    if every.size > np.count_nonzero(counts):
        columns += np.arange(every.size) - (counts.cumsum() - counts).repeat(counts)
    return every, columns

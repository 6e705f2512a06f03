"""The manager's pool of recurrent states. A block is one state of all the recurrent layers.

A step reads one block and writes others. So forks share theirs, and a cut only picks an older one.
"""

from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from jaxattn._core.errors import CacheFull
from jaxattn._support import undo
from jaxattn.cache._draft import Draft
from jaxattn.cache._manager.blocks import BlockPool, Moves
from jaxattn.cache._manager.groups.base import GroupManager, Offered, Step
from jaxattn.cache._manager.groups.snapshots import Snapshots
from jaxattn.cache._manager.groups.tables import Changes, Holding, runs
from jaxattn.cache._manager.sequences import Sequences
from jaxattn.cache._manager.trail import Trail
from jaxattn.cache._slots import Ring, Slots
from jaxattn.cache._spec import CacheSpec
from jaxattn.cache._state_pool import states_per_seq

_NO_EDITS = np.zeros((3, 0), np.int32)


class _Held(NamedTuple):
    """States, newest first along the last axis. The one at length 0 has no block."""

    at: np.ndarray  # Each one's length, or -1 for none.
    blocks: np.ndarray

    def only(self, kept: np.ndarray) -> "_Held":
        return _Held(np.where(kept, self.at, -1), np.where(kept, self.blocks, -1))

    @property
    def real(self) -> np.ndarray:
        return self.blocks[self.blocks >= 0]


class _Reserved(NamedTuple):
    """The blocks that one row of a reservation may write; -1 where it has none."""

    turns: np.ndarray
    snapshots: dict[int, int]  # By length.
    fresh: np.ndarray  # Those of both that it did not hold before.


class RecurrentGroup(GroupManager):
    def __init__(self, spec: CacheSpec, pool: BlockPool, seqs: Sequences) -> None:
        self._spec, self._pool, self._seqs = spec, pool, seqs
        self._snapshots = Snapshots(spec, pool, seqs)
        self._at, self._blocks = np.full((2, spec.max_seqs, states_per_seq(spec)), -1, np.int32)
        self._priority = np.zeros(spec.max_seqs, np.int32)
        self._suspended: dict[Hashable, tuple[_Held, int]] = {}
        self._reserved: dict[int, _Reserved] = {}
        self._only_ends = any(stack.kind.custom is not None for stack in spec.state_stacks)
        self._every = min(spec.snapshot_tokens, spec.max_seq_len + 1)
        self._most_cached = pool.pages if spec.max_snapshots is None else spec.max_snapshots

    def reusable(self, trail: Trail, limit: int) -> list[int]:
        return [snapshot.length for snapshot in self._snapshots.find(trail, limit)]

    def offered(self) -> dict[int, Offered]:
        return {self._snapshots.number: self._snapshots}

    def settle(self) -> None:
        self._snapshots.name_all()

    def catch_up(self, draft: Draft) -> None:
        if self._pool.watcher:  # A snapshot with no key could not go to the disk.
            self.settle()

    def add(self, seq_id: Hashable, row: int, found: Holding, encoder_len: int) -> None:
        along = self._snapshots.find(self._seqs.trails[seq_id], found.length)
        self._snapshots.start(seq_id, along)
        block = along[-1].block if along else -1
        self._start(row, _Held(np.array([found.length]), np.array([block])), found.priority)

    def fork(self, seq_id: Hashable, row: int, new_id: Hashable, new_row: int) -> None:
        self._snapshots.fork(seq_id, new_id)
        self._start(new_row, self._read(row), self._priority.item(row))

    def suspend(self, seq_id: Hashable, row: int) -> None:
        undo.keep(self._suspended, seq_id)
        self._suspended[seq_id] = self._read(row), self._priority.item(row)
        self._pool.suspend(self._read(row).real)

    def resume(self, seq_id: Hashable, row: int) -> None:
        held, priority = self._take(seq_id, None)
        self._pool.resume(held.real)
        self._fill(row, held, priority)

    def release(self, seq_id: Hashable, row: int | None) -> None:
        (held, priority), trail = self._take(seq_id, row), self._seqs.trails[seq_id]
        known = held.only(held.at <= trail.trusted(recomputable=self._spec.recomputable))
        if row in self._reserved:  # Which of its states have been overwritten is not known.
            self._pool.release(self._end_reservation(row).fresh)
        elif known.real.size:
            self._snapshots.take(seq_id, int(known.at.max()), known.real.item(0))
        self._pool.release(held.real, suspended=row is None)
        self._snapshots.release(seq_id, priority)
        self._trim()

    def disown(self, seq_id: Hashable, row: int | None) -> None:
        self._snapshots.cut(seq_id, 0)

    def drop_reusable(self) -> None:
        self._snapshots.withdraw_all()

    def length(self, seq_id: Hashable, row: int | None) -> int:
        return (self._suspended[seq_id][0].at if row is None else self._at[row]).item(0)

    def cut(self, seq_id: Hashable, row: int, length: int) -> None:
        held = self._read(row)
        if length not in held.at:
            raise ValueError(
                f"length={length} needs a recurrent state that seq_id={seq_id!r} does not have. It "
                f"has those at {sorted(held.at[held.at >= 0].tolist())}: before its last step, and "
                f"up to max_rollback={self._spec.max_rollback} tokens back"
                f"{', where a step ended, since a state is custom' * self._only_ends}. Raise "
                "max_rollback, or release the sequence and add a shorter one."
            )
        self._snapshots.cut(seq_id, length)
        self._pool.release(held.only(held.at > length).real)
        self._write(row, held.only(held.at <= length))
        self._trim()

    def apply_step(self, draft: Draft, step: Step) -> list[Changes]:
        if step.ahead:
            return [self._reserve(step)]
        rows, counts, lengths = step.rows, step.counts, step.lengths
        oldest = np.minimum(lengths - counts, lengths - self._spec.max_rollback)
        held = self._keep_from(rows, np.where(counts > 0, oldest, 0))

        # Each row writes its newest states, and before those the ones that are only snapshots.
        tail = np.minimum(counts, 1 if self._only_ends else self._spec.max_rollback + 1)
        back = np.arange(self._spec.max_rollback + 1)
        new = _Held(lengths[:, None] - back, np.zeros((rows.size, back.size), np.int32))
        new = new.only(wanted := back < tail[:, None])
        owners, at = wanted.nonzero()[0], new.at[wanted]
        extra = self._multiples(lengths - (tail if self._only_ends else counts), lengths - tail)
        blocks, moves = self._allocate(rows[owners], rows[extra[0]], held)
        new.blocks[wanted] = blocks[: owners.size]
        passing = blocks[owners.size :]
        if passing.size:
            pairs = zip((owners, at), extra, strict=True)
            owners, at = (np.append(own, more[: passing.size]) for own, more in pairs)

        writes = np.full(counts.sum(), -1, np.int32)
        writes[(counts.cumsum() - lengths - 1)[owners] + at] = self._pool.page[blocks]
        slots = Slots(self._slots(held.blocks[:, 0]), writes)
        self._write(rows, new, held)
        if (due := np.flatnonzero(at % self._every == 0)).size:
            seq_ids = list(step.seq_ids)
            for i in due.tolist():
                self._snapshots.take(seq_ids[owners[i]], at.item(i), blocks.item(i))
            self._pool.release(passing)
        return [Changes(moves, _NO_EDITS, {"slots": slots})]

    def commit(self, seq_id: Hashable, row: int, written: int) -> None:
        held, (turns, snapshots, fresh) = self._read(row), self._end_reservation(row)
        start = held.at.item(0)
        for length, block in snapshots.items():
            if length <= start + written:
                self._snapshots.take(seq_id, length, block)
        at = start + written - np.arange(min(written, turns.size))
        blocks = np.array([snapshots.get(n, turns[n % turns.size]) for n in at.tolist()], np.int32)
        self._write(row, _Held(at, blocks), held.only(held.at > start + written - turns.size))
        self._pool.release(np.setdiff1d(np.append(held.real, fresh), self._blocks[row]))
        self._trim()

    def _reserve(self, step: Step) -> Changes:
        """A row's ring has the blocks that it alone holds, each where its length puts it."""
        pool, rows, starts = self._pool, step.rows, step.lengths - step.counts
        size = max(self._spec.max_rollback, 1) + 1
        held = self._keep_from(rows, starts - size + 1)
        self._write(rows, held)
        alone = (pool.holders[held.blocks] == 1) & (pool.offered[held.blocks] == 0)
        alone &= (held.blocks >= 0) & (pool.page[held.blocks] >= 0)
        turns = np.full((rows.size, size), -1, np.int32)
        turns[alone.nonzero()[0], held.at[alone] % size] = held.blocks[alone]
        missing = (turns < 0) & ((np.arange(size) - starts[:, None] - 1) % size < step.counts[0])
        owners, (takers, at) = missing.nonzero()[0], self._multiples(starts, step.lengths)
        width = min(self._spec.max_seq_len // self._every, pool.pages) + 1
        columns = at // self._every - starts[takers] // self._every - 1
        takers, at, columns = (x[columns < width] for x in (takers, at, columns))
        blocks, moves = self._allocate(rows[owners], rows[takers], held)
        turns[missing], own = blocks[: owners.size], blocks[owners.size :]
        takers, at, columns = (x[: own.size] for x in (takers, at, columns))
        snapshots = np.full((rows.size, width), -1, np.int32)
        snapshots[takers, columns] = own

        undo.keep_attributes(self)
        self._reserved = {}
        for i, row in enumerate(rows.tolist()):
            by_length = dict(zip(at[takers == i].tolist(), own[takers == i].tolist(), strict=True))
            fresh = np.append(turns[i, missing[i]], own[takers == i])
            self._reserved[row] = _Reserved(turns[i], by_length, fresh)
        ring = Ring(*map(self._slots, (held.blocks[:, 0], turns, snapshots)))
        return Changes(moves, _NO_EDITS, {"ring": ring})

    def _end_reservation(self, row: int) -> _Reserved:
        undo.keep(self._reserved, row)
        return self._reserved.pop(row)

    def _multiples(self, after: np.ndarray, last: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Where snapshots fall between these lengths: indices, and lengths. The latest go first."""
        first = after // self._every + 1
        owners, multiples = runs(np.arange(after.size), first, last // self._every + 1 - first)
        return owners[::-1], multiples[::-1] * self._every

    def _allocate(
        self, rows: np.ndarray, optional: np.ndarray, held: _Held
    ) -> tuple[np.ndarray, Moves]:
        """A block for each of `rows`, and then for as many of `optional` as there is room for."""
        pool, newest = self._pool, held.blocks[:, 0]
        restore = newest[(newest >= 0) & (pool.page[newest] < 0)]
        restore = np.unique(restore) if restore.size else restore
        if (needed := rows.size + restore.size) > (available := pool.available(restore)):
            raise CacheFull(
                f"The step needs {needed} more recurrent states, and {available} can be had. "
                "Release a sequence, or raise max_snapshots or host_bytes."
            )
        if optional.size:  # They push out no snapshot that is worth more.
            better = pool.cached_above(self._priority[optional].max())
            optional = optional[: max(min(available - needed, self._most_cached) - better, 0)]
        excess = pool.cached + optional.size - self._most_cached
        priorities = self._priority[np.append(rows, optional)]
        return pool.allocate(priorities, restore, least_evicted=min(excess, pool.cached))

    def _trim(self) -> None:
        """With a lower tier, the next step does it, since that needs the cache."""
        if not self._pool.has_lower_tier:
            self._pool.evict(self._pool.cached - self._most_cached)

    def _slots(self, blocks: np.ndarray) -> np.ndarray:
        return np.where(blocks >= 0, self._pool.page[blocks], -1)

    def _keep_from(self, rows: np.ndarray, oldest: np.ndarray) -> _Held:
        """Releases the rows' states before these lengths. Returns the others, to be written."""
        held = self._read(rows)
        kept = held.at >= oldest[:, None]
        self._pool.release(held.only(~kept).real)
        return held.only(kept)

    def _read(self, rows: np.ndarray | int) -> _Held:
        return _Held(self._at[rows].copy(), self._blocks[rows].copy())

    def _write(self, rows: np.ndarray | int, *parts: _Held) -> None:
        none = np.full(self._at[rows].shape, -1)
        at, blocks = (np.concatenate([*each, none], axis=-1) for each in zip(*parts, strict=True))
        order = np.argsort(-at, axis=-1)[..., : none.shape[-1]]
        for table, new in (self._at, at), (self._blocks, blocks):
            undo.keep(table, rows)
            table[rows] = np.take_along_axis(new, order, axis=-1)

    def _start(self, row: int, held: _Held, priority: int) -> None:
        self._pool.hold(held.real, priority)
        self._fill(row, held, priority)

    def _fill(self, row: int, held: _Held, priority: int) -> None:
        undo.keep_rows([self._priority], row)
        self._priority[row] = priority
        self._write(row, held)

    def _take(self, seq_id: Hashable, row: int | None) -> tuple[_Held, int]:
        if row is not None:
            return self._read(row), self._priority.item(row)
        undo.keep(self._suspended, seq_id)
        return self._suspended.pop(seq_id)

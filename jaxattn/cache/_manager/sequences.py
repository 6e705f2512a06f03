"""Which sequences exist, what state each is in, and which table row a running one has."""

from collections.abc import Collection, Hashable, Sequence

import numpy as np

from jaxattn._core.errors import CacheFull
from jaxattn._support import undo
from jaxattn.cache._manager.trail import Trail


class Sequences:
    def __init__(self, max_seqs: int) -> None:
        self.trails: dict[Hashable, Trail] = {}
        self.trail_at: dict[int, Trail] = {}  # By row.
        self.running: dict[Hashable, int] = {}
        self.suspended: set[Hashable] = set()
        self.reservation: tuple[Hashable, ...] = ()  # The open one's sequences, in order.
        self.reserved: set[Hashable] = set()  # Those of them that have not been released.
        self._max_seqs, self._free_rows = max_seqs, list(reversed(range(max_seqs)))

    def trail(self, seq_id: Hashable) -> Trail:
        if seq_id not in self.trails:
            raise ValueError(
                f"seq_id={seq_id!r} is unknown: it was never added, or was released already. "
                "Call manager.add first."
            )
        return self.trails[seq_id]

    def rows(self, seq_ids: Collection[Hashable]) -> np.ndarray:
        """The rows of sequences that can take a step."""
        rows = list(map(self.running.get, seq_ids))
        for seq_id in seq_ids if self.reserved or None in rows else ():
            self.trail(seq_id)
            if seq_id in self.suspended:
                raise ValueError(f"seq_id={seq_id!r} is suspended. Call manager.resume first.")
            if seq_id in self.reserved:
                raise ValueError(
                    f"seq_id={seq_id!r} has steps reserved. Call manager.commit first."
                )
        return np.fromiter(rows, np.int64, len(rows))

    def rows_to_reserve(self, seq_ids: Sequence[Hashable]) -> np.ndarray:
        if self.reservation:
            raise ValueError("A reservation is open already. Call manager.commit first.")
        return self.rows_of_list(seq_ids)

    def rows_of_list(self, seq_ids: Sequence[Hashable]) -> np.ndarray:
        if not isinstance(seq_ids, list | tuple | range):
            raise TypeError(f"seq_ids must be a list of ids, got {type(seq_ids).__name__}.")
        if not seq_ids or len(seq_ids) > self._max_seqs or len(set(seq_ids)) < len(seq_ids):
            raise ValueError(
                "seq_ids must list at least one sequence, each only once, and at most "
                f"max_seqs={self._max_seqs}."
            )
        return self.rows(seq_ids)

    def reserve(self, seq_ids: Sequence[Hashable]) -> None:
        undo.keep_attributes(self)
        self.reservation, self.reserved = tuple(seq_ids), set(seq_ids)

    def check_new(self, seq_id: Hashable) -> None:
        if seq_id in self.trails:
            raise ValueError(f"seq_id={seq_id!r} is in use. Release it first, or pick another.")
        self._check_free_row()

    def add(self, seq_id: Hashable, trail: Trail) -> int:
        self._keep(seq_id, self._free_rows[-1])
        self.running[seq_id] = row = self._free_rows.pop()
        self.trails[seq_id] = self.trail_at[row] = trail
        return row

    def remove(self, seq_id: Hashable) -> None:
        self._keep(seq_id, self.running.get(seq_id))
        if seq_id in self.running:
            self._vacate(seq_id)
        self.suspended.discard(seq_id)
        self.reserved.discard(seq_id)
        del self.trails[seq_id]

    def suspend(self, seq_id: Hashable) -> None:
        self._keep(seq_id, self.running[seq_id])
        self._vacate(seq_id)
        self.suspended.add(seq_id)

    def resume(self, seq_id: Hashable) -> int:
        trail = self.trail(seq_id)
        if seq_id not in self.suspended:
            raise ValueError(f"seq_id={seq_id!r} is running. Only a suspended one can be resumed.")
        self._check_free_row()
        row = self.add(seq_id, trail)
        self.suspended.remove(seq_id)
        return row

    def _keep(self, seq_id: Hashable, row: int | None) -> None:
        for owner in self.trails, self.running, self.suspended, self.reserved:
            undo.keep(owner, seq_id)
        undo.keep(self.trail_at, row)
        undo.keep_end(self._free_rows, max(len(self._free_rows) - 1, 0))

    def _vacate(self, seq_id: Hashable) -> None:
        self._free_rows.append(row := self.running.pop(seq_id))
        del self.trail_at[row]

    def _check_free_row(self) -> None:
        if not self._free_rows:
            raise CacheFull(
                f"The cache runs max_seqs={len(self.running)} sequences already. "
                "Release or suspend one, or raise max_seqs."
            )

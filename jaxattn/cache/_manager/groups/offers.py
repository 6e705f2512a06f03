"""When a sequence's written pages are offered for reuse, and those behind a window are freed."""

import numpy as np

from jaxattn._support import undo
from jaxattn.cache._manager.groups.reuse import Reuse
from jaxattn.cache._manager.groups.tables import Tables
from jaxattn.cache._manager.sequences import Sequences
from jaxattn.cache._manager.trail import NEVER


class Offers:
    """A step counts as written only from the manager's next call, which settles it."""

    def __init__(self, reuse: Reuse, tables: Tables, seqs: Sequences) -> None:
        self._reuse, self._tables, self._seqs, spec = reuse, tables, seqs, tables.spec
        self._grown: list[np.ndarray] = []  # Rows that have grown since the last settling.
        self._due = np.full(spec.max_seqs, NEVER)  # The length at which a row has an offer.
        self._any_due = False  # If not, no row needs looking at.
        windows = (pool.window for pool in spec.pools if pool.self_attention)
        self._lag = min(4 * spec.page_size, min(windows, default=1) - 1)

    def note_growth(self, rows: np.ndarray) -> None:
        undo.keep_end(self._grown)
        self._grown.append(rows)
        self._any_due = True

    def schedule(self, row: int) -> None:
        """Call it when a row gets another sequence, or what is known of its tokens changes."""
        trail = self._seqs.trail_at.get(row)
        due = NEVER if trail is None else self._reuse.next_offer(trail)
        undo.record(self._due.__setitem__, row, self._due.item(row))
        self._due[row] = due
        self._any_due |= due <= self._tables.length.item(row)

    def settle(self, *, lazily: bool = False) -> None:
        """Offers the pages that are due, then frees those behind a window.

        Steps settle `lazily`: a few pages at a time, which is cheaper, but before any page falls
        behind a window.
        """
        if not self._any_due:
            return
        undo.keep_attributes(self)
        due = self._due + self._lag if lazily else self._due
        for row in np.flatnonzero(self._tables.length >= due).tolist():
            if row in self._seqs.trail_at:
                self._reuse.offer(self._seqs.trail_at[row], self._tables.view(row))
            self.schedule(row)
        for rows in self._grown:
            self._tables.release_stale(rows)
        self._grown, self._any_due = [], lazily

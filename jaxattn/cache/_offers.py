"""When a sequence's written pages are offered for reuse, and those behind a window are freed."""

import numpy as np

from jaxattn.cache._reuse import NEVER, Reuse
from jaxattn.cache._sequences import Sequences
from jaxattn.cache._tables import Tables


class Offers:
    """A step counts as written only from the manager's next call, which settles it."""

    def __init__(self, reuse: Reuse, tables: Tables, seqs: Sequences) -> None:
        self._reuse, self._tables, self._seqs, spec = reuse, tables, seqs, tables.spec
        self._grown: list[np.ndarray] = []  # Rows that have grown since the last settling.
        self._due = np.full(spec.max_seqs, NEVER)  # The length at which a row has an offer.
        windows = (pool.window for pool in spec.pools if not pool.cross)
        self._lag = min(4 * spec.page_size, min(windows) - 1)

    def note_growth(self, rows: np.ndarray) -> None:
        self._grown.append(rows)

    def schedule(self, row: int) -> None:
        """Call it when a row gets another sequence, or what is known of its tokens changes."""
        trail = self._seqs.trail_at.get(row)
        self._due[row] = NEVER if trail is None else self._reuse.next_offer(trail)

    def settle(self, *, lazily: bool = False) -> None:
        """Offers the pages that are due, then frees those behind a window.

        Steps settle `lazily`: a few pages at a time, which is cheaper, but before any page falls
        behind a window.
        """
        due = self._due + self._lag if lazily else self._due
        for row in np.flatnonzero(self._tables.length >= due).tolist():
            if row in self._seqs.trail_at:
                self._reuse.offer(self._seqs.trail_at[row], self._tables.view(row))
            self.schedule(row)
        for rows in self._grown:
            self._tables.release_stale(rows)
        self._grown.clear()

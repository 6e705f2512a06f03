"""Blackwell's tensor memory, which checks allocations and races.

A block numbers its `tcgen05` operations as they are issued. A warp's `tensor` clock is
`[3, AGENTS]`: for loads, stores and matmuls, the last of each warp's that is known to be over. It
reaches other warps through an mbarrier that has a fence on either side. A named barrier needs no
fences, since Mosaic's `commit_tmem` and `wait_load_tmem` have none.
"""

import numpy as np

from jaxattn.testing import KernelError, OutOfBoundsError, RaceError

LANES, COLUMNS = 128, 512
LOADS, STORES, MATMULS = range(3)
_BAND = 16  # No access has fewer lanes.
_NAMES = "tcgen05.ld", "tcgen05.st", "tcgen05.mma"


class TensorMemory:
    """One block's."""

    def __init__(self, fill):
        self._fill, self._cells = fill * 0x10001, None
        self._allocations = {}  # From the first column to their number.
        self._accesses = {}  # By kind, warp and whether they write: [band, column] of the last.
        self.may_allocate, self._issued = True, 0

    def issue(self):
        self._issued += 1
        return self._issued

    def allocate(self, count):
        """The first column, or None if there is no room. It is not 0 unless it has to be."""
        if count not in (32, 64, 128, 256, 512):
            raise KernelError(f"Tensor memory cannot be allocated {count} columns at a time.")
        if not self.may_allocate:
            raise KernelError("An allocation comes after tcgen05.relinquish_alloc_permit.")
        if self._cells is None:
            self._cells = np.full((LANES, COLUMNS), self._fill, np.uint32)
        for first in range(COLUMNS - count, -1, -count):
            if all(first + count <= at or at + n <= first for at, n in self._allocations.items()):
                self._allocations[first] = count
                return first
        return None

    def free(self, known, first, count):
        """A load that nothing waits for may still be running."""
        if self._allocations.pop(first, None) != count:
            raise KernelError(f"No allocation has {count} columns from column {first}.")
        for key in self._accesses:
            if key[0] != LOADS:
                self._check(key, known, np.s_[:, first : first + count], "tcgen05.dealloc")

    def end_block(self):
        if self._allocations:
            raise KernelError("A block ends with tensor memory still allocated.")

    def access(self, kind, warp, known, number, lanes, columns, *, write):
        """The cells `[lanes, columns]`, for operation `number`, if no other can conflict."""
        spans = self._allocations.items()
        if not any(at <= columns.start and columns.stop <= at + n for at, n in spans):
            raise OutOfBoundsError(
                f"Columns {columns.start} to {columns.stop} of tensor memory are not allocated."
            )
        where = np.s_[lanes.start // _BAND : lanes.stop // _BAND, columns]
        for key in self._accesses:
            in_order = kind == MATMULS and key[:2] == (kind, warp)
            if (write or key[2]) and not in_order:
                self._check(key, known, where, _NAMES[kind])
        if (kind, warp, write) not in self._accesses:
            self._accesses[kind, warp, write] = np.zeros((LANES // _BAND, COLUMNS), np.int32)
        self._accesses[kind, warp, write][where] = number
        return self._cells[lanes, columns]

    def _check(self, key, known, where, action):
        kind, warp, _ = key
        if self._accesses[key][where].max() > known[kind, warp]:
            raise RaceError(
                f"A {action} of columns {where[1].start} to {where[1].stop} of tensor memory is "
                f"not ordered after a {_NAMES[kind]} by warp {warp}."
            )

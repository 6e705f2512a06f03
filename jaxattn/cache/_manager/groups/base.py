"""What the manager asks of each kind of pool, and the part that those with page tables share."""

from collections.abc import Collection, Hashable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from jaxattn._support import undo
from jaxattn.cache._draft import Draft
from jaxattn.cache._manager.groups.tables import Changes, Holding, Tables
from jaxattn.cache._manager.prefix import Part
from jaxattn.cache._manager.trail import Trail


class Step(NamedTuple):
    seq_ids: Collection[Hashable]
    rows: np.ndarray
    counts: np.ndarray  # Of new tokens.
    lengths: np.ndarray  # With them.
    ahead: bool = False  # Whether it is a reservation: that many steps of one token.


class Offered(Protocol):
    """A pool's reusable blocks, for those who take them out of the cache or bring some in."""

    def locate(self, trail: Trail, part: Part) -> int:
        """The block for a part of a prompt, or -1."""

    def adopt(self, trail: Trail, part: Part, block: int) -> None:
        """Offers a held block for a part that has none."""


class GroupManager(Protocol):
    """Some pools, and what each sequence holds in them. All groups give a sequence the same row.

    It is called inside `undo.atomic`, and records what it changes.
    """

    def add(self, seq_id: Hashable, row: int, found: Holding, encoder_len: int) -> None:
        """`found` is the cached start of the new sequence's prompt."""

    def fork(self, seq_id: Hashable, row: int, new_id: Hashable, new_row: int) -> None: ...

    def suspend(self, seq_id: Hashable, row: int) -> None: ...

    def resume(self, seq_id: Hashable, row: int) -> None: ...

    def release(self, seq_id: Hashable, row: int | None) -> None:
        """A suspended sequence has no row."""

    def length(self, seq_id: Hashable, row: int | None) -> int:
        """How many tokens the sequence has here."""

    def apply_step(self, draft: Draft, step: Step) -> list[Changes]:
        """Takes the step's pages. Returns what the device must do for each pool."""

    def describe(self, rows: np.ndarray) -> dict[str, Any]:
        """Its fields of the step's metadata, beside those in its `Changes`."""
        return {}

    def reusable(self, trail: Trail, limit: int) -> Sequence[int] | None:
        """The lengths at which it can resume a new prompt, if it cannot wherever pages do."""
        return None

    def offered(self) -> dict[int, Offered]:
        """Those of its pools that have reusable blocks, by their index in `spec.pools`."""
        return {}

    def settle(self) -> None:
        """Offers all that a new prompt could reuse."""
        return

    def commit(self, seq_id: Hashable, row: int, written: int) -> None:
        """Ends a sequence's reservation."""
        return

    def disown(self, seq_id: Hashable, row: int | None) -> None:
        """Withdraws what a sequence wrote, before its release."""
        return

    def drop_reusable(self) -> None:
        return

    def check_step(self, step: Step) -> None:
        """Every group checks before any applies."""
        return

    def cut(self, seq_id: Hashable, row: int, length: int) -> None:
        """Keeps the first `length` tokens of the decoder's, or raises."""
        return

    def catch_up(self, draft: Draft) -> None:
        """Does what earlier calls left for one that has the cache."""
        return

    def warm_up(self, draft: Draft) -> None:
        """Compiles what it may launch."""
        return


class TableGroup(GroupManager):
    """A group whose pools follow the same tokens, in one `Tables`."""

    def __init__(self, tables: Tables) -> None:
        self.tables = tables
        self._suspended: dict[Hashable, Holding] = {}

    def fork(self, seq_id: Hashable, row: int, new_id: Hashable, new_row: int) -> None:
        self._start(new_row, self.tables.read(row))

    def suspend(self, seq_id: Hashable, row: int) -> None:
        self._suspended[seq_id] = holding = self._take(seq_id, row)
        for pool, blocks in zip(self.tables.pools, holding.blocks, strict=True):
            pool.suspend(blocks)

    def resume(self, seq_id: Hashable, row: int) -> None:
        holding = self._take(seq_id, None)
        for pool, blocks in zip(self.tables.pools, holding.blocks, strict=True):
            pool.resume(blocks)
        self._fill(row, holding)

    def release(self, seq_id: Hashable, row: int | None) -> None:
        self._give_back(self._take(seq_id, row), suspended=row is None)

    def length(self, seq_id: Hashable, row: int | None) -> int:
        return self._suspended[seq_id].length if row is None else self.tables.length.item(row)

    def holding(self, seq_id: Hashable, row: int | None) -> Holding:
        return self._suspended[seq_id] if row is None else self.tables.read(row)

    def _start(self, row: int, holding: Holding) -> None:
        for pool, blocks in zip(self.tables.pools, holding.blocks, strict=True):
            pool.hold(blocks, holding.priority)
        self._fill(row, holding)

    def _fill(self, row: int, holding: Holding) -> None:
        self.tables.write(row, holding)

    def _take(self, seq_id: Hashable, row: int | None) -> Holding:
        """Takes a sequence's blocks from its row, or from among the suspended."""
        holding = self.holding(seq_id, row)
        undo.keep(self._suspended, seq_id)
        self._suspended.pop(seq_id) if row is None else self.tables.vacate(row)
        return holding

    def _give_back(self, holding: Holding, *, suspended: bool) -> None:
        for pool, blocks in zip(self.tables.pools, holding.blocks, strict=True):
            pool.release(blocks, suspended=suspended)

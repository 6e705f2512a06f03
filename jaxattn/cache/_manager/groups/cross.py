"""The manager's cross pool: each sequence's encoder keys and values, which are written once."""

import numbers
from collections.abc import Collection, Hashable, Sequence
from typing import Any

import numpy as np

from jaxattn._core import checks
from jaxattn._support import undo
from jaxattn.cache._manager.blocks import NOTHING, BlockPool
from jaxattn.cache._manager.groups.tables import Holding, Tables
from jaxattn.cache._manager.prefix import Label, count_ids, encode_ids
from jaxattn.cache._spec import CacheSpec


def encoder_input(spec: CacheSpec, given: Any, salt: Label) -> tuple[int, Label]:
    """The length of `add`'s `encoder_tokens`, and their part of the reuse key."""
    if spec.max_encoder_len is None:
        if given is not None:
            raise ValueError("encoder_tokens needs a ja.LayerSpec(cross=True). Leave it out.")
        return 0, None
    if given is None:
        raise ValueError("The cache has cross layers. Pass the encoder's input as encoder_tokens=.")
    label: Label
    if isinstance(given, numbers.Integral):
        label = length = checks.count("encoder_tokens", given)
        if salt is None:
            raise ValueError(
                "encoder_tokens is only a length, so other inputs of that length would share this "
                "one's pages. Pass salt= to name it, such as a hash of the audio or the image."
            )
    else:
        label, length = None, count_ids("encoder_tokens", given)
    if not 1 <= length <= spec.max_encoder_len:
        raise ValueError(
            f"encoder_tokens has {length} tokens. Pass 1 to max_encoder_len="
            f"{spec.max_encoder_len}, or raise that."
        )
    return length, label or encode_ids("encoder_tokens", given)


class CrossPool:
    """Follows the manager's sequences, in the same rows. It offers no page for reuse."""

    def __init__(self, spec: CacheSpec, pool: BlockPool) -> None:
        self._spec, self._pool = spec, pool
        self.tables = Tables(spec, {len(spec.pools) - 1: pool}, withdraw=lambda *_: None)
        self.waiting: dict[Hashable, int] = {}  # The lengths of inputs that are not encoded yet.
        self._suspended: dict[Hashable, Holding] = {}

    def add(self, seq_id: Hashable, row: int, length: int, priority: int) -> None:
        self._keep(seq_id)
        self.waiting[seq_id] = length
        self.tables.write(row, Holding(0, priority, [NOTHING]))

    def fork(self, seq_id: Hashable, row: int, new_id: Hashable, new_row: int) -> None:
        if seq_id in self.waiting:
            self._keep(new_id)
            self.waiting[new_id] = self.waiting[seq_id]
        holding = self.tables.read(row)
        self._pool.hold(holding.blocks[0], holding.priority)
        self.tables.write(new_row, holding)

    def release(self, seq_id: Hashable, row: int | None) -> None:
        self._keep(seq_id)
        self.waiting.pop(seq_id, None)
        holding = self._suspended.pop(seq_id) if row is None else self._vacate(row)
        self._pool.release(holding.blocks[0], suspended=row is None)

    def suspend(self, seq_id: Hashable, row: int) -> None:
        self._keep(seq_id)
        self._suspended[seq_id] = holding = self._vacate(row)
        self._pool.suspend(holding.blocks[0])

    def resume(self, seq_id: Hashable, row: int) -> None:
        self._keep(seq_id)
        holding = self._suspended.pop(seq_id)
        self._pool.resume(holding.blocks[0])
        self.tables.write(row, holding)

    def lengths_to_encode(self, seq_ids: Sequence[Hashable]) -> np.ndarray:
        if done := [seq_id for seq_id in seq_ids if seq_id not in self.waiting]:
            raise ValueError(
                f"seq_id={done[0]!r} is encoded already. To do it again, release it and add it."
            )
        lengths = np.array([self.waiting[seq_id] for seq_id in seq_ids], np.int64)
        if lengths.sum() > (most := self._spec.encoder_buckets[-1]):
            raise ValueError(
                f"seq_ids have {lengths.sum()} encoder tokens, and a step takes {most}. Encode "
                "fewer at once, or raise max_step_tokens."
            )
        return lengths

    def mark_encoded(
        self, seq_ids: Sequence[Hashable], rows: np.ndarray, lengths: np.ndarray
    ) -> None:
        self.tables.take_step(rows, lengths)
        for seq_id in seq_ids:
            self._keep(seq_id)
            del self.waiting[seq_id]

    def check_encoded(self, seq_ids: Collection[Hashable]) -> None:
        for seq_id in seq_ids if self.waiting else ():
            if seq_id in self.waiting:
                raise ValueError(
                    f"seq_id={seq_id!r} has not been encoded. Call manager.prepare_encoder, and "
                    "run the encoder, first."
                )

    def _keep(self, seq_id: Hashable) -> None:
        undo.keep(self.waiting, seq_id)
        undo.keep(self._suspended, seq_id)

    def _vacate(self, row: int) -> Holding:
        holding = self.tables.read(row)
        self.tables.vacate(row)
        return holding

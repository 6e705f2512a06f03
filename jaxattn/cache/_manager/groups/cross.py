"""The manager's cross pool: each sequence's encoder keys and values, which are written once."""

import numbers
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from jaxattn._core import checks
from jaxattn._support import undo
from jaxattn.cache._draft import Draft
from jaxattn.cache._manager.blocks import NOTHING, BlockPool
from jaxattn.cache._manager.groups.base import Step, TableGroup
from jaxattn.cache._manager.groups.tables import Changes, Holding, Tables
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
    bare = isinstance(given, numbers.Integral)
    length = (checks.count if bare else count_ids)("encoder_tokens", given)
    if bare and salt is None:
        raise ValueError(
            "encoder_tokens is only a length, so other inputs of that length would share this "
            "one's pages. Pass salt= to name it, such as a hash of the audio or the image."
        )
    if not 1 <= length <= spec.max_encoder_len:
        raise ValueError(
            f"encoder_tokens has {length} tokens. Pass 1 to max_encoder_len="
            f"{spec.max_encoder_len}, or raise that."
        )
    return length, length if bare else encode_ids("encoder_tokens", given)


class CrossGroup(TableGroup):
    """It offers no page for reuse."""

    def __init__(self, spec: CacheSpec, pool: BlockPool) -> None:
        super().__init__(Tables(spec, {len(spec.pools) - 1: pool}, withdraw=lambda *_: None))
        self._waiting: dict[Hashable, int] = {}  # The lengths of inputs that are not encoded yet.

    def add(self, seq_id: Hashable, row: int, found: Holding, encoder_len: int) -> None:
        undo.keep(self._waiting, seq_id)
        self._waiting[seq_id] = encoder_len
        self._fill(row, Holding(0, found.priority, [NOTHING]))

    def fork(self, seq_id: Hashable, row: int, new_id: Hashable, new_row: int) -> None:
        super().fork(seq_id, row, new_id, new_row)
        if seq_id in self._waiting:
            undo.keep(self._waiting, new_id)
            self._waiting[new_id] = self._waiting[seq_id]

    def release(self, seq_id: Hashable, row: int | None) -> None:
        super().release(seq_id, row)
        undo.keep(self._waiting, seq_id)
        self._waiting.pop(seq_id, None)

    def check_step(self, step: Step) -> None:
        for seq_id in step.seq_ids if self._waiting else ():
            if seq_id in self._waiting:
                raise ValueError(
                    f"seq_id={seq_id!r} has not been encoded. Call manager.prepare_encoder, and "
                    "run the encoder, first."
                )

    def apply_step(self, draft: Draft, step: Step) -> list[Changes]:
        """It only brings back the pages that are on the host."""
        return self.tables.grow(step.rows, 0 * step.counts, self.tables.length[step.rows])

    def describe(self, rows: np.ndarray) -> dict[str, Any]:
        return {"encoder_lens": self.tables.length[rows]}

    def lengths_to_encode(self, seq_ids: Sequence[Hashable]) -> np.ndarray:
        if done := [seq_id for seq_id in seq_ids if seq_id not in self._waiting]:
            raise ValueError(
                f"seq_id={done[0]!r} is encoded already. To do it again, release it and add it."
            )
        lengths = np.array([self._waiting[seq_id] for seq_id in seq_ids], np.int64)
        if lengths.sum() > (most := self.tables.spec.encoder_buckets[-1]):
            raise ValueError(
                f"seq_ids have {lengths.sum()} encoder tokens, and a step takes {most}. Encode "
                "fewer at once, or raise max_step_tokens."
            )
        return lengths

    def encode(self, seq_ids: Sequence[Hashable], rows: np.ndarray, lengths: np.ndarray) -> Changes:
        """Takes the pages for an encoder's step."""
        [change] = self.tables.grow(rows, lengths, lengths)
        self.tables.take_step(rows, lengths)
        for seq_id in seq_ids:
            undo.keep(self._waiting, seq_id)
            del self._waiting[seq_id]
        return change

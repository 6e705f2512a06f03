"""Guesses a sequence's next tokens, which one step of the model then checks together."""

import array
import dataclasses
import itertools
import operator
from collections import abc

import numpy as np

import jaxattn as ja
from jaxattn.engine._sampling import whole
from jaxattn.engine._step import Sequence

Draft = abc.Callable[[list[int], int], abc.Iterable[int]]


@dataclasses.dataclass(frozen=True)
class NgramDraft:
    """For `Engine(draft=)`: guesses that what followed the last tokens before will follow again.

    It costs no model, and suits text that quotes its prompt, as in editing or retrieval.

    Attributes:
        ngram: How many of the last tokens to look for. If they are not found, fewer are tried.
    """

    ngram: int = 3

    def __post_init__(self) -> None:
        whole("ngram", self.ngram, 1)

    def __call__(self, ids: abc.Sequence[int], n: int) -> list[int]:
        """At most `n` ids, from after the latest of the longest matches."""
        tokens = np.asarray(array.array("q", ids))
        ends = np.flatnonzero(tokens[:-1] == tokens[-1:])
        for back in range(1, min(self.ngram, len(tokens))):
            longer = ends[(ends >= back) & (tokens[ends - back] == tokens[-1 - back])]
            if not longer.size:
                break
            ends = longer
        return np.resize(tokens[ends[-1] + 1 :][:n], n).tolist() if ends.size else []


class Drafter:
    """How the engine uses a draft. This one calls a plain function for each sequence."""

    def __init__(self, draft: Draft) -> None:
        self._draft = draft

    def _guess(self, wanted: dict[Sequence, int]) -> dict[Sequence, list[int] | Exception]:
        guesses: dict[Sequence, list[int] | Exception] = {}
        for seq, count in wanted.items():
            try:
                ids = itertools.islice(self._draft(seq.ids(0, seq.known), count), count)
                guesses[seq] = [*map(operator.index, ids)]
            except Exception as error:
                guesses[seq] = error
        return guesses

    def _warm_up(self) -> None:
        return

    def _free_cache(self) -> None:
        return


def with_rollback(spec: ja.CacheSpec, draft_tokens: int) -> ja.CacheSpec:
    """`spec`, able to take back a whole draft."""
    if not spec.recomputable:
        raise ValueError(
            "draft would change the tokens, since this sparse config chooses other keys for one "
            "new token than for several. Leave one of them out."
        )
    own = (pool for pool in spec.pools if not pool.cross)
    if any(pool.recurrent or pool.window < spec.max_seq_len for pool in own):
        return dataclasses.replace(spec, max_rollback=max(spec.max_rollback, draft_tokens))
    return spec

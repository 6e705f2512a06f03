"""What the scheduler tells the runner: the sequences of a step, and whose each result is."""

import dataclasses
from collections import abc
from typing import NamedTuple

import numpy as np

import jaxattn as ja
from jaxattn.engine._requests import Request


@dataclasses.dataclass(eq=False, slots=True)
class Sequence:
    """One sample of a request. It is its own id in the manager.

    A prompt to be scored is a sample of one token, its last, whose choice is ignored.
    """

    request: Request
    number: int
    draw: bytes  # How its tokens are chosen.
    prompt: np.ndarray  # The decoder's, which all samples share.
    limit: int  # How many tokens it has in the end, the prompt's included.
    size: int  # How many there are, with those still on the device.
    known: int  # How many have reached the host.
    told: int  # How many of those the manager has.
    cached: int = 0
    retrying: bool = False  # Its first try failed, perhaps for bad pages, so it reuses none.
    unproven: bool = False  # It has reused pages, and has had no finite logits since.
    row: int | None = None  # Its place in its last step's results, if that chose a token for it.
    encoded: bool = True
    forks: list["Sequence"] = dataclasses.field(default_factory=list)  # Yet to start, reversed.
    draft: abc.Sequence[int] = ()  # A guess at its next tokens.
    seen: np.ndarray | None = None  # With a repetition penalty, a bit for each id that it has,
    marked: int = 0  # among this many of its tokens.

    @property
    def unread(self) -> int:
        """Samples part before the prompt's last token, so that each has logits of its own."""
        return self.size - self.cached - bool(self.forks)

    @property
    def max_reuse(self) -> int:
        """A token whose logits are wanted must be computed."""
        scores = self.request._scores
        return 0 if self.retrying else self.size - 1 if scores is None else scores.position

    @property
    def unscored(self) -> int:
        """Of a prompt to be scored, how many more tokens are only context."""
        assert self.request._scores is not None
        return max(self.request._scores.position - self.cached, 0)

    def ids(self, start: int, end: int) -> list[int]:
        """Those that have reached the host."""
        new, first = self.request.samples[self.number].tokens, len(self.prompt)
        return self.prompt[start:end].tolist() + new[max(start - first, 0) : max(end - first, 0)]


class Span(NamedTuple):
    """A sequence's results in a step: one for each of its last `size` tokens there."""

    seq: Sequence
    row: int  # Of the first result,
    place: int  # its token's index in the step,
    position: int  # and that token's position in the sequence.
    size: int


class Step(NamedTuple):
    """`tokens` are packed. A negative one, `~row`, stands for the last step's token in `row`.

    A step that repeats the one before, a position later, has the very same list.

    A plain step has no `spans`, and a result for each of `counts`. So has one with no `width`.
    Otherwise the model makes logits for that many rows, and those of scores come last.
    """

    meta: ja.AttentionMetadata
    counts: dict[Sequence, int]
    tokens: list[int]
    spans: abc.Sequence[Span] = ()
    width: int = 0


class Widths(NamedTuple):
    """The most rows of logits in a step."""

    chosen: int  # With drafts and no scores. No step draws tokens for more.
    scored: int

    @classmethod
    def of(cls, spec: ja.CacheSpec, vocab_size: int, draft_tokens: int) -> "Widths":
        """Scores add 256 MiB of float32 logits at most, so a long prompt takes many steps."""
        chosen = spec.max_seqs * (draft_tokens + 1)
        return cls(chosen, max(chosen, 1 << max((2**26 // vocab_size).bit_length() - 1, 0)))


def spans_of(
    counts: dict[Sequence, int], wanted: dict[Sequence, int], *, named: bool
) -> list[Span]:
    """For the last `wanted` tokens of each sequence, once the step's count as cached."""
    ends = dict(zip(counts, np.cumsum([*counts.values()]).tolist(), strict=True))
    spans, row = [], 0
    for seq in sorted(counts, key=lambda seq: named and seq.request._scores is not None):
        if size := wanted[seq]:
            spans.append(Span(seq, row, ends[seq] - size, seq.cached - size, size))
        if seq.row is not None:
            seq.row = row
        row += size if named else 1
    return spans

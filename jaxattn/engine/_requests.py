"""A request, and what comes of it."""

import collections
import dataclasses
import time
from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple

import numpy as np

from jaxattn.engine._sampling import Sampling
from jaxattn.models import Adapter

Finish = Literal["stop", "length", "cancelled", "error"]


@dataclasses.dataclass
class Sample:
    """One continuation of a prompt, which grows until `finish` says why it ended.

    `logprobs` are the model's own, before any penalty, processor, temperature or filter.

    Attributes:
        text: Once it has ended, with `Engine(detokenize=)`: its text, up to any stop string.
        top_logprobs: For each token, that many of the likeliest ids, in order, with their own.
    """

    tokens: list[int] = dataclasses.field(default_factory=list)
    logprobs: list[float] = dataclasses.field(default_factory=list)
    finish: Finish | None = None
    text: str | None = None
    top_logprobs: list[dict[int, float]] = dataclasses.field(default_factory=list)


class Scores:
    """The log-probabilities of a prompt's tokens from `start` on, as they come."""

    def __init__(self, length: int, start: int) -> None:
        self.values = np.empty(length - start, np.float32)
        self._first = self.position = start - 1  # Whose logits give the first, and the next.

    def fill(self, position: int, values: list[float]) -> bool:
        """Returns whether all are there. After a preemption, some may come twice."""
        self.values[position - self._first :][: len(values)] = values
        self.position = max(self.position, position + len(values))
        return self.position - self._first == self.values.size


@dataclasses.dataclass(eq=False)
class Request:
    """What `Engine.add` returns. The engine fills it in, and forgets it once it is done.

    Attributes:
        prompt: Its token ids.
        samples: The `sampling.n` continuations.
        sampling: As it was given, with the seed and the stop tokens filled in.
        reused_tokens: How much of the prompt was cached already; `None` until it starts.
        first_token_seconds: From `add` to the first token.
        error: What its logit processor, or the engine's `draft` or `detokenize`, raised for it.
    """

    prompt: list[int] = dataclasses.field(repr=False)
    sampling: Sampling
    samples: list[Sample]
    adapter: Adapter | None = None
    salt: str | bytes | None = None
    added_at: float = dataclasses.field(default_factory=time.perf_counter, repr=False)
    reused_tokens: int | None = None
    first_token_seconds: float | None = None
    error: Exception | None = None

    def __post_init__(self) -> None:
        self._order: list[int] = []  # Which sample each new token went to.
        self._finished = 0  # The samples before this one are.
        self._lengths: dict[int, int] = {}  # Of the samples that have had their last token.
        self._scores: Scores | None = None  # If it is for `Engine.score`.
        options = self.sampling
        self._uses_logits = bool(  # After the step that makes them.
            options.logit_processors or options.top_logprobs or options.repetition_penalty != 1
        )
        self._draw: bytes | None = None  # If it is a draft, that of the sample that it is for.

    @property
    def done(self) -> bool:
        first = self._finished
        while first < len(self.samples) and self.samples[first].finish:
            first = self._finished = first + 1
        return first == len(self.samples)

    @property
    def tokens(self) -> list[int]:
        """Those of the first sample."""
        return self.samples[0].tokens


class Token(NamedTuple):
    """A new token of `request.samples[sample]`. `last` marks a stop, or the limit."""

    request: Request
    sample: int
    id: int
    logprob: float
    last: bool


def drop_undelivered(request: Request) -> None:
    """Takes back a token that an interrupted step had begun to add."""
    delivered = collections.Counter(request._order)
    for number, sample in enumerate(request.samples):
        for each in sample.tokens, sample.logprobs, sample.top_logprobs:
            del each[delivered[number] :]


def follow(request: Request, wait: Callable[[Request], None]) -> Iterator[Token]:
    """Yields a request's tokens, at a cost that does not depend on its number of samples."""
    read, seen, done = 0, [0] * len(request.samples), False
    while not done:
        done = request.done  # First, since another thread may add the last tokens meanwhile.
        for number in sorted(request._order[read:]):
            sample, index = request.samples[number], seen[number]
            read, seen[number] = read + 1, index + 1
            last = request._lengths.get(number) == index + 1
            yield Token(request, number, sample.tokens[index], sample.logprobs[index], last)
        if not done:
            wait(request)


def check_request(method: str, request: object) -> None:
    if not isinstance(request, Request):
        raise TypeError(
            f"{method} takes the Request that add returned, for all its samples; got "
            f"{type(request).__name__}."
        )


def check_finished(requests: list[Request]) -> None:
    for request in requests:
        if any(sample.finish == "error" for sample in request.samples):
            cause = (
                "a step raised, or the model's logits were NaN or infinite. For the latter, check "
                "the weights, or use a wider dtype."
            )
            if request.error is not None:
                cause = f"{type(request.error).__name__}: {request.error}"
            error = RuntimeError(f"The request failed: {cause}")
            vars(error)["requests"] = requests
            raise error from request.error

"""A request, and what comes of it."""

import collections
import dataclasses
import time
from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple

from jaxattn.engine._sampling import Sampling
from jaxattn.models import Adapter

Finish = Literal["stop", "length", "cancelled", "error"]


@dataclasses.dataclass
class Sample:
    """One continuation of a prompt, which grows until `finish` says why it ended.

    `logprobs` are the model's own, before temperature, top-k and top-p.
    """

    tokens: list[int] = dataclasses.field(default_factory=list)
    logprobs: list[float] = dataclasses.field(default_factory=list)
    finish: Finish | None = None


@dataclasses.dataclass(eq=False)
class Request:
    """What `Engine.add` returns. The engine fills it in, and forgets it once it is done.

    Attributes:
        prompt: Its token ids.
        samples: The `sampling.n` continuations.
        sampling: As it was given, with the seed and the stop tokens filled in.
        reused_tokens: How much of the prompt was cached already; `None` until it starts.
        first_token_seconds: From `add` to the first token.
    """

    prompt: list[int] = dataclasses.field(repr=False)
    sampling: Sampling
    samples: list[Sample]
    adapter: Adapter | None = None
    salt: str | bytes | None = None
    added_at: float = dataclasses.field(default_factory=time.perf_counter, repr=False)
    reused_tokens: int | None = None
    first_token_seconds: float | None = None

    def __post_init__(self) -> None:
        self._order: list[int] = []  # Which sample each new token went to.
        self._finished = 0  # The samples before this one are.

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
    """A new token of `request.samples[sample]`. `last` marks a stop token, or the limit."""

    request: Request
    sample: int
    id: int
    logprob: float
    last: bool


def drop_undelivered(request: Request) -> None:
    """Takes back a token that an interrupted step had begun to add."""
    delivered = collections.Counter(request._order)
    for number, sample in enumerate(request.samples):
        del sample.tokens[delivered[number] :], sample.logprobs[delivered[number] :]


def follow(request: Request, wait: Callable[[Request], None]) -> Iterator[Token]:
    """Yields a request's tokens, at a cost that does not depend on its number of samples."""
    read, seen, done = 0, [0] * len(request.samples), False
    while not done:
        done = request.done  # First, since another thread may add the last tokens meanwhile.
        for number in sorted(request._order[read:]):
            sample, index = request.samples[number], seen[number]
            read, seen[number] = read + 1, index + 1
            token, sampling = sample.tokens[index], request.sampling
            last = token in (sampling.stop_tokens or ()) or index + 1 == sampling.max_new_tokens
            yield Token(request, number, token, sample.logprobs[index], last)
        if not done:
            wait(request)


def check_request(method: str, request: object) -> None:
    if not isinstance(request, Request):
        raise TypeError(
            f"{method} takes the Request that add returned, for all its samples; got "
            f"{type(request).__name__}."
        )


def check_finished(requests: list[Request]) -> None:
    if any(sample.finish == "error" for request in requests for sample in request.samples):
        error = RuntimeError(
            "The request failed: a step raised, or the model's logits were NaN or infinite. For "
            "the latter, check the weights, or use a wider dtype."
        )
        vars(error)["requests"] = requests
        raise error

"""A request, and what comes of it."""

import dataclasses
import time
from typing import Any, Literal, NamedTuple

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
    salt: Any = None
    added_at: float = dataclasses.field(default_factory=time.perf_counter, repr=False)
    reused_tokens: int | None = None
    first_token_seconds: float | None = None

    @property
    def done(self) -> bool:
        return all(sample.finish for sample in self.samples)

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

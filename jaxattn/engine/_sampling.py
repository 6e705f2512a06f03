"""What a request asks for."""

import dataclasses
import numbers
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

TINY, HUGE = float(np.finfo(np.float32).tiny), float(np.finfo(np.float32).max)
_MOST_SAMPLES = _MOST_STOP_TOKENS = 2**20
_MOST_STOP_STRINGS = 2**10

Processor = Callable[[list[int], np.ndarray], Any]


def whole(name: str, value: object, least: int, below: int = 2**31) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be a whole number; got {value!r}.")
    if not least <= int(value) < below:
        raise ValueError(f"{name} must be at least {least} and below {below}; got {value}.")
    return int(value)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Sampling:
    """What to generate for a prompt. The default is greedy.

    Attributes:
        temperature: Divides the logits; 0 takes the likeliest token.
        top_k: Keeps this many of the likeliest tokens, and any that tie with the last.
        top_p: Of those, keeps the fewest whose probabilities add up to this share.
        seed: Of this request alone, below 2**64. By default a random one.
        n: How many samples to draw, at most 2**20. They share the prompt's pages.
        stop_tokens: Ids that end a sample, as its last token. `None` is the engine's end tokens.
        stop_strings: Text that ends a sample, even across tokens. It needs `Engine(detokenize=)`.
        logit_processors: Each is `(ids, logits) -> logits`, for the prompt with the sample so far
            and a float32 NumPy `[vocab_size]`. They run on the host, in order, after the penalty
            and before the temperature.
        repetition_penalty: Divides the positive logits, and multiplies the negative ones, of the
            tokens in the prompt and the sample so far.
        min_p: After `top_p`, keeps the tokens with at least this share of the likeliest one's
            probability.
        top_logprobs: How many of the likeliest tokens to report at each position.
    """

    max_new_tokens: int = 64
    temperature: float = 0.0
    top_k: int | None = None
    top_p: float = 1.0
    seed: int | None = None
    n: int = 1
    stop_tokens: Collection[int] | None = None
    stop_strings: Sequence[str] = ()
    logit_processors: Sequence[Processor] = ()
    repetition_penalty: float = 1.0
    min_p: float = 0.0
    top_logprobs: int = 0

    def __post_init__(self) -> None:
        object.__setattr__(self, "n", whole("n", self.n, 1, _MOST_SAMPLES + 1))
        for name in "max_new_tokens", *(() if self.top_k is None else ["top_k"]):
            object.__setattr__(self, name, whole(name, getattr(self, name), 1))
        if self.seed is not None:
            object.__setattr__(self, "seed", whole("seed", self.seed, 0, 2**64))
        object.__setattr__(self, "top_logprobs", whole("top_logprobs", self.top_logprobs, 0))
        for name in "temperature", "top_p", "repetition_penalty", "min_p":
            if not isinstance(value := getattr(self, name), numbers.Real):
                raise TypeError(f"{name} must be a number; got {value!r}.")
        if not 0 <= self.temperature <= HUGE:
            raise ValueError(f"temperature must be finite and at least 0; got {self.temperature}.")
        if not 0 < self.top_p <= 1:
            raise ValueError(f"top_p must be above 0 and at most 1; got {self.top_p}.")
        if not 0 <= self.min_p <= 1:
            raise ValueError(f"min_p must be from 0 to 1; got {self.min_p}.")
        if not TINY <= (penalty := self.repetition_penalty) <= HUGE:
            raise ValueError(f"repetition_penalty must be finite and above 0; got {penalty}.")
        if np.float32(float(penalty)) == 1:  # The host and the device must agree that it is off.
            object.__setattr__(self, "repetition_penalty", 1.0)
        if self.stop_tokens is not None:
            object.__setattr__(self, "stop_tokens", token_set("stop_tokens", self.stop_tokens))
        object.__setattr__(self, "stop_strings", _stop_strings(self.stop_strings))
        processors = self.logit_processors
        if not isinstance(processors, Sequence) or not all(map(callable, processors)):
            raise TypeError(f"logit_processors must be a list of functions; got {processors!r}.")
        object.__setattr__(self, "logit_processors", tuple(processors))


def _stop_strings(given: object) -> tuple[str, ...]:
    if isinstance(given, str | bytes) or not isinstance(given, Collection):
        raise TypeError(f"stop_strings must be a list of strings, such as [{given!r}].")
    if len(given) > _MOST_STOP_STRINGS:
        raise ValueError(f"stop_strings has {len(given)}, past the limit of {_MOST_STOP_STRINGS}.")
    for each in given:
        if not isinstance(each, str):
            raise TypeError(f"Each of stop_strings must be a str; got {each!r}.")
        if not each:
            raise ValueError("stop_strings has an empty string, which would match at once.")
    return tuple(given)


def token_set(name: str, tokens: object, vocab_size: int = 2**31) -> frozenset[int]:
    if not isinstance(tokens, Collection):
        raise TypeError(f"{name} must be a list of token ids; got {tokens!r}.")
    if len(tokens) > _MOST_STOP_TOKENS:
        raise ValueError(f"{name} has {len(tokens)} ids, past the limit of {_MOST_STOP_TOKENS}.")
    return frozenset(whole(f"Each of {name}", token, 0, vocab_size) for token in tokens)

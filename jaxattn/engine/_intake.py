"""Makes requests of what a caller asks for, or refuses it at once."""

import dataclasses
import secrets
from collections.abc import Collection, Iterable, Sized
from typing import Any

import jaxattn as ja
from jaxattn.engine._requests import Request, Sample, Scores
from jaxattn.engine._sampling import Sampling, token_set, whole
from jaxattn.engine._sizing import capacity, checked_prompt
from jaxattn.models import Adapters

_SCORING = Sampling(max_new_tokens=1, seed=0, stop_tokens=())


class Intake:
    """Call it inside `undo.atomic`: a request pins its adapter."""

    def __init__(
        self,
        spec: ja.CacheSpec,
        vocab_size: int,
        end_tokens: Collection[int],
        adapters: Adapters | None,
        *,
        has_text: bool,
    ) -> None:
        self.vocab_size, self._adapters, self._has_text = vocab_size, adapters, has_text
        self.limits = capacity(spec, cross=False), capacity(spec, cross=True)
        self._recomputable = spec.recomputable
        self._end_tokens = token_set("end_tokens", end_tokens)

    def sampled(
        self,
        prompt: Iterable[int],
        sampling: Sampling,
        *,
        adapter: str | None = None,
        salt: str | bytes | None = None,
    ) -> Request:
        if not isinstance(sampling, Sampling):
            raise TypeError(f"sampling must be an engine.Sampling; got {type(sampling).__name__}.")
        if sampling.stop_strings and not self._has_text:
            raise ValueError("stop_strings needs Engine(detokenize=), such as tokenizer.decode.")
        if sampling.top_logprobs > self.vocab_size:
            raise ValueError(
                f"top_logprobs={sampling.top_logprobs} is more than the model's vocabulary of "
                f"{self.vocab_size}. Lower it."
            )
        seed, stop = sampling.seed, sampling.stop_tokens
        sampling = dataclasses.replace(
            sampling,
            seed=secrets.randbits(64) if seed is None else seed,
            stop_tokens=self._end_tokens if stop is None else stop,
        )
        return self._request(prompt, sampling, adapter, salt)

    def scored(
        self, prompt: Iterable[int], start: int, adapter: str | None, salt: str | bytes | None
    ) -> Request:
        """It is done already if there is nothing to score."""
        if self.limits[1]:
            raise ValueError("score needs a decoder, and this model's prompts go to an encoder.")
        request = self._request(prompt, _SCORING, adapter, salt)
        length = len(request.prompt)
        request._scores = Scores(length, whole("start", start, 1, length + 1))
        if start > 1 and not self._recomputable:
            raise ValueError(
                "start would not give a continuation the scores that generating it gives, since "
                "this sparse config treats a prompt otherwise. Use a sample's logprobs."
            )
        if start == length:
            request.samples[0].finish = "length"
            if self._adapters is not None and request.adapter is not None:
                self._adapters.unpin(request.adapter)
        return request

    def _request(
        self, prompt: object, sampling: Sampling, adapter: str | None, salt: str | bytes | None
    ) -> Request:
        if not isinstance(salt, str | bytes | None):
            raise TypeError(f"salt must be a str or bytes; got {type(salt).__name__}.")
        new = sampling.max_new_tokens
        ids = checked_prompt("prompt", prompt, new, self.vocab_size, *self.limits)
        request = Request(ids, sampling, [Sample() for _ in range(sampling.n)], salt=salt)
        if adapter is not None:
            if self._adapters is None:
                raise ValueError(f"adapter={adapter!r} needs Engine(adapters=). Pass them.")
            request.adapter = self._adapters.pin(adapter)
        return request


def for_each(name: str, value: Any, prompts: Iterable[Iterable[int]]) -> list[tuple[Any, Any]]:
    """Pairs each prompt with `value`, or with its own if that is a list."""
    given = list(prompts)
    if not isinstance(value, Sized) or isinstance(value, str | dict):
        return [(prompt, value) for prompt in given]
    if len(value) != len(given):
        raise ValueError(
            f"{name} has {len(value)} entries, for {len(given)} prompts. Pass one for each prompt, "
            "or a single one for all."
        )
    return [*zip(given, value, strict=True)]  # type: ignore[call-overload]

"""A small model as a draft."""

from collections import abc

from flax import nnx

import jaxattn as ja
from jaxattn.engine._drafts import Drafter
from jaxattn.engine._engine import Engine
from jaxattn.engine._model import Model
from jaxattn.engine._requests import Request
from jaxattn.engine._sampling import Sampling, whole
from jaxattn.engine._step import Sequence


class ModelDraft(Drafter):
    """For `Engine(draft=)`: a smaller decoder with the same tokenizer guesses the next tokens.

    It guesses for all of a step's sequences at once, with each one's own random noise, so that it
    agrees with sampled tokens too. It guesses nothing for a sequence that `spec` cannot hold.

    Attributes:
        engine: Runs `model` over a cache of `spec`. Its `set_weights` updates the draft.
    """

    def __init__(self, model: Model | nnx.Module, spec: ja.CacheSpec) -> None:
        self.engine = Engine(model, spec)

    def __call__(self, ids: abc.Sequence[int], n: int) -> list[int]:
        """At most `n` ids, each the likeliest."""
        request = self._add([*ids], whole("n", n, 0), None)
        return [] if request is None else [token.id for token in self.engine.stream(request)]

    def _guess(self, wanted: dict[Sequence, int]) -> dict[Sequence, list[int] | Exception]:
        requests = {}
        try:
            for seq, count in wanted.items():
                if request := self._add(seq.ids(0, seq.known), count, seq.request.salt):
                    request._draw, requests[seq] = seq.draw, request
            while self.engine.busy:
                self.engine.step()
        except Exception as error:
            error.add_note("It came from the ModelDraft's own engine.")
            return dict.fromkeys(wanted, error)
        finally:
            for request in requests.values():
                self.engine.cancel(request)
        return {seq: request.tokens for seq, request in requests.items()}

    def _add(self, ids: list[int], count: int, salt: str | bytes | None) -> Request | None:
        """The tokens before its last guess are found among the reusable pages."""
        count = min(count, self.engine._intake.limits[0] - len(ids) + 1)
        if count < 1 or max(ids, default=0) >= self.engine._intake.vocab_size:
            return None
        return self.engine.add(ids, Sampling(max_new_tokens=count), salt=salt)

    def _warm_up(self) -> None:
        self.engine.warm_up(persistent=False)

    def _free_cache(self) -> None:
        self.engine.free_cache()

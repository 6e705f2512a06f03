"""StreamingLLM: each query sees its sequence's first keys and its latest."""

import dataclasses
from typing import Any

import jax.numpy as jnp

from jaxattn._core.checks import MAX_SEQ_LEN
from jaxattn._core.errors import Unsupported
from jaxattn.sparse._params import Call, Keeps, Params
from pallas_kernels.merge import Partial
from pallas_kernels.sight import Sight


@dataclasses.dataclass(frozen=True)
class StreamingParams(Params):
    """The first `sink_tokens` keys, and the last `window_size` with the query's own among them."""

    sink_tokens: int
    window_size: int

    takes_bias = True

    def keeps(self) -> Keeps:
        return Keeps(window=self.window_size, sink_tokens=self.sink_tokens)

    def attend(self, call: Call) -> Partial:
        return call.within(*self.ranges(call.sight))

    def ranges(self, sight: Sight) -> list[tuple[Any, Any]]:
        sinks, window = (min(n, MAX_SEQ_LEN) for n in (self.sink_tokens, self.window_size))
        # A draft's index is not its position, so a range can only take in all of a tree or none.
        if sight.drafts is not None and (drafts := sight.drafts.shape[1]) > window:
            raise Unsupported(
                f"A tree of {drafts} drafts does not fit in streaming's window_size={window}. "
                "Raise that, or use a smaller tree."
            )
        recent = jnp.maximum(sight.position - (window - 1), sinks), sight.stop
        return [recent, (0, sinks)] if sinks else [recent]

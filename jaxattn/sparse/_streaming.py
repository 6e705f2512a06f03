"""StreamingLLM: each query sees its sequence's first keys and its latest."""

import dataclasses

import jax.numpy as jnp

from jaxattn.sparse._params import Call, Params, Result


@dataclasses.dataclass(frozen=True)
class StreamingParams(Params):
    """The first `sink_tokens` keys, and the last `window_size` with the query's own among them."""

    sink_tokens: int
    window_size: int

    takes_bias = True

    def attend(self, call: Call) -> Result:
        sight = call.sight
        start = jnp.maximum(sight.position - (self.window_size - 1), self.sink_tokens)
        return call.within((start, sight.stop), (0, self.sink_tokens))

"""Skip-softmax (BLASST): leaves out each block of keys whose weights would all be slight."""

import dataclasses
import math
from typing import Any

import jax.numpy as jnp

from jaxattn._core.layer_spec import LayerSpec
from jaxattn.sparse._params import Call, Params
from pallas_kernels.merge import Partial


@dataclasses.dataclass(frozen=True)
class SkipSoftmaxParams(Params):
    """A block is skipped if `exp(its largest logit - the largest so far) < factor / kv_len`.

    That must hold in every row of a tile. So all the skipped keys together weigh less than
    `factor` times the heaviest key.

    Attributes:
        prefill: The factor for a sequence with several new tokens, as in an encoder. `None` is off.
        decode: The factor for a sequence with one, or with a tree of drafts. One with fewer keys
            than this skips nothing.
        dense_layers: Layers that skip nothing.
    """

    prefill: float | None
    decode: float | None
    dense_layers: tuple[int, ...] = ()

    in_encoder = skips = takes_bias = True

    def for_layer(self, index: int, layer: LayerSpec, spec: Any) -> Params | None:
        if outside := [i for i in self.dense_layers if not 0 <= i < len(spec.layers)]:
            raise ValueError(
                f"skip_softmax names layer {outside[0]}, of {len(spec.layers)} layers."
            )
        return None if index in self.dense_layers else self

    def attend(self, call: Call) -> Partial:
        prefill, decode = (math.log(f) if f else -math.inf for f in (self.prefill, self.decode))
        decoding, drafts = call.batch.spans.tokens <= 1, call.sight.drafts
        if drafts is not None:
            decoding = call.batch.spans.tokens <= drafts.shape[-1]
        length = jnp.maximum(call.batch.kv_lens, 1).astype(jnp.float32)
        factor = jnp.where(length < (self.decode or 0), -jnp.inf, jnp.float32(decode))
        factor = jnp.where(decoding, factor, jnp.float32(prefill))
        # A block that raises some row's largest logit is never slight.
        return call.dense(skip_below=jnp.minimum(factor - jnp.log(length), 0))

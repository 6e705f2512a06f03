"""One layer of a decoder: a mixer of tokens, and then an MLP."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

import jaxattn as ja
from jaxattn.models._activations import ACTIVATIONS
from jaxattn.models._config import DecoderConfig
from jaxattn.models._fold import embed
from jaxattn.models._mixers import Mixer
from jaxattn.models._mlps import MLP, stream_norm
from jaxattn.nn import Linear, RMSNorm


class Block(nnx.Module):
    """Attributes have the names that most checkpoints give their tensors."""

    def __init__(
        self, mixer: Mixer, mlp: MLP, config: DecoderConfig, dtype: DTypeLike, rngs: nnx.Rngs
    ) -> None:
        self.mixer_name, self.reads = mixer.name, mixer.reads
        self.output_norms, self.residual_scale = config.output_norms, config.residual_scale
        self.input_layernorm = stream_norm(config, dtype)
        setattr(self, mixer.name, mixer.build(config, dtype, rngs))
        self.post_attention_layernorm = stream_norm(config, dtype)
        self.mlp = mlp.build(config, dtype, rngs)
        if config.output_norms:
            self.pre_feedforward_layernorm = stream_norm(config, dtype)
            self.post_feedforward_layernorm = stream_norm(config, dtype)
        self.own_input = OwnInput(config, dtype, rngs) if config.layer_input_features else None
        self.layer_scalar = nnx.Param(jnp.ones(1, dtype)) if config.layer_scalars else None

    def __call__(
        self,
        x: jax.Array,
        cache: Any,
        meta: ja.AttentionMetadata,
        *,
        layer: jax.Array,
        backend: str,
        adapter_slots: jax.Array | None,
        layer_inputs: jax.Array | None = None,
    ) -> tuple[jax.Array, Any]:
        out, cache = getattr(self, self.mixer_name)(
            self.input_layernorm(x),
            cache,
            meta,
            layer=layer if self.reads is None else self.reads,
            backend=backend,
            adapter_slots=adapter_slots,
        )
        if self.output_norms:  # Gemma's checkpoints use the same name for another norm.
            x += self._scaled(self.post_attention_layernorm(out))
            out = self.mlp(self.pre_feedforward_layernorm(x), adapter_slots, x)
            x += self._scaled(self.post_feedforward_layernorm(out))
        else:
            x += self._scaled(out)
            x += self._scaled(self.mlp(self.post_attention_layernorm(x), adapter_slots, x))
        if self.own_input is not None and layer_inputs is not None:
            x += self.own_input(x, layer_inputs[..., layer, :], adapter_slots)
        return x if self.layer_scalar is None else x * self.layer_scalar[0], cache

    def _scaled(self, out: jax.Array) -> jax.Array:
        return out if self.residual_scale is None else out * self.residual_scale


class LayerInputs(nnx.Module):
    """Gemma 4's small embedding of each token for each layer, `[..., layers, features]`."""

    def __init__(self, config: DecoderConfig, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        self.features = config.layer_input_features
        width, vocab_size = config.layers * self.features, config.layer_input_vocab_size
        self.embed = nnx.Embed(vocab_size or config.vocab_size, width, param_dtype=dtype, rngs=rngs)
        self.projection = Linear(config.features, width, use_bias=False, dtype=dtype, rngs=rngs)
        self.norm = RMSNorm(self.features, eps=config.norm_eps, dtype=dtype)

    def __call__(self, tokens: jax.Array, x: jax.Array) -> jax.Array:
        shape = *tokens.shape, -1, self.features
        projected = self.norm((self.projection(x) * x.shape[-1] ** -0.5).reshape(shape))
        return (projected + embed(self.embed, tokens).reshape(shape) * self.features**0.5) * 2**-0.5


class OwnInput(nnx.Module):
    """What a layer adds to the residual stream from its part of `LayerInputs`."""

    def __init__(self, config: DecoderConfig, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        self.activation = config.activation
        projection = functools.partial(Linear, use_bias=False, dtype=dtype, rngs=rngs)
        self.gate = projection(config.features, config.layer_input_features)
        self.projection = projection(config.layer_input_features, config.features)
        self.norm = stream_norm(config, dtype)

    def __call__(self, x: jax.Array, own: jax.Array, slots: jax.Array | None) -> jax.Array:
        gate = ACTIVATIONS[self.activation](self.gate(x, adapter_slots=slots))
        return self.norm(self.projection(gate * own, adapter_slots=slots))

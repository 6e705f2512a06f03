"""One decoder for Llama, Mistral, Ministral, Qwen2, Qwen3 and Gemma 2."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

import jaxattn as ja
from jaxattn.models._activations import ACTIVATIONS
from jaxattn.models._blocks import checked_unroll, fold, logits_of, new_blocks
from jaxattn.models._config import DecoderConfig
from jaxattn.nn import Attention, Linear, RMSNorm

Carry = tuple[jax.Array, ja.KVCache]


def _norm(config: DecoderConfig, dtype: DTypeLike) -> RMSNorm:
    return RMSNorm(
        config.features, eps=config.norm_eps, zero_centered=config.zero_centered_norms, dtype=dtype
    )


def _traits(layers: Sequence[ja.LayerSpec], longest: int) -> dict[str, list[object]]:
    """What of a cache's layers a model's result depends on. A mesh may have split the heads."""
    return {
        "windows": [min(x.window or longest, longest) for x in layers],
        "chunks": [x.chunk if x.chunk and x.chunk < longest else None for x in layers],
        "kinds": ["cross" if x.cross else "latent" if x.latent else "self" for x in layers],
        "head sizes": [(x.head_dim, x.v_dim or x.head_dim) for x in layers],
        "extra planes": [len(x.extra) for x in layers],
    }


class GatedMLP(nnx.Module):
    """SwiGLU or GeGLU."""

    def __init__(self, config: DecoderConfig, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        self.activation = config.activation
        projection = functools.partial(Linear, use_bias=config.mlp_bias, dtype=dtype, rngs=rngs)
        self.gate_proj = projection(config.features, config.mlp_features)
        self.up_proj = projection(config.features, config.mlp_features)
        self.down_proj = projection(config.mlp_features, config.features)

    def __call__(self, x: jax.Array, adapter_slots: jax.Array | None) -> jax.Array:
        gate = ACTIVATIONS[self.activation](self.gate_proj(x, adapter_slots=adapter_slots))
        return self.down_proj(
            gate * self.up_proj(x, adapter_slots=adapter_slots), adapter_slots=adapter_slots
        )


class Block(nnx.Module):
    """One layer. Attributes have the names of the checkpoint's tensors."""

    def __init__(self, config: DecoderConfig, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        self.input_layernorm = _norm(config, dtype)
        self.self_attn = Attention(
            config.features,
            heads=config.heads,
            kv_heads=config.kv_heads,
            head_dim=config.head_dim,
            rope=config.rope,
            qkv_bias=config.qkv_bias,
            out_bias=config.out_bias,
            qk_norm_eps=config.norm_eps if config.qk_norm else None,
            scale=config.scale,
            soft_cap=config.soft_cap,
            dtype=dtype,
            rngs=rngs,
        )
        self.post_attention_layernorm = _norm(config, dtype)
        self.mlp = GatedMLP(config, dtype, rngs)
        self.output_norms = config.output_norms
        if config.output_norms:
            self.pre_feedforward_layernorm = _norm(config, dtype)
            self.post_feedforward_layernorm = _norm(config, dtype)

    def __call__(
        self,
        x: jax.Array,
        cache: ja.KVCache,
        meta: ja.AttentionMetadata,
        *,
        layer: jax.Array,
        backend: str,
        adapter_slots: jax.Array | None,
    ) -> Carry:
        out, cache = self.self_attn(
            self.input_layernorm(x),
            cache,
            meta,
            layer=layer,
            backend=backend,
            adapter_slots=adapter_slots,
        )
        if not self.output_norms:
            x += out
            return x + self.mlp(self.post_attention_layernorm(x), adapter_slots), cache
        # Gemma's checkpoints use the same name for another norm.
        x += self.post_attention_layernorm(out)
        out = self.mlp(self.pre_feedforward_layernorm(x), adapter_slots)
        return x + self.post_feedforward_layernorm(out), cache


class Decoder(nnx.Module):
    """A decoder with random weights. `Checkpoint.load_model` gives a trained one.

    Args:
        scan_layers: Whether `layers` is one `Block` with stacked weights, or a list of blocks.
        unroll: Whether stacked layers run as straight code, or in a `lax.scan`, which compiles
            faster. By default they are unrolled if the default device is a GPU. A list always is.

    Attributes:
        config, dtype: As they were given.
    """

    def __init__(
        self,
        config: DecoderConfig,
        *,
        dtype: DTypeLike = jnp.float32,
        scan_layers: bool = True,
        unroll: bool | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        self.config = config
        self.dtype = jnp.dtype(dtype)
        self.scan_layers = scan_layers
        self.unroll = checked_unroll(unroll, scan_layers)
        self.slot_count = 0  # `Adapters` adds them.
        self.embed_tokens = nnx.Embed(
            config.vocab_size, config.features, param_dtype=dtype, rngs=rngs
        )
        block = functools.partial(Block, config, dtype)
        self.layers = new_blocks(block, config.layers, scan=scan_layers, rngs=rngs)
        self.norm = _norm(config, dtype)
        if not config.tie_embeddings:
            self.lm_head = Linear(
                config.features, config.vocab_size, use_bias=False, dtype=dtype, rngs=rngs
            )

    def __call__(
        self,
        tokens: jax.Array,
        cache: ja.KVCache,
        meta: ja.AttentionMetadata,
        *,
        rows: jax.Array | None = None,
        backend: str = "auto",
        adapter_slots: jax.Array | None = None,
    ) -> tuple[jax.Array, ja.KVCache]:
        """Runs one step on `tokens`, which has the shape of `meta.positions`.

        Returns float32 logits and the new cache. The logits are `[*tokens.shape, vocab]`, or
        `[len(rows), vocab]` for `rows` of the flattened tokens, such as `meta.last_rows`.

        `adapter_slots` is int32, like `tokens`: each token's slot in this model's `Adapters`, or
        -1 for none. A slot that does not exist is an error or, inside `jit`, gives NaN.
        """
        self._check_cache(cache)
        if adapter_slots is not None:
            adapter_slots = self._checked_slots(adapter_slots, meta.positions.shape)
        meta = ja.plan(
            cache, meta, heads=self.config.heads, soft_cap=self.config.soft_cap, backend=backend
        )

        def run(carry: Carry, block: Block, layer: jax.Array) -> Carry:
            return block(*carry, meta, layer=layer, backend=backend, adapter_slots=adapter_slots)

        x = self.embed_tokens(tokens)
        if self.config.embedding_scale is not None:
            x *= jnp.asarray(self.config.embedding_scale, x.dtype)
        x, cache = fold(self.layers, run, (x, cache), self.unroll)
        if rows is not None:
            x = x.reshape(-1, self.config.features)[rows]
        return self._logits(self.norm(x)), cache

    def _check_cache(self, cache: ja.KVCache) -> None:
        """The masks come from the cache alone, so other ones would give other logits."""
        if not isinstance(cache, ja.KVCache):
            raise TypeError(f"cache must be a ja.KVCache, got {type(cache).__name__}.")
        given, needed = (
            _traits(layers[: self.config.layers], cache.spec.max_seq_len)
            for layers in (cache.spec.layers, self.config.layer_specs)
        )
        for name in given:
            if given[name] != needed[name]:
                raise ValueError(
                    f"cache has layers with {name} of {given[name]}, but the model needs "
                    f"{needed[name]}. Make its CacheSpec with layers=model.config.layer_specs."
                )

    def _checked_slots(self, adapter_slots: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        if not self.slot_count:
            raise ValueError(
                "adapter_slots was given, but the model has no slots. Add them with "
                "jaxattn.models.Adapters(model, ...) before the step is made."
            )
        dtype = getattr(adapter_slots, "dtype", type(adapter_slots).__name__)
        if not isinstance(dtype, np.dtype) or dtype.kind != "i":
            raise TypeError(f"adapter_slots must be an int32 array of slots, got {dtype}.")
        if adapter_slots.shape != shape:
            raise ValueError(
                f"adapter_slots has shape {adapter_slots.shape}, but meta describes tokens of "
                f"shape {shape}. Give a slot for each token, and pad with -1."
            )
        if not isinstance(adapter_slots, jax.core.Tracer):
            slots = np.asarray(adapter_slots)
            if (wrong := slots[(slots < -1) | (slots >= self.slot_count)]).size:
                raise ValueError(
                    f"adapter_slots has slot {wrong[0]}. Use 0 to {self.slot_count - 1}, or -1."
                )
        return jnp.asarray(adapter_slots, jnp.int32)

    def _logits(self, x: jax.Array) -> jax.Array:
        logits = logits_of(x, self.embed_tokens if self.config.tie_embeddings else self.lm_head)
        cap = self.config.logit_soft_cap
        return logits if cap is None else cap * jnp.tanh(logits / cap)

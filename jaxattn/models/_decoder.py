"""One decoder for Llama, Mistral, Ministral, Qwen2, Qwen3 and Gemma 2."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

import jaxattn as ja
from jaxattn.models._config import ACTIVATIONS, DecoderConfig
from jaxattn.nn import Attention, Linear, RMSNorm, matmul_precision

Carry = tuple[jax.Array, ja.KVCache]


def _norm(config: DecoderConfig, dtype: DTypeLike) -> RMSNorm:
    return RMSNorm(
        config.features, eps=config.norm_eps, zero_centered=config.zero_centered_norms, dtype=dtype
    )


class GatedMLP(nnx.Module):
    """SwiGLU or GeGLU."""

    def __init__(self, config: DecoderConfig, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        self.activation = config.activation
        projection = functools.partial(Linear, bias=config.mlp_bias, dtype=dtype, rngs=rngs)
        self.gate_proj = projection(config.features, config.mlp_features)
        self.up_proj = projection(config.features, config.mlp_features)
        self.down_proj = projection(config.mlp_features, config.features)

    def __call__(self, x: jax.Array, adapters: jax.Array | None) -> jax.Array:
        gate = ACTIVATIONS[self.activation](self.gate_proj(x, adapters=adapters))
        return self.down_proj(gate * self.up_proj(x, adapters=adapters), adapters=adapters)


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
            bias=config.qkv_bias,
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
        adapters: jax.Array | None,
    ) -> Carry:
        out, cache = self.self_attn(
            self.input_layernorm(x), cache, meta, layer=layer, backend=backend, adapters=adapters
        )
        if not self.output_norms:
            x += out
            return x + self.mlp(self.post_attention_layernorm(x), adapters), cache
        # Gemma's checkpoints use the same name for another norm.
        x += self.post_attention_layernorm(out)
        out = self.mlp(self.pre_feedforward_layernorm(x), adapters)
        return x + self.post_feedforward_layernorm(out), cache


class Decoder(nnx.Module):
    """A decoder with random weights. `Checkpoint.load_model` gives a trained one.

    With `scan_layers`, `layers` is one `Block` with stacked weights, which compiles faster.
    Otherwise it is a list of blocks, which runs faster.
    """

    def __init__(
        self,
        config: DecoderConfig,
        *,
        dtype: DTypeLike = jnp.float32,
        scan_layers: bool = True,
        rngs: nnx.Rngs,
    ) -> None:
        self.config = config
        self.dtype = jnp.dtype(dtype)
        self.scan_layers = scan_layers
        self.adapter_slots = 0  # `Adapters` adds them.
        self.embed_tokens = nnx.Embed(
            config.vocab_size, config.features, param_dtype=dtype, rngs=rngs
        )
        new_block = jax.jit(lambda key: Block(config, dtype, nnx.Rngs(key)))
        keys = jax.random.split(rngs.params(), config.layers)
        self.layers = jax.vmap(new_block)(keys) if scan_layers else nnx.List(map(new_block, keys))
        self.norm = _norm(config, dtype)
        if not config.tie_embeddings:
            self.lm_head = Linear(
                config.features, config.vocab_size, bias=False, dtype=dtype, rngs=rngs
            )

    def __call__(
        self,
        tokens: jax.Array,
        cache: ja.KVCache,
        meta: ja.AttentionMetadata,
        *,
        rows: jax.Array | None = None,
        backend: str = "auto",
        adapters: jax.Array | None = None,
    ) -> tuple[jax.Array, ja.KVCache]:
        """Runs one step on `tokens`, which has the shape of `meta.positions`.

        Returns float32 logits and the new cache. The logits are `[*tokens.shape, vocab]`, or
        `[len(rows), vocab]` for `rows` of the flattened tokens, such as `meta.last_rows`.

        `adapters` is int32, like `tokens`: each token's slot in this model's `Adapters`, or -1 for
        none. A slot that does not exist is an error or, inside `jit`, gives NaN.
        """
        self._check_cache(cache)
        if adapters is not None:
            adapters = self._checked_adapters(adapters, meta.positions.shape)
        meta = ja.plan(
            cache, meta, heads=self.config.heads, soft_cap=self.config.soft_cap, backend=backend
        )

        # Under its own jit the block is traced and lowered once, even when unrolled.
        @jax.jit
        def run(carry: Carry, item: tuple[Block, jax.Array]) -> tuple[Carry, None]:
            block, layer = item
            return block(*carry, meta, layer=layer, backend=backend, adapters=adapters), None

        x = self.embed_tokens(tokens)
        if self.config.embedding_scale is not None:
            x *= jnp.asarray(self.config.embedding_scale, x.dtype)
        carry = x, cache
        if self.scan_layers:
            indices = jnp.arange(self.config.layers, dtype=jnp.int32)
            carry, _ = jax.lax.scan(run, carry, (self.layers, indices))
        else:
            for index, block in enumerate(self.layers):
                carry, _ = run(carry, (block, jnp.int32(index)))
        x, cache = carry
        if rows is not None:
            x = x.reshape(-1, self.config.features)[rows]
        return self._logits(self.norm(x)), cache

    def _check_cache(self, cache: ja.KVCache) -> None:
        """The windows come from the cache alone, so other ones would give other logits."""
        if not isinstance(cache, ja.KVCache):
            raise TypeError(f"cache must be a ja.KVCache, got {type(cache).__name__}.")
        longest = cache.spec.max_seq_len
        given, needed = (
            [min(layer.window or longest, longest) for layer in layers[: self.config.layers]]
            for layers in (cache.spec.layers, self.config.layer_specs)
        )
        if given != needed:
            raise ValueError(
                f"cache has layers with windows of {given}, but the model needs {needed}. "
                "Make its CacheSpec with layers=model.config.layer_specs."
            )

    def _checked_adapters(self, adapters: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        if not self.adapter_slots:
            raise ValueError(
                "adapters was given, but the model has no slots. Add them with "
                "jaxattn.models.Adapters(model, ...) before the step is made."
            )
        dtype = getattr(adapters, "dtype", type(adapters).__name__)
        if not isinstance(dtype, np.dtype) or dtype.kind != "i":
            raise TypeError(f"adapters must be an int32 array of slots, got {dtype}.")
        if adapters.shape != shape:
            raise ValueError(
                f"adapters has shape {adapters.shape}, but meta describes tokens of shape {shape}. "
                "Give a slot for each token, and pad with -1."
            )
        if not isinstance(adapters, jax.core.Tracer):
            slots = np.asarray(adapters)
            if (wrong := slots[(slots < -1) | (slots >= self.adapter_slots)]).size:
                raise ValueError(
                    f"adapters has slot {wrong[0]}. Use 0 to {self.adapter_slots - 1}, or -1."
                )
        return jnp.asarray(adapters, jnp.int32)

    def _logits(self, x: jax.Array) -> jax.Array:
        tied = self.config.tie_embeddings
        logits = jnp.einsum(
            "...f,vf->...v" if tied else "...f,fv->...v",
            x,
            (self.embed_tokens.embedding if tied else self.lm_head.kernel)[...],
            precision=matmul_precision(self.dtype),
            preferred_element_type=jnp.float32,
        )
        cap = self.config.logit_soft_cap
        return logits if cap is None else cap * jnp.tanh(logits / cap)

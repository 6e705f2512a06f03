"""The Llama decoder."""

import functools

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

import jaxattn as ja
from jaxattn.models._config import LlamaConfig
from jaxattn.nn import Attention, linear, matmul_precision

Carry = tuple[jax.Array, ja.KVCache]


class RMSNorm(nnx.Module):
    """Normalises in float32 and scales in the model's dtype."""

    def __init__(self, config: LlamaConfig, dtype: DTypeLike) -> None:
        self.eps = config.norm_eps
        self.scale = nnx.Param(jnp.ones(config.features, dtype))

    def __call__(self, x: jax.Array) -> jax.Array:
        wide = x.astype(jnp.float32)
        wide *= jax.lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + self.eps)
        return wide.astype(x.dtype) * jnp.broadcast_to(self.scale[...], x.shape)


class GatedMLP(nnx.Module):
    """SwiGLU."""

    def __init__(self, config: LlamaConfig, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        projection = functools.partial(linear, bias=config.mlp_bias, dtype=dtype, rngs=rngs)
        self.gate_proj = projection(config.features, config.mlp_features)
        self.up_proj = projection(config.features, config.mlp_features)
        self.down_proj = projection(config.mlp_features, config.features)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.down_proj(jax.nn.silu(self.gate_proj(x)) * self.up_proj(x))


class Block(nnx.Module):
    """One layer. Attributes have the names of the checkpoint's tensors."""

    def __init__(self, config: LlamaConfig, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        self.input_layernorm = RMSNorm(config, dtype)
        self.self_attn = Attention(
            config.features,
            heads=config.heads,
            kv_heads=config.kv_heads,
            head_dim=config.head_dim,
            rope=config.rope,
            bias=config.attention_bias,
            dtype=dtype,
            rngs=rngs,
        )
        self.post_attention_layernorm = RMSNorm(config, dtype)
        self.mlp = GatedMLP(config, dtype, rngs)

    def __call__(
        self,
        x: jax.Array,
        cache: ja.KVCache,
        meta: ja.AttentionMetadata,
        *,
        layer: jax.Array,
        backend: str,
    ) -> Carry:
        out, cache = self.self_attn(
            self.input_layernorm(x), cache, meta, layer=layer, backend=backend
        )
        x += out
        return x + self.mlp(self.post_attention_layernorm(x)), cache


class Llama(nnx.Module):
    """A Llama with random weights. `Checkpoint.load_model` gives a trained one.

    With `scan_layers`, `layers` is one `Block` with stacked weights, which compiles faster.
    Otherwise it is a list of blocks, which runs faster.
    """

    def __init__(
        self,
        config: LlamaConfig,
        *,
        dtype: DTypeLike = jnp.float32,
        scan_layers: bool = True,
        rngs: nnx.Rngs,
    ) -> None:
        self.config = config
        self.dtype = jnp.dtype(dtype)
        self.scan_layers = scan_layers
        self.embed_tokens = nnx.Embed(
            config.vocab_size, config.features, param_dtype=dtype, rngs=rngs
        )
        new_block = jax.jit(lambda key: Block(config, dtype, nnx.Rngs(key)))
        keys = jax.random.split(rngs.params(), config.layers)
        self.layers = jax.vmap(new_block)(keys) if scan_layers else nnx.List(map(new_block, keys))
        self.norm = RMSNorm(config, dtype)
        if not config.tie_embeddings:
            self.lm_head = linear(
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
    ) -> tuple[jax.Array, ja.KVCache]:
        """Runs one step on `tokens`, which has the shape of `meta.positions`.

        Returns float32 logits and the new cache. The logits are `[*tokens.shape, vocab]`, or
        `[len(rows), vocab]` for `rows` of the flattened tokens, such as `meta.last_rows`.
        """
        meta = ja.plan(cache, meta, heads=self.config.heads, backend=backend)

        # Under its own jit the block is traced and lowered once, even when unrolled.
        @jax.jit
        def run(carry: Carry, item: tuple[Block, jax.Array]) -> tuple[Carry, None]:
            block, layer = item
            return block(*carry, meta, layer=layer, backend=backend), None

        carry = self.embed_tokens(tokens), cache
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

    def _logits(self, x: jax.Array) -> jax.Array:
        tied = self.config.tie_embeddings
        return jnp.einsum(
            "...f,vf->...v" if tied else "...f,fv->...v",
            x,
            (self.embed_tokens.embedding if tied else self.lm_head.kernel)[...],
            precision=matmul_precision(self.dtype),
            preferred_element_type=jnp.float32,
        )

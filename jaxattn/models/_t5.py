"""T5: an encoder that fills the cache's cross layers, and a decoder that reads them."""

import dataclasses
import functools
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

import jaxattn as ja
from jaxattn.models._activations import ACTIVATIONS, check_activation
from jaxattn.models._fold import checked_unroll, fold, logits_of, new_blocks
from jaxattn.nn import Linear, RMSNorm


@dataclasses.dataclass(frozen=True, kw_only=True)
class T5Config:
    """The sizes and options of a `T5`. The defaults are version 1.0's.

    Attributes:
        buckets, max_distance: Of the relative bias.
        activation: Of the MLP: "relu", "silu", "gelu" or "gelu_tanh".
        gated: The activation multiplies a second projection, as in version 1.1 and Flan.
        scale_outputs: Multiplies the decoder's output by `features ** -0.5`.
    """

    vocab_size: int
    features: int
    mlp_features: int
    encoder_layers: int
    decoder_layers: int
    heads: int
    head_dim: int
    buckets: int = 32
    max_distance: int = 128
    activation: str = "relu"
    gated: bool = False
    norm_eps: float = 1e-6
    scale_outputs: bool = True
    tie_embeddings: bool = True
    max_positions: ClassVar[int] = 2**30  # The cache's limit. The model has none.

    def __post_init__(self) -> None:
        check_activation(self.activation)

    @property
    def layer_specs(self) -> list[ja.LayerSpec]:
        """The `layers` of this model's `CacheSpec`: the self-attention ones, then cross ones."""
        kinds = (ja.LayerSpec(self.heads, self.head_dim, cross=cross) for cross in (False, True))
        return [kind for kind in kinds for _ in range(self.decoder_layers)]


class Projections(nnx.Module):
    """An attention sublayer's weights."""

    def __init__(self, config: T5Config, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        self.heads, inner = config.heads, config.heads * config.head_dim
        projection = functools.partial(Linear, use_bias=False, dtype=dtype, rngs=rngs)
        self.layer_norm = RMSNorm(config.features, eps=config.norm_eps, dtype=dtype)
        self.q, self.k, self.v = (projection(config.features, inner) for _ in "qkv")
        self.o = projection(inner, config.features)

    def split(self, x: jax.Array, roles: str) -> list[jax.Array]:
        """Those of q, k and v that `roles` names, each `[..., heads, head_dim]`."""
        return [getattr(self, role)(x).reshape(*x.shape[:-1], self.heads, -1) for role in roles]

    def join(self, out: jax.Array) -> jax.Array:
        return self.o(out.reshape(*out.shape[:-2], -1))


class MLP(nnx.Module):
    """A feed-forward sublayer, with its norm."""

    def __init__(self, config: T5Config, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        self.activation, self.gated = config.activation, config.gated
        projection = functools.partial(Linear, use_bias=False, dtype=dtype, rngs=rngs)
        self.layer_norm = RMSNorm(config.features, eps=config.norm_eps, dtype=dtype)
        for name in ("wi_0", "wi_1") if config.gated else ("wi",):
            setattr(self, name, projection(config.features, config.mlp_features))
        self.wo = projection(config.mlp_features, config.features)

    def __call__(self: Any, x: jax.Array) -> jax.Array:
        x, activation = self.layer_norm(x), ACTIVATIONS[self.activation]
        if self.gated:
            return self.wo(activation(self.wi_0(x)) * self.wi_1(x))
        return self.wo(activation(self.wi(x)))


class Block(nnx.Module):
    """One layer of the encoder or, with `cross`, of the decoder."""

    def __init__(self, config: T5Config, cross: bool, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        self.attention = Projections(config, dtype, rngs)
        if cross:
            self.cross = Projections(config, dtype, rngs)
        self.mlp = MLP(config, dtype, rngs)


class Tower(nnx.Module):
    """The encoder's or the decoder's layers, which share one table of biases."""

    def __init__(
        self,
        config: T5Config,
        *,
        decoder: bool,
        dtype: DTypeLike,
        scan_layers: bool,
        rngs: nnx.Rngs,
    ) -> None:
        self.count = config.decoder_layers if decoder else config.encoder_layers
        self.bidirectional, self.max_distance = not decoder, config.max_distance
        self.relative_attention_bias = nnx.Embed(
            config.buckets, config.heads, param_dtype=dtype, rngs=rngs
        )
        block = functools.partial(Block, config, decoder, dtype)
        self.block = new_blocks(block, self.count, scan=scan_layers, rngs=rngs)
        self.final_layer_norm = RMSNorm(config.features, eps=config.norm_eps, dtype=dtype)

    def bias(self) -> ja.RelativeBias:
        table = self.relative_attention_bias.embedding[...].T.astype(jnp.float32)
        return ja.RelativeBias(
            table, max_distance=self.max_distance, bidirectional=self.bidirectional
        )


class T5(nnx.Module):
    """A T5 with random weights. `Checkpoint.load_model` gives a trained one.

    `encode` each sequence's input once, then call the model as you would a `Decoder`.

    Attributes:
        config, dtype: As they were given.
    """

    def __init__(
        self,
        config: T5Config,
        *,
        dtype: DTypeLike = jnp.float32,
        scan_layers: bool = True,
        unroll: bool | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        if jnp.dtype(dtype) == jnp.float16:
            raise ValueError("T5's activations overflow in dtype=float16. Use bfloat16 or float32.")
        self.config = config
        self.dtype = jnp.dtype(dtype)
        self.scan_layers = scan_layers
        self.unroll = checked_unroll(unroll, scan_layers)
        self.shared = nnx.Embed(config.vocab_size, config.features, param_dtype=dtype, rngs=rngs)
        tower = functools.partial(Tower, config, dtype=dtype, scan_layers=scan_layers, rngs=rngs)
        self.encoder, self.decoder = tower(decoder=False), tower(decoder=True)
        if not config.tie_embeddings:
            self.lm_head = Linear(
                config.features, config.vocab_size, use_bias=False, dtype=dtype, rngs=rngs
            )

    def encode(
        self,
        tokens: jax.Array,
        cache: ja.KVCache,
        meta: ja.AttentionMetadata,
        *,
        backend: str = "auto",
    ) -> ja.KVCache:
        """Runs the encoder on `tokens`, and writes every cross layer's keys and values.

        `meta` comes from `manager.prepare_encoder` or `ja.encoder_metadata`, and `tokens` has the
        shape of `meta.positions`.
        """
        self._check_step(tokens, cache, meta, encoding=True)
        bias = self.encoder.bias()
        attend = functools.partial(ja.ragged_attention, scale=1.0, bias=bias, backend=backend)

        def layer(x: jax.Array, block: Block, _: jax.Array) -> jax.Array:
            q, k, v = block.attention.split(block.attention.layer_norm(x), "qkv")
            out = attend(q, k, v, meta.q_starts, sparse=cache.spec.sparse)
            x += block.attention.join(out)
            return x + block.mlp(x)

        encoded = fold(self.encoder.block, layer, self.shared(meta.pack(tokens)), self.unroll)
        encoded = meta.unpack(self.encoder.final_layer_norm(encoded))

        def write(cache: ja.KVCache, block: Block, index: jax.Array) -> ja.KVCache:
            k, v = block.cross.split(encoded, "kv")
            return ja.append(cache, meta, k, v, layer=self.decoder.count + index)

        return fold(self.decoder.block, write, cache, self.unroll)

    def __call__(
        self,
        tokens: jax.Array,
        cache: ja.KVCache,
        meta: ja.AttentionMetadata,
        *,
        rows: jax.Array | None = None,
        backend: str = "auto",
    ) -> tuple[jax.Array, ja.KVCache]:
        """Runs one step of the decoder. The arguments and results are those of a `Decoder`."""
        self._check_step(tokens, cache, meta, encoding=False)
        bias = self.decoder.bias()
        meta = ja.plan(cache, meta, heads=self.config.heads, bias=bias, backend=backend)
        attend = functools.partial(ja.attend, scale=1.0, backend=backend)

        def layer(carry: Any, block: Block, index: jax.Array) -> tuple[jax.Array, ja.KVCache]:
            x, cache = carry
            q, k, v = block.attention.split(block.attention.layer_norm(x), "qkv")
            out, cache = attend(cache, meta, q, k, v, layer=index, bias=bias)
            x += block.attention.join(out)
            [q] = block.cross.split(block.cross.layer_norm(x), "q")
            out, _ = attend(cache, meta, q, None, None, layer=self.decoder.count + index)
            x += block.cross.join(out)
            return x + block.mlp(x), cache

        x, cache = fold(self.decoder.block, layer, (self.shared(tokens), cache), self.unroll)
        if rows is not None:
            x = x.reshape(-1, self.config.features)[rows]
        x = self.decoder.final_layer_norm(x)
        if self.config.scale_outputs:
            x *= self.config.features**-0.5
        return logits_of(x, self.shared if self.config.tie_embeddings else self.lm_head), cache

    def _check_step(
        self, tokens: jax.Array, cache: ja.KVCache, meta: ja.AttentionMetadata, *, encoding: bool
    ) -> None:
        if not isinstance(cache, ja.KVCache) or not isinstance(meta, ja.AttentionMetadata):
            raise TypeError("Pass tokens, a ja.KVCache and its step's metadata, in that order.")
        given, needed = (
            [(layer.cross, layer.window, layer.chunk) for layer in layers]
            for layers in (cache.spec.layers, self.config.layer_specs)
        )
        if given != needed:
            raise ValueError(
                "cache has other layers than the model. Make its CacheSpec with "
                "layers=model.config.layer_specs."
            )
        if (sparse := cache.spec.sparse) is not None and not sparse.takes_bias:
            raise ja.Unsupported(
                f"{type(sparse).__name__} cannot go with T5's relative bias. For sparse, choose "
                "skip_softmax or streaming."
            )
        if meta.encoding != encoding:
            raise ValueError(
                "meta is for the other half of the model. Pass an encoder step's to model.encode, "
                "and a decoder step's to the model."
            )
        if tokens.shape != meta.positions.shape:
            raise ValueError(
                f"tokens has shape {tokens.shape}, but meta describes tokens of shape "
                f"{meta.positions.shape}. Pad them to that shape."
            )

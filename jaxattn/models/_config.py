"""The shape of a decoder."""

import dataclasses
from typing import Any

import jaxattn as ja
from jaxattn.models._activations import check_activation
from jaxattn.models._mixers import Mixer, SelfAttention
from jaxattn.models._mlps import MLP, Dense
from jaxattn.nn import Rope


@dataclasses.dataclass(frozen=True)
class Storage:
    """How a family's checkpoints differ from the usual ones.

    Attributes:
        names: Parts of parameters' names, each with what checkpoints have in its place. One that
            has two spellings comes twice.
        inputs_first: Whether the experts' matrices are stored as `nn.Experts` holds them.
        unused_layers: How many more layers are stored, which only draft further tokens.
    """

    names: tuple[tuple[str, str], ...] = ()
    inputs_first: bool = False
    unused_layers: int = 0


@dataclasses.dataclass(frozen=True, kw_only=True)
class DecoderConfig:
    """The sizes and options of a `Decoder`. The defaults are Llama's.

    Attributes:
        windows: Each layer's window, or `None` for a layer that has none.
        activation: Of the gated MLP: "relu", "silu", "gelu" or "gelu_tanh".
        scale: Of attention's logits; by default `head_dim ** -0.5`.
        soft_cap: Of attention's logits.
        logit_soft_cap: Of the model's logits.
        embedding_scale: Multiplies the input's embeddings.
        qk_norm: Normalises each head's query and key before RoPE, as Qwen3 does.
        zero_centered_norms: The residual stream's norms scale by 1 + their weight, as in Gemma.
        output_norms: Also normalises what attention and the MLP add to the residual stream.
        zero_centered_qk_norms: Like `zero_centered_norms`, for those of `qk_norm`.
        sinks: Each head has a learned logit in its softmax's denominator, as in GPT-OSS.
        residual_scale: Multiplies what the mixer and the MLP add to the residual stream.
        logit_scale: Multiplies the model's logits.
        layer_scalars: A learned number multiplies each layer's output, as in Gemma 4.
        layer_input_features: The size of Gemma 4's embedding for each layer, or 0 for none.
        layer_input_vocab_size: The rows of that embedding; by default `vocab_size`.
        blocks: Each layer's mixer and MLP, which `Checkpoint` fills in. By default all are
            attention and a gated MLP.
        sparse: The `sparse` of a `CacheSpec`, for a model that was trained with one.
        storage: How the family's checkpoints differ from the usual ones.
    """

    vocab_size: int
    features: int
    mlp_features: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    max_positions: int
    windows: tuple[int | None, ...] | None = None
    rope: Rope | None = dataclasses.field(default_factory=Rope)
    activation: str = "silu"
    scale: float | None = None
    soft_cap: float | None = None
    logit_soft_cap: float | None = None
    embedding_scale: float | None = None
    norm_eps: float = 1e-6
    qk_norm: bool = False
    zero_centered_norms: bool = False
    output_norms: bool = False
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    tie_embeddings: bool = False
    zero_centered_qk_norms: bool = False
    sinks: bool = False
    residual_scale: float | None = None
    logit_scale: float | None = None
    layer_scalars: bool = False
    layer_input_features: int = 0
    layer_input_vocab_size: int | None = None
    blocks: tuple[tuple[Mixer, MLP], ...] | None = None
    sparse: ja.sparse.Config | None = None
    storage: Storage = dataclasses.field(default_factory=Storage, repr=False)

    def __post_init__(self) -> None:
        check_activation(self.activation)
        for name in "windows", "blocks":
            if (values := getattr(self, name)) is not None:
                object.__setattr__(self, name, tuple(values))
                if (count := len(getattr(self, name))) != self.layers:
                    raise ValueError(
                        f"{name} has {count} entries. Give one for each of the "
                        f"{self.layers} layers."
                    )

    @property
    def layer_specs(self) -> list[Any]:
        """The `layers` of this model's `CacheSpec`. A layer that reads another's keys has none."""
        layers = zip(blocks_of(self), self.windows or [None] * self.layers, strict=True)
        return [mixer.layer_spec(self, span) for (mixer, _), span in layers if mixer.reads is None]


def blocks_of(config: DecoderConfig) -> tuple[tuple[Mixer, MLP], ...]:
    return config.blocks or ((SelfAttention(), Dense()),) * config.layers


def fitted_sparse(config: DecoderConfig, sparse: ja.sparse.Config) -> ja.sparse.Config:
    """Refuses what the model cannot run with, and numbers `dense_layers` as the cache does."""
    if (trained := config.sparse) is not None:
        if sparse.algorithm != trained.algorithm:
            raise ValueError(
                f"This model was trained with {trained.algorithm}, and cannot run with "
                f"{sparse.algorithm}. Leave the sparse config out, or choose {trained.algorithm}."
            )
        for name in "index_n_heads", "index_head_dim":
            if (given := getattr(sparse, name, None)) != (own := getattr(trained, name, None)):
                raise ValueError(
                    f"{name}={given}, but the model's indexer has {own}. Leave it out."
                )
    if not isinstance(sparse, ja.sparse.SkipSoftmaxConfig):
        return sparse
    # A layer that reads another's keys has that one's algorithm, so both are dense.
    sources = {i: x.reads for i, (x, _) in enumerate(blocks_of(config)) if x.reads is not None}
    return dataclasses.replace(
        sparse, dense_layers=[sources.get(i, i) for i in sparse.dense_layers]
    )

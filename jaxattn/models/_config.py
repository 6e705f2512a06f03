"""The shape of a decoder."""

import dataclasses

import jaxattn as ja
from jaxattn.models._activations import check_activation
from jaxattn.nn import Rope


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
    rope: Rope = dataclasses.field(default_factory=Rope)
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

    def __post_init__(self) -> None:
        check_activation(self.activation)
        if self.windows is not None:
            object.__setattr__(self, "windows", tuple(self.windows))
            if len(self.windows) != self.layers:
                raise ValueError(
                    f"windows has {len(self.windows)} entries. Give one for each of the "
                    f"{self.layers} layers."
                )

    @property
    def layer_specs(self) -> list[ja.LayerSpec]:
        """The `layers` of this model's `CacheSpec`."""
        return [
            ja.LayerSpec(self.kv_heads, self.head_dim, window, heads=self.heads)
            for window in self.windows or [None] * self.layers
        ]

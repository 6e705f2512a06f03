"""The shape of a model."""

import dataclasses

import jaxattn as ja
from jaxattn.nn import Rope


@dataclasses.dataclass(frozen=True, kw_only=True)
class LlamaConfig:
    """The sizes and options of a `Llama`."""

    vocab_size: int
    features: int
    mlp_features: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    max_positions: int
    rope: Rope = dataclasses.field(default_factory=Rope)
    norm_eps: float = 1e-6
    attention_bias: bool = False
    mlp_bias: bool = False
    tie_embeddings: bool = False

    @property
    def layer_specs(self) -> list[ja.LayerSpec]:
        """The `layers` of this model's `CacheSpec`."""
        return [ja.LayerSpec(kv_heads=self.kv_heads, head_dim=self.head_dim)] * self.layers

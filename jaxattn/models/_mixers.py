"""The kinds of layer that mix tokens. Each is a static description, which builds its module."""

import dataclasses
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

from flax import nnx
from jax.typing import DTypeLike

import jaxattn as ja
from jaxattn import nn
from jaxattn.models._activations import ACTIVATIONS

if TYPE_CHECKING:
    from jaxattn.models._config import DecoderConfig


class Mixer(Protocol):
    """Its module is called as `nn.Attention` is.

    Attributes:
        name: The module's, in its `Block`.
        reads: The earlier layer whose cache it uses, if it has none of its own.
    """

    name: ClassVar[str]

    @property
    def reads(self) -> int | None: ...

    def layer_spec(self, config: "DecoderConfig", window: int | None) -> Any: ...

    def build(self, config: "DecoderConfig", dtype: DTypeLike, rngs: nnx.Rngs) -> nnx.Module: ...


@dataclasses.dataclass(frozen=True, kw_only=True)
class SelfAttention:
    """`kv_heads`, `head_dim` and `rope` are for a layer in which they differ from the config's."""

    name: ClassVar[str] = "self_attn"

    kv_heads: int | None = None
    head_dim: int | None = None
    rope: nn.Rope | None = None
    gated: bool = False
    value_norm: bool = False
    keys_as_values: bool = False
    reads: int | None = None

    def layer_spec(self, config: "DecoderConfig", window: int | None) -> ja.LayerSpec:
        kv_heads, head_dim = self.kv_heads or config.kv_heads, self.head_dim or config.head_dim
        return ja.LayerSpec(kv_heads, head_dim, window, heads=config.heads)

    def build(self, config: "DecoderConfig", dtype: DTypeLike, rngs: nnx.Rngs) -> nnx.Module:
        return nn.Attention(
            config.features,
            heads=config.heads,
            kv_heads=self.kv_heads or config.kv_heads,
            head_dim=self.head_dim or config.head_dim,
            rope=self.rope or config.rope,
            qkv_bias=config.qkv_bias,
            out_bias=config.out_bias,
            qk_norm_eps=config.norm_eps if config.qk_norm else None,
            zero_centered_norms=config.zero_centered_qk_norms,
            v_norm_eps=config.norm_eps if self.value_norm else None,
            scale=config.scale,
            soft_cap=config.soft_cap,
            sinks=config.sinks,
            gated=self.gated,
            keys_as_values=self.keys_as_values,
            reads_only=self.reads is not None,
            dtype=dtype,
            rngs=rngs,
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class IndexedLatent:
    """DeepSeek-V3.2's attention. The config's `head_dim` is the rotated part of a key."""

    name: ClassVar[str] = "self_attn"
    reads = None

    q_rank: int
    kv_rank: int
    nope_dim: int
    v_dim: int
    index_heads: int
    index_dim: int

    def layer_spec(self, config: "DecoderConfig", window: int | None) -> ja.LayerSpec:
        return ja.LayerSpec(1, self.kv_rank + config.head_dim, window, self.kv_rank, latent=True)

    def build(self, config: "DecoderConfig", dtype: DTypeLike, rngs: nnx.Rngs) -> nnx.Module:
        rope = config.rope or nn.Rope()
        common: Any = dict(q_rank=self.q_rank, rope_dim=config.head_dim, dtype=dtype, rngs=rngs)
        return nn.LatentAttention(
            config.features,
            heads=config.heads,
            kv_rank=self.kv_rank,
            nope_dim=self.nope_dim,
            v_dim=self.v_dim,
            rope=dataclasses.replace(rope, interleaved=True),
            use_bias=config.qkv_bias,
            indexer=nn.Indexer(
                config.features, heads=self.index_heads, dim=self.index_dim, rope=rope, **common
            ),
            **common,
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Gated:
    """What the delta rule and Mamba-2 share. The fields are their modules' arguments."""

    reads = None

    heads: int
    groups: int
    k_dim: int
    v_dim: int
    conv_width: int

    def layer_spec(self, config: "DecoderConfig", window: int | None) -> ja.RecurrentSpec:
        channels = self.heads * self.v_dim + 2 * self.groups * self.k_dim
        state = self.heads, self.k_dim, self.v_dim
        return ja.RecurrentSpec(state=state, conv=(self.conv_width, channels))

    def _options(self, config: "DecoderConfig") -> dict[str, Any]:
        activation = ACTIVATIONS[config.activation]
        return vars(self) | {"activation": activation, "norm_eps": config.norm_eps}


@dataclasses.dataclass(frozen=True, kw_only=True)
class DeltaRule(_Gated):
    name: ClassVar[str] = "linear_attn"

    def build(self, config: "DecoderConfig", dtype: DTypeLike, rngs: nnx.Rngs) -> nnx.Module:
        return nn.GatedDeltaNet(config.features, **self._options(config), dtype=dtype, rngs=rngs)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Mamba(_Gated):
    name: ClassVar[str] = "mamba"

    conv_bias: bool
    use_bias: bool
    dt_limits: tuple[float, float]

    def build(self, config: "DecoderConfig", dtype: DTypeLike, rngs: nnx.Rngs) -> nnx.Module:
        return nn.Mamba2(config.features, **self._options(config), dtype=dtype, rngs=rngs)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Convolution:
    name: ClassVar[str] = "conv"
    reads = None

    width: int
    use_bias: bool

    def layer_spec(self, config: "DecoderConfig", window: int | None) -> ja.RecurrentSpec:
        return ja.RecurrentSpec(conv=(self.width, config.features))

    def build(self, config: "DecoderConfig", dtype: DTypeLike, rngs: nnx.Rngs) -> nnx.Module:
        return nn.ShortConv(config.features, **vars(self), dtype=dtype, rngs=rngs)

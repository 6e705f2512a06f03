"""The kinds of MLP. Each is a static description, which builds its module."""

import dataclasses
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Protocol

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from jaxattn.models._activations import ACTIVATIONS, Halves
from jaxattn.models._routers import Routing
from jaxattn.nn import Experts, Linear, RMSNorm

if TYPE_CHECKING:
    from jaxattn.models._config import DecoderConfig


def stream_norm(config: "DecoderConfig", dtype: DTypeLike) -> RMSNorm:
    return RMSNorm(
        config.features, eps=config.norm_eps, zero_centered=config.zero_centered_norms, dtype=dtype
    )


class MLP(Protocol):
    """Its module takes the normed residual stream, the tokens' adapter slots, and the stream."""

    def build(self, config: "DecoderConfig", dtype: DTypeLike, rngs: nnx.Rngs) -> nnx.Module: ...


@dataclasses.dataclass(frozen=True)
class Dense:
    """SwiGLU or GeGLU. With `fused`, one projection makes both the gate and what it multiplies."""

    width: int | None = None
    fused: bool = False

    def build(self, config: "DecoderConfig", dtype: DTypeLike, rngs: nnx.Rngs) -> "GatedMLP":
        return GatedMLP(self, config, dtype, rngs)


class GatedMLP(nnx.Module):
    def __init__(
        self, kind: Dense, config: "DecoderConfig", dtype: DTypeLike, rngs: nnx.Rngs
    ) -> None:
        self.activation, self.fused = config.activation, kind.fused
        width = kind.width or config.mlp_features
        projection = functools.partial(Linear, use_bias=config.mlp_bias, dtype=dtype, rngs=rngs)
        if kind.fused:
            self.gate_up_proj = projection(config.features, 2 * width)
        else:
            self.gate_proj = projection(config.features, width)
            self.up_proj = projection(config.features, width)
        self.down_proj = projection(width, config.features)

    def __call__(self, x: jax.Array, adapter_slots: jax.Array | None, *_: jax.Array) -> jax.Array:
        if self.fused:
            hidden = Halves(self.activation)(self.gate_up_proj(x, adapter_slots=adapter_slots))
        else:
            gate = ACTIVATIONS[self.activation](self.gate_proj(x, adapter_slots=adapter_slots))
            hidden = gate * self.up_proj(x, adapter_slots=adapter_slots)
        return self.down_proj(hidden, adapter_slots=adapter_slots)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Mixture:
    """Experts of this `width`, and perhaps a `shared` MLP that every token runs.

    `gate` is that of `nn.Experts`; by default it uses the config's activation.
    """

    routing: Routing
    width: int
    shared: Dense | None = None
    gate: Callable[[jax.Array], jax.Array] | None = None
    use_bias: bool = False

    def build(self, config: "DecoderConfig", dtype: DTypeLike, rngs: nnx.Rngs) -> nnx.Module:
        return MixtureMLP(self, config, dtype, rngs)


class MixtureMLP(nnx.Module):
    def __init__(
        self, kind: Mixture, config: "DecoderConfig", dtype: DTypeLike, rngs: nnx.Rngs
    ) -> None:
        self.router = kind.routing.build(config.features, dtype, rngs)
        self.experts = Experts(
            config.features,
            count=kind.routing.experts,
            width=kind.width,
            gate=kind.gate or Halves(config.activation),
            use_bias=kind.use_bias,
            dtype=dtype,
            rngs=rngs,
        )
        self.shared_experts = (
            None if kind.shared is None else kind.shared.build(config, dtype, rngs)
        )

    def __call__(self, x: jax.Array, adapter_slots: jax.Array | None, *_: jax.Array) -> jax.Array:
        out = self.experts(x, *self.router(x))
        return out if self.shared_experts is None else out + self.shared_experts(x, adapter_slots)


@dataclasses.dataclass(frozen=True, kw_only=True)
class NormedMixture(Mixture):
    """Gemma 4's: the router, the experts and the shared MLP each have norms of their own."""

    def build(self, config: "DecoderConfig", dtype: DTypeLike, rngs: nnx.Rngs) -> nnx.Module:
        return NormedMixtureMLP(self, config, dtype, rngs)


class NormedMixtureMLP(MixtureMLP):
    def __init__(
        self, kind: Mixture, config: "DecoderConfig", dtype: DTypeLike, rngs: nnx.Rngs
    ) -> None:
        super().__init__(kind, config, dtype, rngs)
        norm = functools.partial(stream_norm, config, dtype)
        self.router_norm, self.experts_norm = norm(), norm()
        self.shared_output_norm, self.experts_output_norm = norm(), norm()
        self.expert_scales = nnx.Param(jnp.ones(kind.routing.experts, dtype))

    def __call__(self, x: jax.Array, adapter_slots: jax.Array | None, *raw: jax.Array) -> jax.Array:
        [stream] = raw
        chosen, weights = self.router(self.router_norm(stream) * stream.shape[-1] ** -0.5)
        weights *= self.expert_scales[...][chosen].astype(weights.dtype)
        out = self.experts_output_norm(self.experts(self.experts_norm(stream), chosen, weights))
        if self.shared_experts is None:
            return out
        return out + self.shared_output_norm(self.shared_experts(x, adapter_slots))

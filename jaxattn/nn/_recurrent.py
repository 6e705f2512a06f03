"""Layers that keep a state of fixed size in the cache, in place of keys and values.

Each is called as `Attention` is, and its `layer_spec` is what it needs in a `CacheSpec`.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

import jaxattn as ja
from jaxattn.nn._attention import check_tokens
from jaxattn.nn._linear import Linear
from jaxattn.nn._norm import RMSNorm, unit_rms

Activation = Callable[[jax.Array], jax.Array]


class Filter(nnx.Module):
    """The weights of `ja.causal_conv`."""

    def __init__(
        self, width: int, channels: int, use_bias: bool, dtype: DTypeLike, rngs: nnx.Rngs
    ) -> None:
        random = jax.nn.initializers.lecun_normal()
        self.kernel = nnx.Param(random(rngs.params(), (width, channels), dtype))
        self.bias = nnx.Param(jnp.zeros(channels, dtype)) if use_bias else None

    def __call__(
        self,
        x: jax.Array,
        cache: ja.KVCache | None,
        meta: ja.AttentionMetadata,
        layer: int | jax.Array,
        backend: str,
    ) -> tuple[jax.Array, Any]:
        bias = None if self.bias is None else self.bias[...]
        return ja.causal_conv(cache, meta, x, self.kernel[...], bias, layer=layer, backend=backend)


class ShortConv(nnx.Module):
    """LFM2's layer: a causal convolution over `width` tokens, between two gates."""

    def __init__(
        self,
        features: int,
        *,
        width: int = 3,
        use_bias: bool = False,
        dtype: DTypeLike = jnp.float32,
        rngs: nnx.Rngs,
    ) -> None:
        projection = functools.partial(Linear, use_bias=use_bias, dtype=dtype, rngs=rngs)
        self.in_proj = projection(features, 3 * features)
        self.conv = Filter(width, features, use_bias, dtype, rngs)
        self.out_proj = projection(features, features)

    @property
    def layer_spec(self) -> ja.RecurrentSpec:
        """What this layer needs in a `CacheSpec`."""
        return ja.RecurrentSpec(conv=self.conv.kernel.shape[-2:])

    def __call__(
        self,
        x: jax.Array,
        cache: ja.KVCache | None,
        meta: ja.AttentionMetadata,
        *,
        layer: int | jax.Array,
        backend: str = "auto",
        adapter_slots: jax.Array | None = None,
    ) -> tuple[jax.Array, Any]:
        """Runs `x` through the state of the cache's `layer`. The arguments are `Attention`'s."""
        check_tokens(x, meta)
        before, after, x = jnp.split(self.in_proj(x, adapter_slots=adapter_slots), 3, axis=-1)
        out, cache = self.conv(before * x, cache, meta, layer, backend)
        return self.out_proj(after * out, adapter_slots=adapter_slots), cache


class GatedDeltaNet(nnx.Module):
    """Qwen3.5's linear attention: `ja.causal_conv`, then `ja.gated_delta_rule`.

    The attributes have the names of transformers' layer, and the default sizes are its own.

    Args:
        heads: Of values. They share `groups` heads of queries and keys.
        activation: After the convolution. By default SiLU.
    """

    def __init__(
        self,
        features: int,
        *,
        heads: int = 32,
        groups: int = 16,
        k_dim: int = 128,
        v_dim: int = 128,
        conv_width: int = 4,
        activation: Activation | None = None,
        norm_eps: float = 1e-6,
        dtype: DTypeLike = jnp.float32,
        rngs: nnx.Rngs,
    ) -> None:
        self.sizes = _checked_sizes(heads, groups, k_dim, v_dim)
        self.activation = activation or jax.nn.silu
        channels = 2 * groups * k_dim + heads * v_dim
        projection = functools.partial(Linear, use_bias=False, dtype=dtype, rngs=rngs)
        self.in_proj_qkv = projection(features, channels)
        self.in_proj_z = projection(features, heads * v_dim)
        self.in_proj_b, self.in_proj_a = projection(features, heads), projection(features, heads)
        self.conv1d = Filter(conv_width, channels, False, dtype, rngs)
        self.A_log, self.dt_bias = (nnx.Param(jnp.zeros(heads, jnp.float32)) for _ in range(2))
        self.norm = RMSNorm(v_dim, eps=norm_eps, dtype=dtype)
        self.out_proj = projection(heads * v_dim, features)

    @property
    def layer_spec(self) -> ja.RecurrentSpec:
        """What this layer needs in a `CacheSpec`."""
        return _spec(self.sizes, self.conv1d)

    def __call__(
        self,
        x: jax.Array,
        cache: ja.KVCache | None,
        meta: ja.AttentionMetadata,
        *,
        layer: int | jax.Array,
        backend: str = "auto",
        adapter_slots: jax.Array | None = None,
    ) -> tuple[jax.Array, Any]:
        """Runs `x` through the state of the cache's `layer`. The arguments are `Attention`'s."""
        check_tokens(x, meta)
        heads, groups, k_dim, _ = self.sizes
        projections = self.in_proj_qkv, self.in_proj_z, self.in_proj_b, self.in_proj_a
        qkv, gate, beta, dt = (each(x, adapter_slots=adapter_slots) for each in projections)
        qkv, cache = self.conv1d(qkv, cache, meta, layer, backend)
        q, k, v = jnp.split(self.activation(qkv), [groups * k_dim, 2 * groups * k_dim], axis=-1)
        q, k = (_unit_length(_split(each, groups)) for each in (q, k))
        g = -_step_sizes(dt, self.dt_bias) * jnp.broadcast_to(jnp.exp(self.A_log[...]), dt.shape)
        beta = jax.nn.sigmoid(beta.astype(jnp.float32))
        out, cache = ja.gated_delta_rule(
            cache, meta, q, k, _split(v, heads), g, beta, layer=layer, backend=backend
        )
        out = _gated(self.norm(out).reshape(gate.shape), gate).astype(gate.dtype)
        return self.out_proj(out, adapter_slots=adapter_slots), cache


class Mamba2(nnx.Module):
    """Mamba-2, as Granite has it: `ja.causal_conv`, then `ja.mamba2`.

    The attributes have the names of transformers' layer.

    Args:
        heads, v_dim: Of the input. They share `groups` vectors B and C, each of `k_dim`.
        use_bias: Whether the two projections have biases.
        activation: After the convolution. By default SiLU.
        dt_limits: The least and the greatest step size.
    """

    def __init__(
        self,
        features: int,
        *,
        heads: int,
        groups: int = 1,
        k_dim: int = 128,
        v_dim: int = 64,
        conv_width: int = 4,
        conv_bias: bool = True,
        use_bias: bool = False,
        activation: Activation | None = None,
        dt_limits: tuple[float, float] = (0.0, math.inf),
        norm_eps: float = 1e-6,
        dtype: DTypeLike = jnp.float32,
        rngs: nnx.Rngs,
    ) -> None:
        self.sizes = _checked_sizes(heads, groups, k_dim, v_dim)
        self.activation, self.dt_limits = activation or jax.nn.silu, tuple(dt_limits)
        inner, channels = heads * v_dim, heads * v_dim + 2 * groups * k_dim
        projection = functools.partial(Linear, use_bias=use_bias, dtype=dtype, rngs=rngs)
        self.in_proj = projection(features, inner + channels + heads)
        self.conv1d = Filter(conv_width, channels, conv_bias, dtype, rngs)
        self.A_log, self.dt_bias = (nnx.Param(jnp.zeros(heads, jnp.float32)) for _ in range(2))
        self.D = nnx.Param(jnp.ones(heads, jnp.float32))
        self.norm = RMSNorm(inner, eps=norm_eps, dtype=dtype)
        self.out_proj = projection(inner, features)

    @property
    def layer_spec(self) -> ja.RecurrentSpec:
        """What this layer needs in a `CacheSpec`."""
        return _spec(self.sizes, self.conv1d)

    def __call__(
        self,
        x: jax.Array,
        cache: ja.KVCache | None,
        meta: ja.AttentionMetadata,
        *,
        layer: int | jax.Array,
        backend: str = "auto",
        adapter_slots: jax.Array | None = None,
    ) -> tuple[jax.Array, Any]:
        """Runs `x` through the state of the cache's `layer`. The arguments are `Attention`'s."""
        check_tokens(x, meta)
        heads, groups, k_dim, v_dim = self.sizes
        inner, projected = heads * v_dim, self.in_proj(x, adapter_slots=adapter_slots)
        gate, xbc, dt = jnp.split(projected, [inner, projected.shape[-1] - heads], axis=-1)
        xbc, cache = self.conv1d(xbc, cache, meta, layer, backend)
        x, b, c = jnp.split(self.activation(xbc), [inner, inner + groups * k_dim], axis=-1)
        out, cache = ja.mamba2(
            cache,
            meta,
            _split(x, heads),
            jnp.clip(_step_sizes(dt, self.dt_bias), *self.dt_limits),
            -jnp.exp(self.A_log[...]),
            _split(b, groups),
            _split(c, groups),
            layer=layer,
            d=self.D[...],
            backend=backend,
        )
        # Each group is normalised by itself.
        out = unit_rms(_split(_gated(out.reshape(gate.shape), gate), groups), self.norm.eps)
        out = out.reshape(gate.shape).astype(gate.dtype)
        out *= jnp.broadcast_to(self.norm.scale[...], out.shape)
        return self.out_proj(out, adapter_slots=adapter_slots), cache


def _checked_sizes(heads: int, groups: int, k_dim: int, v_dim: int) -> tuple[int, int, int, int]:
    if groups < 1 or heads % groups:
        raise ValueError(f"heads={heads} must be a multiple of groups={groups}.")
    return heads, groups, k_dim, v_dim


def _spec(sizes: tuple[int, int, int, int], conv: Filter) -> ja.RecurrentSpec:
    heads, _, k_dim, v_dim = sizes
    return ja.RecurrentSpec(state=(heads, k_dim, v_dim), conv=conv.kernel.shape[-2:])


def _split(x: jax.Array, parts: int) -> jax.Array:
    return x.reshape(*x.shape[:-1], parts, -1)


def _step_sizes(dt: jax.Array, bias: nnx.Param) -> jax.Array:
    return jax.nn.softplus(dt.astype(jnp.float32) + jnp.broadcast_to(bias[...], dt.shape))


def _unit_length(x: jax.Array) -> jax.Array:
    wide = x.astype(jnp.float32)
    return (wide * jax.lax.rsqrt((wide * wide).sum(axis=-1, keepdims=True) + 1e-6)).astype(x.dtype)


def _gated(x: jax.Array, gate: jax.Array) -> jax.Array:
    return x.astype(jnp.float32) * jax.nn.silu(gate.astype(jnp.float32))

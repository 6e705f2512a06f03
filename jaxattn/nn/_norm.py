"""Root-mean-square normalisation."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike


def unit_rms(x: jax.Array, eps: float) -> jax.Array:
    """`x` in float32, with a root mean square of 1 along its last axis."""
    wide = x.astype(jnp.float32)
    return wide * jax.lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + eps)


class RMSNorm(nnx.Module):
    """Normalises the last axis in float32, and rounds where transformers does.

    It scales by `scale` in the input's dtype or, if `zero_centered`, by `1 + scale` in float32.
    """

    def __init__(
        self,
        features: int,
        *,
        eps: float = 1e-6,
        zero_centered: bool = False,
        dtype: DTypeLike = jnp.float32,
    ) -> None:
        self.eps = eps
        self.zero_centered = zero_centered
        self.scale = nnx.Param(jnp.full(features, 0 if zero_centered else 1, dtype))

    def __call__(self, x: jax.Array) -> jax.Array:
        wide = unit_rms(x, self.eps)
        scale = jnp.broadcast_to(self.scale[...], x.shape)
        if self.zero_centered:
            return (wide * (1 + scale.astype(jnp.float32))).astype(x.dtype)
        return wide.astype(x.dtype) * scale

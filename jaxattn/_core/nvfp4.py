"""NVFP4's arithmetic: E2M1 values, two to a byte, under an E4M3 scale for each 16 channels.

It works on the bits, since XLA has 4-bit floats on few devices.
"""

import jax
import jax.numpy as jnp
from jax import lax

BLOCK = 16
LARGEST = 6.0
LARGEST_SCALE = 448.0
# Between the magnitudes 0, 0.5, 1, 1.5, 2, 3, 4 and 6, whose codes are 0 to 7.
_MIDPOINTS = 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0


def encode(x: jax.Array, scale: jax.Array) -> tuple[jax.Array, jax.Array]:
    """uint8 `[..., dim / 2]` and `[..., dim / 16]`, from `[..., dim]` and a `scale` like it.

    Ties go to the even code, and large values saturate. A NaN makes its whole block NaN.
    """
    blocks, scale = x.astype(jnp.float32).reshape(*x.shape[:-1], -1, BLOCK), scale[..., None]
    wanted = jnp.abs(blocks).max(axis=-1, keepdims=True) / LARGEST / scale
    steps = lax.bitcast_convert_type(
        jnp.minimum(wanted, LARGEST_SCALE).astype(jnp.float8_e4m3fn), jnp.uint8
    )
    step = _widened(steps) * scale
    size = jnp.where(step > 0, jnp.abs(blocks) / step, 0.0)
    passed = (size >= edge if code % 2 else size > edge for code, edge in enumerate(_MIDPOINTS))
    codes = sum(
        (each.astype(jnp.uint8) for each in passed), jnp.signbit(blocks).astype(jnp.uint8) << 3
    )
    pairs = codes.reshape(*x.shape[:-1], -1, 2)
    return pairs[..., 0] | pairs[..., 1] << 4, steps[..., 0]


def decode(values: jax.Array, block_scales: jax.Array) -> jax.Array:
    """float32 `[..., dim]`, still to be multiplied by the scale. It is exact in 16 bits too."""
    codes = jnp.stack([values & 15, values >> 4], axis=-1).reshape(*block_scales.shape, BLOCK)
    code = (codes & 7).astype(jnp.float32)
    size = jnp.maximum(jnp.maximum(code / 2, code - 2), 2 * code - 8)
    signed = jnp.where(codes > 7, -size, size)
    return (signed * _widened(block_scales)[..., None]).reshape(*values.shape[:-1], -1)


def _widened(bits: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(bits, jnp.float8_e4m3fn).astype(jnp.float32)

"""Intervals in a narrow float format, rounded outwards so that they stay bounds. Held as bits."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

STORED_AS = {"float8_e5m2": jnp.uint8, "bfloat16": jnp.uint16}


def encode(low: jax.Array, high: jax.Array, stored: Any) -> jax.Array:
    """float32 ends, side by side on the last axis. Past the format's range they saturate."""
    x = jnp.concatenate([low, high], axis=-1)
    away = jnp.concatenate([low < 0, high > 0], axis=-1)  # From zero.
    info = jnp.finfo(jnp.float8_e5m2 if stored == jnp.uint8 else jnp.bfloat16)
    size, dropped = jnp.minimum(jnp.abs(x), float(info.max)), 23 - info.nmant
    bits = lax.bitcast_convert_type(size, jnp.int32)
    bits = (jnp.where(away, bits + (2**dropped - 1), bits) >> dropped) - (
        (126 + info.minexp) << info.nmant
    )
    if stored == jnp.uint8:  # Its subnormal numbers are normal in float32.
        steps = size * (1 / float(info.smallest_subnormal))
        steps = jnp.where(away, jnp.ceil(steps), jnp.floor(steps)).astype(jnp.int32)
        bits = jnp.where(size < float(info.smallest_normal), steps, bits)
    return jnp.where(x < 0, bits + 2 ** (info.bits - 1), bits).astype(stored)


def decode(bits: jax.Array) -> jax.Array:
    """float32. Each format is the first half of a wider one."""
    if bits.dtype == jnp.uint8:
        wide = lax.bitcast_convert_type(bits.astype(jnp.uint16) << 8, jnp.float16)
        return wide.astype(jnp.float32)
    return lax.bitcast_convert_type(bits.astype(jnp.uint32) << 16, jnp.float32)

"""Rotary position embeddings."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np


@dataclasses.dataclass(frozen=True)
class LinearScaling:
    """Slows every rotation by `factor`."""

    factor: float

    def __call__(self, frequencies: np.ndarray) -> np.ndarray:
        return frequencies / self.factor


@dataclasses.dataclass(frozen=True)
class Llama3Scaling:
    """Slows the slow rotations by `factor`, keeps the fast ones, and blends those between.

    Slow is fewer than `low_freq_factor` turns in `original_max_positions` tokens, and fast is more
    than `high_freq_factor`.
    """

    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_max_positions: int

    def __call__(self, frequencies: np.ndarray) -> np.ndarray:
        turns = self.original_max_positions * frequencies / (2 * np.pi)
        band = self.high_freq_factor - self.low_freq_factor
        kept = np.clip((turns - self.low_freq_factor) / band, 0, 1)
        return frequencies * (kept + (1 - kept) / self.factor)


@dataclasses.dataclass(frozen=True)
class Rope:
    """Rotates element `i` of each head with element `i + dim / 2`, as Hugging Face models do."""

    theta: float = 10_000.0
    scaling: LinearScaling | Llama3Scaling | None = None

    def frequencies(self, dim: int) -> np.ndarray:
        """Radians per token, float32 `[dim / 2]`."""
        if dim % 2:
            raise ValueError(f"RoPE rotates pairs, so head_dim must be even; got {dim}.")
        frequencies = float(self.theta) ** -(np.arange(0, dim, 2) / dim)
        if self.scaling is not None:
            frequencies = self.scaling(frequencies)
        return frequencies.astype(np.float32)

    def __call__(self, x: jax.Array, positions: jax.Array) -> jax.Array:
        """Rotates `x`, `[..., heads, dim]`, to `positions`, `[...]`, in float32."""
        frequencies = np.expand_dims(self.frequencies(x.shape[-1]), tuple(range(x.ndim - 1)))
        angles = positions[..., None, None].astype(jnp.float32) * frequencies
        cos, sin = jnp.cos(angles), jnp.sin(angles)
        first, second = jnp.split(x.astype(jnp.float32), 2, axis=-1)
        rotated = [first * cos - second * sin, second * cos + first * sin]
        return jnp.concatenate(rotated, axis=-1).astype(x.dtype)

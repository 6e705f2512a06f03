"""Rotary position embeddings."""

import dataclasses
import math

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
class ProportionalScaling:
    """Gemma 4's: only the fastest `fraction` of the pairs rotate, and `factor` slows those."""

    fraction: float
    factor: float = 1.0

    def __call__(self, frequencies: np.ndarray) -> np.ndarray:
        rotating = np.arange(len(frequencies)) < int(self.fraction * len(frequencies))
        return np.where(rotating, frequencies / self.factor, 0)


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
class YarnScaling:
    """YaRN: slows the slow rotations by `factor`, and lengthens the rotated vectors.

    Slow is fewer than `beta_slow` turns in `original_max_positions` tokens, and fast is more than
    `beta_fast`. The options have the names and meanings of transformers' `rope_parameters`.

    Attributes:
        truncate: Whether the blend between slow and fast starts and ends at whole pairs.
        attention_factor: The lengthening; by default it follows from `factor`.
        mscale: With `mscale_all_dim`, DeepSeek's way to give the lengthening.
        mscale_all_dim: Also raises the scale of `LatentAttention`'s logits.
    """

    factor: float
    original_max_positions: int
    _: dataclasses.KW_ONLY
    beta_fast: float = 32
    beta_slow: float = 1
    truncate: bool = True
    attention_factor: float | None = None
    mscale: float | None = None
    mscale_all_dim: float | None = None

    def __call__(self, frequencies: np.ndarray, theta: float) -> np.ndarray:
        pairs = len(frequencies)
        first, last = (
            pairs * math.log(self.original_max_positions / (2 * math.pi * turns), theta)
            for turns in (self.beta_fast, self.beta_slow)
        )
        if self.truncate:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, 2 * pairs - 1)
        slowed = np.clip((np.arange(pairs) - first) / (last - first or 1e-3), 0, 1)
        return frequencies * (1 - slowed + slowed / self.factor)

    def gain(self, weight: float) -> float:
        """YaRN's correction for the flatter softmax of a longer context."""
        return 1 + 0.1 * weight * math.log(max(self.factor, 1))

    @property
    def amplitude(self) -> float:
        """What the rotated vectors are multiplied by."""
        if self.attention_factor is not None:
            return self.attention_factor
        if self.mscale and self.mscale_all_dim:
            return self.gain(self.mscale) / self.gain(self.mscale_all_dim)
        return self.gain(1)


@dataclasses.dataclass(frozen=True)
class Rope:
    """Rotates element `i` of each head with element `i + dim / 2`, as most Hugging Face models do.

    With `interleaved`, as in DeepSeek's, it rotates `2i` with `2i + 1`. The result has the pairs'
    first elements and then their second ones either way, which no dot product can tell.

    With `dim`, as in Qwen3.5, that many of a head's first elements are rotated as if they were all
    of it, and the others are left alone.
    """

    theta: float = 10_000.0
    scaling: LinearScaling | Llama3Scaling | ProportionalScaling | YarnScaling | None = None
    interleaved: bool = False
    dim: int | None = None

    def frequencies(self, dim: int) -> np.ndarray:
        """Radians per token, float32 `[dim / 2]`."""
        if dim % 2:
            raise ValueError(f"RoPE rotates pairs, so head_dim must be even; got {dim}.")
        frequencies = float(self.theta) ** -(np.arange(0, dim, 2) / dim)
        if isinstance(self.scaling, YarnScaling):
            frequencies = self.scaling(frequencies, self.theta)
        elif self.scaling is not None:
            frequencies = self.scaling(frequencies)
        return frequencies.astype(np.float32)

    def __call__(self, x: jax.Array, positions: jax.Array) -> jax.Array:
        """Rotates `x`, `[..., heads, dim]`, to `positions`, `[...]`, in float32."""
        if self.dim in (None, x.shape[-1]):
            return self._rotate(x, positions)
        if not 0 < (self.dim or 0) < x.shape[-1]:
            raise ValueError(f"dim={self.dim} must be from 2 to the heads' size, {x.shape[-1]}.")
        return jnp.concatenate(
            [self._rotate(x[..., : self.dim], positions), x[..., self.dim :]], -1
        )

    def _rotate(self, x: jax.Array, positions: jax.Array) -> jax.Array:
        frequencies = np.expand_dims(self.frequencies(x.shape[-1]), tuple(range(x.ndim - 1)))
        angles = positions[..., None, None].astype(jnp.float32) * frequencies
        cos, sin = jnp.cos(angles), jnp.sin(angles)
        if isinstance(self.scaling, YarnScaling):
            cos, sin = cos * self.scaling.amplitude, sin * self.scaling.amplitude
        wide = x.astype(jnp.float32)
        first, second = (
            (wide[..., ::2], wide[..., 1::2]) if self.interleaved else jnp.split(wide, 2, axis=-1)
        )
        rotated = [first * cos - second * sin, second * cos + first * sin]
        return jnp.concatenate(rotated, axis=-1).astype(x.dtype)

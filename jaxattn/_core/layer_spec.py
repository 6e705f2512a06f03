"""What one layer stores for each token. Static and hashable."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxattn._core import checks
from jaxattn._core.formats import FORMATS, PlaneSpec

_OWN_ROLES = "key", "value", "key_scale", "value_scale"


@dataclasses.dataclass(frozen=True)
class LayerSpec:
    """One attention layer's keys and values.

    Attributes:
        window: Each query sees this many keys, its own included. `None` is no limit.
        v_dim: The values' head size; by default the keys'.
        extra: Planes beyond keys, values and their scales, such as index keys.
        chunk: Each query sees only the keys of its own chunk of this many positions (Llama 4).
        latent: Only keys are stored, and a value is its key's first `v_dim` channels (MLA).
        cross: The keys and values are an encoder's: written once, and all seen by every query.
        k_scale, v_scale: An fp8 or NVFP4 cache stores `x / scale`. One number, or one for each KV
            head; see `ja.calibrated`.
        heads: The number of query heads, for a sparse algorithm that stores queries.
    """

    kv_heads: int
    head_dim: int
    window: int | None = None
    v_dim: int | None = None
    extra: Sequence[PlaneSpec] = ()
    _: dataclasses.KW_ONLY
    chunk: int | None = None
    latent: bool = False
    cross: bool = False
    k_scale: float | Sequence[float] = 1.0
    v_scale: float | Sequence[float] = 1.0
    heads: int | None = None

    def __post_init__(self) -> None:
        optional = "window", "v_dim", "chunk", "heads"
        checks.normalise_counts(self, "kv_heads", "head_dim", optional=optional)
        if (self.heads or 0) % self.kv_heads:
            raise ValueError(f"heads={self.heads} must be a multiple of kv_heads={self.kv_heads}.")
        for name in "latent", "cross":
            if not isinstance(flag := getattr(self, name), bool | np.bool_):
                raise TypeError(f"{name} must be True or False, got {flag!r}.")
            object.__setattr__(self, name, bool(flag))
        for name in "k_scale", "v_scale":
            object.__setattr__(self, name, _checked_scale(name, getattr(self, name), self.kv_heads))
        object.__setattr__(self, "extra", tuple(map(_checked_plane, self.extra)))
        roles = [*_OWN_ROLES, *(plane.role for plane in self.extra)]
        if len(set(roles)) < len(roles):
            raise ValueError(f"extra repeats a role among {roles}. Give each plane its own.")
        if self.cross and (self.window or self.chunk):
            raise ValueError("A cross layer sees every key. Leave out its window and chunk.")
        if self.latent and (self.v_dim or 0) > self.head_dim:
            raise ValueError(
                f"v_dim={self.v_dim} is more than head_dim={self.head_dim}, but a latent layer's "
                "value is part of its key. Pass the latent and RoPE sizes together as head_dim."
            )
        if self.latent and self.v_scale not in (1.0, self.k_scale):
            raise ValueError("A latent layer's values have its k_scale. Leave v_scale out.")

    def planes(self, dtype: np.dtype, kv_dtype: np.dtype | None = None) -> tuple[PlaneSpec, ...]:
        """Every plane, as a cache with these dtypes stores it. The extra ones come last."""
        dims = {"key": self.head_dim}
        if not self.latent:
            dims["value"] = self.v_dim or self.head_dim
        plain = (PlaneSpec(role, self.kv_heads, dim, dtype) for role, dim in dims.items())
        by_part = zip(*map(FORMATS[kv_dtype].planes, plain), strict=True)
        return (
            *(plane for planes in by_part for plane in planes),
            *(p._replace(dtype=dtype) if p.dtype is None else p for p in self.extra),
        )

    def scales(self) -> np.ndarray:
        """float32 `[2, kv_heads]`: what an fp8 cache's keys and values are multiplied by."""
        pair = self.k_scale, self.k_scale if self.latent else self.v_scale
        return np.array([np.broadcast_to(scale, self.kv_heads) for scale in pair], np.float32)


def _checked_scale(name: str, scale: Any, kv_heads: int) -> float | tuple[float, ...]:
    """One number if all heads have the same, so that equal layers compare equal."""
    if not checks.known(*jax.tree.leaves(scale)):
        raise TypeError(f"{name} must be static. Make the LayerSpec outside jit.")
    values = np.asarray(scale)
    if not any(jnp.issubdtype(values.dtype, kind) for kind in (jnp.floating, jnp.integer)):
        raise TypeError(f"{name} must be a number, or one for each KV head, got {scale!r}.")
    if values.shape not in ((), (kv_heads,)):
        raise ValueError(
            f"{name} has shape {values.shape}. Pass one number, or kv_heads={kv_heads} of them."
        )
    numbers, limits = values.astype(np.float64).ravel().tolist(), np.finfo(np.float32)
    if not all(float(limits.tiny) <= number <= float(limits.max) for number in numbers):
        raise ValueError(f"{name} must be positive and finite in float32, got {scale}.")
    return numbers[0] if len(set(numbers)) == 1 else tuple(numbers)


def _checked_plane(plane: PlaneSpec) -> PlaneSpec:
    if not isinstance(plane, PlaneSpec) or not isinstance(plane.role, str):
        raise TypeError(f"extra must be a list of ja.PlaneSpec(role, heads, dim), got {plane!r}.")
    heads, dim, tokens = (
        checks.count(f"{name} of {plane.role!r}", getattr(plane, name))
        for name in ("heads", "dim", "tokens")
    )
    dtype = None if plane.dtype is None else jnp.dtype(plane.dtype)
    if dtype is not None and dtype != jax.dtypes.canonicalize_dtype(dtype):
        raise TypeError(f"dtype of {plane.role!r} is {dtype}, which needs jax_enable_x64.")
    return PlaneSpec(plane.role, heads, dim, dtype, tokens)

"""Pages of 8-bit keys and values."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxattn._core import checks

FP8, INT8 = jnp.dtype(jnp.float8_e4m3fn), jnp.dtype(jnp.int8)
_LARGEST = {FP8: 448.0, INT8: 127.0}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Quantized:
    """8-bit pages, to pass as `k_pages` and `v_pages`. They stand for `values * scale`.

    Attributes:
        values: `[pages, kv_heads, page_size, dim]` of float8_e4m3fn or int8. uint8 means the bits
            of float8_e4m3fn, which XLA updates in place on the CPU too.
        scale: float32. For fp8 it is given, and positive: `[kv_heads]`, or one number. For int8,
            `append_pages` computes one per token: `[pages, kv_heads, page_size, 1]`.
    """

    values: jax.Array
    scale: Any = 1.0

    @classmethod
    def zeros(cls, shape: tuple[int, int, int, int], dtype: Any, scale: Any = None) -> "Quantized":
        """Empty pages of float8_e4m3fn, with a `scale` of 1 unless one is given, or of int8."""
        if jnp.dtype(dtype) not in _LARGEST:
            raise TypeError(f"dtype must be float8_e4m3fn or int8, got {jnp.dtype(dtype)}.")
        if jnp.dtype(dtype) == FP8:
            pages = cls(jnp.zeros(shape, jnp.uint8), 1.0 if scale is None else scale)
            return checked_pages("pages", pages)
        if scale is not None:
            raise ValueError("int8 pages compute their own scales. Leave scale out.")
        return cls(jnp.zeros(shape, INT8), jnp.zeros((*shape[:3], 1), jnp.float32))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    @property
    def dtype(self) -> np.dtype:
        """float8_e4m3fn or int8."""
        return INT8 if self.values.dtype == INT8 else FP8

    def encode(self, x: jax.Array) -> "Quantized":
        """Rows `[tokens, kv_heads, dim]` as these pages store them. Large values saturate."""
        x, largest = x.astype(jnp.float32), _LARGEST[self.dtype]
        if self.dtype == FP8:
            stored = jnp.clip(x / self.scale[None, :, None], -largest, largest).astype(FP8)
            return Quantized(lax.bitcast_convert_type(stored, self.values.dtype), self.scale)
        scale = jnp.abs(x).max(axis=-1, keepdims=True) * (1 / largest)
        stored = jnp.clip(jnp.round(x / jnp.where(scale == 0, 1.0, scale)), -largest, largest)
        return Quantized(stored.astype(INT8), scale)

    def decode(self) -> jax.Array:
        """float32, in the shape of `values`."""
        scale = self.scale if self.dtype == INT8 else self.scale[None, :, None, None]
        return lax.bitcast_convert_type(self.values, self.dtype).astype(jnp.float32) * scale


Plane = jax.Array | Quantized


def checked_pages(name: str, pages: Any) -> Any:
    """Pages of either kind; if fp8, with a scale for each head."""
    axes = "pages, kv_heads, page_size, dim"
    if not isinstance(pages, Quantized):
        checks.array(name, pages, axes)
        if pages.dtype.itemsize == 1:
            raise TypeError(
                f"{name} must be float32, bfloat16 or float16, got {pages.dtype}. Pass 8-bit pages "
                "with their scale, as ja.Quantized(values, scale)."
            )
        checks.float_dtype(name, pages.dtype)
        return pages
    values, scale = pages.values, pages.scale
    checks.array(f"{name}.values", values, axes)
    if values.dtype not in (FP8, INT8, jnp.uint8):
        raise TypeError(f"{name}.values must be float8_e4m3fn or int8, got {values.dtype}.")
    if pages.dtype == INT8:
        checks.array(f"{name}.scale", scale, "pages, kv_heads, page_size, 1")
        checks.same_shape(f"{name}.scale", scale, (*values.shape[:3], 1), "one for each token")
        checks.same_dtype(f"{name}.scale", scale, "a scale", jnp.dtype(jnp.float32))
        return pages
    if checks.known(scale) and not (np.isfinite(scale) & (np.asarray(scale) > 0)).all():
        raise ValueError(f"{name}.scale must be positive and finite, got {scale}.")
    if np.ndim(scale) == 0:
        scale = jnp.full(values.shape[1], scale, jnp.float32)
    return Quantized(values, checks.per_head(f"{name}.scale", scale, values.shape[1], "kv_heads"))

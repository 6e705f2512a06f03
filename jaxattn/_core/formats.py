"""How keys and values are stored in pages: plain, fp8, int8 or NVFP4."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from jaxattn._core import checks, nvfp4

FP8, INT8 = jnp.dtype(jnp.float8_e4m3fn), jnp.dtype(jnp.int8)
FP4 = jnp.dtype(jnp.float4_e2m1fn)
_BITS, _SCALE = jnp.dtype(jnp.uint8), jnp.dtype(jnp.float32)
NARROW = "float8_e4m3fn or int8, or float4_e2m1fn"
_AXES = "pages, kv_heads, page_size, dim"


class PlaneSpec(NamedTuple):
    """An array of `[heads, dim]` that a layer stores for each token, under the name `role`.

    A page is all its planes together: they are shared, copied, offloaded and freed as one.
    `dtype` is by default the cache's. A sparse algorithm's plane may have one row for every
    `tokens` tokens, a divisor of the page size.
    """

    role: str
    heads: int
    dim: int
    dtype: Any = None
    tokens: int = 1

    def page_shape(self, page_size: int) -> tuple[int, ...]:
        return self.heads, page_size // self.tokens, self.dim


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Quantized:
    """8-bit or 4-bit pages, to pass as `k_pages` and `v_pages`. They stand for `values * scale`.

    Attributes:
        values: `[pages, kv_heads, page_size, dim]` of float8_e4m3fn or int8. uint8 means the bits
            of float8_e4m3fn, which XLA updates in place on the CPU too.
        scale: float32. For fp8 it is given, and positive: `[kv_heads]`, or one number. For int8,
            `append_pages` computes one per token: `[pages, kv_heads, page_size, 1]`.
        block_scales: Makes the pages NVFP4. uint8 `[pages, kv_heads, page_size, dim / 16]`: the
            bits of one more factor, in float8_e4m3fn, for each 16 channels. `values` is then uint8
            with `dim / 2` columns, each two float4_e2m1fn, the earlier in the low bits. `scale` is
            as for fp8.
    """

    values: jax.Array
    scale: Any = 1.0
    block_scales: jax.Array | None = None

    @classmethod
    def zeros(
        cls, shape: tuple[int, int, int, int], dtype: DTypeLike, scale: Any = None
    ) -> "Quantized":
        """Empty pages of int8, or of float8_e4m3fn or float4_e2m1fn with a `scale`, or 1."""
        if jnp.dtype(dtype) in (FP8, FP4):
            if len(shape) != 4:
                raise ValueError(f"shape must be [{_AXES}], got {shape}.")
            form, plain = FORMATS[jnp.dtype(dtype)], PlaneSpec("pages", shape[1], shape[3])
            parts = [jnp.zeros((*shape[:3], part.dim), _BITS) for part in form.planes(plain)]
            return cast(
                Quantized, checked_pages("pages", form.join(parts, 1.0 if scale is None else scale))
            )
        if jnp.dtype(dtype) != INT8:
            raise TypeError(f"dtype must be {NARROW}, got {jnp.dtype(dtype)}.")
        if scale is not None:
            raise ValueError("int8 pages compute their own scales. Leave scale out.")
        return cls(jnp.zeros(shape, INT8), jnp.zeros((*shape[:3], 1), _SCALE))

    @property
    def shape(self) -> tuple[int, ...]:
        """With the full head size."""
        shape = self.values.shape
        return shape if self.block_scales is None else (*shape[:-1], 2 * shape[-1])

    @property
    def dtype(self) -> np.dtype:
        """float8_e4m3fn, int8 or float4_e2m1fn."""
        return _stood_for("values", self.values.dtype) if self.block_scales is None else FP4

    def encode(self, x: jax.Array) -> "Quantized":
        """Rows `[tokens, kv_heads, dim]` as these pages store them. Large values saturate."""
        return format_of(self).encode(self, x)

    def decode(self) -> jax.Array:
        """float32, of this `shape`."""
        return format_of(self).decode(self)


Plane = jax.Array | Quantized
Planes = tuple[Plane, Plane | None]  # Keys, and values unless the keys begin with them.
P = TypeVar("P")


class PageFormat(Protocol[P]):
    """One way to store a plane of type `P`. Its *parts* are its arrays that lie in pages."""

    feature: str | None = None  # What a backend must list to be given such pages.
    suffixes: tuple[str, ...] = ("",)  # The role of each part is the plane's, with this after it.
    head_scaled: bool = False  # There is also a `scale` for each KV head, which the user gives.
    largest: float | None = None  # The largest magnitude that it then holds, at a scale of 1.
    nan_in: str | None = None  # If no part is of a float type, the suffix of one with fp8's bits.
    for_cross: bool = True  # Whether a cache stores its cross layers so too.

    def planes(self, plain: PlaneSpec) -> tuple[PlaneSpec, ...]:
        """Its parts, for a plane that would be `plain` if it were stored as it comes."""

    def parts(self, plane: P) -> tuple[jax.Array, ...]: ...

    def join(self, parts: Sequence[jax.Array], head_scale: Any) -> P: ...

    def encode(self, plane: P, rows: jax.Array) -> P:
        """`[tokens, kv_heads, dim]` as `plane` would store them."""

    def decode(self, plane: P) -> jax.Array: ...

    def checked(self, name: str, plane: P) -> P:
        """A user's pages, in their one normal form."""


class _Plain(PageFormat[jax.Array]):
    def planes(self, plain: PlaneSpec) -> tuple[PlaneSpec, ...]:
        return (plain,)

    def parts(self, plane: jax.Array) -> tuple[jax.Array, ...]:
        return (plane,)

    def join(self, parts: Sequence[jax.Array], head_scale: jax.Array | None) -> jax.Array:
        return parts[0]

    def encode(self, plane: jax.Array, rows: jax.Array) -> jax.Array:
        return rows

    def decode(self, plane: jax.Array) -> jax.Array:
        return plane

    def checked(self, name: str, plane: jax.Array) -> jax.Array:
        checks.array(name, plane, _AXES)
        if plane.dtype.itemsize == 1:
            raise TypeError(
                f"{name} must be float32, bfloat16 or float16, got {plane.dtype}. Pass 8-bit pages "
                "with their scale, as ja.Quantized(values, scale)."
            )
        checks.float_dtype(name, plane.dtype)
        return plane


class _Fp8(PageFormat[Quantized]):
    feature, head_scaled, largest, nan_in = "fp8", True, 448.0, ""

    def planes(self, plain: PlaneSpec) -> tuple[PlaneSpec, ...]:
        # On the CPU, a donated scatter into an fp8 array would copy it.
        return (plain._replace(dtype=_BITS),)

    def parts(self, plane: Quantized) -> tuple[jax.Array, ...]:
        return (plane.values,)

    def join(self, parts: Sequence[jax.Array], head_scale: jax.Array | None) -> Quantized:
        return Quantized(parts[0], head_scale)

    def encode(self, plane: Quantized, rows: jax.Array) -> Quantized:
        stored = jnp.clip(rows.astype(_SCALE) / plane.scale[None, :, None], -448.0, 448.0)
        bits = lax.bitcast_convert_type(stored.astype(FP8), plane.values.dtype)
        return Quantized(bits, plane.scale)

    def decode(self, plane: Quantized) -> jax.Array:
        scale = plane.scale[None, :, None, None]
        return lax.bitcast_convert_type(plane.values, FP8).astype(_SCALE) * scale

    def checked(self, name: str, plane: Quantized) -> Quantized:
        name, scale, heads = f"{name}.scale", plane.scale, plane.shape[1]
        if checks.known(scale) and not (np.isfinite(scale) & (np.asarray(scale) > 0)).all():
            raise ValueError(f"{name} must be positive and finite, got {scale}.")
        scale = scale if np.ndim(scale) else jnp.full(heads, scale, _SCALE)
        return dataclasses.replace(plane, scale=checks.per_head(name, scale, heads, "kv_heads"))


class _Int8(PageFormat[Quantized]):
    feature, suffixes = "int8", ("", "_scale")

    def planes(self, plain: PlaneSpec) -> tuple[PlaneSpec, ...]:
        return plain._replace(dtype=INT8), PlaneSpec(f"{plain.role}_scale", plain.heads, 1, _SCALE)

    def parts(self, plane: Quantized) -> tuple[jax.Array, ...]:
        return plane.values, plane.scale

    def join(self, parts: Sequence[jax.Array], head_scale: jax.Array | None) -> Quantized:
        return Quantized(*parts)

    def encode(self, plane: Quantized, rows: jax.Array) -> Quantized:
        rows = rows.astype(_SCALE)
        scale = jnp.abs(rows).max(axis=-1, keepdims=True) * (1 / 127)
        stored = jnp.clip(jnp.round(rows / jnp.where(scale == 0, 1.0, scale)), -127.0, 127.0)
        return Quantized(stored.astype(INT8), scale)

    def decode(self, plane: Quantized) -> jax.Array:
        return jnp.asarray(plane.values).astype(_SCALE) * plane.scale

    def checked(self, name: str, plane: Quantized) -> Quantized:
        checks.array(f"{name}.scale", plane.scale, "pages, kv_heads, page_size, 1")
        checks.same_shape(f"{name}.scale", plane.scale, (*plane.shape[:3], 1), "one for each token")
        checks.same_dtype(f"{name}.scale", plane.scale, "a scale", _SCALE)
        return plane


class _Nvfp4(_Fp8):
    feature, suffixes, nan_in, for_cross = "nvfp4", ("", "_scale"), "_scale", False
    largest = nvfp4.LARGEST * nvfp4.LARGEST_SCALE

    def planes(self, plain: PlaneSpec) -> tuple[PlaneSpec, ...]:
        role, heads, dim = plain[:3]
        if dim % nvfp4.BLOCK:
            raise ValueError(
                f"float4_e2m1fn needs a head size that is a multiple of {nvfp4.BLOCK}, not {dim}. "
                "Use float8_e4m3fn or int8."
            )
        scales = PlaneSpec(f"{role}_scale", heads, dim // nvfp4.BLOCK, _BITS)
        return PlaneSpec(role, heads, dim // 2, _BITS), scales

    def parts(self, plane: Quantized) -> tuple[jax.Array, ...]:
        assert plane.block_scales is not None
        return plane.values, plane.block_scales

    def join(self, parts: Sequence[jax.Array], head_scale: jax.Array | None) -> Quantized:
        return Quantized(parts[0], head_scale, parts[1])

    def encode(self, plane: Quantized, rows: jax.Array) -> Quantized:
        return self.join(nvfp4.encode(rows, plane.scale[None, :, None]), plane.scale)

    def decode(self, plane: Quantized) -> jax.Array:
        return nvfp4.decode(*map(jnp.asarray, self.parts(plane))) * plane.scale[None, :, None, None]

    def checked(self, name: str, plane: Quantized) -> Quantized:
        specs = self.planes(PlaneSpec(name, plane.shape[1], plane.shape[3]))
        for field, part, spec in zip(
            ("values", "block_scales"), self.parts(plane), specs, strict=True
        ):
            checks.array(f"{name}.{field}", part, _AXES)
            checks.same_shape(
                f"{name}.{field}", part, (*plane.shape[:3], spec.dim), "one for 16 channels"
            )
            checks.same_dtype(f"{name}.{field}", part, "NVFP4's bits", _BITS)
        return super().checked(name, plane)


FORMATS: dict[np.dtype | None, PageFormat[Any]] = {
    None: _Plain(),
    FP8: _Fp8(),
    INT8: _Int8(),
    FP4: _Nvfp4(),
}


def nan_bits(kv_dtype: np.dtype | None) -> dict[str, int]:
    """By role, what makes a key NaN where NaN in every plane of floats would not."""
    suffix = FORMATS[kv_dtype].nan_in
    return {} if suffix is None else {f"key{suffix}": 0x7F}


def kv_dtype_of(plane: Plane) -> np.dtype | None:
    """Its key in `FORMATS`."""
    return plane.dtype if isinstance(plane, Quantized) else None


def format_of(plane: Plane) -> PageFormat[Any]:
    return FORMATS[kv_dtype_of(plane)]


def checked_pages(name: str, pages: Plane) -> Plane:
    if isinstance(pages, Quantized):
        checks.array(f"{name}.values", pages.values, _AXES)
        _stood_for(f"{name}.values", pages.values.dtype)
    return format_of(pages).checked(name, pages)


def head_scale(plane: Plane) -> jax.Array | None:
    return plane.scale if isinstance(plane, Quantized) and format_of(plane).head_scaled else None


def with_head_scale(plane: Plane, scale: jax.Array) -> Plane:
    """The same pages with another scale for each head, if their format has one."""
    return format_of(plane).join(format_of(plane).parts(plane), scale)


def by_page(fn: Callable[..., jax.Array], plane: Plane, *others: Plane) -> Plane:
    """Applies `fn` to each part of a plane, and its like in `others`."""
    own = format_of(plane)
    return own.join(list(map(fn, *map(own.parts, (plane, *others)))), head_scale(plane))


def read(plane: Plane, take: Callable[[jax.Array], jax.Array], dtype: DTypeLike) -> jax.Array:
    """The pages that `take` picks from a plane, as numbers of `dtype`."""
    return format_of(plane).decode(by_page(take, plane)).astype(dtype)


def _stood_for(name: str, stored: np.dtype) -> np.dtype:
    if stored not in (FP8, _BITS, INT8):
        raise TypeError(
            f"{name} must be float8_e4m3fn or int8, got {stored}. For NVFP4, pass uint8 and "
            "block_scales."
        )
    return FP8 if stored == _BITS else stored

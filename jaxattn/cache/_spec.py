"""What a cache holds, and how that divides into pools and arrays. Static and hashable."""

import bisect
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxattn import _checks
from jaxattn._checks import MAX_SEQ_LEN
from jaxattn._errors import Unsupported


class PlaneSpec(NamedTuple):
    """An array of `[heads, dim]` that a layer stores for each token, under the name `role`.

    A page is all its planes together: they are shared, copied, offloaded and freed as one.
    `dtype` is by default the cache's.
    """

    role: str
    heads: int
    dim: int
    dtype: Any = None


@dataclasses.dataclass(frozen=True)
class LayerSpec:
    """One attention layer's keys and values.

    Attributes:
        window: Each query sees this many keys, its own included. `None` is no limit.
        v_dim: The values' head size; by default the keys'.
        extra: Planes beyond key and value, such as scales or index keys.
    """

    kv_heads: int
    head_dim: int
    window: int | None = None
    v_dim: int | None = None
    extra: Sequence[PlaneSpec] = ()

    def __post_init__(self) -> None:
        _normalise_counts(self, "kv_heads", "head_dim", optional=("window", "v_dim"))
        object.__setattr__(self, "extra", tuple(map(_checked_plane, self.extra)))
        roles = ["key", "value", *(plane.role for plane in self.extra)]
        if len(set(roles)) < len(roles):
            raise ValueError(f"extra repeats a role among {roles}. Give each plane its own.")

    def planes(self, dtype: np.dtype) -> tuple[PlaneSpec, ...]:
        """Every plane, in a cache of `dtype`."""
        return (
            PlaneSpec("key", self.kv_heads, self.head_dim, dtype),
            PlaneSpec("value", self.kv_heads, self.v_dim or self.head_dim, dtype),
            *(p._replace(dtype=dtype) if p.dtype is None else p for p in self.extra),
        )


@dataclasses.dataclass(frozen=True)
class PoolSpec:
    """Layers that share a page table, because they need the same tokens.

    Attributes:
        window: The layers' effective window; `max_seq_len` if they have none.
        pages: How many pages each layer has.
        page_bytes: The size of one page, over all these layers.
    """

    window: int
    layers: tuple[int, ...]
    pages: int
    page_bytes: int


@dataclasses.dataclass(frozen=True)
class Stack:
    """Layers of one pool with equal planes. They share arrays, one layer after another."""

    pool: int
    layers: tuple[int, ...]
    planes: tuple[PlaneSpec, ...]
    window: int | None  # None if it never hides a key.


@dataclasses.dataclass(frozen=True)
class CacheSpec:
    """Describes a KV cache.

    Attributes:
        layers: One `LayerSpec` per attention layer.
        page_size: Tokens in a page.
        max_seq_len: The most tokens in one sequence.
        max_seqs: The most sequences at once.
        max_tokens: Capacity, over all sequences. By default, `max_seqs` full sequences.
        max_bytes: Capacity as the size of the pages, in place of `max_tokens`.
        max_step_tokens: The most new tokens in one step.
        max_rollback: Tokens that a window pool keeps behind its window.
        dtype: float32, bfloat16 or float16.
        sparse: Must be `None`: no sparse algorithm is implemented.
    """

    layers: Sequence[LayerSpec]
    _: dataclasses.KW_ONLY
    page_size: int = 16
    max_seq_len: int
    max_seqs: int = 64
    max_tokens: int | None = None
    max_bytes: int | None = None
    max_step_tokens: int = 2048
    max_rollback: int = 0
    dtype: Any = jnp.bfloat16
    sparse: None = None

    def __post_init__(self) -> None:
        layers = tuple(self.layers) if not isinstance(self.layers, LayerSpec) else ()
        if not layers or not all(isinstance(layer, LayerSpec) for layer in layers):
            raise ValueError("layers must be a list with one ja.LayerSpec for each layer.")
        object.__setattr__(self, "layers", layers)
        object.__setattr__(self, "dtype", _checks.float_dtype("dtype", self.dtype))
        sizes = "page_size", "max_seq_len", "max_seqs", "max_step_tokens"
        _normalise_counts(self, *sizes, optional=("max_tokens", "max_bytes"))
        _normalise_counts(self, "max_rollback", least=0)
        if self.sparse is not None:
            raise Unsupported("sparse attention is not implemented. Leave sparse=None.")
        if self.max_tokens is not None and self.max_bytes is not None:
            raise ValueError("max_tokens and max_bytes both set the capacity. Pass only one.")
        if self.max_seq_len > MAX_SEQ_LEN:
            raise ValueError(f"max_seq_len={self.max_seq_len} is past the limit of {MAX_SEQ_LEN}.")
        if self.max_seqs * self.max_pages > _checks.INT32_MAX:
            raise ValueError(
                f"max_seqs={self.max_seqs} sequences of max_seq_len={self.max_seq_len} need a page "
                "table of more than 2**31 entries. Lower one of them, or raise page_size."
            )
        if any(pool.pages * len(pool.layers) >= _checks.INT32_MAX for pool in self.pools):
            raise ValueError("The cache would have more than 2**31 pages. Lower max_tokens.")

    def __str__(self) -> str:
        lines = [
            f"CacheSpec: {len(self.layers)} layers in {self.dtype}, {self.max_seqs} sequences of "
            f"up to {self.max_seq_len} tokens, {_readable(self.nbytes)}"
        ]
        for index, pool in enumerate(self.pools):
            reach = "full" if pool.window == self.max_seq_len else f"window {pool.window}"
            lines.append(
                f"  pool {index} ({reach}): {pool.pages} pages of {self.page_size} tokens, "
                f"{_readable(pool.pages * pool.page_bytes)}, layers {list(pool.layers)}"
            )
        return "\n".join(lines)

    def pages_for(self, tokens: Any) -> Any:
        """How many pages hold this many tokens, for an int or an array."""
        return (tokens + (self.page_size - 1)) // self.page_size

    def first_page(self, pool: PoolSpec, cached: Any, *, rollback: int | None = None) -> Any:
        """The first page that a sequence still needs in `pool`, once it has `cached` tokens."""
        if pool.window == self.max_seq_len:
            return cached * 0
        behind = pool.window - 1 + (self.max_rollback if rollback is None else rollback)
        return np.maximum(cached - behind, 0) // self.page_size

    @property
    def max_pages(self) -> int:
        """Pages in a sequence of `max_seq_len`: the width of a page table."""
        return self.pages_for(self.max_seq_len)

    @property
    def nbytes(self) -> int:
        """The size of all pages of a cache for a `CacheManager`."""
        return _total_bytes(self.pools)

    @functools.cached_property
    def pools(self) -> tuple[PoolSpec, ...]:
        """One pool per effective window, in the order of their first layers."""
        if self.max_tokens is not None:
            return self._pools_of(self.pages_for(self.max_tokens))
        if self.max_bytes is None:
            return self._pools_of(self.max_seqs * self.max_pages)
        least = _total_bytes(self._pools_of(1))
        if self.max_bytes < least:
            raise ValueError(f"max_bytes={self.max_bytes} holds no page. One takes {least} bytes.")
        sizes = range(1, self.max_bytes + 1)
        fit = bisect.bisect(sizes, self.max_bytes, key=lambda n: _total_bytes(self._pools_of(n)))
        return self._pools_of(fit)

    @functools.cached_property
    def stacks(self) -> tuple[Stack, ...]:
        """How the layers share arrays."""
        stacks = []
        for index, pool in enumerate(self.pools):
            window = pool.window if pool.window < self.max_seq_len else None
            planes = {i: self.layers[i].planes(self.dtype) for i in pool.layers}
            for kind in dict.fromkeys(planes.values()):
                layers = tuple(i for i in pool.layers if planes[i] == kind)
                stacks.append(Stack(index, layers, kind, window))
        return tuple(stacks)

    @functools.cached_property
    def buckets(self) -> tuple[int, ...]:
        """The sizes to which a manager pads a step's tokens."""
        doubling = (2**n for n in range(4, self.max_step_tokens.bit_length()))
        smaller = (size for size in (1, 4, *doubling) if size < self.max_step_tokens)
        return (*smaller, self.max_step_tokens)

    def _pools_of(self, full_pages: int) -> tuple[PoolSpec, ...]:
        windows = [min(layer.window or MAX_SEQ_LEN, self.max_seq_len) for layer in self.layers]
        pools = []
        for window in dict.fromkeys(windows):
            layers = tuple(i for i, other in enumerate(windows) if other == window)
            pages = full_pages
            if window < self.max_seq_len:
                held = self.max_seqs * (window + self.max_rollback + 2 * self.page_size)
                pages = min(pages, self.pages_for(held + self.max_step_tokens))
            planes = (plane for i in layers for plane in self.layers[i].planes(self.dtype))
            token_bytes = sum(plane.heads * plane.dim * plane.dtype.itemsize for plane in planes)
            pools.append(PoolSpec(window, layers, pages, token_bytes * self.page_size))
        return tuple(pools)


def _checked_plane(plane: PlaneSpec) -> PlaneSpec:
    if not isinstance(plane, PlaneSpec) or not isinstance(plane.role, str):
        raise TypeError(f"extra must be a list of ja.PlaneSpec(role, heads, dim), got {plane!r}.")
    sizes = (
        _checks.count(f"{name} of {plane.role!r}", getattr(plane, name))
        for name in ("heads", "dim")
    )
    dtype = None if plane.dtype is None else jnp.dtype(plane.dtype)
    if dtype is not None and dtype != jax.dtypes.canonicalize_dtype(dtype):
        raise TypeError(f"dtype of {plane.role!r} is {dtype}, which needs jax_enable_x64.")
    return PlaneSpec(plane.role, next(sizes), next(sizes), dtype)


def _readable(nbytes: int) -> str:
    power = min(max(nbytes.bit_length() - 1, 10) // 10, 4)
    return f"{nbytes} bytes ({nbytes / 1024**power:.1f} {' KMGT'[power]}iB)"


def _total_bytes(pools: Sequence[PoolSpec]) -> int:
    return sum(pool.pages * pool.page_bytes for pool in pools)


def _normalise_counts(
    spec: object, *required: str, optional: Sequence[str] = (), least: int = 1
) -> None:
    for name in (*required, *(name for name in optional if getattr(spec, name) is not None)):
        object.__setattr__(spec, name, _checks.count(name, getattr(spec, name), least=least))

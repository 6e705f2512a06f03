"""What a cache holds, and how that divides into pools and arrays. Static and hashable."""

import bisect
import contextlib
import dataclasses
import functools
import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxattn import _checks
from jaxattn._checks import MAX_SEQ_LEN
from jaxattn._layer_spec import FP8, INT8, LayerSpec, PlaneSpec, normalise_counts
from jaxattn.sparse import Config, Keeps, Params, StateSpec
from jaxattn.sparse._config import checked_params


@dataclasses.dataclass(frozen=True)
class PoolSpec:
    """Layers that share a page table, because they need the same tokens.

    Attributes:
        window: The layers' effective window; `max_seq_len` if they have none, and
            `max_encoder_len` for cross layers.
        pages: How many pages each layer has.
        page_bytes: The size of one page, over all these layers.
        cross: Whether it holds an encoder's tokens.
        sink_pages: How many of a sequence's first pages stay, although they are behind the window.
        prompt_budget: A longer prompt is compacted to this many keys once it has been read.
    """

    window: int
    layers: tuple[int, ...]
    pages: int
    page_bytes: int
    cross: bool = False
    sink_pages: int = 0
    prompt_budget: int | None = None

    def columns(self, end: int, gap: int) -> np.ndarray:
        """The table columns of a sequence that has given back `gap` of its `end` pages."""
        columns = np.arange(end - gap)
        columns[self.sink_pages :] += gap
        return columns


@dataclasses.dataclass(frozen=True)
class Stack:
    """Layers of one pool with equal planes and masks. They share arrays, layer after layer."""

    pool: int
    layers: tuple[int, ...]
    planes: tuple[PlaneSpec, ...]
    window: int | None  # None if it never hides a key.
    chunk: int | None  # Likewise.
    v_dim: int
    extra: tuple[PlaneSpec, ...]  # Those of `planes` that the `LayerSpec` added.
    latent: bool
    cross: bool
    sparse: Params | None
    sparse_planes: tuple[PlaneSpec, ...]  # The last of `planes`, which the algorithm writes.
    state: tuple[StateSpec, ...]  # What it keeps of each prompt; the shapes begin with the heads.


@dataclasses.dataclass(frozen=True)
class CacheSpec:
    """Describes a KV cache.

    Attributes:
        layers: One `LayerSpec` per attention layer.
        page_size: Tokens in a page.
        max_seq_len: The most tokens in one sequence.
        max_seqs: The most sequences at once.
        max_tokens: Capacity, over all sequences. By default, `max_seqs` full sequences.
        max_bytes: Capacity as `nbytes`, in place of `max_tokens`.
        max_step_tokens: The most new tokens in one step.
        max_rollback: Tokens that a window pool keeps behind its window.
        dtype: Of `q`, `k` and `v`: float32, bfloat16 or float16.
        kv_dtype: float8_e4m3fn or int8, to store keys and values in 8 bits.
        max_encoder_len: The most tokens in one encoder input. Cross layers need it.
        cross_kv_cache_fraction: The cross pool's share of `max_bytes` (half by default), or of the
            bytes that `max_tokens` tokens take in every pool.
        sparse: A config from `ja.sparse`, or its params. The spec keeps only the params.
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
    kv_dtype: Any = None
    max_encoder_len: int | None = None
    cross_kv_cache_fraction: float | None = None
    sparse: Any = None

    def __post_init__(self) -> None:
        layers = tuple(self.layers) if not isinstance(self.layers, LayerSpec) else ()
        if not layers or not all(isinstance(layer, LayerSpec) for layer in layers):
            raise ValueError("layers must be a list with one ja.LayerSpec for each layer.")
        object.__setattr__(self, "layers", layers)
        dtype, kv_dtype = _checked_dtypes(self.dtype, self.kv_dtype)
        object.__setattr__(self, "dtype", dtype)
        object.__setattr__(self, "kv_dtype", kv_dtype)
        if kv_dtype != FP8 and any((x.k_scale, x.v_scale) != (1, 1) for x in layers):
            raise ValueError(
                "k_scale and v_scale are for kv_dtype=jnp.float8_e4m3fn. Pass that, or leave them "
                "out: int8 works out its own."
            )
        sizes = "page_size", "max_seq_len", "max_seqs", "max_step_tokens"
        normalise_counts(self, *sizes, optional=("max_tokens", "max_bytes", "max_encoder_len"))
        normalise_counts(self, "max_rollback", least=0)
        if isinstance(self.sparse, dict):
            raise TypeError("sparse must be a config. Pass ja.sparse.from_dict(...).")
        sparse = self.sparse.lower() if isinstance(self.sparse, Config) else self.sparse
        object.__setattr__(self, "sparse", checked_params("sparse", sparse))
        if self.max_tokens is not None and self.max_bytes is not None:
            raise ValueError("max_tokens and max_bytes both set the capacity. Pass only one.")
        self._check_cross()
        for name in "max_seq_len", "max_encoder_len":
            if (longest := getattr(self, name) or 0) > MAX_SEQ_LEN:
                raise ValueError(f"{name}={longest} is past the limit of {MAX_SEQ_LEN}.")
            if self.max_seqs * self.pages_for(longest) > _checks.INT32_MAX:
                raise ValueError(
                    f"max_seqs={self.max_seqs} sequences of {name}={longest} need a page table of "
                    "more than 2**31 entries. Lower one of them, or raise page_size."
                )
        if len({pool.prompt_budget for pool in self.pools} - {None}) > 1:
            raise ValueError("sparse must give all the layers that evict the same prompt_budget.")
        if any(pool.pages * len(pool.layers) >= _checks.INT32_MAX for pool in self.pools):
            raise ValueError("The cache would have more than 2**31 pages. Lower max_tokens.")

    def __str__(self) -> str:
        stored = self.dtype if self.kv_dtype is None else self.kv_dtype
        lines = [
            f"CacheSpec: {len(self.layers)} layers in {stored}, {self.max_seqs} sequences of "
            f"up to {self.max_seq_len} tokens, {_readable(self.nbytes)}"
        ]
        for index, pool in enumerate(self.pools):
            reach = "full" if pool.window == self.max_seq_len else f"window {pool.window}"
            reach = f"cross, up to {pool.window}" if pool.cross else reach
            reach += f", {pool.sink_pages} sink page(s)" if pool.sink_pages else ""
            reach += f", prompts cut to {pool.prompt_budget}" if pool.prompt_budget else ""
            lines.append(
                f"  pool {index} ({reach}): {pool.pages} pages of {self.page_size} tokens, "
                f"{_readable(pool.pages * pool.page_bytes)}, layers {list(pool.layers)}"
            )
        return "\n".join(lines)

    def pages_for(self, tokens: Any) -> Any:
        """How many pages hold this many tokens, for an int or an array."""
        return (tokens + (self.page_size - 1)) // self.page_size

    def first_page(self, pool: PoolSpec, cached: Any, *, rollback: int | None = None) -> Any:
        """The first page past the sinks that a sequence of `cached` tokens needs in `pool`."""
        if pool.window == self.max_seq_len or pool.cross:
            return cached * 0
        behind = pool.window - 1 + (self.max_rollback if rollback is None else rollback)
        return np.maximum((cached - behind) // self.page_size, pool.sink_pages)

    def table_width(self, pool: PoolSpec) -> int:
        """Pages in the longest sequence that `pool` serves."""
        return self.pages_for(pool.window) if pool.cross else self.max_pages

    @property
    def max_pages(self) -> int:
        """Pages in a sequence of `max_seq_len`: the width of a self-attention page table."""
        return self.pages_for(self.max_seq_len)

    @property
    def nbytes(self) -> int:
        """The size of all pages of a cache for a `CacheManager`, and of any state for prompts."""
        return _total_bytes(self.pools) + self._state_bytes()

    @functools.cached_property
    def recomputable(self) -> bool:
        """Whether prefilling a sequence's tokens again gives the cache that decoding them gave."""
        evicts = any(pool.prompt_budget for pool in self.pools)
        return not evicts and all(
            stack.sparse.recomputable for stack in self.stacks if stack.sparse
        )

    @functools.cached_property
    def pools(self) -> tuple[PoolSpec, ...]:
        """One pool per effective window, in the order of their first layers; a cross pool last."""
        fraction, budget = self.cross_kv_cache_fraction, self.max_bytes
        if budget is None:
            own, cross = (
                self.pages_for(self.max_tokens or 0) or self.max_seqs * self.pages_for(longest)
                for longest in (self.max_seq_len, self.max_encoder_len or 0)
            )
            pools = self._self_pools(own) + self._cross_pools(cross)
            if fraction is None:
                return pools
            budget = _total_bytes(pools)
        given = f"max_bytes={budget}" if self.max_bytes else f"max_tokens={self.max_tokens}"
        if self.max_bytes:
            budget -= self._state_bytes()
        if not self.max_encoder_len:
            return _fit(self._self_pools, budget, given)
        cross = int(budget * (fraction or 0.5))
        given += f" with cross_kv_cache_fraction={fraction or 0.5}"
        return _fit(self._self_pools, budget - cross, given) + _fit(self._cross_pools, cross, given)

    @functools.cached_property
    def stacks(self) -> tuple[Stack, ...]:
        """How the layers share arrays."""
        members: dict[Stack, list[int]] = {}
        for index, pool in enumerate(self.pools):
            for i in pool.layers:
                members.setdefault(self._stack_for(i, index), []).append(i)
        return tuple(dataclasses.replace(s, layers=tuple(own)) for s, own in members.items())

    @functools.cached_property
    def buckets(self) -> tuple[int, ...]:
        """The sizes to which a manager pads a step's tokens."""
        return _buckets(self.max_step_tokens, 1, 4)

    @functools.cached_property
    def encoder_buckets(self) -> tuple[int, ...]:
        """The same for an encoder step. An input cannot be split, so the longest always fits."""
        return _buckets(max(self.max_step_tokens, self.max_encoder_len or 0))

    def _check_cross(self) -> None:
        crosses, fraction = [layer.cross for layer in self.layers], self.cross_kv_cache_fraction
        if all(crosses):
            raise ValueError("layers are all cross layers. Add the decoder's self-attention ones.")
        if any(crosses) and self.max_encoder_len is None:
            raise ValueError("Cross layers need max_encoder_len, the longest input. Pass it.")
        for name in "max_encoder_len", "cross_kv_cache_fraction":
            if not any(crosses) and getattr(self, name) is not None:
                raise ValueError(f"{name} needs a ja.LayerSpec(cross=True). Leave it out.")
        if fraction is None:
            return
        if not isinstance(fraction, numbers.Real) or not 0 < float(fraction) < 1:
            raise ValueError(f"cross_kv_cache_fraction must be between 0 and 1, got {fraction!r}.")
        if self.max_tokens is None and self.max_bytes is None:
            raise ValueError("cross_kv_cache_fraction splits max_bytes or max_tokens. Pass one.")
        object.__setattr__(self, "cross_kv_cache_fraction", float(fraction))

    def _reach(self, layer: LayerSpec) -> int:
        """The effective window."""
        return min(layer.window or MAX_SEQ_LEN, layer.chunk or MAX_SEQ_LEN, self.max_seq_len)

    def _params_for(self, index: int) -> Params | None:
        if self.sparse is None or self.layers[index].cross:
            return None
        return self.sparse.for_layer(index, self.layers[index], self)

    def _pool_for(self, index: int) -> PoolSpec:
        """The pool that a self-attention layer belongs in, with no layers or pages yet."""
        sparse, reach = self._params_for(index), self._reach(self.layers[index])
        keeps = Keeps() if sparse is None else sparse.keeps()
        if keeps.prompt_budget is not None and keeps.prompt_budget < self.max_seq_len:
            layer = self.layers[index]
            own = (*layer.extra, *sparse.planes(layer)) if sparse else ()
            if (
                keeps.window
                or reach < self.max_seq_len
                or {p.heads for p in own} - {layer.kv_heads}
            ):
                raise ValueError(
                    f"Each KV head of layer {index} would keep other keys of a prompt, which rules "
                    "out a window, and an extra plane with other heads. Raise prompt_budget to "
                    f"max_seq_len={self.max_seq_len}."
                )
            return PoolSpec(reach, (), 0, 0, prompt_budget=keeps.prompt_budget)
        if keeps.window is None or keeps.window + keeps.sinks >= reach:
            return PoolSpec(reach, (), 0, 0)
        return PoolSpec(keeps.window, (), 0, 0, sink_pages=self.pages_for(keeps.sinks))

    def _stack_for(self, index: int, pool: int) -> Stack:
        """The stack that a layer belongs in, with no layers yet."""
        layer, sparse = self.layers[index], self._params_for(index)
        chunk = layer.chunk if layer.chunk and layer.chunk < self.max_seq_len else None
        window = self._reach(layer) if self._reach(layer) < (chunk or self.max_seq_len) else None
        added = sparse.planes(layer) if sparse else ()
        stored = dataclasses.replace(layer, extra=(*layer.extra, *added))
        planes = stored.planes(self.dtype, self.kv_dtype)
        own = planes[: len(planes) - len(added)]
        for plane in planes:
            if self.page_size % plane.tokens or (plane.tokens > 1 and plane in own):
                raise ValueError(
                    f"Plane {plane.role!r} has tokens={plane.tokens}. That must divide page_size="
                    f"{self.page_size} in a sparse algorithm's plane, and be 1 in any other."
                )
        evicts = sparse is not None and self._pool_for(index).prompt_budget
        state = sparse.prompt_state(layer) if sparse and evicts else ()
        return Stack(
            pool=pool,
            layers=(),
            planes=planes,
            window=window,
            chunk=chunk,
            v_dim=layer.v_dim or layer.head_dim,
            extra=own[len(own) - len(layer.extra) :],
            latent=layer.latent,
            cross=layer.cross,
            sparse=sparse,
            sparse_planes=planes[len(own) :],
            state=tuple(
                StateSpec(role, (layer.kv_heads, *shape), jnp.dtype(dtype or self.dtype))
                for role, shape, dtype in state
            ),
        )

    def _self_pools(self, full_pages: int) -> tuple[PoolSpec, ...]:
        kinds = {i: self._pool_for(i) for i, layer in enumerate(self.layers) if not layer.cross}
        pools = []
        for kind in dict.fromkeys(kinds.values()):
            layers = tuple(i for i, other in kinds.items() if other == kind)
            pages, size = full_pages, self._page_bytes(layers)
            if kind.window < self.max_seq_len:
                held = kind.window + self.max_rollback + (kind.sink_pages + 2) * self.page_size
                pages = min(pages, self.pages_for(self.max_seqs * held + self.max_step_tokens))
            pools.append(dataclasses.replace(kind, layers=layers, pages=pages, page_bytes=size))
        return tuple(pools)

    def _cross_pools(self, pages: int) -> tuple[PoolSpec, ...]:
        if self.max_encoder_len is None:
            return ()
        layers = tuple(i for i, layer in enumerate(self.layers) if layer.cross)
        return (PoolSpec(self.max_encoder_len, layers, pages, self._page_bytes(layers), True),)

    def _page_bytes(self, layers: Sequence[int]) -> int:
        planes = (p for i in layers for p in self._stack_for(i, 0).planes)
        return sum(math.prod(p.page_shape(self.page_size)) * p.dtype.itemsize for p in planes)

    def _state_bytes(self) -> int:
        state = (s for i in range(len(self.layers)) for s in self._stack_for(i, 0).state)
        return self.max_seqs * sum(math.prod(s.shape) * s.dtype.itemsize for s in state)


def _buckets(most: int, *small: int) -> tuple[int, ...]:
    doubling = (2**n for n in range(4, most.bit_length()))
    return (*(size for size in (*small, *doubling) if size < most), most)


def _fit(
    make: Callable[[int], tuple[PoolSpec, ...]], budget: int, given: str
) -> tuple[PoolSpec, ...]:
    """The largest pools within `budget` bytes."""
    if budget < (least := _total_bytes(make(1))):
        raise ValueError(f"{given} holds no page. One takes {least} bytes, and {budget} are left.")
    return make(bisect.bisect(range(1, budget + 1), budget, key=lambda n: _total_bytes(make(n))))


def _checked_dtypes(dtype: Any, kv_dtype: Any) -> tuple[np.dtype, np.dtype | None]:
    if jnp.dtype(dtype).itemsize == 1:
        raise TypeError(
            f"dtype must be float32, bfloat16 or float16, as q, k and v are; got "
            f"{jnp.dtype(dtype)}. To store 8 bits, pass kv_dtype=jnp.float8_e4m3fn or jnp.int8."
        )
    dtype = _checks.float_dtype("dtype", dtype)
    with contextlib.suppress(TypeError):  # It names no dtype.
        if kv_dtype is None or jnp.dtype(kv_dtype) in (FP8, INT8):
            return dtype, None if kv_dtype is None else jnp.dtype(kv_dtype)
    raise TypeError(
        f"kv_dtype must be jnp.float8_e4m3fn or jnp.int8, got {kv_dtype!r}. Leave it out to store "
        "keys and values in dtype."
    )


def _readable(nbytes: int) -> str:
    power = min(max(nbytes.bit_length() - 1, 10) // 10, 4)
    return f"{nbytes} bytes ({nbytes / 1024**power:.1f} {' KMGT'[power]}iB)"


def _total_bytes(pools: Sequence[PoolSpec]) -> int:
    return sum(pool.pages * pool.page_bytes for pool in pools)

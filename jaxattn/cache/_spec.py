"""What a cache holds. Static and hashable."""

import contextlib
import dataclasses
import functools
import numbers
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxattn._core import checks
from jaxattn._core.checks import MAX_SEQ_LEN, normalise_counts
from jaxattn._core.formats import FORMATS
from jaxattn._core.layer_spec import LayerSpec
from jaxattn._core.recurrent_spec import RecurrentSpec
from jaxattn.cache._pools import PoolSpec, Stack, pools_of, stacks_of, state_bytes, total_bytes
from jaxattn.cache._state_pool import StateStack, state_stacks_of
from jaxattn.sparse import Config
from jaxattn.sparse._config import checked_params

_Layer = LayerSpec | RecurrentSpec


@dataclasses.dataclass(frozen=True)
class CacheSpec:
    """Describes a KV cache.

    Attributes:
        layers: One `LayerSpec` per attention layer, and one `RecurrentSpec` per recurrent one.
        page_size: Tokens in a page.
        max_seq_len: The most tokens in one sequence.
        max_seqs: The most sequences at once.
        max_tokens: Capacity, over all sequences. By default, `max_seqs` full sequences.
        max_bytes: Capacity as `nbytes`, in place of `max_tokens`.
        max_step_tokens: The most new tokens in one step.
        max_rollback: Tokens that a window pool keeps behind its window. Recurrent layers keep a
            state for each.
        dtype: Of `q`, `k` and `v`: float32, bfloat16 or float16.
        kv_dtype: float8_e4m3fn or int8, to store keys and values in 8 bits; or float4_e2m1fn, for
            NVFP4, which leaves cross layers as they are.
        max_encoder_len: The most tokens in one encoder input. Cross layers need it.
        cross_kv_cache_fraction: The cross pool's share of `max_bytes` (half by default), or of the
            bytes that `max_tokens` tokens take in every pool.
        sparse: A config from `ja.sparse`, or its params. The spec keeps only the params.
        snapshot_tokens: A manager keeps the recurrent layers' state at each multiple of this, for
            later prompts to resume from.
        max_snapshots: The most of those that stay on the device with no sequence using them. By
            default they may take as many bytes as the pages do.
    """

    layers: Sequence[Any]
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
    snapshot_tokens: int = 256
    max_snapshots: int | None = None

    def __post_init__(self) -> None:
        layers = tuple(self.layers) if not isinstance(self.layers, _Layer) else ()
        if not layers or not all(isinstance(layer, _Layer) for layer in layers):
            raise ValueError(
                "layers must be a list with one ja.LayerSpec or ja.RecurrentSpec for each layer."
            )
        object.__setattr__(self, "layers", layers)
        dtype, kv_dtype = _checked_dtypes(self.dtype, self.kv_dtype)
        object.__setattr__(self, "dtype", dtype)
        object.__setattr__(self, "kv_dtype", kv_dtype)
        scaled = [
            x for x in layers if isinstance(x, LayerSpec) and (x.k_scale, x.v_scale) != (1, 1)
        ]
        if scaled and not FORMATS[kv_dtype].head_scaled:
            raise ValueError(
                "k_scale and v_scale are for kv_dtype=jnp.float8_e4m3fn or jnp.float4_e2m1fn. Pass "
                "one, or leave them out: int8 works out its own."
            )
        if any(x.cross for x in scaled) and not FORMATS[kv_dtype].for_cross:
            raise ValueError(f"A cross layer is not stored as {kv_dtype}. Leave out its scales.")
        sizes = "page_size", "max_seq_len", "max_seqs", "max_step_tokens", "snapshot_tokens"
        normalise_counts(self, *sizes, optional=("max_tokens", "max_bytes", "max_encoder_len"))
        normalise_counts(self, "max_rollback", optional=["max_snapshots"], least=0)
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
            if self.max_seqs * self.pages_for(longest) > checks.INT32_MAX:
                raise ValueError(
                    f"max_seqs={self.max_seqs} sequences of {name}={longest} need a page table of "
                    "more than 2**31 entries. Lower one of them, or raise page_size."
                )
        if len({pool.prompt_budget for pool in self.pools} - {None}) > 1:
            raise ValueError("sparse must give all the layers that evict the same prompt_budget.")
        for pool in self.pools:
            if pool.pages * len(pool.layers) >= checks.INT32_MAX:
                fix = "max_snapshots, max_rollback or max_seqs" if pool.recurrent else "max_tokens"
                raise ValueError(f"The cache would have more than 2**31 pages. Lower {fix}.")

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
            holds = f"({reach}): {pool.pages} pages of {self.page_size} tokens"
            holds = f"(recurrent): {pool.pages} states" if pool.recurrent else holds
            lines.append(
                f"  pool {index} {holds}, "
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
        if pool.recurrent:  # Its slots are in a step's metadata. Every cache still has a table.
            return 1
        return self.pages_for(pool.window) if pool.cross else self.max_pages

    @property
    def max_pages(self) -> int:
        """Pages in a sequence of `max_seq_len`: the width of a self-attention page table."""
        return self.pages_for(self.max_seq_len)

    @property
    def nbytes(self) -> int:
        """The size of all pages of a cache for a `CacheManager`, and of any state for prompts."""
        return total_bytes(self.pools) + state_bytes(self)

    @functools.cached_property
    def recomputable(self) -> bool:
        """Whether prefilling a sequence's tokens again gives the cache that decoding them gave."""
        evicts = any(pool.prompt_budget for pool in self.pools)
        return not evicts and all(
            stack.sparse.recomputable for stack in self.stacks if stack.sparse
        )

    @functools.cached_property
    def pools(self) -> tuple[PoolSpec, ...]:
        """One pool per effective window, in the order of their first layers.

        Then comes that of any recurrent layers, and a cross pool last.
        """
        return pools_of(self)

    @functools.cached_property
    def stacks(self) -> tuple[Stack, ...]:
        """How the layers share arrays."""
        return stacks_of(self)

    @functools.cached_property
    def state_stacks(self) -> tuple[StateStack, ...]:
        """The same for the recurrent layers."""
        return state_stacks_of(self)

    @functools.cached_property
    def buckets(self) -> tuple[int, ...]:
        """The sizes to which a manager pads a step's tokens."""
        return _buckets(self.max_step_tokens, 1, 4)

    @functools.cached_property
    def encoder_buckets(self) -> tuple[int, ...]:
        """The same for an encoder step. An input cannot be split, so the longest always fits."""
        return _buckets(max(self.max_step_tokens, self.max_encoder_len or 0))

    def _check_cross(self) -> None:
        crosses = [isinstance(layer, LayerSpec) and layer.cross for layer in self.layers]
        fraction = self.cross_kv_cache_fraction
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


def _buckets(most: int, *small: int) -> tuple[int, ...]:
    doubling = (2**n for n in range(4, most.bit_length()))
    return (*(size for size in (*small, *doubling) if size < most), most)


def _checked_dtypes(dtype: Any, kv_dtype: Any) -> tuple[np.dtype, np.dtype | None]:
    if jnp.dtype(dtype).itemsize == 1:
        raise TypeError(
            f"dtype must be float32, bfloat16 or float16, as q, k and v are; got "
            f"{jnp.dtype(dtype)}. To store 8 bits, pass kv_dtype=jnp.float8_e4m3fn or jnp.int8."
        )
    return checks.float_dtype("dtype", dtype), checked_kv_dtype(kv_dtype)


def checked_kv_dtype(kv_dtype: Any) -> np.dtype | None:
    with contextlib.suppress(TypeError):  # It names no dtype.
        if (stored := None if kv_dtype is None else jnp.dtype(kv_dtype)) in FORMATS:
            return stored
    raise TypeError(
        f"kv_dtype must be jnp.float8_e4m3fn or jnp.int8, or jnp.float4_e2m1fn; got {kv_dtype!r}. "
        "Leave it out to store keys and values in dtype."
    )


def _readable(nbytes: int) -> str:
    power = min(max(nbytes.bit_length() - 1, 10) // 10, 4)
    return f"{nbytes} bytes ({nbytes / 1024**power:.1f} {' KMGT'[power]}iB)"

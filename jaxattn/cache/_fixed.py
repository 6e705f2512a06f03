"""Metadata for a fixed batch, in which each row owns its pages. Pure, so it runs inside `jit`."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec as P

from jaxattn import _checks
from jaxattn._batch import Batch
from jaxattn._mesh import Placement
from jaxattn.cache._pytrees import AttentionMetadata, KVCache, Padding, check_cache, pages_per_row
from jaxattn.cache._spec import CacheSpec
from pallas_kernels.schedule import running_total


def metadata(cache: KVCache, cached_lens: jax.Array, valid: jax.Array) -> AttentionMetadata:
    """Describes a step of a fixed batch, for `attend` with arrays of `[B, T, heads, dim]`.

    Args:
        cache: From `KVCache.create(spec, batch=B)`.
        cached_lens: int32 `[B]`: the tokens that each row holds already. The caller advances it.
        valid: bool `[B, T]`: which new tokens are real. Padding may lie left or right; a finished
            row has no valid token.

    A row that would pass `spec.max_seq_len` is an error. Inside `jit`, where that cannot be
    raised, the row's output is NaN and its pages are left as they were.
    """
    check_cache(cache)
    spec = cache.spec
    if cache.batch is None:
        raise ValueError(
            "cache was made for a CacheManager. Use manager.prepare, or make the cache with "
            "ja.KVCache.create(spec, batch=B)."
        )
    cached_lens = _checks.indices("cached_lens", cached_lens, "batch")
    _checks.array("valid", valid, "batch, tokens")
    if valid.dtype != bool:
        raise TypeError(f"valid must be bool, got {valid.dtype}. Pass valid.astype(bool).")
    width = _checks.count("valid.shape[1]", valid.shape[1])
    why = f"the cache was made with batch={cache.batch}"
    _checks.same_shape("cached_lens", cached_lens, (cache.batch,), why)
    _checks.same_shape("valid", valid, (cache.batch, width), why)
    has_ring = any(pages_per_row(spec, pool) < spec.max_pages for pool in spec.pools)
    if has_ring and width > spec.max_step_tokens:
        raise ValueError(
            f"valid has {width} tokens a row, but the window layers have room for "
            f"max_step_tokens={spec.max_step_tokens}. Raise it, or prefill in chunks."
        )
    if _checks.known(cached_lens, valid):
        _check_lengths(spec, np.asarray(cached_lens), np.asarray(valid))
    return _describe(spec, cache.placement.following(valid, cache.tables[0]), cached_lens, valid)


def _check_lengths(spec: CacheSpec, cached_lens: np.ndarray, valid: np.ndarray) -> None:
    if cached_lens.min() < 0:
        raise ValueError(f"cached_lens must not be negative, got {cached_lens.min()}.")
    lengths = np.where(valid.any(axis=1), cached_lens + valid.sum(axis=1), 0)
    if lengths.max() > spec.max_seq_len:
        raise ValueError(
            f"cached_lens and valid take row {lengths.argmax()} to {lengths.max()} tokens, past "
            f"max_seq_len={spec.max_seq_len}. Raise max_seq_len, or stop the row."
        )


@functools.partial(jax.jit, static_argnums=(0, 1))
def _describe(
    spec: CacheSpec, placement: Placement, cached_lens: jax.Array, valid: jax.Array
) -> AttentionMetadata:
    def shard(cached_lens: jax.Array, valid: jax.Array) -> tuple[Any, ...]:
        positions, last_rows, batch, padding = lay_out(cached_lens, valid, spec.max_seq_len)
        if placement.batch_axis is not None:
            last_rows += lax.axis_index(placement.batch_axis) * valid.size
        return positions, last_rows, batch, jnp.arange(len(valid), dtype=jnp.int32), padding

    rows = P(placement.batch_axis)
    fields = placement.map(shard, (rows, rows), rows)(cached_lens, valid)
    positions, last_rows, batch, table_rows, padding = fields
    return AttentionMetadata(positions, last_rows, batch, table_rows, padding, spec, valid.shape[1])


def lay_out(
    cached_lens: jax.Array, valid: jax.Array, limits: jax.Array | int
) -> tuple[jax.Array, jax.Array, Batch, Padding]:
    """Positions, last rows, and the packing of `[B, T]` tokens whose rows may grow to `limits`."""
    width = valid.shape[1]
    row, column = jnp.indices(valid.shape, jnp.int32)
    rank = jnp.cumsum(valid, axis=1, dtype=jnp.int32) - 1
    counts = rank[:, -1] + 1
    q_starts = jnp.pad(running_total(counts), (1, 0))
    fits = (cached_lens >= 0) & (cached_lens <= limits - counts)

    # Real tokens go first and padding last, so the map is a permutation.
    token = (row * width + column).ravel()
    real_before = (q_starts[:-1, None] + rank).ravel()
    packed = jnp.where(valid.ravel(), real_before, q_starts[-1] + token - real_before - 1)
    source = jnp.zeros_like(token).at[packed].set(token, unique_indices=True)
    padding = Padding(source, packed, (valid & ~fits[:, None]).ravel()[source])

    last_rows = row[:, 0] * width + jnp.max(jnp.where(valid, column, 0), axis=1)
    positions = jnp.where(valid, cached_lens[:, None] + rank, 0)
    batch = Batch(jnp.where(fits, cached_lens + counts, 0), q_starts)
    return positions, last_rows, batch, padding

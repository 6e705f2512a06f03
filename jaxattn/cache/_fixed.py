"""Metadata for a fixed batch, in which each row owns its pages. Pure, so it runs inside `jit`."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec as P

from jaxattn._core import checks
from jaxattn._core.batch import Batch
from jaxattn._core.mesh import Placement
from jaxattn.cache._allocation import pages_per_row
from jaxattn.cache._kv_cache import KVCache, check_cache
from jaxattn.cache._metadata import AttentionMetadata, Padding
from jaxattn.cache._slots import fixed_slots
from jaxattn.cache._spare import with_spare_rows
from jaxattn.cache._spec import CacheSpec
from pallas_kernels.schedule import running_total


@with_spare_rows("cached_lens", "valid", "encoder_lens")
def metadata(
    cache: KVCache,
    cached_lens: jax.Array,
    valid: jax.Array,
    *,
    encoder_lens: jax.Array | None = None,
) -> AttentionMetadata:
    """Describes a step of a fixed batch, for `attend` with arrays of `[B, T, heads, dim]`.

    Args:
        cache: From `KVCache.create(spec, batch=B)`.
        cached_lens: int32 `[B]`: the tokens that each row holds already. The caller advances it.
        valid: bool `[B, T]`: which new tokens are real. Padding may lie left or right; a finished
            row has no valid token.
        encoder_lens: With cross layers, int32 `[B]`: the encoder tokens that each row holds.

    A row that would pass `spec.max_seq_len`, or that decodes with no encoder input, is an error.
    Inside `jit`, where that cannot be raised, its output is NaN and it writes nothing.

    With recurrent layers, a row's `cached_lens` may go back to 0, or by up to `spec.max_rollback`
    tokens. Any other jump is an error in those layers, or NaN inside `jit`.
    """
    valid = _valid_for(cache, valid)
    spec, width = cache.spec, valid.shape[1]
    cached_lens = _per_row(cache, "cached_lens", cached_lens)
    if encoder_lens is None and spec.max_encoder_len is not None:
        raise ValueError(
            "The cache has cross layers. Pass encoder_lens=, as in the ja.encoder_metadata with "
            "which they were written."
        )
    if encoder_lens is not None:
        _check_has_cross(spec, "encoder_lens")
        encoder_lens = _per_row(cache, "encoder_lens", encoder_lens)
    has_ring = any(pages_per_row(spec, pool) < spec.table_width(pool) for pool in spec.pools)
    if has_ring and width > spec.max_step_tokens:
        raise ValueError(
            f"valid has {width} tokens a row, but the window layers have room for "
            f"max_step_tokens={spec.max_step_tokens}. Raise it, or prefill in chunks."
        )
    if checks.known(cached_lens, valid):
        _check_lengths(spec, np.asarray(cached_lens), np.asarray(valid))
    if encoder_lens is not None and checks.known(encoder_lens, valid):
        lengths = np.where(np.asarray(valid).any(axis=1), np.asarray(encoder_lens), 1)
        _check_encoder_lengths(spec, "encoder_lens", lengths, least=1)
    placement = cache.placement.following(valid, cache.tables[0])
    return _describe(spec, placement, False, cached_lens, valid, encoder_lens)


@with_spare_rows("valid")
def encoder_metadata(cache: KVCache, valid: jax.Array) -> AttentionMetadata:
    """Describes a fixed batch's encoder step, for `append` to each cross layer.

    `valid` is bool `[B, S]`, and marks each row's whole input. A row with none keeps the pages
    that it has. `meta.encoder_lens` counts the valid tokens; pass it on to `metadata`.

    A row past `spec.max_encoder_len` is an error. Inside `jit` it writes nothing.
    """
    valid = _valid_for(cache, valid)
    _check_has_cross(cache.spec, "encoder_metadata")
    if checks.known(valid):
        _check_encoder_lengths(cache.spec, "valid", np.asarray(valid).sum(axis=1), least=0)
    placement = cache.placement.following(valid, cache.tables[0])
    return _describe(cache.spec, placement, True, np.zeros(len(valid), np.int32), valid, None)


def _valid_for(cache: KVCache, valid: Any) -> Any:
    check_cache(cache)
    if cache.batch is None:
        raise ValueError(
            "cache was made for a CacheManager. Use manager.prepare, or make the cache with "
            "ja.KVCache.create(spec, batch=B)."
        )
    shape = cache.batch, (valid := checked_valid(valid)).shape[1]
    checks.same_shape("valid", valid, shape, f"the cache was made with batch={cache.batch}")
    return valid


def checked_valid(valid: Any) -> Any:
    checks.array("valid", valid := checks.from_list(valid), "batch, tokens")
    if valid.dtype != bool:
        raise TypeError(f"valid must be bool, got {valid.dtype}. Pass valid.astype(bool).")
    checks.count("valid.shape[1]", valid.shape[1])
    return valid


def _per_row(cache: KVCache, name: str, lengths: Any) -> Any:
    lengths, rows = checks.indices(name, lengths, "batch"), cache.batch or 0
    checks.same_shape(name, lengths, (rows,), f"the cache was made with batch={rows}")
    return lengths


def _check_has_cross(spec: CacheSpec, name: str) -> None:
    if spec.max_encoder_len is None:
        raise ValueError(f"{name} is for a cache with a ja.LayerSpec(cross=True). Leave it out.")


def _check_encoder_lengths(spec: CacheSpec, name: str, lengths: np.ndarray, *, least: int) -> None:
    if (bad := np.flatnonzero((lengths < least) | (lengths > spec.pools[-1].window))).size:
        raise ValueError(
            f"{name} gives row {bad[0]} an encoder input of {lengths[bad[0]]} tokens. Encode 1 to "
            f"max_encoder_len={spec.max_encoder_len} for it, or raise that."
        )


def _check_lengths(spec: CacheSpec, cached_lens: np.ndarray, valid: np.ndarray) -> None:
    if cached_lens.min() < 0:
        raise ValueError(f"cached_lens must not be negative, got {cached_lens.min()}.")
    lengths = np.where(valid.any(axis=1), cached_lens + valid.sum(axis=1), 0)
    if lengths.max() > spec.max_seq_len:
        raise ValueError(
            f"cached_lens and valid take row {lengths.argmax()} to {lengths.max()} tokens, past "
            f"max_seq_len={spec.max_seq_len}. Raise max_seq_len, or stop the row."
        )


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _describe(
    spec: CacheSpec, placement: Placement, encoding: bool, *arrays: Any
) -> AttentionMetadata:
    def shard(cached_lens: jax.Array, valid: jax.Array, encoder_lens: Any) -> AttentionMetadata:
        limits: Any = spec.max_encoder_len if encoding else spec.max_seq_len
        if encoding:
            encoder_lens = valid.sum(axis=1, dtype=jnp.int32)
        elif encoder_lens is not None:
            encoded = (encoder_lens > 0) & (encoder_lens <= spec.max_encoder_len)
            limits = jnp.where(encoded, limits, -1)
            encoder_lens = jnp.where(encoded, encoder_lens, 0)
        fields = lay_out(cached_lens, valid, limits)
        if spec.state_stacks and not encoding:
            fields["slots"] = fixed_slots(spec, fields["batch"], valid.size)
        if placement.batch_axis is not None:
            fields["last_rows"] += lax.axis_index(placement.batch_axis) * valid.size
        return AttentionMetadata(
            **fields,
            spec=spec,
            max_q_len=valid.shape[1],
            table_rows=jnp.arange(len(valid), dtype=jnp.int32),
            encoder_lens=encoder_lens,
            encoding=encoding,
        )

    rows = P(placement.batch_axis)
    return placement.run(shard, arrays, (rows, rows, rows), rows)


def lay_out(cached_lens: jax.Array, valid: jax.Array, limits: jax.Array | int) -> dict[str, Any]:
    """The fields of `AttentionMetadata` for `[B, T]` tokens whose rows may grow to `limits`."""
    width = valid.shape[1]
    if width > 1:
        # The mask may be a constant, such as `jnp.ones`. The XLA of JAX 0.11 would work out its
        # running total while compiling for a GPU, which takes a minute for 64 rows of 4k.
        valid = lax.optimization_barrier(valid)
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
    return {"positions": positions, "last_rows": last_rows, "batch": batch, "padding": padding}

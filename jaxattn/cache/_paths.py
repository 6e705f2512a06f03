"""Keeps the accepted path of a speculation tree, by moving its tokens to the front of the step."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec as P

from jaxattn._core import checks
from jaxattn._core.batch import Batch
from jaxattn._core.errors import Unsupported
from jaxattn._core.formats import nan_bits
from jaxattn._core.mesh import Placement
from jaxattn.cache._kv_cache import KVCache
from jaxattn.cache._metadata import AttentionMetadata, check_step
from jaxattn.cache._spare import with_spare_rows
from jaxattn.cache._spec import CacheSpec


@with_spare_rows("path")
def keep_path(cache: KVCache, meta: AttentionMetadata, path: jax.Array) -> KVCache:
    """Moves each sequence's accepted drafts to the first slots of the step that wrote them. Pure.

    Call it once, after the step's last layer and before the next call on a manager. No length
    changes: `truncate` each sequence to the end of its path or, in a fixed batch, advance
    `cached_lens` by the path's length. Under `jit` with `cache` donated, it works in place.

    Args:
        meta: That step's.
        path: int32 `[seqs, n]`, for the step's sequences in order: indices among each one's new
            tokens, from the root down, padded with -1.

    A path with a gap, or an index past the sequence's new tokens, is an error. Inside `jit`, where
    that cannot be raised, the slot is filled with NaN.
    """
    check_step(cache, meta)
    if meta.encoding:
        raise ValueError("meta is an encoder step's. Pass that of the step that wrote the drafts.")
    refuse_trees(cache.spec, "keep_path")
    if any(plane.tokens > 1 for stack in cache.spec.stacks for plane in stack.planes) or any(
        pool.prompt_budget for pool in cache.spec.pools
    ):
        raise Unsupported(
            f"keep_path cannot go with {type(cache.spec.sparse).__name__}, whose pages do not have "
            "a row for each token. Draft a chain, and truncate what is rejected."
        )
    path = checks.indices("path", path, "seqs, n")
    seqs = len(meta.table_rows)
    if len(path) > seqs or (cache.batch is not None and len(path) < seqs):
        raise ValueError(f"path has {len(path)} rows, but meta has {seqs}. Pass one per sequence.")
    if checks.known(path, meta.batch.q_starts):
        _check_path(np.asarray(path), meta.batch)
    if not path.size:
        return cache
    placement = cache.placement.following(meta.positions)
    arrays = cache.planes, cache.tables, meta.batch, meta.table_rows, path
    return dataclasses.replace(cache, planes=_keep(cache.spec, placement, *arrays))


def refuse_trees(spec: CacheSpec, what: str) -> None:
    if spec.state_stacks:
        raise Unsupported(
            f"{what} cannot go with recurrent layers, whose state follows one line of tokens. "
            "Draft a chain, and truncate what is rejected."
        )


def _check_path(path: np.ndarray, batch: Batch) -> None:
    starts = np.asarray(batch.q_starts).reshape(batch.shards, -1)
    for row, (indices, count) in enumerate(zip(path, np.diff(starts).ravel(), strict=False)):
        kept = indices[: np.count_nonzero(indices != -1)].tolist()
        if len(set(kept)) < len(kept) or not all(0 <= index < count for index in kept):
            raise ValueError(
                f"path[{row}] is {indices.tolist()}, for a sequence with {count} new tokens. Pass "
                "distinct indices among those, and then only -1."
            )


@functools.partial(jax.jit, static_argnums=(0, 1))
def _keep(spec: CacheSpec, placement: Placement, *arrays: Any) -> Any:
    rows, pool = P(placement.batch_axis), P(placement.batch_axis, placement.head_axis)
    shard = functools.partial(_keep_shard, spec)
    return placement.run(shard, arrays, (pool, rows, rows, rows, rows), pool)


def _keep_shard(
    spec: CacheSpec,
    planes: tuple[dict[str, jax.Array], ...],
    tables: tuple[jax.Array, ...],
    batch: Batch,
    table_rows: jax.Array,
    path: jax.Array,
) -> tuple[dict[str, jax.Array], ...]:
    kv_lens, counts, rows = (
        x[: len(path), None] for x in (batch.kv_lens, jnp.diff(batch.q_starts), table_rows)
    )
    first, place = kv_lens - counts, jnp.arange(path.shape[1], dtype=jnp.int32)[None]
    on_path = lax.cummax((path != -1).astype(jnp.int32), axis=1, reverse=True) > 0
    # A row of a fixed batch that outgrew the cache wrote nothing, and has a negative `first`.
    moves = on_path & (path != place) & (place < counts) & (first >= 0)
    found = moves & (path >= 0) & (path < counts)

    def move(plane: jax.Array, table: jax.Array, layers: int, nan: Any) -> jax.Array:
        def slots(index: jax.Array, wanted: jax.Array) -> tuple[jax.Array, ...]:
            """`[seqs, n, layers, heads]` indices, past the plane's end where not wanted."""
            column, slot = jnp.divmod(first + index, spec.page_size)
            starts = jnp.arange(0, len(plane), len(plane) // layers, dtype=jnp.int32)
            pages = table.at[rows, column].get(mode="clip")[..., None] + starts[None, None]
            pages = jnp.where(wanted[..., None], pages, len(plane))
            # Indexing the heads too keeps XLA from transposing the whole pool.
            heads = jnp.arange(plane.shape[1], dtype=jnp.int32)[None, None, None]
            return pages[..., None], heads, slot[..., None, None]

        entries = plane.at[slots(path, found)].get(mode="fill", fill_value=nan)
        return plane.at[slots(place, moves)].set(entries, mode="drop", unique_indices=True)

    # `None` is NaN in a float plane, which for int8 is that of the scales.
    nans = nan_bits(spec.kv_dtype)
    return tuple(
        {
            role: x
            if stack.cross
            else move(x, tables[stack.pool], len(stack.layers), nans.get(role))
            for role, x in own.items()
        }
        for stack, own in zip(spec.stacks, planes, strict=True)
    )

"""Sends a managed step to the device: one packed array in, updated tables and metadata out."""

import bisect
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec as P

from jaxattn._batch import Batch
from jaxattn._mesh import Placement
from jaxattn.cache._pytrees import AttentionMetadata, KVCache
from jaxattn.cache._spec import CacheSpec


def send_step(
    cache: KVCache,
    table_rows: np.ndarray,
    kv_lens: np.ndarray,
    counts: np.ndarray,
    edits: Sequence[np.ndarray],
) -> tuple[KVCache, AttentionMetadata]:
    """Consumes `cache`. Each pool's `edits` are `[3, n]`: table rows, columns and page ids."""
    spec, seqs = cache.spec, len(counts)
    tokens = spec.buckets[bisect.bisect_left(spec.buckets, counts.sum())]
    room = _most_edits(spec, tokens)
    # A new buffer every time: on the CPU, JAX reads it in place, after this call has returned.
    packed = np.zeros((3, spec.max_seqs + len(edits) * room), np.int32)
    packed[:, :seqs] = table_rows, kv_lens, counts
    packed[0, spec.max_seqs :] = spec.max_seqs  # An edit outside the table is dropped.
    for start, edit in zip(range(spec.max_seqs, packed.shape[1], room), edits, strict=True):
        packed[:, start : start + edit.shape[1]] = edit
    placement = cache.placement.following(cache.tables[0])
    tables, fields = _unpack(cache.tables, packed, spec, placement, tokens)
    positions, last_rows, batch, rows = fields
    max_q_len = 1 if counts.max(initial=0) <= 1 else tokens
    meta = AttentionMetadata(positions, last_rows, batch, rows, None, spec, max_q_len)
    return dataclasses.replace(cache, tables=tables), meta


def _most_edits(spec: CacheSpec, tokens: int) -> int:
    return tokens // spec.page_size + min(tokens, spec.max_seqs)


@functools.partial(jax.jit, static_argnums=(2, 3, 4), donate_argnums=0)
def _unpack(
    tables: tuple[jax.Array, ...],
    packed: jax.Array,
    spec: CacheSpec,
    placement: Placement,
    tokens: int,
) -> tuple[Any, Any]:
    def shard(tables: tuple[jax.Array, ...], packed: jax.Array) -> tuple[Any, Any]:
        table_rows, kv_lens, counts = packed[:, : spec.max_seqs]
        edits = jnp.split(packed[:, spec.max_seqs :], len(tables), axis=1)
        tables = tuple(
            table.at[rows, columns].set(pages, mode="drop")
            for table, (rows, columns, pages) in zip(tables, edits, strict=True)
        )
        batch = Batch(kv_lens, jnp.pad(jnp.cumsum(counts, dtype=jnp.int32), (1, 0)))
        _, positions, real = batch.locate(tokens)
        last_rows = jnp.where(counts > 0, batch.q_starts[1:] - 1, 0)
        return tables, (jnp.where(real, positions, 0), last_rows, batch, table_rows)

    return placement.map(shard, (P(), P()), P())(tables, packed)

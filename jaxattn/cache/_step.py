"""Sends a managed step to the device: one packed array in, updated tables and metadata out.

Each array handed to JAX is new. On the CPU it is read in place, after the call has returned.
"""

import bisect
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec as P

from jaxattn import _checks
from jaxattn._batch import Batch
from jaxattn._mesh import Placement
from jaxattn.cache._pytrees import AttentionMetadata, KVCache, Prompts
from jaxattn.cache._spec import CacheSpec

_EDITS_AT_ONCE = 4096
Tables = tuple[jax.Array, ...]


def bucket(buckets: Sequence[int], total: int, pad_to: int) -> int:
    """The smallest of `buckets` that holds both numbers of tokens."""
    if _checks.count("pad_to", pad_to, least=0) > buckets[-1]:
        raise ValueError(f"pad_to={pad_to} is past the largest bucket. Pass at most {buckets[-1]}.")
    return buckets[bisect.bisect_left(buckets, max(total, pad_to))]


def send_step(
    cache: KVCache,
    table_rows: np.ndarray,
    kv_lens: np.ndarray,
    counts: np.ndarray,
    edits: Sequence[np.ndarray],
    *,
    tokens: int,
    decode: bool,
    cross_lens: np.ndarray | None,
    prompts: np.ndarray | None = None,
    encoding: bool = False,
) -> tuple[KVCache, AttentionMetadata]:
    """Consumes `cache`. Each pool's `edits` are `[3, n]`: table rows, columns and page ids.

    The packed array holds the table rows, `kv_lens`, last rows, `q_starts`, positions, any
    `cross_lens`, any `prompts` (the fields of `Prompts`, `[2, n]`), and the edits.
    """
    spec, ends = cache.spec, counts.cumsum()
    room = tokens // spec.page_size + min(tokens, spec.max_seqs)
    if any(edit.shape[1] > room for edit in edits):  # A row that came with pages.
        cache = send_edits(cache, [edit[:, room:] for edit in edits])
    seqs, total = spec.max_seqs, ends.item(-1) if ends.size else 0
    header, cross = 4 * seqs + 1 + tokens, cross_lens is not None
    told = prompts is not None
    packed = _pack(spec, edits, 0, room, header=header + (cross + 2 * told) * seqs)
    if prompts is not None:
        packed[header + cross * seqs :][: 2 * seqs].reshape(2, seqs)[:, : counts.size] = prompts
    if cross_lens is not None:
        packed[header : header + counts.size] = cross_lens
    by_seq, q_ends = packed[: 3 * seqs].reshape(3, seqs), packed[3 * seqs + 1 : 4 * seqs + 1]
    by_seq[:, : counts.size] = table_rows, kv_lens, np.maximum(ends - 1, 0)
    q_ends[: counts.size], q_ends[counts.size :] = ends, total
    packed[4 * seqs + 1 :][:total] = (kv_lens - ends).repeat(counts) + np.arange(total)
    placement = cache.placement.following(cache.tables[0])
    tables, (rows, lens, last_rows, q_starts, positions), encoded, prompted = _unpack(
        cache.tables, packed, placement, tokens, cross, told
    )
    longest = min(tokens, spec.pools[-1].window) if encoding else 1 if decode else tokens
    fields = positions, last_rows, Batch(lens, q_starts), rows, None, spec, longest
    meta = AttentionMetadata(*fields, cross_lens=encoded, prompts=prompted, encoding=encoding)
    return KVCache(cache.planes, tables, cache.scales, spec, None, cache.placement), meta


def send_edits(cache: KVCache, edits: Sequence[np.ndarray]) -> KVCache:
    """Consumes `cache`, and applies any number of edits to its tables, with one compilation."""
    tables, placement = cache.tables, cache.placement.following(cache.tables[0])
    for start in range(0, max(1, *(edit.shape[1] for edit in edits)), _EDITS_AT_ONCE):
        tables = _edit(tables, _pack(cache.spec, edits, start, _EDITS_AT_ONCE), placement)
    return dataclasses.replace(cache, tables=tables)


def _pack(
    spec: CacheSpec, edits: Sequence[np.ndarray], start: int, room: int, *, header: int = 0
) -> np.ndarray:
    """A header of zeros, and then each pool's edits from `start` on, padded to `room`."""
    packed = np.zeros(header + len(edits) * 3 * room, np.int32)
    padded = packed[header:].reshape(len(edits), 3, room)
    padded[:, 0] = spec.max_seqs  # An edit outside the table is dropped.
    for pool, edit in enumerate(edits):
        part = edit[:, start : start + room]
        padded[pool, :, : part.shape[1]] = part
    return packed


def _edited(tables: Tables, packed: jax.Array) -> Tables:
    return tuple(
        table.at[rows, columns].set(pages, mode="drop", wrap_negative_indices=False)
        for table, (rows, columns, pages) in zip(
            tables, packed.reshape(len(tables), 3, -1), strict=True
        )
    )


@functools.partial(jax.jit, static_argnums=2, donate_argnums=0)
def _edit(tables: Tables, packed: jax.Array, placement: Placement) -> Tables:
    return placement.map(_edited, (P(), P()), P())(tables, packed)


@functools.partial(jax.jit, static_argnums=(2, 3, 4, 5), donate_argnums=0)
def _unpack(
    tables: Tables, packed: jax.Array, placement: Placement, tokens: int, cross: bool, told: bool
) -> Any:
    def shard(tables: Tables, packed: jax.Array) -> Any:
        seqs = len(tables[0])
        sizes = [seqs, seqs, seqs, seqs + 1, tokens, cross * seqs, 2 * told * seqs]
        *fields, cross_lens, prompts, edits = jnp.split(packed, np.cumsum(sizes))
        prompted = Prompts(*prompts.reshape(2, seqs)) if told else None
        return _edited(tables, edits), fields, cross_lens if cross else None, prompted

    return placement.map(shard, (P(), P()), P())(tables, packed)

"""Which recurrent states a step reads and writes, where no manager is there to say it each time.

A fixed batch's row, like a reserved one, has a ring of slots. Its state at length `n` is in place
`n % size` of that.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxattn._core.batch import Batch
from jaxattn.cache._spec import CacheSpec
from pallas_kernels.recurrent.operands import NOWHERE, SKIP


class Slots(NamedTuple):
    """As in `States`."""

    reads: Any  # int32 [seqs]
    writes: Any  # int32 [tokens], for packed rows


class Ring(NamedTuple):
    """The slots of a reservation. Each array is int32, with a row for each sequence."""

    first: Any  # Of the state at its start.
    turns: Any  # [rows, size]
    snapshots: Any  # [rows, n]: for each multiple of `snapshot_tokens` after the start, or -1.

    def slot(self, spec: CacheSpec, start: jax.Array, length: jax.Array) -> jax.Array:
        row, every = jnp.arange(start.size, dtype=jnp.int32), spec.snapshot_tokens
        every = min(every, spec.max_seq_len + 1)
        place = self.snapshots.at[row, length // every - start // every - 1]
        snapshot = jnp.where(length % every == 0, place.get(mode="fill", fill_value=-1), -1)
        slot = jnp.where(snapshot >= 0, snapshot, self.turns[row, length % self.turns.shape[1]])
        return jnp.where(length == start, self.first, slot)


def reserved_slots(
    spec: CacheSpec, ring: Ring, start: jax.Array, length: jax.Array, batch: Batch
) -> Slots:
    """For a step of at most one token a row, from `length`."""
    outgrown = batch.cached < 0
    seq, _, real = batch.locate(start.size)
    writes = jnp.where(outgrown, NOWHERE, ring.slot(spec, start, length + 1))
    reads = jnp.where(outgrown, SKIP, ring.slot(spec, start, length))
    return Slots(reads, jnp.where(real, writes[seq], NOWHERE))


def fixed_slots(spec: CacheSpec, batch: Batch, tokens: int) -> Slots:
    size, cached = spec.max_rollback + 1, batch.cached  # Negative if the row has outgrown it.
    own = jnp.arange(cached.size, dtype=jnp.int32) * size + cached % size
    reads = jnp.where(cached > 0, own, jnp.where(cached < 0, SKIP, NOWHERE))
    seq, position, real = batch.locate(tokens)
    kept = real & (cached[seq] >= 0) & (position >= batch.kv_lens[seq] - size)
    return Slots(reads, jnp.where(kept, seq * size + (position + 1) % size, NOWHERE))


def has_state(lens: Any, cached: Any) -> Any:
    """Which rows' rings hold their state at these lengths. `lens` is `[rows, size]`."""
    return (cached <= 0) | (lens == cached[:, None]).any(axis=1)


def lens_after(lens: jax.Array, batch: Batch, *, only_last: bool) -> jax.Array:
    """The length that each slot is for after the step, or 0 if that is not known."""
    size, cached, end = lens.shape[1], batch.cached[:, None], batch.kv_lens[:, None]
    newest = end - (end - jnp.arange(size, dtype=jnp.int32)[None]) % size
    written = newest == end if only_last else newest > cached
    after = jnp.where(written, newest, jnp.where(lens <= cached, lens, 0))
    after = jnp.where(written & ~has_state(lens, batch.cached)[:, None], 0, after)
    return jnp.where((cached >= 0) & (end > cached), after, lens)

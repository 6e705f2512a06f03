"""Cuts a step's sequences into the chunks that a recurrence takes as matmuls.

A state exists only between chunks, so a chunk ends wherever one is to be kept.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.recurrent.operands import SKIP, States
from pallas_kernels.schedule import bucket_of, running_total

CHUNK = 64
# A log-decay below this leaves nothing in float32. The floor keeps sums of them finite and precise.
LEAST_LOG_DECAY = -88.0


class Chunks(NamedTuple):
    first: jax.Array  # int32 [most]: each chunk's first row
    tokens: jax.Array  # int32 [most]: 0 past the last chunk
    starts: jax.Array  # int32 [seqs + 1]: where each sequence's chunks start
    seqs: jax.Array  # int32: those that have any, in order, and then others
    seq_count: jax.Array  # int32 [1]: how many have


def cut(q_starts: jax.Array, states: States, *, short: int, most_writes: int) -> Chunks:
    """The chunks of the sequences that have more than `short` new tokens."""
    tokens = states.writes.size
    row = jnp.arange(tokens, dtype=jnp.int32)
    seq = jnp.minimum(bucket_of(q_starts[1:], row), states.reads.size - 1)
    long = (jnp.diff(q_starts) > short) & (states.reads != SKIP)
    kept = states.writes >= 0
    after_kept = jnp.pad(lax.cummax(jnp.where(kept, row + 1, 0))[:-1], (1, 0))
    within = (row - jnp.maximum(after_kept, q_starts[seq])) % CHUNK
    ends = long[seq] & (row < q_starts[-1]) & (kept | (within == CHUNK - 1))

    total = running_total(ends)
    index = jnp.arange(min(tokens, tokens // CHUNK + most_writes), dtype=jnp.int32)
    last = jnp.minimum(bucket_of(total, index), tokens - 1)
    count = jnp.where(index < total[-1], within[last] + 1, 0)
    starts, listed = jnp.pad(total, (1, 0))[q_starts], running_total(long)
    places = jnp.arange(max(min(long.size, tokens // (short + 1)), 1), dtype=jnp.int32)
    seqs = jnp.minimum(bucket_of(listed, places), long.size - 1)
    return Chunks(last - within[last], count, starts, seqs, listed[-1:])

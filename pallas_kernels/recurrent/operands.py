"""The arrays of a recurrent layer's step."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

NOWHERE = -1  # As a read, the state is zero. As a write, the state is not kept.
SKIP = -2  # As a read: the sequence is left out, and its rows of the output may hold anything.


class States(NamedTuple):
    """A pool of states, and which of its slots a step reads and writes.

    A sequence may write the slot that it reads, and no other sequence's. Slots that are not read
    may hold anything. A sequence's last token always has a slot to write.
    """

    pool: jax.Array  # [slots, heads, k_dim, v_dim], or [slots, channels, inputs], oldest first
    offset: jax.Array  # int32 []: added to every slot. One that is then past the pool is skipped.
    reads: jax.Array  # int32 [seqs]: the state before the step; -1 is zero, -2 skips the sequence
    writes: jax.Array  # int32 [tokens]: where the state after this token goes, or -1

    def load(self, seqs: jax.Array | slice) -> jax.Array:
        """The float32 states of these sequences before the step."""
        slots = self.reads[seqs]
        own = self.pool.at[slots + self.offset].get(mode="clip")
        known = jnp.expand_dims(slots >= 0, range(slots.ndim, own.ndim))
        return jnp.where(known, _apart(own).astype(jnp.float32), 0.0)

    def store(self, tokens: jax.Array, states: jax.Array) -> "States":
        """Keeps those of the states after these tokens that have a slot. Tokens may be too high."""
        slots = self.writes.at[tokens].get(mode="fill", fill_value=NOWHERE)
        dropped = len(self.pool) + jnp.arange(slots.size, dtype=jnp.int32).reshape(slots.shape)
        place = self.pool.at[jnp.where(slots >= 0, slots + self.offset, dropped)]
        new = _apart(states.astype(self.pool.dtype))
        return self._replace(pool=place.set(new, mode="drop", unique_indices=True))


def _apart(x: jax.Array) -> jax.Array:
    """Keeps XLA from copying the pool, on the way out of it or into it.

    It would do so for a read that it had fused into something after the write, and to give the
    pool the layout that a matmul prefers for one state.
    """
    return lax.optimization_barrier(x.ravel()).reshape(x.shape)


class Gated(NamedTuple):
    """The inputs of the gated delta rule or of Mamba-2. Head `h` reads group `h // (H // G)`.

    ```py
    S *= exp(g if a is None else g * a)
    S += outer(k, beta * (v - k @ S if delta else v))
    out = scale * q @ S + d * v
    ```
    """

    q: jax.Array  # [tokens, groups, k_dim]
    k: jax.Array
    v: jax.Array  # [tokens, heads, v_dim]
    g: jax.Array  # [tokens, heads], of any float dtype, as are the rest
    beta: jax.Array
    scale: float | jax.Array = 1.0
    a: jax.Array | None = None  # [heads]
    d: jax.Array | None = None


class Convolved(NamedTuple):
    """The inputs of a causal convolution."""

    x: jax.Array  # [tokens, channels]
    weight: jax.Array  # [width, channels], of any float dtype. The last row is the current token's.
    bias: jax.Array | None  # [channels]

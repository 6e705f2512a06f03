"""What the recurrent kernels all read of a step. Inside a kernel, the fields are references."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from pallas_kernels.common._tiles import Ref
from pallas_kernels.recurrent.operands import SKIP, Gated, States


class Step(NamedTuple):
    q_starts: Ref
    reads: Ref
    writes: Ref
    offset: Ref  # [1]

    @classmethod
    def of(cls, q_starts: jax.Array, states: States) -> "Step":
        return cls(q_starts, states.reads, states.writes, states.offset.reshape(1))

    def span(self, seq: jax.Array) -> tuple[jax.Array, jax.Array]:
        """A sequence's first row, and its number of new tokens."""
        first = self.q_starts[seq]
        return first, self.q_starts[seq + 1] - first

    def runs(self, seq: jax.Array, pool: Ref) -> jax.Array:
        return (self.reads[seq] != SKIP) & (self.offset[0] < pool.shape[0])

    def slot(self, token: jax.Array) -> jax.Array:
        return self.writes[token] + self.offset[0]

    def start(self, seq: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The slot to read, and whether to take zeros in its place.

        A new sequence reads its own last slot, which no other block is writing.
        """
        fresh = self.reads[seq] < 0
        own = self.slot(self.q_starts[seq + 1] - 1)
        return jnp.where(fresh, own, self.reads[seq] + self.offset[0]), fresh


def log_decay(x: Gated, g: jax.Array, head: jax.Array) -> jax.Array:
    g = g.astype(jnp.float32)
    return g if x.a is None else g * x.a[head].astype(jnp.float32)


def finish(x: Gated, seen: jax.Array, v: jax.Array, head: jax.Array) -> jax.Array:
    """The output, from `q @ S`."""
    out = seen * x.scale[0]  # type: ignore[index]
    return out if x.d is None else out + v * x.d[head].astype(jnp.float32)

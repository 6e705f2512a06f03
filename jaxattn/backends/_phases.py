"""Divides a batch between a backend's two schedules.

*Decode* takes sequences with few new tokens. They are bound by memory, so their keys are split
among workers. *Prefill* takes the rest, in tiles of many queries.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxattn._core.batch import Batch
from jaxattn.backends._base import Problem
from pallas_kernels.schedule import Spans, running_total


class Phases(NamedTuple):
    """Which schedules a problem needs."""

    short: int  # Decode takes sequences of up to this many new tokens; 0 if it is not needed.
    decode_seqs: int  # The most sequences that decode can get.
    prefill: bool

    @classmethod
    def of(cls, problem: Problem, *, most_short: int) -> "Phases":
        seqs = min(problem.seqs, problem.tokens)
        if problem.batch_invariant:  # Every row must take the same path, with no splits.
            return cls(0, seqs, prefill=True)
        if problem.max_q_len <= most_short:
            return cls(problem.max_q_len, seqs, prefill=False)
        return cls(1 if seqs > 1 else 0, seqs, prefill=True)

    def decode_spans(self, batch: Batch) -> Spans:
        spans = batch.spans
        return spans._replace(tokens=jnp.where(spans.tokens <= self.short, spans.tokens, 0))

    def prefill_spans(self, batch: Batch) -> Spans:
        spans = batch.spans
        return spans._replace(tokens=jnp.where(spans.tokens > self.short, spans.tokens, 0))

    def decode_rows(self, batch: Batch, tokens: int) -> jax.Array:
        """int32 `[decode_seqs]`: each decode sequence's first row in order, then `tokens`."""
        _, first, count, _ = self.decode_spans(batch)
        place = jnp.where(count > 0, running_total(count > 0) - 1, self.decode_seqs)
        return jnp.full(self.decode_seqs, tokens, jnp.int32).at[place].set(first, mode="drop")


def no_keys(problem: Problem) -> tuple[jax.Array, jax.Array]:
    """The result for rows that see no key."""
    rows = problem.tokens, problem.heads
    return jnp.zeros((*rows, problem.v_dim), problem.dtype), jnp.full(rows, -jnp.inf, jnp.float32)


def count_sinks(lse: jax.Array, sinks: jax.Array | None, batch: Batch) -> jax.Array:
    """The log-sum-exp with each real row's sink in it."""
    if sinks is None:
        return lse
    return jnp.where(batch.locate(len(lse))[2][:, None], jnp.logaddexp(lse, sinks[None]), lse)


def put_rows(
    result: tuple[jax.Array, jax.Array], rows: jax.Array, new: tuple[jax.Array, jax.Array]
) -> tuple[jax.Array, jax.Array]:
    """Overwrites `rows` of an output and its log-sum-exp. Rows past the end are dropped."""
    out, lse = (
        old.at[rows].set(part.astype(old.dtype), mode="drop")
        for old, part in zip(result, new, strict=True)
    )
    return out, lse

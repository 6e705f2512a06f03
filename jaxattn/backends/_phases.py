"""Divides a batch between two schedules, or two backends.

*Decode* takes sequences with few new tokens. They are bound by memory, so their keys are split
among workers. *Prefill* takes the rest, in tiles of many queries.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxattn._core.batch import Batch, Pages
from jaxattn.backends._base import Problem
from pallas_kernels.merge import Partial
from pallas_kernels.schedule import Spans, bucket_of, running_total
from pallas_kernels.scoring import Scoring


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


class Decoding(NamedTuple):
    """Some sequences of one new token, as a batch of their own: row `i` is its sequence `i`'s."""

    batch: Batch
    seqs: jax.Array  # Where each of its sequences was.
    rows: jax.Array  # Where each of its rows was. Its padding has any valid index.
    live: jax.Array  # Which rows are not padding.

    @classmethod
    def of(cls, problem: Problem, batch: Batch, chosen: jax.Array) -> "Decoding":
        place = jnp.arange(min(problem.seqs, problem.tokens) + 1, dtype=jnp.int32)
        count = chosen.sum(dtype=jnp.int32)
        seqs = jnp.minimum(bucket_of(running_total(chosen), place[:-1]), problem.seqs - 1)
        live, rows = place[:-1] < count, jnp.minimum(batch.q_starts[seqs], problem.tokens - 1)
        lengths = jnp.where(live, batch.kv_lens[seqs], 0)
        sight = batch.sight and jax.tree.map(lambda x: x[rows], batch.sight).within(0, lengths)
        return cls(Batch(lengths, jnp.minimum(place, count), sight), seqs, rows, live)

    def take(
        self, q: jax.Array, pages: Pages, scoring: Scoring
    ) -> tuple[Batch, jax.Array, Pages, Scoring]:
        """Its share of a call's arrays."""
        scoring = scoring._replace(bias=scoring.bias and scoring.bias.of_rows(self.rows))
        if scoring.skip_below is not None:
            scoring = scoring._replace(skip_below=scoring.skip_below[self.seqs])
        pages = dataclasses.replace(pages, rows=pages.rows[self.seqs])
        return self.batch, q[self.rows], pages, scoring

    def put(self, result: Partial, own: Partial) -> Partial:
        """The whole batch's result, with these rows overwritten."""
        return put_rows(result, jnp.where(self.live, self.rows, len(result[0])), own)


def decode_problem(problem: Problem) -> Problem:
    """That of a `Decoding` batch."""
    size = min(problem.seqs, problem.tokens)
    return dataclasses.replace(problem, tokens=size, seqs=size, max_q_len=1)


def with_keys_for(batch: Batch, seqs: jax.Array) -> Batch:
    """The same batch, in which the sequences that are not in bool `seqs` have no keys."""
    batch = batch._replace(kv_lens=jnp.where(seqs, batch.kv_lens, 0))
    if batch.sight is None:
        return batch
    seq = batch.locate(batch.sight.start.size)[0]
    return batch._replace(sight=batch.sight.within(0, batch.kv_lens[seq]))


def no_keys(problem: Problem) -> Partial:
    """The result for rows that see no key."""
    rows = problem.tokens, problem.heads
    return jnp.zeros((*rows, problem.v_dim), problem.dtype), jnp.full(rows, -jnp.inf, jnp.float32)


def count_sinks(lse: jax.Array, sinks: jax.Array | None, batch: Batch) -> jax.Array:
    """The log-sum-exp with each real row's sink in it."""
    if sinks is None:
        return lse
    return jnp.where(batch.locate(len(lse))[2][:, None], jnp.logaddexp(lse, sinks[None]), lse)


def put_rows(result: Partial, rows: jax.Array, new: Partial) -> Partial:
    """Overwrites distinct `rows` of an output and its log-sum-exp. Any past the end are dropped."""
    out, lse = (
        old.at[rows].set(part.astype(old.dtype), mode="drop", unique_indices=True)
        for old, part in zip(result, new, strict=True)
    )
    return out, lse

"""Finds the prefixes that neighbouring sequences share, so that each is read once for them all."""

import jax
import jax.numpy as jnp

from jaxattn._core.batch import Batch, Pages
from pallas_kernels.schedule import running_total


def shared_lengths(batch: Batch, pages: Pages) -> tuple[jax.Array, jax.Array]:
    """Each sequence's group, and how many first tokens that group shares; 0 if it is alone.

    A group is a run of neighbours whose rows of the table begin with the same pages.
    """
    seqs, table, cached = len(pages.rows), pages.table[pages.rows], batch.cached
    column = jnp.arange(table.shape[1], dtype=jnp.int32)[None]
    alike = jnp.where(table[1:] != table[:-1], column, column.size).min(axis=1, initial=column.size)
    both_have = jnp.maximum(jnp.minimum(cached[1:], cached[:-1]), 0)
    page_size = pages.k.shape[2]
    links = jnp.pad(jnp.minimum(alike, both_have // page_size) * page_size, (1, 0))

    # One short link would cut a long prefix down to its own length. So only the links of at least
    # some length are kept: the length at which they save the most.
    ordered = jnp.sort(links)
    saved = ordered.astype(jnp.float32) * jnp.arange(seqs, 0, -1, dtype=jnp.float32)
    joined = links >= jnp.maximum(ordered[saved.argmax()], 1)
    group = running_total(~joined) - 1
    longest = jnp.iinfo(jnp.int32).max
    lengths = jnp.full(seqs, longest).at[group].min(jnp.where(joined, links, longest))
    return group, jnp.where(lengths == longest, 0, lengths)


def split(batch: Batch, pages: Pages) -> list[tuple[Batch, jax.Array]]:
    """Two batches, each with its rows of the table: the sequences' own keys, and the shared ones.

    In the second, a group is one sequence with all its members' queries.
    """
    assert batch.sight is not None
    group, lengths = shared_lengths(batch, pages)
    shared = lengths[group][batch.locate(batch.sight.start.size)[0]]
    first = jnp.searchsorted(group, jnp.arange(group.size + 1, dtype=jnp.int32))
    own = batch._replace(sight=batch.sight.within(shared, jnp.iinfo(jnp.int32).max))
    prefix = batch.sight.within(0, shared)._replace(first_draft=None, drafts=None)
    rows = pages.rows.at[first[:-1]].get(mode="clip")
    return [(own, pages.rows), (Batch(lengths, batch.q_starts[first], prefix), rows)]

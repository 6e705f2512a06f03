"""The arrays that describe a step: a ragged batch, and the pages that it reads and writes."""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.schedule import Spans, bucket_of


class Batch(NamedTuple):
    """Sequences whose new tokens are packed end to end. Rows outside all of them are padding."""

    kv_lens: jax.Array  # int32 [seqs]: cached plus new tokens
    q_starts: jax.Array  # int32 [seqs + 1], sorted

    @property
    def spans(self) -> Spans:
        seq = jnp.arange(self.kv_lens.size, dtype=jnp.int32)
        return Spans(seq, self.q_starts[:-1], jnp.diff(self.q_starts), self.kv_lens)

    def clamped(self, *, tokens: int, max_len: int) -> "Batch":
        """The same batch if it is valid; if not, one that at least stays inside the arrays."""
        return Batch(
            jnp.clip(self.kv_lens, 0, max_len), lax.cummax(jnp.clip(self.q_starts, 0, tokens))
        )

    def locate(self, tokens: int) -> tuple[jax.Array, jax.Array, jax.Array]:
        """For each row: its sequence, its position there, and whether it is not padding."""
        row = jnp.arange(tokens, dtype=jnp.int32)
        seq = jnp.minimum(bucket_of(self.q_starts[1:], row), self.kv_lens.size - 1)
        real = (row >= self.q_starts[0]) & (row < self.q_starts[-1])
        return seq, self.kv_lens[seq] - self.q_starts[seq + 1] + row, real


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Pages:
    """Keys and values in pages, and where each sequence's pages are. Look them up with `ids`.

    In a `KVCache`, many layers share `k` and `v`, and the table keeps its rows in place from step
    to step. `offset` and `rows` account for both without slicing or copying either.
    """

    k: jax.Array  # [pages, kv_heads, page_size, dim]
    v: jax.Array  # [pages, kv_heads, page_size, v_dim]
    table: jax.Array  # int32 [table rows, max_pages]
    rows: jax.Array  # int32 [seqs]: each sequence's row of the table
    offset: jax.Array  # int32 []: added to every entry of the table
    extra: dict[str, jax.Array] = dataclasses.field(default_factory=dict)  # Other planes, by role

    def ids(self, seq: jax.Array, columns: jax.Array) -> jax.Array:
        """Indices into `k` and `v`. Those of unused columns may be anything, even out of range."""
        return self.table.at[self.rows[seq], columns].get(mode="clip") + self.offset

    def append(
        self, batch: Batch, k: jax.Array, v: jax.Array, extra: Mapping[str, jax.Array] | None = None
    ) -> "Pages":
        """Writes each real row of the new arrays, all `[tokens, heads, dim]`, at its position."""
        pages, _, page_size, _ = self.k.shape
        seq, position, real = batch.locate(k.shape[0])
        column, slot = jnp.divmod(position, page_size)
        page = self.ids(seq, column)
        writes = real & (position >= 0) & (column < self.table.shape[1]) & (page >= 0)
        page = jnp.where(writes, page, pages)  # Dropped, where a negative index would wrap around.

        def write(plane: jax.Array, new: jax.Array) -> jax.Array:
            # Indexing the heads too keeps the scattered axes in front, or XLA would transpose
            # the whole pool.
            head = jnp.arange(plane.shape[1])[None]
            return plane.at[page[:, None], head, slot[:, None]].set(new, mode="drop")

        planes = jax.tree.map(write, (self.k, self.v, self.extra), (k, v, dict(extra or {})))
        return dataclasses.replace(self, k=planes[0], v=planes[1], extra=planes[2])

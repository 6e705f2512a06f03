"""The arrays that describe a step: a ragged batch, and the pages that it reads and writes."""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxattn._core.formats import Plane, by_page, format_of, head_scale
from pallas_kernels.schedule import Spans, bucket_of
from pallas_kernels.sight import Sight


class Batch(NamedTuple):
    """Sequences whose new tokens are packed end to end. Rows outside all of them are padding."""

    kv_lens: jax.Array  # int32 [seqs]: cached plus new tokens
    q_starts: jax.Array  # int32 [seqs + 1], sorted
    sight: Sight | None = None  # What each row sees, for a problem that has no mask.

    @property
    def spans(self) -> Spans:
        seq = jnp.arange(self.kv_lens.size, dtype=jnp.int32)
        return Spans(seq, self.q_starts[:-1], jnp.diff(self.q_starts), self.kv_lens)

    @property
    def cached(self) -> jax.Array:
        """Each sequence's tokens before this step."""
        return self.kv_lens - jnp.diff(self.q_starts)

    @property
    def shards(self) -> int:
        """How many batches lie end to end here. Each has its own `q_starts`, one entry longer."""
        return self.q_starts.size - self.kv_lens.size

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


class New(NamedTuple):
    """What a step writes to a layer: rows `[tokens, heads, dim]` for each of its planes."""

    k: jax.Array
    v: jax.Array | None
    extra: dict[str, jax.Array]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Pages:
    """Keys and values in pages, and where each sequence's pages are. Look them up with `ids`.

    In a `KVCache`, many layers share `k` and `v`, and the table keeps its rows in place from step
    to step. `offset` and `rows` account for both without slicing or copying either.
    """

    k: Plane  # [pages, kv_heads, page_size, dim]
    v: Plane | None  # [pages, kv_heads, page_size, v_dim]; None if the keys begin with the values
    table: jax.Array  # int32 [table rows, max_pages]
    rows: jax.Array  # int32 [seqs]: each sequence's row of the table
    offset: jax.Array  # int32 []: added to every entry of the table
    extra: dict[str, jax.Array] = dataclasses.field(default_factory=dict)  # Other planes, by role

    @classmethod
    def of(cls, k: Plane, v: Plane | None, table: jax.Array) -> "Pages":
        """Pages of one layer, with a row of `table` for each sequence."""
        return cls(k, v, table, jnp.arange(len(table), dtype=jnp.int32), jnp.int32(0))

    @property
    def head_scales(self) -> tuple[jax.Array, jax.Array] | None:
        """Those of fp8 keys and values. Applied to scores and outputs, they round nothing."""
        k, v = head_scale(self.k), head_scale(self.k if self.v is None else self.v)
        return None if k is None or v is None else (k, v)

    def ids(self, seq: jax.Array, columns: jax.Array) -> jax.Array:
        """Indices into `k` and `v`. Those of unused columns may be anything, even past the end."""
        return jnp.maximum(self._entries(seq, columns), 0)  # A negative index would wrap around.

    def _entries(self, seq: jax.Array, columns: jax.Array) -> jax.Array:
        return self.table.at[self.rows[seq], columns].get(mode="clip") + self.offset

    def append(
        self,
        batch: Batch,
        k: jax.Array | None,
        v: jax.Array | None,
        extra: Mapping[str, jax.Array] | None = None,
    ) -> "Pages":
        """Writes each real row of the new arrays, all `[tokens, heads, dim]`, at its position."""
        pages, _, page_size, _ = self.k.shape
        seq, position, real = batch.locate(len(jax.tree.leaves((k, extra))[0]))
        column, slot = jnp.divmod(position, page_size)
        page = self._entries(seq, column)
        writes = real & (position >= 0) & (column < self.table.shape[1]) & (page >= 0)
        page = jnp.where(writes, page, pages)  # Dropped, where a negative index would wrap around.

        def put(plane: jax.Array, new: jax.Array) -> jax.Array:
            # Indexing the heads too keeps the scattered axes in front, or XLA would transpose
            # the whole pool.
            head = jnp.arange(plane.shape[1])[None]
            return plane.at[page[:, None], head, slot[:, None]].set(
                new, mode="drop", unique_indices=True
            )

        def write(plane: Plane, x: jax.Array | None) -> Plane:
            return plane if x is None else by_page(put, plane, format_of(plane).encode(plane, x))

        extra = self.extra | {role: put(self.extra[role], x) for role, x in (extra or {}).items()}
        keys, values = write(self.k, k), None if self.v is None else write(self.v, v)
        return dataclasses.replace(self, k=keys, v=values, extra=extra)

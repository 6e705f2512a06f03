"""Moves a warpgroup's 64 query rows into shared memory, and its results out."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels._rules import rows_for_tma
from pallas_kernels._tiles import Ref, copy_layout, div, rem, tiled_smem
from pallas_kernels._work import Item
from pallas_kernels.config import ROWS, Config


class QueryRefs(NamedTuple):
    q: Ref
    out: Ref
    lse: Ref


class SlottedQueries:
    """Works for any shape. XLA lays the queries out by KV head, and collects the results.

    `q` is `[kv_heads, tokens * group + padding, dim]`, and each item has its own slot of `out`.
    """

    def __init__(
        self, config: Config, refs: QueryRefs, scratch: dict[str, Any], consumer: jax.Array
    ) -> None:
        self.config, self.refs, self.scratch, self.consumer = config, refs, scratch, consumer
        self.tile = scratch["q"].at[consumer]

    @classmethod
    def scratch_types(cls, config: Config) -> dict[str, Any]:
        types = {"q": tiled_smem((config.tuning.consumers, ROWS, config.head_dim), config.dtype)}
        if config.stored_rows < ROWS:
            types["staging"] = plgpu.SMEM((ROWS, config.stored_columns), jnp.float32)
        return types

    def tokens(self, item: Item, row: jax.Array) -> jax.Array:
        """The token to which each row of the tile belongs."""
        return div(self._first_row(item) + row, self.config.group)

    def load(self, item: Item) -> Ref:
        self._retile(self.refs.q.at[item.head, pl.ds(self._first_row(item), ROWS)])
        return self.tile

    def store(self, item: Item, out: jax.Array, lse: jax.Array) -> None:
        self.refs.lse[item.slot, self.consumer] = lse
        self._store_output(item, out.astype(self.refs.out.dtype))

    def _first_row(self, item: Item) -> jax.Array:
        return item.tile.first_row + self.consumer * self.config.consumer_rows

    def _retile(self, source: Ref) -> None:
        layout = copy_layout(source.shape, source.dtype)
        self.tile[...] = plgpu.load(source, layout=layout, optimized=False)
        if self.config.target.has_wgmma:
            plgpu.commit_smem()

    def _store_output(self, item: Item, out: jax.Array) -> None:
        slot = self.refs.out.at[item.slot, self.consumer]
        parts, rows, columns = slot.shape
        if rows == ROWS:
            _store_untiled(slot.at[0], out)
            return
        # Registers can be stored only 64 rows at a time.
        staging = self.scratch["staging"]
        for part in range(parts):
            _store_untiled(staging, out[:, part * columns : (part + 1) * columns])
            slot[part] = staging[:rows]


class InPlaceQueries(SlottedQueries):
    """TMA reads `q` and writes `out`, both `[tokens, heads, dim]`, one head of the group at a time.

    So a tile's rows run through its tokens once for each head. A tiled copy could start only at
    every eighth token, so the copies go through an untiled buffer.
    """

    @classmethod
    def scratch_types(cls, config: Config) -> dict[str, Any]:
        consumers = config.tuning.consumers
        return super().scratch_types(config) | {
            "staging": plgpu.SMEM((consumers, ROWS, config.head_dim), config.dtype),
            "staged": plgpu.Barrier(num_arrivals=config.group, num_barriers=consumers),
        }

    @property
    def _length(self) -> int:
        return ROWS // self.config.group

    def tokens(self, item: Item, row: jax.Array) -> jax.Array:
        return self._first_token(item) + rem(row, self._length)

    def load(self, item: Item) -> Ref:
        staged = self.scratch["staged"].at[self.consumer]
        for in_smem, in_gmem in self._views(item, self.refs.q, 0, self._length):
            plgpu.copy_gmem_to_smem(in_gmem, in_smem, staged)
        plgpu.barrier_wait(staged)
        self._retile(self.scratch["staging"].at[self.consumer])
        return self.tile

    def _first_token(self, item: Item) -> jax.Array:
        return div(self._first_row(item), self.config.group)

    def _views(self, item: Item, array: Ref, token: Any, count: int) -> list[tuple[Ref, Ref]]:
        """For each head: `count` of the tile's tokens in the staging buffer, and in `array`."""
        staging, group = self.scratch["staging"].at[self.consumer], self.config.group
        tokens = pl.ds(self._first_token(item) + token, count)
        return [
            (
                rows_for_tma(staging, head * self._length + token, stride=1, count=count),
                array.at[tokens, item.head * group + head],
            )
            for head in range(group)
        ]

    def _store_output(self, item: Item, out: jax.Array) -> None:
        self.tile[...] = out  # A detour, but neither store then has bank conflicts.
        rows = plgpu.load(self.tile, layout=copy_layout(out.shape, out.dtype))
        _store_untiled(self.scratch["staging"].at[self.consumer], rows)
        plgpu.commit_smem()

        def copy(token: Any, count: int) -> None:
            for in_smem, in_gmem in self._views(item, self.refs.out, token, count):
                plgpu.copy_smem_to_gmem(in_smem, in_gmem)

        # Rows past the tile's last token belong to the next sequence.
        live = div(item.tile.rows, self.config.group) - self.consumer * self._length
        lax.cond(
            live >= self._length,
            functools.partial(copy, 0, self._length),
            lambda: pl.loop(0, jnp.maximum(live, 0))(functools.partial(copy, count=1)),
        )
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)


def _store_untiled(ref: Ref, value: jax.Array) -> None:
    """A store that is allowed to have bank conflicts, which before JAX 0.12 every store was."""
    if hasattr(plgpu, "store"):
        plgpu.store(ref, value, optimized=False)
    else:
        ref[...] = value

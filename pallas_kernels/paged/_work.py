"""Reads a block's share of the schedule from inside the kernel."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.config import Config
from pallas_kernels.paged._tiles import Ref, div, rem
from pallas_kernels.schedule import Runs, Tiles


class Item(NamedTuple):
    """A tile of queries, a KV head, and the steps `[begin, end)` of its keys. Never empty."""

    tile: Tiles
    head: jax.Array
    begin: jax.Array
    end: jax.Array
    slot: jax.Array  # Where the result goes; see `merge.merge_splits`.
    lead: jax.Array  # A step's number plus this counts the steps that the block took before it.


class Part(NamedTuple):
    """A consumer's share of every item: 64 of its rows, and some of the values' columns."""

    consumer: jax.Array  # Its number in its block.
    rows: jax.Array
    columns: jax.Array

    @classmethod
    def of(cls, config: Config, consumer: jax.Array) -> "Part":
        part = consumer
        if config.blocks_per_worker > 1:
            part += rem(lax.axis_index("block"), config.blocks_per_worker) * config.tuning.consumers
        return cls(consumer, div(part, config.column_parts), rem(part, config.column_parts))


def for_each_item(config: Config, tiles: Ref, runs: Ref, body: Callable[[Item], None]) -> None:
    worker = div(lax.axis_index("block"), config.blocks_per_worker)
    run = Runs(*(runs[worker, field] for field in range(runs.shape[1])))

    def visit(index: jax.Array, taken: jax.Array) -> jax.Array:
        segment = run.first_segment + index
        tile = Tiles(*(tiles[div(segment, config.kv_heads), f] for f in range(tiles.shape[1])))
        skip = jnp.where(index == 0, run.skip, 0)
        stop = jnp.where(index == run.segments - 1, run.stop, tile.steps)
        slot = jnp.where(skip > 0, tiles.shape[0] * config.kv_heads + worker, segment)
        begin, end = tile.first_step + skip, tile.first_step + stop
        body(Item(tile, rem(segment, config.kv_heads), begin, end, slot, taken - begin))
        return taken + stop - skip

    if config.split:
        lax.fori_loop(0, run.segments, visit, jnp.int32(0))
    else:

        @pl.when(run.segments > 0)
        def only_item() -> None:
            visit(jnp.int32(0), jnp.int32(0))

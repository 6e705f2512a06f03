"""Reads a block's share of the schedule from inside the kernel."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.common._tiles import div, rem
from pallas_kernels.config import Config
from pallas_kernels.paged._operands import Operands
from pallas_kernels.schedule import Runs, Tiles


class Item(NamedTuple):
    """A tile of queries, a KV head, and the steps `[begin, end)` of its keys. Never empty."""

    tile: Tiles
    head: jax.Array
    begin: jax.Array
    end: jax.Array
    slot: jax.Array  # Where the result goes, or -1 for its segment's own rows.
    lead: jax.Array  # A step's number plus this counts the steps that the block took before it.
    has_chosen: jax.Array | None = None  # Whether its keys are those of `Paged.chosen`.


class Part(NamedTuple):
    """A consumer's share of every item: some of its rows, and some of the values' columns."""

    consumer: jax.Array  # Its number in its block.
    rows: jax.Array
    columns: jax.Array

    @classmethod
    def of(cls, config: Config, consumer: jax.Array) -> "Part":
        part = consumer
        if config.blocks_per_worker > 1:
            part += rem(lax.axis_index("block"), config.blocks_per_worker) * config.tuning.consumers
        return cls(consumer, div(part, config.column_parts), rem(part, config.column_parts))


def for_each_item(config: Config, refs: Operands, body: Callable[[Item], None]) -> None:
    tiles, runs = refs.tiles, refs.runs
    worker = div(lax.axis_index("block"), config.blocks_per_worker)
    run = Runs(*(runs[worker, field] for field in range(runs.shape[1])))

    def visit(index: jax.Array, taken: jax.Array) -> jax.Array:
        segment = run.first_segment + index
        tile = Tiles(*(tiles[div(segment, config.kv_heads), f] for f in range(tiles.shape[1])))
        skip = jnp.where(index == 0, run.skip, 0)
        stop = jnp.where(index == run.segments - 1, run.stop, tile.steps)
        slot = jnp.where(skip > 0, run.slot, -1)
        begin, end = tile.first_step + skip, tile.first_step + stop
        item = Item(tile, rem(segment, config.kv_heads), begin, end, slot, taken - begin)
        if refs.pages.chosen is not None:
            item = _with_chosen_keys(config, item, refs.pages.chosen[tile.seq, item.head, 0])
        body(item)
        return taken + item.end - item.begin

    if config.split:
        lax.fori_loop(0, run.segments, visit, jnp.int32(0))
    else:

        @pl.when(run.segments > 0)
        def only_item() -> None:
            visit(jnp.int32(0), jnp.int32(0))


def _with_chosen_keys(config: Config, item: Item, keys: jax.Array) -> Item:
    """The schedule serves every layer, so it is for the most keys that one can choose."""
    tile, size = item.tile, config.tuning.keys
    has_chosen = (keys >= 0) & (tile.kv_len > 0)  # Padding has sequence 0's number, but no keys.
    keys = jnp.where(has_chosen, keys, tile.kv_len)
    tile = tile._replace(
        shift=tile.shift + keys - tile.kv_len,
        kv_len=keys,
        live_stop=jnp.minimum(tile.live_stop, keys),
        clear_end=jnp.minimum(tile.clear_end, div(keys, size)),
    )
    end = jnp.maximum(jnp.minimum(item.end, div(keys + (size - 1), size)), item.begin + 1)
    return item._replace(tile=tile, end=end, has_chosen=has_chosen)

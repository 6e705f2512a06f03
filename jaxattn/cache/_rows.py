"""Reorders or repeats the rows of a fixed batch."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec as P

from jaxattn._core import checks
from jaxattn._core.formats import nan_bits
from jaxattn._core.mesh import Placement
from jaxattn.cache._allocation import check_batch_fits, owned_table
from jaxattn.cache._kv_cache import KVCache, check_cache
from jaxattn.cache._spec import CacheSpec


def take_rows(cache: KVCache, rows: jax.Array) -> KVCache:
    """A fixed batch whose row `i` is a copy of row `rows[i]`. Pure, so it runs inside `jit`.

    Use it for beam search, or to sample `n` times from one prefill. Index `cached_lens`, and
    whatever else you keep for each row, by `rows` too.

    Args:
        rows: int32 `[new batch]`, of any length up to `spec.max_seqs`. An index outside the batch
            is an error. Inside `jit`, where that cannot be raised, it gives a row of NaN.
            Inside your own `shard_map`, they are among that device's rows.
    """
    check_cache(cache)
    if cache.batch is None:
        raise ValueError("cache was made for a CacheManager. Copy a sequence with manager.fork.")
    rows = checks.indices("rows", rows, "batch")
    check_batch_fits(cache.spec, checks.count("len(rows)", len(rows)))
    if checks.known(rows) and not all(0 <= row < cache.batch for row in np.asarray(rows).tolist()):
        raise ValueError(f"rows must lie in [0, {cache.batch}), the cache's batch; got {rows}.")
    if jax.sharding.get_abstract_mesh().manual_axes:  # A caller's `shard_map` has a part of it.
        own, stored = len(cache.tables[0]), cache.placement.stored_rows(cache.batch)
        before, after = min(own, cache.batch), len(rows) * (stored // own)
    else:
        before, after = cache.batch, len(rows)
    placement = cache.placement.following(cache.tables[0], rows)
    planes, tables = _take(cache.spec, placement, before, cache.planes, cache.tables[0], rows)
    return dataclasses.replace(cache, planes=planes, tables=tables, batch=after)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _take(spec: CacheSpec, placement: Placement, batch: int, *arrays: Any) -> Any:
    axis, shards = placement.batch_axis, placement.shards(placement.batch_axis)

    def shard(planes: tuple[dict[str, jax.Array], ...], table: jax.Array, rows: jax.Array) -> Any:
        me = 0 if axis is None else lax.axis_index(axis)
        rows = jnp.pad(rows, (0, placement.stored_rows(len(rows)) - len(rows)))
        rows = lax.dynamic_index_in_dim(rows.reshape(shards, -1), me, keepdims=False)
        owner, place = jnp.divmod(rows, len(table))

        def take(plane: jax.Array, layers: int, nan: int | None) -> jax.Array:
            """The shards pass their rows round a ring, so that no device holds them all."""
            held = plane.reshape(layers, len(table), -1, *plane.shape[1:])
            floats = jnp.issubdtype(plane.dtype, jnp.floating)
            taken = jnp.full((), jnp.nan if floats else nan or 0, plane.dtype)
            for turn in range(shards):
                if turn:
                    held = lax.ppermute(held, axis, [((i + 1) % shards, i) for i in range(shards)])
                here = (owner == (me + turn) % shards) & (rows < batch)
                here = jnp.expand_dims(here, (0, *range(2, held.ndim)))
                taken = jnp.where(here, held.at[:, place].get(mode="promise_in_bounds"), taken)
            return taken.reshape(-1, *plane.shape[1:])

        nans = nan_bits(spec.kv_dtype)
        stacks: Any = *spec.stacks, *spec.state_stacks
        taken = tuple(
            {role: take(x, len(stack.layers), nans.get(role)) for role, x in own.items()}
            for stack, own in zip(stacks, planes, strict=True)
        )
        return taken, tuple(owned_table(spec, pool, len(rows)) for pool in spec.pools)

    pool = P(axis, placement.head_axis)
    return placement.run(shard, arrays, (pool, P(axis), P()), (pool, P(axis)))

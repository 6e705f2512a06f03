"""Checks that a cache's arrays still have the shapes and dtypes that its spec gave them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jaxattn._core.formats import FORMATS
from jaxattn.cache._allocation import pages_per_row

if TYPE_CHECKING:
    from jaxattn.cache._kv_cache import KVCache

Shape = tuple[int | None, ...]  # `None` is any size.


def check_shapes(cache: KVCache, *, heads: bool) -> None:
    """Leave `heads` unchecked where the cache may have been put together from per-device ones."""
    for name, array, shape, dtype in _expected(cache, heads):
        got = getattr(array, "shape", ())
        fits = len(got) == len(shape) and all(
            n in (None, m) for n, m in zip(shape, got, strict=True)
        )
        if not fits or array.dtype != dtype:
            raise ValueError(
                f"cache has {name} of {getattr(array, 'dtype', type(array).__name__)} {got}, but "
                f"its spec gives {np.dtype(dtype)} {str(shape).replace('None', '_')}. These arrays "
                "hold pages and not rows, so they cannot be indexed, repeated or cast with "
                "jax.tree.map. To reorder or copy sequences, use ja.take_rows or manager.fork."
            )


def _expected(cache: KVCache, heads: bool) -> Iterator[tuple[str, Any, Shape, Any]]:
    spec, placement = cache.spec, cache.placement
    copies = placement.shards(placement.batch_axis)
    rows = placement.stored_rows(cache.batch) if cache.batch else spec.max_seqs * copies
    if jax.sharding.get_abstract_mesh().manual_axes:  # A `shard_map` gives each device a part.
        part = (*np.shape(cache.tables[0]), 0)[0]
        if part and rows % part == 0 and (cache.batch or part % spec.max_seqs == 0):
            rows, copies = part, part // spec.max_seqs
        heads = False

    def stored(count: int) -> int | None:
        return max(count, placement.shards(placement.head_axis)) if heads else None

    paged, recurrent = cache.planes[: len(spec.stacks)], cache.planes[len(spec.stacks) :]
    for stack, arrays, scales in zip(spec.stacks, paged, cache.scales, strict=True):
        pool, layers = spec.pools[stack.pool], len(stack.layers)
        pages = layers * (rows * pages_per_row(spec, pool) if cache.batch else copies * pool.pages)
        for plane in stack.planes:
            shape = pages, stored(plane.heads), *plane.page_shape(spec.page_size)[1:]
            yield f"{plane.role} pages", arrays.get(plane.role), shape, plane.dtype
        for role, (count, *rest), dtype in stack.state:
            yield role, arrays.get(role), (layers * rows, stored(count), *rest), dtype
        if FORMATS[stack.kv_dtype].head_scaled:
            yield "scales", scales, (2, layers, stored(stack.planes[0].heads)), np.float32
    for states, arrays in zip(spec.state_stacks, recurrent, strict=True):
        pool = next(pool for pool in spec.pools if pool.recurrent)
        slots = rows * pages_per_row(spec, pool) if cache.batch else copies * pool.pages
        own = states.arrays(slots, cache.batch and rows)
        for role, ((lead, count, *rest), dtype) in own.items():
            yield f"recurrent {role}", arrays.get(role), (lead, stored(count), *rest), dtype
    for pool, table in zip(spec.pools, cache.tables, strict=True):
        yield "a page table", table, (rows, spec.table_width(pool)), np.int32

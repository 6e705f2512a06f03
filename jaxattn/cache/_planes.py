"""Converts between a stack's arrays by role and the `Pages` of one of its layers."""

from typing import Any

import jax
from jax import lax

from jaxattn._core.batch import Pages
from jaxattn._core.formats import INT8, Quantized
from jaxattn.cache._kv_cache import KVCache


def layer_pages(cache: KVCache, index: int, place: jax.Array, rows: jax.Array) -> Pages:
    """The pages of a stack's layer number `place`, for the sequences in these table rows."""
    stack, own, scales = cache.spec.stacks[index], dict(cache.planes[index]), cache.scales[index]
    offset = place * (len(own["key"]) // len(stack.layers))

    def take(number: int, role: str) -> Any:
        values = own.pop(role, None)
        if values is None or cache.spec.kv_dtype is None:
            return values
        if scales is None:
            return Quantized(values, own.pop(f"{role}_scale"))
        return Quantized(values, lax.dynamic_index_in_dim(scales[number], place, keepdims=False))

    k, v = take(0, "key"), take(1, "value")
    return Pages(k, v, cache.tables[stack.pool], rows, offset, own)


def by_role(pages: Pages) -> dict[str, jax.Array]:
    planes = dict(pages.extra)
    for role, plane in ("key", pages.k), ("value", pages.v):
        if isinstance(plane, Quantized):
            planes[role] = plane.values
            if plane.dtype == INT8:
                planes[f"{role}_scale"] = plane.scale
        elif plane is not None:
            planes[role] = plane
    return planes

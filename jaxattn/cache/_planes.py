"""Converts between a stack's arrays by role and the `Pages` of one of its layers."""

import jax
from jax import lax

from jaxattn._core.batch import Pages
from jaxattn._core.formats import FORMATS, Plane, format_of
from jaxattn.cache._kv_cache import KVCache


def layer_pages(cache: KVCache, index: int, place: jax.Array, rows: jax.Array) -> Pages:
    """The pages of a stack's layer number `place`, for the sequences in these table rows."""
    stack, own, scales = cache.spec.stacks[index], dict(cache.planes[index]), cache.scales[index]
    offset = place * (len(own["key"]) // len(stack.layers))
    stored = FORMATS[stack.kv_dtype]

    def take(i: int, role: str) -> Plane:
        scale = None if scales is None else lax.dynamic_index_in_dim(scales[i], place, 0, False)
        return stored.join([own.pop(role + suffix) for suffix in stored.suffixes], scale)

    k, v = take(0, "key"), None if stack.latent else take(1, "value")
    return Pages(k, v, cache.tables[stack.pool], rows, offset, own)


def by_role(pages: Pages) -> dict[str, jax.Array]:
    planes, stored = dict(pages.extra), format_of(pages.k)
    for role, plane in ("key", pages.k), ("value", pages.v):
        if plane is not None:
            roles = (role + suffix for suffix in stored.suffixes)
            planes.update(zip(roles, stored.parts(plane), strict=True))
    return planes

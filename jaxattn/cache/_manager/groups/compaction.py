"""The device's part in evicting from a prompt: copies the keys that stay into other pages."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec as P

from jaxattn._core.batch import Batch
from jaxattn._core.mesh import Placement
from jaxattn._support import undo
from jaxattn.cache._draft import Arrays, Draft
from jaxattn.cache._kv_cache import KVCache
from jaxattn.cache._planes import by_role, layer_pages
from jaxattn.cache._spec import CacheSpec


def widths(spec: CacheSpec, pool: int) -> list[int]:
    """The sizes, in pages, to which a prompt is padded."""
    least = 2 * spec.pages_for(spec.pools[pool].prompt_budget)
    doubling = (least << n for n in range(spec.max_pages.bit_length()))
    return [*(width for width in doubling if width < spec.max_pages), spec.max_pages]


@undo.uninterrupted
def compact(
    draft: Draft, pool: int, row: int, length: int, sources: np.ndarray, targets: np.ndarray
) -> None:
    """The prompt is in the pages `sources`, which the distinct `targets` may overlap.

    With a `length` of 0, it is only compiled, and neither is used.
    """
    width = next(width for width in widths(draft.spec, pool) if width >= sources.size)
    tables = (np.pad(sources, (0, width - sources.size))[None], targets[None].copy())
    given = draft.planes(), draft.scales, np.array([row, length], np.int32), *tables
    draft.changed |= _compact(draft.spec, draft.placement, pool, *given)


@functools.partial(jax.jit, static_argnums=(0, 1, 2), donate_argnums=3)
def _compact(spec: CacheSpec, placement: Placement, pool: int, *arrays: Any) -> Arrays:
    def shard(planes: Any, scales: Any, numbers: jax.Array, sources: Any, targets: Any) -> Any:
        row, length = numbers

        def one_layer(index: int, place: jax.Array, planes: Any) -> Any:
            cache = KVCache(planes, (sources,) * len(spec.pools), scales, spec, None, placement)
            own = _compact_layer(cache, index, place, row, length, targets)
            return *planes[:index], own, *planes[index + 1 :]

        for index, stack in enumerate(spec.stacks):
            if stack.pool == pool:
                layers = jnp.where(length > 0, len(stack.layers), 0).astype(jnp.int32)
                body = functools.partial(one_layer, index)
                planes = lax.fori_loop(jnp.int32(0), layers, body, planes)
        return planes

    heads = placement.head_axis
    specs = P(None, heads), P(None, None, heads), P(), P(), P()
    planes = placement.run(shard, arrays, specs, specs[0])
    return {(i, role): array for i, own in enumerate(planes) for role, array in own.items()}


def _compact_layer(
    cache: KVCache, index: int, place: Any, row: Any, length: Any, targets: jax.Array
) -> dict[str, jax.Array]:
    spec, stack, planes = cache.spec, cache.spec.stacks[index], list(cache.planes)
    budget, first = spec.pools[stack.pool].prompt_budget, jnp.zeros(1, jnp.int32)
    assert stack.sparse is not None and budget is not None
    pages = layer_pages(cache, index, place, first)
    state = {s.role: pages.extra[s.role][place * spec.max_seqs + row] for s in stack.state}
    kept = stack.sparse.choose_kept(pages, state, length)

    kept = jnp.pad(kept, ((0, 0), (0, -budget % spec.page_size)), mode="edge")
    column, slot = jnp.divmod(
        kept.reshape(len(kept), -1, spec.page_size).swapaxes(0, 1), spec.page_size
    )
    page, head = pages.ids(first[0], column), jnp.arange(len(kept), dtype=jnp.int32)[None, :, None]
    planes[index] = own = dict(planes[index])
    for role in (plane.role for plane in stack.planes if plane.tokens == 1):
        moved = own[role].at[page, head, slot].get(mode="clip")
        own[role] = own[role].at[targets[0] + pages.offset].set(moved, unique_indices=True)

    cache = dataclasses.replace(cache, planes=tuple(planes), tables=(targets,) * len(spec.pools))
    batch = Batch(jnp.full(1, budget, jnp.int32), jnp.array([0, budget], jnp.int32))
    return by_role(stack.sparse.summarise(layer_pages(cache, index, place, first), batch, budget))

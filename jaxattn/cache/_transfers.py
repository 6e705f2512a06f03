"""Moves whole pages, with all their layers and planes: within the device, and to and from the host.

Nothing here waits for the device.
"""

import collections
import dataclasses
import functools
import operator
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec as P

from jaxattn._mesh import Placement
from jaxattn.cache._blocks import Moves
from jaxattn.cache._pytrees import KVCache
from jaxattn.cache._spec import CacheSpec

Planes = Any  # A pool's arrays, by stack and role: [layers * pages, heads, page_size, dim].
Parcel = Any  # The same for some pages: [count, layers, heads, page_size, dim].
_AT_ONCE = 64  # Pages in a parcel. This bounds its memory, and the shapes to compile.


class Transfers:
    """Carries out one pool's `Moves`, and keeps its host tier."""

    def __init__(self, spec: CacheSpec, pool: int, host_pages: int) -> None:
        self._pages = spec.pools[pool].pages
        self._stacks = [i for i, stack in enumerate(spec.stacks) if stack.pool == pool]
        self._host = [
            {
                role: np.zeros((host_pages, len(stack.layers), heads, spec.page_size, dim), dtype)
                for role, heads, dim, dtype in stack.planes
            }
            for stack in (spec.stacks[i] for i in self._stacks)
        ]
        # Parcels on their way to the host, each with its slots; -1 for a slot written again since.
        self._in_flight: collections.deque[tuple[np.ndarray, Parcel]] = collections.deque()

    def apply(self, cache: KVCache, moves: Moves) -> KVCache:
        """Consumes `cache`, if anything moves."""
        self._land()
        if not any(source.size for source, _ in moves):
            return cache
        planes = [cache.planes[i] for i in self._stacks]
        where = cache.placement.following(cache.tables[0]), self._pages
        arriving = self._fetch(*moves.restores)
        for pages, slots in _in_parcels(*moves.offloads):
            self._send(slots, _gather(*where, planes, _padded(pages, 0)))
        for pages, parcel in arriving:
            planes = _scatter(*where, planes, pages, parcel)
        for pages, targets in _in_parcels(*moves.copies):
            parcel = _gather(*where, planes, _padded(pages, 0))
            planes = _scatter(*where, planes, _padded(targets, -1), parcel)
        return self._with(cache, planes)

    def warm_up(self, cache: KVCache) -> KVCache:
        """Consumes `cache`, and moves a parcel of every size to nowhere."""
        planes = [cache.planes[i] for i in self._stacks]
        where = cache.placement.following(cache.tables[0]), self._pages
        hosted = len(jax.tree.leaves(self._host)[0]) > 0
        most = min(_AT_ONCE, self._pages, self._pages if hosted else cache.spec.max_seqs)
        for power in range((most - 1).bit_length() + 1):
            first, nowhere = np.zeros(2**power, np.int32), np.full(2**power, -1, np.int32)
            planes = _scatter(*where, planes, nowhere, _gather(*where, planes, first))
            if hosted:
                parcel = jax.tree.map(operator.itemgetter(first), self._host)
                planes = _scatter(*where, planes, nowhere, parcel)
        return self._with(cache, planes)

    def _with(self, cache: KVCache, planes: Planes) -> KVCache:
        moved = dict(enumerate(cache.planes)) | dict(zip(self._stacks, planes, strict=True))
        return dataclasses.replace(cache, planes=tuple(moved.values()))

    def _send(self, slots: np.ndarray, parcel: Parcel) -> None:
        for array in jax.tree.leaves(parcel):
            array.copy_to_host_async()
        for older, _ in self._in_flight:
            older[np.isin(older, slots)] = -1
        self._in_flight.append((_padded(slots, -1), parcel))

    def _land(self) -> None:
        while self._in_flight and all(x.is_ready() for x in jax.tree.leaves(self._in_flight[0][1])):
            slots, parcel = self._in_flight.popleft()
            for host, array in zip(*map(jax.tree.leaves, (self._host, parcel)), strict=True):
                copies = array.shape[2] // host.shape[2]  # Of a head that several devices store.
                host[slots[slots >= 0]] = np.asarray(array)[slots >= 0, :, ::copies]

    def _fetch(self, slots: np.ndarray, pages: np.ndarray) -> list[tuple[np.ndarray, Parcel]]:
        """Parcels with these slots' content, each with the pages that it goes to."""
        if not slots.size:
            return []
        parcels, page_of = [], dict(zip(slots.tolist(), pages.tolist(), strict=True))
        for sent, parcel in self._in_flight:  # Still on the device, so there is no need to wait.
            wanted = np.array([page_of.pop(slot, -1) for slot in sent.tolist()], np.int32)
            if wanted.max() >= 0:
                parcels.append((wanted, parcel))
        for slots, pages in _in_parcels(*np.array([*page_of.items()], int).reshape(-1, 2).T):
            parcel = jax.tree.map(operator.itemgetter(_padded(slots, 0)), self._host)
            parcels.append((_padded(pages, -1), parcel))
        return parcels


def _in_parcels(sources: np.ndarray, targets: np.ndarray) -> Iterator[tuple[np.ndarray, ...]]:
    for start in range(0, sources.size, _AT_ONCE):
        yield sources[start : start + _AT_ONCE], targets[start : start + _AT_ONCE]


def _padded(ids: np.ndarray, fill: int) -> np.ndarray:
    """A new array whose size is a power of two, so that few shapes are compiled."""
    padded = np.full(1 << (ids.size - 1).bit_length(), fill, np.int32)
    padded[: ids.size] = ids
    return padded


def _in_every_layer(plane: jax.Array, pool_pages: int, pages: jax.Array) -> jax.Array:
    """`[count, layers]` indices into a plane; past its end for a page of -1."""
    starts = jnp.arange(0, len(plane), pool_pages, dtype=jnp.int32)
    return jnp.where(pages[:, None] >= 0, pages[:, None] + starts[None], len(plane))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _gather(placement: Placement, pool_pages: int, planes: Planes, pages: jax.Array) -> Parcel:
    def shard(planes: Planes, pages: jax.Array) -> Parcel:
        return jax.tree.map(lambda x: x[_in_every_layer(x, pool_pages, pages)], planes)

    heads = placement.head_axis
    return placement.map(shard, (P(None, heads), P()), P(None, None, heads))(planes, pages)


@functools.partial(jax.jit, static_argnums=(0, 1), donate_argnums=2)
def _scatter(
    placement: Placement, pool_pages: int, planes: Planes, pages: jax.Array, parcel: Parcel
) -> Planes:
    def shard(planes: Planes, pages: jax.Array, parcel: Parcel) -> Planes:
        def put(plane: jax.Array, new: jax.Array) -> jax.Array:
            return plane.at[_in_every_layer(plane, pool_pages, pages)].set(new, mode="drop")

        return jax.tree.map(put, planes, parcel)

    def for_each_device(plane: jax.Array, new: jax.Array) -> jax.Array:
        copies = plane.shape[1] // new.shape[2]
        return new if copies == 1 else new.repeat(copies, axis=2)

    parcel = jax.tree.map(for_each_device, planes, parcel)
    pool, parcels = P(None, placement.head_axis), P(None, None, placement.head_axis)
    return placement.map(shard, (pool, P(), parcels), pool)(planes, pages, parcel)

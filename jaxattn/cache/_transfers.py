"""Moves whole pages, with all their layers and planes: within the device, and to and from the host.

It also moves the state that a sparse algorithm keeps in table rows. Nothing here waits for
the device.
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
from jaxattn.cache._kv_cache import KVCache
from jaxattn.cache._spec import CacheSpec

Planes = Any  # A pool's arrays, by stack and role: [layers * pages, heads, page_size, dim].
Parcel = Any  # The same for some pages: [count, layers, heads, page_size, dim].
_AT_ONCE = 64  # Pages in a parcel. This bounds its memory, and the shapes to compile.


class Transfers:
    """Carries out one pool's `Moves`, and keeps its host tier."""

    def __init__(self, spec: CacheSpec, pool: int, host_pages: int) -> None:
        self._pages = spec.pools[pool].pages
        stacks = {i: stack for i, stack in enumerate(spec.stacks) if stack.pool == pool}
        self._roles = {i: [plane.role for plane in stack.planes] for i, stack in stacks.items()}
        self._host = [
            {
                p.role: np.zeros(
                    (host_pages, len(stack.layers), *p.page_shape(spec.page_size)), p.dtype
                )
                for p in stack.planes
            }
            for stack in stacks.values()
        ]
        # Parcels on their way to the host, each with its slots; -1 for a slot written again since.
        self._in_flight: collections.deque[tuple[np.ndarray, Parcel]] = collections.deque()

    def apply(self, cache: KVCache, moves: Moves) -> KVCache:
        """Consumes `cache`, if anything moves."""
        self._land()
        if not any(source.size for source, _ in moves):
            return cache
        planes = _arrays(cache, self._roles)
        where = cache.placement.following(cache.tables[0]), self._pages
        arriving = self._fetch(*moves.restores)
        for pages, slots in _in_parcels(*moves.offloads):
            self._send(slots, _gather(*where, planes, _padded(pages, 0)))
        for pages, parcel in arriving:
            planes = _scatter(*where, planes, pages, parcel)
        for pages, targets in _in_parcels(*moves.copies):
            parcel = _gather(*where, planes, _padded(pages, 0))
            planes = _scatter(*where, planes, _padded(targets, -1), parcel)
        return _with(cache, self._roles, planes)

    def warm_up(self, cache: KVCache) -> KVCache:
        """Consumes `cache`, and moves a parcel of every size to nowhere."""
        planes = _arrays(cache, self._roles)
        where = cache.placement.following(cache.tables[0]), self._pages
        hosted = len(jax.tree.leaves(self._host)[0]) > 0
        most = min(_AT_ONCE, self._pages, self._pages if hosted else cache.spec.max_seqs)
        for power in range((most - 1).bit_length() + 1):
            first, nowhere = np.zeros(2**power, np.int32), np.full(2**power, -1, np.int32)
            planes = _scatter(*where, planes, nowhere, _gather(*where, planes, first))
            if hosted:
                parcel = jax.tree.map(operator.itemgetter(first), self._host)
                planes = _scatter(*where, planes, nowhere, parcel)
        return _with(cache, self._roles, planes)

    def _send(self, slots: np.ndarray, parcel: Parcel) -> None:
        for array in jax.tree.leaves(parcel):
            array.copy_to_host_async()
        for older, _ in self._in_flight:
            older[np.isin(older, slots)] = -1
        self._in_flight.append((_padded(slots, -1), parcel))

    def _land(self) -> None:
        while self._in_flight and _is_ready(self._in_flight[0][1]):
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


@dataclasses.dataclass
class Saved:
    """One row's state, once `RowState.apply` has read it."""

    parcel: Parcel = None


class RowState:
    """Copies the stacks' `state` out of rows and into rows, in the order in which it was asked."""

    def __init__(self, spec: CacheSpec) -> None:
        self._roles = {i: [s.role for s in stack.state] for i, stack in enumerate(spec.stacks)}
        self._waiting: list[tuple[int, Saved]] = []  # An empty one is filled, a full one read.
        self._in_flight: collections.deque[Saved] = collections.deque()

    def save(self, row: int, *, to_host: bool = False) -> Saved:
        self._waiting.append((row, saved := Saved()))
        if to_host:
            self._in_flight.append(saved)
        return saved

    def load(self, row: int, saved: Saved) -> None:
        self._waiting.append((row, saved))

    def apply(self, cache: KVCache) -> KVCache:
        """Consumes `cache`, if anything moves."""
        for row, saved in self._waiting:
            where = cache.placement.following(cache.tables[0]), cache.spec.max_seqs
            state, rows = _arrays(cache, self._roles), np.array([row], np.int32)
            if saved.parcel is None:
                saved.parcel = _gather(*where, state, rows)
            else:
                cache = _with(cache, self._roles, _scatter(*where, state, rows, saved.parcel))
        self._waiting.clear()
        while self._in_flight and _is_ready(self._in_flight[0].parcel):
            saved = self._in_flight.popleft()
            saved.parcel = jax.tree.map(np.array, saved.parcel)
        return cache

    def warm_up(self, cache: KVCache) -> KVCache:
        """Consumes `cache`, and puts row 0's state back, from the device and from the host."""
        self.load(0, saved := self.save(0))
        cache = self.apply(cache)
        self.load(0, Saved(jax.tree.map(np.array, saved.parcel)))
        return self.apply(cache)


def _arrays(cache: KVCache, roles: dict[int, list[str]]) -> Planes:
    return [{role: cache.planes[i][role] for role in own} for i, own in roles.items()]


def _with(cache: KVCache, roles: dict[int, list[str]], arrays: Planes) -> KVCache:
    moved = dict(zip(roles, arrays, strict=True))
    planes = (own | moved.get(i, {}) for i, own in enumerate(cache.planes))
    return dataclasses.replace(cache, planes=tuple(planes))


def _is_ready(parcel: Parcel) -> bool:
    return all(array.is_ready() for array in jax.tree.leaves(parcel))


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

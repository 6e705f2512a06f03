"""Moves whole pages, with all their layers and planes: within the device, and to and from the host.

It also moves the state that a sparse algorithm keeps in table rows. Nothing here waits for
the device.
"""

import collections
import dataclasses
import functools
import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec as P

from jaxattn._core.mesh import Placement
from jaxattn._support import undo
from jaxattn.cache._draft import Arrays, Draft, Key
from jaxattn.cache._manager.blocks import BlockPool, Content, Later, Moves
from jaxattn.cache._manager.pinned import have_arrived, start_copy
from jaxattn.cache._spec import CacheSpec

Parcel = dict[Key, Any]  # Some pages of a pool's arrays: [count, layers, heads, page_size, dim].
_AT_ONCE = 64  # Pages in a parcel. This bounds its memory, and the shapes to compile.


@dataclasses.dataclass
class _Shelf:
    """The arrays that have `size` entries for each layer: a pool's pages, or the rows' state."""

    keys: list[Key]
    size: int

    def read(self, draft: Draft, entries: np.ndarray) -> Parcel:
        return _gather(draft.placement, self.size, draft.arrays(self.keys), entries)

    @undo.uninterrupted
    def write(self, draft: Draft, entries: np.ndarray, parcel: Parcel) -> None:
        """An entry of -1 is left out. The others are distinct."""
        arrays = draft.arrays(self.keys)
        draft.changed |= _scatter(draft.placement, self.size, arrays, entries, parcel)


class _Sent(NamedTuple):
    """A parcel on its way to the host."""

    slots: np.ndarray  # -1 for one that has been written again since.
    parcel: Parcel  # On the device.
    copy: Parcel


class Transfers:
    """Carries out one pool's `Moves`, and keeps its host tier.

    What a call overwrites is kept until it returns. If it is undone, the next puts that back first.
    """

    def __init__(self, spec: CacheSpec, index: int, pool: BlockPool) -> None:
        self._pool, self._tiered = spec.pools[index], pool.has_lower_tier
        self._just_freed = pool.just_freed
        self._host = {
            key: np.zeros((pool.host_pages, *shape), dtype)
            for key, shape, dtype in contents_of(spec, index)
        }
        self._at_once = 1 if self._pool.recurrent else _AT_ONCE  # A state is as large as many.
        self._pages = _Shelf([*self._host], self._pool.pages)
        self._in_flight: list[_Sent] = []
        self._to_put_back: collections.deque[tuple[np.ndarray, Parcel]] = collections.deque()

    def catch_up(self, draft: Draft) -> None:
        """Does what earlier calls left to do. It need not be undone, and may be repeated."""
        while self._to_put_back:
            self._pages.write(draft, *self._to_put_back[0])
            self._to_put_back.popleft()
        self._land()

    def apply(self, draft: Draft, moves: Moves) -> None:
        if moves.rescue:
            moves.rescue(functools.partial(self.read, draft))
        if not any(
            to.size for _, to in (moves.offloads, moves.restores, moves.copies, moves.loads)
        ):
            return
        arriving = self._fetch(*moves.restores)
        for pages, slots in self._in_parcels(*moves.offloads):
            self._send(slots, self._keep(draft, pages))
        targets = np.concatenate([moves.restores[1], moves.loads[1], moves.copies[1]])
        self.protect(draft, np.setdiff1d(targets, moves.offloads[0]))
        for pages, parcel in arriving:
            self._pages.write(draft, pages, parcel)
        self._load(draft, *moves.loads)
        for pages, targets in self._in_parcels(*moves.copies):
            parcel = self._pages.read(draft, _padded(pages, 0))
            self._pages.write(draft, _padded(targets, -1), parcel)

    def read(
        self, draft: Draft, pages: np.ndarray, slots: np.ndarray, *, at_once: bool = False
    ) -> list[Later]:
        """Starts to copy blocks out, each from its page or, where that is -1, from its slot.

        `at_once` takes all the pages in one parcel, whose shape `warm_up` may not have compiled.
        That is copied only when it is read, straight to where it stays.
        """
        heads = {key: host.shape[2] for key, host in self._host.items()}
        found: dict[int, tuple[Parcel, int]] = {}
        here = np.flatnonzero(pages >= 0)
        for (some,) in [[here]] if at_once and here.size else self._in_parcels(here):
            parcel = self._pages.read(draft, _padded(pages[some], 0))
            copy = parcel if at_once else start_copy(parcel)
            found |= {i: (copy, row) for row, i in enumerate(some.tolist())}
        wanted = {slots.item(i): i for i in np.flatnonzero(pages < 0).tolist()}
        for sent, _, copy in self._in_flight if wanted else ():
            rows = enumerate(sent.tolist())
            found |= {wanted.pop(slot): (copy, row) for row, slot in rows if slot in wanted}
        if wanted:
            copy = {key: host[[*wanted]] for key, host in self._host.items()}
            found |= {i: (copy, row) for row, i in enumerate(wanted.values())}
        return [functools.partial(_one_of, heads, *found[i]) for i in range(pages.size)]

    def protect(self, draft: Draft, pages: np.ndarray) -> None:
        """Call it before these pages are overwritten."""
        for (some,) in self._in_parcels(pages[self._just_freed(pages)]):
            self._keep(draft, some)

    def warm_up(self, draft: Draft) -> None:
        """Moves a parcel of every size to nowhere."""
        copied = max(draft.spec.max_seqs, draft.spec.pages_for(self._pool.prompt_budget or 0))
        most = min(self._at_once, self._pool.pages, self._pool.pages if self._tiered else copied)
        for power in range((most - 1).bit_length() + 1):
            first, nowhere = np.zeros(2**power, np.int32), np.full(2**power, -1, np.int32)
            self._pages.write(draft, nowhere, self._pages.read(draft, first))
            if self._tiered:
                self._pages.write(draft, nowhere, self._empty(2**power))

    def _empty(self, count: int) -> Parcel:
        return {key: np.zeros((count, *x.shape[1:]), x.dtype) for key, x in self._host.items()}

    def _load(self, draft: Draft, contents: Sequence[Content], pages: np.ndarray) -> None:
        for some, own in self._in_parcels(np.arange(pages.size), pages):
            parcel = self._empty((targets := _padded(own, -1)).size)
            for key, array in parcel.items():
                np.stack([contents[i][key] for i in some], out=array[: some.size])
            self._pages.write(draft, targets, parcel)

    def _in_parcels(self, *ids: np.ndarray) -> Iterator[list[np.ndarray]]:
        for start in range(0, ids[0].size, self._at_once):
            yield [each[start : start + self._at_once] for each in ids]

    def _keep(self, draft: Draft, pages: np.ndarray) -> Parcel:
        parcel = self._pages.read(draft, _padded(pages, 0))
        undo.record(self._to_put_back.append, (_padded(pages, -1), parcel))
        return parcel

    def _send(self, slots: np.ndarray, parcel: Parcel) -> None:
        older = [
            sent._replace(slots=np.where(np.isin(sent.slots, slots), -1, sent.slots))
            for sent in self._in_flight
        ]
        undo.keep_attributes(self)
        self._in_flight = [*older, _Sent(_padded(slots, -1), parcel, start_copy(parcel))]

    def _land(self) -> None:
        while self._in_flight and have_arrived(self._in_flight[0].copy):
            slots, _, parcel = self._in_flight[0]
            for key, host in self._host.items():
                copies = parcel[key].shape[2] // host.shape[2]  # Of a head on several devices.
                host[slots[slots >= 0]] = np.asarray(parcel[key])[slots >= 0, :, ::copies]
            del self._in_flight[0]

    def _fetch(self, slots: np.ndarray, pages: np.ndarray) -> list[tuple[np.ndarray, Parcel]]:
        """Parcels with these slots' content, each with the pages that it goes to."""
        if not slots.size:
            return []
        parcels, page_of = [], dict(zip(slots.tolist(), pages.tolist(), strict=True))
        for sent, parcel, _ in self._in_flight:  # Still on the device, so no need to wait.
            wanted = np.array([page_of.pop(slot, -1) for slot in sent.tolist()], np.int32)
            if wanted.max() >= 0:
                parcels.append((wanted, parcel))
        for slots, pages in self._in_parcels(*np.array([*page_of.items()], int).reshape(-1, 2).T):
            parcel = jax.tree.map(operator.itemgetter(_padded(slots, 0)), self._host)
            parcels.append((_padded(pages, -1), parcel))
        return parcels


@dataclasses.dataclass
class Saved:
    """One row's state, once `RowState.catch_up` has read it."""

    parcel: Parcel | None = None
    copy: Parcel | None = None  # While it is on its way to the host.


class RowState:
    """Copies the stacks' `state` out of rows and into rows, in the order in which it was asked."""

    def __init__(self, spec: CacheSpec) -> None:
        keys = [(i, state.role) for i, stack in enumerate(spec.stacks) for state in stack.state]
        self._rows = _Shelf(keys, spec.max_seqs)
        self._waiting: list[tuple[int, Saved]] = []  # An empty one is filled, a full one read.
        self._in_flight: list[Saved] = []

    def save(self, row: int, *, to_host: bool = False) -> Saved:
        self.load(row, saved := Saved())
        if to_host:
            undo.keep_end(self._in_flight)
            self._in_flight.append(saved)
        return saved

    def load(self, row: int, saved: Saved) -> None:
        undo.keep_end(self._waiting)
        self._waiting.append((row, saved))

    def catch_up(self, draft: Draft) -> None:
        """It need not be undone, and repeating it leaves the same in every row."""
        for row, saved in self._waiting:
            if saved.parcel is None:
                saved.parcel = self._rows.read(draft, np.array([row], np.int32))
            else:
                self._rows.write(draft, np.array([row], np.int32), saved.parcel)
        self._waiting.clear()
        for saved in self._in_flight:
            saved.copy = saved.copy or start_copy(saved.parcel)
        while self._in_flight and have_arrived(self._in_flight[0].copy):
            saved = self._in_flight.pop(0)
            saved.parcel, saved.copy = jax.tree.map(np.array, saved.copy), None

    def warm_up(self, draft: Draft) -> None:
        """Writes a row's state to nowhere, from the device and from the host."""
        parcel = self._rows.read(draft, np.zeros(1, np.int32))
        for source in parcel, jax.tree.map(np.array, parcel):
            self._rows.write(draft, np.full(1, -1, np.int32), source)


def contents_of(spec: CacheSpec, pool: int) -> Iterator[tuple[Key, tuple[int, ...], np.dtype]]:
    """The shape of one page in each of a pool's arrays, which begins with the layers."""
    for index, stack in enumerate(spec.stacks):
        for plane in stack.planes if stack.pool == pool else ():
            shape = len(stack.layers), *plane.page_shape(spec.page_size)
            yield (index, plane.role), shape, plane.dtype
    for index, (layers, kind) in enumerate(spec.state_stacks, len(spec.stacks)):
        for role, shape in kind.shapes.items() if spec.pools[pool].recurrent else ():
            yield (index, role), (len(layers), *shape), kind.dtype


def _one_of(heads: dict[Key, int], parcel: Parcel, row: int) -> Content:
    """A head that is on several devices is taken once."""
    return {key: np.asarray(x)[row, :, :: x.shape[2] // heads[key]] for key, x in parcel.items()}


def _padded(ids: np.ndarray, fill: int) -> np.ndarray:
    """A new array of one of few sizes, to compile little: a power of two, or quarters of one."""
    step = 1 << (ids.size - 1).bit_length()
    step //= 8 if ids.size > _AT_ONCE else 1
    padded = np.full(ids.size + -ids.size % step, fill, np.int32)
    padded[: ids.size] = ids
    return padded


def _in_every_layer(plane: jax.Array, pool_pages: int, pages: jax.Array) -> jax.Array:
    """`[count, layers]` indices into a plane. Those for pages of -1 are negative, and distinct."""
    starts = jnp.arange(0, len(plane), pool_pages, dtype=jnp.int32)
    nowhere = ~jnp.arange(pages.size * starts.size, dtype=jnp.int32).reshape(pages.size, -1)
    return jnp.where(pages[:, None] >= 0, pages[:, None] + starts[None], nowhere)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _gather(placement: Placement, pool_pages: int, planes: Arrays, pages: jax.Array) -> Parcel:
    def shard(planes: Arrays, pages: jax.Array) -> Parcel:
        return jax.tree.map(lambda x: x[_in_every_layer(x, pool_pages, pages)], planes)

    heads = placement.head_axis
    return placement.run(shard, (planes, pages), (P(None, heads), P()), P(None, None, heads))


@functools.partial(jax.jit, static_argnums=(0, 1), donate_argnums=2)
def _scatter(
    placement: Placement, pool_pages: int, planes: Arrays, pages: jax.Array, parcel: Parcel
) -> Arrays:
    def shard(planes: Arrays, pages: jax.Array, parcel: Parcel) -> Arrays:
        def put(plane: jax.Array, new: jax.Array) -> jax.Array:
            # Without `unique_indices`, a GPU stores 8 or 16 bits in a compare-and-swap loop.
            place = plane.at[_in_every_layer(plane, pool_pages, pages)]
            return place.set(new, mode="drop", unique_indices=True, wrap_negative_indices=False)

        return jax.tree.map(put, planes, parcel)

    def for_each_device(plane: jax.Array, new: jax.Array) -> jax.Array:
        copies = plane.shape[1] // new.shape[2]
        return new if copies == 1 else new.repeat(copies, axis=2)

    parcel = jax.tree.map(for_each_device, planes, parcel)
    pool, parcels = P(None, placement.head_axis), P(None, None, placement.head_axis)
    return placement.run(shard, (planes, pages, parcel), (pool, P(), parcels), pool)

"""A managed cache that is split over a data axis: one manager serves each shard."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxattn._core import checks
from jaxattn._core.mesh import Axis, Placement, names_of
from jaxattn._support import undo
from jaxattn.cache._kv_cache import KVCache, check_cache
from jaxattn.cache._manager.manager import CacheManager, Tokens
from jaxattn.cache._manager.store.exported import ExportedPages
from jaxattn.cache._metadata import AttentionMetadata


class DataShards:
    """Takes a cache apart for one step's `prepare`s, and joins it again. No page is copied.

        shards = ja.DataShards(cache)
        for index in shards.local:
            shards.prepare(index, managers[index], new_tokens[index])
        cache, meta = shards.join()

    Args:
        cache: From `KVCache.create(spec, batch_axis=...)`, with no `batch`. It is consumed.

    Attributes:
        local: The shards that have devices in this process.
    """

    def __init__(self, cache: KVCache) -> None:
        check_cache(cache)
        axis, table = cache.placement.batch_axis, cache.tables[0]
        if axis is None or cache.batch is not None:
            raise ValueError(
                "cache must come from KVCache.create(spec, batch_axis=), with no batch."
            )
        if isinstance(table, jax.core.Tracer) or table.is_deleted():
            raise ValueError(
                "cache is traced or consumed. Pass the one that the last step returned."
            )
        assert isinstance(table.sharding, NamedSharding) and isinstance(table.sharding.mesh, Mesh)
        self._whole, self._mesh, self._axis = cache, table.sharding.mesh, axis
        self._count = cache.placement.shards(axis)
        self._metas: dict[int, AttentionMetadata] = {}
        self._parts: dict[int, KVCache] = {}
        for index, mesh in enumerate(_slices(self._mesh, axis)):
            if mesh.local_devices:
                part = jax.tree.map(functools.partial(self._part_of, mesh), cache)
                placement = Placement(mesh, cache.placement.head_axis)
                self._parts[index] = dataclasses.replace(part, placement=placement)
        self.local = tuple(self._parts)

    @undo.atomic
    def prepare(self, index: int, manager: CacheManager, new_tokens: Mapping[Any, int]) -> None:
        """`manager.prepare` for one shard, which may be idle. After `CacheFull`, try again."""
        with self._on(index):
            undo.keep(self._parts, index)
            undo.keep(self._metas, index)
            self._parts[index], self._metas[index] = manager.prepare(self._parts[index], new_tokens)

    def export_pages(
        self, index: int, manager: CacheManager, tokens: Tokens, **labels: Any
    ) -> ExportedPages:
        """`manager.export_pages` for one shard, before its `prepare`."""
        with self._on(index):
            return manager.export_pages(self._parts[index], tokens, **labels)

    @undo.atomic
    def import_pages(
        self, index: int, manager: CacheManager, pages: ExportedPages, priority: int = 35
    ) -> None:
        """`manager.import_pages` for one shard, before its `prepare`."""
        with self._on(index):
            undo.keep(self._parts, index)
            self._parts[index] = manager.import_pages(self._parts[index], pages, priority)

    def flush(self, index: int, manager: CacheManager, *, wait: bool = True) -> None:
        """`manager.flush` for one shard, before its `prepare`."""
        with self._on(index):
            manager.flush(self._parts[index], wait=wait)

    def join(
        self, *, padded_tokens: int | None = None, max_q_len: int | None = None
    ) -> tuple[KVCache, AttentionMetadata]:
        """The cache and the metadata for a step of all shards.

        Each shard has `padded_tokens` rows of `q`, and `spec.max_seqs` entries of `last_rows`, one
        shard after another.

        Args:
            padded_tokens, max_q_len: By default, the largest that a shard needs. Where shards are
                in different processes, those must agree, so each must pass both.
        """
        if waiting := [index for index in self.local if index not in self._metas]:
            raise ValueError(f"Shards {waiting} have no step. Prepare them, with {{}} if idle.")
        metas = self._metas.values()
        tokens = self._agreed("padded_tokens", padded_tokens, max(m.padded_tokens for m in metas))
        bound = self._agreed("max_q_len", max_q_len, max(m.max_q_len for m in metas))
        padded = []
        for index, meta in self._metas.items():
            with jax.set_mesh(_slices(self._mesh, self._axis)[index]):
                padded.append(_padded(meta, np.int32(index * tokens), tokens, min(bound, tokens)))

        def joined(sharding: NamedSharding, *parts: jax.Array) -> jax.Array:
            pieces = [shard.data for part in parts for shard in part.addressable_shards]
            shape = self._resized(parts[0].shape, sharding.spec, self._count)
            return jax.make_array_from_single_device_arrays(shape, sharding, pieces)

        by_rows = functools.partial(joined, NamedSharding(self._mesh, P(self._axis)))
        whole = self._whole
        parts = (dataclasses.replace(p, placement=whole.placement) for p in self._parts.values())
        cache = jax.tree.map(lambda old, *new: joined(old.sharding, *new), whole, *parts)
        return cache, jax.tree.map(by_rows, *padded)

    def _on(self, index: int) -> Any:
        """Sets the mesh of a shard that has no step yet."""
        if index not in self._parts or index in self._metas:
            waiting = [i for i in self.local if i not in self._metas]
            raise ValueError(f"index={index} is not among the local shards to prepare, {waiting}.")
        return jax.set_mesh(_slices(self._mesh, self._axis)[index])

    def _part_of(self, mesh: Mesh, array: Any) -> jax.Array:
        spec, own = array.sharding.spec, set(mesh.local_devices)
        pieces = [shard.data for shard in array.addressable_shards if shard.device in own]
        shape = self._resized(array.shape, spec, 1 / self._count)
        sharding = NamedSharding(mesh, P(*(None if axis == self._axis else axis for axis in spec)))
        return jax.make_array_from_single_device_arrays(shape, sharding, pieces)

    def _resized(self, shape: tuple[int, ...], spec: P, factor: float) -> tuple[int, ...]:
        return (round(shape[0] * factor), *shape[1:]) if spec[:1] == (self._axis,) else shape

    def _agreed(self, name: str, given: int | None, needed: int) -> int:
        if given is None and len(self.local) < self._count:
            raise ValueError(f"Other processes have shards too. Pass the same {name} in all.")
        return needed if given is None else checks.count(name, given, least=needed)


@functools.cache
def _slices(mesh: Mesh, axis: Axis) -> list[Mesh]:
    parts = [mesh.devices]
    for name in names_of(axis):
        where = mesh.shape[name], mesh.axis_names.index(name)
        parts = [each for part in parts for each in np.split(part, *where)]
    return [Mesh(devices, mesh.axis_names, mesh.axis_types) for devices in parts]


@functools.partial(jax.jit, static_argnums=(2, 3))
def _padded(
    meta: AttentionMetadata, first: jax.Array, tokens: int, bound: int
) -> AttentionMetadata:
    positions = jnp.pad(meta.positions, (0, tokens - meta.padded_tokens))
    last_rows = meta.last_rows + first
    if meta.slots is not None:
        writes = jnp.pad(meta.slots.writes, (0, tokens - meta.padded_tokens), constant_values=-1)
        meta = dataclasses.replace(meta, slots=meta.slots._replace(writes=writes))
    return dataclasses.replace(meta, positions=positions, last_rows=last_rows, max_q_len=bound)

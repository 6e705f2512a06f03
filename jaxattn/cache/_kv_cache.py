"""The cache as a pytree. It holds arrays and hashable static fields only."""

import dataclasses
import weakref

import jax
from jax.sharding import Mesh

from jaxattn._core import checks
from jaxattn._core.mesh import Axis, Placement, checked_axis
from jaxattn.cache._allocation import allocate
from jaxattn.cache._shapes import check_shapes
from jaxattn.cache._spec import CacheSpec

_STATIC = {"static": True}
_new_tables: weakref.WeakValueDictionary[int, jax.Array] = weakref.WeakValueDictionary()


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class KVCache:
    """Every layer's pages, and the page tables. Donate it to the step that updates it.

    Attributes:
        spec: What it was made from.
        batch: The number of rows of a fixed batch; `None` if a `CacheManager` hands out the pages.
    """

    # For each of `spec.stacks`, its arrays by role ("key", "value" and any others), each
    # [layers * pages, heads, page_size, dim]. fp8 is held as its bits, in uint8. A sparse
    # algorithm's `prompt_state` is here too: [layers * max_seqs, heads, ...]. Then come the
    # arrays of each of `spec.state_stacks`: [layers * slots, ...].
    planes: tuple[dict[str, jax.Array], ...]
    # For each of `spec.pools`: int32 [sequences, spec.table_width(pool)].
    tables: tuple[jax.Array, ...]
    # For each stack of an fp8 cache: float32 [2, layers, kv_heads], for keys and for values.
    scales: tuple[jax.Array | None, ...]
    spec: CacheSpec = dataclasses.field(metadata=_STATIC)
    batch: int | None = dataclasses.field(metadata=_STATIC)
    placement: Placement = dataclasses.field(metadata=_STATIC)

    @classmethod
    def create(
        cls,
        spec: CacheSpec,
        *,
        batch: int | None = None,
        mesh: Mesh | None = None,
        head_axis: Axis = None,
        batch_axis: Axis = None,
    ) -> "KVCache":
        """An empty cache. Works inside `jit` too.

        Args:
            batch: Gives each of this many rows its own pages, for `ja.metadata`. Leave it out for
                a `CacheManager`.
            mesh: The devices to live on; by default those of `jax.set_mesh`, if any.
            head_axis: The mesh axis, or tuple of axes, that splits the KV heads. If it has more
                devices than there are heads, each head is stored on several.
            batch_axis: The same for a fixed batch's rows, which it need not divide. With no
                `batch`, each shard along it is a cache of `spec` for a manager of its own; see
                `DataShards`.
        """
        if not isinstance(spec, CacheSpec):
            raise TypeError(f"spec must be a ja.CacheSpec, got {type(spec).__name__}.")
        batch = None if batch is None else checks.count("batch", batch)
        head_axis = checked_axis("head_axis", head_axis)
        batch_axis = checked_axis("batch_axis", batch_axis)
        # A cache that is not split follows whichever mesh it is used under.
        if mesh is None and (head_axis or batch_axis):
            mesh = jax.sharding.get_abstract_mesh()  # type: ignore[assignment]
        placement = Placement(mesh, head_axis, batch_axis)
        planes, tables, scales = allocate(spec, batch, placement)
        if batch is None and not isinstance(tables[0], jax.core.Tracer):
            _new_tables[id(tables[0])] = tables[0]
        return cls(planes, tables, scales, spec, batch, placement)


def check_cache(cache: KVCache, *, heads: bool = False) -> None:
    _check_type(cache)
    check_shapes(cache, heads=heads)


def _check_type(cache: object) -> None:
    if not isinstance(cache, KVCache):
        raise TypeError(f"cache must be a ja.KVCache, got {type(cache).__name__}.")


def check_managed(cache: KVCache, spec: CacheSpec) -> None:
    """Checks that a manager for `spec` can consume `cache`, in all but its shapes."""
    _check_type(cache)
    if cache.batch is not None:
        raise ValueError("cache is for a fixed batch. Make it with ja.KVCache.create(spec).")
    if cache.placement.batch_axis is not None:
        raise ValueError("cache is split over a data axis. Prepare it through ja.DataShards.")
    if cache.spec is not spec and cache.spec != spec:
        raise ValueError("cache was made from another spec. Use KVCache.create(manager.spec).")
    if isinstance(cache.tables[0], jax.core.Tracer):
        raise TypeError("The manager runs on the host. Call it outside jit, and pass meta in.")
    table, keys = cache.tables[0], next(iter(cache.planes[0].values()))
    if not isinstance(table, jax.Array):
        raise TypeError("cache is not on a device. Pass jax.device_put(cache).")
    if table.is_deleted() or (isinstance(keys, jax.Array) and keys.is_deleted()):
        raise ValueError(
            "cache was consumed by an earlier prepare or step. Use the one that it returned."
        )
    mesh = jax.sharding.get_abstract_mesh()
    if not mesh.empty and table.committed and len(table.devices()) != mesh.size:
        raise ValueError(
            f"cache is on {len(table.devices())} device(s), but the current mesh has {mesh.size}. "
            "Create the cache under that mesh."
        )


def is_new(cache: KVCache) -> bool:
    """Whether `cache` comes straight from `KVCache.create`."""
    return id(cache.tables[0]) in _new_tables

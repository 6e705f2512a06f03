"""The two pytrees that enter a jitted step. They hold arrays and hashable static fields only."""

import dataclasses
import functools
import math
import os
import weakref
from collections.abc import Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.backend import get_default_device
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from jaxattn import _checks
from jaxattn._batch import Batch
from jaxattn._layer_spec import FP8
from jaxattn._masks import Causal, Mask
from jaxattn._mesh import Placement
from jaxattn.cache._spec import CacheSpec, PoolSpec

_STATIC = {"static": True}
_new_tables: weakref.WeakValueDictionary[int, jax.Array] = weakref.WeakValueDictionary()


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class KVCache:
    """Every layer's pages, and the page tables. Donate it to the step that updates it.

    Attributes:
        planes: For each of `spec.stacks`, its arrays by role ("key", "value" and any others),
            each `[layers * pages, heads, page_size, dim]`. fp8 is held as its bits, in uint8.
            A sparse algorithm's `prompt_state` is here too: `[layers * max_seqs, heads, ...]`.
        tables: For each of `spec.pools`, int32 `[sequences, spec.table_width(pool)]`.
        scales: For each of `spec.stacks`, float32 `[2, layers, kv_heads]`: the scales of its fp8
            keys and values. `None` in any other cache.
        batch: The number of rows of a fixed batch; `None` if a `CacheManager` hands out the pages.
    """

    planes: tuple[dict[str, jax.Array], ...]
    tables: tuple[jax.Array, ...]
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
        head_axis: str | None = None,
        batch_axis: str | None = None,
    ) -> "KVCache":
        """An empty cache. Works inside `jit` too.

        Args:
            batch: Gives each of this many rows its own pages, for `ja.metadata`. Leave it out for
                a `CacheManager`.
            mesh: The devices to live on; by default those of `jax.set_mesh`, if any.
            head_axis: The mesh axis that splits the KV heads. If it has more devices than there
                are heads, each head is stored on several.
            batch_axis: The mesh axis that splits a fixed batch's rows. With no `batch`, each shard
                along it is a cache of `spec` for a manager of its own; see `DataShards`.
        """
        if not isinstance(spec, CacheSpec):
            raise TypeError(f"spec must be a ja.CacheSpec, got {type(spec).__name__}.")
        if batch is not None:
            batch = _checks.count("batch", batch)
            _check_batch_fits(spec, batch)
        # A cache that is not split follows whichever mesh it is used under.
        if mesh is None and (head_axis or batch_axis):
            mesh = jax.sharding.get_abstract_mesh()  # type: ignore[assignment]
        placement = Placement(mesh, head_axis, batch_axis)
        _check_placement(spec, batch, placement)
        _check_memory(spec, batch, placement)
        planes, tables, scales = _allocate(spec, batch, placement.following())
        if batch is None and not isinstance(tables[0], jax.core.Tracer):
            _new_tables[id(tables[0])] = tables[0]
        return cls(planes, tables, scales, spec, batch, placement)


class Padding(NamedTuple):
    """How a fixed batch's `[B, T]` tokens, flattened, map to packed rows and back."""

    source: jax.Array  # int32 [B * T]: the token in each packed row
    row: jax.Array  # int32 [B * T]: each token's packed row
    too_long: jax.Array  # bool [B * T]: the packed row's sequence has outgrown the cache


class Prompts(NamedTuple):
    """One entry for each sequence."""

    lens: jax.Array  # int32: the length of its prompt
    evicted: jax.Array  # int32: how many of those tokens a pool with a `prompt_budget` has lost


class Reservation(NamedTuple):
    """The state of a reserved decode loop: one entry for each row."""

    serial: jax.Array  # int32: which of the manager's reservations this is
    start: jax.Array  # int32: its length when the pages were reserved
    length: jax.Array  # int32: its length before this step
    limit: jax.Array  # int32: the length that its pages allow
    active: jax.Array  # bool: whether it takes part in this step


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class AttentionMetadata:
    """One step, as every layer sees it. Get it from `ja.metadata` or `CacheManager.prepare`.

    Attributes:
        positions: int32, one per row of `q`, for RoPE. Padding has position 0.
        last_rows: int32, one per sequence: its last new token, as an index into the rows of `q`
            (flattened, for a fixed batch). Meaningless for a sequence with no new token.
        max_q_len: A static bound on one sequence's new tokens; 1 in a pure decode step.
        table_rows: Each sequence's row in the cache's tables.
        reservation: The state of a loop that `CacheManager.reserve` began.
        cross_lens: int32, one per sequence: the length of its encoder input. `None` with no cross
            layers.
        prompts: In a manager's step, unless `spec.recomputable`.
        encoding: Whether this is an encoder step, whose tokens go to the cross layers.
        mask, cascade, batch_invariant: The defaults of `attend`; see `ja.with_options`.
        plans: What `ja.plan` worked out, for the matching entries of `planned`.
    """

    positions: jax.Array
    last_rows: jax.Array
    batch: Batch
    table_rows: jax.Array
    padding: Padding | None
    spec: CacheSpec = dataclasses.field(metadata=_STATIC)
    max_q_len: int = dataclasses.field(metadata=_STATIC)
    reservation: Reservation | None = None
    plans: tuple[Any, ...] = ()
    planned: tuple[Hashable, ...] = dataclasses.field(default=(), metadata=_STATIC)
    cross_lens: jax.Array | None = None
    prompts: Prompts | None = None
    encoding: bool = dataclasses.field(default=False, metadata=_STATIC)
    mask: Mask = dataclasses.field(default_factory=Causal)
    cascade: bool = dataclasses.field(default=False, metadata=_STATIC)
    batch_invariant: bool = dataclasses.field(default=False, metadata=_STATIC)

    @property
    def q_starts(self) -> jax.Array:
        """int32 `[seqs + 1]`: where each sequence starts in `q`, in a step from `prepare`."""
        if self.padding is not None or self.batch.q_starts.size != self.table_rows.size + 1:
            raise ValueError("This step's rows are not packed end to end, so it has no q_starts.")
        return self.batch.q_starts

    @property
    def padded_tokens(self) -> int:
        """How many rows `q` has, padding included."""
        return math.prod(self.positions.shape)


def pages_per_row(spec: CacheSpec, pool: PoolSpec) -> int:
    """Pages that a fixed batch's row owns. A window pool reuses all but its sinks in a ring."""
    if pool.cross:
        return spec.table_width(pool)
    tokens = pool.window + spec.max_rollback + spec.max_step_tokens
    return min(spec.max_pages, pool.sink_pages + spec.pages_for(tokens) + 1)


def _owned_table(spec: CacheSpec, pool: PoolSpec, rows: int) -> jax.Array:
    row, column = jnp.indices((rows, spec.table_width(pool)), jnp.int32)
    owned, sinks = pages_per_row(spec, pool), pool.sink_pages
    in_ring = sinks + (column - sinks) % max(owned - sinks, 1)
    return row * owned + jnp.where(column < sinks, column, in_ring)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _allocate(spec: CacheSpec, batch: int | None, placement: Placement) -> tuple[Any, ...]:
    def own_scales(layers: tuple[int, ...]) -> jax.Array | None:
        if spec.kv_dtype != FP8:
            return None
        scales = jnp.asarray(np.stack([spec.layers[i].scales() for i in layers], axis=1))
        return placement.own_share(scales, axis=2)

    def shard() -> tuple[Any, ...]:
        if batch is None:
            widths = map(spec.table_width, spec.pools)
            pages = [pool.pages for pool in spec.pools]
            tables = [jnp.zeros((spec.max_seqs, width), jnp.int32) for width in widths]
        else:
            rows = batch // placement.shards(placement.batch_axis)
            pages = [rows * pages_per_row(spec, pool) for pool in spec.pools]
            tables = [_owned_table(spec, pool, rows) for pool in spec.pools]
        planes = []
        for stack in spec.stacks:
            count = len(stack.layers) * pages[stack.pool]
            seqs = len(stack.layers) * spec.max_seqs
            arrays = [(p.role, count, p.page_shape(spec.page_size), p.dtype) for p in stack.planes]
            arrays += [(role, seqs, shape, dtype) for role, shape, dtype in stack.state]
            planes.append(
                {
                    role: jnp.zeros((lead, placement.own_heads(heads), *rest), dtype)
                    for role, lead, (heads, *rest), dtype in arrays
                }
            )
        return tuple(planes), tuple(tables), tuple(own_scales(s.layers) for s in spec.stacks)

    _, heads, rows = placement
    out_specs = P(rows, heads), P(rows), P(None, None, heads)
    return placement.map(shard, (), out_specs)()


def _check_batch_fits(spec: CacheSpec, batch: int) -> None:
    if batch > spec.max_seqs:
        raise ValueError(f"batch={batch} is more than max_seqs={spec.max_seqs}. Raise max_seqs.")
    if budget := max(pool.prompt_budget or 0 for pool in spec.pools):
        raise ValueError(
            f"A fixed batch cannot evict from prompts, and sparse has prompt_budget={budget}. Use "
            f"a ja.CacheManager, or raise that to max_seq_len={spec.max_seq_len}."
        )
    if spec.cross_kv_cache_fraction is not None:
        raise ValueError(
            "cross_kv_cache_fraction divides a manager's pages, but the rows of a fixed batch own "
            "theirs. Leave it out."
        )
    longest = max(spec.max_seq_len, spec.max_encoder_len or 0)
    needed = _batch_bytes(spec, batch)
    for name, need in ("max_tokens", batch * longest), ("max_bytes", needed):
        limit = getattr(spec, name)
        if limit is not None and limit < need:
            raise ValueError(
                f"batch={batch} rows that own their pages need {name}={need}, but the spec has "
                f"{limit}. Raise {name}, or share pages through a ja.CacheManager."
            )


def _check_memory(spec: CacheSpec, batch: int | None, placement: Placement) -> None:
    """Refuses a cache that even a perfect split could not fit. A trace may be for other devices."""
    if not _checks.known(jnp.zeros(())):
        return
    device = get_default_device()
    if device.platform == "cpu" and hasattr(os, "sysconf"):
        memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    elif device.platform == "gpu":
        memory = (device.memory_stats() or {}).get("bytes_limit", 0)
    else:
        return
    needed = spec.nbytes if batch is None else _batch_bytes(spec, batch)
    needed //= placement.shards(placement.head_axis)
    needed //= 1 if batch is None else placement.shards(placement.batch_axis)
    if memory and needed > memory:
        raise ValueError(
            f"The cache would take {needed / 2**30:.1f} GiB on a device that has "
            f"{memory / 2**30:.1f}. Set max_bytes or max_tokens, or lower max_seqs or max_seq_len."
        )


def _batch_bytes(spec: CacheSpec, batch: int) -> int:
    return sum(batch * pages_per_row(spec, pool) * pool.page_bytes for pool in spec.pools)


def _check_placement(spec: CacheSpec, batch: int | None, placement: Placement) -> None:
    if placement.batch_axis is not None and placement.batch_axis == placement.head_axis:
        raise ValueError("head_axis and batch_axis must be different axes of the mesh.")
    names = placement.mesh.axis_names if placement.mesh is not None else ()
    planes = (plane for stack in spec.stacks for plane in stack.planes)
    splits = [("head_axis", placement.head_axis, f"the {p.role} heads", p.heads) for p in planes]
    for name, axis, what, size in [
        *splits,
        ("batch_axis", placement.batch_axis, "the batch", batch),
    ]:
        if axis is not None and axis not in names:
            raise ValueError(
                f"{name}={axis!r} is not among the mesh's axes {names}. Pass mesh=, or create the "
                "cache under jax.set_mesh."
            )
        shared = name == "head_axis" and placement.shards(axis) % (size or 1) == 0
        if size is not None and size % placement.shards(axis) and not shared:
            raise ValueError(
                f"{name}={axis!r} has {placement.shards(axis)} devices, which does not divide "
                f"{what}, {size}. Use a smaller axis, or leave {name} out to replicate."
            )
    devices = placement.shards(placement.head_axis)
    for stack in spec.stacks:
        if (
            stack.sparse
            and stack.sparse.whole_groups
            and (heads := stack.planes[0].heads) < devices
        ):
            raise ValueError(
                f"{type(stack.sparse).__name__} needs each KV head on one device, and head_axis="
                f"{placement.head_axis!r} has {devices} for {heads}. Use a smaller axis."
            )


def check_cache(cache: object) -> None:
    if not isinstance(cache, KVCache):
        raise TypeError(f"cache must be a ja.KVCache, got {type(cache).__name__}.")


def check_step(cache: KVCache, meta: AttentionMetadata) -> None:
    check_cache(cache)
    if not isinstance(meta, AttentionMetadata):
        raise TypeError(
            f"meta must come from ja.metadata or manager.prepare, got {type(meta).__name__}."
        )
    fixed_rows = None if meta.positions.ndim == 1 else len(meta.positions)
    if meta.spec != cache.spec or fixed_rows != (cache.batch and len(cache.tables[0])):
        raise ValueError("meta was made for another cache. Make it from this one.")


def check_managed(cache: KVCache, spec: CacheSpec) -> None:
    """Checks that a manager for `spec` can consume `cache`."""
    check_cache(cache)
    if cache.batch is not None:
        raise ValueError("cache is for a fixed batch. Make it with ja.KVCache.create(spec).")
    if cache.placement.batch_axis is not None:
        raise ValueError("cache is split over a data axis. Prepare it through ja.DataShards.")
    if cache.spec is not spec and cache.spec != spec:
        raise ValueError("cache was made from another spec. Use KVCache.create(manager.spec).")
    if isinstance(cache.tables[0], jax.core.Tracer):
        raise TypeError("The manager runs on the host. Call it outside jit, and pass meta in.")
    table, keys = cache.tables[0], cache.planes[0]["key"]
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

"""Makes a cache's arrays, having checked that they fit the spec, the mesh and the device."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.backend import get_default_device
from jax.sharding import PartitionSpec as P

from jaxattn._core import checks
from jaxattn._core.formats import FORMATS
from jaxattn._core.mesh import Placement
from jaxattn._support.memory import check_fits
from jaxattn.cache._pools import PoolSpec, Stack
from jaxattn.cache._spec import CacheSpec


def allocate(spec: CacheSpec, batch: int | None, placement: Placement) -> tuple[Any, ...]:
    """The `planes`, `tables` and `scales` of an empty `KVCache`."""
    if batch is not None:
        check_batch_fits(spec, batch)
    _check_placement(spec, placement)
    _check_memory(spec, batch, placement)
    return _allocate(spec, batch, placement.following())


def pages_per_row(spec: CacheSpec, pool: PoolSpec) -> int:
    """Pages that a fixed batch's row owns. A window pool reuses all but its sinks in a ring."""
    if pool.recurrent:
        return spec.max_rollback + 1
    if pool.cross:
        return spec.table_width(pool)
    tokens = pool.window + spec.max_rollback + spec.max_step_tokens
    return min(spec.max_pages, pool.sink_pages + spec.pages_for(tokens) + 1)


def owned_table(spec: CacheSpec, pool: PoolSpec, rows: int) -> jax.Array:
    row, column = jnp.indices((rows, spec.table_width(pool)), jnp.int32)
    owned, sinks = pages_per_row(spec, pool), pool.sink_pages
    in_ring = sinks + (column - sinks) % max(owned - sinks, 1)
    return row * owned + jnp.where(column < sinks, column, in_ring)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _allocate(spec: CacheSpec, batch: int | None, placement: Placement) -> tuple[Any, ...]:
    def own_scales(stack: Stack) -> jax.Array | None:
        if not FORMATS[stack.kv_dtype].head_scaled:
            return None
        scales = jnp.asarray(np.stack([spec.layers[i].scales() for i in stack.layers], axis=1))
        return placement.own_share(scales, axis=2)

    def shard() -> tuple[Any, ...]:
        if batch is None:
            rows = None
            widths = map(spec.table_width, spec.pools)
            pages = [pool.pages for pool in spec.pools]
            tables = [jnp.zeros((spec.max_seqs, width), jnp.int32) for width in widths]
        else:
            rows = placement.stored_rows(batch) // placement.shards(placement.batch_axis)
            pages = [rows * pages_per_row(spec, pool) for pool in spec.pools]
            tables = [owned_table(spec, pool, rows) for pool in spec.pools]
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
        for states in spec.state_stacks:
            slots = next(n for n, pool in zip(pages, spec.pools, strict=True) if pool.recurrent)
            planes.append(
                {
                    role: jnp.zeros((lead, placement.own_heads(heads), *rest), dtype)
                    for role, ((lead, heads, *rest), dtype) in states.arrays(slots, rows).items()
                }
            )
        return tuple(planes), tuple(tables), tuple(map(own_scales, spec.stacks))

    _, heads, rows = placement
    out_specs = P(rows, heads), P(rows), P(None, None, heads)
    return placement.run(shard, (), (), out_specs)


def check_batch_fits(spec: CacheSpec, batch: int) -> None:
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
    if not checks.known(jnp.zeros(())):
        return
    on_mesh = isinstance(placement.mesh, jax.sharding.Mesh) and placement.mesh.local_devices
    device = on_mesh[0] if on_mesh else get_default_device()
    needed = spec.nbytes if batch is None else _batch_bytes(spec, placement.stored_rows(batch))
    needed //= placement.shards(placement.head_axis)
    needed //= 1 if batch is None else placement.shards(placement.batch_axis)
    needed += 4 * (spec.max_seqs if batch is None else 1) * sum(map(spec.table_width, spec.pools))
    fix = "Set max_bytes or max_tokens, or lower max_seqs or max_seq_len."
    check_fits("The cache", needed, fix, device)


def _batch_bytes(spec: CacheSpec, batch: int) -> int:
    return sum(batch * pages_per_row(spec, pool) * pool.page_bytes for pool in spec.pools)


def _check_placement(spec: CacheSpec, placement: Placement) -> None:
    placement.check_axes("Pass mesh=, or create the cache under jax.set_mesh.")
    devices = placement.shards(placement.head_axis)
    for plane in (plane for stack in spec.stacks for plane in stack.planes):
        if plane.heads % devices and devices % plane.heads:
            raise ValueError(
                f"head_axis={placement.head_axis!r} has {devices} devices, which does not divide "
                f"the {plane.role} heads, {plane.heads}. Use a smaller axis, or leave head_axis "
                "out to replicate."
            )
    for _, kind in spec.state_stacks:
        for role, what in ("state", "heads"), ("conv", "channels"):
            if (size := kind.shapes.get(role, [0])[0]) % devices:
                raise ValueError(
                    f"head_axis={placement.head_axis!r} has {devices} devices, which does not "
                    f"divide the {role} {what}, {size}. Use a smaller axis, or leave head_axis out."
                )
    for stack in spec.stacks:
        heads = stack.planes[0].heads
        if stack.sparse and stack.sparse.whole_groups and heads < devices:
            raise ValueError(
                f"{type(stack.sparse).__name__} needs each KV head on one device, and head_axis="
                f"{placement.head_axis!r} has {devices} for {heads}. Use a smaller axis."
            )

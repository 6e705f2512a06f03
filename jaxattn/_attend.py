"""Attention over a `KVCache`: `plan` once per step, `attend` once per layer."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec as P

from jaxattn import _checks, _run, backends
from jaxattn._batch import Pages
from jaxattn._masks import Causal, Mask, check_mask
from jaxattn._mesh import Placement, spec_of
from jaxattn.backends._registry import Choice
from jaxattn.cache import AttentionMetadata, KVCache
from jaxattn.cache._pytrees import check_cache

_CAUSAL = Causal()


class _Job(NamedTuple):
    """How one stack of layers is attended to. Equal jobs share a plan."""

    choice: Choice
    problem: backends.Problem


def plan(
    cache: KVCache,
    meta: AttentionMetadata,
    *,
    heads: int,
    mask: Mask = _CAUSAL,
    backend: str = "auto",
) -> AttentionMetadata:
    """Does once the scheduling that every layer's `attend` would repeat. Pure, and optional.

    Call it inside the step, before a `lax.scan` over layers: XLA shares the work between unrolled
    layers by itself, but does not lift it out of a loop. `heads` is the number of query heads. An
    `attend` with other arguments than these makes its own plan.
    """
    _check_step(cache, meta)
    check_mask(mask)
    heads = _checks.count("heads", heads)
    kv_heads = [planes["key"].shape[1] for planes in cache.planes]
    indices = [i for i, count in enumerate(kv_heads) if heads % count == 0]
    if not indices:
        _checks.heads_divide(heads, kv_heads[0])
    placement = cache.placement.following(meta.positions)
    for index in indices:
        job = _job(cache, meta, placement, index, heads, mask, backend)
        if job not in meta.planned:
            plans = (*meta.plans, _plan(placement, job, meta.batch))
            meta = dataclasses.replace(meta, plans=plans, planned=(*meta.planned, job))
    return meta


def attend(
    cache: KVCache,
    meta: AttentionMetadata,
    q: jax.Array,
    k: jax.Array | None,
    v: jax.Array | None,
    *,
    layer: int | jax.Array,
    extra: Mapping[str, jax.Array] | None = None,
    mask: Mask = _CAUSAL,
    scale: float | jax.Array | None = None,
    soft_cap: None = None,
    sinks: None = None,
    return_lse: bool = False,
    backend: str = "auto",
) -> tuple[Any, KVCache]:
    """Appends `k` and `v` to a layer's pages, then attends `q` to them. No length is advanced.

    Args:
        q: `[meta.padded_tokens, heads, dim]` or, for a fixed batch, `[B, T, heads, dim]`.
        k: Like `q`, with the layer's KV heads. With `k=None, v=None` the layer is only read.
        v: Like `k`, with the layer's `v_dim`.
        layer: An index into `spec.layers`. It may be traced, as in a `lax.scan` over layers; then
            one that is out of range, or has another shape, writes nothing and gives NaN.
        extra: Like `k`, for each of the layer's extra planes, by role.
        mask: `Causal()` or `Full()`. The window comes from the `LayerSpec`.

    The other options are those of `paged_attention`.

    Returns:
        The output (with `return_lse`, the pair of it and the log-sum-exp), and the updated cache.
    """
    _run.refuse_unimplemented(soft_cap=soft_cap, sinks=sinks)
    _check_step(cache, meta)
    check_mask(mask)
    if (k is None) != (v is None):
        raise ValueError("k and v go together. Pass both, or None for both to only read.")
    if k is None and extra:
        raise ValueError("extra is written with k and v. Pass those too, or leave it out.")
    extra = dict(extra or {})
    lead = "tokens" if cache.batch is None else "batch, tokens"
    for role, plane in extra.items():
        _checks.array(f"extra[{role!r}]", plane, f"{lead}, heads, dim")
    for name, x in [("q", q)] if k is None else [("q", q), ("k", k), ("v", v)]:
        _checks.array(name, x, f"{lead}, heads, dim")
        _checks.same_dtype(name, x, "the cache", cache.spec.dtype)
    layer, indices = _stacks_for(cache, layer, meta.positions.shape, q, k, v, extra)

    placement = cache.placement.following(q, meta.positions)
    jobs = tuple((i, _job(cache, meta, placement, i, q.shape[-2], mask, backend)) for i in indices)
    scale = _run.hold_static(_checks.scale(scale, q.shape[-1]))
    arrays = cache.planes, cache.tables, meta, layer, *_run.no_gradient((q, k, v, extra, scale))
    with _run.explaining_no_gpu():
        out, lse, planes = _attend(placement, jobs, *arrays)
    return (out, lse) if return_lse else out, dataclasses.replace(cache, planes=planes)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _plan(placement: Placement, job: _Job, batch: Any) -> Any:
    def shard(batch: Any) -> Any:
        # A leading axis holds each batch shard's own plan.
        own = job.choice.backend.plan(job.problem, batch)
        return jax.tree.map(lambda x: jnp.asarray(x)[None], own)

    rows = P(placement.batch_axis)
    return placement.map(shard, (rows,), rows)(batch)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _attend(placement: Placement, jobs: tuple[tuple[int, _Job], ...], *arrays: Any) -> Any:
    meta, _, q = arrays[2:5]
    rows, pool = P(placement.batch_axis), P(placement.batch_axis, placement.head_axis)
    new = P(placement.batch_axis, *[None] * (meta.positions.ndim - 1), placement.head_axis)
    specs = pool, rows, rows, P(), new, new, new, new, P()
    shard = functools.partial(_attend_shard, jobs)
    out, lse, planes = placement.map(shard, specs, (new, new, pool))(*arrays)
    like_q = spec_of(q)
    return placement.reshard(like_q, out), placement.reshard(P(*like_q[:-1]), lse), planes


def _attend_shard(
    jobs: tuple[tuple[int, _Job], ...],
    planes: tuple[dict[str, jax.Array], ...],
    tables: tuple[jax.Array, ...],
    meta: AttentionMetadata,
    layer: jax.Array,
    q: jax.Array,
    k: jax.Array | None,
    v: jax.Array | None,
    extra: dict[str, jax.Array],
    scale: Any,
) -> tuple[jax.Array, jax.Array, Any]:
    lead, padding, spec = meta.positions.shape, meta.padding, meta.spec
    if padding is not None:
        q, k, v, extra = jax.tree.map(
            lambda x: x.reshape(-1, *x.shape[-2:])[padding.source], (q, k, v, extra)
        )

    def attend_stack(index: int, job: _Job, planes: Any) -> tuple[jax.Array, jax.Array, Any]:
        stack, own = spec.stacks[index], planes[index]
        # A layer that is not here lands past the last page, where writes are dropped.
        place = _look_up({n: i for i, n in enumerate(stack.layers)}, layer, len(stack.layers))
        offset = place * (len(own["key"]) // len(stack.layers))
        others = {plane.role: own[plane.role] for plane in stack.planes[2:]}
        pages = Pages(own["key"], own["value"], tables[stack.pool], meta.table_rows, offset, others)
        if k is not None and v is not None:
            pages = pages.append(meta.batch, k, v, extra)
        ready = dict(zip(meta.planned, meta.plans, strict=True)).get(job)
        ready = jax.tree.map(lambda x: x[0], ready)
        queries = _run.poison(q, place == len(stack.layers))
        out, lse = _run.run_backend(*job, ready, meta.batch, queries, pages, _run.unwrap(scale))
        own = {"key": pages.k, "value": pages.v, **pages.extra}
        return out, lse, (*planes[:index], own, *planes[index + 1 :])

    which = {n: i for i, (index, _) in enumerate(jobs) for n in spec.stacks[index].layers}
    branches = [functools.partial(attend_stack, *job) for job in jobs]
    out, lse, planes = lax.switch(_look_up(which, layer, 0), branches, planes)
    if padding is not None:
        out, lse = (
            _run.poison(x, padding.too_long)[padding.row].reshape(lead + x.shape[1:])
            for x in (out, lse)
        )
    return out, lse, planes


def _look_up(values: dict[int, int], key: jax.Array, default: int) -> jax.Array:
    """`values.get(key, default)` for a traced key, in a form that XLA fuses into its users."""
    table = jnp.array([values.get(i, default) for i in range(-1, max(values) + 2)], jnp.int32)
    return table[jnp.clip(key.astype(jnp.int32), -1, max(values) + 1) + 1]


def _job(
    cache: KVCache,
    meta: AttentionMetadata,
    placement: Placement,
    index: int,
    heads: int,
    mask: Mask,
    backend: str,
) -> _Job:
    stack = cache.spec.stacks[index]
    if isinstance(mask, Causal):
        if mask.window is not None:
            raise ValueError("mask must not have a window here. Set it in ja.LayerSpec(window=).")
        mask = Causal(stack.window)
    elif stack.window is not None:
        raise ValueError(
            f"mask={mask} needs every key, but layers {stack.layers} keep only a window of "
            f"{stack.window}. Use ja.Causal(), or a LayerSpec with no window."
        )
    # Inside a caller's `shard_map` the arrays are smaller than the spec says.
    kv_heads = cache.planes[index]["key"].shape[1]
    head_shards, row_shards = map(placement.shards, (placement.head_axis, placement.batch_axis))
    problem = backends.Problem(
        tokens=meta.padded_tokens // row_shards,
        seqs=len(meta.table_rows) // row_shards,
        max_q_len=meta.max_q_len,
        heads=heads // head_shards,
        kv_heads=kv_heads // head_shards,
        head_dim=stack.planes[0].dim,
        v_dim=stack.planes[1].dim,
        page_size=cache.spec.page_size,
        dtype=cache.spec.dtype,
        mask=mask,
        pools=cache.spec.pools,
        extra=stack.planes[2:],
    )
    return _Job(backends.select(backend, problem), problem)


def _check_step(cache: KVCache, meta: AttentionMetadata) -> None:
    check_cache(cache)
    if not isinstance(meta, AttentionMetadata):
        raise TypeError(
            f"meta must come from ja.metadata or manager.prepare, got {type(meta).__name__}."
        )
    fixed_rows = None if meta.positions.ndim == 1 else len(meta.positions)
    if meta.spec != cache.spec or fixed_rows != (cache.batch and len(cache.tables[0])):
        raise ValueError("meta was made for another cache. Make it from this one.")


def _stacks_for(
    cache: KVCache, layer: Any, lead: tuple[int, ...], q: Any, k: Any, v: Any, extra: Any
) -> tuple[Any, list[int]]:
    """The layer as an int32 scalar, and the stacks that it may be in."""
    if jnp.ndim(layer) != 0 or not jnp.issubdtype(jnp.result_type(layer), jnp.integer):
        raise TypeError(f"layer must be one integer, got {layer!r}.")
    indices = list(range(len(cache.spec.stacks)))
    if _checks.known(layer):
        indices = [i for i in indices if int(layer) in cache.spec.stacks[i].layers]
        if not indices:
            last = len(cache.spec.layers) - 1
            raise ValueError(f"layer={layer} is not in the cache. Its layers are 0 to {last}.")
        layer = np.int32(layer)

    def check_shapes(planes: dict[str, jax.Array]) -> None:
        _, kv_heads, _, dim = planes["key"].shape
        why = "meta's tokens, and the LayerSpec's"
        _checks.same_shape("q", q, (*lead, q.shape[-2], dim), f"{why} head_dim")
        _checks.heads_divide(q.shape[-2], kv_heads)
        if k is not None:
            v_dim = planes["value"].shape[3]
            _checks.same_shape("k", k, (*lead, kv_heads, dim), f"{why} kv_heads and head_dim")
            _checks.same_shape("v", v, (*lead, kv_heads, v_dim), f"{why} kv_heads and v_dim")
            if extra.keys() != (roles := planes.keys() - {"key", "value"}):
                raise ValueError(
                    f"extra must have the layer's roles {sorted(roles)}, got {[*extra]}."
                )
            for role, x in extra.items():
                name, (_, heads, _, dim) = f"extra[{role!r}]", planes[role].shape
                _checks.same_shape(name, x, (*lead, heads, dim), f"{why} PlaneSpec")
                _checks.same_dtype(name, x, "its plane", planes[role].dtype)

    fitting, errors = [], []
    for index in indices:
        try:
            check_shapes(cache.planes[index])
            fitting.append(index)
        except (ValueError, TypeError) as error:
            errors.append(error)
    if not fitting:
        raise errors[0]
    return layer, fitting

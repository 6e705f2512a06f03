"""The traced side of `attend`: finds a layer's pages on each device, writes them and reads them."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec as P

from jaxattn._core.batch import Batch, Pages
from jaxattn._core.checked import check_batch, is_checked, require
from jaxattn._core.masks import Full, ImageSpans, Mask
from jaxattn._core.mesh import Placement, spec_of
from jaxattn._ops import dispatch
from jaxattn._ops.call import JobCall
from jaxattn._ops.options import Options
from jaxattn.cache import AttentionMetadata, KVCache
from jaxattn.cache._planes import by_role, layer_pages
from jaxattn.cache._pools import Stack
from pallas_kernels.sight import Visibility

Planes = tuple[dict[str, jax.Array], ...]


class New(NamedTuple):
    """What a step writes to a layer."""

    k: jax.Array
    v: jax.Array | None
    extra: dict[str, jax.Array]


class StackJob(NamedTuple):
    """A stack of layers, and how it is attended to. Those with equal keys share a plan."""

    stack: int
    job: dispatch.Job
    key: Hashable


def mask_for(stack: Stack, meta: AttentionMetadata) -> Mask:
    if stack.cross:
        return Full()
    if not isinstance(meta.mask, Full):
        return dataclasses.replace(meta.mask, window=stack.window, chunk=stack.chunk)
    if stack.window or stack.chunk:
        raise ValueError(
            f"mask={meta.mask} needs every key, but layers {stack.layers} keep only a window of "
            f"{stack.window or stack.chunk}. Use ja.Causal(), or a LayerSpec with no window."
        )
    return meta.mask


@functools.partial(jax.jit, static_argnums=0)
def positions(placement: Placement, meta: AttentionMetadata) -> jax.Array:
    """Each token's position under `meta.mask`."""

    def shard(meta: AttentionMetadata) -> jax.Array:
        sight = _packed_mask(meta, meta.mask).sight(meta.batch, meta.padded_tokens)
        real = meta.batch.locate(meta.padded_tokens)[2]
        return meta.unpack(jnp.where(real, jnp.maximum(sight.position, 0), 0))

    rows = P(placement.batch_axis)
    return placement.map(shard, (rows,), rows)(meta)


@functools.partial(jax.jit, static_argnums=(0, 1))
def plan(placement: Placement, work: StackJob, cache: KVCache, meta: AttentionMetadata) -> Any:
    def shard(cache: KVCache, meta: AttentionMetadata) -> Any:
        pages = layer_pages(cache, work.stack, jnp.int32(0), meta.table_rows)
        own = work.job.plan(*_mask_and_batch(work, meta), pages)
        # A leading axis holds each batch shard's own plan.
        return jax.tree.map(lambda x: jnp.asarray(x)[None], own)

    rows = P(placement.batch_axis)
    return placement.map(shard, (_cache_specs(placement, cache), rows), rows)(cache, meta)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def attend(
    placement: Placement,
    jobs: tuple[StackJob, ...],
    with_lse: bool,
    cache: KVCache,
    meta: AttentionMetadata,
    layer: jax.Array,
    q: jax.Array,
    new: New | None,
    inputs: dict[str, jax.Array],
    options: Options,
) -> tuple[Any, Planes]:
    new_specs, own_heads = _splitting(placement, meta, new)

    def shard(
        cache: KVCache,
        meta: AttentionMetadata,
        layer: Any,
        q: Any,
        new: Any,
        inputs: Any,
        options: Options,
    ) -> tuple[jax.Array, jax.Array, Planes]:
        q, new, inputs = jax.tree.map(meta.pack, (q, own_heads(new), inputs))
        by_stack = {work.stack: work for work in jobs}
        meta = _checked(cache, meta, layer, [*by_stack], writes=new is not None)

        def attend_stack(index: int, pages: Pages, place: jax.Array) -> tuple[Any, Pages]:
            work, stack = by_stack[index], meta.spec.stacks[index]
            pages = pages if new is None else pages.append(_stored_batch(stack, meta), *new)
            ready = dict(zip(meta.planned, meta.plans, strict=True)).get(work.key)
            call = JobCall.of(
                work.job,
                *_mask_and_batch(work, meta),
                dispatch.poison(q, place == len(stack.layers)),
                pages,
                options.scoring,
                inputs=inputs,
                plans=jax.tree.map(lambda x: x[0], ready),
            )
            call = dataclasses.replace(call, **_prompts(stack, meta, place))
            if new is not None and work.job.sparse is not None:
                call = dataclasses.replace(call, pages=work.job.sparse.write(call))
            return call.finish(), call.pages

        result, planes = _in_layer(cache, meta, layer, [*by_stack], attend_stack)
        if meta.promised:
            result = dispatch.poison_too_long(jobs[0].job.problem, meta.batch, result)
        if meta.padding is not None:
            result = [dispatch.poison(x, meta.padding.too_long) for x in result]
        return meta.unpack(result[0]), meta.unpack(result[1]), planes

    rows, by_head = _step_specs(placement, meta)
    own = _cache_specs(placement, cache)
    specs = own, rows, P(), by_head, new_specs, rows, options.specs(placement.head_axis)
    run = placement.map(shard, specs, (by_head, by_head, own.planes))
    out, lse, planes = run(cache, meta, layer, q, new, inputs, options)
    like_q = spec_of(q)
    out, lse = placement.reshard(like_q, out), placement.reshard(P(*like_q[:-1]), lse)
    return dispatch.wanted((out, lse), with_lse), planes


@functools.partial(jax.jit, static_argnums=(0, 1))
def append(
    placement: Placement,
    stacks: tuple[int, ...],
    cache: KVCache,
    meta: AttentionMetadata,
    layer: jax.Array,
    new: New,
) -> Planes:
    new_specs, own_heads = _splitting(placement, meta, new)

    def shard(cache: KVCache, meta: AttentionMetadata, layer: jax.Array, new: New) -> Planes:
        meta = _checked(cache, meta, layer, stacks, writes=True)

        def write(index: int, pages: Pages, place: jax.Array) -> tuple[Any, Pages]:
            batch = _stored_batch(meta.spec.stacks[index], meta)
            return (), pages.append(batch, *jax.tree.map(meta.pack, own_heads(new)))

        return _in_layer(cache, meta, layer, stacks, write)[1]

    own, rows = _cache_specs(placement, cache), P(placement.batch_axis)
    return placement.map(shard, (own, rows, P(), new_specs), own.planes)(cache, meta, layer, new)


def _cache_specs(placement: Placement, cache: KVCache) -> Any:
    _, heads, rows = placement
    specs: Any = {"planes": P(rows, heads), "tables": P(rows), "scales": P(None, None, heads)}
    return dataclasses.replace(cache, **specs)


def _step_specs(placement: Placement, meta: AttentionMetadata) -> tuple[P, P]:
    """For the metadata, and for arrays like `q`."""
    _, heads, rows = placement
    return P(rows), P(rows, *[None] * (meta.positions.ndim - 1), heads)


def _splitting(placement: Placement, meta: AttentionMetadata, new: Any) -> tuple[Any, Any]:
    """Specs for the arrays to write, and a function that finishes splitting them on a device.

    One with fewer heads than there are devices reaches each device whole.
    """
    whole, by_head = _step_specs(placement, meta)
    few = jax.tree.map(lambda x: x.shape[-2] < placement.shards(placement.head_axis), new)

    def own_heads(new: Any) -> Any:
        return jax.tree.map(
            lambda x, few: placement.own_share(x, x.ndim - 2) if few else x, new, few
        )

    return jax.tree.map(lambda few: whole if few else by_head, few), own_heads


def _checked(
    cache: KVCache, meta: AttentionMetadata, layer: Any, stacks: Sequence[int], *, writes: bool
) -> AttentionMetadata:
    """`meta` once it has passed, in the checked mode."""
    if not is_checked():
        return meta
    fitting = [n for index in stacks for n in cache.spec.stacks[index].layers]
    message = f"layer is not among those that fit the call's arrays, {fitting}."
    batch = require(jnp.isin(layer, jnp.array(fitting, layer.dtype)), message, meta.batch)
    if meta.padding is not None:
        message = "A sequence has outgrown max_seq_len or its reservation. Stop it sooner."
        batch = require(~meta.padding.too_long.any(), message, batch)
    for index in stacks:
        stack = cache.spec.stacks[index]
        if stack.sparse is None and stack.cross == meta.encoding:
            pages = layer_pages(cache, index, jnp.int32(0), meta.table_rows)
            first = Visibility(True, stack.window, stack.chunk).keys(batch.cached, batch.kv_lens)[0]
            sizes = {"tokens": meta.padded_tokens, "max_q_len": meta.max_q_len}
            layers = len(stack.layers)
            batch = check_batch(
                batch, pages, **sizes, layers=layers, reads_from=first, writes=writes
            )
    return dataclasses.replace(meta, batch=batch)


def _in_layer(
    cache: KVCache,
    meta: AttentionMetadata,
    layer: jax.Array,
    stacks: Sequence[int],
    fn: Callable[[int, Pages, jax.Array], tuple[Any, Pages]],
) -> tuple[Any, Planes]:
    """Runs `fn(stack, pages, place)` on the stack that has `layer`, and keeps what it writes."""

    def in_stack(index: int, planes: Planes) -> tuple[Any, Planes]:
        layers = cache.spec.stacks[index].layers
        # A layer that is not here lands past the last page, where writes are dropped.
        place = _look_up({n: i for i, n in enumerate(layers)}, layer, len(layers))
        pages = layer_pages(
            dataclasses.replace(cache, planes=planes), index, place, meta.table_rows
        )
        result, pages = fn(index, pages, place)
        return result, (*planes[:index], by_role(pages), *planes[index + 1 :])

    which = {n: i for i, index in enumerate(stacks) for n in cache.spec.stacks[index].layers}
    branches = [functools.partial(in_stack, index) for index in stacks]
    return lax.switch(_look_up(which, layer, 0), branches, cache.planes)


def _stored_batch(stack: Stack, meta: AttentionMetadata) -> Batch:
    """The step, counting only the keys that the stack holds."""
    if meta.prompts is None or meta.spec.pools[stack.pool].prompt_budget is None:
        return meta.batch
    return meta.batch._replace(kv_lens=jnp.maximum(meta.batch.kv_lens - meta.prompts.evicted, 0))


def _prompts(stack: Stack, meta: AttentionMetadata, place: jax.Array) -> dict[str, Any]:
    """The fields of a `Call` that tell of the prompts."""
    if meta.prompts is None:
        return {}
    if meta.spec.pools[stack.pool].prompt_budget is None:
        return {"prompt_lens": meta.prompts.lens}
    rows = place * meta.spec.max_seqs + meta.table_rows
    return {"prompt_lens": meta.prompts.lens - meta.prompts.evicted, "state_rows": rows}


def _mask_and_batch(work: StackJob, meta: AttentionMetadata) -> tuple[Mask, Batch]:
    stack = meta.spec.stacks[work.stack]
    batch = _stored_batch(stack, meta)
    if stack.cross:
        assert meta.encoder_lens is not None
        batch = Batch(meta.encoder_lens, batch.q_starts)
    return _packed_mask(meta, mask_for(stack, meta)), batch


def _packed_mask(meta: AttentionMetadata, mask: Mask) -> Mask:
    return jax.tree.map(meta.pack, mask) if isinstance(mask, ImageSpans) else mask


def _look_up(values: dict[int, int], key: jax.Array, default: int) -> jax.Array:
    """`values.get(key, default)` for a traced key, in a form that XLA fuses into its users."""
    table = jnp.array([values.get(i, default) for i in range(-1, max(values) + 2)], jnp.int32)
    return table[jnp.clip(key.astype(jnp.int32), -1, max(values) + 1) + 1]

"""The traced side of `attend`: finds a layer's pages on each device, writes them and reads them."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec as P

from jaxattn._core.batch import Batch, New, Pages
from jaxattn._core.checked import check_batch, is_checked, require
from jaxattn._core.masks import Full, ImageSpans, Rule, rule_of
from jaxattn._core.mesh import Placement, spec_of
from jaxattn._ops import boundary
from jaxattn._ops.call import BackendCall
from jaxattn._ops.dispatch import Dispatch, Plan
from jaxattn._ops.stacks import look_up
from jaxattn.cache import AttentionMetadata, KVCache
from jaxattn.cache._planes import by_role, layer_pages
from jaxattn.cache._pools import Stack
from pallas_kernels.merge import Partial
from pallas_kernels.scoring import Scoring
from pallas_kernels.sight import Visibility

T = TypeVar("T")
Planes = tuple[dict[str, jax.Array], ...]


def plan_key(dispatch: Dispatch, stack: Stack, meta: AttentionMetadata) -> Hashable:
    """Stacks with equal keys share a plan."""
    return dispatch, stack.pool, jax.tree.structure(mask_for(stack, meta))


def mask_for(stack: Stack, meta: AttentionMetadata) -> Rule:
    if stack.cross:
        return Full()
    if not isinstance(mask := rule_of(meta.mask), Full):
        return dataclasses.replace(mask, window=stack.window, chunk=stack.chunk)
    if stack.window or stack.chunk:
        raise ValueError(
            f"mask={mask} needs every key, but layers {stack.layers} keep only a window of "
            f"{stack.window or stack.chunk}. Use ja.Causal(), or a LayerSpec with no window."
        )
    return mask


def scoring_for(stack: Stack, scoring: Scoring) -> Scoring:
    """A step's `CustomMask`, like its other masks, is not for its cross layers."""
    return scoring._replace(bias=None) if stack.cross else scoring


def with_rule(meta: AttentionMetadata) -> AttentionMetadata:
    """Without a `CustomMask`'s arrays, which a mesh must not split as it splits the others."""
    rule = rule_of(meta.mask)
    return meta if rule is meta.mask else dataclasses.replace(meta, mask=rule)


@functools.partial(jax.jit, static_argnums=0)
def positions(placement: Placement, meta: AttentionMetadata) -> jax.Array:
    """Each token's position under `meta.mask`."""

    def shard(meta: AttentionMetadata) -> jax.Array:
        sight = packed_mask(meta, rule_of(meta.mask)).sight(meta.batch, meta.padded_tokens)
        real = meta.batch.locate(meta.padded_tokens)[2]
        return meta.unpack(jnp.where(real, jnp.maximum(sight.position, 0), 0))

    rows = P(placement.batch_axis)
    return placement.run(shard, (meta,), (rows,), rows)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def plan(
    placement: Placement, index: int, dispatch: Dispatch, cache: KVCache, meta: AttentionMetadata
) -> tuple[Plan, ...]:
    def shard(cache: KVCache, meta: AttentionMetadata) -> tuple[Plan, ...]:
        pages = layer_pages(cache, index, jnp.int32(0), meta.table_rows)
        own = dispatch.plan(*_mask_and_batch(meta.spec.stacks[index], meta), pages)
        # A leading axis holds each batch shard's own plan.
        return jax.tree.map(lambda x: jnp.asarray(x)[None], own)

    rows = P(placement.batch_axis)
    return placement.run(shard, (cache, meta), (cache_specs(placement, cache), rows), rows)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def attend(
    placement: Placement,
    by_stack: tuple[tuple[int, Dispatch], ...],
    with_lse: bool,
    cache: KVCache,
    meta: AttentionMetadata,
    layer: jax.Array,
    q: jax.Array,
    new: New | None,
    inputs: dict[str, jax.Array],
    scoring: Scoring,
) -> tuple[Partial | jax.Array, Planes]:
    (new_specs, own_heads), dispatches = _splitting(placement, meta, new), dict(by_stack)

    def shard(
        cache: KVCache, meta: AttentionMetadata, layer: jax.Array, scoring: Scoring, *by_row: Any
    ) -> tuple[jax.Array, jax.Array, Planes]:
        q, new, inputs = jax.tree.map(meta.pack, (by_row[0], own_heads(by_row[1]), by_row[2]))
        meta = _checked(cache, meta, layer, [*dispatches], writes=new is not None)

        def in_stack(index: int, planes: Planes) -> tuple[Partial, Planes]:
            dispatch, stack = dispatches[index], meta.spec.stacks[index]
            place, pages = _pages_of(cache, meta, index, layer, planes)
            ready = dict(zip(meta.planned, meta.plans, strict=True))
            plans = jax.tree.map(lambda x: x[0], ready.get(plan_key(dispatch, stack, meta)))
            mask, batch = _mask_and_batch(stack, meta)
            own_q = boundary.poison(q, place == len(stack.layers))
            own = boundary.placed(scoring_for(stack, scoring), placement, dispatch.problem, batch)
            call = BackendCall.of(dispatch, mask, batch, own_q, pages, own)
            call = dataclasses.replace(call, inputs=inputs, plans=plans)
            call = call if new is None else call.appended(new)
            if dispatch.sparse is None:
                return call.dense(), _with_pages(planes, index, call.pages)
            call = _with_prompts(call, stack, meta, place)
            if new is not None:
                call = dataclasses.replace(call, pages=dispatch.sparse.write(call))
            return call.finish(), _with_pages(planes, index, call.pages)

        result, planes = lax.switch(*_cases(cache, layer, [*dispatches], in_stack), cache.planes)
        if meta.promised:
            result = boundary.poison_too_long(by_stack[0][1].problem, meta.batch, result)
        if meta.padding is not None:
            result = [boundary.poison(x, meta.padding.too_long) for x in result]
        return meta.unpack(result[0]), meta.unpack(result[1]), planes

    rows, by_head = _step_specs(placement, meta)
    own = cache_specs(placement, cache)
    by_query_head = boundary.scoring_specs(scoring, placement.head_axis)
    arrays = cache, meta, layer, scoring, q, new, inputs
    specs = own, rows, P(), by_query_head, by_head, new_specs, rows
    out, lse, planes = placement.bind(shard, arrays, specs, (by_head, by_head, own.planes))()
    like_q = spec_of(q)
    out, lse = placement.reshard(like_q, out), placement.reshard(P(*like_q[:-1]), lse)
    return boundary.wanted((out, lse), with_lse), planes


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

        def in_stack(index: int, planes: Planes) -> Planes:
            _, pages = _pages_of(cache, meta, index, layer, planes)
            batch = _stored_batch(meta.spec.stacks[index], meta)
            pages = pages.append(batch, *jax.tree.map(meta.pack, own_heads(new)))
            return _with_pages(planes, index, pages)

        return lax.switch(*_cases(cache, layer, stacks, in_stack), cache.planes)

    own, rows = cache_specs(placement, cache), P(placement.batch_axis)
    return placement.run(shard, (cache, meta, layer, new), (own, rows, P(), new_specs), own.planes)


def cache_specs(placement: Placement, cache: KVCache) -> Any:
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
    cache: KVCache, meta: AttentionMetadata, layer: jax.Array, stacks: Sequence[int], writes: bool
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


def _cases(
    cache: KVCache, layer: jax.Array, stacks: Sequence[int], fn: Callable[[int, Planes], T]
) -> tuple[jax.Array, list[Callable[[Planes], T]]]:
    """For `lax.switch`: which of `stacks` has `layer`, and `fn` for each of them."""
    which = {n: i for i, index in enumerate(stacks) for n in cache.spec.stacks[index].layers}
    return look_up(which, layer, 0), [functools.partial(fn, index) for index in stacks]


def _pages_of(
    cache: KVCache, meta: AttentionMetadata, index: int, layer: jax.Array, planes: Planes
) -> tuple[jax.Array, Pages]:
    """The layer's place in a stack, and its pages."""
    stack = cache.spec.stacks[index]
    # A layer that is not here lands past the last page, where writes are dropped.
    place = look_up({n: i for i, n in enumerate(stack.layers)}, layer, len(stack.layers))
    pages = layer_pages(dataclasses.replace(cache, planes=planes), index, place, meta.table_rows)
    return place, pages


def _with_pages(planes: Planes, index: int, pages: Pages) -> Planes:
    return *planes[:index], by_role(pages), *planes[index + 1 :]


def _stored_batch(stack: Stack, meta: AttentionMetadata) -> Batch:
    """The step, counting only the keys that the stack holds."""
    if meta.prompts is None or meta.spec.pools[stack.pool].prompt_budget is None:
        return meta.batch
    return meta.batch._replace(kv_lens=jnp.maximum(meta.batch.kv_lens - meta.prompts.evicted, 0))


def _with_prompts(
    call: BackendCall, stack: Stack, meta: AttentionMetadata, place: jax.Array
) -> BackendCall:
    if meta.prompts is None:
        return call
    if meta.spec.pools[stack.pool].prompt_budget is None:
        return dataclasses.replace(call, prompt_lens=meta.prompts.lens)
    rows = place * meta.spec.max_seqs + meta.table_rows
    kept = meta.prompts.lens - meta.prompts.evicted
    return dataclasses.replace(call, prompt_lens=kept, state_rows=rows)


def _mask_and_batch(stack: Stack, meta: AttentionMetadata) -> tuple[Rule, Batch]:
    batch = _stored_batch(stack, meta)
    if stack.cross:
        assert meta.encoder_lens is not None
        batch = Batch(meta.encoder_lens, batch.q_starts)
    return packed_mask(meta, mask_for(stack, meta)), batch


def packed_mask(meta: AttentionMetadata, mask: Rule) -> Rule:
    return jax.tree.map(meta.pack, mask) if isinstance(mask, ImageSpans) else mask

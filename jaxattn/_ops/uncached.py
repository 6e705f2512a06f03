"""`attend` with no cache: a layer's attention over whole sequences, with gradients."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec as P

from jaxattn._core import checks
from jaxattn._core.batch import Batch
from jaxattn._core.errors import Unsupported, explaining_no_gpu
from jaxattn._core.formats import FORMATS
from jaxattn._core.masks import ImageSpans, Rule, Tree
from jaxattn._core.mesh import Placement, spec_of
from jaxattn._ops import boundary, cacheless, gradient
from jaxattn._ops.arguments import check_rows
from jaxattn._ops.cacheless import Scene
from jaxattn._ops.dispatch import Dispatch
from jaxattn._ops.layer import mask_for
from jaxattn._ops.stacks import fitting_stacks, look_up, stacks_with
from jaxattn.backends import Problem, Scoring
from jaxattn.cache import AttentionMetadata, CacheSpec
from jaxattn.cache._pools import Stack
from jaxattn.cache._uncached import packed
from pallas_kernels.merge import Partial
from pallas_kernels.schedule import bucket_of, running_total


class _Layers(NamedTuple):
    """One stack's part of a call. Hashable."""

    stack: Stack
    dispatch: Dispatch
    documents: int | None  # In a row, if each is a sequence. If not, the sight keeps them apart.


def attend(
    meta: AttentionMetadata,
    arrays: tuple[Any, Any, Any],
    scoring_for: Callable[[int, int], Scoring],
    *,
    layer: Any,
    stored: Mapping[str, Any],
    soft_cap: float | None,
    v_dim: int | None,
    with_lse: bool,
    backend: str,
) -> Any:
    """`stored` has the arguments, by name, that only a cache has a use for."""
    (q, k, v), rows = arrays, meta.rows
    assert rows is not None
    if k is None:
        raise ValueError("With no cache there is nothing to read. Pass the k and v to attend to.")
    for name, x in zip("qkv", arrays[: 2 + (v is not None)], strict=False):
        checks.array(name, x, "batch, tokens, heads, dim")
        checks.same_dtype(name, x, "the spec", meta.spec.dtype)
        check_rows(meta, name, x)
    if meta.cascade or meta.promised:
        raise ValueError("cascade and max_q_len are for steps on a cache. Leave them out.")
    if rows.max_segments and isinstance(meta.mask, Tree):
        raise ValueError("A Tree is for a whole row, so it cannot go with segment_ids.")
    spec = _without_limits(meta.spec, meta.max_q_len)
    layer, indices = stacks_with(spec, layer, spec.stacks, "an attention")
    indices = fitting_stacks(indices, lambda i: _check(spec.stacks[i], arrays, v_dim, stored))

    scoring = scoring_for(*q.shape[-2:])
    placement = placement_for(meta, q)
    devices, (batch, width, heads, dim) = placement.shards(placement.head_axis), q.shape
    cacheless.check_divides(placement, "head_axis", heads, f"the {heads} heads of q")
    if devices % k.shape[2]:
        cacheless.check_divides(placement, "head_axis", k.shape[2], f"the {k.shape[2]} KV heads")

    def layers(stack: Stack) -> _Layers:
        # A row's bits, like a sparse algorithm's choice, depend on where its keys begin.
        documents = rows.max_segments if meta.batch_invariant or stack.sparse else None
        if documents and checks.known(rows.valid, meta.positions):
            _check_documents(np.asarray(rows.valid), np.asarray(meta.positions), documents)
        whole = Problem(
            tokens=placement.stored_rows(batch) * width,
            seqs=placement.stored_rows(batch) * (documents or 1),
            max_q_len=width,
            heads=heads,
            kv_heads=max(k.shape[2], devices),
            head_dim=dim,
            v_dim=stack.v_dim,
            # The page size decides where a backend's steps begin.
            page_size=spec.page_size if meta.batch_invariant else cacheless.PAGE_SIZE,
            dtype=spec.dtype,
            kv_dtype=spec.kv_dtype,
            latent=stack.latent,
            mask=None,
            soft_cap=soft_cap,
            batch_invariant=meta.batch_invariant,
        )
        mask = mask_for(stack, meta)
        rule = None if rows.max_segments and not documents else mask
        return _Layers(
            stack, Dispatch.of(backend, placement, whole, rule, scoring, stack.sparse), documents
        )

    by_stack = tuple(layers(spec.stacks[index]) for index in indices)
    masks = [mask_for(each.stack, meta) for each in by_stack]
    starts = meta.positions if rows.max_segments else None
    static = spec, placement, by_stack, with_lse
    with explaining_no_gpu():
        return _attend(*static, layer, (q, k, v), scoring, masks, (rows.valid, starts))


def placement_for(meta: AttentionMetadata, x: jax.Array) -> Placement:
    """For an array `[B, T, heads or channels, ...]`."""
    assert meta.rows is not None
    axes = meta.rows.head_axis, meta.rows.batch_axis
    return cacheless.placement_of(x, meta.positions, *axes, heads_at=2)


def with_spare(placement: Placement, tree: Any) -> Any:
    """Pads arrays by row, until the batch axis divides them."""

    def pad(x: jax.Array) -> jax.Array:
        spare = placement.stored_rows(len(x)) - len(x)
        return jnp.pad(x, [(0, spare), *[(0, 0)] * (x.ndim - 1)]) if spare else x

    return jax.tree.map(pad, tree)


def like(placement: Placement, given: jax.Array, result: jax.Array) -> jax.Array:
    """Without spare rows, and split as `given` is."""
    return placement.reshard(P(*spec_of(given)[: result.ndim]), result)[: len(given)]


@functools.lru_cache
def _without_limits(spec: CacheSpec, width: int) -> CacheSpec:
    """A window that hides nothing within `max_seq_len` may do so in a longer row."""
    if width <= spec.max_seq_len:
        return spec
    sizes: Any = dict.fromkeys(("max_tokens", "max_bytes", "cross_kv_cache_fraction"))
    return dataclasses.replace(spec, max_seq_len=width, max_seqs=1, **sizes)


def _check(stack: Stack, arrays: Any, v_dim: int | None, stored: Mapping[str, Any]) -> None:
    (q, k, v), kv_heads, dim = arrays, stack.planes[0].heads, stack.head_dim
    if stack.cross:
        raise Unsupported("A cross layer needs a cache. Without, use ja.dot_product_attention.")
    if stack.sparse and (stack.sparse_planes or stack.state or stack.sparse.input_names):
        raise Unsupported(
            f"{type(stack.sparse).__name__} needs a cache, and has no gradient. To train, use a "
            "spec with no sparse."
        )
    if unused := [name for name, value in stored.items() if value]:
        raise ValueError(f"{unused[0]} is for a cache, and there is none. Leave it out.")
    if stack.latent != (v is None):
        raise ValueError("Pass v=None for a latent layer, and only for one.")
    if v_dim not in (None, stack.v_dim):
        raise ValueError(f"v_dim={v_dim}, but the LayerSpec has {stack.v_dim}. Leave it out.")
    if jax.sharding.get_abstract_mesh().manual_axes and kv_heads % k.shape[2] == 0:
        kv_heads = k.shape[2]  # A caller's `shard_map` may have split them.
    why = "meta's tokens, and the LayerSpec's sizes"
    checks.same_shape("q", q, (*q.shape[:3], dim), why)
    checks.same_shape("k", k, (*q.shape[:2], kv_heads, dim), why)
    if v is not None:
        checks.same_shape("v", v, (*k.shape[:3], stack.v_dim), why)
    checks.heads_divide(q.shape[2], kv_heads)


def _check_documents(valid: np.ndarray, positions: np.ndarray, most: int) -> None:
    counts = (valid & (positions == 0)).sum(axis=1)
    if counts.max() > most:
        raise ValueError(
            f"Row {counts.argmax()} has {counts.max()} documents, past max_segments={most}. Raise "
            "that in ja.uncached."
        )


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def _attend(
    spec: CacheSpec,
    placement: Placement,
    by_stack: tuple[_Layers, ...],
    with_lse: bool,
    layer: jax.Array,
    qkv: tuple[Any, ...],
    scoring: Scoring,
    masks: list[Rule],
    tokens: tuple[jax.Array, jax.Array | None],
) -> Any:
    _, heads, rows = placement
    few = qkv[1].shape[2] < placement.shards(heads)  # Then each device gets them all.
    by_head = P(rows, None, heads)
    by_kv_head = P(rows) if few else by_head
    padded, masks, tokens = with_spare(placement, (qkv, masks, tokens))

    def in_stack(own: _Layers, mask: Rule) -> Partial:
        def describe(
            q: Any, k: Any, v: Any, scoring: Scoring, mask: Rule, tokens: Any, scales: Any
        ) -> Scene:
            if few:
                k, v = jax.tree.map(functools.partial(placement.own_share, axis=2), (k, v))
            flat = jax.tree.map(lambda x: lax.collapse(x, 0, 2), (q, k, v))
            scene = _scene(placement, own, flat, scoring, mask, *tokens)
            return scene._replace(scales=None if scales is None else placement.own_share(scales, 1))

        scales = _head_scales(spec, own.stack, layer, qkv[1].shape[2])
        arrays = *padded, scoring, mask, tokens, scales
        by_query_head = boundary.scoring_specs(scoring, heads)
        specs = by_head, by_kv_head, by_kv_head, by_query_head, P(rows), P(rows), P()
        return gradient.attend(placement, own.dispatch, describe, arrays, specs, by_head)

    which = look_up({n: i for i, own in enumerate(by_stack) for n in own.stack.layers}, layer, -1)
    cases = [functools.partial(in_stack, *each) for each in zip(by_stack, masks, strict=True)]
    out, lse = (like(placement, qkv[0], x) for x in lax.switch(which, cases))
    return boundary.wanted(
        (boundary.spoil(out, which < 0), boundary.spoil(lse, which < 0)), with_lse
    )


def _head_scales(spec: CacheSpec, stack: Stack, layer: jax.Array, heads: int) -> jax.Array | None:
    if not FORMATS[spec.kv_dtype].head_scaled:
        return None
    scales = np.stack([spec.layers[i].scales() for i in stack.layers])
    if heads < scales.shape[2] and (scales != scales[..., :1]).any():
        raise Unsupported("Inside a shard_map, fp8 scales that differ by head need a cache.")
    place = look_up({n: i for i, n in enumerate(stack.layers)}, layer, 0)
    return jnp.asarray(scales[..., :heads])[place]


def _scene(
    placement: Placement,
    own: _Layers,
    qkv: tuple[Any, ...],
    scoring: Scoring,
    mask: Rule,
    valid: jax.Array,
    positions: jax.Array | None,
) -> Scene:
    """`positions` are given if there are documents."""
    problem, fields, tokens = own.dispatch.problem, packed(valid), valid.size
    batch, padding = fields["batch"], fields["padding"]
    if isinstance(mask, ImageSpans):
        mask = dataclasses.replace(mask, ids=mask.ids.ravel()[padding.source])
    seq, place, real = batch.locate(tokens)
    rule: Rule | None = mask
    origin, lost, by_row = None, None, batch
    if positions is not None:
        position = positions.ravel()[padding.source]
        begins = real & (position == 0)
        if own.documents:
            batch, too_many = _bounded_documents(batch, begins, own.documents)
            lost = real & too_many[seq]
        else:
            origin, sight = place - position, mask.sight(_documents(batch, begins), tokens)
            sight = sight.shifted(origin).within(0, jnp.where(real, tokens, 0))
            rule, batch = None, batch._replace(sight=sight)
    scoring = boundary.placed(scoring, placement, problem, by_row, origin)
    (q, k, v), starts = qkv, batch.q_starts[:-1]
    return Scene(q, k, v, scoring, rule, batch, starts, valid.shape[1], padding, lost=lost)


def _documents(rows: Batch, begins: jax.Array) -> Batch:
    """With a sequence for each token, since each may be a document."""
    firsts = bucket_of(running_total(begins), jnp.arange(begins.size + 1, dtype=jnp.int32))
    starts = jnp.minimum(firsts, rows.q_starts[-1])
    return Batch(jnp.diff(starts), starts)


def _bounded_documents(rows: Batch, begins: jax.Array, most: int) -> tuple[Batch, jax.Array]:
    """With `most` sequences for each row, and which rows have more documents than that."""
    total = running_total(begins)
    before = jnp.pad(total, (1, 0))[rows.q_starts]
    firsts = bucket_of(total, before[:-1, None] + jnp.arange(most, dtype=jnp.int32)[None])
    starts = jnp.append(jnp.minimum(firsts, rows.q_starts[1:, None]), rows.q_starts[-1:])
    return Batch(jnp.diff(starts), starts), jnp.diff(before) > most

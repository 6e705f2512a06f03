"""Attention over a `KVCache`: `plan` once per step, `attend` once per layer."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxattn._core import checks
from jaxattn._core.biases import Bias
from jaxattn._core.errors import explaining_no_gpu
from jaxattn._core.masks import Full, Mask, Tree, checked_mask, rule_of
from jaxattn._core.mesh import Placement
from jaxattn._ops import arguments, boundary, uncached
from jaxattn._ops import layer as traced
from jaxattn._ops.dispatch import Dispatch, check_modes
from jaxattn._ops.stacks import fitting_stacks, stacks_with
from jaxattn.backends import Problem, Scoring
from jaxattn.cache import AttentionMetadata, KVCache
from jaxattn.cache._metadata import check_any_step, check_step
from jaxattn.cache._paths import refuse_trees
from jaxattn.cache._spare import call_padded, has_spare_rows, with_spare_rows


@with_spare_rows("mask")
def with_options(
    cache: KVCache | None,
    meta: AttentionMetadata,
    *,
    mask: Mask | None = None,
    max_q_len: int | None = None,
    cascade: bool | None = None,
    batch_invariant: bool | None = None,
) -> AttentionMetadata:
    """Sets options for every `attend` of this step, so that a model need not pass them on. Pure.

    With a `Tree`, `meta.positions` become the drafts' depths. For a manager's step, the tree may
    list just the step's sequences, in their order.
    """
    check_any_step(cache, meta)
    meta = _bounded(_with_modes(meta, cascade, batch_invariant), max_q_len)
    meta = dataclasses.replace(meta, plans=(), planned=())
    if mask is None:
        return meta
    had_tree, meta = isinstance(meta.mask, Tree), _with_mask(meta, mask)
    documents = meta.rows is not None and meta.rows.max_segments  # `attend` refuses a tree there.
    if (had_tree or isinstance(mask, Tree)) and not documents:
        placement = (Placement() if cache is None else cache.placement).following(meta.positions)
        meta = dataclasses.replace(
            meta, positions=traced.positions(placement, traced.with_rule(meta))
        )
    return meta


@with_spare_rows()
def plan(
    cache: KVCache | None,
    meta: AttentionMetadata,
    *,
    heads: int,
    soft_cap: float | None = None,
    sinks: jax.Array | None = None,
    bias: Bias | None = None,
    backend: str = "auto",
) -> AttentionMetadata:
    """Does once the scheduling that every layer's `attend` would repeat. Pure, and optional.

    Call it inside the step, before a `lax.scan` over layers: XLA shares the work between unrolled
    layers by itself, but does not lift it out of a loop. `heads` is the number of query heads, and
    of `sinks` and `bias` only the kind counts. An `attend` with other options makes its own plan,
    as one with no cache always does.
    """
    check_any_step(cache, meta)
    heads = checks.count("heads", heads)
    if cache is None:
        return meta
    kv_heads = [planes["key"].shape[1] for planes in cache.planes[: len(cache.spec.stacks)]]
    indices = [i for i, count in enumerate(kv_heads) if heads % count == 0]
    if kv_heads and not indices:
        checks.heads_divide(heads, kv_heads[0])
    scoring = boundary.checked_scoring(heads, 1, None, sinks, bias, meta.mask)
    placement = cache.placement.following(meta.positions)
    for index in () if meta.encoding else indices:
        stack = cache.spec.stacks[index]
        dispatch = _dispatch(cache, meta, placement, index, heads, scoring, soft_cap, backend)
        if (key := traced.plan_key(dispatch, stack, meta)) not in meta.planned:
            plan = traced.plan(placement, index, dispatch, cache, traced.with_rule(meta))
            plans = (*meta.plans, plan)
            meta = dataclasses.replace(meta, plans=plans, planned=(*meta.planned, key))
    return meta


def attend(
    cache: KVCache | None,
    meta: AttentionMetadata,
    q: jax.Array,
    k: jax.Array | None,
    v: jax.Array | None,
    *,
    layer: int | jax.Array,
    extra: Mapping[str, jax.Array] | None = None,
    sparse_inputs: Mapping[str, jax.Array] | None = None,
    mask: Mask | None = None,
    scale: float | jax.Array | None = None,
    soft_cap: float | None = None,
    sinks: jax.Array | None = None,
    bias: Bias | None = None,
    v_dim: int | None = None,
    max_q_len: int | None = None,
    cascade: bool | None = None,
    batch_invariant: bool | None = None,
    return_lse: bool = False,
    backend: str = "auto",
) -> tuple[Any, Any]:
    """Appends `k` and `v` to a layer's pages, then attends `q` to them. No length is advanced.

    Args:
        cache: `None` with a `meta` from `ja.uncached`. Nothing is stored, and there are gradients.
        q: `[meta.padded_tokens, heads, dim]` or, for a fixed batch, `[B, T, heads, dim]`.
        k: Like `q`, with the layer's KV heads. With `k=None, v=None` the layer is only read.
        v: Like `k`, with the layer's `v_dim`. `None` for a latent layer.
        layer: An index into `spec.layers`. It may be traced, as in a `lax.scan` over layers; then
            one that is out of range, or has another shape, writes nothing and gives NaN.
        extra: Like `k`, for each of the layer's extra planes, by role.
        sparse_inputs: What the cache's sparse algorithm needs, by name, with rows like `q`'s.
        mask: By default `meta.mask`, which is `Causal()` unless `with_options` set it. Window and
            chunk come from the `LayerSpec`. A cross layer's queries see all its keys.
        v_dim: The `LayerSpec` has it already. If it is given, it must agree.
        max_q_len, cascade, batch_invariant: By default those of `meta`.

    The other options are those of `paged_attention`.

    Returns:
        The output (with `return_lse`, the pair of it and the log-sum-exp), and the updated cache.
    """
    if has_spare_rows(cache):  # As `with_spare_rows` does, without its frame in every traceback.
        return call_padded(attend, ("q", "k", "v", "extra", "sparse_inputs", "mask"), locals())
    check_any_step(cache, meta)
    meta = _with_modes(_bounded(meta, max_q_len), cascade, batch_invariant)
    meta = meta if mask is None else _with_mask(meta, mask)
    with_lse = checks.flag("return_lse", return_lse)
    scoring_for = functools.partial(
        boundary.checked_scoring, scale=scale, sinks=sinks, bias=bias, mask=meta.mask
    )
    meta = traced.with_rule(meta)
    if cache is None:
        options: Any = {"layer": layer, "soft_cap": soft_cap, "v_dim": v_dim, "backend": backend}
        options |= {
            "with_lse": with_lse,
            "stored": {"extra": extra, "sparse_inputs": sparse_inputs},
        }
        return uncached.attend(meta, (q, k, v), scoring_for, **options), None
    if meta.encoding:
        raise ValueError(
            "meta is for an encoder step, which only writes. Use ja.ragged_attention for the "
            "encoder, and ja.append for the cross layers."
        )
    new = arguments.checked_new(cache, k, v, extra)
    arguments.check_array(cache, "q", q)
    arguments.check_rows(meta, "q", q)
    (heads, dim), inputs = q.shape[-2:], dict(sparse_inputs or {})
    for name, x in inputs.items():
        if getattr(x, "shape", ())[: meta.positions.ndim] != meta.positions.shape:
            raise ValueError(
                f"sparse_inputs[{name!r}] must be an array with a row for each of q's."
            )

    def check_stack(index: int) -> None:
        stack = cache.spec.stacks[index]
        kv_heads, head_dim = cache.planes[index]["key"].shape[1], stack.head_dim
        why = "meta's tokens, and the LayerSpec's head_dim"
        checks.same_shape("q", q, (*meta.positions.shape, heads, head_dim), why)
        checks.heads_divide(heads, kv_heads)
        if v_dim not in (None, stack.v_dim):
            raise ValueError(f"v_dim={v_dim}, but the LayerSpec has {stack.v_dim}. Leave it out.")
        if new is None and cache.spec.max_encoder_len:  # A traced layer may be a cross one.
            traced.mask_for(stack, meta)  # It raises for window layers under a full mask.
        if stack.cross and not (bias is None and isinstance(mask, Full | None)):
            raise ValueError("A cross layer sees all its keys alike. Leave out mask and bias.")
        if inputs.keys() != (names := set(stack.sparse.input_names if stack.sparse else ())):
            raise ValueError(
                f"sparse_inputs must have what this layer's algorithm needs, {sorted(names)}, and "
                f"has {sorted(inputs)}. Pass those, or change CacheSpec(sparse=)."
            )
        if new is not None:
            arguments.check_new(cache, meta, new, index)

    layer, indices = _stacks_for(cache, layer, check_stack)
    scoring = scoring_for(heads, dim)
    placement = cache.placement.following(q, meta.positions)
    by_stack = tuple(
        (index, _dispatch(cache, meta, placement, index, heads, scoring, soft_cap, backend))
        for index in indices
    )
    arrays = boundary.no_gradient((q, new, inputs, scoring))
    with explaining_no_gpu():
        result, planes = traced.attend(placement, by_stack, with_lse, cache, meta, layer, *arrays)
    return result, dataclasses.replace(cache, planes=planes)


@with_spare_rows("k", "v", "extra")
def append(
    cache: KVCache,
    meta: AttentionMetadata,
    k: jax.Array,
    v: jax.Array | None,
    *,
    layer: int | jax.Array,
    extra: Mapping[str, jax.Array] | None = None,
) -> KVCache:
    """The writing half of `attend`. It is how an encoder step fills the cross layers."""
    check_step(cache, meta)
    if (new := arguments.checked_new(cache, k, v, extra)) is None:
        raise TypeError("k must be an array, got None.")
    layer, indices = _stacks_for(
        cache, layer, functools.partial(arguments.check_new, cache, meta, new)
    )
    if any(stack.sparse_planes or stack.state for stack in (cache.spec.stacks[i] for i in indices)):
        raise ValueError("This layer's sparse algorithm writes planes too. Use ja.attend.")
    placement = cache.placement.following(k, meta.positions)
    meta = traced.with_rule(meta)
    planes = traced.append(placement, tuple(indices), cache, meta, layer, boundary.no_gradient(new))
    return dataclasses.replace(cache, planes=planes)


def _with_modes(
    meta: AttentionMetadata, cascade: bool | None, batch_invariant: bool | None
) -> AttentionMetadata:
    if cascade is None and batch_invariant is None:
        return meta
    cascade = meta.cascade if cascade is None else cascade
    batch_invariant = meta.batch_invariant if batch_invariant is None else batch_invariant
    check_modes(cascade=cascade, batch_invariant=batch_invariant)
    return dataclasses.replace(meta, cascade=cascade, batch_invariant=batch_invariant)


def _bounded(meta: AttentionMetadata, max_q_len: int | None) -> AttentionMetadata:
    if max_q_len is None or (bound := checks.count("max_q_len", max_q_len)) >= meta.max_q_len:
        return meta
    if meta.batch.shards == 1:
        checks.starts("meta", meta.batch.q_starts, tokens=meta.padded_tokens, max_q_len=bound)
    return dataclasses.replace(meta, max_q_len=bound, promised=True)


def _with_mask(meta: AttentionMetadata, mask: Any) -> AttentionMetadata:
    if isinstance(mask, Tree):
        refuse_trees(meta.spec, "A tree of drafts")
    seqs = len(meta.positions if meta.uncached else meta.table_rows)
    visible: Any = checks.from_list(mask.visible) if isinstance(mask, Tree) else None
    if meta.positions.ndim == 1 and getattr(visible, "ndim", None) == 3:
        listed, n, m = np.shape(visible)
        unused = jnp.broadcast_to(jnp.tri(n, m, dtype=bool), (max(seqs - listed, 0), n, m))
        mask = dataclasses.replace(mask, visible=jnp.concatenate([visible, unused]))
    mask = checked_mask(mask, rows=meta.positions.shape, seqs=seqs)
    if not isinstance(mask, Full) and (mask.window, mask.chunk) != (None, None):
        raise ValueError(
            "mask must not have a window or a chunk here. Set it in ja.LayerSpec(window=, chunk=)."
        )
    if jax.tree.leaves(rule_of(mask)):  # The plans are for other arrays.
        meta = dataclasses.replace(meta, plans=(), planned=())
    return dataclasses.replace(meta, mask=mask)


def _dispatch(
    cache: KVCache,
    meta: AttentionMetadata,
    placement: Placement,
    index: int,
    heads: int,
    scoring: Scoring,
    soft_cap: float | None,
    backend: str,
) -> Dispatch:
    spec, stack = cache.spec, cache.spec.stacks[index]
    whole = Problem(
        tokens=meta.padded_tokens,
        seqs=len(meta.table_rows),
        max_q_len=meta.max_q_len,
        heads=heads,
        # Inside a caller's `shard_map` the arrays are smaller than the spec says.
        kv_heads=cache.planes[index]["key"].shape[1],
        head_dim=stack.head_dim,
        v_dim=stack.v_dim,
        page_size=spec.page_size,
        dtype=spec.dtype,
        kv_dtype=stack.kv_dtype,
        latent=stack.latent,
        pools=tuple(pool for pool in spec.pools if not pool.recurrent),
        extra=stack.extra,
        mask=None,
        soft_cap=soft_cap,
        batch_invariant=meta.batch_invariant,
    )
    mask, scoring = traced.mask_for(stack, meta), traced.scoring_for(stack, scoring)
    return Dispatch.of(backend, placement, whole, mask, scoring, stack.sparse, cascade=meta.cascade)


def _stacks_for(cache: KVCache, layer: Any, check: Callable[[int], None]) -> tuple[Any, list[int]]:
    """The layer as an int32 scalar, and the stacks that it may be in and that pass `check`."""
    layer, indices = stacks_with(cache.spec, layer, cache.spec.stacks, "an attention")
    return layer, fitting_stacks(indices, check)

"""Stateless paged attention, for callers who have their own page allocator."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P

from jaxattn._core import checks
from jaxattn._core.batch import Batch, Pages
from jaxattn._core.biases import Bias
from jaxattn._core.checked import check_batch, is_checked
from jaxattn._core.errors import explaining_no_gpu
from jaxattn._core.formats import Plane, Planes, checked_pages, kv_dtype_of
from jaxattn._core.layer_spec import LayerSpec
from jaxattn._core.masks import Causal, Mask, Rule, checked_mask, rule_of
from jaxattn._core.mesh import Axis, Placement, checked_axis, names_of, spec_of
from jaxattn._ops import boundary
from jaxattn._ops.call import BackendCall
from jaxattn._ops.dispatch import Dispatch
from jaxattn.backends import Problem
from jaxattn.sparse import ChosenKeys, ChosenPages, Params
from jaxattn.sparse._config import checked_params
from pallas_kernels.merge import Partial
from pallas_kernels.scoring import Scoring

_CAUSAL = Causal()
Chosen = ChosenPages | ChosenKeys | None
_Step = tuple[Rule, jax.Array, Batch]  # With the page table. Every device has all of it.


def append_pages(
    k: jax.Array,
    v: jax.Array | None,
    k_pages: Plane,
    v_pages: Plane | None,
    page_table: jax.Array,
    kv_lens: jax.Array,
    q_starts: jax.Array,
    *,
    head_axis: Axis = None,
) -> tuple[Any, Any]:
    """Writes each sequence's new keys and values at its last positions, and returns the pages.

    `k` is `[tokens, kv_heads, dim]` and `v` is `[tokens, kv_heads, v_dim]`, or `None` with a latent
    cache; the rest is as for `paged_attention`. Padding rows write nothing, nor does a token whose
    table entry is negative or past the pool. Inside a `jit` that donates the pages, they are
    updated in place.
    """
    planes, table, batch = _check_pages(k_pages, v_pages, page_table, kv_lens, q_starts)
    if (v is None) != (v_pages is None):
        raise ValueError("v and v_pages go together. Pass both, or None for a latent cache.")
    for name, new, pages in ("k", k, planes[0]), ("v", v, planes[1]):
        if pages is None:
            continue
        checks.array(name, new, "tokens, kv_heads, dim")
        shape = k.shape[0], pages.shape[1], pages.shape[3]
        checks.same_shape(name, new, shape, f"the tokens of k, the heads and dim of {name}_pages")
        _check_dtype(name, new, f"{name}_pages", pages)
    _check_values(batch, table, k_pages, tokens=k.shape[0], max_q_len=k.shape[0])
    if k.shape[0] == 0:
        return planes
    if is_checked() and checks.known(table, *batch):
        _checked_writes(batch, Pages.of(planes[0], None, table), len(k))
    return _append(_placement(planes[0], k, head_axis), k, v, planes, table, batch)


def paged_attention(
    q: jax.Array,
    k_pages: Plane,
    v_pages: Plane | None,
    page_table: jax.Array,
    kv_lens: jax.Array,
    q_starts: jax.Array,
    *,
    mask: Mask = _CAUSAL,
    scale: float | jax.Array | None = None,
    soft_cap: float | None = None,
    sinks: jax.Array | None = None,
    bias: Bias | None = None,
    sparse: Params | ChosenPages | ChosenKeys | None = None,
    v_dim: int | None = None,
    max_q_len: int | None = None,
    cascade: bool = False,
    batch_invariant: bool = False,
    head_axis: Axis = None,
    return_lse: bool = False,
    backend: str = "auto",
) -> Any:
    """Attends each sequence's new tokens to its pages. Prefill and decode mix in any order.

    Args:
        q: `[tokens, heads, dim]`: the new tokens of all sequences, packed. Rows outside every
            sequence are padding.
        k_pages: `[pages, kv_heads, page_size, dim]`, with the new tokens' keys already in it. In
            `q`'s dtype, or `Quantized`.
        v_pages: `[pages, kv_heads, page_size, v_dim]`, or `None` for a latent cache (MLA).
        page_table: int32 `[seqs, max_pages]`. Unused entries and slots may hold anything.
        kv_lens: int32 `[seqs]`: cached plus new tokens.
        q_starts: int32 `[seqs + 1]`: where each sequence starts in `q`.
        mask: `Causal`, `Full`, `Cached`, `ImageSpans`, `Tree` or `CustomMask`.
        scale: Multiplies `q · k`; `1 / sqrt(dim)` by default.
        soft_cap: A static `c` that turns each logit `s` into `c * tanh(s / c)`, before the bias.
        sinks: `[heads]`: one more logit for each row's denominator and log-sum-exp.
        bias: `Alibi`, `RelativeBias` or `CustomScore`.
        sparse: The pages or keys to read, or the params of an algorithm that stores nothing.
        v_dim: With `v_pages=None`, a value is this many first channels of its key.
        max_q_len: A static bound on one sequence's new tokens. Pass 1 for a pure decode step.
            Inside `jit`, where it cannot be refused, a sequence that passes it gets NaN.
        cascade: Read once the first pages that neighbouring rows of `page_table` share.
        batch_invariant: Make a row's bits independent of its batch, and of how its sequence was
            cut into steps. Long sequences are then not split among SMs.
        head_axis: The Auto axis of the mesh that splits the pages' heads, or a tuple of them.
            Explicit ones are found from their type.
        return_lse: Also return each row's log-sum-exp.
        backend: "auto", "reference", "xla", "mosaic", or a registered name.

    Returns:
        `[tokens, heads, v_dim]` in `q`'s dtype; with `return_lse`, also float32 `[tokens, heads]`,
        in natural log. Padding, and a row that sees no key, give 0 and -inf.
    """
    planes, table, batch = _check_pages(k_pages, v_pages, page_table, kv_lens, q_starts)
    checks.array("q", q, "tokens, heads, dim")
    tokens, heads, _ = q.shape
    _, kv_heads, page_size, dim = k_pages.shape
    checks.same_shape("q", q, (tokens, heads, dim), "its dim is that of k_pages")
    _check_dtype("q", q, "k_pages", k_pages)
    checks.heads_divide(heads, kv_heads)
    bound = tokens if max_q_len is None else min(checks.count("max_q_len", max_q_len), tokens)
    mask = checked_mask(mask, rows=(tokens,), seqs=len(table))
    scoring = boundary.checked_scoring(heads, dim, scale, sinks, bias, mask)
    mask = rule_of(mask)
    _check_values(batch, table, k_pages, tokens=tokens, max_q_len=bound)
    params, chosen = _checked_sparse(sparse, LayerSpec(kv_heads, dim), cascade=cascade)

    placement = _placement(planes[0], q, head_axis)
    whole = Problem(
        tokens=tokens,
        seqs=len(table),
        max_q_len=bound,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=dim,
        v_dim=_value_size(v_dim, dim, v_pages),
        page_size=page_size,
        dtype=jnp.dtype(q.dtype),
        kv_dtype=kv_dtype_of(k_pages),
        latent=v_pages is None,
        mask=None,
        soft_cap=soft_cap,
        batch_invariant=batch_invariant,
    )
    dispatch = Dispatch.of(backend, placement, whole, mask, scoring, params, cascade=cascade)
    with_lse = checks.flag("return_lse", return_lse)
    if tokens == 0:
        out = jnp.zeros((0, heads, whole.v_dim), q.dtype)
        return boundary.wanted((out, jnp.zeros((0, heads), jnp.float32)), with_lse)
    if is_checked() and checks.known(table, *batch):
        _checked_reads(batch, Pages.of(planes[0], None, table), dispatch, mask, chosen)
    arrays = boundary.no_gradient((q, planes, scoring))
    with explaining_no_gpu():
        return _attend(placement, dispatch, with_lse, *arrays, (mask, table, batch), chosen)


@functools.partial(jax.jit, static_argnums=0)
def _append(placement: Placement, *arrays: Any) -> Planes:
    def shard(k: jax.Array, v: jax.Array, planes: Planes, table: jax.Array, batch: Batch) -> Planes:
        pages = Pages.of(*planes, table)
        batch = _checked_writes(batch, pages, len(k))
        pages = pages.append(batch.clamped(tokens=len(k), max_len=checks.INT32_MAX), k, v)
        return pages.k, pages.v

    heads, pool = P(None, placement.head_axis), _pool_specs(placement, arrays[2])
    return placement.run(shard, arrays, (heads, heads, pool, P(), P()), pool)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _attend(placement: Placement, dispatch: Dispatch, with_lse: bool, *arrays: Any) -> Any:
    def shard(
        q: jax.Array, planes: Planes, scoring: Scoring, step: _Step, chosen: Chosen
    ) -> Partial:
        mask, table, given = step
        pages = Pages.of(*planes, table)
        given = _checked_reads(given, pages, dispatch, mask, chosen)
        batch = given.clamped(tokens=len(q), max_len=_table_tokens(table, pages.k))
        scoring = boundary.placed(scoring, placement, dispatch.problem, batch)
        call = BackendCall.of(dispatch, mask, batch, q, pages, scoring)
        if isinstance(chosen, ChosenPages):
            result = call.over_pages(chosen.columns)
        else:
            result = call.finish() if chosen is None else call.over_keys(chosen.indices)
        return boundary.poison_too_long(dispatch.problem, batch, result)

    heads, pool = P(None, placement.head_axis), _pool_specs(placement, arrays[1])
    chosen = heads if isinstance(arrays[-1], ChosenPages) else P()
    specs = heads, pool, boundary.scoring_specs(arrays[2], placement.head_axis), P(), chosen
    return boundary.wanted(placement.run(shard, arrays, specs, heads), with_lse)


def _pool_specs(placement: Placement, planes: Planes) -> object:
    """The heads are the second axis of pages, and the only one of an fp8 scale."""
    return jax.tree.map(lambda x: P(*[None][: x.ndim - 1], placement.head_axis), planes)


def _table_tokens(table: jax.Array, k_pages: Plane) -> int:
    return min(table.shape[1] * k_pages.shape[2], checks.MAX_SEQ_LEN)


def _placement(k_pages: Plane, new: jax.Array, head_axis: Axis) -> Placement:
    """Splits the work by heads, along the axis that is named or that the pages' type shows."""
    keys = jax.tree.leaves(k_pages)[0]
    placement = Placement().following(keys, new)
    names = () if placement.mesh is None else placement.mesh.axis_names
    if (head_axis := checked_axis("head_axis", head_axis)) is None:
        return placement._replace(head_axis=(*spec_of(keys), None, None)[1] if names else None)
    if set(names_of(head_axis)) - set(names) or keys.shape[1] % placement.shards(head_axis):
        raise ValueError(
            f"head_axis={head_axis!r} must be one of the mesh's axes {names}, and its size must "
            f"divide the {keys.shape[1]} KV heads. Inside a shard_map, leave it out."
        )
    return placement._replace(head_axis=head_axis)


def _checked_sparse(
    sparse: object, layer: LayerSpec, *, cascade: bool
) -> tuple[Params | None, Chosen]:
    """An algorithm, or a ready list."""
    if not isinstance(sparse, ChosenPages | ChosenKeys):
        params = checked_params("sparse", sparse)
        if params is not None and (params.planes(layer) or params.input_names):
            raise ValueError(
                f"{type(params).__name__} keeps planes of its own. Use ja.CacheSpec(sparse=) and "
                "ja.attend, or choose for yourself and pass ja.sparse.ChosenPages."
            )
        return params, None
    if cascade:
        raise ValueError("cascade cannot go with sparse. Drop one of them.")
    if isinstance(sparse, ChosenKeys):
        return None, ChosenKeys(checks.indices("sparse.indices", sparse.indices, "tokens, n"))
    return None, ChosenPages(checks.indices("sparse.columns", sparse.columns, "seqs, kv_heads, n"))


def _value_size(v_dim: int | None, head_dim: int, v_pages: Plane | None) -> int:
    if v_pages is not None:
        if v_dim not in (None, v_pages.shape[3]):
            raise ValueError(f"v_dim={v_dim}, but v_pages has {v_pages.shape[3]}. Leave it out.")
        return v_pages.shape[3]
    if v_dim is None or checks.count("v_dim", v_dim) > head_dim:
        raise ValueError(
            f"With v_pages=None, v_dim must say how many of the {head_dim} channels of k_pages "
            f"are the value, such as v_dim=512; got {v_dim}."
        )
    return int(v_dim)


def _check_dtype(name: str, new: Any, other: str, pages: Plane) -> None:
    if kv_dtype_of(pages) is not None:
        checks.float_dtype(name, new.dtype)
    else:
        checks.same_dtype(name, new, other, pages.dtype)


def _check_pages(
    k_pages: Plane, v_pages: Plane | None, page_table: object, kv_lens: object, q_starts: object
) -> tuple[Planes, jax.Array, Batch]:
    k_pages = checked_pages("k_pages", k_pages)
    if v_pages is not None:
        v_pages = checked_pages("v_pages", v_pages)
        if v_pages.dtype != k_pages.dtype:
            raise TypeError(
                f"v_pages has dtype {v_pages.dtype} but k_pages has dtype {k_pages.dtype}. Store "
                "both in one."
            )
        shape = (*k_pages.shape[:3], v_pages.shape[3])
        checks.same_shape("v_pages", v_pages, shape, "all but its last axis are those of k_pages")
    table = checks.indices("page_table", page_table, "seqs, max_pages")
    for name, array in ("k_pages", k_pages), ("v_pages", v_pages), ("page_table", table):
        if array is not None and 0 in array.shape:
            raise ValueError(f"{name} has shape {array.shape}. Give every axis at least 1 entry.")
    batch = Batch(
        checks.indices("kv_lens", kv_lens, "seqs"),
        checks.indices("q_starts", q_starts, "seqs + 1"),
    )
    seqs = table.shape[0]
    checks.same_shape("kv_lens", batch.kv_lens, (seqs,), "one per row of page_table")
    checks.same_shape("q_starts", batch.q_starts, (seqs + 1,), "one more than rows of page_table")
    return (k_pages, v_pages), table, batch


def _check_values(
    batch: Batch, table: jax.Array, k_pages: Plane, *, tokens: int, max_q_len: int
) -> None:
    """Checks the lengths, unless they are traced."""
    checks.lengths(batch.kv_lens, limit=_table_tokens(table, k_pages))
    checks.starts("q_starts", batch.q_starts, tokens=tokens, max_q_len=max_q_len)


def _checked_writes(batch: Batch, pages: Pages, tokens: int) -> Batch:
    return check_batch(batch, pages, tokens=tokens, max_q_len=tokens, writes=True)


def _checked_reads(
    batch: Batch, pages: Pages, dispatch: Dispatch, mask: Rule, chosen: Chosen
) -> Batch:
    dense = chosen is None and dispatch.sparse is None
    first = mask.visibility.keys(batch.cached, batch.kv_lens)[0] if dense else None
    tokens, max_q_len = dispatch.problem.tokens, dispatch.problem.max_q_len
    return check_batch(batch, pages, tokens=tokens, max_q_len=max_q_len, reads_from=first)

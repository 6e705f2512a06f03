"""Attention with no cache, in the layout of `jax.nn.dot_product_attention`."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec as P

from jaxattn._core import checks
from jaxattn._core.batch import Batch, Pages
from jaxattn._core.biases import Bias
from jaxattn._core.errors import explaining_no_gpu
from jaxattn._core.masks import Causal, Full, Mask
from jaxattn._core.mesh import Placement
from jaxattn._ops import boundary, cacheless
from jaxattn._ops.cacheless import PAGE_SIZE
from jaxattn._ops.call import BackendCall
from jaxattn._ops.dispatch import Dispatch
from jaxattn.sparse import Params
from pallas_kernels.merge import Partial
from pallas_kernels.schedule import cdiv
from pallas_kernels.scoring import BiasKind, BiasTable, Scoring
from pallas_kernels.sight import Sight

_FAR = checks.MAX_SEQ_LEN


def dot_product_attention(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    bias: Bias | jax.Array | None = None,
    mask: jax.Array | None = None,
    *,
    scale: float | jax.Array | None = None,
    is_causal: bool = False,
    query_seq_lengths: jax.Array | None = None,
    key_value_seq_lengths: jax.Array | None = None,
    local_window_size: int | tuple[int, int] | None = None,
    soft_cap: float | None = None,
    sinks: jax.Array | None = None,
    sparse: Params | None = None,
    batch_invariant: bool = False,
    return_residual: bool = False,
    backend: str = "auto",
) -> Any:
    """A replacement for `jax.nn.dot_product_attention`, with `backend` for its `implementation`.

    As there, query `t` has position `t` however many keys there are. Unlike there, a row that sees
    no key gives 0, and the residual is float32.

    Args:
        query: `[B, T, heads, dim]`, or without `B`.
        key: `[B, S, kv_heads, dim]`.
        value: `[B, S, kv_heads, v_dim]`.
        bias: Broadcasts to `[B, heads, T, S]`; or `Alibi` or `RelativeBias`.
        mask: bool, broadcasts to `[B, heads, T, S]`. Unlike the options below, it saves no work.
        is_causal: Query `t` sees keys up to `t`.
        query_seq_lengths: int32 `[B]`. Later rows are padding.
        key_value_seq_lengths: int32 `[B]`. Later keys are hidden, and may hold anything.
        local_window_size: `(left, right)`, or one number for both: query `t` sees the keys from
            `t - left` to `t + right`.
        return_residual: Also return the log-sum-exp, `[B, T, heads]`.

    The other options are those of `ragged_attention`.
    """
    unbatched = getattr(query, "ndim", None) == 3
    axes = "tokens, heads, dim" if unbatched else "batch, tokens, heads, dim"
    cacheless.check_arrays(("query", "key", "value"), (query, key, value), axes)
    q, k, v = (x[None] if unbatched else x for x in (query, key, value))
    rows, width, heads, dim = q.shape
    checks.same_shape("key", k, (rows, *k.shape[1:]), "its batch is that of query")
    lengths = (
        _lengths("query_seq_lengths", query_seq_lengths, rows, width),
        _lengths("key_value_seq_lengths", key_value_seq_lengths, rows, k.shape[1]),
    )
    by_rule = bias if isinstance(bias, Bias) else None
    if by_rule and mask is not None:
        raise ValueError("mask cannot go with Alibi or RelativeBias. Use the lengths instead.")
    scoring = boundary.checked_scoring(heads, dim, scale, sinks, by_rule)
    with jax.debug_infs(False):  # A hidden key's bias is -inf.
        dense = None if by_rule else _dense_bias(bias, mask, (rows, heads, width, k.shape[1]))
    reach = _reach(local_window_size, checks.flag("is_causal", is_causal))

    rule: Mask | None = None
    if all(x is None for x in lengths) and (width == k.shape[1] or not by_rule):
        if reach == (_FAR, _FAR):
            rule = Full()
        elif reach[1] == 0 and width == k.shape[1]:
            rule = Causal(None if reach[0] == _FAR else reach[0] + 1)
    placement = cacheless.placement_of(q, k)
    marked = scoring if dense is None else _with_dense(scoring, dense, None)
    whole = cacheless.problem_of(q, v, rows, width, soft_cap, batch_invariant)
    sparse = cacheless.encoder_params(sparse)
    dispatch = Dispatch.of(backend, placement, whole, rule, marked, sparse)
    arrays = boundary.no_gradient((q, k, v, scoring, dense))
    with_lse = checks.flag("return_residual", return_residual)
    with explaining_no_gpu():
        result = _batched(placement, dispatch, reach, with_lse, *arrays, lengths)
    return jax.tree.map(lambda x: x[0], result) if unbatched else result


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def _batched(
    placement: Placement, dispatch: Dispatch, reach: tuple[int, int], with_lse: bool, *arrays: Any
) -> Any:
    def shard(
        q: jax.Array, k: jax.Array, v: jax.Array, scoring: Scoring, dense: Any, lengths: Any
    ) -> Partial:
        (rows, width), keys = q.shape[:2], k.shape[1]
        row, position = (x.ravel() for x in jnp.indices((rows, width), jnp.int32))
        q_lens, kv_lens = (
            jnp.full(rows, most, jnp.int32) if given is None else jnp.clip(given, 0, most)
            for given, most in zip(lengths, (width, keys), strict=True)
        )
        batch = Batch(kv_lens, jnp.arange(rows + 1, dtype=jnp.int32) * width)
        real = position < q_lens[row]
        if (mask := dispatch.problem.mask) is None:
            sight = Sight(position, position - reach[0], position + reach[1] + 1)
            batch = batch._replace(sight=sight.within(0, jnp.where(real, kv_lens[row], 0)))
        if dense is not None:
            own = row % dense.shape[0] * dense.shape[2] + position % dense.shape[2]
            scoring = _with_dense(scoring, dense, own)

        def paged(x: jax.Array) -> jax.Array:
            x = jnp.pad(x, ((0, 0), (0, -keys % PAGE_SIZE), (0, 0), (0, 0)))
            return x.reshape(-1, PAGE_SIZE, *x.shape[2:]).swapaxes(1, 2)

        table = jnp.arange(rows * cdiv(keys, PAGE_SIZE), dtype=jnp.int32).reshape(rows, -1)
        pages, packed = Pages.of(paged(k), paged(v), table), q.reshape(-1, *q.shape[2:])
        out, lse = BackendCall.of(dispatch, mask, batch, packed, pages, scoring).finish()
        lse = jnp.where(real[:, None], lse, -jnp.inf)
        return out.reshape(*q.shape[:3], -1), lse.reshape(q.shape[:3])

    batch_axis, head_axis = placement.batch_axis, placement.head_axis
    new, scoring, dense = P(batch_axis, None, head_axis), *arrays[3:5]
    rows, heads = (1, 1) if dense is None else dense.shape[:2]
    split = P(batch_axis if rows > 1 else None, head_axis if heads > 1 else None)
    specs = new, new, new, boundary.scoring_specs(scoring, head_axis), split, P(batch_axis)
    return boundary.wanted(placement.run(shard, arrays, specs, new), with_lse)


def _with_dense(scoring: Scoring, dense: jax.Array, rows: jax.Array | None) -> Scoring:
    if rows is not None:
        dense = dense.swapaxes(0, 1).reshape(dense.shape[1], -1, dense.shape[3])
    return scoring._replace(bias=BiasTable(dense, rows, kind=BiasKind.DENSE))


def _lengths(name: str, given: jax.Array | None, rows: int, most: int) -> jax.Array | None:
    if given is None:
        return None
    lengths = checks.indices(name, given, "batch")
    checks.same_shape(name, lengths, (rows,), "one for each row of the batch")
    if checks.known(lengths) and not all(0 <= n <= most for n in np.asarray(lengths).tolist()):
        raise ValueError(f"{name} must lie in [0, {most}], got {lengths}.")
    return lengths


def _reach(window: int | tuple[int, int] | None, causal: bool) -> tuple[int, int]:
    """How many keys a query sees to the left and to the right of its own."""
    if window is None:
        window = _FAR
    sides = window if isinstance(window, tuple | list) else (window, window)
    if len(sides) != 2:
        raise ValueError(f"local_window_size must be an int or (left, right), got {window}.")
    left, right = (min(checks.count("local_window_size", n, least=0), _FAR) for n in sides)
    return left, 0 if causal else right


def _dense_bias(bias: Any, mask: Any, shape: tuple[int, ...]) -> jax.Array | None:
    """The two arrays as one float32 bias with four axes, each of them 1 or as in `shape`."""
    for name, x, kind in ("bias", bias, np.floating), ("mask", mask, np.bool_):
        if x is None:
            continue
        if not hasattr(x, "dtype") or not jnp.issubdtype(x.dtype, kind):
            what = getattr(x, "dtype", type(x).__name__)
            raise TypeError(f"{name} must be an array of {kind.__name__}, got {what}.")
        if x.ndim > 4 or any(
            n not in (1, m) for n, m in zip(x.shape[::-1], shape[::-1], strict=False)
        ):
            raise ValueError(f"{name} has shape {x.shape}, which does not broadcast to {shape}.")
    if bias is None and mask is None:
        return None
    bias = jnp.array(0 if bias is None else bias, jnp.float32, ndmin=4)
    return bias if mask is None else jnp.where(jnp.array(mask, ndmin=4), bias, -jnp.inf)

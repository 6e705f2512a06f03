"""Attention with no cache, in the layout of `jax.nn.dot_product_attention`."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec as P

from jaxattn._core import checks
from jaxattn._core.batch import Batch
from jaxattn._core.biases import Bias
from jaxattn._core.custom import CustomMask
from jaxattn._core.errors import explaining_no_gpu
from jaxattn._core.masks import Causal, Full, Rule, rule_of
from jaxattn._core.mesh import Axis, Placement
from jaxattn._ops import boundary, cacheless, gradient
from jaxattn._ops.cacheless import Scene
from jaxattn._ops.dispatch import Dispatch
from jaxattn.sparse import Params
from pallas_kernels.scoring import BiasKind, BiasTable, Scoring
from pallas_kernels.sight import Sight, Visibility

_FAR = checks.MAX_SEQ_LEN


class _Reach(NamedTuple):
    """How many keys a query sees on each side of its own, within its chunk."""

    left: int
    right: int
    chunk: int | None


def dot_product_attention(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    bias: Bias | jax.Array | None = None,
    mask: jax.Array | CustomMask | None = None,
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
    head_axis: Axis = None,
    batch_axis: Axis = None,
    return_residual: bool = False,
    backend: str = "auto",
) -> Any:
    """A replacement for `jax.nn.dot_product_attention`, with `backend` for its `implementation`.

    As there, query `t` has position `t` however many keys there are. Unlike there, a row that sees
    no key gives 0, and the residual is float32 and has a gradient, as the output does.

    Args:
        query: `[B, T, heads, dim]`, or without `B`.
        key: `[B, S, kv_heads, dim]`.
        value: `[B, S, kv_heads, v_dim]`.
        bias: Broadcasts to `[B, heads, T, S]`; or `Alibi`, `RelativeBias` or `CustomScore`.
        mask: bool, broadcasts to `[B, heads, T, S]`. Unlike the options below, it saves no work.
            Or a `CustomMask`, which the options below narrow further.
        is_causal: Query `t` sees keys up to `t`.
        query_seq_lengths: int32 `[B]`. Later rows are padding.
        key_value_seq_lengths: int32 `[B]`. Later keys are hidden, and may hold anything.
        local_window_size: `(left, right)`, or one number for both: query `t` sees the keys from
            `t - left` to `t + right`.
        head_axis, batch_axis: The Auto axes of the mesh that split the heads and the batch, or
            tuples of them. Explicit ones are found from the type of `key`.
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
    custom, mask = (mask, None) if isinstance(mask, CustomMask) else (None, mask)
    by_rule, bias = (bias, None) if isinstance(bias, Bias) else (None, bias)
    scoring = boundary.checked_scoring(heads, dim, scale, sinks, by_rule, custom)
    if scoring.bias and scoring.bias.kind and mask is not None:
        raise ValueError("mask cannot go with Alibi or RelativeBias. Use a CustomMask instead.")
    with jax.debug_infs(False):  # A hidden key's bias is -inf.
        dense = _dense_bias(bias, mask, (rows, heads, width, k.shape[1]))
    reach = _reach(local_window_size, checks.flag("is_causal", is_causal), custom)

    rule: Rule | None = None
    if all(x is None for x in lengths) and (width == k.shape[1] or scoring.bias is None):
        if reach == (_FAR, _FAR, None):
            rule = Full()
        elif reach.right == 0 and width == k.shape[1]:
            rule = Causal(None if reach.left == _FAR else reach.left + 1, reach.chunk)
    placement = cacheless.placement_of(k, q, head_axis, batch_axis, heads_at=2)
    cacheless.check_divides(placement, "head_axis", k.shape[2], f"the {k.shape[2]} KV heads")
    cacheless.check_divides(placement, "batch_axis", rows, f"the batch, {rows}")
    marked = scoring if dense is None else _with_dense(scoring, dense, None)
    whole = cacheless.problem_of(q, v, rows, width, soft_cap, batch_invariant)
    sparse = cacheless.encoder_params(sparse)
    dispatch = Dispatch.of(backend, placement, whole, rule, marked, sparse)
    with_lse = checks.flag("return_residual", return_residual)
    with explaining_no_gpu():
        result = _batched(placement, dispatch, reach, with_lse, q, k, v, scoring, dense, lengths)
    return jax.tree.map(lambda x: x[0], result) if unbatched else result


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def _batched(
    placement: Placement, dispatch: Dispatch, reach: _Reach, with_lse: bool, *arrays: Any
) -> Any:
    def describe(
        q: jax.Array, k: jax.Array, v: jax.Array, scoring: Scoring, dense: Any, lengths: Any
    ) -> Scene:
        (rows, width), keys = q.shape[:2], k.shape[1]
        row, position = (x.ravel() for x in jnp.indices((rows, width), jnp.int32))
        q_lens, kv_lens = (
            jnp.full(rows, most, jnp.int32) if given is None else jnp.clip(given, 0, most)
            for given, most in zip(lengths, (width, keys), strict=True)
        )
        batch = Batch(kv_lens, jnp.arange(rows + 1, dtype=jnp.int32) * width)
        real = position < q_lens[row]
        if (mask := dispatch.problem.mask) is None:
            sight = Sight(position, position - reach.left, position + reach.right + 1)
            start = Visibility(True, chunk=reach.chunk).keys(position, kv_lens[row])[0]
            batch = batch._replace(sight=sight.within(start, jnp.where(real, kv_lens[row], 0)))
        if dense is not None:
            own = row % dense.shape[0] * dense.shape[2] + position % dense.shape[2]
            scoring = _with_dense(scoring, dense, own)
        scoring = boundary.placed(scoring, placement, dispatch.problem, batch)
        q, k, v = (lax.collapse(x, 0, 2) for x in (q, k, v))
        kv_starts, whole = jnp.arange(rows, dtype=jnp.int32) * keys, mask is not None
        return Scene(q, k, v, scoring, mask, batch, kv_starts, keys, real=real, whole=whole)

    batch_axis, head_axis = placement.batch_axis, placement.head_axis
    new, scoring, dense = P(batch_axis, None, head_axis), *arrays[3:5]
    rows, heads = (1, 1) if dense is None else dense.shape[:2]
    split = P(batch_axis if rows > 1 else None, head_axis if heads > 1 else None)
    specs = new, new, new, boundary.scoring_specs(scoring, head_axis), split, P(batch_axis)
    result = gradient.attend(placement, dispatch, describe, arrays, specs, new)
    return boundary.wanted(result, with_lse)


def _with_dense(scoring: Scoring, dense: jax.Array, rows: jax.Array | None) -> Scoring:
    if rows is not None:
        dense = dense.swapaxes(0, 1).reshape(dense.shape[1], -1, dense.shape[3])
    functions = scoring.bias.functions if scoring.bias else None
    return scoring._replace(bias=BiasTable(dense, rows, kind=BiasKind.DENSE, functions=functions))


def _lengths(name: str, given: jax.Array | None, rows: int, most: int) -> jax.Array | None:
    if given is None:
        return None
    lengths = checks.indices(name, given, "batch")
    checks.same_shape(name, lengths, (rows,), "one for each row of the batch")
    if checks.known(lengths) and not all(0 <= n <= most for n in np.asarray(lengths).tolist()):
        raise ValueError(f"{name} must lie in [0, {most}], got {lengths}.")
    return lengths


def _reach(window: int | tuple[int, int] | None, causal: bool, custom: CustomMask | None) -> _Reach:
    if window is None:
        window = _FAR
    sides = window if isinstance(window, tuple | list) else (window, window)
    if len(sides) != 2:
        raise ValueError(f"local_window_size must be an int or (left, right), got {window}.")
    left, right = (min(checks.count("local_window_size", n, least=0), _FAR) for n in sides)
    own = Visibility(False) if custom is None else rule_of(custom).visibility
    left = left if own.window is None else min(left, own.window - 1)
    return _Reach(left, 0 if causal or own.causal else right, own.chunk)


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

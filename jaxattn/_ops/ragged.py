"""Attention with no cache, over sequences that are packed end to end."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P

from jaxattn._core import checks
from jaxattn._core.batch import Batch
from jaxattn._core.biases import Bias
from jaxattn._core.checked import check_starts
from jaxattn._core.errors import explaining_no_gpu
from jaxattn._core.masks import Full, Mask, Rule, checked_mask, rule_of
from jaxattn._core.mesh import Axis, Placement
from jaxattn._ops import boundary, cacheless, gradient
from jaxattn._ops.cacheless import Scene
from jaxattn._ops.dispatch import Dispatch
from jaxattn.sparse import Params
from pallas_kernels.scoring import Scoring

_FULL = Full()


def ragged_attention(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    q_starts: jax.Array,
    kv_starts: jax.Array | None = None,
    *,
    mask: Mask = _FULL,
    scale: float | jax.Array | None = None,
    soft_cap: float | None = None,
    sinks: jax.Array | None = None,
    bias: Bias | None = None,
    max_q_len: int | None = None,
    sparse: Params | None = None,
    batch_invariant: bool = False,
    head_axis: Axis = None,
    return_lse: bool = False,
    backend: str = "auto",
) -> Any:
    """Attention within each of several sequences that are packed end to end. It has gradients.

    Args:
        q: `[tokens, heads, dim]`. Rows outside every sequence are padding.
        k: `[kv_tokens, kv_heads, dim]`, likewise.
        v: `[kv_tokens, kv_heads, v_dim]`.
        q_starts: int32 `[seqs + 1]`: where each sequence starts in `q`.
        kv_starts: The same for `k` and `v`, if they are packed otherwise.
        sparse: Lowered params. Of the built-in algorithms only skip-softmax applies here; the
            others leave attention dense.

    The options and the result are those of `paged_attention`, but the mask is `Full()` by default.
    """
    cacheless.check_arrays(("q", "k", "v"), (q, k, v), "tokens, heads, dim")
    q_starts = checks.indices("q_starts", q_starts, "seqs + 1")
    tokens, seqs = len(q), checks.count("len(q_starts) - 1", len(q_starts) - 1)
    if kv_starts is None and len(k) != tokens:
        raise ValueError(f"q has {tokens} tokens and k has {len(k)}. Pass kv_starts.")
    kv_starts = checks.indices(
        "kv_starts", q_starts if kv_starts is None else kv_starts, "seqs + 1"
    )
    checks.same_shape("kv_starts", kv_starts, (seqs + 1,), "that of q_starts")
    bound = tokens if max_q_len is None else min(checks.count("max_q_len", max_q_len), tokens)
    checks.starts("q_starts", q_starts, tokens=tokens, max_q_len=bound)
    checks.starts("kv_starts", kv_starts, tokens=len(k), max_q_len=len(k))
    mask = checked_mask(mask, rows=(tokens,), seqs=seqs)
    scoring = boundary.checked_scoring(q.shape[1], q.shape[2], scale, sinks, bias, mask)
    mask = rule_of(mask)

    placement = cacheless.placement_of(k, q, head_axis, None, heads_at=1)
    cacheless.check_divides(placement, "head_axis", k.shape[1], f"the {k.shape[1]} KV heads")
    whole = cacheless.problem_of(q, v, seqs, bound, soft_cap, batch_invariant)
    sparse = cacheless.encoder_params(sparse)
    dispatch = Dispatch.of(backend, placement, whole, mask, scoring, sparse)
    with_lse = checks.flag("return_lse", return_lse)
    with explaining_no_gpu():
        return _ragged(placement, dispatch, with_lse, q, k, v, scoring, mask, (q_starts, kv_starts))


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _ragged(placement: Placement, dispatch: Dispatch, with_lse: bool, *arrays: Any) -> Any:
    def describe(q: Any, k: Any, v: Any, scoring: Scoring, mask: Rule, starts: Any) -> Scene:
        problem = dispatch.problem
        q_starts = check_starts("q_starts", starts[0], len(q), problem.max_q_len)
        kv_starts = check_starts("kv_starts", starts[1], len(k), len(k))
        kv_starts = Batch(kv_starts, kv_starts).clamped(tokens=len(k), max_len=0).q_starts
        batch = Batch(jnp.diff(kv_starts), q_starts).clamped(tokens=len(q), max_len=len(k))
        scoring = boundary.placed(scoring, placement, problem, batch)
        lost = boundary.too_long(problem, batch)
        return Scene(q, k, v, scoring, mask, batch, kv_starts[:-1], len(k), lost=lost)

    heads = P(None, placement.head_axis)
    specs = heads, heads, heads, boundary.scoring_specs(arrays[3], placement.head_axis), P(), P()
    result = gradient.attend(placement, dispatch, describe, arrays, specs, heads)
    return boundary.wanted(result, with_lse)

"""Attention with no cache, over sequences that are packed end to end."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P

from jaxattn._core import checks
from jaxattn._core.batch import Batch, Pages
from jaxattn._core.biases import Bias
from jaxattn._core.checked import check_starts
from jaxattn._core.errors import explaining_no_gpu
from jaxattn._core.masks import Full, Mask, checked_mask
from jaxattn._core.mesh import Placement
from jaxattn._ops import boundary, cacheless
from jaxattn._ops.cacheless import PAGE_SIZE
from jaxattn._ops.call import BackendCall
from jaxattn._ops.dispatch import Dispatch
from jaxattn.sparse import Params
from pallas_kernels.merge import Partial
from pallas_kernels.schedule import bucket_of, cdiv, running_total
from pallas_kernels.scoring import Scoring

_FULL = Full()
Arrays = tuple[jax.Array, ...]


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
    return_lse: bool = False,
    backend: str = "auto",
) -> Any:
    """Attention within each of several sequences that are packed end to end.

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
    scoring = boundary.checked_scoring(q.shape[1], q.shape[2], scale, sinks, bias)

    placement = cacheless.placement_of(q, k)._replace(batch_axis=None)
    whole = cacheless.problem_of(q, v, seqs, bound, soft_cap, batch_invariant)
    sparse = cacheless.encoder_params(sparse)
    dispatch = Dispatch.of(backend, placement, whole, mask, scoring, sparse)
    with_lse = checks.flag("return_lse", return_lse)
    arrays = boundary.no_gradient(((q, k, v), scoring))
    with explaining_no_gpu():
        return _ragged(placement, dispatch, with_lse, *arrays, mask, (q_starts, kv_starts))


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _ragged(placement: Placement, dispatch: Dispatch, with_lse: bool, *arrays: Any) -> Any:
    def shard(qkv: Arrays, scoring: Scoring, mask: Mask, starts: Arrays) -> Partial:
        q, k, v = qkv
        q_starts = check_starts("q_starts", starts[0], len(q), dispatch.problem.max_q_len)
        kv_starts = check_starts("kv_starts", starts[1], len(k), len(k))
        kv_starts = Batch(kv_starts, kv_starts).clamped(tokens=len(k), max_len=0).q_starts
        batch = Batch(jnp.diff(kv_starts), q_starts).clamped(tokens=len(q), max_len=len(k))
        counts = (batch.kv_lens + PAGE_SIZE - 1) // PAGE_SIZE
        ends = running_total(counts)
        page = jnp.arange(len(k) // PAGE_SIZE + min(counts.size, len(k)), dtype=jnp.int32)
        seq = jnp.minimum(bucket_of(ends, page), counts.size - 1)
        first = kv_starts[seq] + (page - (ends - counts)[seq]) * PAGE_SIZE
        source = first[:, None] + jnp.arange(PAGE_SIZE, dtype=jnp.int32)[None]
        keys, values = (x.at[source].get(mode="clip").swapaxes(1, 2) for x in (k, v))
        columns = jnp.arange(cdiv(len(k), PAGE_SIZE), dtype=jnp.int32)
        pages = Pages.of(keys, values, (ends - counts)[:, None] + columns[None])
        result = BackendCall.of(dispatch, mask, batch, q, pages, scoring).finish()
        return boundary.poison_too_long(dispatch.problem, batch, result)

    heads = P(None, placement.head_axis)
    specs = heads, boundary.scoring_specs(arrays[1], placement.head_axis), P(), P()
    return boundary.wanted(placement.run(shard, arrays, specs, heads), with_lse)

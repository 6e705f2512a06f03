"""Joins attention over parts of the keys into attention over all of them. Plain JAX."""

import jax
import jax.numpy as jnp

from pallas_kernels.schedule import Runs

Partial = tuple[jax.Array, jax.Array]  # float32 outputs [..., dim] and their log-sum-exps [...]


def merge(out: jax.Array, lse: jax.Array) -> Partial:
    """Merges along the first axis. A part whose LSE is -inf is ignored, whatever its output."""
    peak = jnp.max(lse, axis=0)
    peak = jnp.where(peak == -jnp.inf, 0.0, peak)
    weight = jnp.exp(lse - peak[None])
    total = jnp.sum(weight, axis=0)
    weighted = jnp.where(lse[..., None] == -jnp.inf, 0.0, weight[..., None] * out)
    merged = jnp.sum(weighted, axis=0) / jnp.where(total == 0, 1.0, total)[..., None]
    return merged, peak + jnp.log(total)


def merge_splits(out: jax.Array, lse: jax.Array, runs: Runs, *, kv_heads: int) -> Partial:
    """Completes the segments that `schedule.split_evenly` cut, in a fixed order.

    The arrays have one slot per segment, holding its first piece, and then one per worker, holding
    the piece of an earlier worker's segment that it began with, if any.
    """
    workers = runs.skip.size
    segments = out.shape[0] - workers
    continued = jnp.where(runs.skip > 0, runs.first_segment, -1)

    def pieces(slots: jax.Array, wanted: jax.Array, source: Partial) -> Partial:
        wanted = wanted.reshape(wanted.shape + (1,) * (lse.ndim - 1))
        return source[0][slots], jnp.where(wanted, source[1][slots], -jnp.inf)

    # A tile's heads are equally long, so a segment is at most 1 / kv_heads of the work, and a busy
    # worker has more than half of the mean. That bounds how many workers continue one segment.
    most = min(workers, 2 * workers // kv_heads + 1)
    later = jnp.arange(most)[:, None] + jnp.arange(workers)[None]
    same = (later < workers) & (continued[later] == continued[None]) & (continued[None] >= 0)
    tails = merge(*pieces(segments + later, same, (out, lse)))

    continues = continued[None] == jnp.arange(segments)[:, None]
    tail = pieces(jnp.argmax(continues, axis=1), jnp.any(continues, axis=1), tails)
    return merge(jnp.stack([out[:segments], tail[0]]), jnp.stack([lse[:segments], tail[1]]))

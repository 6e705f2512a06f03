"""Joins attention over parts of the keys into attention over all of them. Plain JAX.

`merge_splits` serves XLA's attention, where `schedule.split_evenly` cuts segments into pieces.
Their results have one slot per segment, for its first piece, and then one per worker, for the piece
of an earlier worker's segment that it began with, if any. They are merged in a fixed order.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from pallas_kernels.schedule import Runs

Partial = tuple[jax.Array, jax.Array]  # Outputs [..., dim], and float32 log-sum-exps [...]


class Splits(NamedTuple):
    """Which slots belong together. Workers are -1 where there is none."""

    next_worker: jax.Array  # [segments]: the first that continues this segment
    same_segment: jax.Array  # [most, workers]: those from this one on that continue its segment


def find_splits(runs: Runs, *, segments: int, kv_heads: int) -> Splits:
    workers = runs.skip.size
    continued = jnp.where(runs.skip > 0, runs.first_segment, -1)
    continues = continued[None] == jnp.arange(segments, dtype=jnp.int32)[:, None]
    # A tile's heads are equally long, so a segment is at most 1 / kv_heads of the work, and a busy
    # worker has more than half of the mean. That bounds how many workers continue one segment.
    most = min(workers, 2 * workers // kv_heads + 1)
    later = jnp.indices((most, workers), jnp.int32).sum(axis=0, dtype=jnp.int32)
    same = (later < workers) & (continued[later] == continued[None]) & (continued[None] >= 0)
    first = jnp.where(continues.any(axis=1), continues.argmax(axis=1).astype(jnp.int32), -1)
    return Splits(first, jnp.where(same, later, -1))


def merge_splits(out: jax.Array, lse: jax.Array, splits: Splits) -> Partial:
    """From all slots to each segment's result. Slots that no piece was written to are ignored."""
    segments = splits.next_worker.size
    outs, lses = _take((out[segments:], lse[segments:]), splits.same_segment)
    peak = _finite(lses.max(axis=0))
    weights = jnp.exp(lses - peak[None])
    total = weights.sum(axis=0)
    rest = _normalised((weights[..., None] * outs).sum(axis=0), total, peak)
    return merge((out[:segments], lse[:segments]), _take(rest, splits.next_worker))


def merge(a: Partial, b: Partial) -> Partial:
    """Attention over the keys of both. Elementwise, so that XLA fuses it into what follows."""
    peak = _finite(jnp.maximum(a[1], b[1]))
    a_weight, b_weight = jnp.exp(a[1] - peak), jnp.exp(b[1] - peak)
    weighted = a_weight[..., None] * a[0] + b_weight[..., None] * b[0]
    return _normalised(weighted, a_weight + b_weight, peak)


def sink_share(lse: jax.Array, sinks: jax.Array) -> jax.Array:
    """`[..., heads, 1]`: what is left of an output once each head's sink has taken its weight."""
    left = jax.nn.sigmoid(lse - jnp.broadcast_to(sinks, lse.shape))
    return jnp.where(lse == -jnp.inf, 0.0, left)[..., None]


def take(x: jax.Array, index: jax.Array, fill: float) -> jax.Array:
    """`x[index]`, with `fill` where the index is -1."""
    wanted = index.reshape(index.shape + (1,) * (x.ndim - 1)) >= 0
    return jnp.where(wanted, x.at[index].get(mode="clip"), fill)


def _take(parts: Partial, index: jax.Array) -> Partial:
    return take(parts[0], index, 0.0), take(parts[1], index, -jnp.inf)


def _finite(peak: jax.Array) -> jax.Array:
    return jax.lax.stop_gradient(jnp.where(peak == -jnp.inf, 0.0, peak))


def _normalised(weighted: jax.Array, total: jax.Array, peak: jax.Array) -> Partial:
    divisor = jnp.where(total == 0, 1.0, total)  # The log of 0 would have a gradient of NaN.
    return weighted / divisor[..., None], jnp.where(total == 0, -jnp.inf, peak + jnp.log(divisor))

"""Lays out a backward pass's arrays for its kernels, and runs them."""

import jax
import jax.numpy as jnp

from pallas_kernels.backward._kernel import Operands, launch
from pallas_kernels.backward._stream import Tiles
from pallas_kernels.backward._weights import Rules
from pallas_kernels.backward.config import TILE, Config, Job
from pallas_kernels.backward.operands import (
    Backward,
    Gradients,
    key_steps,
    padded_rows,
    query_steps,
    take,
)
from pallas_kernels.common._scores import for_kernel
from pallas_kernels.evaluate import LOG2_E
from pallas_kernels.sight import Sight

_DROWNED = 2.0**24  # Past this, the rounding of a log-sum-exp could make a weight overflow.


def backward(config: Config, x: Backward) -> Gradients:
    """The gradients of `q`, `k` and `v`."""
    if reason := config.refusal():
        raise ValueError(f"The kernel cannot run this: {reason}.")
    (sight, first_key, *given), scale = x.packing, jnp.full(1, x.scoring.scale, jnp.float32)
    q_rows, k_rows = (padded_rows(rows, len(y), TILE) for rows, y in zip(given, x[:2], strict=True))

    def packed(y: jax.Array, rows: jax.Array, fill: float = 0.0) -> jax.Array:
        y = y.reshape(len(y), -1)  # `cp.async` cannot skip over the heads.
        return y if given[0] is None and len(y) == rows.size else take(y, rows, fill)

    lse, delta = _normalisers(config, x)
    by_query = [packed(lse, q_rows, float("inf")).T, packed(delta, q_rows).T]
    if config.renormalises:
        sinks = -jnp.inf if x.scoring.sinks is None else x.scoring.sinks[:, None] * LOG2_E
        by_query.append(jnp.exp2(sinks - by_query[0]))
    queries = Tiles(packed(x.q, q_rows), packed(x.d_out, q_rows))
    keys = Tiles(packed(x.k, k_rows), packed(x.v, k_rows))
    token = jnp.arange(q_rows.size, dtype=jnp.int32)
    bias = x.scoring.bias and x.scoring.bias.of_rows(jnp.minimum(token, len(x.q) - 1))
    sight, first_key = jax.tree.map(lambda y: take(y, token, 0), (sight, first_key))
    rules = Rules(
        jnp.append(scale * LOG2_E, scale), sight, first_key, for_kernel(bias, with_slope=True)
    )

    results = []
    for job in config.jobs:
        rows, count = (k_rows, len(x.k)) if job.holds_keys else (q_rows, len(x.q))
        places = jnp.where(rows < count, rows, rows - count)
        own = queries._replace(rows=jnp.stack(by_query, axis=1))
        operands = Operands(own, keys, rules, _work(job, sight, k_rows.size), places)
        results += launch(config, job, operands, count)
        if config.renormalises and not job.holds_keys:
            by_query[2] = jnp.log2(results.pop())
    return Gradients(*results)


def _normalisers(config: Config, x: Backward) -> tuple[jax.Array, jax.Array]:
    """`lse` in base 2, and `delta`. A row with no keys gets an `lse` that makes its weights 0.

    So does one whose keys all have a bias such as -1e9. If it has a gradient, that becomes NaN.
    """
    lost, delta = x.lse == -jnp.inf, x.delta
    if config.renormalises:
        drowned = ~lost & (jnp.abs(x.lse) > _DROWNED)
        delta = jnp.where(drowned & ((x.d_out != 0).any(axis=2) | (delta != 0)), jnp.nan, delta)
        lost |= drowned
    return jnp.where(lost, jnp.inf, x.lse * LOG2_E), delta


def _work(job: Job, sight: Sight, keys: int) -> jax.Array:
    if job.holds_keys:
        ranges = query_steps(sight, keys, keys=job.rows, queries=job.step)
    else:
        ranges = key_steps(sight, queries=job.rows, keys=job.step)
    order = jnp.argsort(ranges.first - ranges.end).astype(jnp.int32)
    return jnp.stack([order, *(bound[order] for bound in ranges)], axis=1)

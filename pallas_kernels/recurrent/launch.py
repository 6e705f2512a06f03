"""Recurrent layers on a GPU. A decode step is one launch, and a step with prefill is three."""

import jax
import jax.numpy as jnp

from pallas_kernels.recurrent import chunks
from pallas_kernels.recurrent._across import across
from pallas_kernels.recurrent._by_token import by_token
from pallas_kernels.recurrent._conv import convolve
from pallas_kernels.recurrent._step import Step
from pallas_kernels.recurrent._within import within
from pallas_kernels.recurrent.operands import Convolved, Gated, States
from pallas_kernels.target import Target


def gated(
    target: Target,
    q_starts: jax.Array,
    x: Gated,
    states: States,
    cut: chunks.Chunks | None,
    *,
    delta: bool,
    short: int,
) -> list[jax.Array]:
    """The output and the pool. `cut` has the sequences of more than `short` new tokens, if any."""
    step, x = Step.of(q_starts, states), x._replace(scale=jnp.full(1, x.scale, jnp.float32))
    results = by_token(target, step, x, states.pool, delta=delta, short=short)
    if cut is None:
        return results
    return across(target, (step, cut, x, within(target, cut, x, delta=delta)), results)


def conv(target: Target, q_starts: jax.Array, x: Convolved, states: States) -> list[jax.Array]:
    """The output and the pool. Each sequence's tokens go one at a time, so they should be few."""
    return convolve(target, Step.of(q_starts, states), x, states.pool)

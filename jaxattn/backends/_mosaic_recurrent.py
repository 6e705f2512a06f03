"""The recurrent kernels, as the `mosaic` backend takes them."""

import jax
import jax.numpy as jnp

from jaxattn._core.batch import Batch
from jaxattn.backends import _xla_conv
from jaxattn.backends._recurrence import Inputs, Recurrence
from pallas_kernels.recurrent import chunks
from pallas_kernels.recurrent.operands import Convolved, States
from pallas_kernels.target import H100

_MOST_KEPT = 15  # Inputs of a convolution, which a thread holds in registers.


def refusal(problem: Recurrence) -> str | None:
    if problem.rule == "causal_conv":
        channels, kept = problem.shape
        if channels % 2 or kept > _MOST_KEPT:
            return f"a convolution's channels must be even, and its width up to {_MOST_KEPT + 1}"
        return None
    _, k_dim, v_dim = problem.shape
    if k_dim % 16 or k_dim > 128 or v_dim % 32:
        return "a state's k_dim must be a multiple of 16 up to 128, and its v_dim one of 32"
    if problem.max_q_len > problem.short and problem.dtype == jnp.float32:
        return "a recurrent prefill needs bfloat16 or float16"
    return None


def recur(
    problem: Recurrence, batch: Batch, inputs: Inputs, states: States
) -> tuple[jax.Array, jax.Array]:
    from pallas_kernels.recurrent import launch  # Loads Pallas, which takes a while.

    target, short, starts = problem.gpu or H100, problem.short, batch.q_starts
    if isinstance(inputs, Convolved):
        if problem.max_q_len > short:  # It is elementwise, so XLA fuses it with the activation.
            return _xla_conv.recur(problem, batch, inputs, states)
        out, pool = launch.conv(target, starts, inputs, states)
        return out, pool
    cut = None
    if problem.max_q_len > short:
        cut = chunks.cut(starts, states, short=short, most_writes=problem.most_writes)
    out, pool = launch.gated(target, starts, inputs, states, cut, delta=problem.delta, short=short)
    return out, pool

"""What every attention function does on its way into `jit`, and on its way out."""

from typing import NoReturn, TypeVar

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P

from jaxattn._core import checks
from jaxattn._core.batch import Batch
from jaxattn._core.biases import Bias, lower_bias
from jaxattn.backends import Problem
from pallas_kernels.merge import Partial
from pallas_kernels.scoring import Scoring

T = TypeVar("T")


@jax.tree_util.register_static
class _KnownScale(float):
    """A scale that stays a Python float when it passes into `jit`."""


def static_scale(scale: object, head_dim: int) -> float | jax.Array:
    factor = checks.scale(scale, head_dim)
    return _KnownScale(factor) if isinstance(factor, float) else factor


def checked_scoring(
    heads: int, head_dim: int, scale: object, sinks: object, bias: Bias | None
) -> Scoring:
    return Scoring(
        static_scale(scale, head_dim),
        lower_bias(bias, heads),
        None if sinks is None else checks.per_head("sinks", sinks, heads),
    )


def scoring_specs(scoring: Scoring, head_axis: str | None) -> Scoring:
    """How its arrays are split among devices: by query head, if they have such an axis."""
    return jax.tree.map(lambda x: P(head_axis) if x.ndim and len(x) > 1 else P(), scoring)


@jax.custom_jvp
def no_gradient(tree: T) -> T:
    """The identity, except that differentiating through it is a clear error."""
    return tree


@no_gradient.defjvp
def _refuse_gradient(primals: object, tangents: object) -> NoReturn:
    raise NotImplementedError(
        "jaxattn is for inference, and has no gradients. Wrap its inputs in "
        "jax.lax.stop_gradient, or train with jax.nn.dot_product_attention."
    )


def wanted(result: Partial, with_lse: bool) -> Partial | jax.Array:
    """What a public function returns. Choose it inside `jit`.

    A padding row's LSE is -inf, which `jax.debug_infs` would report to a caller who never asked.
    """
    out, lse = result
    return (out, lse) if with_lse else out


def poison(x: jax.Array, rows: jax.Array) -> jax.Array:
    """NaN in the given leading rows: how a traced call reports input that it cannot refuse."""
    return jnp.where(rows.reshape(rows.shape + (1,) * (x.ndim - rows.ndim)), jnp.nan, x)


def poison_too_long(problem: Problem, batch: Batch, result: Partial) -> Partial:
    """NaN for the sequences that pass `max_q_len`."""
    if problem.max_q_len == problem.tokens:
        return result
    seq, _, real = batch.locate(problem.tokens)
    too_many = real & (batch.spans.tokens[seq] > problem.max_q_len)
    return poison(result[0], too_many), poison(result[1], too_many)

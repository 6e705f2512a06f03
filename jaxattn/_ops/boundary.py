"""What every attention function does on its way into `jit`, and on its way out."""

import dataclasses
import functools
from typing import Any, NoReturn, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec as P

from jaxattn._core import checks
from jaxattn._core.batch import Batch
from jaxattn._core.biases import Bias, lower_bias
from jaxattn._core.mesh import Axis, Placement
from jaxattn.backends import Problem
from pallas_kernels.functions import Functions
from pallas_kernels.merge import Partial
from pallas_kernels.scoring import Scoring

T = TypeVar("T")
_ON_PAGES = (
    "Calls on pages have no gradients. To train, pass cache=None with a meta from ja.uncached, or "
    "use ja.dot_product_attention. Otherwise, wrap the inputs in jax.lax.stop_gradient."
)


@jax.tree_util.register_static
class _KnownScale(float):
    """A scale that stays a Python float when it passes into `jit`."""


def static_scale(scale: object, head_dim: int) -> float | jax.Array:
    factor = checks.scale(scale, head_dim)
    return _KnownScale(factor) if isinstance(factor, float) else factor


def checked_scoring(
    heads: int, head_dim: int, scale: object, sinks: object, bias: Bias | None, mask: object = None
) -> Scoring:
    return Scoring(
        static_scale(scale, head_dim),
        lower_bias(bias, heads, mask),
        None if sinks is None else checks.per_head("sinks", sinks, heads),
    )


def scoring_specs(scoring: Scoring, head_axis: Axis) -> Scoring:
    """How its arrays are split among devices: by query head, if they have such an axis."""

    def spec(x: Any) -> P:
        return P(head_axis) if not isinstance(x, Functions) and x.ndim and len(x) > 1 else P()

    return jax.tree.map(spec, scoring, is_leaf=lambda x: isinstance(x, Functions))


def placed(
    scoring: Scoring,
    placement: Placement,
    problem: Problem,
    batch: Batch,
    origin: jax.Array | None = None,
) -> Scoring:
    """On one device: tells the user's functions which sequences and heads are here."""
    if scoring.bias is None or scoring.bias.functions is None:
        return scoring
    heads, rows = (0 if axis is None else lax.axis_index(axis) for axis in placement[1:])
    functions = scoring.bias.functions._replace(
        seq=batch.locate(problem.tokens)[0] + rows * batch.kv_lens.size,
        origin=origin,
        first_head=jnp.full(1, heads * problem.heads, jnp.int32),
    )
    return scoring._replace(bias=dataclasses.replace(scoring.bias, functions=functions))


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def no_gradient(tree: T, why: str = _ON_PAGES) -> T:
    """The identity, except that differentiating through it is a clear error."""
    return tree


@no_gradient.defjvp
def _refuse_gradient(why: str, primals: object, tangents: object) -> NoReturn:
    raise NotImplementedError(why)


def wanted(result: Partial, with_lse: bool) -> Partial | jax.Array:
    """What a public function returns. Choose it inside `jit`.

    A padding row's LSE is -inf, which `jax.debug_infs` would report to a caller who never asked.
    """
    out, lse = result
    return (out, lse) if with_lse else out


def poison(x: jax.Array, rows: jax.Array) -> jax.Array:
    """NaN in the given leading rows: how a traced call reports input that it cannot refuse."""
    return jnp.where(rows.reshape(rows.shape + (1,) * (x.ndim - rows.ndim)), jnp.nan, x)


def spoil(x: jax.Array, flag: jax.Array) -> jax.Array:
    """`poison` for a whole array, and for its gradient too."""
    return x * jnp.where(flag, jnp.nan, 1).astype(x.dtype)


def too_long(problem: Problem, batch: Batch) -> jax.Array | None:
    """The rows of the sequences that pass `max_q_len`, if any can."""
    if problem.max_q_len == problem.tokens:
        return None
    seq, _, real = batch.locate(problem.tokens)
    return real & (batch.spans.tokens[seq] > problem.max_q_len)


def poison_too_long(problem: Problem, batch: Batch, result: Partial) -> Partial:
    rows = too_long(problem, batch)
    return result if rows is None else (poison(result[0], rows), poison(result[1], rows))

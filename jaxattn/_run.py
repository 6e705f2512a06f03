"""Hands a checked call to its backend. Shared by `paged_attention` and `attend`."""

import contextlib
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from jaxattn._batch import Batch, Pages
from jaxattn._errors import Unsupported
from jaxattn.backends import Problem
from jaxattn.backends._registry import Choice


def run_backend(
    choice: Choice,
    problem: Problem,
    plan: Any,
    batch: Batch,
    q: jax.Array,
    pages: Pages,
    scale: float | jax.Array,
) -> tuple[jax.Array, jax.Array]:
    """The backend's output and log-sum-exp. A `plan` of `None` is made here."""
    if plan is None:
        plan = choice.backend.plan(problem, batch)
    result = choice.backend.run(problem, plan, batch, q, pages, scale)

    rows = problem.tokens, problem.heads
    wanted = [((*rows, problem.v_dim), problem.dtype), (rows, jnp.dtype(jnp.float32))]
    if (got := [(x.shape, x.dtype) for x in jax.tree.leaves(result)]) != wanted:
        raise TypeError(f"backend={choice.name!r} must return (out, lse) as {wanted}, got {got}.")
    return result


def poison(x: jax.Array, rows: jax.Array) -> jax.Array:
    """NaN in the given leading rows: how a traced call reports input that it cannot refuse."""
    return jnp.where(rows.reshape(rows.shape + (1,) * (x.ndim - rows.ndim)), jnp.nan, x)


@contextlib.contextmanager
def explaining_no_gpu() -> Iterator[None]:
    """Rewords JAX's error for an eager kernel on a CPU. A traced one may yet be bound for a GPU."""
    try:
        yield
    except ValueError as error:
        if "Only interpret mode is supported" not in str(error):
            raise
        raise Unsupported(
            "This backend runs a GPU kernel, and the device is not an NVIDIA GPU. Use "
            "backend='auto', or call it inside jaxattn.testing.interpret_gpu()."
        ) from error


def refuse_unimplemented(**options: Any) -> None:
    for name, value in options.items():
        if value is not None:
            raise Unsupported(f"{name} is not implemented by any backend. Leave {name}=None.")


@jax.custom_jvp
def no_gradient(tree: Any) -> Any:
    """The identity, except that differentiating through it is a clear error."""
    return tree


@no_gradient.defjvp
def _refuse_gradient(primals: Any, tangents: Any) -> Any:
    raise NotImplementedError(
        "jaxattn is for inference, and has no gradients. Wrap its inputs in "
        "jax.lax.stop_gradient, or train with jax.nn.dot_product_attention."
    )


@jax.tree_util.register_static
class _KnownScale(float):
    """A scale that stays a Python float when it passes into `jit`."""


def hold_static(scale: float | jax.Array) -> Any:
    return _KnownScale(scale) if isinstance(scale, float) else scale


def unwrap(scale: Any) -> float | jax.Array:
    return float(scale) if isinstance(scale, float) else scale

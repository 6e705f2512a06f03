"""What the two functions with no cache share.

Keys and values are laid out in pages of their own, at the cost of one copy, and then any backend
attends to them.
"""

import math

import jax
import jax.numpy as jnp

from jaxattn._core import checks
from jaxattn._core.mesh import Placement, spec_of
from jaxattn.backends import Problem
from jaxattn.sparse import Params
from jaxattn.sparse._config import checked_params

PAGE_SIZE = 64


def problem_of(
    q: jax.Array, v: jax.Array, seqs: int, max_q_len: int, soft_cap: float | None, invariant: bool
) -> Problem:
    return Problem(
        tokens=math.prod(q.shape[:-2]),
        seqs=seqs,
        max_q_len=max_q_len,
        heads=q.shape[-2],
        kv_heads=v.shape[-2],
        head_dim=q.shape[-1],
        v_dim=v.shape[-1],
        page_size=PAGE_SIZE,
        dtype=jnp.dtype(q.dtype),
        mask=None,
        soft_cap=soft_cap,
        batch_invariant=invariant,
    )


def encoder_params(sparse: Params | None) -> Params | None:
    """The algorithm, if it applies where there is no cache."""
    sparse = checked_params("sparse", sparse)
    return sparse if sparse is not None and sparse.in_encoder else None


def placement_of(q: jax.Array, k: jax.Array) -> Placement:
    """Splits the work as the keys' batch and heads are split along Explicit axes."""
    placement = Placement().following(k, q)
    if placement.mesh is None:
        return placement
    axes = (*spec_of(k), *[None] * k.ndim)
    return placement._replace(head_axis=axes[k.ndim - 2], batch_axis=axes[0])


def check_arrays(names: tuple[str, str, str], arrays: tuple[jax.Array, ...], axes: str) -> None:
    q, k, v = arrays
    for name, x in zip(names, arrays, strict=True):
        checks.array(name, x, axes)
        checks.same_dtype(name, x, names[0], checks.float_dtype(names[0], q.dtype))
        if 0 in x.shape:
            raise ValueError(f"{name} has shape {x.shape}. Give every axis at least 1 entry.")
    checks.same_shape(names[1], k, (*k.shape[:-1], q.shape[-1]), f"its dim is that of {names[0]}")
    why = f"all but its last axis are those of {names[1]}"
    checks.same_shape(names[2], v, (*k.shape[:-1], v.shape[-1]), why)
    checks.heads_divide(q.shape[-2], k.shape[-2])

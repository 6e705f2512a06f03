"""Lets a function run inside a `shard_map` that checks which values vary between devices.

That check wants every loop's first carry, and every kernel's result, marked by hand. Nothing here
communicates, so it is enough to unmark the arguments and to mark the results as the arguments were.
"""

import functools
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

T = TypeVar("T")
_unmark = Primitive("jaxattn_unmark")
_unmark.def_impl(lambda x: x)
_unmark.def_abstract_eval(
    lambda x: jax.core.ShapedArray(x.shape, x.dtype, x.weak_type, sharding=x.sharding)
)
mlir.register_lowering(_unmark, lambda _, x: [x])
batching.defvectorized(_unmark)


def varying_as(args: tuple[object, ...], fn: Callable[..., T]) -> Callable[[], T]:
    """`fn(*args)`, ready to call."""
    args = jax.tree.map(_as_jax, args)
    axes = frozenset().union(*map(_varies_along, jax.tree.leaves(args)))
    if not axes:
        return functools.partial(fn, *args)
    mark = functools.partial(lax.pcast, axis_name=tuple(sorted(axes)), to="varying")
    return lambda: jax.tree.map(mark, fn(*jax.tree.map(_unmark.bind, args)))


def _as_jax(x: object) -> object:
    """With `jit` off, as when `jax.debug_nans` looks for the cause, NumPy arrays get this far."""
    return jnp.asarray(x) if isinstance(x, np.ndarray | np.generic) else x


def _varies_along(x: object) -> frozenset[str]:
    return jax.typeof(x).manual_axis_type.varying

"""Lets a function run inside a `shard_map` that checks which values vary between devices.

That check wants every loop's first carry, and every kernel's result, marked by hand. Nothing here
communicates, so it is enough to unmark the arguments and to mark the results as the arguments were.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

T = TypeVar("T")


def _identity(name: str, varying: Callable[..., frozenset[str]]) -> Primitive:
    def abstract(x: Any, *, axes: frozenset[str]) -> Any:
        return x.update(manual_axis_type=x.manual_axis_type.update(varying=varying(axes)))

    primitive = Primitive(name)
    primitive.def_impl(lambda x, axes: x)
    primitive.def_abstract_eval(abstract)
    mlir.register_lowering(primitive, lambda _, x, axes: [x])
    batching.defvectorized(primitive)
    return primitive


# Each is the other's transpose. That of `lax.pcast` would sum over the devices.
_unmark = _identity("jaxattn_unmark", lambda axes: frozenset())
_mark = _identity("jaxattn_mark", lambda axes: axes)
ad.deflinear2(_unmark, lambda ct, _, axes: [_mark.bind(ct, axes=axes)])
ad.deflinear2(_mark, lambda ct, _, axes: [_unmark.bind(ct, axes=axes)])


def varying_as(args: tuple[object, ...], fn: Callable[..., T]) -> Callable[[], T]:
    """`fn(*args)`, ready to call."""
    args = varying_alike(args)
    axes = frozenset().union(*map(_varies_along, jax.tree.leaves(args)))
    if not axes:
        return functools.partial(fn, *args)
    mark, unmark = (functools.partial(each.bind, axes=axes) for each in (_mark, _unmark))
    return lambda: jax.tree.map(mark, fn(*jax.tree.map(unmark, args)))


def varying_alike(args: T) -> T:
    """Marks each as varying wherever any does. JAX then sums the gradient of one that did not."""
    args = jax.tree.map(_as_jax, args)
    axes = frozenset().union(*map(_varies_along, jax.tree.leaves(args)))

    def mark(x: jax.Array) -> jax.Array:
        lacking = tuple(sorted(axes - _varies_along(x)))
        return lax.pcast(x, lacking, to="varying") if lacking else x

    return jax.tree.map(mark, args)


def _as_jax(x: object) -> object:
    """With `jit` off, as when `jax.debug_nans` looks for the cause, NumPy arrays get this far."""
    return jnp.asarray(x) if isinstance(x, np.ndarray | np.generic) else x


def _varies_along(x: object) -> frozenset[str]:
    return jax.typeof(x).manual_axis_type.varying

"""A call that is traced only when, and if, it is lowered.

`lax.platform_dependent` traces every branch and lowers one. A deferred branch costs nothing unless
it is the one, and only then gives its warnings and errors.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.backend import get_default_device
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from jaxattn._core.errors import explaining_no_gpu
from pallas_kernels.target import current_target, target_of

_deferred = Primitive("jaxattn_deferred")
_deferred.multiple_results = True


def deferred(fn: Callable[..., Any], args: tuple[Any, ...], *, like: Any, device: Any) -> Any:
    """`fn(*args)`, a pytree of the same types as `like`, with `device` as the default device.

    `fn` must not close over traced values. Leaves of `args` that are no JAX arrays stay static.
    """
    leaves, structure = jax.tree.flatten(args)
    arrays = {i: leaf for i, leaf in enumerate(leaves) if isinstance(leaf, jax.Array)}
    static, places = {i: x for i, x in enumerate(leaves) if i not in arrays}, tuple(arrays)

    def flat(*values: jax.Array) -> list[jax.Array]:
        every = static | dict(zip(places, values, strict=True))
        return jax.tree.leaves(fn(*jax.tree.unflatten(structure, map(every.get, sorted(every)))))

    results, shape = jax.tree.flatten(like)
    return jax.tree.unflatten(
        shape,
        _deferred.bind(*results, *arrays.values(), fn=flat, results=len(results), device=device),
    )


def on_its_device(
    fn: Callable[..., Any], args: tuple[Any, ...], *, like: Any, elsewhere: Any
) -> Any:
    """`fn(gpu, *args)` for the device that it is lowered for: the default one, or `elsewhere`."""
    if elsewhere is None:
        return fn(current_target(), *args)

    def on(device: jax.Device) -> Callable[[], Any]:
        own = functools.partial(fn, target_of(device))
        return lambda: deferred(own, args, like=like, device=device)

    here, there = on(get_default_device()), on(elsewhere)
    cuda, default = (there, here) if current_target() is None else (here, there)
    return lax.platform_dependent(cuda=cuda, default=default)


@_deferred.def_impl
def _call(*operands: jax.Array, fn: Callable[..., Any], results: int, device: Any) -> Any:
    return fn(*operands[results:])


@_deferred.def_abstract_eval
def _types(*avals: Any, results: int, **_: Any) -> Sequence[Any]:
    return avals[:results]


def _lower(ctx: Any, *operands: Any, device: Any, **params: Any) -> Any:
    # Mosaic reads its architecture from the default device, and takes a CPU for Hopper.
    with jax.default_device(device), explaining_no_gpu():
        return mlir.lower_fun(_call)(ctx, *operands, device=device, **params)


def _batch(
    operands: Sequence[Any], axes: Sequence[Any], *, fn: Any, results: int, device: Any
) -> tuple[Any, list[int]]:
    size = next(x.shape[axis] for x, axis in zip(operands, axes, strict=True) if axis is not None)
    like = [
        jnp.broadcast_to(x, (size, *x.shape)) if axis is None else jnp.moveaxis(x, axis, 0)
        for x, axis in zip(operands[:results], axes[:results], strict=True)
    ]
    mapped = jax.vmap(fn, tuple(axes[results:]), axis_size=size)
    return deferred(mapped, tuple(operands[results:]), like=like, device=device), [0] * results


mlir.register_lowering(_deferred, _lower)
batching.primitive_batchers[_deferred] = _batch

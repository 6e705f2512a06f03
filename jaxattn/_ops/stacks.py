"""Finds the stack that holds a layer, whose index may be traced."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxattn._core import checks
from jaxattn.cache import CacheSpec


def stacks_with(
    spec: CacheSpec, layer: Any, stacks: Sequence[Any], kind: str
) -> tuple[Any, list[int]]:
    """The layer as an int32 scalar, and those of `stacks` that it may be in."""
    if jnp.ndim(layer) != 0 or not jnp.issubdtype(jnp.result_type(layer), jnp.integer):
        raise TypeError(f"layer must be one integer, got {layer!r}.")
    if not stacks:
        raise ValueError(f"No layer of the cache is {kind} layer. Add one to its spec's layers.")
    if not checks.known(layer):
        return layer, list(range(len(stacks)))
    if not 0 <= int(layer) < len(spec.layers):
        last = len(spec.layers) - 1
        raise ValueError(f"layer={layer} is not in the cache. Its layers are 0 to {last}.")
    if not (indices := [i for i, stack in enumerate(stacks) if int(layer) in stack.layers]):
        others = sorted(index for stack in stacks for index in stack.layers)
        raise ValueError(f"layer={layer} is not {kind} layer. Those are {others}.")
    return np.int32(layer), indices


def fitting_stacks(indices: Sequence[int], check: Callable[[int], None]) -> list[int]:
    """Those that pass `check`. If none does, the first one's error is raised."""
    fitting, errors = [], []
    for index in indices:
        try:
            check(index)
            fitting.append(index)
        except (ValueError, TypeError) as error:
            errors.append(error)
    if not fitting:
        raise errors[0]
    return fitting


def look_up(values: dict[int, int], key: jax.Array, default: int) -> jax.Array:
    """`values.get(key, default)` for a traced key, in a form that XLA fuses into its users."""
    table = _constant(tuple(values.get(i, default) for i in range(-1, max(values) + 2)))
    return jnp.asarray(table)[jnp.clip(key.astype(jnp.int32), -1, max(values) + 1) + 1]


@functools.cache
def _constant(entries: tuple[int, ...]) -> np.ndarray:
    """One object for equal tables, so that XLA sees equal look-ups as such."""
    return np.array(entries, np.int32)

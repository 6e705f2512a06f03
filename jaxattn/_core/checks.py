"""Argument checks that several public functions share. Each names the argument and the fix."""

import numbers
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

FLOAT_DTYPES = tuple(jnp.dtype(dtype) for dtype in (jnp.float32, jnp.bfloat16, jnp.float16))
INT32_MAX = 2**31 - 1
MAX_SEQ_LEN = 2**30  # So that a position plus or minus a length stays inside int32.


def count(name: str, value: Any, *, least: int = 1) -> int:
    """`value` as a Python integer of at least `least`."""
    if isinstance(value, jax.core.Tracer):
        raise TypeError(f"{name} must be static. Pass a Python int, or list it in static_argnames.")
    if isinstance(value, jax.Array | np.ndarray) and not value.ndim:
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an int, got {value!r}.")
    if int(value) < least:
        raise ValueError(f"{name} must be at least {least}, got {value}.")
    return int(value)


def normalise_counts(
    spec: object, *required: str, optional: Sequence[str] = (), least: int = 1
) -> None:
    for name in (*required, *(name for name in optional if getattr(spec, name) is not None)):
        object.__setattr__(spec, name, count(name, getattr(spec, name), least=least))


def array(name: str, value: Any, axes: str) -> None:
    """Checks that `value` is an array with one dimension for each of the comma-separated `axes`."""
    if not hasattr(value, "shape") or not hasattr(value, "dtype"):
        raise TypeError(f"{name} must be an array [{axes}], got {type(value).__name__}.")
    if len(value.shape) != len(axes.split(",")):
        raise ValueError(f"{name} must be [{axes}], got shape {value.shape}.")


def from_list(value: Any, dtype: Any = None) -> Any:
    """A list or a tuple as an array, on the host unless it holds tracers. Others pass as is."""
    if not isinstance(value, list | tuple):
        return value
    return (np if known(*jax.tree.leaves(value)) else jnp).asarray(value, dtype)


def indices(name: str, value: Any, axes: str) -> Any:
    """`value` as int32, staying on the host if it was there."""
    value = from_list(value)
    array(name, value, axes)
    if not jnp.issubdtype(value.dtype, jnp.integer):
        raise TypeError(f"{name} must hold integers, got {value.dtype}. Pass it as int32.")
    if isinstance(value, np.ndarray) and value.dtype != np.int32:
        value = value.astype(np.int64).clip(-INT32_MAX, INT32_MAX)
    return value.astype(np.int32)


def float_dtype(name: str, dtype: Any) -> np.dtype:
    if jnp.dtype(dtype) not in FLOAT_DTYPES:
        raise TypeError(f"{name} must be float32, bfloat16 or float16, got {jnp.dtype(dtype)}.")
    return jnp.dtype(dtype)


def same_dtype(name: str, value: Any, other: str, dtype: np.dtype) -> None:
    if value.dtype != dtype:
        raise TypeError(
            f"{name} has dtype {value.dtype} but {other} has dtype {dtype}. "
            f"Cast it: {name}.astype(jnp.{dtype})."
        )


def same_shape(name: str, value: Any, shape: tuple[int, ...], why: str) -> None:
    if tuple(value.shape) != shape:
        raise ValueError(f"{name} has shape {tuple(value.shape)} but must be {shape}: {why}.")


def heads_divide(heads: int, kv_heads: int) -> None:
    if heads == 0 or heads % kv_heads:
        raise ValueError(
            f"q has {heads} heads, which is not a multiple of the {kv_heads} KV heads (kv_heads). "
            "Each KV head must serve the same number of query heads."
        )


def scale(value: Any, head_dim: int) -> float | jax.Array:
    """The softmax scale: a Python float if it is known while tracing, else a scalar array."""
    if value is None:
        return head_dim**-0.5
    if isinstance(value, str | bool) or np.ndim(value) != 0:
        raise TypeError(f"scale must be one number, got {value!r}.")
    if isinstance(value, jax.core.Tracer):
        return jnp.asarray(value, jnp.float32)
    if not np.isfinite(float(value)):
        raise ValueError(f"scale must be finite, got {value}.")
    return float(value)


def known(*values: Any) -> bool:
    """Whether these arrays' contents can be looked at now."""
    return not any(
        isinstance(value, jax.core.Tracer) or not getattr(value, "is_fully_addressable", True)
        for value in values
    )


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be a static True or False, got {value!r}.")
    return bool(value)


def per_head(name: str, value: Any, heads: int, axes: str = "heads") -> jax.Array:
    """`value` as float32, with an entry for each head along its first axis."""
    value = from_list(value, np.float32)
    array(name, value, axes)
    if not jnp.issubdtype(value.dtype, jnp.floating):
        raise TypeError(f"{name} must hold floats, got {value.dtype}.")
    same_shape(name, value, (heads, *value.shape[1:]), f"it is [{axes}]")
    return value.astype(np.float32)


def starts(name: str, value: Any, *, tokens: int, max_q_len: int) -> None:
    """Checks where packed sequences start, unless that is traced."""
    if not known(value):
        return
    given = np.asarray(value, np.int64)
    counts = np.diff(given)
    if given[0] < 0 or given[-1] > tokens or counts.min() < 0:
        raise ValueError(
            f"{name} must be sorted and lie in [0, {tokens}], got {given}. Pass 0 and then the "
            "running total of each sequence's new tokens."
        )
    if counts.max() > max_q_len:
        raise ValueError(
            f"max_q_len={max_q_len}, but {name} gives sequence {counts.argmax()} "
            f"{counts.max()} new tokens. Raise max_q_len, or leave it out."
        )


def lengths(kv_lens: Any, *, limit: int) -> None:
    """Checks sequences' lengths against their table, unless they are traced."""
    if known(kv_lens) and not 0 <= np.min(kv_lens := np.asarray(kv_lens)) <= kv_lens.max() <= limit:
        raise ValueError(
            f"kv_lens must lie in [0, {limit}], the tokens that a row of page_table holds, but "
            f"runs from {kv_lens.min()} to {kv_lens.max()}. Fix it, or widen page_table."
        )

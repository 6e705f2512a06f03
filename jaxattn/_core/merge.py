"""Joins attention over separate sets of keys."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from jaxattn._core import checks
from pallas_kernels.merge import merge


def merge_attention(*parts: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
    """From the same queries' attention over disjoint sets of keys, that over all of them.

    Args:
        *parts: Each is `(out, lse)`, as `return_lse=True` gives: `[..., v_dim]` and `[...]`. A row
            with an LSE of -inf saw no key, and is neutral. Give `sinks` to only one part.

    Returns:
        The output in the parts' dtype, and the float32 log-sum-exp.
    """
    if not parts or not all(isinstance(part, tuple | list) and len(part) == 2 for part in parts):
        raise TypeError(
            "merge_attention takes pairs (out, lse), as return_lse=True gives. For parts that are "
            "stacked along a first axis, pass *zip(outs, lses)."
        )
    first: Any = parts[0][0]
    for index, (out, lse) in enumerate(parts):
        if not all(
            hasattr(x, "dtype") and jnp.issubdtype(x.dtype, jnp.floating) for x in (out, lse)
        ):
            raise TypeError(f"part {index} must be two arrays of floats, (out, lse).")
        checks.same_shape(f"out of part {index}", out, first.shape, "that of part 0")
        checks.same_dtype("out", out, "that of part 0", first.dtype)
        checks.same_shape(f"lse of part {index}", lse, first.shape[:-1], "one for each row of out")
    return _merge(parts)


@jax.jit
def _merge(parts: Any) -> tuple[jax.Array, jax.Array]:
    wide = [
        (jnp.where(lse[..., None] == -jnp.inf, 0, out).astype("float32"), lse.astype("float32"))
        for out, lse in parts
    ]
    out, lse = functools.reduce(merge, wide)
    return out.astype(parts[0][0].dtype), lse

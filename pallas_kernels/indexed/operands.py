"""The indexer's arrays, and the sizes that its kernels take. Plain JAX."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from pallas_kernels.schedule import cdiv
from pallas_kernels.target import SMEM_BYTES, Target

STEP = 128  # Keys.
_MOST_TOGETHER = 4


class Tokens(NamedTuple):
    """A row for each token. Key `j` scores `sum over h of weights[h] * relu(q[h] . k[j])`."""

    q: Any  # [tokens, heads, dim]
    weights: Any  # [tokens, heads]
    rows: Any  # int32: its sequence's row of the page table
    start: Any  # int32: it chooses among the keys `[start, stop)`
    stop: Any


def padded_heads(heads: int) -> int:
    return cdiv(heads, 32) * 32


def most_together(target: Target, heads: int, dim: int) -> int:
    """How many tokens' queries fit in shared memory beside a step's keys."""
    room = (SMEM_BYTES[target.arch] - 2048) // (2 * dim) - STEP
    return min(room // padded_heads(heads), _MOST_TOGETHER)


def fits(target: Target, heads: int, dim: int, dtype: np.dtype) -> bool:
    sizes = heads <= 128 and dim in (64, 128, 256) and most_together(target, heads, dim) > 0
    return sizes and dtype in (jnp.bfloat16, jnp.float16)

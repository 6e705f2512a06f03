"""Where the members of a `RefUnion` lie in its memory."""

import math
from typing import Any, NamedTuple

import jax
import numpy as np
from jax._src.pallas import core as pallas_core
from jax._src.pallas.mosaic_gpu import core as gpu_core
from jax._src.state.types import TransformedRef

_home: Any = pallas_core if jax.__version_info__ >= (0, 12, 2) else gpu_core
AbstractRefUnion, ExtractAliasedRef = _home.AbstractRefUnion, _home.ExtractAliasedRef


class Member(NamedTuple):
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype
    strides: tuple[int, ...] | None = None  # In bytes, unless it is contiguous.

    @property
    def end(self) -> int:
        return self.offset + math.prod(self.shape) * self.dtype.itemsize


def selectors(union: Any) -> list[Any]:
    """For each member, the transform that selects it."""
    groups = _home.flatten_ref_union(union)
    refs = jax.tree.leaves(groups, is_leaf=lambda x: isinstance(x, TransformedRef))
    return [ref.transforms[0] for ref in refs]


def members(union: Any) -> list[tuple[Any, Member]]:
    """Each member in shared memory, with its selector. Every group starts at the first byte."""
    found = []
    for avals in union.refs:
        end = 0
        for aval in jax.tree.leaves(avals):
            offset = gpu_core.align_to(end, gpu_core.SMEM_ALIGNMENT)
            found.append(Member(offset, aval.shape, np.dtype(aval.dtype)))
            end = found[-1].end
    return list(zip(selectors(union), found, strict=True))

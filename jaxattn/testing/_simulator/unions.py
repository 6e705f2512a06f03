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

    @property
    def end(self) -> int:
        return self.offset + math.prod(self.shape) * self.dtype.itemsize


def members(union: Any) -> list[tuple[Any, Member]]:
    """Each member, with the transform that selects it. Every group starts at the first byte."""
    found = []
    for avals, refs in zip(union.refs, _home.flatten_ref_union(union), strict=True):
        refs, end = jax.tree.leaves(refs, is_leaf=lambda x: isinstance(x, TransformedRef)), 0
        for aval, ref in zip(jax.tree.leaves(avals), refs, strict=True):
            offset = gpu_core.align_to(end, gpu_core.SMEM_ALIGNMENT)
            member = Member(offset, aval.shape, np.dtype(aval.dtype))
            found.append((ref.transforms[0], member))
            end = member.end
    return found

"""Checks of what a step is given, made to be fast when nothing is wrong."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxattn._core import checks
from jaxattn._core.errors import Unsupported
from jaxattn.cache._kv_cache import KVCache, check_cache, check_managed, is_new
from jaxattn.cache._manager.blocks import BlockPool
from jaxattn.cache._spec import CacheSpec


class CacheCheck:
    """Raises unless a cache goes with the manager of these pools."""

    def __init__(self, spec: CacheSpec, pools: Sequence[BlockPool]) -> None:
        self._spec, self._pools = spec, pools
        self._types: list[Any] = []  # Of a cache that passed: comparing is faster than checking.

    def __call__(self, cache: KVCache) -> None:
        check_managed(cache, self._spec)
        arrays = [*cache.tables, *(array for own in cache.planes for array in own.values())]
        if (types := [(array.shape, array.dtype) for array in arrays]) != self._types:
            # Scalars may stand in for the pages, where only metadata is wanted to compile with.
            if any(shape for shape, _ in types[len(cache.tables) :]):
                check_cache(cache)
            self._types = types
        if self._pools[0].host_pages and not cache.tables[0].is_fully_addressable:
            raise Unsupported("A host tier needs its cache in one process. Leave host_bytes out.")
        if is_new(cache) and any(pool.free < pool.pages for pool in self._pools):
            raise ValueError(
                "cache is new, but this manager has pages in another. Pass that one, or start "
                "again with a new CacheManager too."
            )


def new_counts(new_tokens: Mapping[Any, int]) -> tuple[np.ndarray, int, int]:
    """The counts, their sum and the largest."""
    values = list(new_tokens.values())
    if set(map(type, values)) != {int} or min(distinct := set(values)) < 0 or max(distinct) > 2**31:
        checked = (checks.count(f"new_tokens[{k!r}]", v, least=0) for k, v in new_tokens.items())
        values = [min(value, 2**31) for value in checked]
        distinct = {0, *values}
    return np.fromiter(values, np.int64, len(values)), sum(values), max(distinct)

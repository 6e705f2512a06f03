"""Checks of what the manager is given, made to be fast when nothing is wrong."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxattn._core import checks
from jaxattn._core.errors import Unsupported
from jaxattn.cache._kv_cache import KVCache, check_cache, check_managed, is_new
from jaxattn.cache._manager.blocks import MAX_PRIORITY, BlockPool
from jaxattn.cache._manager.groups.cross import encoder_input
from jaxattn.cache._manager.prefix import Label, count_ids, encode_ids, root_key
from jaxattn.cache._manager.trail import Trail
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
        if self._pools[0].has_lower_tier and not cache.tables[0].is_fully_addressable:
            tier, name = (
                ("host", "host_bytes") if self._pools[0].host_pages else ("disk", "disk_path")
            )
            raise Unsupported(f"A {tier} tier needs its cache in one process. Leave {name} out.")
        if is_new(cache) and any(pool.free < pool.pages for pool in self._pools):
            raise ValueError(
                "cache is new, but this manager has pages in another. Pass that one, or start "
                "again with a new CacheManager too."
            )


def new_trail(
    spec: CacheSpec, tokens: Any, encoder_tokens: Any, adapter: Label, salt: Label
) -> tuple[Trail, int]:
    """A prompt's trail, and the length of its encoder's input."""
    if (prompt := count_ids("tokens", tokens)) > spec.max_seq_len:
        raise ValueError(
            f"tokens has {prompt} ids, past max_seq_len={spec.max_seq_len}. "
            "Shorten the prompt, or raise max_seq_len."
        )
    ids = encode_ids("tokens", tokens)
    encoder_len, encoder = encoder_input(spec, encoder_tokens, salt)
    return Trail(ids, [root_key(adapter=adapter, salt=salt, encoder=encoder)], prompt), encoder_len


def check_priority(priority: int) -> None:
    if checks.count("priority", priority, least=0) > MAX_PRIORITY:
        raise ValueError(f"priority must be at most {MAX_PRIORITY}, got {priority}.")


def new_counts(new_tokens: Mapping[Any, int]) -> tuple[np.ndarray, int, int]:
    """The counts, their sum and the largest."""
    values = list(new_tokens.values())
    if set(map(type, values)) != {int} or min(distinct := set(values)) < 0 or max(distinct) > 2**31:
        checked = (checks.count(f"new_tokens[{k!r}]", v, least=0) for k, v in new_tokens.items())
        values = [min(value, 2**31) for value in checked]
        distinct = {0, *values}
    return np.fromiter(values, np.int64, len(values)), sum(values), max(distinct)

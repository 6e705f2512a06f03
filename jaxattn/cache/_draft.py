"""A cache while a call of the manager launches work on it."""

from collections.abc import Iterable

import jax

from jaxattn._support import undo
from jaxattn.cache._kv_cache import KVCache

Key = tuple[int, str]  # A stack's index, and a role.
Arrays = dict[Key, jax.Array]


class Draft:
    """Holds the newest of the arrays that each launch consumes and makes again.

    If the call is undone, the caller's cache is given them, so it is good for another try. Store a
    launch's results in the statement that makes it, in an `undo.uninterrupted` function.
    """

    def __init__(self, cache: KVCache) -> None:
        self._given, self.spec, self.scales = cache, cache.spec, cache.scales
        self.placement = cache.placement.following(cache.tables[0])
        self.tables = cache.tables
        self.changed: Arrays = {}
        undo.record(self.give_back)

    def arrays(self, keys: Iterable[Key]) -> Arrays:
        planes = self.planes()
        return {(stack, role): planes[stack][role] for stack, role in keys}

    def planes(self) -> tuple[dict[str, jax.Array], ...]:
        if not self.changed:
            return self._given.planes
        return tuple(
            {role: self.changed.get((stack, role), array) for role, array in own.items()}
            for stack, own in enumerate(self._given.planes)
        )

    def finish(self) -> KVCache:
        placement = self._given.placement
        return KVCache(self.planes(), self.tables, self.scales, self.spec, None, placement)

    def give_back(self) -> None:
        """Leaves the caller's cache good, in place of `finish`."""
        vars(self._given).update(planes=self.planes(), tables=self.tables)

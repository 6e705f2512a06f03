"""What `CacheManager.stats` reports."""

import dataclasses

from jaxattn.cache._manager.blocks import BlockPool


@dataclasses.dataclass(frozen=True)
class PoolStats:
    """One pool, in pages. `used + cached + free` is the pool's size.

    Attributes:
        used: Held by a sequence, running or suspended.
        cached: Held by none, and reusable until the room is needed.
        on_host: In the host tier.
        evictions: Cached pages that have left the device, for the host tier or for good.
        offloads: Pages sent to the host tier.
        restores: Pages brought back from it.
    """

    used: int
    cached: int
    free: int
    on_host: int
    evictions: int
    offloads: int
    restores: int

    @classmethod
    def of(cls, pool: BlockPool) -> "PoolStats":
        counters = pool.evictions, pool.offloads, pool.restores
        return cls(pool.used, pool.cached, pool.free, pool.on_host, *counters)


@dataclasses.dataclass(frozen=True)
class CacheStats:
    """One entry for each of `spec.pools`, and the tokens given to `add` and found cached."""

    pools: tuple[PoolStats, ...]
    prompt_tokens: int
    reused_tokens: int

    @property
    def hit_rate(self) -> float:
        return self.reused_tokens / max(self.prompt_tokens, 1)

    @property
    def evictions(self) -> int:
        return sum(pool.evictions for pool in self.pools)

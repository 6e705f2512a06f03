"""Whether the cache has room to start a sequence, beside what the running ones will take."""

import collections

import jaxattn as ja
from jaxattn.engine._sizing import pages_held
from jaxattn.engine._step import Sequence


def pages_owed(spec: ja.CacheSpec, seq: Sequence) -> list[int]:
    """Each pool's pages to read what it has or, if none may be computed again, to finish."""

    def owed(pool: ja.PoolSpec) -> int:
        if pool.recurrent:  # It has room for `max_seqs`, and those that finish give way.
            return 0
        if pool.cross:
            return 0 if seq.encoded else spec.pages_for(len(seq.request.prompt))
        if not spec.recomputable:  # Compacting a prompt that others share takes new pages.
            kept = pool.prompt_budget or 0
            copied = kept if max(seq.cached, kept + 1) <= len(seq.request.prompt) else 0
            left = seq.limit - seq.cached + copied
            return pages_held(spec, pool, left, spec.max_step_tokens) + 1
        growth = spec.pages_for(seq.size) - seq.cached // spec.page_size
        return min(growth, pages_held(spec, pool, seq.size, seq.unread))

    return [*map(owed, spec.pools)]


def has_room(
    manager: ja.CacheManager, new: Sequence, resumed: bool, promised: collections.Counter[int]
) -> bool:
    spec, stats = manager.spec, manager.stats()
    for index, (pool, now) in enumerate(zip(spec.pools, stats.pools, strict=True)):
        own = pages_held(spec, pool, len(new.request.prompt) if pool.cross else new.cached, 1)
        returning = min(own, now.on_host) if resumed and not pool.recurrent else 0
        if returning + promised[index] > now.free + now.cached:
            return False
    return True

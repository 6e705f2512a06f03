"""Copies a prefix's blocks out of a cache, and into another."""

from collections.abc import Sequence

import numpy as np

from jaxattn._core.errors import CacheFull
from jaxattn.cache._draft import Draft
from jaxattn.cache._kv_cache import KVCache
from jaxattn.cache._manager.blocks import NOTHING, Content, Later
from jaxattn.cache._manager.groups.together import Groups
from jaxattn.cache._manager.prefix import ID_BYTES, Name, Part
from jaxattn.cache._manager.store.disk import Disk
from jaxattn.cache._manager.store.envelope import Damaged
from jaxattn.cache._manager.store.exported import Block
from jaxattn.cache._manager.store.finder import Found, find
from jaxattn.cache._manager.store.layout import Layout
from jaxattn.cache._manager.trail import Trail
from jaxattn.cache._pools import sized_by
from jaxattn.cache._step import send_edits


def take_out(
    groups: Groups, layout: Layout, disk: Disk | None, draft: Draft, trail: Trail
) -> tuple[Block, ...]:
    """The blocks of the longest reusable prefix. Each pool's pages come in one gather."""
    found, size = _wanted(groups, disk, trail), groups.spec.page_size
    contents: dict[Part, Later] = {part: content.copy for part, content in found.read.items()}
    for index, offered in groups.offered.items():
        pool, own = groups.pools[index], (p for p in found.parts if p.name.pool == index)
        blocks = {part: offered.locate(trail, part) for part in own if part not in contents}
        contents |= {p: pool.staged[b].copy for p, b in blocks.items() if b in pool.staged}
        blocks = {part: block for part, block in blocks.items() if part not in contents}
        places = pool.places(np.array([*blocks.values()], np.int32))
        laters = groups.transfers[index].read(draft, *places, at_once=True)
        contents |= dict(zip(blocks, laters, strict=True))
    taken = []
    for part in sorted(contents, key=lambda part: (part.name.pool, part.end)):
        # The match may end inside the page, whose later tokens are another prompt's.
        name = part.name._replace(ids=part.name.ids[: ((part.end - 1) % size + 1) * ID_BYTES])
        taken.append(Block(name.pool, part.end, layout.to_tensors(name, contents[part]())))
    return tuple(taken)


def _wanted(groups: Groups, disk: Disk | None, trail: Trail) -> Found:
    """What a longer prompt would reuse, and what this one would, which computes its last token.

    The latter may need an earlier snapshot, and earlier pages of a window.
    """
    found = find(groups, disk, trail, trail.prompt, to_stage=False)
    if found.length < trail.prompt or not found.length:
        return found
    shorter, size = (
        find(groups, disk, trail, found.length - 1, to_stage=False),
        groups.spec.page_size,
    )
    paged = range(len(groups.paged.tables.pools))
    columns = {(part.name.pool, (part.end - 1) // size) for part in found.parts}
    # A match can end inside a page that every pool has.
    more = [
        part
        for part in shorter.parts
        if part.name.pool not in paged
        or any((i, (part.end - 1) // size) not in columns for i in paged)
    ]
    parts = [*dict.fromkeys(found.parts + more)]
    read = found.read | {part: shorter.read[part] for part in more if part in shorter.read}
    return Found(found.length, parts, read)


def bring_in(
    groups: Groups,
    layout: Layout,
    cache: KVCache,
    trail: Trail,
    blocks: Sequence[Block],
    priority: int,
) -> KVCache:
    """Writes those that the cache lacks. All count as just used."""
    if any(block.pool not in groups.offered for block in blocks):
        raise Damaged("they name a pool that their layout lacks")
    draft = groups.begin(cache)
    groups.settle()
    for index in groups.offered:
        own = [block for block in blocks if block.pool == index]
        pages = trail.pages_ending((block.end for block in own), groups.spec.page_size)
        contents = {
            Part(Name(index, *page), block.end): layout.from_tensors(index, block.tensors)
            for block, page in zip(own, pages, strict=True)
        }
        _fill(groups, index, draft, trail, contents, priority)
    send_edits(draft, [np.zeros((3, 0), np.int32) for _ in groups.pools])  # It is no longer new.
    return draft.finish()


def _fill(
    groups: Groups,
    index: int,
    draft: Draft,
    trail: Trail,
    contents: dict[Part, Content],
    priority: int,
) -> None:
    pool, kind, offered = groups.pools[index], groups.spec.pools[index], groups.offered[index]
    blocks = np.array([offered.locate(trail, part) for part in contents], np.int32)
    pool.hold(blocks[blocks >= 0], priority)
    missing = [part for part, block in zip(contents, blocks, strict=True) if block < 0]
    if len(missing) > (available := pool.available(NOTHING)):
        raise CacheFull(
            f"pages need {len(missing)} more pages in pool {index}, and {available} can be had. "
            "Release a sequence, export a shorter prefix, or raise "
            f"{'max_snapshots' if kind.recurrent else sized_by(groups.spec, kind)}."
        )
    new, moves = pool.allocate(np.full(len(missing), priority), NOTHING)
    loads = [contents[part] for part in missing], pool.page[new]
    groups.transfers[index].apply(draft, moves._replace(loads=loads))
    for part, block in zip(missing, new.tolist(), strict=True):
        offered.adopt(trail, part, block)
    blocks[blocks < 0] = new
    pool.release(blocks[::-1] if kind.recurrent else blocks)  # The last snapshot is worth most.

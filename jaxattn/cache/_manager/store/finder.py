"""Matches a prompt against the blocks in memory and on disk together."""

from typing import NamedTuple

from jaxattn.cache._manager.blocks import Content
from jaxattn.cache._manager.groups.together import Groups
from jaxattn.cache._manager.prefix import Name, Node, Part, PrefixTree, shared_tokens
from jaxattn.cache._manager.store.disk import Disk
from jaxattn.cache._manager.store.index import Index
from jaxattn.cache._manager.trail import Trail


class Found(NamedTuple):
    length: int
    parts: list[Part]  # Each pool's are in order.
    read: dict[Part, Content]  # Those of them that only the disk had.


def find(groups: Groups, disk: Disk | None, trail: Trail, limit: int, *, to_stage: bool) -> Found:
    """The longest reusable start of a prompt. It reads and checks what it takes from the disk."""
    limit, read = groups.paged.most_reused(trail, limit), dict[Name, Content]()
    while True:
        length, parts = _plan(groups, disk.index if disk else None, trail, limit)
        missing = [part for part in parts if groups.offered[part.name.pool].locate(trail, part) < 0]
        if to_stage and (most := _stageable(groups, missing, length)) < length:
            limit = most
            continue
        if disk and (wanted := [part.name for part in missing if part.name not in read]):
            contents, readable = disk.read(wanted)
            read |= contents
            if len(contents) < len(wanted):
                disk = disk if readable else None
                continue
        return Found(length, parts, {part: read[part.name] for part in missing})


def on_disk(index: Index, pool: int, trail: Trail, start: int, end: int, size: int) -> list[Part]:
    """A pool's blocks on disk that hold a sequence's tokens, and end after `start` up to `end`."""
    firsts = range(start - start % size, end, size)
    pages = trail.pages_ending((min(first + size, end) for first in firsts), size)
    return [
        Part(name, first + name.tokens)
        for first, page in zip(firsts, pages, strict=True)
        for name in index.within(Name(pool, *page))
        if first + name.tokens > start
    ]


def _plan(groups: Groups, index: Index | None, trail: Trail, limit: int) -> tuple[int, list[Part]]:
    """As `Groups.match` does."""
    reuse, size = groups.paged.reuse, groups.spec.page_size
    tree = reuse.tree if index is None else _Both(reuse.tree, index, len(groups.paged.tables.pools))
    states = [i for i, pool in enumerate(groups.spec.pools) if pool.recurrent]
    if not states:
        return reuse.parts(tree, trail, limit)
    stops = {0, *(length for group in groups for length in group.reusable(trail, limit) or ())}
    if index is not None:
        stops |= {part.end for part in on_disk(index, states[0], trail, 0, limit, size)}
    while True:
        stop = max(length for length in stops if length <= limit)
        limit, parts = reuse.parts(tree, trail, stop)
        if limit == stop:
            pages = trail.pages_ending([stop] if stop else [], size)
            return stop, parts + [Part(Name(states[0], *page), stop) for page in pages]


def _stageable(groups: Groups, missing: list[Part], length: int) -> int:
    """A bound on the length, under which fewer parts would be missing where too many are."""
    for index, pool in enumerate(groups.pools):
        own = [part for part in missing if part.name.pool == index]
        if len(own) > (room := pool.pages - len(pool.staged)):
            last = own[room].end - 1
            length = min(length, last - last % groups.spec.page_size)
    return length


class _Both:
    """A `Lookup` in which a block that is only on disk stands as block 0."""

    def __init__(self, tree: PrefixTree, index: Index, pools: int) -> None:
        self._tree, self._index, self._pools = tree, index, range(pools)

    def get(self, parent: bytes, ids: bytes) -> Node | None:
        node = self._tree.get(parent, ids)
        blocks = [-1 for _ in self._pools] if node is None else node.blocks
        blocks = [
            0 if b >= 0 or Name(i, parent, ids) in self._index else -1 for i, b in enumerate(blocks)
        ]
        return Node(parent, ids, blocks) if 0 in blocks else None

    def nearest(self, parent: bytes, ids: bytes) -> tuple[int, Node | None]:
        """Memory wins a tie."""
        most, best = self._tree.nearest(parent, ids)
        for pool in self._pools:
            for other in self._index.around(Name(pool, parent, ids)):
                if (shared := shared_tokens(other, ids)) > most:
                    node = self.get(parent, other)
                    if node and -1 not in node.blocks:
                        most, best = shared, node
        return most, best

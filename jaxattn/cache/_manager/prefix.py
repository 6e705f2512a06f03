"""Finds cached pages by the tokens that they hold, and by everything before those.

A page's key is a SHA-256 chained from the adapter and the salt through the earlier pages' tokens.
"""

import bisect
import dataclasses
import hashlib
import numbers
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np

from jaxattn._support import undo

ID_BYTES = 8  # Token ids are kept as bytes, which hash, compare and slice with no Python loop.

Label = str | bytes | int | tuple["Label", ...] | None


def count_ids(name: str, tokens: Sequence[int] | np.ndarray) -> int:
    """To check before `encode_ids`, since a `range` or a broadcast array may be of any length."""
    try:
        return len(tokens)
    except TypeError:
        raise TypeError(f"{name} must be a flat list of integer token ids.") from None


def encode_ids(name: str, tokens: Sequence[int] | np.ndarray) -> bytes:
    ids = np.asarray(tokens)
    if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
        raise TypeError(f"{name} must be a flat list of integer token ids.")
    return ids.astype(np.int64).tobytes()


def root_key(**labels: Label) -> bytes:
    """The key before a sequence's first page."""
    fields = (name.encode() + _tagged(name, label) for name, label in labels.items())
    return hashlib.sha256(b"root" + b"".join(fields)).digest()


def next_key(key: bytes, ids: bytes) -> bytes:
    return hashlib.sha256(b"page" + key + ids).digest()


class Name(NamedTuple):
    """What a block holds. A recurrent state is named like the page that would end where it does."""

    pool: int
    parent: bytes  # The key before the page.
    ids: bytes

    @property
    def key(self) -> bytes:
        return next_key(self.parent, self.ids)

    @property
    def tokens(self) -> int:
        return len(self.ids) // ID_BYTES


class Part(NamedTuple):
    """A block that a prompt needs."""

    name: Name
    end: int  # The prompt's length up to the last token that it takes from the block.


def _tagged(name: str, label: object) -> bytes:
    """An encoding in which no two labels are equal, and none begins another."""
    if label is None:
        tag, body = b"n", b""
    elif isinstance(label, str):
        tag, body = b"s", label.encode(errors="surrogatepass")
    elif isinstance(label, bytes):
        tag, body = b"b", label
    elif isinstance(label, numbers.Integral):
        tag, body = b"i", hex(int(label)).encode()
    elif isinstance(label, tuple):
        tag, body = b"t", b"".join(_tagged(name, part) for part in label)
    else:
        raise TypeError(
            f"{name} must be a str, bytes, an int or a tuple of those, got {type(label).__name__}."
        )
    return tag + len(body).to_bytes(8) + body


@dataclasses.dataclass(eq=False, slots=True)
class Node:
    """A page's ids, which may not fill it, and its block in each pool; -1 where it has none."""

    parent: bytes
    ids: bytes
    blocks: list[int]


class Lookup(Protocol):
    """What matching a prompt asks of a `PrefixTree`."""

    def get(self, parent: bytes, ids: bytes) -> Node | None: ...

    def nearest(self, parent: bytes, ids: bytes) -> tuple[int, Node | None]: ...


class PrefixTree:
    def __init__(self, pools: int) -> None:
        self._nodes: dict[tuple[bytes, bytes], Node] = {}
        self._children: dict[bytes, list[bytes]] = {}  # Sorted; only those in every pool.
        self._node_of: list[dict[int, Node]] = [{} for _ in range(pools)]

    def get(self, parent: bytes, ids: bytes) -> Node | None:
        return self._nodes.get((parent, ids))

    def nearest(self, parent: bytes, ids: bytes) -> tuple[int, Node | None]:
        """Of the children with a block in every pool, the one that begins most like `ids`."""
        children = self._children.get(parent, [])
        place = bisect.bisect(children, ids)  # In sorted order, it is next to where `ids` would be.
        neighbours = children[max(place - 1, 0) : place + 1]
        shared, best = max(((shared_tokens(c, ids), c) for c in neighbours), default=(0, b""))
        return shared, self._nodes.get((parent, best))

    def insert(self, parent: bytes, ids: bytes, pool: int, block: int) -> int:
        """Returns the block that now stands for these ids: an earlier one, if there was one."""
        node = self._nodes.get((parent, ids))
        if node is None:
            node = Node(parent, ids, [-1] * len(self._node_of))
        elif node.blocks[pool] >= 0:
            return node.blocks[pool]
        if block in self._node_of[pool]:  # It was offered with fewer tokens.
            self.remove(pool, [block])
        undo.record(self._unlink, node, pool, block)
        self._link(node, pool, block)
        return block

    def remove(self, pool: int, blocks: list[int]) -> None:
        for block in blocks:
            if (node := self._node_of[pool].get(block)) is not None:
                undo.record(self._link, node, pool, block)
                self._unlink(node, pool, block)

    # Each of these two undoes the other, however far that one got.

    def _link(self, node: Node, pool: int, block: int) -> None:
        node.blocks[pool] = block
        self._node_of[pool][block] = self._nodes[node.parent, node.ids] = node
        if -1 not in node.blocks:
            siblings = self._children.setdefault(node.parent, [])
            siblings[place_of(siblings, node.ids)] = [node.ids]

    def _unlink(self, node: Node, pool: int, block: int) -> None:
        node.blocks[pool] = -1
        self._node_of[pool].pop(block, None)
        if (siblings := self._children.get(node.parent)) is not None:
            del siblings[place_of(siblings, node.ids)]
            if not siblings:
                del self._children[node.parent]
        if max(node.blocks) < 0:
            self._nodes.pop((node.parent, node.ids), None)


def place_of(siblings: list[bytes], ids: bytes) -> slice:
    """Where `ids` is, or the empty place where it belongs."""
    return slice(bisect.bisect_left(siblings, ids), bisect.bisect_right(siblings, ids))


def shared_tokens(a: bytes, b: bytes) -> int:
    count = min(len(a), len(b)) // ID_BYTES
    differ = np.flatnonzero(np.frombuffer(a, np.int64, count) != np.frombuffer(b, np.int64, count))
    return int(differ[0]) if differ.size else count

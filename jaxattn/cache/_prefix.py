"""Finds cached pages by the tokens that they hold, and by everything before those.

A page's key is a SHA-256 chained from the adapter and the salt through the earlier pages' tokens.
"""

import bisect
import dataclasses
import hashlib
import numbers
from collections.abc import Sequence

import numpy as np

ID_BYTES = 8  # Token ids are kept as bytes, which hash, compare and slice with no Python loop.

Label = str | bytes | int | tuple["Label", ...] | None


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
        shared, best = max(((_shared_tokens(c, ids), c) for c in neighbours), default=(0, b""))
        return shared, self._nodes.get((parent, best))

    def insert(self, parent: bytes, ids: bytes, pool: int, block: int) -> int:
        """Returns the block that now stands for these ids: an earlier one, if there was one."""
        node = self._nodes.get((parent, ids))
        if node is None:
            node = self._nodes[parent, ids] = Node(parent, ids, [-1] * len(self._node_of))
        elif node.blocks[pool] >= 0:
            return node.blocks[pool]
        if block in self._node_of[pool]:  # It was offered with fewer tokens.
            self.remove(pool, [block])
        node.blocks[pool], self._node_of[pool][block] = block, node
        if -1 not in node.blocks:
            bisect.insort(self._children.setdefault(parent, []), ids)
        return block

    def remove(self, pool: int, blocks: list[int]) -> None:
        for block in blocks:
            if (node := self._node_of[pool].pop(block, None)) is None:
                continue
            if -1 not in node.blocks:
                siblings = self._children[node.parent]
                del siblings[bisect.bisect_left(siblings, node.ids)]
                if not siblings:
                    del self._children[node.parent]
            node.blocks[pool] = -1
            if max(node.blocks) < 0:
                del self._nodes[node.parent, node.ids]


def _shared_tokens(a: bytes, b: bytes) -> int:
    count = min(len(a), len(b)) // ID_BYTES
    differ = np.flatnonzero(np.frombuffer(a, np.int64, count) != np.frombuffer(b, np.int64, count))
    return int(differ[0]) if differ.size else count

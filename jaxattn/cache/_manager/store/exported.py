"""A prefix's pages outside any cache, and their bytes."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from jaxattn.cache._manager.prefix import ID_BYTES
from jaxattn.cache._manager.store.envelope import Damaged, Tensors, seal, unseal


class Block(NamedTuple):
    pool: int
    end: int  # The prefix's length up to the block's last token.
    tensors: Tensors


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class ExportedPages:
    """What `CacheManager.export_pages` returns, in host memory. It includes the token ids."""

    _layout: str
    _model: str | None
    _root: bytes
    _ids: bytes
    _blocks: tuple[Block, ...]

    @property
    def length(self) -> int:
        """The number of tokens in the prefix."""
        return len(self._ids) // ID_BYTES

    def __repr__(self) -> str:
        return f"ExportedPages(length={self.length})"

    def to_bytes(self) -> bytes:
        """A safetensors file, with a version and a checksum."""
        tensors = {"tokens": np.frombuffer(self._ids, np.int64)}
        for pool, end, own in self._blocks:
            tensors |= {f"{pool}/{end}/{label}": array for label, array in own.items()}
        header = {"layout": self._layout, "model": self._model, "root": self._root.hex()}
        return seal(header, tensors)

    @classmethod
    def from_bytes(cls, data: bytes | bytearray | memoryview) -> "ExportedPages":
        """Raises `ValueError` for bytes that are damaged, or of a later version of the format."""
        if not isinstance(data, bytes | bytearray | memoryview):
            raise TypeError(f"data must be the bytes of to_bytes, got {type(data).__name__}.")
        header, tensors = unseal(bytes(data))
        try:
            return cls(*_fields(header, tensors))
        except (KeyError, TypeError, ValueError) as error:
            raise Damaged(f"they are not an export ({error!r:.80})") from None


def _fields(header: dict[str, Any], tensors: Tensors) -> tuple[Any, ...]:
    tokens, root = tensors.pop("tokens"), bytes.fromhex(header["root"])
    if tokens.dtype != np.int64 or tokens.ndim != 1 or len(root) != 32:
        raise ValueError("bad tokens or root")
    blocks: dict[tuple[int, int], Tensors] = {}
    for path, array in tensors.items():
        pool, end, label = path.split("/", 2)
        if int(pool) < 0 or not 0 < int(end) <= tokens.size:
            raise ValueError(f"{path} is outside the prefix")
        blocks.setdefault((int(pool), int(end)), {})[label] = array
    ordered = tuple(Block(*place, blocks[place]) for place in sorted(blocks))
    return header["layout"], header["model"], root, tokens.tobytes(), ordered

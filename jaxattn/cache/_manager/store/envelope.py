"""The one wrapper of stored pages: a safetensors file that ends with its own SHA-256."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

VERSION = 1
_CHECKSUM = "~sha256"  # safetensors puts the narrowest dtype last, and sorts by name within one.
_BLANK = b"\xa5" * 32

Tensors = dict[str, np.ndarray]


class Damaged(ValueError):
    def __init__(self, problem: str) -> None:
        super().__init__(f"The pages are damaged: {problem}. Export and send them again.")


def seal(header: Mapping[str, Any], tensors: Tensors) -> bytes:
    """The tensors are contiguous."""
    text = json.dumps({"version": VERSION, **header}, sort_keys=True).encode()
    own = {"header": np.frombuffer(text, np.uint8), _CHECKSUM: np.frombuffer(_BLANK, np.uint8)}
    data = safetensors.numpy.save(tensors | own)
    if not data.endswith(_BLANK):
        raise RuntimeError("safetensors has changed its order. Install the one that jaxattn pins.")
    body = memoryview(data)[: -len(_BLANK)]
    return b"".join([body, hashlib.sha256(body).digest()])


def unseal(data: bytes) -> tuple[dict[str, Any], Tensors]:
    """Nothing is parsed before the checksum holds, or allocated before its size is checked.

    The latter is done by safetensors, which refuses tensors that do not tile the bytes given.
    """
    if hashlib.sha256(memoryview(data)[: -len(_BLANK)]).digest() != data[-len(_BLANK) :]:
        raise Damaged("their checksum is wrong")
    try:
        tensors = safetensors.numpy.load(data)
        header = json.loads(tensors.pop("header").tobytes())
        version = header.pop("version")
        del tensors[_CHECKSUM]
    except (safetensors.SafetensorError, ValueError, LookupError, TypeError, AttributeError) as e:
        raise Damaged(f"their header cannot be read ({e})") from None
    except RecursionError:
        raise Damaged("their header is nested too deeply") from None
    if version != VERSION:
        raise ValueError(
            f"The pages are in format version {version!r:.20}, and this jaxattn reads {VERSION}. "
            "Upgrade it, or export them with this one."
        )
    return header, tensors

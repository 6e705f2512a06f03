"""Reads safetensors, from one file or from shards."""

import contextlib
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from jaxattn.models._errors import IS_AN_ADAPTER, CheckpointError, import_extra
from jaxattn.models._files import ADAPTER_CONFIG, Files

if TYPE_CHECKING:
    from safetensors import safe_open

Readers = dict[str, "safe_open"]
Tensor = tuple["safe_open", str]  # Its file, and its name there.


@contextlib.contextmanager
def open_tensors(files: Files, stem: str = "model") -> Iterator[Readers]:
    """Maps each tensor's name to the open safetensors file that holds it. Reads only headers."""
    safetensors = import_extra("safetensors")
    readers: Readers = {}
    with contextlib.ExitStack() as stack:
        for path in _paths(files, stem):
            try:
                reader = stack.enter_context(safetensors.safe_open(path, framework="numpy"))
            except safetensors.SafetensorError as error:
                raise CheckpointError(
                    f"{path} is truncated or is not a safetensors file ({error}). "
                    "Download it again; in a git clone, run `git lfs pull`."
                ) from error
            names = reader.keys()
            if repeated := readers.keys() & names:
                raise CheckpointError(f"{min(repeated)} is in {path.name} and in another shard.")
            readers.update(dict.fromkeys(names, reader))
        yield readers


def _paths(files: Files, stem: str) -> Iterator[Path]:
    single, listing = f"{stem}.safetensors", f"{stem}.safetensors.index.json"
    if path := files.find(single):
        yield path
        return
    index = files.read_json(listing)
    if index is None:
        raise CheckpointError(
            f"{files.source} has neither {single} nor {listing}. {_why(files, stem)}"
        )
    shards = index.get("weight_map")
    if not isinstance(shards, dict) or not all(
        isinstance(name, str) and Path(name).name == name for name in shards.values()
    ):
        raise CheckpointError(f"{listing} needs a weight_map from tensors to files beside it.")
    for name in sorted(set(shards.values())):
        path = files.find(name)
        if path is None:
            raise CheckpointError(f"{name}, which {listing} lists, is missing. Download it again.")
        yield path


def _why(files: Files, stem: str) -> str:
    """Why there may be no safetensors. On the Hub, looking for a pickle would download it."""
    pickled = "Pickled weights (.bin, .pt) are never loaded: save them again with save_pretrained."
    if files.revision is not None:
        return f"If you are offline, download them first. {pickled}"
    pickle = "pytorch_model.bin" if stem == "model" else f"{stem}.bin"
    if files.find(pickle) or files.find(f"{pickle}.index.json"):
        return pickled
    if stem == "model" and files.find(ADAPTER_CONFIG):
        return IS_AN_ADAPTER
    return "Give a folder that save_pretrained wrote, with all its files."


def some(names: Collection[str]) -> str:
    return min(names) + (f" and {len(names) - 1} more" if len(names) > 1 else "")


def check_dtype(reader: "safe_open", name: str) -> None:
    dtype = reader.get_slice(name).get_dtype()
    if dtype not in ("F64", "F32", "F16", "BF16"):
        raise CheckpointError(
            f"{name} has dtype {dtype}. Quantized weights are not implemented: "
            "use a checkpoint in float32, float16 or bfloat16."
        )


def read_tensor(reader: "safe_open", name: str) -> np.ndarray:
    check_dtype(reader, name)
    return reader.get_tensor(name)

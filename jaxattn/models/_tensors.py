"""Reads safetensors, from one file or from shards."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jaxattn.models._errors import CheckpointError, import_extra
from jaxattn.models._files import Files

_SINGLE = "model.safetensors"
_INDEX = "model.safetensors.index.json"


@contextlib.contextmanager
def open_tensors(files: Files) -> Iterator[dict[str, Any]]:
    """Maps each tensor's name to the open safetensors file that holds it. Reads only headers."""
    safetensors = import_extra("safetensors")
    readers: dict[str, Any] = {}
    with contextlib.ExitStack() as stack:
        for path in _paths(files):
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


def _paths(files: Files) -> Iterator[Path]:
    if single := files.find(_SINGLE):
        yield single
        return
    index = files.read_json(_INDEX)
    if index is None:
        raise CheckpointError(
            f"{files.source} has neither {_SINGLE} nor {_INDEX}. Pickled weights (.bin, .pt) are "
            "never loaded: save them again with transformers' save_pretrained."
        )
    shards = index.get("weight_map")
    if not isinstance(shards, dict) or not all(
        isinstance(name, str) and Path(name).name == name for name in shards.values()
    ):
        raise CheckpointError(f"{_INDEX} needs a weight_map from tensors to files beside it.")
    for name in sorted(set(shards.values())):
        path = files.find(name)
        if path is None:
            raise CheckpointError(f"{name}, which {_INDEX} lists, is missing. Download it again.")
        yield path

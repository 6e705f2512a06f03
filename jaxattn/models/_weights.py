"""Fills a model's parameters from the tensors of a Hugging Face checkpoint."""

import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxattn.models._errors import CheckpointError
from jaxattn.models._llama import Llama

_EMBEDDING = "model.embed_tokens.weight"
_HEAD = "lm_head.weight"


@dataclasses.dataclass(frozen=True)
class _Source:
    """Where a parameter comes from: one tensor, or one per layer when it is stacked."""

    names: tuple[str, ...]
    shape: tuple[int, ...]  # of each tensor, as stored
    stacked: bool
    transposed: bool


def fill(
    abstract: Llama, readers: Mapping[str, Any], progress: Callable[[int, int], None] | None
) -> Llama:
    """Gives a model of shapes its weights. Checks every tensor's header before it loads any."""
    graph, state = nnx.split(abstract)
    leaves, structure = jax.tree.flatten_with_path(state)
    sources = [_source(abstract, path, leaf.shape) for path, leaf in leaves]
    # Old checkpoints store RoPE's frequencies, which the config determines.
    tensors = {name: (reader, name) for name, reader in readers.items() if "inv_freq" not in name}
    if abstract.config.tie_embeddings:
        _tie(tensors)
    _check(sources, tensors)

    arrays, done = [], 0
    total = sum(math.prod(leaf.shape) for _, leaf in leaves)
    for source in sources:
        parts = [_read(*tensors[name]) for name in source.names]
        stored = np.stack(parts) if source.stacked else parts[0]
        # Waiting keeps one unconverted tensor in memory at a time.
        arrays.append(_convert(stored, source.transposed, abstract.dtype).block_until_ready())
        done += stored.size
        if progress is not None:
            progress(done, total)
    return nnx.merge(graph, jax.tree.unflatten(structure, arrays))


def _source(model: Llama, path: jax.tree_util.KeyPath, shape: tuple[int, ...]) -> _Source:
    *modules, parameter = (str(key.key) for key in path if isinstance(key, jax.tree_util.DictKey))
    name = ".".join([*modules, "bias" if parameter == "bias" else "weight"])
    stacked = model.scan_layers and modules[0] == "layers"
    if stacked:
        names = tuple(name.replace("layers", f"model.layers.{i}", 1) for i in range(shape[0]))
        shape = shape[1:]
    else:
        names = (name if name == _HEAD else f"model.{name}",)
    transposed = parameter == "kernel"
    return _Source(names, shape[::-1] if transposed else shape, stacked, transposed)


def _tie(tensors: dict[str, tuple[Any, str]]) -> None:
    """A tied matrix may be stored under either of its names, or under both."""
    head = tensors.pop(_HEAD, None)
    if head is None:
        return
    embedding = tensors.setdefault(_EMBEDDING, head)
    if embedding is not head and not np.array_equal(_read(*embedding), _read(*head)):
        raise CheckpointError(
            f"config.json ties {_HEAD} to {_EMBEDDING}, but they differ. "
            "Set tie_word_embeddings to false."
        )


def _check(sources: list[_Source], tensors: Mapping[str, tuple[Any, str]]) -> None:
    shapes = {name: source.shape for source in sources for name in source.names}
    fix = "Check that config.json and the weights belong together."
    if missing := shapes.keys() - tensors.keys():
        raise CheckpointError(f"The weights lack {_some(missing)}. {fix}")
    if extra := tensors.keys() - shapes.keys():
        raise CheckpointError(f"The model has no place for {_some(extra)}. {fix}")
    for name, (reader, stored_name) in tensors.items():
        shape = tuple(reader.get_slice(stored_name).get_shape())
        if shape != shapes[name]:
            raise CheckpointError(f"{name} has shape {shape}, not {shapes[name]}. {fix}")


def _some(names: Collection[str]) -> str:
    return min(names) + (f" and {len(names) - 1} more" if len(names) > 1 else "")


def _read(reader: Any, name: str) -> np.ndarray:
    dtype = reader.get_slice(name).get_dtype()
    if dtype not in ("F64", "F32", "F16", "BF16"):
        raise CheckpointError(
            f"{name} has dtype {dtype}. Quantized weights are not implemented: "
            "use a checkpoint in float32, float16 or bfloat16."
        )
    return reader.get_tensor(name)


@functools.partial(jax.jit, static_argnums=(1, 2))
def _convert(stored: jax.Array, transposed: bool, dtype: jnp.dtype) -> jax.Array:
    return (stored.mT if transposed else stored).astype(dtype)

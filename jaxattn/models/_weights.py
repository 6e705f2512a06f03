"""Fills a model's parameters from the tensors of a Hugging Face checkpoint."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxattn.models._errors import CheckpointError
from jaxattn.models._tensors import Readers, Tensor, check_dtype, read_tensor, some

HEAD = "lm_head.weight"
Model = TypeVar("Model")


@dataclasses.dataclass(frozen=True)
class Layout:
    """Where a model's parameters are in a checkpoint.

    Attributes:
        module_name: The checkpoint's name for the module at a path of attributes. In the name of a
            module that is stacked for a scan, `{}` stands for the index of the layer.
        tied: Names under any of which one matrix may be stored. The model's own comes first.
        ignored: Whether a tensor is one that the model has no use for.
        prefix: What begins every name but the head's. A model saved with no head lacks it.
    """

    module_name: Callable[[tuple[str, ...]], str]
    tied: tuple[str, ...] = ()
    ignored: Callable[[str], bool] = lambda _: False
    prefix: str = ""


@dataclasses.dataclass(frozen=True)
class _Stored:
    """Where a parameter comes from: one tensor, or one per layer when it is stacked."""

    names: tuple[str, ...]
    shape: tuple[int, ...]  # of each tensor, as stored
    stacked: bool
    transposed: bool


def fill(
    abstract: Model, layout: Layout, readers: Readers, progress: Callable[[int, int], None] | None
) -> Model:
    """Gives a model of shapes its weights. Checks every tensor's header before it loads any."""
    graph, state = nnx.split(abstract)
    leaves, structure = jax.tree.flatten_with_path(state)
    sources = [_stored(layout, path, leaf.shape) for path, leaf in leaves]
    tensors = {name: (file, name) for name, file in readers.items() if not layout.ignored(name)}
    if not any(layout.prefix in name for name in tensors):
        tensors = {layout.prefix * (name != HEAD) + name: own for name, own in tensors.items()}
    for alias in layout.tied[1:]:
        _tie(tensors, layout.tied[0], alias)
    _check(sources, tensors)

    arrays, done = [], 0
    total = sum(math.prod(leaf.shape) for _, leaf in leaves)
    for source, (_, leaf) in zip(sources, leaves, strict=True):
        parts = [read_tensor(*tensors[name]) for name in source.names]
        stored = np.stack(parts) if source.stacked else parts[0]
        # Waiting keeps one unconverted tensor in memory at a time.
        array, finite = _convert(stored, source.transposed, leaf.dtype)
        if not finite:
            raise _not_finite(source, array, parts)
        arrays.append(array)
        done += stored.size
        if progress is not None:
            progress(done, total)
    return nnx.merge(graph, jax.tree.unflatten(structure, arrays))


def _stored(layout: Layout, path: jax.tree_util.KeyPath, shape: tuple[int, ...]) -> _Stored:
    *modules, parameter = (str(key.key) for key in path if isinstance(key, jax.tree_util.DictKey))
    stored = "weight" if parameter in ("kernel", "scale", "embedding") else parameter
    name = f"{layout.module_name(tuple(modules))}.{stored}"
    stacked = "{}" in name
    names = tuple(map(name.format, range(shape[0]))) if stacked else (name,)
    shape = shape[stacked:]
    transposed = parameter == "kernel"
    return _Stored(names, shape[::-1] if transposed else shape, stacked, transposed)


def _tie(tensors: dict[str, Tensor], name: str, alias: str) -> None:
    """A tied matrix may be stored under either of its names, or under both."""
    other = tensors.pop(alias, None)
    if other is None:
        return
    own = tensors.setdefault(name, other)
    if own is not other and not np.array_equal(read_tensor(*own), read_tensor(*other)):
        fix = "Set tie_word_embeddings to false."
        fix = fix if alias == HEAD else "Separate embeddings are not implemented."
        raise CheckpointError(f"{alias} is tied to {name}, but they differ. {fix}")


def _check(sources: list[_Stored], tensors: Mapping[str, Tensor]) -> None:
    shapes = {name: source.shape for source in sources for name in source.names}
    fix = "Check that config.json and the weights belong together."
    for stored in tensors.values():
        check_dtype(*stored)
    extra = tensors.keys() - shapes.keys()
    if missing := shapes.keys() - tensors.keys():
        instead = f", and instead have {some(extra)}" if extra else ""
        raise CheckpointError(f"The weights lack {some(missing)}{instead}. {fix}")
    if extra:
        raise CheckpointError(f"The model has no place for {some(extra)}. {fix}")
    for name, (reader, stored_name) in tensors.items():
        shape = tuple(reader.get_slice(stored_name).get_shape())
        if shape != shapes[name]:
            raise CheckpointError(f"{name} has shape {shape}, not {shapes[name]}. {fix}")


def _not_finite(source: _Stored, array: jax.Array, parts: list[np.ndarray]) -> CheckpointError:
    index = int(jnp.isfinite(array).reshape(len(parts), -1).all(axis=1).argmin())
    name = source.names[index]
    if np.isfinite(parts[index]).all():
        return CheckpointError(f"{name} has values too large for {array.dtype}. Use a wider dtype.")
    return CheckpointError(
        f"{name} has values that are NaN or infinite. Download it again, or use a checkpoint from "
        "before training diverged."
    )


@functools.partial(jax.jit, static_argnums=(1, 2))
def _convert(stored: jax.Array, transposed: bool, dtype: jnp.dtype) -> tuple[jax.Array, jax.Array]:
    """The parameter, and whether all of it is finite."""
    array = (stored.mT if transposed else stored).astype(dtype)
    return array, jnp.isfinite(array).all()

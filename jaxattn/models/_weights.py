"""Fills a model's parameters from the tensors of a Hugging Face checkpoint."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxattn.models._errors import CheckpointError
from jaxattn.models._tensors import Readers, Tensor, check_dtype, read_tensor, some

HEAD = "lm_head.weight"
Model = TypeVar("Model")
_BATCH_BYTES = 2**30  # Of a stack's layers that are read at once.


class Form(NamedTuple):
    """One way to store a layer's parameter: as these tensors end to end, all of this shape."""

    names: tuple[str, ...]
    shape: tuple[int, ...]
    transposed: bool = False


@dataclasses.dataclass(frozen=True)
class Layout:
    """Where a model's parameters are in a checkpoint.

    Attributes:
        module_name: The checkpoint's name for the module at a path of attributes. In the name of a
            module that is stacked for a scan, `{}` stands for the index of the layer.
        tied: Names under any of which one matrix may be stored. The model's own comes first.
        ignored: Whether a tensor is one that the model has no use for.
        prefix: What begins every name but the head's. A model saved with no head lacks it.
        layers: The indices of the layers in the stack at a path; by default they count from 0.
        forms: The ways to store a parameter, given the plain one. The usual one comes first.
        standard_name: For a checkpoint's tensor, which may lie inside a larger model.
    """

    module_name: Callable[[tuple[str, ...]], str]
    tied: tuple[str, ...] = ()
    ignored: Callable[[str], bool] = lambda _: False
    prefix: str = ""
    layers: Callable[[tuple[str, ...]], Sequence[int] | None] = lambda _: None
    forms: Callable[[Form], list[Form]] = lambda form: [form]
    standard_name: Callable[[str], str] = lambda name: name


def fill(
    abstract: Model, layout: Layout, readers: Readers, progress: Callable[[int, int], None] | None
) -> Model:
    """Gives a model of shapes its weights. Checks every tensor's header before it loads any."""
    graph, state = nnx.split(abstract)
    leaves, structure = jax.tree.flatten_with_path(state)
    tensors = _tensors(layout, readers)
    sources = [_forms(layout, path, leaf.shape, tensors) for path, leaf in leaves]
    _check([form for forms in sources for form in forms], tensors)

    arrays, done = [], 0
    total = sum(math.prod(leaf.shape) for _, leaf in leaves)
    for forms, (_, leaf) in zip(sources, leaves, strict=True):
        arrays.append(_load(forms, leaf, tensors))
        done += math.prod(leaf.shape)
        if progress is not None:
            progress(done, total)
    return nnx.merge(graph, jax.tree.unflatten(structure, arrays))


def _tensors(layout: Layout, readers: Readers) -> dict[str, Tensor]:
    """Those that the model needs, by their standard names."""
    tensors: dict[str, Tensor] = {}
    for stored, file in readers.items():
        if (name := layout.standard_name(stored)) in tensors:
            raise CheckpointError(
                f"The weights have both {tensors[name][1]} and {stored}. Keep one."
            )
        tensors[name] = file, stored
    if not any(layout.prefix in name for name in tensors):
        tensors = {layout.prefix * (name != HEAD) + name: own for name, own in tensors.items()}
    tensors = {name: own for name, own in tensors.items() if not layout.ignored(name)}
    for alias in layout.tied[1:]:
        _tie(tensors, layout.tied[0], alias)
    return tensors


def _forms(
    layout: Layout, path: jax.tree_util.KeyPath, shape: tuple[int, ...], have: Mapping[str, Tensor]
) -> list[Form]:
    """Where a parameter comes from: one form, or one for each layer if it is stacked."""
    *modules, parameter = (str(key.key) for key in path if isinstance(key, jax.tree_util.DictKey))
    stored = "weight" if parameter in ("kernel", "scale", "embedding") else parameter
    names = [f"{layout.module_name(tuple(modules))}.{stored}"]
    if "{}" in names[0]:
        names = [*map(names[0].format, layout.layers(tuple(modules)) or range(shape[0]))]
        shape = shape[1:]
    transposed = parameter == "kernel"
    choices = (
        layout.forms(Form((name,), shape[::-1] if transposed else shape, transposed))
        for name in names
    )
    return [next((x for x in forms if x.names[0] in have), forms[0]) for forms in choices]


def _load(
    forms: list[Form], like: jax.ShapeDtypeStruct, tensors: Mapping[str, Tensor]
) -> jax.Array:
    """A large stack, as of experts, is filled a few layers at a time, so it is never held twice."""
    batch = max(len(forms) * _BATCH_BYTES // (math.prod(like.shape) * like.dtype.itemsize), 1)
    if batch >= len(forms):
        return _read(forms, like.shape, like.dtype, tensors)
    array = jnp.zeros(like.shape, like.dtype)
    for start in range(0, len(forms), batch):
        some_forms = forms[start : start + batch]
        part = _read(some_forms, (len(some_forms), *like.shape[1:]), like.dtype, tensors)
        array = _put(array, part, start)
    return array


def _read(
    forms: list[Form], shape: tuple[int, ...], dtype: jnp.dtype, tensors: Mapping[str, Tensor]
) -> jax.Array:
    parts = {name: read_tensor(*tensors[name]) for form in forms for name in form.names}
    stored = np.stack([*parts.values()]) if len(parts) > 1 else parts[forms[0].names[0]]
    transposed = forms[0].transposed
    stored = stored.reshape((*shape[:-2], *shape[:-3:-1]) if transposed else shape)
    array, finite = _convert(stored, transposed, dtype)
    if not finite:  # Waiting for this keeps one unconverted tensor in memory at a time.
        raise _not_finite(parts, dtype)
    return array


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


def _check(forms: list[Form], tensors: Mapping[str, Tensor]) -> None:
    shapes = {name: form.shape for form in forms for name in form.names}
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


def _not_finite(parts: Mapping[str, np.ndarray], dtype: jnp.dtype) -> CheckpointError:
    name = next(name for name, part in parts.items() if not _convert(part, False, dtype)[1])
    if np.isfinite(parts[name]).all():
        return CheckpointError(f"{name} has values too large for {dtype}. Use a wider dtype.")
    return CheckpointError(
        f"{name} has values that are NaN or infinite. Download it again, or use a checkpoint from "
        "before training diverged."
    )


@functools.partial(jax.jit, static_argnums=(1, 2))
def _convert(stored: jax.Array, transposed: bool, dtype: jnp.dtype) -> tuple[jax.Array, jax.Array]:
    """The parameter, and whether all of it is finite."""
    array = (stored.mT if transposed else stored).astype(dtype)
    return array, jnp.isfinite(array).all()


@functools.partial(jax.jit, donate_argnums=0)
def _put(stack: jax.Array, part: jax.Array, start: int) -> jax.Array:
    return jax.lax.dynamic_update_slice_in_dim(stack, part, start, axis=0)

"""Reads a LoRA adapter as PEFT saves it."""

import math
import os
import re
from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np

from jaxattn.models._errors import CheckpointError
from jaxattn.models._files import ADAPTER_CONFIG, Files
from jaxattn.models._hf_layout import TEXT_MODEL, TOWERS
from jaxattn.models._settings import Settings, T
from jaxattn.models._tensors import Readers, open_tensors, read_tensor, some

_TENSOR = re.compile(r"base_model\.model\.(.+)\.lora_[AB]\.weight")
_INNER = re.compile(rf"(?<=^base_model\.model\.){TEXT_MODEL.pattern}")

_IMPLEMENTED = {
    "peft_type": ("LORA",),
    "task_type": ("CAUSAL_LM",),
    # These leave the model's own weights as they are, which PiSSA, OLoRA and LoftQ do not.
    "init_lora_weights": (True, False, "gaussian", "Gaussian", "eva", "orthogonal", "nora"),
}
_READ = {
    *("r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
}
# Notes, and settings that matter only in training or together with one that is refused.
_WITHOUT_EFFECT = {
    *("auto_mapping", "base_model_name_or_path", "revision", "peft_version", "inference_mode"),
    *("lora_dropout", "eva_config", "runtime_config", "megatron_core", "qalora_group_size"),
    *("fan_in_fan_out", "ensure_weight_tying", "loftq_config"),
    "bias",  # Where the model has biases they are saved, and those tensors are refused.
}


class Update(NamedTuple):
    """What an adapter adds to a projection of `x`: `x @ down.T @ up`, in float32."""

    down: np.ndarray  # [rank, inputs]
    up: np.ndarray  # [rank, outputs], scaled


def read_adapter(
    source: str | os.PathLike[str], projections: Mapping[str, tuple[int, ...]]
) -> dict[str, Update]:
    """The updates to a model whose projections have these names, inputs and outputs."""
    files = Files(source, ADAPTER_CONFIG)
    values = files.read_json(ADAPTER_CONFIG)
    if values is None:
        raise CheckpointError(
            f"{files.source} has no {ADAPTER_CONFIG}. Give a folder that PEFT saved."
        )
    settings = Settings(values, os.path.join(files.source, ADAPTER_CONFIG), subject="an adapter")
    if not settings.has("peft_type"):
        raise settings.invalid("peft_type", '"LORA"')
    settings.require(_IMPLEMENTED)
    # PEFT's variants of LoRA, present and future, are all off when null, false or empty.
    others = values.keys() - _IMPLEMENTED.keys() - _READ - _WITHOUT_EFFECT
    settings.require({key: () for key in sorted(others) if values[key] is not False})

    with open_tensors(files, "adapter_model") as readers:
        # An adapter of a multimodal model names the text model's modules as that one does.
        text = {name: file for name, file in readers.items() if not TOWERS.search(name)}
        inner = next((found[0] for name in text if (found := _INNER.search(name))), "model.")
        own = {inner + name.removeprefix("model."): name for name in projections}
        return {
            own[name]: _update(settings, text, name, *projections[own[name]])
            for name in _modules(settings, text, own, files.source)
        }


def _modules(
    settings: Settings, readers: Readers, projections: Collection[str], source: str
) -> list[str]:
    """The projections that are adapted, on which the config and the tensors must agree."""
    found = {name: match[1] if (match := _TENSOR.fullmatch(name)) else None for name in readers}
    if extra := [name for name, module in found.items() if module not in projections]:
        raise CheckpointError(
            f"The model has no place for {some(extra)} of {source}. Use an adapter that was "
            "trained on this model, and only on the projections of its attention and MLP. "
            "Experts, routers, indexers and kv_b_proj take none."
        )
    targets = [name for name in projections if _is_target(settings, name)]
    needed = {_tensor_name(name, half) for name in targets for half in "AB"}
    fix = f"Check that {ADAPTER_CONFIG}, the adapter's weights and the model belong together."
    if missing := needed - readers.keys():
        raise CheckpointError(f"{source} lacks {some(missing)}. {fix}")
    if unused := readers.keys() - needed:
        raise CheckpointError(f"{source} has {some(unused)}, outside its target_modules. {fix}")
    if not targets:
        raise settings.invalid("target_modules", "some of the model's projections")
    return targets


def _tensor_name(module: str, half: str) -> str:
    return f"base_model.model.{module}.lora_{half}.weight"


def _is_target(settings: Settings, module: str) -> bool:
    targets = settings.get("target_modules", [])
    if _selects(settings, "exclude_modules", module):
        return False
    if targets == "all-linear":
        return True
    if not _selects(settings, "target_modules", module):
        return False
    layers = _list(settings, "layers_to_transform", int, "a layer's index or a list of them")
    # A pattern or a full name overrides the choice of layers.
    if not layers or isinstance(targets, str) or module in targets:
        return True
    lists = ["layers"]
    if settings.get("layers_pattern"):
        lists = _list(settings, "layers_pattern", str, "a name or a list of them")
    return any(
        _matches(settings, "layers_pattern", rf"(.*\.)?{name}\.{layer}\..*", module)
        for name in lists
        for layer in layers
    )


def _selects(settings: Settings, key: str, module: str) -> bool:
    """A string is a pattern for the whole name, and a list holds endings."""
    names = _list(settings, key, str, "a pattern or a list of names")
    if isinstance(settings.get(key), str):
        return _matches(settings, key, names[0], module)
    return any(f".{module}".endswith(f".{name}") for name in names)


def _list(settings: Settings, key: str, kind: type[T], expected: str) -> list[T]:
    value = settings.get(key, [])
    items = value if isinstance(value, list) else [value]
    if any(type(item) is not kind for item in items):
        raise settings.invalid(key, expected)
    return items


def _matches(settings: Settings, key: str, pattern: str, module: str) -> bool:
    try:
        return re.fullmatch(pattern, module) is not None
    except re.error as error:
        raise settings.invalid(key, f"made of regular expressions ({error.msg})") from error


def _own_setting(settings: Settings, key: str, overrides: str, module: str) -> tuple[Settings, str]:
    """Where a module's setting is: at the first pattern in `overrides` that fits, or at `key`."""
    patterns = settings.section(overrides)
    for pattern in patterns.values:
        if _matches(settings, overrides, rf"(.*\.)?({pattern})", module):
            return patterns, pattern
    return settings.with_defaults({key: 8}), key


def _update(settings: Settings, readers: Readers, module: str, inputs: int, outputs: int) -> Update:
    rank = Settings.count(*_own_setting(settings, "r", "rank_pattern", module))
    alpha = Settings.number(
        *_own_setting(settings, "lora_alpha", "alpha_pattern", module), zero=True
    )
    halves = []
    for half, shape in ("A", (rank, inputs)), ("B", (outputs, rank)):
        name = _tensor_name(module, half)
        halves.append(read_tensor(readers[name], name).astype(np.float32))
        if halves[-1].shape != shape:
            raise CheckpointError(
                f"{name} has shape {halves[-1].shape}, not {shape}. Check that the adapter was "
                f"trained on this model, and that {settings.file} gives its rank."
            )
    scaling = alpha / (math.sqrt(rank) if settings.flag("use_rslora") else rank)
    return Update(halves[0], halves[1].T * scaling)

"""Reads Hugging Face's config.json and generation_config.json, with transformers' defaults."""

import json
import math
from collections.abc import Mapping
from typing import Any

from jaxattn.models._config import LlamaConfig
from jaxattn.models._errors import CheckpointError
from jaxattn.nn import LinearScaling, Llama3Scaling, Rope

Settings = Mapping[str, Any]

# Settings that change what a model computes, with the values that are implemented besides null.
_IMPLEMENTED: dict[str, tuple[Any, ...]] = {
    "model_type": ("llama",),
    "architectures": (["LlamaForCausalLM"], ["LLaMAForCausalLM"]),
    "hidden_act": ("silu", "swish"),
    "is_causal": (True,),
    "rope_interleaved": (False,),
    "partial_rotary_factor": (1,),
    "sliding_window": (),
    "attention_chunk_size": (),
    "per_layer_config": (),
    "quantization_config": (),
    "quantization": (),
    "auto_map": (),
}
_ROPE_KEYS = {
    "default": set(),
    "linear": {"factor"},
    "llama3": {"factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"},
}


def parse_config(settings: Settings) -> LlamaConfig:
    """The model that a config.json describes. Refuses whatever is not implemented."""
    if settings.get("model_type") is None:
        raise CheckpointError('config.json has no model_type. For a Llama, set it to "llama".')
    for key, implemented in _IMPLEMENTED.items():
        if settings.get(key) not in (None, {}, *implemented):
            raise _not_implemented(key, settings[key], implemented[:1])
    for kind in _read(settings, "layer_types", list, "a list", []):
        if kind != "full_attention":
            raise _not_implemented("layer_types", kind, ("full_attention",))

    features = _count(settings, "hidden_size", 4096)
    heads = _count(settings, "num_attention_heads", 32)
    kv_heads = _count(settings, "num_key_value_heads", heads)
    head_dim = _count(settings, "head_dim", features // heads)
    max_positions = _count(settings, "max_position_embeddings", 2048)
    if heads % kv_heads:
        raise _invalid("num_key_value_heads", kv_heads, f"a divisor of num_attention_heads={heads}")
    if head_dim % 2:
        raise _invalid("head_dim", head_dim, "even")
    return LlamaConfig(
        vocab_size=_count(settings, "vocab_size", 32_000),
        features=features,
        mlp_features=_count(settings, "intermediate_size", 11_008),
        layers=_count(settings, "num_hidden_layers", 32),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        max_positions=max_positions,
        rope=_parse_rope(settings, max_positions),
        norm_eps=_number(settings, "rms_norm_eps", 1e-6),
        attention_bias=_flag(settings, "attention_bias"),
        mlp_bias=_flag(settings, "mlp_bias"),
        tie_embeddings=_flag(settings, "tie_word_embeddings"),
    )


def parse_end_tokens(settings: Settings, generation: Settings) -> frozenset[int]:
    """The ids that end a text: those of generation_config.json, or else of config.json."""
    file, value = "generation_config.json", generation.get("eos_token_id")
    if value is None:
        file, value = "config.json", settings.get("eos_token_id", 2)
    ids = [] if value is None else value if isinstance(value, list) else [value]
    if any(type(token) not in (int, float) or token % 1 for token in ids):
        raise _invalid("eos_token_id", value, "a token id or a list of them", file)
    return frozenset(map(int, ids))


def _parse_rope(settings: Settings, max_positions: int) -> Rope:
    # transformers 4 writes rope_theta and rope_scaling, and 5 puts both in rope_parameters.
    name = "rope_scaling" if settings.get("rope_scaling") else "rope_parameters"
    rope = _read(settings, name, dict, "an object", {})
    kind = rope.get("rope_type", rope.get("type", "default"))
    if not isinstance(kind, str) or kind not in _ROPE_KEYS:
        raise _not_implemented(f"{name}.rope_type", kind, tuple(_ROPE_KEYS))
    for key in rope.keys() - _ROPE_KEYS[kind] - {"rope_type", "type", "rope_theta"}:
        if (key, rope[key]) != ("partial_rotary_factor", 1):
            raise _not_implemented(f"{name}.{key}", rope[key], ())

    theta = _number(rope, "rope_theta", _number(settings, "rope_theta", 10_000.0))
    if kind == "default":
        return Rope(theta)
    factor = _number(rope, "factor")
    if kind == "linear":
        return Rope(theta, LinearScaling(factor))
    low, high = _number(rope, "low_freq_factor"), _number(rope, "high_freq_factor")
    if high <= low:
        raise _invalid("high_freq_factor", high, f"above low_freq_factor={low}")
    key = "original_max_position_embeddings"
    original = _count(settings, key, _count(rope, key, max_positions))
    return Rope(theta, Llama3Scaling(factor, low, high, original))


def _read(settings: Settings, key: str, kind: type, expected: str, default: Any) -> Any:
    value = default if settings.get(key) is None else settings[key]
    if type(value) is not kind:
        raise _invalid(key, value, expected)
    return value


def _flag(settings: Settings, key: str) -> bool:
    return _read(settings, key, bool, "true or false", False)


def _number(settings: Settings, key: str, default: float | None = None) -> float:
    value: Any = default if settings.get(key) is None else settings[key]
    if type(value) not in (int, float) or not 0 < value < math.inf:
        raise _invalid(key, value, "a positive number")
    return value


def _count(settings: Settings, key: str, default: int) -> int:
    value = _number(settings, key, default)
    if value != int(value):
        raise _invalid(key, value, "a whole number")
    return int(value)


def _invalid(key: str, value: Any, expected: str, file: str = "config.json") -> CheckpointError:
    return CheckpointError(f"{file} has {key}={json.dumps(value)}, but it must be {expected}.")


def _not_implemented(key: str, value: Any, implemented: tuple[Any, ...]) -> CheckpointError:
    fix = f"with {' or '.join(map(json.dumps, implemented))}" if implemented else "without it"
    return CheckpointError(
        f"config.json has {key}={json.dumps(value)}, which is not implemented. Use a model {fix}."
    )

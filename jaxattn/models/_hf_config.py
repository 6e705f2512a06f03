"""What the families' config.json files have in common."""

import dataclasses
from collections.abc import Callable, Collection
from typing import Any

from jaxattn.models._activations import HF_ACTIVATIONS
from jaxattn.models._config import DecoderConfig
from jaxattn.models._hf_rope import parse_rope
from jaxattn.models._routers import Routing
from jaxattn.models._settings import MAX_LAYERS, Settings
from jaxattn.nn import LinearScaling, YarnScaling

FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"
_OLD_NAMES = {"attention": FULL, "mamba": LINEAR, "deepseek_sparse_attention": "indexed_attention"}

# Settings that change what a model computes, with the values that are implemented besides null.
_IMPLEMENTED: dict[str, tuple[object, ...]] = {
    "is_causal": (True,),
    "use_bidirectional_attention": (False,),
    "rope_interleaved": (False,),
    "use_mrope": (False,),
    "partial_rotary_factor": (1,),
    "attention_chunk_size": (),
    "dual_chunk_attention_config": (),
    "interleaved_sliding_window": (),
    "sliding_window_pattern": (),
    "num_kv_shared_layers": (0,),
    "per_layer_config": (),
}


def decoder_config(
    settings: Settings,
    *,
    slides: Callable[[int], bool] = lambda _: False,
    kinds: list[str] | None = None,
    activation: tuple[str, str] = ("hidden_act", "silu"),
    reads: Collection[str] = (),
    **options: Any,
) -> DecoderConfig:
    """Reads the sizes, and refuses what no family implements.

    Args:
        slides: Whether a layer has the window, when there is no `layer_types`.
        kinds: In place of that, from `layer_types`.
        activation: The key that names the activation, and its default.
        reads: Keys that this family implements, and others do not.
        options: Fields of the config, which replace what would be read for them.
    """
    settings.require({key: values for key, values in _IMPLEMENTED.items() if key not in reads})
    function = settings.read(activation[0], str, "a name", activation[1])
    if function not in HF_ACTIVATIONS:
        raise settings.not_implemented(activation[0], tuple(HF_ACTIVATIONS))
    features, heads = settings.count("hidden_size"), settings.count("num_attention_heads")
    layers = layer_count(settings)
    settings = settings.with_defaults({"head_dim": features // heads, "rms_norm_eps": 1e-6})
    kv_heads, head_dim = head_sizes(settings, heads, heads, features // heads)
    max_positions = settings.length("max_position_embeddings")
    rope = options.pop("rope") if "rope" in options else parse_rope(settings, max_positions)
    scaling = rope and rope.scaling
    if isinstance(scaling, YarnScaling):
        # Qwen's users turn YaRN on by hand, and leave max_position_embeddings as it was.
        max_positions = max(max_positions, int(scaling.factor * scaling.original_max_positions))
    elif isinstance(scaling, LinearScaling):
        max_positions = int(max(scaling.factor, 1) * max_positions)
    kinds = kinds or layer_types(
        settings, (FULL, SLIDING), lambda i: SLIDING if slides(i) else FULL
    )
    read: dict[str, Any] = dict(
        vocab_size=settings.count("vocab_size"),
        features=features,
        mlp_features=settings.count("intermediate_size"),
        layers=layers,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        max_positions=max_positions,
        windows=_windows(settings, kinds),
        rope=rope,
        activation=HF_ACTIVATIONS[function],
        norm_eps=settings.number("rms_norm_eps"),
        tie_embeddings=settings.flag("tie_word_embeddings"),
    )
    return DecoderConfig(**read | options)


def layer_count(settings: Settings) -> int:
    return settings.count("num_hidden_layers", most=MAX_LAYERS)


def head_sizes(settings: Settings, heads: int, kv_heads: int, head_dim: int) -> tuple[int, int]:
    """The number of KV heads and their size, given the defaults of both."""
    kv_heads = settings.count("num_key_value_heads", kv_heads)
    head_dim = settings.count("head_dim", head_dim)
    if heads % kv_heads:
        raise settings.invalid("num_key_value_heads", f"a divisor of num_attention_heads={heads}")
    if head_dim % 2:
        raise settings.invalid("head_dim", "even")
    return kv_heads, head_dim


def attention_biases(settings: Settings) -> dict[str, Any]:
    return dict.fromkeys(("qkv_bias", "out_bias"), settings.flag("attention_bias"))


def layer_types(
    settings: Settings,
    implemented: tuple[str, ...],
    default: Callable[[int], str],
    key: str = "layer_types",
) -> list[str]:
    """Each layer's type: from the list at `key`, or else `default(index)`."""
    layers = layer_count(settings)
    if not settings.has(key):
        return [*map(default, range(layers))]
    kinds: list[Any] = []
    for given in settings.read(key, list, "a list"):
        kinds.append(_OLD_NAMES.get(str(given), given))
        if kinds[-1] not in implemented:
            raise dataclasses.replace(settings, values={key: given}).not_implemented(
                key, implemented
            )
    if len(kinds) != layers:
        raise settings.invalid(key, f"a list of num_hidden_layers={layers}")
    return kinds


def routing(
    settings: Settings, experts: str, top_k: str = "num_experts_per_tok", **options: Any
) -> Routing:
    """From the keys for the number of experts, and for how many of them a token runs."""
    count = settings.count(experts)
    if settings.count(top_k) > count:
        raise settings.invalid(top_k, f"at most {experts}={count}")
    return Routing(experts=count, top_k=settings.count(top_k), **options)


def _windows(settings: Settings, kinds: list[str]) -> tuple[int | None, ...] | None:
    if SLIDING not in kinds:
        return None
    if not settings.has("sliding_window"):
        raise settings.invalid("sliding_window", f'a number, since some layers are "{SLIDING}"')
    window = settings.length("sliding_window")
    return tuple(window if kind == SLIDING else None for kind in kinds)

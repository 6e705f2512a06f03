"""How Hugging Face checkpoints describe a `Decoder`: their settings, and their tensors' names."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from jaxattn.models._activations import HF_ACTIVATIONS
from jaxattn.models._architecture import Architecture
from jaxattn.models._config import DecoderConfig
from jaxattn.models._decoder import Decoder
from jaxattn.models._hf_rope import parse_rope
from jaxattn.models._settings import MAX_LAYERS, Settings
from jaxattn.models._weights import HEAD, Layout
from jaxattn.nn import LinearScaling, YarnScaling

_FULL, _SLIDING = "full_attention", "sliding_attention"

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
}

# What transformers takes for a key that is absent: first for Llama, then where the others differ.
_LLAMA = {
    "vocab_size": 32_000,
    "hidden_size": 4096,
    "intermediate_size": 11_008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "max_position_embeddings": 2048,
    "eos_token_id": 2,
}
_MISTRAL = _LLAMA | {
    "intermediate_size": 14_336,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131_072,
    "sliding_window": 4096,
}
_QWEN2 = _LLAMA | {
    "vocab_size": 151_936,
    "intermediate_size": 22_016,
    "num_key_value_heads": 32,
    "max_position_embeddings": 32_768,
    "sliding_window": 4096,
    "max_window_layers": 28,
    "eos_token_id": None,
}
_QWEN3 = _QWEN2 | {"head_dim": 128}
_GEMMA2 = {
    "vocab_size": 256_000,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": True,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "attn_logit_softcapping": 50.0,
    "final_logit_softcapping": 30.0,
    "eos_token_id": 1,
}


def _llama(settings: Settings) -> DecoderConfig:
    if settings.flag("use_sliding_window", True):  # A converted Qwen keeps its unused window.
        settings.require({"sliding_window": ()})
    if _SLIDING in settings.read("layer_types", list, "a list", []):
        raise settings.invalid("layer_types", f'all "{_FULL}": a Llama has no "{_SLIDING}"')
    bias = settings.flag("attention_bias")
    return _config(settings, qkv_bias=bias, out_bias=bias, mlp_bias=settings.flag("mlp_bias"))


def _mistral(settings: Settings) -> DecoderConfig:
    """Ministral too, which is what transformers takes a Mistral with `layer_types` for."""
    return _config(settings, slides=lambda _: settings.has("sliding_window"))


def _qwen(settings: Settings, **options: Any) -> DecoderConfig:
    used = settings.flag("use_sliding_window") and settings.has("sliding_window")
    if not used and _SLIDING in settings.read("layer_types", list, "a list", []):
        raise settings.invalid(
            "layer_types", f'all "{_FULL}" unless use_sliding_window and sliding_window are set'
        )
    return _config(
        settings,
        slides=lambda layer: used and layer >= settings.count("max_window_layers", zero=True),
        **options,
    )


def _qwen3(settings: Settings) -> DecoderConfig:
    bias = settings.flag("attention_bias")
    return _qwen(settings, qkv_bias=bias, out_bias=bias, qk_norm=True)


def _gemma2(settings: Settings) -> DecoderConfig:
    bias = settings.flag("attention_bias")
    soft_cap, logit_soft_cap = (
        float(settings.number(key)) if settings.has(key) else None
        for key in ("attn_logit_softcapping", "final_logit_softcapping")
    )
    return _config(
        settings,
        slides=lambda layer: layer % 2 == 0,
        activation=("hidden_activation", "gelu_pytorch_tanh"),
        qkv_bias=bias,
        out_bias=bias,
        scale=settings.number("query_pre_attn_scalar") ** -0.5,
        soft_cap=soft_cap,
        logit_soft_cap=logit_soft_cap,
        embedding_scale=settings.count("hidden_size") ** 0.5,
        zero_centered_norms=True,
        output_norms=True,
    )


def _config(
    settings: Settings,
    *,
    slides: Callable[[int], bool] = lambda _: False,
    activation: tuple[str, str] = ("hidden_act", "silu"),
    **options: Any,
) -> DecoderConfig:
    """What the families share.

    Args:
        slides: Whether a layer has the window, when there is no `layer_types`.
        activation: The key that names the activation, and its default.
    """
    settings.require(_IMPLEMENTED)
    function = settings.read(activation[0], str, "a name", activation[1])
    if function not in HF_ACTIVATIONS:
        raise settings.not_implemented(activation[0], tuple(HF_ACTIVATIONS))
    features, heads = settings.count("hidden_size"), settings.count("num_attention_heads")
    layers = settings.count("num_hidden_layers", most=MAX_LAYERS)
    settings = settings.with_defaults({"head_dim": features // heads, "rms_norm_eps": 1e-6})
    kv_heads = settings.count("num_key_value_heads", heads)
    head_dim = settings.count("head_dim", features // heads)
    if heads % kv_heads:
        raise settings.invalid("num_key_value_heads", f"a divisor of num_attention_heads={heads}")
    if head_dim % 2:
        raise settings.invalid("head_dim", "even")
    max_positions = settings.length("max_position_embeddings")
    rope = parse_rope(settings, max_positions)
    if isinstance(rope.scaling, YarnScaling):
        # Qwen's users turn YaRN on by hand, and leave max_position_embeddings as it was.
        stretched = int(rope.scaling.factor * rope.scaling.original_max_positions)
        max_positions = max(max_positions, stretched)
    elif isinstance(rope.scaling, LinearScaling):
        max_positions = int(max(rope.scaling.factor, 1) * max_positions)
    return DecoderConfig(
        vocab_size=settings.count("vocab_size"),
        features=features,
        mlp_features=settings.count("intermediate_size"),
        layers=layers,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        max_positions=max_positions,
        windows=_windows(settings, layers, slides),
        rope=rope,
        activation=HF_ACTIVATIONS[function],
        norm_eps=settings.number("rms_norm_eps"),
        tie_embeddings=settings.flag("tie_word_embeddings"),
        **options,
    )


def _windows(
    settings: Settings, layers: int, slides: Callable[[int], bool]
) -> tuple[int | None, ...] | None:
    if settings.has("layer_types"):
        kinds = settings.read("layer_types", list, "a list")
        for kind in kinds:
            one = dataclasses.replace(settings, values={"layer_types": kind})
            if kind not in (_FULL, _SLIDING):
                raise one.not_implemented("layer_types", (_FULL, _SLIDING))
        if len(kinds) != layers:
            raise settings.invalid("layer_types", f"a list of num_hidden_layers={layers}")
    else:
        kinds = [_SLIDING if slides(layer) else _FULL for layer in range(layers)]
    if _SLIDING not in kinds:
        return None
    if not settings.has("sliding_window"):
        raise settings.invalid("sliding_window", f'a number, since some layers are "{_SLIDING}"')
    window = settings.length("sliding_window")
    return tuple(window if kind == _SLIDING else None for kind in kinds)


def layout(model: Decoder) -> Layout:
    def module_name(path: tuple[str, ...]) -> str:
        if model.scan_layers and path[0] == "layers":
            path = ("layers", "{}", *path[1:])
        return ".".join(path if path[0] == "lm_head" else ("model", *path))

    tied = ("model.embed_tokens.weight", HEAD) if model.config.tie_embeddings else ()
    # Old checkpoints store RoPE's frequencies, which the config determines.
    return Layout(module_name, tied, lambda name: name.endswith(".inv_freq"), prefix="model.")


_decoder = functools.partial(Architecture, build=Decoder, layout=layout)
_MISTRALS = ("MistralForCausalLM", "MinistralForCausalLM")

DECODERS = {
    "llama": _decoder(("LlamaForCausalLM", "LLaMAForCausalLM"), _LLAMA, _llama),
    "mistral": _decoder(_MISTRALS, _MISTRAL, _mistral),
    "ministral": _decoder(_MISTRALS[::-1], _MISTRAL, _mistral),
    "qwen2": _decoder(("Qwen2ForCausalLM",), _QWEN2, functools.partial(_qwen, qkv_bias=True)),
    "qwen3": _decoder(("Qwen3ForCausalLM",), _QWEN3, _qwen3),
    "gemma2": _decoder(("Gemma2ForCausalLM",), _GEMMA2, _gemma2),
}

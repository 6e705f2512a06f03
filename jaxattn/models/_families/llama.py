"""Llama, and the families that differ from it by a few options."""

import functools
from typing import Any

from jaxattn.models._config import DecoderConfig
from jaxattn.models._hf_config import FULL, SLIDING, attention_biases, decoder_config
from jaxattn.models._hf_layout import family
from jaxattn.models._settings import Settings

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


def _llama(settings: Settings) -> DecoderConfig:
    if settings.flag("use_sliding_window", True):  # A converted Qwen keeps its unused window.
        settings.require({"sliding_window": ()})
    if SLIDING in settings.read("layer_types", list, "a list", []):
        raise settings.invalid("layer_types", f'all "{FULL}": a Llama has no "{SLIDING}"')
    return decoder_config(
        settings, **attention_biases(settings), mlp_bias=settings.flag("mlp_bias")
    )


def _mistral(settings: Settings) -> DecoderConfig:
    """Ministral too, which is what transformers takes a Mistral with `layer_types` for."""
    return decoder_config(settings, slides=lambda _: settings.has("sliding_window"))


def _qwen(settings: Settings, **options: Any) -> DecoderConfig:
    used = settings.flag("use_sliding_window") and settings.has("sliding_window")
    if not used and SLIDING in settings.read("layer_types", list, "a list", []):
        raise settings.invalid(
            "layer_types", f'all "{FULL}" unless use_sliding_window and sliding_window are set'
        )
    return decoder_config(
        settings,
        slides=lambda layer: used and layer >= settings.count("max_window_layers", zero=True),
        **options,
    )


def _qwen3(settings: Settings) -> DecoderConfig:
    return _qwen(settings, **attention_biases(settings), qk_norm=True)


_MISTRALS = ("MistralForCausalLM", "MinistralForCausalLM")

FAMILIES = {
    "llama": family(("LlamaForCausalLM", "LLaMAForCausalLM"), _LLAMA, _llama),
    "mistral": family(_MISTRALS, _MISTRAL, _mistral),
    "ministral": family(_MISTRALS[::-1], _MISTRAL, _mistral),
    "qwen2": family(("Qwen2ForCausalLM",), _QWEN2, functools.partial(_qwen, qkv_bias=True)),
    "qwen3": family(("Qwen3ForCausalLM",), _QWEN3, _qwen3),
}

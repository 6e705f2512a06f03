"""Gemma 2, 3 and 4."""

import dataclasses
from typing import Any

from jaxattn.models._config import DecoderConfig, Storage
from jaxattn.models._hf_config import (
    FULL,
    SLIDING,
    attention_biases,
    decoder_config,
    head_sizes,
    layer_types,
    routing,
)
from jaxattn.models._hf_layout import family
from jaxattn.models._hf_rope import parse_rope_of
from jaxattn.models._mixers import SelfAttention
from jaxattn.models._mlps import MLP, Dense, NormedMixture
from jaxattn.models._settings import Settings

# What transformers takes for a key that is absent.
_GEMMA = {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131_072,
    "tie_word_embeddings": True,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "eos_token_id": 1,
}
_GEMMA2 = _GEMMA | {
    "vocab_size": 256_000,
    "max_position_embeddings": 8192,
    "attn_logit_softcapping": 50.0,
    "final_logit_softcapping": 30.0,
}
_GEMMA3 = _GEMMA | {"vocab_size": 262_208, "rope_theta": 1e6, "rope_local_base_freq": 1e4}
_GEMMA4 = _GEMMA | {
    "vocab_size": 262_144,
    "num_hidden_layers": 30,
    "sliding_window": 512,
    "global_head_dim": 512,
    "vocab_size_per_layer_input": 262_144,
    "hidden_size_per_layer_input": 256,
}
_GEMMA4_ROPES = {
    SLIDING: {"rope_theta": 1e4},
    FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}
_GEMMA4_NAMES = {
    "layer_inputs.embed": "embed_tokens_per_layer",
    "layer_inputs.projection": "per_layer_model_projection",
    "layer_inputs.norm": "per_layer_projection_norm",
    "own_input.gate": "per_layer_input_gate",
    "own_input.projection": "per_layer_projection",
    "own_input.norm": "post_per_layer_input_norm",
    "mlp.shared_experts": "mlp",
    "mlp.experts": "experts",
    "mlp.router": "router.proj",
    "mlp.router_norm.weight": "router.scale",
    "mlp.expert_scales": "router.per_expert_scale",
    "mlp.experts_norm": "pre_feedforward_layernorm_2",
    "mlp.shared_output_norm": "post_feedforward_layernorm_1",
    "mlp.experts_output_norm": "post_feedforward_layernorm_2",
}


def _gemma(settings: Settings, **options: Any) -> DecoderConfig:
    return decoder_config(
        settings,
        activation=("hidden_activation", "gelu_pytorch_tanh"),
        logit_soft_cap=settings.optional_number("final_logit_softcapping"),
        embedding_scale=settings.count("hidden_size") ** 0.5,
        output_norms=True,
        **attention_biases(settings),
        **options,
    )


def _gemma2(settings: Settings) -> DecoderConfig:
    return _gemma(
        settings,
        slides=lambda layer: layer % 2 == 0,
        scale=settings.number("query_pre_attn_scalar") ** -0.5,
        soft_cap=settings.optional_number("attn_logit_softcapping"),
        zero_centered_norms=True,
    )


def _every(settings: Settings, period: int) -> list[str]:
    return layer_types(settings, (FULL, SLIDING), lambda i: SLIDING if (i + 1) % period else FULL)


def _gemma3(settings: Settings) -> DecoderConfig:
    settings.warn_if_set("attn_logit_softcapping", "transformers leaves it out of Gemma 3 too.")
    kinds = _every(settings, settings.count("sliding_window_pattern", 6))
    # transformers 4 writes rope_scaling, which is for the global layers.
    by_type = settings.section("rope_parameters")
    scaled = {**by_type.section(FULL).values, **settings.section("rope_scaling").values}
    values = {**settings.values, "rope_parameters": {**by_type.values, FULL: scaled}}
    longest = settings.length("max_position_embeddings")
    ropes = {
        kind: parse_rope_of(kind, dataclasses.replace(settings, values=values), theta, longest)
        for kind, theta in [
            (SLIDING, settings.number("rope_local_base_freq")),
            (FULL, settings.number("rope_theta")),
        ]
    }
    return _gemma(
        settings,
        kinds=kinds,
        reads=["sliding_window_pattern"],
        rope=None,
        blocks=[(SelfAttention(rope=ropes[kind]), Dense()) for kind in kinds],
        scale=settings.number("query_pre_attn_scalar") ** -0.5,
        qk_norm=True,
        zero_centered_norms=True,
        zero_centered_qk_norms=True,
    )


def _gemma4(settings: Settings) -> DecoderConfig:
    # With "vision", only an image's tokens see ahead.
    settings.require({"use_bidirectional_attention": (False, "vision"), "rope_scaling": ()})
    kinds = [*_every(settings, 6)[:-1], FULL]  # transformers makes the last layer a global one.
    features = settings.count("hidden_size_per_layer_input", 0, zero=True)
    rows = settings.count("vocab_size_per_layer_input") if features else None
    if rows and rows < settings.count("vocab_size"):
        raise settings.invalid("vocab_size_per_layer_input", "at least vocab_size")
    config = _gemma(
        settings,
        kinds=kinds,
        reads=["use_bidirectional_attention", "num_kv_shared_layers", "per_layer_config"],
        rope=None,
        scale=1.0,
        qk_norm=True,
        layer_scalars=True,
        layer_input_features=features,
        layer_input_vocab_size=rows,
        storage=Storage(tuple(_GEMMA4_NAMES.items())),
    )
    mixers = _gemma4_attention(settings, config, kinds)
    doubled = settings.flag("use_double_wide_mlp")
    widths = (config.mlp_features * (2 if doubled and x.reads is not None else 1) for x in mixers)
    mlps = (_gemma4_mlp(settings, Dense(width)) for width in widths)
    return dataclasses.replace(config, blocks=tuple(zip(mixers, mlps, strict=True)))


def _gemma4_attention(
    settings: Settings, config: DecoderConfig, kinds: list[str]
) -> list[SelfAttention]:
    """The last layers may each read the keys and values of the last one before them of its type."""
    own = kinds[: max(len(kinds) - settings.count("num_kv_shared_layers", 0, zero=True), 0)]
    if set(own) != set(kinds):
        raise settings.invalid("num_kv_shared_layers", "few enough to leave a layer of each type")
    if not settings.has("rope_parameters"):
        settings = dataclasses.replace(
            settings, values={**settings.values, "rope_parameters": _GEMMA4_ROPES}
        )
    alike, last = settings.flag("attention_k_eq_v"), {kind: i for i, kind in enumerate(own)}
    sizes, mixers = _gemma4_sizes(settings, config, kinds), []
    for layer, kind in enumerate(kinds):
        if sizes[layer] != sizes[last[kind]]:
            raise settings.invalid("per_layer_config", f'the same for every layer of "{kind}"')
        mixers.append(
            SelfAttention(
                kv_heads=sizes[layer][0],
                head_dim=sizes[layer][1],
                rope=parse_rope_of(kind, settings, None, config.max_positions),
                value_norm=True,
                keys_as_values=alike and kind == FULL,
                reads=None if layer < len(own) else last[kind],
            )
        )
    return mixers


def _gemma4_sizes(
    settings: Settings, config: DecoderConfig, kinds: list[str]
) -> list[tuple[int, int]]:
    """Each layer's KV heads and their size. transformers saves them as `per_layer_config`."""
    usual = config.kv_heads, config.head_dim
    if "per_layer_config" not in settings.values:
        keys = {"head_dim": "global_head_dim"}
        if settings.flag("attention_k_eq_v"):
            keys["num_key_value_heads"] = "num_global_key_value_heads"
        wide = head_sizes(settings.renamed(**keys), config.heads, *usual)
        return [wide if kind == FULL else usual for kind in kinds]
    by_layer, sizes = settings.section("per_layer_config"), [usual] * len(kinds)
    for key in by_layer.values:
        if not key.isdecimal() or int(key) >= len(kinds):
            raise by_layer.invalid(key, "under the number of a layer")
        own = by_layer.section(key)
        for other in sorted(own.values.keys() - {"head_dim", "num_key_value_heads"}):
            raise own.not_implemented(other)
        sizes[int(key)] = head_sizes(own, config.heads, *usual)
    return sizes


def _gemma4_mlp(settings: Settings, dense: Dense) -> MLP:
    if not settings.flag("enable_moe_block"):
        return dense
    return NormedMixture(
        routing=routing(settings, "num_experts", "top_k_experts"),
        width=settings.count("moe_intermediate_size"),
        shared=dense,
    )


FAMILIES = {
    "gemma2": family(("Gemma2ForCausalLM",), _GEMMA2, _gemma2),
    "gemma3_text": family(("Gemma3ForCausalLM",), _GEMMA3, _gemma3),
    "gemma4_text": family(("Gemma4ForCausalLM",), _GEMMA4, _gemma4),
}

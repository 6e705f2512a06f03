"""Qwen3.5, Granite 4 and LFM2, in which most layers are recurrent."""

import dataclasses
import math

from jaxattn.models._config import DecoderConfig, Storage
from jaxattn.models._hf_config import (
    FULL,
    LINEAR,
    attention_biases,
    decoder_config,
    layer_types,
    routing,
)
from jaxattn.models._hf_layout import family
from jaxattn.models._hf_rope import parse_partial_rope
from jaxattn.models._mixers import Convolution, DeltaRule, Mamba, SelfAttention
from jaxattn.models._mlps import MLP, Dense, Mixture
from jaxattn.models._settings import Settings

# What transformers takes for a key that is absent.
_QWEN3_5 = {
    "vocab_size": 248_320,
    "hidden_size": 4096,
    "intermediate_size": 12_288,
    "num_hidden_layers": 32,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 32_768,
    "partial_rotary_factor": 0.25,
    "full_attention_interval": 4,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "eos_token_id": None,
}
_GRANITE = {
    "vocab_size": 32_000,
    "hidden_size": 4096,
    "intermediate_size": 11_008,
    "shared_intermediate_size": 1024,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "max_position_embeddings": 2048,
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
    "mamba_n_heads": 128,
    "mamba_n_groups": 1,
    "mamba_d_state": 256,
    "mamba_d_conv": 4,
    "mamba_expand": 2,
    "mamba_conv_bias": True,
    "eos_token_id": 2,
}
_LFM2 = {
    "vocab_size": 65_536,
    "hidden_size": 2560,
    "intermediate_size": 12_288,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 128_000,
    "norm_eps": 1e-5,
    "rope_theta": 1e6,
    "tie_word_embeddings": True,
    "conv_L_cache": 3,
    "block_multiple_of": 256,
    "block_ffn_dim_multiplier": 1.0,
    "block_auto_adjust_ff_dim": True,
    "eos_token_id": 2,
}
_GRANITE_NAMES = (
    *(
        (f"{owner}.{ours}", f"shared_mlp.{theirs}")
        for owner in ("mlp", "mlp.shared_experts")
        for ours, theirs in [("gate_up_proj", "input_linear"), ("down_proj", "output_linear")]
    ),
    ("mlp.router", "block_sparse_moe.router.layer"),
    ("mlp.experts.gate_up_proj", "block_sparse_moe.input_linear.weight"),
    ("mlp.experts.down_proj", "block_sparse_moe.output_linear.weight"),
    ("mlp.router", "block_sparse_moe.router"),
    ("mlp.experts", "block_sparse_moe.experts"),
)
_LFM2_NAMES = {
    "model.norm": "model.embedding_norm",
    "input_layernorm": "operator_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.o_proj": "self_attn.out_proj",
    "q_norm": "q_layernorm",
    "k_norm": "k_layernorm",
    "mlp.gate_proj": "feed_forward.w1",
    "mlp.up_proj": "feed_forward.w3",
    "mlp.down_proj": "feed_forward.w2",
}


def _heads_and_groups(settings: Settings, heads: str, groups: str) -> dict[str, int]:
    if settings.count(heads) % settings.count(groups):
        raise settings.invalid(groups, f"a divisor of {heads}={settings.count(heads)}")
    return {"heads": settings.count(heads), "groups": settings.count(groups)}


def _qwen3_5(settings: Settings) -> DecoderConfig:
    settings.require({"attn_output_gate": (True,), "output_gate_type": ("silu", "swish")})
    period = settings.count("full_attention_interval")
    kinds = layer_types(settings, (FULL, LINEAR), lambda i: LINEAR if (i + 1) % period else FULL)
    linear = DeltaRule(
        **_heads_and_groups(settings, "linear_num_value_heads", "linear_num_key_heads"),
        k_dim=settings.count("linear_key_head_dim"),
        v_dim=settings.count("linear_value_head_dim"),
        conv_width=settings.count("linear_conv_kernel_dim"),
    )
    longest = settings.length("max_position_embeddings")
    return decoder_config(
        settings,
        kinds=kinds,
        reads=["partial_rotary_factor"],
        rope=parse_partial_rope(settings, settings.count("head_dim"), longest),
        blocks=[(linear if x == LINEAR else SelfAttention(gated=True), Dense()) for x in kinds],
        qk_norm=True,
        zero_centered_norms=True,
        zero_centered_qk_norms=True,
        **attention_biases(settings),
    )


def _granite(settings: Settings) -> DecoderConfig:
    settings.require(
        {"position_embedding_type": ("rope", "nope"), "normalization_function": ("rmsnorm",)}
    )
    key = settings.preferring("layers_block_type", "layer_types")
    kinds = layer_types(settings, (FULL, LINEAR), lambda _: LINEAR, key)
    mlp: MLP = (shared := Dense(settings.count("shared_intermediate_size"), fused=True))
    if settings.count("num_local_experts", zero=True):
        choice, width = routing(settings, "num_local_experts"), settings.count("intermediate_size")
        mlp = Mixture(routing=choice, width=width, shared=shared)
    config = decoder_config(
        settings,
        kinds=kinds,
        blocks=[(_mamba(settings) if x == LINEAR else SelfAttention(), mlp) for x in kinds],
        scale=float(settings.number("attention_multiplier", 1)),
        embedding_scale=float(settings.number("embedding_multiplier", 1)),
        residual_scale=float(settings.number("residual_multiplier", 1)),
        logit_scale=1 / settings.number("logits_scaling", 1),
        storage=Storage(_GRANITE_NAMES),
        **attention_biases(settings),
    )
    rotates = settings.get("position_embedding_type") == "rope"
    return config if rotates else dataclasses.replace(config, rope=None)


def _mamba(settings: Settings) -> Mamba:
    sizes = _heads_and_groups(settings, "mamba_n_heads", "mamba_n_groups")
    inner = int(settings.number("mamba_expand") * settings.count("hidden_size"))
    if not inner or inner % sizes["heads"]:
        raise settings.invalid("mamba_n_heads", f"a divisor of mamba_expand × hidden_size={inner}")
    if settings.get("mamba_d_head", "auto") not in ("auto", v_dim := inner // sizes["heads"]):
        raise settings.invalid("mamba_d_head", f'"auto" or {v_dim}')
    return Mamba(
        **sizes,
        k_dim=settings.count("mamba_d_state"),
        v_dim=v_dim,
        conv_width=settings.count("mamba_d_conv"),
        conv_bias=settings.flag("mamba_conv_bias"),
        use_bias=settings.flag("mamba_proj_bias"),
        dt_limits=_time_step_limit(settings),
    )


def _time_step_limit(settings: Settings) -> tuple[float, float]:
    """transformers 4 writes infinity as `Infinity`, and 5 as an object."""
    expected = "the least step and the greatest"
    given = settings.read("time_step_limit", list, expected, [0, math.inf])
    limits = [math.inf if x == {"__float__": "Infinity"} else x for x in given]
    numbers = len(limits) == 2 and all(type(x) in (int, float) for x in limits)
    if not numbers or not 0 <= limits[0] <= limits[1] or limits[0] > 1e30:
        raise settings.invalid("time_step_limit", expected)
    return float(limits[0]), float(limits[1]) if limits[1] < 1e30 else math.inf


def _lfm2(settings: Settings) -> DecoderConfig:
    settings.require({"block_use_swiglu": (True,), "use_pos_enc": (True,), "hidden_act": ("silu",)})
    full = settings.indices("full_attn_idxs") if settings.has("full_attn_idxs") else None
    kinds = layer_types(
        settings, (FULL, "conv"), lambda i: FULL if full is None or i in full else "conv"
    )
    conv = Convolution(width=settings.count("conv_L_cache"), use_bias=settings.flag("conv_bias"))
    return decoder_config(
        settings,
        kinds=kinds,
        blocks=[(conv if kind == "conv" else SelfAttention(), Dense()) for kind in kinds],
        mlp_features=_lfm2_width(settings),
        norm_eps=settings.number("norm_eps"),
        tie_embeddings=settings.flag(settings.preferring("tie_embedding", "tie_word_embeddings")),
        qk_norm=True,
        storage=Storage(tuple(_LFM2_NAMES.items())),
    )


def _lfm2_width(settings: Settings) -> int:
    width = settings.count(settings.preferring("block_ff_dim", "intermediate_size"))
    if not settings.flag("block_auto_adjust_ff_dim"):
        return width
    unit = settings.count("block_multiple_of")
    return -(-int(settings.number("block_ffn_dim_multiplier") * (2 * width // 3)) // unit) * unit


FAMILIES = {
    "qwen3_5_text": family(("Qwen3_5ForCausalLM",), _QWEN3_5, _qwen3_5),
    "granitemoehybrid": family(("GraniteMoeHybridForCausalLM",), _GRANITE, _granite),
    "lfm2": family(("Lfm2ForCausalLM",), _LFM2, _lfm2),
}

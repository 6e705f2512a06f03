"""Qwen3-MoE, GPT-OSS and DeepSeek-V3.2."""

import dataclasses

import jaxattn as ja
from jaxattn.models._activations import ClampedPairs
from jaxattn.models._config import DecoderConfig, Storage
from jaxattn.models._hf_config import (
    FULL,
    SLIDING,
    attention_biases,
    decoder_config,
    layer_count,
    layer_types,
    routing,
)
from jaxattn.models._hf_layout import family
from jaxattn.models._mixers import IndexedLatent, SelfAttention
from jaxattn.models._mlps import MLP, Dense, Mixture
from jaxattn.models._routers import GroupedRouting
from jaxattn.models._settings import Settings

# What transformers takes for a key that is absent.
_QWEN3_MOE = {
    "vocab_size": 151_936,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 24,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "max_position_embeddings": 32_768,
    "sliding_window": 4096,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "eos_token_id": None,
}
_GPT_OSS = {
    "vocab_size": 201_088,
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_hidden_layers": 36,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "max_position_embeddings": 131_072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 150_000.0,
    "sliding_window": 128,
    "attention_bias": True,
    "num_local_experts": 128,
    "num_experts_per_tok": 4,
    "swiglu_alpha": 1.702,
    "swiglu_limit": 7.0,
    "eos_token_id": None,
}
_GPT_OSS_ROPE = {
    "rope_type": "yarn",
    "factor": 32.0,
    "truncate": False,
    "original_max_position_embeddings": 4096,
}
_DEEPSEEK_V32 = {
    "vocab_size": 129_280,
    "hidden_size": 7168,
    "intermediate_size": 18_432,
    "num_hidden_layers": 61,
    "num_attention_heads": 128,
    "max_position_embeddings": 163_840,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_rope_head_dim": 64,
    "qk_nope_head_dim": 128,
    "v_head_dim": 128,
    "index_n_heads": 64,
    "index_head_dim": 128,
    "index_topk": 2048,
    "first_k_dense_replace": 3,
    "moe_intermediate_size": 2048,
    "n_shared_experts": 1,
    "n_routed_experts": 256,
    "num_experts_per_tok": 8,
    "n_group": 8,
    "topk_group": 4,
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
    "eos_token_id": 1,
}
# transformers computes these values of DeepSeek's own keys, whatever the config says.
_DEEPSEEK_IMPLEMENTED = {
    "scoring_func": ("sigmoid",),
    "topk_method": ("noaux_tc",),
    "moe_layer_freq": (1,),
    "rope_interleave": (True,),
    "indexer_rope_interleave": (False,),
    "index_topk_freq": (1,),
    "index_topk_pattern": (),
    "mlp_bias": (False,),
}
_GATE = (("mlp.router", "mlp.gate"),)


def _qwen3_moe(settings: Settings) -> DecoderConfig:
    slides = settings.flag("use_sliding_window") and settings.has("sliding_window")
    kind = SLIDING if slides else FULL  # Unlike Qwen3, it has the window in all layers or in none.
    experts = settings.preferring("num_local_experts", "num_experts")
    step, dense = settings.count("decoder_sparse_step", 1), settings.indices("mlp_only_layers")

    def mlp(layer: int) -> MLP:
        if layer in dense or (layer + 1) % step or not settings.count(experts, zero=True):
            return Dense()
        choice = routing(settings, experts, normalise=settings.flag("norm_topk_prob"))
        return Mixture(routing=choice, width=settings.count("moe_intermediate_size"))

    return decoder_config(
        settings,
        kinds=layer_types(settings, (kind,), lambda _: kind),
        blocks=[(SelfAttention(), mlp(layer)) for layer in range(layer_count(settings))],
        qk_norm=True,
        storage=Storage(_GATE),
        **attention_biases(settings),
    )


def _gpt_oss(settings: Settings) -> DecoderConfig:
    settings.require({"hidden_act": ("silu", "swish")})
    if not settings.has("rope_parameters") and not settings.get("rope_scaling"):
        values = {**settings.values, "rope_parameters": _GPT_OSS_ROPE}
        settings = dataclasses.replace(settings, values=values)
    experts = settings.preferring("num_experts", "num_local_experts")
    mlp = Mixture(
        routing=routing(settings, experts, use_bias=True),
        width=settings.count("intermediate_size"),
        gate=ClampedPairs(settings.number("swiglu_alpha"), settings.number("swiglu_limit")),
        use_bias=True,
    )
    return decoder_config(
        settings,
        slides=lambda layer: layer % 2 == 0,
        blocks=[(SelfAttention(), mlp)] * layer_count(settings),
        sinks=True,
        storage=Storage(inputs_first=True),
        **attention_biases(settings),
    )


def _deepseek_v32(settings: Settings) -> DecoderConfig:
    settings.require(_DEEPSEEK_IMPLEMENTED)
    if (rope_dim := settings.count("qk_rope_head_dim")) % 2:
        raise settings.invalid("qk_rope_head_dim", "even")
    if settings.count("index_head_dim") < rope_dim:
        raise settings.invalid("index_head_dim", f"at least qk_rope_head_dim={rope_dim}")
    mixer = IndexedLatent(
        q_rank=settings.count("q_lora_rank"),
        kv_rank=settings.count("kv_lora_rank"),
        nope_dim=settings.count("qk_nope_head_dim"),
        v_dim=settings.count("v_head_dim"),
        index_heads=settings.count("index_n_heads"),
        index_dim=settings.count("index_head_dim"),
    )
    first = settings.count("first_k_dense_replace", zero=True)
    mlps = layer_types(
        settings,
        ("dense", "sparse"),
        lambda i: "dense" if i < first else "sparse",
        "mlp_layer_types",
    )
    drafting = settings.count("num_nextn_predict_layers", 0, zero=True)
    values = {**settings.values, "head_dim": rope_dim, "num_key_value_heads": 1}
    return decoder_config(
        dataclasses.replace(settings, values=values),
        kinds=layer_types(settings, ("indexed_attention",), lambda _: "indexed_attention"),
        blocks=[(mixer, Dense() if mlp == "dense" else _deepseek_mlp(settings)) for mlp in mlps],
        sparse=ja.sparse.DSAConfig(
            index_n_heads=mixer.index_heads,
            index_head_dim=mixer.index_dim,
            index_topk=settings.count("index_topk"),
        ),
        storage=Storage(_GATE, unused_layers=drafting),
        **attention_biases(settings),
    )


def _deepseek_mlp(settings: Settings) -> Mixture:
    key = settings.preferring("num_local_experts", "n_routed_experts")
    key = settings.preferring("num_experts", key)
    plain = routing(settings, key, normalise=settings.flag("norm_topk_prob"))
    groups, top_groups = settings.count("n_group"), settings.count("topk_group")
    if plain.experts % groups or plain.experts < 2 * groups:
        raise settings.invalid("n_group", f"a divisor of {key}={plain.experts}, and less than it")
    if not plain.top_k * groups <= top_groups * plain.experts or top_groups > groups:
        raise settings.invalid(
            "topk_group", "at most n_group, and hold num_experts_per_tok experts"
        )
    scale, width = settings.number("routed_scaling_factor"), settings.count("moe_intermediate_size")
    return Mixture(
        routing=GroupedRouting(**vars(plain), groups=groups, top_groups=top_groups, scale=scale),
        width=width,
        shared=Dense(width * settings.count("n_shared_experts")),
    )


FAMILIES = {
    "qwen3_moe": family(("Qwen3MoeForCausalLM",), _QWEN3_MOE, _qwen3_moe),
    "gpt_oss": family(("GptOssForCausalLM",), _GPT_OSS, _gpt_oss),
    "deepseek_v32": family(("DeepseekV32ForCausalLM",), _DEEPSEEK_V32, _deepseek_v32),
}

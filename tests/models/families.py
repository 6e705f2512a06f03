"""Tiny random checkpoints of the newer families, as transformers saves them."""

import json

import numpy as np

from tests.models.checkpoints import write_byte_tokenizer
from tests.models.oracle import SIZES, load, torch, transformers

FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"
COMMON = SIZES | {"vocab_size": 256, "eos_token_id": None, "max_position_embeddings": 1024}
EXPERTS = {"moe_intermediate_size": 12, "num_experts_per_tok": 2}
YARN = {
    "rope_type": "yarn",
    "rope_theta": 100.0,
    "factor": 16.0,
    "original_max_position_embeddings": 64,
}
FAMILIES = {
    "qwen3_moe": EXPERTS | {"num_experts": 6, "head_dim": 16, "mlp_only_layers": [0]},
    "gemma3_text": {
        "num_hidden_layers": 7,
        "layer_types": [SLIDING, SLIDING, FULL] * 2 + [SLIDING],
        "head_dim": 16,
        "sliding_window": 5,
        "query_pre_attn_scalar": 60,
    },
    "gpt_oss": {
        "num_local_experts": 5,
        "num_experts_per_tok": 2,
        "head_dim": 8,
        "sliding_window": 6,
        "swiglu_limit": 1.0,
    },
    "gemma4_text": {
        "num_hidden_layers": 5,
        "layer_types": [SLIDING, SLIDING, FULL, SLIDING, FULL],
        "num_kv_shared_layers": 2,
        "head_dim": 8,
        "global_head_dim": 16,
        "sliding_window": 5,
        "vocab_size_per_layer_input": 256,
        "hidden_size_per_layer_input": 6,
    },
    "deepseek_v32": EXPERTS
    | {
        "num_key_value_heads": 4,
        "first_k_dense_replace": 1,
        "q_lora_rank": 20,
        "kv_lora_rank": 16,
        "qk_rope_head_dim": 8,
        "qk_nope_head_dim": 6,
        "v_head_dim": 10,
        "index_n_heads": 32,  # With few, some keys tie at a score of 0.
        "index_head_dim": 12,
        "index_topk": 7,
        "n_routed_experts": 12,
        "n_group": 4,
        "topk_group": 2,
    },
    "qwen3_5_text": {
        "num_hidden_layers": 4,
        "head_dim": 16,
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 12,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
    },
    "granitemoehybrid": {
        "layer_types": ["mamba", "attention", "mamba"],
        "intermediate_size": 12,
        "shared_intermediate_size": 20,
        "num_local_experts": 5,
        "mamba_n_heads": 4,
        "mamba_n_groups": 2,
        "mamba_d_state": 6,
        "mamba_chunk_size": 32,
        "attention_multiplier": 0.2,
        "embedding_multiplier": 3.0,
        "residual_multiplier": 0.6,
        "logits_scaling": 0.7,
    },
    "lfm2": {"num_hidden_layers": 5, "full_attn_idxs": [1, 3], "block_multiple_of": 12},
}
_CENTRED_ON_ONE = "norm", "sinks", "scale", "scalar"


def randomise(model):
    """Everything that is saved, buffers included. Unlike transformers' own, no norm is 1."""
    torch.manual_seed(0)
    for name, tensor in model.state_dict().items():
        centre = any(part in name for part in _CENTRED_ON_ONE) and not name.endswith("bias")
        if tensor.is_floating_point():
            torch.nn.init.normal_(tensor, mean=0.7 * centre, std=0.2)
    return model


def settings_of(family, **changes):
    return json.loads(json.dumps(COMMON | FAMILIES[family] | changes))


def save(folder, family, options=None, **changes):
    """`options` are `save_pretrained`'s, and `changes` the config's."""
    config = transformers.AutoConfig.for_model(family, **settings_of(family, **changes))
    model = randomise(transformers.AutoModelForCausalLM.from_config(config))
    model.save_pretrained(folder, **options or {})
    return write_byte_tokenizer(folder)


def edit_config(folder, without=(), **changes):
    settings = json.loads((folder / "config.json").read_text()) | changes
    kept = {key: value for key, value in settings.items() if key not in without}
    (folder / "config.json").write_text(json.dumps(kept))
    return folder


def logits_of(model, tokens):
    """transformers', for a model or its folder."""
    model = model if isinstance(model, torch.nn.Module) else load(model)
    with torch.no_grad():
        return model.eval()(torch.tensor(np.int64(tokens))[None], use_cache=False).logits[0].numpy()

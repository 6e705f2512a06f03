"""The newer families' checkpoints as they are published: wrappers, other spellings, refusals."""

import json
import re

import jax
import numpy as np
import pytest
import safetensors.numpy

import jaxattn as ja
from jaxattn.models import Adapters, Checkpoint, CheckpointError
from tests.models.checkpoints import write_byte_tokenizer
from tests.models.families import FULL, SLIDING, edit_config, logits_of, randomise, save
from tests.models.families import settings_of as tiny
from tests.models.oracle import load, torch, transformers
from tests.models.stepping import spec_for, through_fixed_batch
from tests.models.test_families import TOKENS, our_logits, spec_of
from tests.support import EXHAUSTIVE

TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
SIGLIP = TOWER | {"num_attention_heads": 2, "patch_size": 4}
WRAPPERS = {
    "gemma3": (
        "gemma3_text",
        {"vision_config": SIGLIP | {"image_size": 8}, "mm_tokens_per_image": 4},
    ),
    "gemma4": ("gemma4_text", {"vision_config": TOWER | {"position_embedding_size": 4}}),
    "qwen3_5": ("qwen3_5_text", {"vision_config": {"depth": 1, "hidden_size": 16, "num_heads": 2}}),
    "lfm2_vl": ("lfm2", {"vision_config": SIGLIP, "projector_hidden_size": 8}),
}


def save_wrapper(folder, name, options=None, **changes):
    text, settings = WRAPPERS[name]
    config = transformers.AutoConfig.for_model(name, text_config=tiny(text), **settings | changes)
    model = transformers.AutoModelForImageTextToText.from_config(
        config, attn_implementation="eager"
    )
    randomise(model).save_pretrained(folder, **options or {})
    return model


def tensors_in(folder):
    return safetensors.numpy.load_file(folder / "model.safetensors")


def rewrite(folder, tensors):
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")


def weights(folder):
    return [np.asarray(leaf) for leaf in jax.tree.leaves(Checkpoint(folder).load_model())]


def assert_same_weights(first, second):
    assert all(np.array_equal(a, b) for a, b in zip(first, second, strict=True))


@pytest.mark.parametrize(
    ("name", "tied"),
    [
        pytest.param(name, tied, marks=() if (name, tied) == ("gemma3", False) else EXHAUSTIVE)
        for name, tied in [
            *zip(WRAPPERS, [False, True, False, True], strict=True),
            ("qwen3_5", True),
        ]
    ],
)
def test_a_multimodal_checkpoint_is_its_text_model(tmp_path, name, tied):
    model = save_wrapper(tmp_path, name, tie_word_embeddings=tied, eos_token_id=[7, 9])
    (tmp_path / "generation_config.json").unlink()
    assert any(re.search("vision|visual", name) for name in tensors_in(tmp_path))
    checkpoint = Checkpoint(tmp_path)
    assert checkpoint.end_tokens == {7, 9}
    assert len(Checkpoint(write_byte_tokenizer(tmp_path)).load_tokenizer().encode("abc")) == 3
    ours = our_logits(checkpoint.load_model())
    np.testing.assert_allclose(ours, logits_of(model, TOKENS), atol=1e-4)


@pytest.mark.exhaustive
@pytest.mark.parametrize("inner", ["language_model.model.", "model.language_model."])
def test_both_places_of_gemma_3s_text_model(tmp_path, inner):
    plain = weights(save(tmp_path, "gemma3_text"))
    moved = {inner + name.removeprefix("model."): x for name, x in tensors_in(tmp_path).items()}
    rewrite(tmp_path, moved | {"vision_tower.vision_model.post_layernorm.bias": np.ones(2)})
    text = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gemma3", "text_config": text}))
    assert_same_weights(weights(tmp_path), plain)


@pytest.mark.parametrize(
    "family",
    [
        "qwen3_moe",
        *(pytest.param(x, marks=EXHAUSTIVE) for x in ("deepseek_v32", "granitemoehybrid")),
    ],
)
def test_experts_in_either_of_the_forms_that_transformers_saves(tmp_path, family, monkeypatch):
    published = save(tmp_path / "published", family)
    own = save(tmp_path / "own", family, {"save_original_format": False})
    assert tensors_in(published).keys() != tensors_in(own).keys()
    whole = weights(published)
    monkeypatch.setattr("jaxattn.models._weights._BATCH_BYTES", 2**14)  # A layer at a time.
    assert_same_weights(weights(own), whole)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("family", "unused", "settings"),
    [
        ("gemma4_text", "model.layers.4.self_attn.k_proj.weight", {}),
        ("qwen3_5_text", "mtp.layers.0.mlp.up_proj.weight", {}),
        ("deepseek_v32", "model.layers.3.eh_proj.weight", {"num_nextn_predict_layers": 1}),
    ],
)
def test_tensors_that_published_checkpoints_have_and_do_not_use(tmp_path, family, unused, settings):
    tensors = tensors_in(edit_config(save(tmp_path, family), **settings))
    rewrite(tmp_path, tensors | {unused: np.ones(2)})
    Checkpoint(tmp_path).load_model()
    rewrite(tmp_path, tensors | {"model.layers.9.self_attn.k_proj.weight": np.ones(2)})
    with pytest.raises(CheckpointError, match=r"no place for model\.layers\.9"):
        Checkpoint(tmp_path).load_model()


def test_a_missing_or_broken_expert_is_named(tmp_path):
    tensors = tensors_in(save(tmp_path, "qwen3_moe"))
    name = "model.layers.2.mlp.experts.4.up_proj.weight"
    for changed, message in [
        ({key: x for key, x in tensors.items() if key != name}, f"lack {name}"),
        (tensors | {name: np.full_like(tensors[name], np.nan)}, f"{name} has values that are NaN"),
        (tensors | {name: np.zeros((12, 16), np.uint8)}, f"{name} has dtype U8. Quantized"),
    ]:
        rewrite(tmp_path, changed)
        with pytest.raises(CheckpointError, match=message):
            Checkpoint(tmp_path).load_model()


OLD_YARN = {"type": "yarn", "factor": 40, "original_max_position_embeddings": 4096}
# The keys of config.json files from before transformers 5, and those that it never reads.
PUBLISHED = {
    "gemma3_text": {
        "sliding_window_pattern": 4,
        "rope_theta": 5e5,
        "rope_local_base_freq": 2e4,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
        "attn_logit_softcapping": None,
    },
    "gemma4_text": {
        "global_head_dim": 128,
        "num_global_key_value_heads": 1,
        "attention_k_eq_v": True,
    },
    "gpt_oss": {"rope_theta": 1e5, "rope_scaling": OLD_YARN, "experts_per_token": 4},
    "qwen3_moe": {"num_experts": 64, "max_window_layers": 3, "use_sliding_window": True},
    "deepseek_v32": {
        "rope_scaling": OLD_YARN | {"mscale": 1.0, "mscale_all_dim": 1.0},
        "scoring_func": "sigmoid",
        "topk_method": "noaux_tc",
        "moe_layer_freq": 1,
    },
    "qwen3_5_text": {
        "attn_output_gate": True,
        "full_attention_interval": 8,
        "rope_parameters": {
            "mrope_interleaved": True,
            "mrope_section": [11, 11, 10],
            "rope_type": "default",
            "rope_theta": 1e7,
            "partial_rotary_factor": 0.5,
        },
    },
    "granitemoehybrid": {
        "num_hidden_layers": 2,
        "layer_types": ["mamba", "attention"],
        "position_embedding_type": "nope",
        "normalization_function": "rmsnorm",
        "time_step_limit": [0.0, float("inf")],
    },
    "lfm2": {
        "block_ff_dim": 6656,
        "full_attn_idxs": [2, 5],
        "tie_embedding": False,
        "rope_theta": 5,
    },
}


@pytest.mark.parametrize("family", PUBLISHED)
def test_older_keys_mean_what_transformers_makes_of_them(tmp_path, family):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": family}))
    bare = Checkpoint(tmp_path).config
    old = Checkpoint(edit_config(tmp_path, **PUBLISHED[family])).config
    complete = transformers.AutoConfig.from_pretrained(tmp_path)
    complete.to_json_file(tmp_path / "config.json", use_diff=False)
    assert old == Checkpoint(tmp_path).config != bare


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("gpt_oss", {"quantization_config": {"quant_method": "mxfp4"}}, '"mxfp4". Quantized'),
        ("gemma4", {"text_config": {"quantization_config": {"quant_method": "fp8"}}}, '"fp8"'),
        ("gemma3", {"text_config": {"model_type": "llama"}}, 'text_config.model_type="llama"'),
        ("gemma3", {"architectures": ["Gemma3ForSequenceClassification"]}, "Classification"),
        ("qwen3_5", {"text_config": {"hidden_act": "relu2"}}, "text_config.hidden_act"),
        ("qwen3_moe", {"num_experts": 4}, "num_experts_per_tok=8, but .* at most num_experts=4"),
        ("qwen3_moe", {"mlp_only_layers": ["0"]}, "mlp_only_layers"),
        ("qwen3_moe", {"num_hidden_layers": 1, "layer_types": [SLIDING]}, "layer_types"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3_text", {"rope_parameters": {"rope_theta": 5}}, "rope_parameters.rope_theta"),
        ("gemma3_text", {"rope_scaling": {"rope_type": "dynamic"}}, 'rope_type="dynamic"'),
        ("gemma4_text", {"use_bidirectional_attention": "all"}, 'attention="all"'),
        ("gemma4_text", {"num_kv_shared_layers": 26}, "num_kv_shared_layers=26"),
        ("gemma4_text", {"vocab_size_per_layer_input": 5}, "at least vocab_size"),
        ("gemma4_text", {"per_layer_config": {"05": {"sliding_window": 3}}}, "05.sliding_window"),
        ("gemma4_text", {"per_layer_config": {"05": {"head_dim": 8}}}, "same for every layer"),
        ("gemma4_text", {"per_layer_config": {"30": {}}}, "number of a layer"),
        ("gemma4_text", {"rope_parameters": {FULL: {"rope_theta": 5}}}, "rope_theta=null"),
        ("gemma4_text", {"enable_moe_block": True}, "num_experts=null"),
        ("gpt_oss", {"hidden_act": "gelu"}, 'hidden_act="gelu"'),
        ("deepseek_v32", {"scoring_func": "softmax"}, "scoring_func"),
        ("deepseek_v32", {"rope_interleave": False}, "rope_interleave"),
        ("deepseek_v32", {"index_topk_freq": 4}, "index_topk_freq"),
        ("deepseek_v32", {"q_lora_rank": None}, "q_lora_rank=null"),
        ("deepseek_v32", {"n_group": 3}, "n_group=3"),
        ("deepseek_v32", {"n_group": 128, "topk_group": 2}, "topk_group=2"),
        ("deepseek_v32", {"index_head_dim": 32}, "index_head_dim=32"),
        ("qwen3_5_text", {"attn_output_gate": False}, "attn_output_gate"),
        ("qwen3_5_text", {"linear_num_key_heads": 5}, "linear_num_key_heads=5"),
        ("qwen3_5_text", {"partial_rotary_factor": 0.1}, "partial_rotary_factor=0.1"),
        ("granitemoehybrid", {"position_embedding_type": "alibi"}, "position_embedding_type"),
        ("granitemoehybrid", {"mamba_d_head": 7}, "mamba_d_head=7"),
        ("granitemoehybrid", {"time_step_limit": [2, 1]}, "time_step_limit"),
        ("lfm2", {"block_use_swiglu": False}, "block_use_swiglu"),
        ("lfm2", {"num_hidden_layers": 1, "layer_types": [SLIDING]}, SLIDING),
        ("llama", {"per_layer_config": {"0": {"head_dim": 8}}}, "per_layer_config"),
    ],
)
def test_settings_are_refused_by_name(tmp_path, family, settings, message):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": family} | settings))
    with pytest.raises(CheckpointError, match=message):
        Checkpoint(tmp_path)


@pytest.mark.exhaustive
def test_caps_that_transformers_leaves_out_of_gemma_3_give_a_warning(tmp_path):
    caps = {"attn_logit_softcapping": 0.1, "final_logit_softcapping": 0.1}
    save_wrapper(tmp_path, "gemma3")
    text = json.loads((tmp_path / "config.json").read_text())["text_config"]
    with pytest.warns(UserWarning, match="softcapping=0.1, which is not applied") as caught:
        model = Checkpoint(edit_config(tmp_path, text_config=text | caps)).load_model()
    assert len(caught) == 2
    np.testing.assert_allclose(our_logits(model), logits_of(tmp_path, TOKENS), atol=1e-4)


def save_adapter(model, folder, targets):
    peft = pytest.importorskip("peft")
    adapted = peft.get_peft_model(model, peft.LoraConfig(target_modules=targets, r=2))
    for name, parameter in adapted.named_parameters():
        if "lora_" in name:
            torch.nn.init.normal_(parameter, std=0.1)
    adapted.save_pretrained(folder, save_embedding_layers=False)
    return adapted


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("family", "targets"),
    [
        ("gemma3", ["q_proj", "down_proj"]),  # The vision tower has a q_proj too.
        ("gemma4_text", ["v_proj", "up_proj", "per_layer_input_gate", "per_layer_projection"]),
        ("deepseek_v32", ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "o_proj"]),
        ("qwen3_5_text", ["q_proj", "in_proj_qkv", "in_proj_z", "in_proj_a", "out_proj"]),
        ("granitemoehybrid", ["in_proj", "k_proj", "input_linear", "output_linear"]),
        ("lfm2", ["in_proj", "out_proj", "w1", "w2"]),
    ],
)
def test_adapters_give_the_logits_of_peft(tmp_path, family, targets):
    base = save_wrapper(tmp_path, family) if family in WRAPPERS else load(save(tmp_path, family))
    plain = logits_of(base, TOKENS)
    expected = logits_of(save_adapter(base, tmp_path / "adapter", targets), TOKENS)
    assert np.abs(expected - plain).max() > 0.05
    Adapters.check(Checkpoint(tmp_path).config, tmp_path / "adapter")
    model = Checkpoint(tmp_path).load_model()
    Adapters.holding(model, {"a": tmp_path / "adapter"})

    def step(tokens, cache, meta):
        return model(tokens, cache, meta, adapter_slots=0 * tokens, backend="reference")

    ours = through_fixed_batch(step, spec_of(model), [TOKENS], widths=(len(TOKENS),))
    np.testing.assert_allclose(ours, expected, atol=1e-4)


@pytest.mark.exhaustive
@pytest.mark.parametrize("target", ["kv_b_proj", "wk"])
def test_an_adapter_that_would_have_no_effect_is_refused(tmp_path, target):
    save_adapter(load(save(tmp_path, "deepseek_v32")), tmp_path / "adapter", [target])
    with pytest.raises(CheckpointError, match=f"no place for .*{target}.* take none"):
        Adapters.check(Checkpoint(tmp_path).config, tmp_path / "adapter")


@pytest.mark.parametrize(
    ("family", "layers", "message"),
    [
        ("deepseek_v32", list, r"trained with dsa.* sparse=model\.config\.sparse"),
        ("qwen3_5_text", lambda layers: layers[::-1], "layers with kinds of"),
    ],
)
def test_a_cache_for_another_model_is_refused(tmp_path, family, layers, message):
    (tmp_path / "config.json").write_text(json.dumps(tiny(family, model_type=family)))
    model = Checkpoint(tmp_path).abstract_model()
    cache = ja.KVCache.create(spec_for(layers(model.config.layer_specs)), batch=1)
    with pytest.raises(ValueError, match=message):
        model(np.int32([[1]]), cache, ja.metadata(cache, [0], [[True]]))

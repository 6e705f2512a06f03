"""The newer families give transformers' results, whatever their configs say."""

import functools
import json
import re

import jax
import numpy as np
import pytest

import jaxattn as ja
from jaxattn.cli import main
from jaxattn.models import Checkpoint
from tests.models.families import FAMILIES, FULL, LINEAR, SLIDING, YARN, logits_of, save
from tests.models.oracle import load, transformers
from tests.models.stepping import LENGTHS, spec_for, through_fixed_batch, through_manager
from tests.support import EXHAUSTIVE, MATRIX

TOKENS = np.random.default_rng(0).integers(3, 256, 24, np.int32)
ALIKE = "gemma3_text", "qwen3_moe"  # Other families use the cache as these do.
BIASED = {"attention_bias": True}
LOOSE = {"rms_norm_eps": 0.05}
# Each entry changes the logits. Fields that act in different places are changed together.
CHANGES = {
    "qwen3_moe": [
        {"norm_topk_prob": True, "num_experts_per_tok": 3, "tie_word_embeddings": True, **BIASED},
        {"decoder_sparse_step": 2, "mlp_only_layers": [], "hidden_act": "gelu", **LOOSE},
        {"use_sliding_window": True, "sliding_window": 4, "rope_parameters": YARN},
        {"num_experts": 0},
    ],
    "gemma3_text": [
        {"final_logit_softcapping": 2.0, "hidden_activation": "silu", **BIASED, **LOOSE},
        {"layer_types": None, "sliding_window_pattern": 2, "tie_word_embeddings": False},
        {
            "rope_parameters": {
                FULL: {"rope_type": "linear", "factor": 8.0, "rope_theta": 50.0},
                SLIDING: YARN,
            }
        },
    ],
    "gpt_oss": [
        {"swiglu_alpha": 0.6, "swiglu_limit": 0.5, "attention_bias": False, **LOOSE},
        {"layer_types": [FULL, FULL, SLIDING], "rope_parameters": {"rope_theta": 30.0}},
        {"num_experts_per_tok": 5, "tie_word_embeddings": True},
    ],
    "gemma4_text": [
        {"attention_k_eq_v": True, "num_global_key_value_heads": 1, **BIASED, **LOOSE},
        {
            "enable_moe_block": True,
            "num_experts": 5,
            "top_k_experts": 2,
            "moe_intermediate_size": 12,
        },
        {"use_double_wide_mlp": True, "final_logit_softcapping": 2.0, "hidden_activation": "silu"},
        {"hidden_size_per_layer_input": 0, "num_kv_shared_layers": 0, "tie_word_embeddings": False},
        {
            "use_bidirectional_attention": "vision",
            "vocab_size_per_layer_input": 300,
            "rope_parameters": {
                FULL: {
                    "rope_type": "proportional",
                    "partial_rotary_factor": 0.7,
                    "factor": 2.0,
                    "rope_theta": 50.0,
                },
                SLIDING: {"rope_type": "linear", "factor": 3.0, "rope_theta": 20.0},
            },
        },
    ],
    "deepseek_v32": [
        {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 0.7}, **BIASED, **LOOSE},
        {"norm_topk_prob": False, "routed_scaling_factor": 1.3, "n_shared_experts": 2},
        {"mlp_layer_types": ["sparse", "dense", "sparse"], "hidden_act": "gelu", "index_topk": 3},
        {"n_group": 1, "topk_group": 1, "num_experts_per_tok": 5, "tie_word_embeddings": True},
    ],
    "qwen3_5_text": [
        {"full_attention_interval": 2, "hidden_act": "gelu", **BIASED, **LOOSE},
        {"linear_conv_kernel_dim": 2, "linear_num_key_heads": 4, "tie_word_embeddings": True},
        {
            "layer_types": [FULL, LINEAR, LINEAR, FULL],
            "rope_parameters": YARN | {"partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]},
        },
    ],
    "granitemoehybrid": [
        {"position_embedding_type": "rope", "rope_theta": 50.0, "hidden_act": "gelu", **BIASED},
        {"num_local_experts": 0, "num_experts_per_tok": 0, "mamba_n_groups": 1, **LOOSE},
        {"mamba_proj_bias": True, "mamba_conv_bias": False, "mamba_d_conv": 3, "mamba_expand": 1},
        {"time_step_limit": [0.4, 0.9], "num_experts_per_tok": 3, "tie_word_embeddings": True},
        {"layer_types": None},
    ],
    "lfm2": [
        {"conv_bias": True, "conv_L_cache": 5, "norm_eps": 0.05, "block_ffn_dim_multiplier": 1.6},
        {"block_auto_adjust_ff_dim": False, "tie_word_embeddings": False, "rope_parameters": YARN},
        {"block_multiple_of": 20, "full_attn_idxs": None},
        {"layer_types": ["conv"] * 4 + [FULL], "conv_L_cache": 1},
    ],
}


def spec_of(model, **options):
    return spec_for(model.config.layer_specs, sparse=model.config.sparse, **options)


def our_logits(model, tokens=TOKENS):
    step = functools.partial(model, backend="reference")
    return through_fixed_batch(step, spec_of(model), [tokens], widths=(len(tokens),))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return functools.cache(lambda family: save(tmp_path_factory.mktemp(family), family))


@pytest.mark.parametrize(
    "family", [pytest.param(x, marks=MATRIX if x in ALIKE else EXHAUSTIVE) for x in FAMILIES]
)
def test_generate_under_chunking_reuse_and_preemption(saved, family, capsys):
    """The first prompt is longer than a step, the second shares it, and the cache is too small."""
    # With some seeds, DeepSeek's choice of experts or keys has a tie that rounding decides.
    text = "".join(np.random.default_rng(19).choice([*"abcdefghijklmnopqrstuvwxyz"], 575))
    prompts, new = [text[:526], text[:520] + text[560:566], text[540:555]], 20
    flags = ["--json", "--logprobs", "--dtype", "float32", "--max-new-tokens", str(new)]
    flags += ["--model", str(saved(family)), "--max-cache-tokens", "592"]
    assert main(["generate", *flags, *prompts]) == 0
    out, err = capsys.readouterr()
    assert re.search(r"hit rate [1-9]\d*%, [1-9]\d* preemptions", err), err

    model, tokenizer = load(saved(family)), Checkpoint(saved(family)).load_tokenizer()
    for prompt, line in zip(prompts, map(json.loads, out.splitlines()), strict=True):
        logits = logits_of(model, tokenizer.encode(prompt) + line["tokens"][:-1])[-new:]
        assert line["tokens"] == logits.argmax(axis=1).tolist()
        expected = jax.nn.log_softmax(logits).max(axis=1)
        np.testing.assert_allclose(line["logprobs"], expected, atol=1e-4)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        pytest.param(family, changes, id=f"{family}-{'-'.join(changes)}", marks=EXHAUSTIVE)
        for family in FAMILIES
        for changes in CHANGES[family]
    ],
)
def test_every_field_that_changes_the_maths(saved, tmp_path, family, changes):
    expected = logits_of(save(tmp_path, family, **changes), TOKENS)
    assert np.abs(expected - logits_of(saved(family), TOKENS)).max() > 1e-2
    np.testing.assert_allclose(our_logits(Checkpoint(tmp_path).load_model()), expected, atol=1e-4)


@pytest.mark.strict
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    "options",
    [pytest.param({name: name == "unroll"}, marks=MATRIX) for name in ("unroll", "scan_layers")],
    ids=str,
)
def test_unrolled_layers_through_the_manager(saved, family, options):
    sequences = [np.random.default_rng(n).integers(3, 256, n, np.int32) for n in LENGTHS]
    model = Checkpoint(saved(family)).load_model(**options)
    step = functools.partial(jax.jit(lambda model, *args: model(*args, backend="xla")), model)
    expected = np.concatenate([logits_of(saved(family), tokens) for tokens in sequences])
    np.testing.assert_allclose(
        through_manager(step, spec_of(model), sequences), expected, atol=1e-4
    )


@pytest.mark.parametrize("family", FAMILIES)
def test_a_step_traces_in_bfloat16_with_an_fp8_cache(saved, family):
    model = Checkpoint(saved(family)).abstract_model(dtype="bfloat16")
    spec = spec_of(model, dtype="bfloat16", kv_dtype="float8_e4m3fn")
    cache = ja.KVCache.create(spec, batch=1)
    meta = ja.metadata(cache, np.int32([0]), np.ones((1, 3), bool))
    step = jax.jit(lambda model: model(meta.positions, cache, meta, backend="reference")[0])
    logits = step.eval_shape(model)
    assert (logits.shape, logits.dtype) == ((1, 3, 256), np.float32)


@pytest.mark.parametrize("family", FAMILIES)
def test_absent_settings_have_the_defaults_of_transformers(tmp_path, family):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": family}))
    bare = Checkpoint(tmp_path)
    complete = transformers.AutoConfig.from_pretrained(tmp_path)
    complete.to_json_file(tmp_path / "config.json", use_diff=False)
    assert bare.config == Checkpoint(tmp_path).config
    assert bare.end_tokens == {complete.eos_token_id} - {None}

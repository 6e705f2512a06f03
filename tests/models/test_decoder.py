"""Random checkpoints that transformers saved give transformers' logits."""

import dataclasses
import functools
import json

import jax
import numpy as np
import pytest

import jaxattn as ja
from jaxattn.models import Checkpoint
from tests.models.checkpoints import write_tiny
from tests.models.oracle import load, random_model, torch, transformers
from tests.models.stepping import LENGTHS, spec_for, through_fixed_batch, through_manager
from tests.support import MATRIX

FULL, SLIDING = "full_attention", "sliding_attention"
VARIANTS = {
    "llama": {"num_key_value_heads": 4},
    "llama_biases_tied_head_dim": {
        "attention_bias": True,
        "mlp_bias": True,
        "tie_word_embeddings": True,
        "head_dim": 16,
        "rms_norm_eps": 1e-2,
        "rope_parameters": {"rope_type": "linear", "factor": 3.0, "rope_theta": 100.0},
    },
    "llama_3_sharded_bfloat16": {
        "num_key_value_heads": 1,
        "rope_parameters": {
            "rope_type": "llama3",
            "rope_theta": 500.0,
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 64,  # A frequency falls in each of the three bands.
        },
    },
    "mistral": {"sliding_window": 5, "hidden_act": "gelu"},
    "ministral": {"sliding_window": 6, "head_dim": 8, "layer_types": [FULL, SLIDING, SLIDING]},
    "qwen2": {"use_sliding_window": True, "sliding_window": 7, "max_window_layers": 1},
    "qwen3_yarn_sharded": {
        "head_dim": 16,
        "attention_bias": True,
        "tie_word_embeddings": True,
        "rms_norm_eps": 1e-2,
        "max_position_embeddings": 256,
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 100.0,
            "factor": 4.0,
            "original_max_position_embeddings": 64,
        },
    },
    "gemma2": {
        "head_dim": 16,
        "sliding_window": 5,
        "query_pre_attn_scalar": 7,
        "attn_logit_softcapping": 2.0,
        "final_logit_softcapping": 3.0,
    },
}
# Each kind of metadata meets both layouts. The rest of the matrix is exhaustive.
SCANNED = {"llama", "mistral", "qwen2", "gemma2"}
IN_A_FIXED_BATCH = {"llama", "ministral", "gemma2"}


def matrix(usual):
    return [
        pytest.param(name, scan, marks=() if usual(name, scan) else MATRIX)
        for name in VARIANTS
        for scan in (True, False)
    ]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @functools.cache
    def save(variant):
        """A checkpoint's folder, two sequences, and their logits."""
        folder = tmp_path_factory.mktemp(variant)
        model = random_model(variant.partition("_")[0], **VARIANTS[variant])
        model = model.bfloat16() if "bfloat16" in variant else model
        model.save_pretrained(folder, max_shard_size="20KB" if "sharded" in variant else "1GB")
        assert (len(list(folder.glob("*.safetensors"))) > 1) == ("sharded" in variant)
        model = load(folder)
        sequences = [torch.randint(100, (length,), dtype=torch.int32) for length in LENGTHS]
        with torch.no_grad():
            logits = np.concatenate([model(tokens[None]).logits[0].numpy() for tokens in sequences])
        return folder, [tokens.numpy() for tokens in sequences], logits

    return save


@pytest.mark.parametrize(("variant", "scan"), matrix(lambda name, scan: scan == (name in SCANNED)))
def test_chunks_and_decode_through_the_manager(saved, variant, scan):
    folder, sequences, expected = saved(variant)
    model = Checkpoint(folder).load_model(scan_layers=scan)
    step = functools.partial(jax.jit(lambda model, *args: model(*args, backend="xla")), model)
    logits = through_manager(step, spec_for(model.config.layer_specs), sequences)
    np.testing.assert_allclose(logits, expected, atol=5e-5)


@pytest.mark.parametrize(
    ("variant", "scan"),
    matrix(lambda name, scan: name in IN_A_FIXED_BATCH and scan != (name in SCANNED)),
)
@pytest.mark.exhaustive
def test_left_padded_batch_inside_one_jit(saved, variant, scan):
    folder, sequences, expected = saved(variant)
    model = Checkpoint(folder).load_model(scan_layers=scan)
    step = functools.partial(model, backend="reference")
    logits = through_fixed_batch(step, spec_for(model.config.layer_specs), sequences)
    np.testing.assert_allclose(logits, expected, atol=5e-5)


@pytest.mark.parametrize(
    "change",
    [
        {"attn_logit_softcapping": None},
        {"final_logit_softcapping": None},
        {"sliding_window": 6},
        {"query_pre_attn_scalar": 16},
        {"hidden_activation": "gelu"},
    ],
    ids=str,
)
def test_the_comparison_would_notice_a_dropped_option(saved, change):
    folder, sequences, expected = saved("gemma2")
    with torch.no_grad():
        logits = load(folder, **change)(torch.tensor(sequences[0])[None]).logits[0].numpy()
    assert np.abs(logits - expected[: len(logits)]).max() > 2e-4


@pytest.mark.parametrize(
    "model_type", ["llama", "mistral", "ministral", "qwen2", "qwen3", "gemma2"]
)
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"num_hidden_layers": 30, "use_sliding_window": True, "torch_dtype": "bfloat16"},
        {"use_sliding_window": True, "max_window_layers": 0, "rope_theta": 5.0},
        {"sliding_window": None, "num_hidden_layers": 1, "layer_types": [FULL]},
    ],
    ids=str,
)
def test_absent_settings_have_the_defaults_of_transformers(tmp_path, model_type, settings):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type} | settings))
    sparse = Checkpoint(tmp_path)
    complete = transformers.AutoConfig.from_pretrained(tmp_path)
    complete.to_json_file(tmp_path / "config.json", use_diff=False)
    assert vars(sparse.config) == vars(Checkpoint(tmp_path).config)
    assert sparse.end_tokens == {complete.eos_token_id} - {None}


def test_a_cache_with_other_windows_is_refused(saved):
    folder, sequences, _ = saved("mistral")
    model = Checkpoint(folder).load_model()
    spec = spec_for(dataclasses.replace(model.config, windows=None).layer_specs)
    with pytest.raises(ValueError, match=r"needs \[5, 5, 5\].*layer_specs"):
        through_manager(model, spec, sequences)


@pytest.mark.parametrize(
    ("change", "trait"),
    [({"chunk": 8}, "chunks"), ({"latent": True}, "kinds"), ({"v_dim": 4}, "head sizes")],
)
def test_a_cache_with_one_layer_of_another_kind_is_refused(tmp_path, change, trait):
    model = Checkpoint(write_tiny(tmp_path)).abstract_model()
    first, second = model.config.layer_specs
    layers = [first, dataclasses.replace(second, **change)]
    cache = ja.KVCache.create(ja.CacheSpec(layers, max_seq_len=32, dtype="float32"), batch=1)
    with pytest.raises(ValueError, match=f"layers with {trait} of"):
        model(np.int32([[1]]), cache, ja.metadata(cache, [0], [[True]]))

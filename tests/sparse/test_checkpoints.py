"""What a sparse config leaves out comes from the model's config.json."""

import json
import math

import pytest

import jaxattn as ja
from jaxattn.cli import main
from jaxattn.models import Checkpoint
from tests.models.checkpoints import write_byte_tokenizer, write_tiny

CURVES = {
    "formula": "a * exp(b * target_sparsity)",
    "prefill": {"a": 2.0, "b": 4.0},
    "decode": {"a": 3.0, "b": 1.0},
}
GROUP = {
    "algorithm": "skip_softmax",
    "threshold_scale_factor": CURVES,
    "target_sparsity": {"prefill": 0.5},
    "ignore": ["model.layers.0.self_attn", "*layers.1?.*"],
}
SKIP, DSA = {"algorithm": "skip_softmax"}, {"algorithm": "dsa"}


def calibrated(**changes):
    groups = {"other": {"algorithm": "sparse_softmax", "ignore": ["*"]}, "own": GROUP | changes}
    return {"num_hidden_layers": 12, "sparse_attention_config": {"config_groups": groups}}


def checkpoint_of(folder, model_type, **settings):
    (folder / "config.json").write_text(json.dumps({"model_type": model_type} | settings))
    return Checkpoint(folder)


@pytest.mark.parametrize(
    ("given", "prefill", "decode", "dense"),
    [
        ({}, 2 * math.exp(2), None, (0, 10, 11)),
        (
            {"target_sparsity": 0.25, "calibration": None},
            2 * math.e,
            3 * math.exp(0.25),
            (0, 10, 11),
        ),
        ({"threshold_scale_factor": 7}, 7, 7, (0, 10, 11)),
        ({"calibration": {"a": 1, "b": 2}, "dense_layers": []}, math.e, None, ()),
    ],
)
def test_the_users_fields_replace_the_calibrations(tmp_path, given, prefill, decode, dense):
    params = checkpoint_of(tmp_path, "llama", **calibrated()).sparse_config(SKIP | given).lower()
    assert (params.prefill, params.decode) == pytest.approx((prefill, decode))
    assert params.dense_layers == dense


@pytest.mark.parametrize(
    "section",
    [
        {"threshold_scale_factor": CURVES},
        {"config_groups": {"a": {"sparse_algo": "softmax_skip"}}, "threshold_scale_factor": CURVES},
        {"threshold_scale_factor": {"decode": CURVES["decode"], "coefficients": CURVES["prefill"]}},
        CURVES,
    ],
)
def test_other_layouts_of_a_calibration(section):
    options = SKIP | {"target_sparsity": 0.5}
    config = ja.sparse.from_dict(options, checkpoint={"sparse_attention_config": section})
    assert config == ja.sparse.SkipSoftmaxConfig(target_sparsity=0.5, calibration=CURVES)


@pytest.mark.parametrize(
    ("checkpoint", "message"),
    [
        ({}, "Use a checkpoint whose config.json has one"),
        ({"sparse_attention_config": [1]}, r"sparse_attention_config=\[1\]"),
        (calibrated(ignore="model.*"), "a list of patterns"),
        (calibrated(threshold_scale_factor=CURVES | {"formula": "exit()"}), "formula can only be"),
        ({"sparse_attention_config": {"config_groups": {"a": GROUP, "b": GROUP}}}, "Keep one"),
    ],
)
def test_a_calibration_that_cannot_be_used_is_refused(checkpoint, message):
    with pytest.raises(ValueError, match=message):
        ja.sparse.from_dict(SKIP | {"target_sparsity": 0.5}, checkpoint=checkpoint)


def test_a_given_factor_needs_no_formula():
    odd = calibrated(threshold_scale_factor={"formula": "a * target_sparsity", "a": 1})
    assert (
        ja.sparse.load('{"algorithm": "skip_softmax", "threshold_scale_factor": 5}', checkpoint=odd)
        .lower()
        .decode
        == 5
    )


def test_a_layer_that_shares_keys_makes_their_owner_dense(tmp_path):
    text = {"num_hidden_layers": 12, "num_kv_shared_layers": 3}
    outer = {"sparse_attention_config": calibrated()["sparse_attention_config"]}
    checkpoint = checkpoint_of(tmp_path, "gemma4", text_config=text, **outer)
    sparse = checkpoint.sparse_config(SKIP)
    assert sparse.dense_layers == (0, 5, 8)
    ja.CacheSpec(checkpoint.config.layer_specs, max_seq_len=64, sparse=sparse)
    assert checkpoint.sparse_config() is None


def test_dsa_has_the_models_sizes(tmp_path):
    sizes = {"index_n_heads": 4, "index_head_dim": 96, "index_topk": 100}
    checkpoint = checkpoint_of(tmp_path, "deepseek_v32", **sizes)
    assert (
        checkpoint.sparse_config() == checkpoint.sparse_config(DSA) == ja.sparse.DSAConfig(**sizes)
    )
    fewer = checkpoint.sparse_config(DSA | {"index_topk": 2048, "index_n_heads": None})
    assert fewer == ja.sparse.DSAConfig(**sizes | {"index_topk": 2048})
    with pytest.raises(ValueError, match="index_n_heads=64, but the model's indexer has 4"):
        checkpoint.sparse_config(DSA | {"index_n_heads": 64})
    with pytest.raises(ValueError, match="trained with dsa, and cannot run with rocket"):
        checkpoint.sparse_config({"algorithm": "rocket"})
    with pytest.raises(TypeError, match="pass a dict"):
        checkpoint.sparse_config(ja.sparse.DSAConfig())


def test_generate_reads_the_calibration(tmp_path, monkeypatch, capsys):
    class Sized(Exception):
        pass

    def size_cache(*_, sparse, **__):
        raise Sized(sparse.lower())

    monkeypatch.setattr("jaxattn.engine.size_cache", size_cache)
    write_byte_tokenizer(write_tiny(tmp_path, **calibrated()))
    with pytest.raises(Sized) as stop:
        main(["generate", "--model", str(tmp_path), "--sparse", json.dumps(SKIP), "a"])
    [params] = stop.value.args
    assert (params.prefill, params.dense_layers) == (pytest.approx(2 * math.exp(2)), (0, 10, 11))

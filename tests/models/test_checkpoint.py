"""Reading configs and weights, and refusing those that are damaged or not implemented."""

import json
import sys

import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

from jaxattn.models import Checkpoint, CheckpointError
from jaxattn.nn import LinearScaling, Llama3Scaling, Rope, YarnScaling
from tests.models.checkpoints import TINY, tiny_tensors, write_byte_tokenizer, write_tiny

LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LINEAR = {"type": "linear", "factor": 2}
LFS = b"version https://git-lfs.github.com/spec/v1\n"
FULL, SLIDING = "full_attention", "sliding_attention"
UP = "model.layers.1.mlp.up_proj.weight"
EMBEDDING = "model.embed_tokens.weight"


@pytest.mark.parametrize(
    ("settings", "rope"),
    [
        ({}, Rope(10_000)),
        ({"rope_theta": 500, "rope_scaling": None}, Rope(500)),
        ({"rope_parameters": {"rope_type": "default", "rope_theta": 500}}, Rope(500)),
        ({"rope_theta": 7, "rope_parameters": {"rope_theta": 500}}, Rope(500)),
        ({"rope_scaling": {"type": "linear", "factor": 2}}, Rope(10_000, LinearScaling(2))),
        (
            {"rope_theta": 500, "rope_scaling": LINEAR, "rope_parameters": {"rope_theta": 500}},
            Rope(500, LinearScaling(2)),
        ),
        (
            {"rope_theta": 500, "rope_scaling": {"rope_type": "llama3", **LLAMA3}},
            Rope(500, Llama3Scaling(8, 1, 4, 128)),
        ),
        (
            {"rope_scaling": {"type": "yarn", "factor": 4, "beta_fast": 16, "truncate": False}},
            Rope(10_000, YarnScaling(4, 128, beta_fast=16, truncate=False)),
        ),
    ],
)
def test_old_and_new_spellings_of_rope(tmp_path, settings, rope):
    assert Checkpoint(write_tiny(tmp_path, **settings)).config.rope == rope


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model_type": "gpt2"}, 'model_type="gpt2", which is not implemented'),
        ({"model_type": None}, "no model_type"),
        ({"architectures": ["LlamaForTokenClassification"]}, "LlamaForTokenClassification"),
        ({"hidden_act": "relu2"}, 'hidden_act="relu2"'),
        ({"sliding_window": 64}, "sliding_window=64"),
        ({"layer_types": ["full_attention", "sliding_attention"]}, "sliding_attention"),
        ({"layer_types": ["full_attention", "linear_attention"]}, 'types="linear_attention"'),
        ({"layer_types": ["full_attention"]}, "a list of num_hidden_layers=2"),
        ({"model_type": "qwen2_moe"}, 'model_type="qwen2_moe"'),
        ({"model_type": "qwen2", "architectures": ["LlamaForCausalLM"]}, "Qwen2ForCausalLM"),
        ({"model_type": "qwen2", "layer_types": [SLIDING] * 2}, "use_sliding_window"),
        ({"model_type": "qwen2", "dual_chunk_attention_config": {"a": 1}}, "dual_chunk"),
        ({"model_type": "mistral", "sliding_window": [4, None]}, "sliding_window=.4, null"),
        ({"model_type": "gemma2", "sliding_window": None}, "sliding_window=null"),
        ({"model_type": "gemma2", "hidden_activation": "relu2"}, "hidden_activation"),
        ({"model_type": "gemma2", "use_bidirectional_attention": True}, "use_bidirectional"),
        ({"model_type": "gemma2", "attn_logit_softcapping": 0}, "attn_logit_softcapping=0"),
        ({"rope_parameters": {SLIDING: {"rope_theta": 5}}}, "rope_parameters.sliding_attention"),
        ({"rope_scaling": {"type": "yarn", "llama_4_scaling_beta": 1}}, "llama_4_scaling_beta"),
        ({"use_sliding_window": False, "sliding_window": 4, "layer_types": [SLIDING] * 2}, "Llama"),
        ({"is_causal": False}, "is_causal=false"),
        ({"rope_interleaved": True}, "rope_interleaved=true"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor=0.5"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor=0.5"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, 'rope_type="dynamic"'),
        ({"rope_scaling": {"factor": 2}}, "rope_scaling.factor=2"),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 2}}, "low_freq_factor=null"),
        ({"rope_scaling": LINEAR, "rope_parameters": {"rope_theta": 1e6}}, "disagree"),
        ({"rope_scaling": LINEAR, "rope_parameters": LINEAR | {"factor": 4}}, "disagree"),
        ({"rope_scaling": {"type": "yarn", "factor": 1e308}}, "factor=1e.308, but .* at most"),
        ({"num_hidden_layers": 10**6}, "num_hidden_layers=1000000, but it must be at most"),
        ({"head_dim": 2**40}, "head_dim=.* at most"),
        ({"model_type": "t5", "num_decoder_layers": 10**6}, "num_decoder_layers=.* at most"),
        ({"model_type": "t5", "relative_attention_max_distance": 10**6}, "distance=.* at most"),
        ({"transformers_weights": "other.safetensors"}, "transformers_weights"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"auto_map": {"AutoModel": "code.Model"}}, "auto_map"),
        ({"num_key_value_heads": 3}, "divisor of num_attention_heads"),
        ({"rope_theta": None}, "rope_theta=null"),
        ({"rope_parameters": {"rope_theta": None}}, "rope_parameters.rope_theta=null"),
        ({"rms_norm_eps": None}, "rms_norm_eps=null"),
        ({"head_dim": 7}, "head_dim=7"),
        ({"hidden_size": "32"}, 'hidden_size="32", but it must be a positive number'),
        ({"num_hidden_layers": 0}, "num_hidden_layers=0"),
        ({"num_hidden_layers": 1.5}, "whole number"),
        ({"tie_word_embeddings": "false"}, "true or false"),
        ({"eos_token_id": "</s>"}, "eos_token_id"),
    ],
)
def test_settings_are_refused_by_name(tmp_path, settings, message):
    with pytest.raises(CheckpointError, match=message):
        Checkpoint(write_tiny(tmp_path, **settings))


@pytest.mark.parametrize(
    ("settings", "windows"),
    [
        ({"sliding_window": 9, "use_sliding_window": False}, None),
        ({"model_type": "mistral", "sliding_window": 2**31}, (2**31, 2**31)),
        ({"model_type": "mistral"}, (4096, 4096)),
        ({"model_type": "mistral", "sliding_window": None}, None),
        ({"model_type": "mistral", "layer_types": [FULL, SLIDING]}, (None, 4096)),
        ({"model_type": "qwen2", "sliding_window": 9, "max_window_layers": 1}, None),
        ({"model_type": "qwen3", "use_sliding_window": True, "max_window_layers": 1}, (None, 4096)),
        ({"model_type": "gemma2", "sliding_window": 9}, (9, None)),
    ],
)
def test_windows_as_older_configs_give_them(tmp_path, settings, windows):
    assert Checkpoint(write_tiny(tmp_path, **settings)).config.windows == windows


@pytest.mark.parametrize("scaling", [{"type": "yarn", "finetuned": True}, {"type": "linear"}])
def test_scaling_lengthens_the_context(tmp_path, scaling):
    folder = write_tiny(tmp_path, rope_scaling=scaling | {"factor": 4})
    assert Checkpoint(folder).config.max_positions == 512


def test_a_config_in_a_legacy_code_page_is_refused_with_its_line(tmp_path):
    (tmp_path / "config.json").write_text('{\n"note": "café"}', "cp1252")
    with pytest.raises(CheckpointError, match=r"config\.json .* line 2 .* Save it as UTF-8\.$"):
        Checkpoint(tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_configs_saved_on_windows(tmp_path, encoding):
    expected = Checkpoint(write_tiny(tmp_path)).config
    (tmp_path / "config.json").write_text(json.dumps(TINY, indent=2), encoding, newline="\r\n")
    assert Checkpoint(tmp_path).config == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{", "not valid JSON"),
        ("[]", "JSON object"),
        pytest.param("[" * 10**6, "not valid JSON", id="deep"),
        (LFS.decode(), "git lfs pull"),
        ('{"rope_scaling": {"type": "yarn"}, "rope_scaling": null}', '"rope_scaling" two'),
    ],
)
def test_damaged_config(tmp_path, text, message):
    (tmp_path / "config.json").write_text(text)
    with pytest.raises(CheckpointError, match=message):
        Checkpoint(tmp_path)


def test_a_broken_link_is_not_taken_for_an_absent_file(tmp_path):
    (write_tiny(tmp_path) / "generation_config.json").symlink_to("blobs/abc")
    with pytest.raises(CheckpointError, match=r"generation_config\.json is a link to blobs/abc"):
        Checkpoint(tmp_path)


@pytest.mark.parametrize(
    ("generation", "expected"),
    [({}, {5}), ({"eos_token_id": 0}, {0}), ({"eos_token_id": [7, 9.0, -1]}, {7, 9})],
)
def test_end_tokens(tmp_path, generation, expected):
    (tmp_path / "generation_config.json").write_text(json.dumps(generation))
    assert Checkpoint(write_tiny(tmp_path, eos_token_id=5)).end_tokens == expected


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({UP: None}, f"lack {UP}"),
        ({"model.layers.0.self_attn.q_norm.weight": np.ones(8)}, "no place for .*q_norm"),
        ({UP: np.ones((32, 48))}, rf"{UP} has shape \(32, 48\), not \(48, 32\)"),
        ({UP: np.ones((48, 32), np.int8)}, f"{UP} has dtype I8"),
        ({UP: np.ones((48, 16), np.uint8), f"{UP}.absmax": np.ones(3)}, f"{UP} has dtype U8"),
        ({UP: None, f"_orig_mod.{UP}": np.ones((48, 32))}, "instead have _orig_mod"),
    ],
)
@pytest.mark.parametrize("scan_layers", [False, True])
def test_wrong_tensors(tmp_path, changes, message, scan_layers):
    tensors = {name: t for name, t in (tiny_tensors() | changes).items() if t is not None}
    with pytest.raises(CheckpointError, match=message):
        Checkpoint(write_tiny(tmp_path, tensors)).load_model(scan_layers=scan_layers)


@pytest.mark.parametrize(("value", "message"), [(np.nan, "NaN"), (1e5, "too large for float16")])
def test_weights_that_are_not_finite(tmp_path, value, message):
    tensors = tiny_tensors()
    tensors[UP][3, 4] = value
    with pytest.raises(CheckpointError, match=f"{UP} has values .*{message}"):
        Checkpoint(write_tiny(tmp_path, tensors)).load_model(dtype="float16")


def test_truncated_weights(tmp_path):
    path = write_tiny(tmp_path) / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(CheckpointError, match=r"model\.safetensors is truncated"):
        Checkpoint(tmp_path).load_model()


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("pytorch_model.bin", "never loaded"),
        ("consolidated.safetensors", "with all its files"),
        ("adapter_config.json", "It is an adapter"),
    ],
)
def test_what_is_there_in_place_of_the_weights_is_named(tmp_path, name, message):
    (write_tiny(tmp_path) / "model.safetensors").rename(tmp_path / name)
    with pytest.raises(CheckpointError, match=message):
        Checkpoint(tmp_path).load_model()


def test_an_adapter_beside_the_weights_is_not_dropped_silently(tmp_path):
    (write_tiny(tmp_path) / "adapter_config.json").write_text("{}")
    with pytest.raises(CheckpointError, match="base_only=True"):
        Checkpoint(tmp_path).load_model()
    assert Checkpoint(tmp_path).load_model(base_only=True).config.layers == 2
    (tmp_path / "config.json").unlink()
    with pytest.raises(CheckpointError, match="It is an adapter"):
        Checkpoint(tmp_path)


def test_weights_that_were_saved_with_no_head(tmp_path):
    tensors = {name.removeprefix("model."): x for name, x in tiny_tensors().items()}
    del tensors["lm_head.weight"]
    model = Checkpoint(write_tiny(tmp_path, tensors, tie_word_embeddings=True)).load_model()
    np.testing.assert_array_equal(model.embed_tokens.embedding[...], tensors["embed_tokens.weight"])


def test_shards_load_offline_from_the_hubs_cache(tmp_path, monkeypatch):
    repo, commit = tmp_path / "models--me--tiny", "a" * 40
    (folder := repo / "snapshots" / commit).mkdir(parents=True)
    (repo / "refs").mkdir()
    (repo / "refs/main").write_text(commit)
    (write_tiny(folder) / "model.safetensors").rename(folder / "a.safetensors")
    index = {"weight_map": dict.fromkeys(tiny_tensors(), "a.safetensors")}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    model = Checkpoint("me/tiny").load_model()
    np.testing.assert_array_equal(model.embed_tokens.embedding[...], tiny_tensors()[EMBEDDING])


@pytest.mark.parametrize(
    ("settings", "start"),
    [({}, 0), ({"bos_token_id": 5}, 5), ({"bos_token_id": 5, "decoder_start_token_id": 7}, 7)],
)
def test_start_token(tmp_path, settings, start):
    assert Checkpoint(write_tiny(tmp_path, model_type="t5", **settings)).start_token == start


@pytest.mark.parametrize(
    ("shard", "message"),
    [
        ("b.safetensors", "is missing"),
        ("../b.safetensors", "beside it"),
        ("again", "another shard"),
    ],
)
def test_wrong_shards(tmp_path, shard, message):
    (write_tiny(tmp_path) / "model.safetensors").rename(tmp_path / "a.safetensors")
    safetensors.numpy.save_file({UP: np.ones((48, 32))}, tmp_path / "again")
    index = {"weight_map": {EMBEDDING: "a.safetensors", UP: shard}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(CheckpointError, match=message):
        Checkpoint(tmp_path).load_model()


@pytest.mark.parametrize("names", [[EMBEDDING], ["lm_head.weight"], [EMBEDDING, "lm_head.weight"]])
def test_a_tied_matrix_may_have_either_name(tmp_path, names):
    tensors = tiny_tensors()
    matrix = tensors.pop(EMBEDDING)
    del tensors["lm_head.weight"]
    write_tiny(tmp_path, tensors | dict.fromkeys(names, matrix), tie_word_embeddings=True)
    model = Checkpoint(tmp_path).load_model()
    np.testing.assert_array_equal(model.embed_tokens.embedding[...], matrix)


def test_tied_matrices_that_differ(tmp_path):
    with pytest.raises(CheckpointError, match="tie_word_embeddings"):
        Checkpoint(write_tiny(tmp_path, tie_word_embeddings=True)).load_model()


def test_bfloat16_weights_and_old_rope_buffers(tmp_path):
    tensors = {name: tensor.astype(jnp.bfloat16) for name, tensor in tiny_tensors().items()}
    tensors["model.layers.0.self_attn.rotary_emb.inv_freq"] = np.ones(4, np.float32)
    progress = []
    model = Checkpoint(write_tiny(tmp_path, tensors)).load_model(
        progress=lambda done, total: progress.append(done / total)
    )
    kernel = model.layers.mlp.up_proj.kernel[1]
    np.testing.assert_array_equal(kernel, tensors[UP].T.astype(np.float32), strict=True)
    assert progress == sorted(progress) and progress[-1] == 1


def test_missing_tokenizer(tmp_path):
    with pytest.raises(CheckpointError, match=r"no tokenizer\.json"):
        Checkpoint(write_tiny(tmp_path)).load_tokenizer()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("tokenizer.json", LFS, r"tokenizer\.json is only a Git LFS pointer"),
        ("tokenizer.json", b'{"model": ', r"tokenizer\.json is not valid JSON"),
        ("tokenizer_config.json", "{}".encode("utf-8-sig"), r"config\.json is in utf-8-sig"),
        (
            "tokenizer_config.json",
            b'{"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["own.Own", null]}}',
            "code is never run",
        ),
    ],
)
def test_a_tokenizer_fails_with_the_cause(tmp_path, name, content, message):
    (write_byte_tokenizer(write_tiny(tmp_path)) / name).write_bytes(content)
    (tmp_path / "own.py").write_text("raise SystemExit('It ran.')")
    with pytest.raises(CheckpointError, match=message):
        Checkpoint(tmp_path).load_tokenizer()


def test_a_byte_level_tokenizer_that_is_labelled_as_llamas_keeps_whitespace(tmp_path):
    write_byte_tokenizer(write_tiny(tmp_path))
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizerFast"}')
    tokenizer = Checkpoint(tmp_path).load_tokenizer()
    assert tokenizer.decode(tokenizer.encode("a b\nc", add_special_tokens=False)) == "a b\nc"


def test_an_old_transformers_is_refused_only_if_it_drops_whitespace(tmp_path, monkeypatch):
    import transformers

    checkpoint = Checkpoint(write_byte_tokenizer(write_tiny(tmp_path)))
    tokenizer = checkpoint.load_tokenizer()
    monkeypatch.setattr(sys.modules["transformers"], "__version__", "5.13.0")
    assert checkpoint.load_tokenizer().encode("a b") == tokenizer.encode("a b")
    tokenizer.encode = lambda text: text.replace(" ", "")
    monkeypatch.setattr(transformers.AutoTokenizer, "from_pretrained", lambda *_, **__: tokenizer)
    with pytest.raises(CheckpointError, match=r"5\.13\.0.*drops whitespace.*pip install"):
        checkpoint.load_tokenizer()


def test_a_sentencepiece_model_that_does_not_load(tmp_path):
    (write_tiny(tmp_path, model_type="t5") / "spiece.model").write_bytes(LFS)
    with pytest.raises(CheckpointError, match="pip install sentencepiece"):
        Checkpoint(tmp_path).load_tokenizer()


def test_missing_extra_is_named(tmp_path, monkeypatch):
    checkpoint = Checkpoint(write_tiny(tmp_path))
    monkeypatch.setitem(sys.modules, "safetensors", None)
    with pytest.raises(ImportError, match=r"pip install .\.\[models\]"):
        checkpoint.load_model()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("tokenizer.json", b"{}"),
        ("tokenizer.json", b'{"model": {"type": "BPE", "vocab": 3}, "added_tokens": []}'),
        ("tokenizer_config.json", b'{"added_tokens_decoder": [1]}'),
        ("special_tokens_map.json", b'{"bos_token": 3}'),
        ("chat_template.jinja", "é".encode("cp1252")),
        ("chat_template.jinja", "{{ x }}".encode("utf-16")),
        ("chat_template.jinja", "{{ x }}".encode("utf-16-le")),
    ],
)
def test_a_bad_tokenizer_file_is_named(tmp_path, name, content):
    (write_byte_tokenizer(write_tiny(tmp_path)) / name).write_bytes(content)
    with pytest.raises(CheckpointError, match=name):
        Checkpoint(tmp_path).load_tokenizer()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"repetition_penalty": 1.1, "num_beams": 1}, "repetition_penalty=1.1, which is not"),
        ({"num_beams": 4, "min_p": 0.1}, r"num_beams=4.*Sampling\(n=\)"),
        ({"do_sample": True, "top_p": 0.9, "top_k": 0}, r"Sampling\(temperature=1.0, top_p=0.9\)"),
    ],
)
@pytest.mark.parametrize("file", ["generation_config.json", "config.json"])
def test_generation_settings_that_are_not_applied_warn(tmp_path, settings, message, file):
    (write_tiny(tmp_path) / file).write_text(json.dumps(TINY | settings))
    with pytest.warns(UserWarning, match=f"^{file} has .*{message}") as caught:
        Checkpoint(tmp_path)
    assert len(caught) == 1

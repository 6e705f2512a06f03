"""Configs: their checks, their lowering, and the files that they come from."""

import dataclasses
import json
import math
import re
import sys

import jax
import pytest

import jaxattn as ja
from jaxattn.sparse import DSAConfig, RocketConfig, SkipSoftmaxConfig, StreamingConfig, _config

YAML = """\
# Réglages
max_batch_size: 8
kv_cache_config: {enable_block_reuse: false}
sparse_attention_config:
  algorithm: skip_softmax
  threshold_scale_factor:
    prefill: 1e3  # Text, to PyYAML.
    decode: 500
"""
WANTED = SkipSoftmaxConfig(threshold_scale_factor={"prefill": 1000, "decode": 500})
FIELDS = {"algorithm": "skip_softmax", "threshold_scale_factor": {"prefill": 1e3, "decode": 500}}
JSON = json.dumps({"max_batch_size": 8, "sparse_attention_config": FIELDS}, indent="\t")
CURVES = {"formula": "a * exp(b * target_sparsity)", "prefill": {"a": 2, "b": 3}}


def saved(tmp_path, content):
    path = tmp_path / "options"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def test_defaults_are_those_of_tensorrt_llm():
    rocket = ja.sparse.from_dict({"algorithm": "rocket"}).lower()
    assert dataclasses.asdict(rocket) == {
        "window_size": 32,
        "kernel_size": 63,
        "prompt_budget": 2048,
        "topr": 128,
        "topk": 64,
        "page_size": 4,
        "kt_cache_dtype": "float8_e5m2",
    }
    dsa = ja.sparse.from_dict({"algorithm": "DSA", "index_topk": None})
    assert (dsa.index_n_heads, dsa.index_head_dim, dsa.index_topk) == (64, 128, 2048)
    assert (dsa.skip_indexer_for_short_seqs, dsa.indexer_max_chunk_size) == (True, 32768)


@pytest.mark.parametrize(
    ("one", "same", "other"),
    [
        (RocketConfig(topr=64), RocketConfig(topr=64.0, seq_len_threshold=9), RocketConfig()),
        (
            DSAConfig(),
            DSAConfig(use_cute_dsl_topk=True, q_split_threshold=-1, indexer_max_chunk_size=4096),
            DSAConfig(indexer_k_dtype="fp8"),
        ),
        (
            SkipSoftmaxConfig(threshold_scale_factor=1, dense_layers=[2, 0, 2]),
            SkipSoftmaxConfig(
                threshold_scale_factor={"prefill": 1.0, "decode": 1},
                target_sparsity=0.5,
                dense_layers=(0, 2),
            ),
            SkipSoftmaxConfig(threshold_scale_factor={"prefill": 1}, dense_layers=(0, 2)),
        ),
        (
            SkipSoftmaxConfig(target_sparsity={"prefill": 0.5}, calibration=CURVES),
            SkipSoftmaxConfig(threshold_scale_factor={"prefill": 2 * math.exp(1.5), "decode": 0}),
            SkipSoftmaxConfig(target_sparsity={"prefill": 0.6}, calibration=CURVES),
        ),
        (StreamingConfig(), StreamingConfig(sink_tokens=4.0), StreamingConfig(sink_tokens=0)),
    ],
)
def test_equal_configs_share_a_trace(one, same, other):
    traced = []
    step = jax.jit(lambda params: traced.append(params))
    for config in one, same, other:
        assert {dataclasses.replace(config)} == {config}
        step(config.lower())
    assert traced == [one.lower(), other.lower()]


@pytest.mark.parametrize(
    ("algorithm", "fields", "message"),
    [
        ("rocketkv", {}, "Did you mean 'rocket'"),
        ("skip-softmax", {}, "Did you mean 'skip_softmax'"),
        (["rocket"], {}, "algorithm cannot be"),
        ("rocket", {"top_k": 1}, "no field 'top_k'. Did you mean 'topk'"),
        ("rocket", {"topk": 0}, "topk must be from 1"),
        ("rocket", {"topk": 10**400}, "topk must be from 1"),
        ("rocket", {"topk": True}, "topk must be a number"),
        ("rocket", {"topk": "64"}, "topk must be a number"),
        ("rocket", {"topr": 1.5}, "topr must be a whole number"),
        ("rocket", {"prompt_budget": 8}, "at least window_size=32"),
        ("rocket", {"kt_cache_dtype": "fp8_e5m2"}, "Did you mean 'float8_e5m2'"),
        ("dsa", {"indexer_k_dtype": "fp4"}, "indexer_k_dtype cannot be 'fp4'"),
        ("dsa", {"indexer_rope_interleave": True}, "Rope(interleaved=True)"),
        ("dsa", {"use_cute_dsl_topk": "no"}, "use_cute_dsl_topk must be"),
        ("streaming", {"sink_tokens": -1}, "sink_tokens must be from 0"),
        ("skip_softmax", {}, "needs threshold_scale_factor"),
        ("skip_softmax", {"threshold_scale_factor": math.nan}, "at least 0 and finite"),
        ("skip_softmax", {"threshold_scale_factor": {}}, "prefill, decode or both"),
        ("skip_softmax", {"threshold_scale_factor": {"prefil": 1}}, "Did you mean 'prefill'"),
        ("skip_softmax", {"target_sparsity": 50}, "from 0 to 1"),
        ("skip_softmax", {"target_sparsity": 0.5, "calibration": CURVES}, "calibration for decode"),
        ("skip_softmax", {"calibration": CURVES | {"formula": "exit()"}}, "formula can only be"),
        ("skip_softmax", {"dense_layers": "01"}, "a list of layer numbers"),
    ],
)
def test_bad_fields_are_refused(algorithm, fields, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        ja.sparse.from_dict({"algorithm": algorithm, **fields})


GOOD_FILES = {
    "yaml": YAML,
    "json": JSON,
    "bom and crlf": YAML.replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16": YAML.encode("utf-16"),
    "utf-16 with no mark": JSON.encode("utf-16-le"),
    "cp1252": YAML.encode("cp1252"),
    "document marks": f"---\n{YAML}---\n",
    "a tag in another section": YAML + "shape: !!python/tuple [1, 2]\n",
    "a cycle in another section": YAML + "loop: &a [*a]\n",
    "merged": "base: &b {algorithm: dsa}\n" + YAML.replace("  algo", "  <<: *b\n  algo"),
    "trailing comma": JSON.replace("500", "500,"),
    "python": repr(FIELDS),
}


@pytest.mark.parametrize("content", GOOD_FILES.values(), ids=GOOD_FILES)
def test_files_as_people_save_them(tmp_path, content):
    assert ja.sparse.load(saved(tmp_path, content)) == WANTED


BOMB = "a0: &a0 [1, 1]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(40))
BAD_FILES = [
    ("", "must hold fields"),
    ("max_batch_size: 8", "no `algorithm`"),
    (YAML.replace("attention", "attn"), "Did you mean 'sparse_attention_config'"),
    ("sparse_attention_config:\nalgorithm: rocket", "indented under it"),
    ("sparse_attention_config:\n  algorithm: rocket\ntopk: 8", "topk is beside"),
    (YAML.replace("  algo", "\talgo"), "line 5"),
    (YAML.replace("  algo", "\talgo"), "not tabs"),
    ("// why\n" + json.dumps(FIELDS), "Begin comments with #"),
    (YAML + "    decode: 5", "'decode' is given twice"),
    ('{"algorithm": "rocket", "topk": 1, "topk": 2}', "'topk' is given twice"),
    ('{\n// why\n"algorithm": "rocket"}', "not valid JSON"),
    (YAML.replace("500", "0500"), "must be a number, got '0500'"),
    (YAML.replace("500", "1,5"), "must be a number, got '1,5'"),
    (YAML.replace("500", "!!python/object/apply:sys.exit []"), "Use a plain value"),
    (YAML.replace("500", "&a [*a]"), "contains itself"),
    (BOMB + YAML.replace("500", "*a40"), "Check its aliases"),
    (f"{YAML}---\n{YAML}", "several YAML documents"),
    ('{"a": ' * 100_000, "nests too deep"),
    ("#" * 2**21, "too large"),
    (bytes(range(1, 256)), "not valid YAML"),
]


@pytest.mark.parametrize(("content", "message"), BAD_FILES, ids=[m for _, m in BAD_FILES])
def test_bad_files_name_the_cause(tmp_path, content, message):
    with pytest.raises(ValueError, match=f"options: .*{re.escape(message)}"):
        ja.sparse.load(saved(tmp_path, content))


def test_text_from_a_shell(tmp_path):
    for text in json.dumps(FIELDS), json.dumps(FIELDS).replace('"', ""):
        assert ja.sparse.load(text) == WANTED
    for text in "{algorithm:rocket}", "'{algorithm: rocket}'", '{"algorithm":', "algorithm:rocket":
        with pytest.raises(ValueError, match="A shell needs quotes"):
            ja.sparse.load(text)
    with pytest.raises(ValueError, match="Give a YAML or JSON file"):
        ja.sparse.load(tmp_path)


def test_only_yaml_needs_pyyaml(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "yaml", None)
    assert ja.sparse.load(JSON) == WANTED
    with pytest.raises(ImportError, match=r"\[yaml\]"):
        ja.sparse.load(saved(tmp_path, YAML))


def test_a_registered_config_loads_like_the_others(monkeypatch):
    monkeypatch.setattr(_config, "_REGISTERED", dict(_config._REGISTERED))

    @dataclasses.dataclass(frozen=True)
    class Recent(ja.sparse.Config):
        algorithm = "rocket"
        keys: int

        def lower(self):
            return StreamingConfig(window_size=self.keys).lower()

    with pytest.raises(ValueError, match="taken by RocketConfig"):
        ja.sparse.register(Recent)
    Recent.algorithm = "recent"
    ja.sparse.register(Recent)
    assert ja.sparse.load('{"algorithm": "recent", "keys": 3}') == Recent(3)
    with pytest.raises(ValueError, match="Did you mean 'keys'"):
        ja.sparse.from_dict({"algorithm": "recent", "key": 3})
    with pytest.raises(ValueError, match=r"missing .* 'keys'"):
        ja.sparse.from_dict({"algorithm": "recent"})


def test_tensorrt_llm_s_own_defaults_load():
    """Every field of its 1.4.0rc4 reference, which has all those of 1.3."""
    dsa = dict.fromkeys(["seq_len_threshold", "index_n_heads", "index_head_dim", "index_topk"])
    dsa |= dict.fromkeys(["indexer_max_chunk_size", "index_share_for_mtp_iteration"])
    on = "skip_indexer_for_short_seqs", "use_cute_dsl_paged_mqa_logits", "use_self_sampling_topk"
    off = "use_cute_dsl_topk", "indexer_rope_interleave", "enable_heuristic_topk"
    off += "use_gvr_emission", "gvr_deterministic_topk", "enable_kv_cache_offload"
    dsa |= dict.fromkeys(on, True) | dict.fromkeys(off, False) | {"q_split_threshold": 8192}
    dsa["kv_cache_offload_config"] = {"gpu_cache_factor": 2.0, "host_history_size": None}
    config = ja.sparse.load(json.dumps({"algorithm": "dsa", "indexer_k_dtype": "fp8"} | dsa))
    assert hash(config) and config.lower() == DSAConfig(indexer_k_dtype="fp8").lower()
    assert (
        ja.sparse.from_dict(FIELDS | {"target_sparsity": None, "uses_spcompress": False}) == WANTED
    )


@pytest.mark.parametrize(
    ("fields", "name"),
    [
        (FIELDS, "uses_spcompress"),
        ({"algorithm": "dsa"}, "index_share_for_mtp_iteration"),
        ({"algorithm": "dsa"}, "enable_kv_cache_offload"),
    ],
)
def test_what_we_lack_is_refused_when_it_is_on(fields, name):
    with pytest.raises(ValueError, match=f"{name} cannot be set"):
        ja.sparse.from_dict(fields | {name: True})


@pytest.mark.parametrize("curve", [{"a": 2, "b": 3}, {"coefficients": {"a": 2, "b": 3}}])
def test_one_curve_serves_both_phases(curve):
    calibration = {"formula": CURVES["formula"]} | curve
    params = SkipSoftmaxConfig(target_sparsity=0.5, calibration=calibration).lower()
    assert params.prefill == params.decode == 2 * math.exp(1.5)
    with pytest.raises(ValueError, match="Keep one kind"):
        SkipSoftmaxConfig(target_sparsity=0.5, calibration=CURVES | curve)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("{dtype: fp8}", r"kv_cache_config.dtype='fp8' is not applied.*kv_dtype"),
        ("{dtype: auto, max_attention_window: [512]}", r"max_attention_window=\[512\].*window="),
        ("{sink_token_length: 4}", r"sink_token_length=4 .*streaming"),
        ("!odd {}", r"kv_cache_config is not applied"),
    ],
)
def test_settings_beside_ours_that_change_the_result_warn(tmp_path, setting, message):
    path = saved(tmp_path, YAML.replace("{enable_block_reuse: false}", setting))
    with pytest.warns(UserWarning, match=message) as caught:
        assert ja.sparse.load(path) == WANTED
    assert len(caught) == 1

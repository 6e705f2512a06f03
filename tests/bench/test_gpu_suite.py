"""The GPU suite's own code, at toy sizes in the interpreter."""

import dataclasses
import functools
import json
import subprocess
import sys

import jax
import numpy as np
import pytest

import jaxattn as ja
from bench import gpu, llama, measure, model, peers, sweep, tunings
from bench.case import Skip
from jaxattn.testing import interpret_gpu, timing
from jaxattn.testing.conformance.recurrent import RecurrentCase
from jaxattn.testing.timing import Workload
from pallas_kernels.config import Tuning
from tests.support import EXHAUSTIVE, MATRIX, fresh_trace, needs_interpreter

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="`python -m bench` does it")

toy = functools.partial(Workload, heads=2, kv_heads=1)
TOY = gpu.Sizes(
    toy("long prefill", 64, (64,)),
    toy("short prefill", 48, (48,)),
    toy("batch decode", 1, (64, 64)),
    toy("long decode", 1, (256,)),
    toy("ragged decode", 1, (20, 200, 7)),
    toy("chat turn", 8, (200,)),
    toy("short decode", 1, (20, 20, 20)),
    append_layers=2,
    copy_bytes=4096,
    recurrent=(
        RecurrentCase("decode", "gated_delta_rule", ((1, 1),) * 2),
        RecurrentCase("prefill", "mamba2", ((70, 0),)),
    ),
    recurrent_layers=2,
)
TOY_MODEL = dataclasses.replace(
    llama.LLAMA_3_8B, vocab_size=64, features=32, mlp_features=48, layers=2, heads=2, kv_heads=1
)


@pytest.fixture(autouse=True)
def _briefly(monkeypatch):
    monkeypatch.setattr(measure, "SECONDS", 0)


@needs_interpreter
@pytest.mark.parametrize(
    "name",
    [
        "copy bandwidth",
        "conformance decode, bfloat16",
        "mosaic pages of 64, planned: short prefill",
        "mosaic pages of 16, with planning: ragged decode",
        pytest.param("mosaic pages of 16, planned: chat turn", marks=EXHAUSTIVE),
        "recurrent gated_delta_rule: decode",
        pytest.param("recurrent mamba2: prefill", marks=EXHAUSTIVE),
        "conformance causal_conv/decode, bfloat16",
        pytest.param("training jaxattn: short prefill", marks=EXHAUSTIVE),
        pytest.param("conformance gradients/causal, bfloat16", marks=EXHAUSTIVE),
    ],
)
def test_rows_from_the_interpreter_say_so(name):
    with interpret_gpu():
        rows = gpu.cases(TOY)[name]()
    assert json.loads(json.dumps(rows)) == rows
    assert all(row["group"].startswith("NOT A GPU TIMING") and not row["on_gpu"] for row in rows)


@needs_interpreter
@pytest.mark.exhaustive
@pytest.mark.parametrize("name", [name for name in gpu.cases(TOY) if name.startswith("feature")])
def test_features_and_sparse_paths_agree_with_xla(name):
    with interpret_gpu():
        [row] = gpu.cases(TOY)[name]()
    assert row["error"] <= 0.02 and row["group"].startswith("NOT A GPU TIMING")


@needs_interpreter
@pytest.mark.parametrize(
    "name",
    [pytest.param("short decode", marks=EXHAUSTIVE), pytest.param("short prefill", marks=MATRIX)],
)
def test_the_append_is_timed_alone_and_in_attend(name):
    with interpret_gpu():
        rows = gpu.cases(TOY)[f"append alone and in attend: {name}"]()
    alone, reading, both, difference = (row["value"] for row in json.loads(json.dumps(rows)))
    assert min(alone, reading, both) > 0 and difference == both - reading
    assert all(row["group"].startswith("NOT A GPU TIMING") and not row["on_gpu"] for row in rows)


@needs_interpreter
@pytest.mark.exhaustive
@pytest.mark.matrix
@pytest.mark.parametrize("broken", ["append", "attend"])
def test_an_append_that_writes_nothing_is_never_timed(broken, monkeypatch):
    real = getattr(ja, broken)

    def append(cache, meta, *new, **options):
        return cache if meta.max_q_len == 1 else real(cache, meta, *new, **options)

    def attend(cache, meta, q, k, v, **options):
        return real(cache, meta, q, None, None, **options)

    monkeypatch.setattr(ja, broken, {"append": append, "attend": attend}[broken])
    monkeypatch.delattr(timing, "time_launches")
    with pytest.raises(AssertionError, match="off by"), interpret_gpu(), fresh_trace(object()):
        gpu.cases(TOY)["append alone and in attend: short decode"]()


@needs_interpreter
@pytest.mark.exhaustive
def test_a_models_step_is_timed_unrolled_and_scanned():
    with interpret_gpu():
        rows = llama.decode_step("toy", TOY_MODEL, TOY.append_decode)
    assert [row["name"] for row in json.loads(json.dumps(rows))] == ["unrolled", "scanned"]
    assert all(row["error"] < 0.03 and row["group"].startswith("NOT A GPU TIMING") for row in rows)


@needs_interpreter
@pytest.mark.exhaustive
@pytest.mark.matrix
def test_a_model_with_wrong_attention_is_never_timed(monkeypatch):
    def attend(*args, backend, real=ja.attend, **options):
        scale = {"scale": 0.05} if backend == "mosaic" else {}
        return real(*args, backend="xla", **options | scale)

    monkeypatch.setattr(ja, "attend", attend)
    monkeypatch.delattr(timing, "time_launches")
    with pytest.raises(AssertionError, match="from xla's"), interpret_gpu():
        llama.decode_step("toy", TOY_MODEL, TOY.append_decode)


@needs_interpreter
def test_a_recurrence_that_keeps_no_state_is_never_timed(monkeypatch):
    def forgetful(cache, *args, backend, real=ja.gated_delta_rule, **options):
        out, after = real(cache, *args, backend="xla", **options)
        return out, cache if backend == "mosaic" else after

    monkeypatch.setattr(ja, "gated_delta_rule", forgetful)
    monkeypatch.delattr(timing, "time_launches")
    with pytest.raises(AssertionError, match="from xla's"), interpret_gpu():
        gpu.cases(TOY)["recurrent gated_delta_rule: decode"]()


@needs_interpreter
def test_a_model_that_does_not_fit_the_card_is_skipped(monkeypatch):
    card = type("Card", (), {"memory_stats": lambda: {"bytes_limit": 18e9}})
    [case] = model.CASES.values()
    with interpret_gpu(), monkeypatch.context() as patch:
        patch.setattr(jax, "devices", lambda: [card])
        with pytest.raises(Skip, match="needs 29 GB"):
            case()


@needs_interpreter
def test_a_sweep_runs_its_candidate_and_an_interpreted_one_never_wins():
    cases = sweep.cases(TOY.batch_decode).values()
    candidates = zip(sweep.candidates(TOY.batch_decode), cases, strict=True)
    tuning, case = next(pair for pair in candidates if pair[0].blocks_per_sm == 2)
    with interpret_gpu() as recording:
        [row] = case()
    assert {np.prod(launch.grid) for launch in recording.launches} == {2 * 3}  # 3 SMs
    assert Tuning(**row["sweep"]["tuning"]) == tuning
    assert tunings.winners({"cases": {"gpu/sweep": {"rows": [row]}}}) == []
    assert tunings.winners({"cases": {"gpu/sweep": {"rows": [row | {"on_gpu": True}]}}})


@pytest.mark.parametrize("head_dim", [64, 128, 256])
@pytest.mark.parametrize("workload", [gpu.FULL.long_prefill, gpu.FULL.batch_decode])
@pytest.mark.skipif(jax.__version_info__ < (0, 11, 2), reason="the kernels need JAX 0.11.2")
def test_a_sweep_starts_from_the_stored_tuning(workload, head_dim):
    first, *rest = sweep.candidates(dataclasses.replace(workload, head_dim=head_dim))
    assert first == Tuning(**tunings.stored()["sm_90a"][workload.phase][str(head_dim)])
    assert rest and first not in rest


def test_every_case_is_skipped_with_no_gpu():
    for name, case in (gpu.CASES | model.CASES).items():
        if not name.startswith("Flash"):
            with pytest.raises(Skip):
                case()


def test_the_gpu_suites_load_without_flax():
    program = (
        "import sys; sys.modules['flax'] = None; from bench import gpu, model; "
        "[case() for case in model.CASES.values()]"
    )
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "Skip: flax is not installed" in result.stderr


def test_only_an_absent_peer_is_skipped(tmp_path, monkeypatch):
    (tmp_path / "broken_peer.py").write_text("import its_missing_dependency")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(Skip, match="not installed"):
        peers.optional("absent_peer.ops")
    with pytest.raises(ModuleNotFoundError):
        peers.optional("broken_peer")


@pytest.mark.parametrize("workload", [TOY.short_prefill, TOY.batch_decode])
def test_the_dense_layout_is_the_same_problem(workload):
    workload = dataclasses.replace(workload, heads=4, kv_heads=2)
    given = workload.inputs()
    fn, args = peers.cudnn_dense(workload, given)
    workload.verify(fn(*args, implementation="xla"), given)


@needs_interpreter
@pytest.mark.parametrize("spoil", [lambda x: x.at[-1, 1].multiply(1.05), lambda x: x * np.nan])
def test_a_wrong_result_is_never_timed(spoil, monkeypatch):
    def prepare(workload, given):
        fn, args = workload.call(given, "xla")
        return lambda *args: spoil(fn(*args)), args

    monkeypatch.delattr(timing.Repeated, "time")
    with pytest.raises(AssertionError, match=r"off by|not finite"), interpret_gpu():
        measure.attention("wrong", prepare, TOY.batch_decode)


def test_counts():
    assert Workload("", 3, (5,), 4, 2, 8).flops == 4 * (3 + 4 + 5) * 4 * 8
    assert gpu.FULL.batch_decode.kv_bytes == 2**30
    assert gpu.FULL.batch_decode.rate(1.0) == (2**30 / 1e9, "GB/s")


def test_repeated_calls_are_not_merged_and_share_no_small_buffer():
    x = jax.numpy.ones((64, 64))
    repeated = timing.Repeated(lambda x: x @ x, [x], calls=3)
    assert repeated.compiled.cost_analysis()["flops"] == 3 * 2 * 64**3
    copies = [copy for [copy] in timing.argument_sets([x], 3)]
    assert len({copy.unsafe_buffer_pointer() for copy in copies}) == 3


def test_launch_latency_is_not_counted(monkeypatch):
    """On a made-up clock, a launch takes the host 30, the device 100, and 50 to be seen."""
    now = free = 0

    def launch():
        nonlocal now, free
        now += 30
        free = max(free, now) + 100
        return free

    def wait(end):
        nonlocal now
        now = max(now, end + 50)

    monkeypatch.setattr(timing, "time", type("Clock", (), {"perf_counter": lambda: now}))
    assert timing.time_launches(launch, wait, calls=4, seconds=2000) == (25, 0, 0.3)

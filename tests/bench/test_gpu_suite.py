"""The GPU suite's own code, at toy sizes in the interpreter."""

import dataclasses
import functools
import json

import jax
import numpy as np
import pytest

from bench import gpu, measure, peers, sweep, tunings
from bench.case import Skip
from jaxattn.testing import interpret_gpu, timing
from jaxattn.testing.timing import Workload
from pallas_kernels.config import Tuning
from tests.support import needs_interpreter

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="`python -m bench` does it")

toy = functools.partial(Workload, heads=2, kv_heads=1)
TOY = gpu.Sizes(
    toy("long prefill", 64, (64,)),
    toy("short prefill", 48, (48,)),
    toy("batch decode", 1, (64, 64)),
    toy("long decode", 1, (256,)),
    toy("ragged decode", 1, (20, 200, 7)),
    copy_bytes=4096,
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
    for name, case in gpu.CASES.items():
        if not name.startswith("Flash"):
            with pytest.raises(Skip):
                case()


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

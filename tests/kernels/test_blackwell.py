"""The tcgen05 kernel: when it runs, its rare rescaling, and its machine code."""

import dataclasses
import functools

import jax
import pytest

import jaxattn as ja
from bench import blackwell, sweep
from bench.gpu import FULL
from bench.offline import compile_kernels, decode_traffic
from jaxattn.testing import conformance, interpret_gpu
from pallas_kernels import assume_arch
from pallas_kernels.config import Tuning
from pallas_kernels.tuning import override_tuning
from tests.kernels import scenes
from tests.kernels.test_machine_code import assert_fits
from tests.support import EXHAUSTIVE, MATRIX, case, fresh_trace, needs_compiler, needs_interpreter

pytestmark = needs_interpreter
on_b200 = functools.partial(interpret_gpu, "sm_100a")


def uses_tcgen05(one):
    call = conformance.call(one, backend="mosaic")
    return "tcgen05_mma" in str(jax.make_jaxpr(call)(*conformance.inputs(one, "float16")))


@pytest.mark.parametrize("arch", ["sm_100a", "sm_103a"])
def test_the_table_says_which_kernel_runs_and_a_tuning_can_choose(arch):
    def answers():
        lines = (line.split("  ") for line in ja.backends.describe().splitlines())
        return {cells[0]: [c.strip() for c in cells if "yes," in c] for cells in lines}

    one = case("decode")
    with assume_arch(arch):
        found = answers()
        assert found["decode"] == found["NVFP4 pages"] == found["tree mask"] == ["yes, tcgen05"]
        assert found["head size 80"] == found["MLA, 512 + 64"] == ["yes, mma"]
        assert uses_tcgen05(one) and not uses_tcgen05(dataclasses.replace(one, head_dim=80))
        with override_tuning(Tuning(64, 2)):
            assert answers()["decode"] == ["yes, mma"] and not uses_tcgen05(one)


@pytest.mark.parametrize(
    ("arch", "tuning", "name", "reason"),
    [
        ("sm_90a", Tuning(128, 2, tcgen05=True), "decode", "a GPU with tensor memory"),
        ("sm_100a", Tuning(128, 2, tcgen05=True), "head-80", "multiples of 64"),
        ("sm_100a", Tuning(128, 1, 2, tcgen05=True), "head-256", "too many consumers"),
        ("sm_100a", Tuning(32, 2, tcgen05=True), "decode", "64 or 128 keys"),
        ("sm_100a", Tuning(128, 2, overlap=True, tcgen05=True), "decode", "Hopper's options"),
        ("sm_100a", Tuning(128, 2, tcgen05=True), "head-256", "shared memory"),
    ],
)
def test_a_tuning_that_cannot_run_is_refused(arch, tuning, name, reason):
    with assume_arch(arch), override_tuning(tuning), pytest.raises(ja.Unsupported, match=reason):
        conformance.check(case(name), backend="mosaic")


@pytest.mark.parametrize("workload", [FULL.long_prefill, FULL.batch_decode], ids=lambda w: w.phase)
def test_the_sweep_tries_both_kernels_first(workload):
    with assume_arch("sm_100a"):
        kinds = [tuning.tcgen05 for tuning in sweep.candidates(workload)]
    assert kinds[:2] == [True, False] and {True, False} == set(kinds[2:])


@pytest.mark.parametrize("tokens", [1, pytest.param(70, marks=EXHAUSTIVE)])
def test_a_peak_that_rises_rescales_the_sum(tokens):
    scenes.check_rising_peak(on_b200, tokens)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("name", "value"),
    [("_SLACK", 24), ("any_row", lambda *_: False)],
    ids=["a slack past float16", "no rescaling"],
)
def test_that_check_can_fail(monkeypatch, name, value):
    monkeypatch.setattr(f"pallas_kernels.blackwell._consumer.{name}", value)
    with fresh_trace(object()), pytest.raises(AssertionError):
        scenes.check_rising_peak(on_b200, 1)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "tuning", [Tuning(64, 1, tcgen05=True), Tuning(64, 3, 2, tcgen05=True), Tuning(64, 2)], ids=str
)
def test_tuning_does_not_change_the_result(tuning):
    with on_b200(), override_tuning(tuning):
        conformance.check(case("window-over-many-tiles"), backend="mosaic")
        conformance.check(case("one-long-among-short"), backend="mosaic")


@pytest.mark.exhaustive
def test_decode_reads_each_byte_once():
    assert 1 <= decode_traffic([4096] * 3, sms=5, kv_heads=2, arch="sm_100a")[0] <= 1.02


@pytest.mark.exhaustive
def test_rocket_reads_its_chosen_pages():
    assert "paged_choose" in scenes.check_rocket(on_b200)


@needs_compiler
@pytest.mark.parametrize(
    "head_dim",
    [pytest.param(n, marks=EXHAUSTIVE if n == 128 else MATRIX) for n in blackwell.TOKAMAX],
)
def test_the_main_loops(head_dim):
    kernels = compile_kernels("b200", head_dim=head_dim)
    assert_fits("b200", kernels.values())
    loops = blackwell.step_loops(kernels["prefill"])
    ours, keys = (
        loops.per_tile(loops.softmax) + loops.per_tile(loops.matmuls),
        64 if head_dim > 128 else 128,
    )
    assert loops.matmuls.opcodes["UTCHMMA"] == (head_dim + keys) // 16
    assert keys <= loops.softmax.opcodes["MUFU"] < keys + 8
    assert ours <= sum(blackwell.TOKAMAX[head_dim])
    if head_dim == 128:  # A step of decode has 64 KB.
        assert ours <= 600
        assert max(loop.cycles for loop in blackwell.step_loops(kernels["decode"])) < 2400

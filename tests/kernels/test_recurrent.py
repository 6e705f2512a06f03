"""The recurrent kernels, interpreted and compiled. `recurrent_proofs` runs them from their PTX."""

import dataclasses

import jax
import jax.numpy as jnp
import pytest

import jaxattn as ja
from bench import recurrent as sizes
from bench.launches import cost_of
from jaxattn.testing import GPUS, interpret_gpu
from jaxattn.testing.conformance import recurrent
from pallas_kernels import assume_arch
from tests.kernels import recurrent_proofs
from tests.kernels.recurrent_proofs import BY_NAME
from tests.kernels.test_machine_code import assert_fits
from tests.support import (
    EXHAUSTIVE,
    MATRIX,
    able_to_run,
    every_other_is_quick,
    marks_for_mma,
    needs_compiler,
    needs_interpreter,
)

RULES = "gated_delta_rule", "mamba2", "causal_conv"


@pytest.mark.strict
@pytest.mark.parametrize("case", every_other_is_quick(recurrent.CASES), ids=str)
def test_on_hopper(case):
    with able_to_run("mosaic"):
        recurrent.check(case, backend="mosaic")


@needs_interpreter
@pytest.mark.parametrize(
    "case",
    [pytest.param(c, marks=() if "128x64" in c.name else EXHAUSTIVE) for c in recurrent.CASES[:22]],
    ids=str,
)
def test_with_mma(case):
    with interpret_gpu("sm_80"):
        recurrent.check(case, backend="mosaic", dtype=jnp.float16)


def test_a_fixed_batch_in_a_scan():
    recurrent_proofs.check_in_place(lambda: able_to_run("mosaic"))


@needs_interpreter
@pytest.mark.parametrize("rule", RULES[:2])
def test_decode_reads_each_byte_once(rule):
    assert 1 <= sizes.traffic(sizes.STEPS[f"{rule}, decode 64"], seqs=1) <= 1.05


@needs_interpreter
@pytest.mark.parametrize(
    ("name", "changes", "dtype", "message"),
    [
        ("mamba2/mixed", {}, "float32", "prefill needs bfloat16 or float16"),
        ("mamba2/decode", {"shape": (2, 256, 64)}, "bfloat16", "up to 128"),
        ("causal_conv/decode", {"shape": (4, 7)}, "bfloat16", "must be even"),
    ],
)
def test_auto_takes_xla_for_what_is_refused(name, changes, dtype, message, monkeypatch):
    monkeypatch.setattr(ja.backends._choice, "_warned", set())
    case = dataclasses.replace(BY_NAME[name], **changes)
    with assume_arch("sm_90a"):
        with pytest.raises(ja.Unsupported, match=message):
            recurrent.check(case, backend="mosaic", dtype=dtype)
        with pytest.warns(UserWarning, match=message):
            recurrent.check(case, backend="auto", dtype=dtype)


@needs_compiler
@pytest.mark.parametrize(
    ("gpu", "rule"),
    [
        pytest.param(gpu, rule, marks=marks_for_mma(gpu) if usual else MATRIX)
        for gpu in GPUS
        for rule in RULES[:2]
        for usual in [rule == RULES[0] or gpu == "h100"]
    ],
)
def test_prefill_fits_with_no_spills(gpu, rule):
    report = sizes.compile_layers(sizes.STEPS[f"{rule}, prefill 2k"], 1, gpu)
    assert_fits(gpu, report.kernels)
    matmul = "HGMMA" if gpu == "h100" else "HMMA"
    on_tensor_cores = {k.name for k in report.kernels if any(loop[matmul] for loop in k.loops)}
    assert on_tensor_cores == {"recurrent_within", "recurrent_across"}
    assert report.temp_bytes < 20e6 < report.alias_bytes / 20 and cost_of(report).waits == 0


@needs_compiler
@pytest.mark.exhaustive
@pytest.mark.parametrize("rule", RULES)
def test_decode_is_one_launch_and_writes_only_its_output(rule):
    step = sizes.STEPS[f"{rule}, decode 64"]
    report = sizes.compile_layers(step, 3, "h100")
    assert_fits("h100", report.kernels)
    launches, written, waits = cost_of(report)
    assert (launches, waits) == (3, 0) and written <= 3 * 2**20


@needs_compiler
@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["gated_delta_rule, prefill 2k", "mamba2, decode 64"])
def test_xla_copies_no_pool_on_a_gpu(name):
    report = sizes.compile_layers(sizes.STEPS[name], 2, "h100", "xla")
    assert report.temp_bytes < report.alias_bytes / 3


@needs_compiler
@pytest.mark.exhaustive
def test_the_kernels_compile_with_64_bit_types():
    with jax.enable_x64():
        for rule, name in zip(RULES[1:], ("mixed", "decode"), strict=True):
            assert_fits("h100", sizes.compile_layers(BY_NAME[f"{rule}/{name}"], 1, "h100").kernels)

"""The paths that conformance on Hopper does not reach: other generations, and other tunings."""

import os
import subprocess
import sys

import pytest

import jaxattn as ja
from bench.offline import decode_traffic
from jaxattn.testing import conformance, interpret_gpu
from pallas_kernels import assume_arch
from pallas_kernels.config import Tuning
from pallas_kernels.tuning import override_tuning
from tests.support import EXHAUSTIVE, MATRIX, case, needs_interpreter

pytestmark = [needs_interpreter, pytest.mark.strict]


def generations():
    """sm_80 and sm_100a share out the cases. The others differ from them in tuning, and in fp8."""
    for turn, arch in enumerate(("sm_80", "sm_100a", "sm_86", "sm_89", "sm_120a")):
        for index, one in enumerate(conformance.CASES):
            by_size = one.name in ("mixed", "decode", "head-256", "window-over-many-tiles")
            if one.name == "mixed":
                marks = () if turn < 2 else EXHAUSTIVE
            elif turn < 2:
                marks = EXHAUSTIVE if index % 2 == turn else MATRIX
            elif by_size or one.name.startswith("both+"):
                marks = EXHAUSTIVE if one.name in ("head-256", "both+fp8") else MATRIX
            else:
                continue
            yield pytest.param(arch, one, marks=marks, id=f"{arch}-{one}")


@pytest.mark.parametrize(("arch", "one"), list(generations()))
def test_other_generations(arch, one):
    columns = 128 if one.kv_dtype and not one.latent else 64
    needs_tma = one.head_dim % columns or one.page_size % 16
    too_large = one.head_dim == 512 or (one.head_dim == 576 and arch not in ("sm_80", "sm_100a"))
    if too_large or (needs_tma and not arch.endswith("a")):
        with assume_arch(arch), pytest.raises(ja.Unsupported, match=r"multiple|shared memory"):
            conformance.check(one, backend="mosaic")
    else:
        with interpret_gpu(arch):
            conformance.check(one, backend="mosaic")


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "tuning",
    [
        Tuning(128, 2, consumers=2, overlap=True, q_in_registers=True),
        Tuning(64, 3, consumers=2, overlap=True),
        Tuning(256, 2, overlap=True, q_in_registers=True),
        Tuning(64, 1),
    ],
    ids=str,
)
def test_tuning_does_not_change_the_result(tuning):
    with interpret_gpu(), override_tuning(tuning):
        conformance.check(case("window-over-many-tiles"), backend="mosaic")
        if tuning.consumers == 1:
            conformance.check(case("one-long-among-short"), backend="mosaic")


@pytest.mark.parametrize("kv_lens", [[1024] * 8, [8192], [6000, *range(100, 400, 43)]], ids=len)
def test_decode_reads_each_byte_once_and_shares_the_work_evenly(kv_lens):
    fetched, busiest = decode_traffic(kv_lens, sms=5, kv_heads=2)
    assert 1 <= fetched <= 1.08 and busiest <= 1.1  # Queries weigh more at this small size.


def test_a_window_costs_what_its_own_tokens_cost():
    with interpret_gpu() as recording:
        conformance.check(case("window-128-over-32k"), backend="mosaic")
    pages = sum(launch.copied_bytes[:, 1:3].sum() for launch in recording.launches)
    keys = 8 * 16 + 10 * 16  # The pages that hold keys 32640 to 32767, and 31867 to 32000.
    assert pages == keys * 2 * 64 * 2


IN_JAX_INTERPRETER = """
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxattn.testing import conformance
from pallas_kernels import assume_arch

case = conformance.Case("both phases", ((1, 600), (40, 430)), head_dim=128, page_size=64)
with plgpu.force_gpu_interpret_mode(plgpu.InterpretGPUParams(detect_races=True)):
    with assume_arch("sm_90a"):
        print(conformance.check(case, backend="mosaic"))
"""


@pytest.mark.exhaustive
def test_jax_own_interpreter_agrees():
    """A second opinion on `interpret_gpu`. It needs spare threads, or it may hang."""
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "PJRT_NPROC": "8"}
    command = [sys.executable, "-c", IN_JAX_INTERPRETER]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=400)
    assert done.stdout.startswith("Errors("), done.stderr[-3000:]

"""The paths that conformance on Hopper does not reach: other generations, and other tunings."""

import dataclasses
import functools
import os
import subprocess
import sys

import numpy as np
import pytest

import jaxattn as ja
from bench.offline import decode_traffic
from jaxattn.testing import conformance, interpret_gpu
from pallas_kernels import assume_arch
from pallas_kernels.config import Tuning
from pallas_kernels.tuning import override_tuning
from tests.kernels import scenes
from tests.support import EXHAUSTIVE, MATRIX, case, needs_interpreter

pytestmark = [needs_interpreter, pytest.mark.strict]


def generations():
    """In CI, sm_80 and sm_100a take a third each. The others differ in tuning, and in fp8."""
    for turn, arch in enumerate(("sm_80", "sm_100a", "sm_86", "sm_89", "sm_120a")):
        for index, one in enumerate(conformance.CASES):
            by_size = one.name in ("mixed", "decode", "head-256", "window-over-many-tiles")
            if one.name == "mixed":
                marks = () if turn < 2 else EXHAUSTIVE
            elif turn < 2:
                marks = EXHAUSTIVE if index % 3 == turn else MATRIX
            elif by_size or one.name.startswith("both+"):
                marks = EXHAUSTIVE if one.name in ("head-256", "both+fp8") else MATRIX
            else:
                continue
            yield pytest.param(arch, one, marks=marks, id=f"{arch}-{one}")


@pytest.mark.parametrize(("arch", "one"), list(generations()))
def test_other_generations(arch, one):
    columns = 128 if one.kv_dtype and not one.latent else 64
    needs_tma = (one.head_dim % columns or one.page_size % 16) and one.kv_dtype != "float4_e2m1fn"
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


@pytest.mark.exhaustive
def test_decode_reads_4_bit_pages_as_they_are_stored():
    assert 1 <= decode_traffic([8192], sms=5, kv_heads=2, kv_dtype="float4_e2m1fn")[0] <= 1.05


def test_a_window_costs_what_its_own_tokens_cost():
    with interpret_gpu() as recording:
        conformance.check(case("window-128-over-32k"), backend="mosaic")
    pages = sum(launch.copied_bytes.sum() for launch in recording.launches)
    keys = 8 * 16 + 10 * 16  # The pages that hold keys 32640 to 32767, and 31867 to 32000.
    assert pages == keys * 2 * 64 * 2


def test_the_append_writes_its_rows_and_no_others():
    scenes.check_append(interpret_gpu)


@pytest.mark.parametrize(("stored", "best"), [("uint8", 40), ("uint16", 1), ("uint8", 3000)])
def test_the_best_summaries_choose_the_pages(stored, best):
    scenes.check_choice(interpret_gpu, np.dtype(stored), best)


@pytest.mark.parametrize(
    ("arch", "options"),
    [
        ("sm_90a", {}),
        pytest.param("sm_90a", {"batch_invariant": True}, marks=EXHAUSTIVE),
        pytest.param("sm_80", {"kv_dtype": "int8"}, marks=EXHAUSTIVE),
        pytest.param("sm_90a", {"kv_dtype": "float4_e2m1fn"}, marks=MATRIX),
    ],
    ids=str,
)
@pytest.mark.exhaustive
def test_rocket_reads_the_pages_that_its_kernel_chooses(arch, options):
    assert "paged_choose" in scenes.check_rocket(functools.partial(interpret_gpu, arch), **options)


@pytest.mark.exhaustive
def test_both_halves_of_a_latent_skip_the_same_steps():
    scenes.check_skipped_latent(interpret_gpu)


@pytest.mark.parametrize(
    "feature",
    [
        pytest.param(name, marks=EXHAUSTIVE if name in ("window", "int8") else MATRIX)
        for name in conformance.FEATURES
        if name != "latent"
    ],
)
def test_features_at_head_size_512(feature):
    """The long sequence is cut, so a block's one stage passes from an item to the next."""
    seqs = (1, 700), (6, 330), (30, 200), (2, 0), (1, 170)
    wide = dataclasses.replace(conformance.BOTH_PHASES, seqs=seqs, kv_heads=1, head_dim=512)
    with interpret_gpu():
        conformance.check(wide.using(feature), backend="mosaic")


@pytest.mark.parametrize(("head_dim", "v_dim"), [(512, 256), (256, 512), (384, 384), (640, 640)])
def test_no_other_wide_head_is_taken(head_dim, v_dim):
    one = conformance.Case("wide", ((1, 9),), head_dim=head_dim, v_dim=v_dim)
    with assume_arch("sm_90a"), pytest.raises(ja.Unsupported, match="or both 512 on Hopper"):
        conformance.check(one, backend="mosaic")


def test_merging_reads_only_the_pieces_that_exist():
    """Three workers cut one segment twice, and leave the others whole."""
    seqs = (1, 3000), *[(1, 9)] * 5
    one = conformance.Case("one long", seqs, group=4, kv_heads=1, head_dim=128, max_q_len=1)
    with interpret_gpu() as recording:
        conformance.check(one, backend="mosaic")
    merge, rows = recording.launches[-1], 4
    read = [merge.loaded_bytes[:, i].sum() for i, x in enumerate(merge.inputs) if x.ndim == 3]
    assert merge.name == "paged_merge" and read == [2 * rows * 128 * 4, rows * 128 * 2]


@pytest.mark.exhaustive
@pytest.mark.parametrize("arch", ["sm_90a", "sm_100a"])
def test_jax_own_interpreter_agrees(arch):
    """A second opinion on `interpret_gpu`. It needs spare threads, or it may hang."""
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "PJRT_NPROC": "8"}
    command = [sys.executable, "-m", "tests.kernels.second_opinion", arch]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=400)
    assert done.stdout.startswith("Errors("), done.stderr[-3000:]

"""The backward kernels and a user's functions: interpreted, and as machine code.

`backward_proofs` runs them from their PTX.
"""

import functools

import jax
import numpy as np
import pytest

import jaxattn as ja
from bench import backward
from bench.launches import cost_of
from bench.offline import soft_cap_loops
from jaxattn.testing import GPUS, RaceError, interpret_gpu
from jaxattn.testing.conformance import gradients
from pallas_kernels import assume_arch
from pallas_kernels.backward.operands import key_steps, query_steps
from pallas_kernels.sight import Sight
from tests.gradients.dense import pull, randoms
from tests.kernels.backward_proofs import SMALL, USUAL
from tests.kernels.test_machine_code import assert_fits
from tests.support import (
    EXHAUSTIVE,
    MATRIX,
    fresh_trace,
    marks_for_mma,
    needs_compiler,
    needs_interpreter,
)

SIZES = {"head_dim": 128}, {"head_dim": 64}, {"head_dim": 192, "v_dim": 128}


@pytest.mark.parametrize("ordered", [True, False])
def test_the_ranges_hold_every_pair_that_meets(ordered):
    rng = np.random.default_rng(0)
    by_query = jax.jit(functools.partial(key_steps, queries=4, keys=2))
    by_key = jax.jit(functools.partial(query_steps, count=40, keys=4, queries=2))
    for _ in range(50):
        start, stop = rng.integers(0, 41, (2, 32), np.int32)
        if ordered:
            start, stop = np.sort(np.minimum(start, stop)) // 2, np.sort(np.maximum(start, stop))
        visible = (np.arange(40) >= start[:, None]) & (np.arange(40) < stop[:, None])
        for ranges, matrix in (by_query, visible), (by_key, visible.T):
            first, clear_first, clear_end, end = np.asarray(ranges(Sight(start, start, stop)))[
                ..., None
            ]
            tiles = matrix.reshape(-1, 4, matrix.shape[1] // 2, 2)
            some, every, step = (
                tiles.any(axis=(1, 3)),
                tiles.all(axis=(1, 3)),
                np.arange(tiles.shape[2]),
            )
            taken, clear = (
                (step >= first) & (step < end),
                (step >= clear_first) & (step < clear_end),
            )
            assert (taken >= some).all() and (clear <= every).all()
            if ordered and (start < stop).all() and (start[1:] <= stop[:-1]).all():
                assert (taken == some).all() and (clear == every).all()


@needs_interpreter
@pytest.mark.parametrize(
    ("arch", "case"),
    [
        pytest.param(arch, case, marks=EXHAUSTIVE if usual else MATRIX, id=f"{arch}-{case}")
        for arch in ("sm_80", "sm_100a")
        for case in gradients.CASES
        for usual in [case.name == "causal" or (arch == "sm_80" and case in gradients.CASES[-2:])]
    ],
)
def test_with_mma(arch, case):
    if case.head_dim in (80, 256):
        with assume_arch(arch), pytest.raises(ja.Unsupported, match="multiples of"):
            gradients.check(case, backend="mosaic")
    else:
        with interpret_gpu(arch):
            gradients.check(case, backend="mosaic", dtype="float16")


@needs_interpreter
@pytest.mark.exhaustive
def test_masked_tiles_are_not_read():
    """Of the 8 × 8 tiles of 128, a window of 128 reaches 15."""
    *qkv, d_out = randoms("bfloat16", *[(1, 1024, 1, 64)] * 4)
    with interpret_gpu() as recording:
        pull(backward.ours(local_window_size=127), qkv, d_out)
    read = {launch.name: launch.copied_bytes.sum() for launch in recording.launches}
    tile = 2 * 128 * 64 * 2
    assert read["backward_q"] == (8 + 15) * tile
    assert read["backward_kv"] == (8 + 15) * tile + 15 * 2 * 128 * 4


@needs_interpreter
@pytest.mark.exhaustive
def test_a_stage_that_threads_read_needs_its_fence(monkeypatch):
    from pallas_kernels.backward._stream import TmaStream

    release = TmaStream.release
    monkeypatch.setattr(TmaStream, "release", lambda *own, **_: release(*own, by_threads=False))
    with fresh_trace(object()), pytest.raises(RaceError), interpret_gpu():
        gradients.check(USUAL, backend="mosaic")


@needs_interpreter
@pytest.mark.exhaustive
def test_auto_goes_back_through_xla_where_only_the_forward_kernel_fits(monkeypatch):
    monkeypatch.setattr(ja.backends._choice, "_warned", set())
    case = gradients.GradientCase("wide", SMALL.seqs, head_dim=256)
    with interpret_gpu("sm_80") as recording, pytest.warns(UserWarning, match="gradients need"):
        gradients.check(case, backend="auto")
    assert {launch.name.split("_")[0] for launch in recording.launches} == {"paged"}


@needs_compiler
@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("gpu", "head_dim"),
    [
        pytest.param(gpu, size, marks=() if size == 128 else MATRIX)
        for gpu, size in backward.TOKAMAX
    ],
)
def test_the_main_loops_are_no_longer_than_tokamaxs(gpu, head_dim):
    kernels = backward.compile_kernels(gpu, {"head_dim": head_dim})
    assert_fits(gpu, kernels)
    ours = backward.per_tile(kernels)
    assert all(a <= b for a, b in zip(ours, backward.TOKAMAX[gpu, head_dim], strict=True)), ours
    assert not any("ATOM" in kernel.sass or " RED." in kernel.sass for kernel in kernels)


def variants():
    features = [{"features": [name]} for name in ("soft_cap", "alibi", "tree", "relative_bias")]
    custom = [{"features": [name]} for name in ("custom_mask", "custom_score")]
    small = [each | {"head_dim": 64, "dtype": "float16"} for each in features + custom]
    for gpu in GPUS:
        big = gpu in ("h100", "a100")
        sizes = SIZES[2:] if big else SIZES[:2]
        yield pytest.param(gpu, sizes, marks=marks_for_mma(gpu), id=f"{gpu}-sizes")
        yield pytest.param(
            gpu, custom, marks=EXHAUSTIVE if gpu == "h100" else MATRIX, id=f"{gpu}-custom"
        )
        yield pytest.param(gpu, features, marks=MATRIX, id=f"{gpu}-features")
        yield pytest.param(gpu, [*small, SIZES[2]], marks=MATRIX, id=f"{gpu}-small")
    gemma = [{"head_dim": 256, "soft_cap": 50.0}, {"head_dim": 80}]
    yield pytest.param("h100", gemma, marks=MATRIX, id="h100-others")


@needs_compiler
@pytest.mark.parametrize(("gpu", "own"), list(variants()))
def test_no_spills(gpu, own):
    assert_fits(gpu, backward.compile_kernels(gpu, *own))


@needs_compiler
@pytest.mark.exhaustive
def test_the_kernels_compile_with_64_bit_types():
    mask = ja.CustomMask(lambda seq, head, q, k, ids: ids[q] == ids[k - 1], (np.arange(256) // 9,))
    attend = backward.ours(
        mask=mask, bias=ja.CustomScore(lambda s, *place: s + place[3].astype("float32"))
    )
    with jax.enable_x64():
        assert len(backward.compile_both("h100", attend, tokens=256, head_dim=64).kernels) == 4


@needs_compiler
@pytest.mark.exhaustive
@pytest.mark.matrix
def test_a_soft_cap_of_ones_own_costs_what_the_built_in_one_does():
    built_in, own = soft_cap_loops(own=False), soft_cap_loops(own=True)
    assert own.keys() == built_in.keys() and len(own) == 4
    assert all(own[name] <= 1.1 * built_in[name] for name in own), (own, built_in)


@needs_compiler
@pytest.mark.exhaustive
@pytest.mark.parametrize("backend", ["mosaic", "xla"])
def test_memory_is_linear_on_a_gpu(backend):
    report = backward.compile_both("h100", backward.packed(backend), tokens=32768, kv_heads=32)
    assert report.temp_bytes <= 8 * 32768 * 32 * 128 * 2
    assert backend == "xla" or cost_of(report).waits == 0

"""Which blocks are skipped depends on a backend's tiles, so most of this tests bounds."""

import contextlib
import dataclasses

import numpy as np
import pytest

import jaxattn as ja
from bench.offline import compile_kernels
from jaxattn.sparse._skip_softmax import SkipSoftmaxParams
from jaxattn.testing import GPUS, conformance, interpret_gpu
from pallas_kernels import assume_arch
from tests.support import (
    EXHAUSTIVE,
    MATRIX,
    able_to_run,
    marks_for,
    needs_compiler,
    needs_interpreter,
)

pytestmark = pytest.mark.strict

BATCH = conformance.Case("peaked", ((40, 1400), (1, 1400)), group=3, kv_heads=2, padding=(0, 3))


def attend(given, params, backend, **options):
    with able_to_run(backend):
        result = ja.paged_attention(
            *given, sparse=params, return_lse=True, backend=backend, **options
        )
        return [np.asarray(x) for x in result]


def peaked():
    """Under KV head 0, each sequence's key 0 has a logit of 8 for every query, others near 0."""
    given = conformance.inputs(dataclasses.replace(BATCH, q_gain=0.1), "bfloat16")
    given.q[..., 0], given.k_pages[..., 0] = 8, 0
    given.k_pages[given.page_table[:, 0], 0, 0, 0] = 8
    return given


@pytest.mark.parametrize("backend", ["xla", "mosaic"])
def test_a_threshold_that_nothing_reaches_equals_dense(backend):
    one = conformance.BOTH_PHASES.using("sinks", "alibi")
    given, options = conformance.inputs(one, "bfloat16"), conformance.options(one)
    result = attend(given, SkipSoftmaxParams(1e-20, None), backend, **options)
    conformance.compare(result, given, **options)


@pytest.mark.parametrize(
    ("backend", "arch"),
    [("xla", None), ("mosaic", None), pytest.param("xla", "sm_90a", marks=pytest.mark.exhaustive)],
)
@pytest.mark.parametrize("phase", ["prefill", "decode"])
def test_slight_blocks_are_skipped_in_their_phase_and_within_the_bound(backend, arch, phase):
    given, factor = peaked(), 2.0
    params = SkipSoftmaxParams(**{"prefill": None, "decode": None, phase: factor})
    if arch and phase == "decode":
        pytest.skip("a lane of decode has one block, and the first is never skipped")
    with assume_arch(arch) if arch else contextlib.nullcontext():
        _, lse = attend(given, params, backend)
    lost = conformance.attention(given, mask=ja.Causal())[1][:41] - lse[:41]
    skipping = np.zeros(lost.shape, bool)
    skipping[slice(40) if phase == "prefill" else 40, :3] = True
    assert (lost[skipping] > 0.02).all() and (lost[skipping] < np.log1p(factor)).all()
    np.testing.assert_allclose(lost[~skipping], 0, atol=1e-4)


@needs_interpreter
@pytest.mark.parametrize(
    ("arch", "keys"),
    [("sm_90a", 128)]
    + [pytest.param(GPUS[g].arch, 64, marks=marks_for(g, EXHAUSTIVE)) for g in GPUS if g != "h100"],
)
def test_the_kernel_keeps_just_the_blocks_that_some_row_needs(arch, keys):
    given = peaked()
    given.q[7, 1, 1], given.k_pages[..., 1] = 8, 0  # One row of one warp wants key 700.
    given.k_pages[given.page_table[0, 700 // 16], 0, 700 % 16, 1] = 8
    given = given._replace(q=given.q[:20], q_starts=np.int32([0, 20, 20]))
    allowed = np.ones((20, 2, 1400), bool)
    allowed[:, 0] = np.isin(np.arange(1400) // keys, (0, 700 // keys))
    with (
        interpret_gpu(arch),
        assume_arch(arch, sms=1),
    ):  # Each piece of a split has its first block.
        params = SkipSoftmaxParams(2.0, None)
        result = ja.paged_attention(
            *given, sparse=params, max_q_len=20, return_lse=True, backend="mosaic"
        )
    conformance.compare(result, given, mask=ja.Causal(), allowed=allowed)


def test_it_applies_with_no_cache_and_not_in_batch_invariant_mode():
    rng = np.random.default_rng(0)
    q, k, v = rng.standard_normal((3, 600, 1, 8), np.float32) * np.float32(0.1)
    q[..., 0], k[0, 0, 0] = 4, 5
    params = SkipSoftmaxParams(5.0, None)
    dense, sparse = (
        ja.ragged_attention(q, k, v, [0, 600], sparse=p, return_lse=True) for p in (None, params)
    )
    assert (dense[1] - sparse[1] > 0.02).all()
    with pytest.raises(ja.Unsupported, match="batch_invariant cannot go with SkipSoftmax"):
        ja.dot_product_attention(q, k, v, sparse=params, batch_invariant=True)


@needs_compiler
@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("gpu", "features"),
    [pytest.param(gpu, (), marks=() if gpu in ("h100", "a100") else MATRIX) for gpu in GPUS]
    + [("h100", ("fp8", "window"))]
    + [pytest.param("h100", (name,), marks=MATRIX) for name in ("latent", "relative_bias")],
)
def test_it_compiles_with_no_spills(gpu, features):
    for kernel in compile_kernels(gpu, *features, sparse=SkipSoftmaxParams(1.0, 1.0)).values():
        assert (kernel.spill_bytes, kernel.serialized) == (0, False)
        assert "BAR.RED" in kernel.sass or kernel.name == "paged_merge"


@pytest.mark.parametrize("backend", ["xla", "mosaic"])
def test_drafts_use_the_decode_factor_and_a_shorter_decode_skips_nothing(backend):
    """Each sequence has a tree of two drafts, but the last, which is a prompt."""
    case = dataclasses.replace(BATCH, seqs=((2, 1400), (2, 480), (1, 480), (3, 1400)), q_gain=0.1)
    given, mask = conformance.inputs(case, "bfloat16"), ja.Tree.from_parents([-1, 0])
    given.q[..., 0], given.k_pages[..., 0] = 8, 0
    given.k_pages[given.page_table[:, 0], :, 0, 0] = 4
    _, lse = attend(given, SkipSoftmaxParams(None, 500.0), backend, mask=mask)
    lost = conformance.attention(given, mask=ja.Causal())[1][:8] - lse[:8]
    assert (lost[:2] > 0.02).all()
    np.testing.assert_allclose(lost[2:], 0, atol=1e-4)

"""Every case on every backend, eager and jitted, against float64."""

import contextlib
import dataclasses

import chex
import jax
import numpy as np
import pytest

import jaxattn as ja
import pallas_kernels
from jaxattn.testing import conformance
from pallas_kernels import assume_arch
from tests.support import (
    BACKENDS,
    EXHAUSTIVE,
    MATRIX,
    able_to_run,
    case,
    check_last_pages_of_a_huge_pool,
)

pytestmark = pytest.mark.strict

TRANSFORMS = {"eager": lambda fn: fn, "jit": lambda fn: jax.jit(chex.assert_max_traces(fn, n=1))}


def matrix():
    """Each case in each dtype, eager and jitted by turns. The cases take the dtypes by turns too.

    `reference` computes in float32 whatever it is given, so one dtype for each case is enough.
    """
    for backend in BACKENDS:
        dtypes = ["bfloat16", "float16"] + ["float32"] * (backend != "mosaic")
        for index, one in enumerate(conformance.CASES):
            for turn, dtype in enumerate(dtypes):
                transform = [*TRANSFORMS][(index // len(dtypes) + turn) % 2]
                if turn == index % len(dtypes):
                    if backend == "reference":
                        marks = {1: [], 5: EXHAUSTIVE}.get(index % 8, MATRIX)
                    else:
                        marks = EXHAUSTIVE if index % 5 else []
                    marks = marks + [pytest.mark.optimised] * (backend == "xla")
                elif backend == "reference":
                    continue
                else:
                    marks = MATRIX
                name = "-".join((backend, one.name, dtype, transform))
                yield pytest.param(backend, one, dtype, transform, id=name, marks=marks)


def not_on_hopper():
    return jax.default_backend() == "gpu" and not pallas_kernels.current_target().has_wgmma


@pytest.mark.parametrize(("backend", "one", "dtype", "transform"), list(matrix()))
def test_matches_float64(backend, one, dtype, transform):
    chex.clear_trace_counter()
    lacks = backend == "mosaic" and one.head_dim == 512 and not_on_hopper()
    refusal = pytest.raises(ja.Unsupported, match="512") if lacks else contextlib.nullcontext()
    with able_to_run(backend), refusal:
        conformance.check(one, backend=backend, dtype=dtype, transform=TRANSFORMS[transform])


@pytest.mark.parametrize(
    "name", ["mixed", "one-long-among-short", "empty-sequences", "window-over-many-tiles"]
)
def test_xla_with_the_tiles_it_uses_on_a_gpu(name):
    with assume_arch("sm_90a"):
        conformance.check(case(name), backend="xla", dtype="float32")


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("scale", [0.3, -0.3])
def test_scale_may_be_traced(backend, scale):
    given = conformance.inputs(case("given-scale"), "bfloat16")

    @jax.jit
    def attend(scale):
        return ja.paged_attention(*given, scale=scale, return_lse=True, backend=backend)

    with able_to_run(backend):
        conformance.compare(attend(scale), given, mask=ja.Causal(), scale=scale)


@pytest.mark.parametrize("backend", BACKENDS)
def test_nan_in_one_sequence_stays_there(backend):
    given = conformance.inputs(case("decode"), "bfloat16")
    given.v_pages[given.page_table[1, 3]] = np.nan
    with able_to_run(backend):
        out = np.asarray(ja.paged_attention(*given, max_q_len=1, backend=backend), np.float32)
    assert np.isnan(out).any(axis=(1, 2)).tolist() == [False, True, False, False, False, False]


@pytest.mark.exhaustive
@pytest.mark.optimised
@pytest.mark.parametrize("backend", BACKENDS)
def test_last_page_of_a_pool_past_2_to_the_31_elements(backend):
    with able_to_run(backend):
        check_last_pages_of_a_huge_pool(backend)


@pytest.mark.parametrize(
    "mistake", [{"mask": ja.Causal(window=6)}, {"mask": ja.Causal(window=4)}, {"scale": 0.13}]
)
def test_the_comparison_catches_small_mistakes(mistake):
    given = conformance.inputs(dataclasses.replace(case("window-5"), mask=ja.Full()), "bfloat16")
    options = {"mask": ja.Causal(window=5), "return_lse": True, "backend": "reference"}
    result = ja.paged_attention(*given, **options | mistake)
    with pytest.raises(AssertionError, match="out is off by"):
        conformance.compare(result, given, mask=ja.Causal(window=5))


def test_the_float64_judge_agrees_with_jax():
    rng = np.random.default_rng(0)
    q, k, v = (rng.standard_normal((12, heads, 8), np.float32) for heads in (4, 2, 2))
    pages = (x.reshape(3, 4, 2, 8).swapaxes(1, 2)[::-1] for x in (k, v))
    given = conformance.Inputs(q, *pages, [[2, 1, 0]], [12], [0, 12])
    with jax.default_matmul_precision("highest"), jax.numpy_rank_promotion("allow"):
        want = jax.nn.dot_product_attention(q, k, v, is_causal=True, local_window_size=(4, 0))
    got, _ = conformance.attention(given, mask=ja.Causal(window=5))
    np.testing.assert_allclose(got, want, atol=1e-5)

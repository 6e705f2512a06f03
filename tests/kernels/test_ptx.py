"""The third proof: each path through the kernel, run from its compiled code against float64.

One process assembles for one GPU, so each GPU's tests are kept together.
"""

import ast
import dataclasses
import functools
import pathlib
import re

import jax
import numpy as np
import pytest

import jaxattn as ja
import pallas_kernels
from jaxattn.sparse._skip_softmax import SkipSoftmaxParams
from jaxattn.testing import (
    GPUS,
    DeadlockError,
    KernelError,
    OutOfBoundsError,
    RaceError,
    conformance,
    interpret_gpu,
)
from jaxattn.testing.conformance import Case
from tests.attention import functions
from tests.gradients.dense import randoms
from tests.kernels import backward_proofs, indexed_proofs, recurrent_proofs, scenes
from tests.support import (
    MATRIX,
    check_last_pages_of_a_huge_pool,
    fresh_trace,
    marks_for,
    marks_for_mma,
    needs_compiler,
    needs_interpreter,
    run_ptx,
)

pytestmark = [needs_compiler, needs_interpreter]
EXHAUSTIVE = pytest.mark.exhaustive

# One kernel each, and long enough for its rings to wrap. A batch-invariant call never decodes.
PREFILL = Case(
    "prefill",
    ((40, 430), (5, 5), (2, 0)),
    group=3,
    kv_heads=2,
    head_dim=128,
    padding=(2, 3),
    batch_invariant=True,
)
DECODE = Case(
    "decode",
    ((1, 1), (1, 1100), (0, 9), (1, 16), (1, 137)),
    group=4,
    kv_heads=2,
    head_dim=128,
    max_q_len=1,
    padding=(0, 2),
)
BOTH = dataclasses.replace(
    PREFILL, name="both", seqs=((1, 700), (40, 430), (2, 0)), kv_heads=1, batch_invariant=False
)


def changed(case, name, **changes):
    return dataclasses.replace(case, name=f"{case}+{name}", **changes)


INT8 = changed(DECODE.using("int8"), "short", seqs=((1, 600), (1, 17)), padding=(0, 0))
FP8 = changed(PREFILL.using("fp8", "window"), "one-head", kv_heads=1)
FP4 = changed(DECODE.using("nvfp4"), "short", seqs=((1, 600), (1, 17)), padding=(0, 0))
MLA = changed(DECODE.using("latent"), "16-heads", group=16, seqs=((1, 1), (1, 470)))
WIDE = changed(BOTH, "head-512", head_dim=512, seqs=((1, 400), (30, 200), (2, 0)))
# Every use of `gather` outside the 8-bit path, and the branches of a mask that is given by rows.
LOOK_UPS = changed(
    PREFILL.using("tree", "relative_bias", "sinks", "soft_cap"),
    "head-64",
    head_dim=64,
    seqs=((12, 330), (5, 5)),
)
# A prefill that is cut, into more pieces than the merge reads at once.
CUT = changed(BOTH, "cut", seqs=((20, 3100), (1, 9)), head_dim=64, sinks=True, padding=(1, 0))
CUSTOM = changed(BOTH.using("custom_mask", "custom_score"), "head-64", head_dim=64)
EVERY_PATH = [
    (PREFILL, "bfloat16"),
    (DECODE, "bfloat16"),
    (INT8, "bfloat16"),
    (FP8, "float16"),
    (FP4, "bfloat16"),
    (MLA, "bfloat16"),
    (LOOK_UPS, "float16"),
    (CUSTOM, "bfloat16"),
]
PATHS = {
    "h100": [
        *EVERY_PATH,
        (changed(MLA, "cut-prefill", seqs=((9, 600), (1, 70)), max_q_len=None), "bfloat16"),
        (changed(BOTH, "head-256", head_dim=256), "bfloat16"),
        (changed(PREFILL.using("nvfp4", "window"), "one-head", kv_heads=1), "float16"),
        (MLA.using("nvfp4"), "bfloat16"),
        (WIDE, "bfloat16"),
        (WIDE.using("fp8"), "float16"),
        # Rows that are narrower than a swizzle, and pages that are no power of two.
        (changed(PREFILL.using("alibi"), "head-80-page-24", head_dim=80, page_size=24), "bfloat16"),
    ],
    "a100": EVERY_PATH,
    "a10": [(BOTH, "float16")],
    "l4": [(BOTH.using("fp8"), "bfloat16")],  # The one card with fp8 and no TMA.
    "b200": [
        *(path for path in EVERY_PATH if path[0] not in (INT8, MLA, CUSTOM)),
        (changed(BOTH, "head-256", head_dim=256), "bfloat16"),
        (MLA.using("nvfp4"), "bfloat16"),  # With `mma`, and steps too short for two helpers.
    ],
    "b300": [(BOTH, "float16")],
    "rtx6000": [
        (BOTH.using("int8"), "bfloat16"),
        (DECODE.using("custom_mask", "custom_score"), "bfloat16"),  # In steps of 32 keys.
    ],
}

# A pattern in the PTX or the launch code, what replaces it, and what must come of that.
WRONG = AssertionError, "off by|nan|NaN"
FAULTS = {
    "h100": {
        "no TMA swizzle": (r"(init_tma_desc\(.*), i64 128, ptr", r"\1, i64 16, ptr", *WRONG),
        "V not transposed": (r"p, 1, 1, 1;", "p, 1, 1, 0;", RaceError, "asynchronous read"),
        "a pair's halves swapped": (r"(bf16x2\.f32\s+\S+) (\S+), (\S+);", r"\1 \3, \2;", *WRONG),
        "a row reduced over other lanes": (
            r"(bfly\.b32\s+\S+ \S+) 2,",
            r"\1 4,",
            RaceError,
            "Two lanes",
        ),
        "too many bytes expected": (r"(expect_tx\S+ _, \S+) %r\d+", r"\1 999", DeadlockError, ""),
        "no proxy fence": (r"fence\.proxy\.async\S*;", "", RaceError, "proxy fence"),
        "no wgmma fence": (r"wgmma\.fence\S*;", "", RaceError, "wgmma.fence"),
        "no wgmma wait": (r"wgmma\.wait_group\S*\s+0;", "", RaceError, "accumulator"),
        "no barrier among warps": (r"bar\.sync\s+\S+, 128;", "", RaceError, "not ordered"),
        "no wait for the last kernel": (r"griddepcontrol\.wait;", "", RaceError, "dependent"),
        "ldmatrix misaligned": (r"(ldmatrix.*\[%rd?\d+)\]", r"\1+8]", KernelError, "aligned"),
        "too many registers": (r"(setmaxnreg\.inc\S+)\s+232", r"\1 240", DeadlockError, "setmax"),
    },
    "a100": {
        "ldmatrix not transposed": (r"\.x4\.trans", ".x4", *WRONG),
        "a lax wait": (r"(cp\.async\.wait_group)\s+\d+", r"\1 99", RaceError, "cp.async"),
        "no barrier among warps": (r"bar\.sync\s+\S+, 128;", "", RaceError, "not ordered"),
        "stores astray": (r"(st\.global\S+\s+\[%rd\d+)\]", r"\1+1048576]", OutOfBoundsError, ""),
    },
}


def replacing(pattern, replacement):
    return lambda text: re.sub(pattern, replacement, text)


def inline_functions():
    """By name, the file and the lines of each function that calls `inline_mgpu`."""
    found = {}
    for path in pathlib.Path(pallas_kernels.__file__).parent.rglob("*.py"):
        for node in ast.parse(path.read_text()).body:
            if "inline_mgpu" in ast.unparse(node) and isinstance(
                node, ast.FunctionDef | ast.ClassDef
            ):
                found[node.name] = str(path), range(node.lineno, node.end_lineno + 1)
    return found


def assert_reached(recording, function):
    file, lines = inline_functions()[function]
    reached = set().union(*(launch.program.reached for launch in recording.launches))
    assert any(each.file == file and each.line in lines for each in reached)


def check_path(gpu, case, dtype):
    """Right kernels read memory that nothing wrote, so no bit may depend on what it holds."""
    given, attend = conformance.inputs(case, dtype), conformance.call(case, backend="mosaic")
    with run_ptx(gpu) as recording:
        result = attend(*given)
    conformance.compare(result, given, **conformance.options(case))
    with run_ptx(gpu, fill=0x7B00, seed=1):
        again = attend(*given)
    assert [np.asarray(x).tobytes() for x in again] == [np.asarray(x).tobytes() for x in result]
    phases = ["prefill"] * (case.max_q_len != 1) + ["decode"] * (not case.batch_invariant)
    phases += ["merge"] * (not case.batch_invariant)
    assert_reached(recording, "scatter")
    assert {launch.name for launch in recording.launches} == {f"paged_{each}" for each in phases}
    if case.sinks or case.kv_dtype == "int8":
        assert_reached(recording, "gather")
    if case.kv_dtype == "float4_e2m1fn":
        assert_reached(recording, "widen_fp4")


def check_cut(gpu):
    with run_ptx(gpu, sms=6) as recording:
        conformance.check(CUT, backend="mosaic")
    assert_reached(recording, "scatter")
    with pytest.raises(AssertionError, match="off by"), run_ptx(gpu, sms=6, edit=_unweighted):
        conformance.check(CUT, backend="mosaic")


def _unweighted(text):
    """A fault in the merge alone."""
    return re.sub(r"ex2\.approx\S*", "abs.f32", text) if "paged_merge" in text else text


def check_scene(gpu, scene, *arguments):
    scene(functools.partial(run_ptx, gpu), *arguments)


def check_fault(gpu, pattern, replacement, error, message):
    with pytest.raises(error, match=message or None):
        given = conformance.inputs(PREFILL, "bfloat16")
        with run_ptx(gpu, edit=replacing(pattern, replacement)):
            result = conformance.call(PREFILL, backend="mosaic")(*given)
        conformance.compare(result, given, **conformance.options(PREFILL))


def check_vote(gpu):
    """Key 0 outweighs the rest, except for one row of one warp, which also needs key 300."""
    case = changed(PREFILL, "", seqs=((20, 640),), kv_heads=1, head_dim=64, padding=(0, 0))
    given = conformance.inputs(dataclasses.replace(case, q_gain=0.1), "bfloat16")
    q, k, _, [table], _, _ = given
    q[..., :2], k[..., :2] = (10, 0), 0
    k[table[0], 0, 0, 0] = k[table[300 // 16], 0, 300 % 16, 1] = q[7, 1, 1] = 10
    out, lse = conformance.attention(given, mask=ja.Causal())

    def run(device):
        with device as recording:
            sparse = SkipSoftmaxParams(2.0, None)
            got = ja.paged_attention(*given, sparse=sparse, return_lse=True, backend="mosaic")
        return np.abs(np.asarray(got[0], float) - out).max(), lse - np.asarray(got[1]), recording

    error, lost, recording = run(run_ptx(gpu, sms=1))
    assert_reached(recording, "any_row")
    assert error < 0.02 and lost.max() < 0.01 and lost.min() > -1e-4
    # How many blocks go depends on how the GPU splits the keys. A block of 64 weighs 2.4e-4.
    with interpret_gpu(arch := GPUS[gpu].arch):
        interpreted = run(pallas_kernels.assume_arch(arch, sms=1))[1]
    assert np.median(interpreted) > 2 * 2.4e-4
    np.testing.assert_allclose(lost, interpreted, atol=2e-5)
    assert run(run_ptx(gpu, sms=1, edit=replacing(r"bar\.red\.or", "bar.red.and")))[0] > 0.3


def check_every_code(gpu, kv_dtype):
    """With one key the output is its value, so each of the 256 codes must come out exactly."""
    case = INT8 if kv_dtype == "int8" else FP8
    given = conformance.inputs(case, dtype := "bfloat16" if case is INT8 else "float16")
    values, scale = given.v_pages.values, given.v_pages.scale
    codes = np.arange(256, dtype=np.uint8).view(values.dtype).reshape(2, 128)
    lengths, scale[...] = np.minimum(given.kv_lens, 1), 1
    given.page_table[:, 0] = given.k_pages.values[0] = 0
    given.k_pages.scale[...] = 1
    for half in codes:
        values[0, :, 0] = half
        with run_ptx(gpu):
            out, _ = conformance.call(case, backend="mosaic")(*given._replace(kv_lens=lengths))
        last = np.asarray(out[given.q_starts[1] - 1, 0])
        np.testing.assert_array_equal(last.astype(float), half.astype(dtype).astype(float))


def check_every_fp4_code(gpu, dtype):
    """With one key the output is its value: each code, in each place of a word, times a scale."""
    given = conformance.inputs(FP4, dtype)
    lengths, pages = np.minimum(given.kv_lens, 1), given.v_pages
    given.page_table[:, 0] = given.k_pages.block_scales[0] = 0
    codes = (np.arange(128) + np.arange(128) // 8).astype(np.uint8) % 16
    pages.values[0, :, 0], pages.scale[...] = codes[::2] | codes[1::2] << 4, 1
    pages.block_scales[0, :, 0] = steps = np.uint8([0, 1, 7, 8, 0x38, 0x3D, 0x77, 0x7E])
    want = codes.view("float4_e2m1fn").astype(float)
    want *= steps.view("float8_e4m3fn").astype(float).repeat(16)

    def value(**conditions):
        with run_ptx(gpu, **conditions):
            out, _ = conformance.call(FP4, backend="mosaic")(*given._replace(kv_lens=lengths))
            return np.asarray(out[0, 0], float)

    np.testing.assert_array_equal(value(), want)
    assert (value(edit=replacing("0x80808080", "0x80808000")) != want).any()


def check_dense_bias(gpu):
    rng = np.random.default_rng(0)
    shapes = (2, 40, 4, 64), (2, 150, 2, 64), (2, 150, 2, 64)
    q, k, v = (rng.standard_normal(shape).astype("bfloat16") for shape in shapes)
    bias = 2 * rng.standard_normal((2, 4, 40, 150), np.float32)
    with run_ptx(gpu):
        out = ja.dot_product_attention(q, k, v, bias, batch_invariant=True, backend="mosaic")
    q, k, v = q.astype(float), k.astype(float).repeat(2, 2), v.astype(float).repeat(2, 2)
    weights = np.exp(np.einsum("bqhd,bkhd->bhqk", q, k) / 8 + bias)
    want = np.einsum("bhqk,bkhd->bqhd", weights / weights.sum(-1, keepdims=True), v)
    np.testing.assert_allclose(np.asarray(out, float), want, atol=0.02)


def check_functions(gpu, name):
    """Every operation that a user's function may have, as the GPU computes it."""
    q, k, v = randoms("bfloat16", (2, 30, 2, 64), *[(2, 30, 1, 64)] * 2)
    bias = ja.CustomScore(functions.SCORES[name], functions.ARGS)
    attend = functools.partial(ja.dot_product_attention, q, k, v, bias, return_residual=True)
    with run_ptx(gpu):
        got = jax.device_get(attend(batch_invariant=True, backend="mosaic"))
    for own, want, atol in zip(got, attend(backend="reference"), (0.02, 1e-4), strict=True):
        np.testing.assert_allclose(own.astype(float), np.asarray(want, float), atol=atol)


def check_huge_pool(gpu):
    """Only the machine code shows whether an offset is kept in 32 bits."""
    with run_ptx(gpu):
        check_last_pages_of_a_huge_pool("mosaic", batch_invariant=True)


# CI runs these kernels in other combinations.
IN_THE_MATRIX = {
    ("h100", "backward functions"),
    ("h100", "backward head 80"),
    ("h100", "backward head 256"),
    ("h100", "both+head-512+fp8-float16"),
    ("h100", "decode+latent+16-heads+nvfp4-bfloat16"),
    ("h100", "backward keys 192"),
    ("h100", "rocket in prefill's kernel"),
    ("a100", "backward functions"),
    ("a100", "backward keys 192"),
    ("a100", "backward look-ups"),
    ("a100", "cut"),
    ("a100", "rocket"),
    ("a100", f"{CUSTOM}-bfloat16"),
}


def proofs():
    for gpu, paths in PATHS.items():
        checks = {f"{case}-{dtype}": (check_path, case, dtype) for case, dtype in paths}
        checks |= {name: (check_fault, *fault) for name, fault in FAULTS.get(gpu, {}).items()}
        checks |= recurrent_proofs.from_ptx(gpu) | backward_proofs.from_ptx(gpu)
        checks |= indexed_proofs.from_ptx(gpu)
        if gpu in ("h100", "a100"):
            checks |= {f"every {t} code": (check_every_code, t) for t in ("fp8", "int8")}
            dtype = "bfloat16" if gpu == "h100" else "float16"
            checks["every nvfp4 code"] = check_every_fp4_code, dtype
            checks["vote"] = (check_vote,)
            checks["append"] = check_scene, scenes.check_append
            stored, kv_dtype = ("uint8", None) if gpu == "h100" else ("uint16", "int8")
            checks["choice"] = check_scene, scenes.check_choice, np.dtype(stored), 40
            checks["rocket"] = check_scene, scenes.check_rocket, kv_dtype
            checks["cut"] = (check_cut,)
        if gpu == "h100":
            checks |= {f"function {name}": (check_functions, name) for name in functions.SCORES}
            checks["dense bias"] = (check_dense_bias,)
            checks["skipped latent"] = check_scene, scenes.check_skipped_latent
            invariant = functools.partial(scenes.check_rocket, batch_invariant=True)
            checks["rocket in prefill's kernel"] = check_scene, invariant
        if gpu == "b200":
            checks["rising peak"] = check_scene, scenes.check_rising_peak, 24
        if gpu == "a100":  # With TMA, the addresses are the hardware's work.
            checks["huge pool"] = (check_huge_pool,)
        for name, (check, *arguments) in checks.items():
            quick = (gpu, name) in [("h100", "prefill-bfloat16"), ("h100", "no proxy fence")]
            marks = () if quick else marks_for(gpu, EXHAUSTIVE)
            if (gpu, name) in IN_THE_MATRIX:
                marks = MATRIX
            elif name.startswith(("backward", "recurrent")):
                marks = marks_for_mma(gpu)
            yield pytest.param(gpu, check, arguments, id=f"{gpu}-{name}", marks=marks)


def test_every_inline_function_has_a_case():
    """A new one needs a case that calls `assert_reached`, or that plants a fault in it."""
    known = {"gather", "scatter", "any_row", "as_left_operand", "copy_rows", "widen_fp4"}
    assert inline_functions().keys() == known


@EXHAUSTIVE
def test_a_fault_in_inline_code_that_the_interpreter_takes_on_trust(monkeypatch):
    from pallas_kernels.common import _inline

    def vectors_reversed(array):
        elements = in_order(array)
        size = len(elements) // array.registers.size
        return [x for i in range(len(elements), 0, -size) for x in elements[i - size : i]]

    in_order = _inline._elements
    monkeypatch.setattr(_inline, "_elements", vectors_reversed)
    with fresh_trace(object()):
        with interpret_gpu():
            conformance.check(INT8, backend="mosaic")
        with pytest.raises(AssertionError, match="off by"), run_ptx("h100"):
            conformance.check(INT8, backend="mosaic")


@pytest.mark.parametrize(("gpu", "check", "arguments"), list(proofs()))
def test_from_ptx(gpu, check, arguments):
    check(gpu, *arguments)

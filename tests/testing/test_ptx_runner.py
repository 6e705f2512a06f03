"""The PTX runner itself: JAX's own kernels as controls, and single instructions."""

import types

import jax.numpy as jnp
import numpy as np
import pytest

from jaxattn.testing import KernelError, KernelTimeoutError, OutOfBoundsError, RaceError
from tests.ptx import machine
from tests.ptx.host import LaunchSpec
from tests.ptx.memory import Buffer, GlobalMemory
from tests.ptx.program import Program
from tests.support import needs_compiler, needs_interpreter, run_ptx
from tests.testing.tiny_kernels import integers


@needs_compiler
@needs_interpreter
@pytest.mark.exhaustive
class TestControls:
    """These are known to be right on a card, so they test our reading of the ISA."""

    @pytest.mark.parametrize("swizzle", [128, 64, 32])
    def test_hopper_matmul(self, swizzle, monkeypatch):
        from jax.experimental.pallas.ops.gpu import hopper_matmul_mgpu as theirs

        monkeypatch.setattr(theirs, "get_num_sms", lambda: 3)
        a, b = integers(128, 192), integers(192, 128)
        with run_ptx("h100"):
            out = theirs.matmul(a, b, None, theirs.TuningConfig(64, 64, swizzle // 2, 2))
        np.testing.assert_array_equal(out, (a.astype(float) @ b.astype(float)).astype(jnp.bfloat16))

    @pytest.mark.parametrize(
        ("swizzle", "dtype"), [(128, "bfloat16"), (64, "float16"), (32, "bfloat16")]
    )
    def test_blackwell_matmul(self, swizzle, dtype):
        """One block takes over all four tiles, so both of its accumulators are used twice."""
        from jax.experimental.pallas.ops.gpu import blackwell_matmul_mgpu as theirs

        a, b = integers(256, 192, dtype=dtype), integers(192, 256, dtype=dtype)
        # It ends with a TMA store in flight, which the runner does not allow.
        ending = "cp.async.bulk.wait_group.read 0; ret;"
        with run_ptx("b200", edit=lambda text: text.replace("ret;", ending)):
            out = theirs.matmul_kernel(a, b, theirs.TuningConfig(128, 128, swizzle // 2, 2, False))
        np.testing.assert_array_equal(out, (a.astype(float) @ b.astype(float)).astype(dtype))

    def test_hopper_attention(self, monkeypatch):
        from jax.experimental.pallas.ops.gpu import attention_mgpu as theirs

        runtime = types.SimpleNamespace(cuda_runtime_get_version=lambda: 13000)
        monkeypatch.setattr(theirs, "cuda_versions", runtime)  # There is none to ask.
        q, k, v = np.random.default_rng(0).standard_normal((3, 1, 256, 1, 64)).astype(np.float16)
        with run_ptx("h100"):
            out = theirs.attention(q, k, v, theirs.TuningConfig(64, 64, 2, causal=True))
        q, k, v = (x[0, :, 0].astype(float) for x in (q, k, v))
        logits = np.where(np.tri(256, dtype=bool), q @ k.T, -np.inf)
        weights = np.exp(logits - logits.max(-1, keepdims=True))
        want = weights / weights.sum(-1, keepdims=True) @ v
        np.testing.assert_allclose(out[0, :, 0], want, atol=3e-3)


FEW = "setp.lt.u32 %p0, %r0, 3;"


def run(body, *, warps=1, blocks=1, deadline=np.inf):
    """Each thread has its index in %r0, and a word of its own at %rd1, where %r1 is stored."""
    text = f"""
    .entry k(.param .u64 k_param_0) {{
        .reg .pred %p<2>; .reg .b16 %h<2>; .reg .b32 %r<4>; .reg .b64 %rd<3>;
        ld.param.b64 %rd0, [k_param_0]; mov.u32 %r0, %tid.x; mad.wide.u32 %rd1, %r0, 4, %rd0;
        mov.u32 %r3, __dynamic_shmem__0;
        {body}
        st.global.b32 [%rd1], %r1; ret;
    }}"""
    out = Buffer(np.zeros(32 * warps, np.uint32), writable=True)
    memory = GlobalMemory([out])
    spec = LaunchSpec((blocks, 1, 1), (32 * warps, 1, 1), 256, memory.pointers, {})
    machine.execute(Program(text, registers=32), spec, memory, 0xFFFF, 0, deadline)
    return out.array


@pytest.mark.parametrize(
    ("body", "want"),
    [
        ("div.s32 %r1, -7, 2;", -3),
        ("rem.s32 %r1, -7, 2;", -1),
        ("shr.s32 %r1, -8, 40;", -1),
        ("shr.u32 %r1, -8, 32;", 0),
        ("mul.hi.s32 %r1, -2, 0x40000000;", -1),
        ("bfe.s32 %r1, 0xA0, 4, 4;", -6),
        ("prmt.b32 %r1, 0x83020100, 0x07060504, 0xB371;", 0xFF830701),
        ("cvt.rn.bf16x2.f32 %r1, 0f3F808000, 0f3F818000;", 0x3F803F82),  # Ties go to even.
        ("mov.b16 %h0, 0x7E01; cvt.rn.f16x2.e4m3x2 %r1, %h0;", 0x5F001800),  # 448 and 2**-9.
        ("mov.b16 %h0, 0x80; cvt.s32.s8 %r1, %h0;", -128),
        ("max.f32 %r1, 0f7FC00000, 0f3F800000;", 0x3F800000),
        ("ex2.approx.ftz.f32 %r1, 0fC3020000;", 0),  # 2**-130.
        ("setp.ltu.f32 %p0, 0f7FC00000, 0f00000000; selp.b32 %r1, 1, 0, %p0;", 1),
        ("setp.ne.f32 %p0, 0f7FC00000, 0f00000000; selp.b32 %r1, 1, 0, %p0;", 0),
        ("shfl.sync.bfly.b32 %r1, %r0, 5, 31, -1;", np.arange(32) ^ 5),
        ("mov.b32 %r1, 7; setp.lt.u32 %p0, %r0, 3; @!%p0 mov.b32 %r1, 9;", [7] * 3 + [9] * 29),
        ("mov.b32 %r1, 1; { .reg .b32 %r1; mov.b32 %r1, 2; }", 1),
        ("ld.shared.b32 %r1, [%r3];", 0xFFFFFFFF),
        ("max.f32 %r1, 0f3F800000, 0f7FC00000, 0f40000000;", 0x40000000),
        (
            "mov.b64 %rd2, {0x40000000, 0x40400000}; fma.rn.f32x2 %rd2, %rd2, %rd2, %rd2;"
            "mov.b64 {%r2, %r1}, %rd2; sub.f32 %r1, %r1, %r2;",
            0x40C00000,  # (3 * 3 + 3) - (2 * 2 + 2).
        ),
        (f"{FEW} vote.sync.ballot.b32 %r1, !%p0, -1;", ~7),
        (f"{FEW} vote.sync.any.pred %p1, %p0, -1; selp.b32 %r1, 1, 0, %p1;", 1),
        (f"{FEW} vote.sync.all.pred %p1, %p0, -1; selp.b32 %r1, 1, 0, %p1;", 0),
        ("T: .branchtargets A, B; mov.b32 %r1, 1; brx.idx 1, T; A: mov.b32 %r1, 2; B:", 1),
        (f"{FEW} mov.b32 %r1, 7; @%p0 bra END; mov.b32 %r1, 9; END:", [7] * 3 + [9] * 29),
        (
            f"{FEW} mov.b32 %r1, 7; @%p0 bra FAR; BACK: shfl.sync.idx.b32 %r1, %r1, 1, 31, -1;"
            "bra END; FAR: mov.b32 %r1, 9; bra BACK; END:",
            9,
        ),
        (
            "mov.b32 %r1, 0; AGAIN: add.u32 %r1, %r1, 2;setp.lt.u32 %p0, %r1, %r0; @%p0 bra AGAIN;",
            np.maximum(2, (np.arange(32) + 1) // 2 * 2),
        ),
    ],
)
def test_an_instruction(body, want):
    np.testing.assert_array_equal(run(body), np.asarray(want) % 2**32)


EXCHANGE = """
    mad.lo.u32 %r2, %r0, 4, %r3; st.shared.b32 [%r2], %r0; {}
    xor.b32 %r2, %r2, 128; ld.shared.b32 %r1, [%r2];
"""


def test_warps_exchange_through_a_barrier():
    np.testing.assert_array_equal(run(EXCHANGE.format("bar.sync 0;"), warps=2), np.arange(64) ^ 32)


@pytest.mark.parametrize(
    ("body", "options", "error", "message"),
    [
        (EXCHANGE.format(""), {"warps": 2}, RaceError, "not ordered"),
        ("", {"blocks": 2}, RaceError, "Two blocks"),
        ("st.shared.b32 [%r3], %r0;", {}, RaceError, "Two lanes"),
        ("ld.shared.b32 %r1, [%r3+256];", {}, OutOfBoundsError, "shared"),
        ("ld.global.b32 %r1, [%rd1+-4];", {}, OutOfBoundsError, "operand 0"),
        ("ld.global.b32 %r1, [%rd0+2];", {}, KernelError, "aligned"),
        ("div.u32 %r1, 1, %r0;", {}, KernelError, "by zero"),
        ("AGAIN: bra AGAIN;", {"deadline": 0}, KernelTimeoutError, "time limit"),
        ("brev.b32 %r1, %r0;", {}, NotImplementedError, "brev"),
        (f"{FEW} @%p0 bra END; bar.sync 0; END:", {}, NotImplementedError, "diverge"),
        (f"{FEW} @%p0 bar.sync 0;", {}, NotImplementedError, "diverge"),
        ("T: .branchtargets END; brx.idx 1, T; END:", {}, KernelError, "no entry 1"),
    ],
)
def test_what_a_card_leaves_undefined_or_the_runner_lacks(body, options, error, message):
    with pytest.raises(error, match=message):
        run(body, **options)

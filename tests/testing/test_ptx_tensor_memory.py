"""The PTX runner on Blackwell: single instructions, small kernels, and faults planted in them."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxattn.testing import DeadlockError, KernelError, OutOfBoundsError, RaceError
from tests.support import needs_compiler, needs_interpreter, run_ptx
from tests.testing.blackwell_kernels import (
    CHAINED,
    NATIVE,
    K,
    M,
    Q,
    V,
    chained_matmuls,
    launch,
    signal,
)
from tests.testing.test_ptx_runner import run
from tests.testing.tiny_kernels import N, integers

ALLOCATE = (
    "tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [%r3], 32; ld.shared.b32 %r2, [%r3];"
)
FREE = "tcgen05.dealloc.cta_group::1.sync.aligned.b32 %r2, 32;"
STORE = "tcgen05.st.sync.aligned.32x32b.x1.b32 [%r2], {%r0};"
STORED = f"{STORE} tcgen05.wait::st.sync.aligned;"
LOAD = "tcgen05.ld.sync.aligned.32x32b.x1.b32 {%r1}, [%r2];"


def test_a_word_goes_through_tensor_memory():
    np.testing.assert_array_equal(run(ALLOCATE + STORED + LOAD + FREE), np.arange(32))
    np.testing.assert_array_equal(run(ALLOCATE + LOAD + FREE), 0xFFFFFFFF)


@pytest.mark.parametrize(
    ("body", "error", "message"),
    [
        (STORE + LOAD + FREE, RaceError, "ld .* after a tcgen05.st"),
        (LOAD + STORED + FREE, RaceError, "st .* after a tcgen05.ld"),
        (STORE + FREE, RaceError, "dealloc .* after a tcgen05.st"),
        (LOAD, KernelError, "still allocated"),
        (FREE + FREE, KernelError, "No allocation"),
        (LOAD.replace("%r2", "%r2+32"), OutOfBoundsError, "not allocated"),
        (LOAD.replace("%r2", f"%r2+{32 << 16}"), KernelError, "reaches for lane 32"),
        (LOAD.replace("%r2", f"%r2+{16 << 16}"), KernelError, "reaches for lane 16"),
        (ALLOCATE.replace(", 32;", ", 48;"), KernelError, "48 columns"),
        (ALLOCATE.replace(", 32;", ", 512;"), DeadlockError, "alloc"),
        (
            "tcgen05.relinquish_alloc_permit.cta_group::1.sync.aligned;" + ALLOCATE,
            KernelError,
            "relinquish",
        ),
        (FREE.replace("::1", "::2"), NotImplementedError, "cta_group::2"),
    ],
)
def test_misuse_of_tensor_memory(body, error, message):
    with pytest.raises(error, match=message):
        run(ALLOCATE + body)


def swap(pattern, replacement):
    def edit(text):
        edited, count = re.subn(pattern, replacement, text)
        assert count or ".entry" not in text
        return edited

    return edit


def flip_in_instruction_descriptors(bit):
    """They are the constants that say 128 rows, 64 columns and bfloat16."""
    both = "|".join(str(0x08100490 | transposed << 16) for transposed in (0, 1))
    return swap(rf"\b({both})\b", lambda found: str(int(found[0]) ^ 1 << bit))


chained = jax.jit(chained_matmuls, static_argnames=("without", "reenter"))


@needs_compiler
@needs_interpreter
@pytest.mark.exhaustive
class TestKernels:
    @pytest.mark.parametrize("reenter", [False, True])
    def test_a_pipeline_of_warps(self, reenter):
        for seed in range(3):
            with run_ptx("b200", seed=seed):
                out = chained(Q, K, V, reenter=reenter)
            np.testing.assert_array_equal(out, CHAINED)

    @pytest.mark.parametrize(
        ("without", "message"),
        [
            ("wait for keys", "shared byte|phase"),
            ("wait for empty", "shared byte|mbarrier|two phases"),
            ("wait for scores", "tensor memory|mbarrier|two phases"),
            ("wait for weights", "tensor memory|mbarrier|two phases"),
            ("wait for the sum", "tensor memory"),
        ],
    )
    def test_a_removed_wait(self, without, message):
        with pytest.raises(KernelError, match=message), run_ptx("b200"):
            chained(Q, K, V, without=without)

    @pytest.mark.parametrize(
        ("edit", "error", "message"),
        [
            (swap(r"tcgen05\.wait::ld.*;", ""), RaceError, "after a tcgen05.ld"),
            (swap(r"tcgen05\.wait::st.*;", ""), RaceError, "after a tcgen05.st"),
            (swap(r"tcgen05\.fence::before.*;", ""), RaceError, "mma .* after a tcgen05.st"),
            (swap(r"tcgen05\.fence::after.*;", ""), RaceError, "ld .* after a tcgen05.mma"),
            (swap(r"tcgen05\.commit.*;", ""), DeadlockError, "hangs"),
            (swap(r"tcgen05\.commit.*;", r"\g<0> \g<0>"), KernelError, "phases|hangs"),
            (swap(r"tcgen05\.dealloc.*;", ""), KernelError, "still allocated"),
            (flip_in_instruction_descriptors(16), RaceError, "shared byte"),
            (flip_in_instruction_descriptors(7), KernelError, "no instruction descriptor"),
            (flip_in_instruction_descriptors(15), KernelError, "cannot be transposed"),
        ],
    )
    def test_a_planted_fault_is_an_error(self, edit, error, message):
        with pytest.raises(error, match=message), run_ptx("b200", edit=edit):
            chained(Q, K, V, reenter=False)

    @pytest.mark.parametrize(
        "edit",
        [
            swap(r"(b_desc_low), 1073741888", rf"\1, {0x40000020}"),  # Half the stride.
            swap(r"(a_desc_low), 1073741888", rf"\1, {0x80000040}"),  # A swizzle of 64 bytes.
            swap(r"(tcgen05\.mma.*), %p\d+;", r"\1, 1;"),  # It always accumulates.
            swap(rf"\b{0x08110490}\b", str(0x08112490)),  # The weights are negated.
        ],
    )
    def test_a_wrong_descriptor_gives_wrong_bits(self, edit):
        with run_ptx("b200", edit=edit):
            out = chained(Q, K, V, reenter=False)
        assert np.mean(np.asarray(out) != CHAINED) > 0.5

    @pytest.mark.parametrize("swizzle", [128, 64, 32])
    def test_operands_that_are_contiguous_along_either_axis(self, swizzle):
        def body(a_ref, b_ref, out_ref, a, b, acc, loaded, done):
            plgpu.copy_gmem_to_smem(a_ref, a, loaded)
            plgpu.copy_gmem_to_smem(b_ref, b, loaded)
            plgpu.barrier_wait(loaded)
            plgpu.tcgen05_mma(acc, a, b.T, accumulate=False)
            plgpu.tcgen05_mma(acc, a.T, b, done)
            plgpu.barrier_wait(done)
            plgpu.store(out_ref, plgpu.async_load_tmem(acc), optimized=False)

        tiling = plgpu.TilingTransform((8, swizzle // 2)), plgpu.SwizzleTransform(swizzle)
        tile, acc = (
            plgpu.SMEM((M, M), jnp.float16, transforms=tiling),
            plgpu.TMEM((M, M), "float32"),
        )
        a, b = integers(2, M, M, dtype=np.float16)
        with run_ptx("b200"):
            out = launch(body, a, tile, tile, acc, plgpu.Barrier(num_arrivals=2), signal())(a, b)
        a, b = np.float32(a), np.float32(b)
        np.testing.assert_array_equal(out, a @ b.T + a.T @ b)

    @pytest.mark.parametrize(
        ("dtype", "packed"), [("float32", False), ("bfloat16", True), ("bfloat16", False)]
    )
    def test_a_value_changes_layout_in_tensor_memory(self, dtype, packed):
        """Mosaic's layouts say where each shape of load and store puts each element."""
        native = NATIVE(2) if dtype == "bfloat16" else NATIVE
        layouts = native, plgpu.Layout.TCGEN05

        def body(x_ref, out_ref, tmem):
            for i in range(2):
                x = plgpu.load(x_ref, layout=layouts[i], optimized=False)
                plgpu.async_store_tmem(tmem, x)
                plgpu.commit_tmem()
                y = plgpu.async_load_tmem(tmem, layout=layouts[1 - i]).astype(jnp.float32)
                plgpu.wait_load_tmem()
                plgpu.store(out_ref.at[i], y, optimized=False)

        x = integers(M, N, dtype=dtype)
        expected = np.float32([x, x])
        with run_ptx("b200"):
            out = launch(body, expected, plgpu.TMEM((M, N), dtype, packed=packed))(x)
        np.testing.assert_array_equal(out, expected)

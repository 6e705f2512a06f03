"""Bounds, views, predicates, traffic, and the rules of the hardware."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxattn.testing import DeadlockError, KernelError, OutOfBoundsError, interpret_gpu
from tests.testing.tiny_kernels import (
    N,
    ampere_matmul,
    integers,
    launch,
    needs_interpreter,
    pipelined_matmul,
    tile,
)

pytestmark = needs_interpreter

POOL = np.arange(1, 1 + 3 * 8 * 32, dtype=np.float32).reshape(3, 8, 32)
PAGE = POOL[0]
PROMISE = plgpu.OOBFillMode.PROMISE_IN_BOUNDS


def read_page(page, row=0, *, how="TMA", **options):
    def body(at, pool_ref, out_ref, smem, barrier):
        source = pool_ref.at[at[0], pl.ds(at[1], 8)]
        if how == "TMA":
            plgpu.copy_gmem_to_smem(source, smem, barrier, **options)
            plgpu.barrier_wait(barrier)
        elif how == "cp.async":
            plgpu.copy_gmem_to_smem(source, smem, oob_mode=PROMISE)
            plgpu.wait_gmem_to_smem(0)
        out_ref[...] = source[...] if how == "load" else smem[...]

    kernel = launch(body, PAGE, plgpu.SMEM(PAGE.shape, PAGE.dtype), plgpu.Barrier())
    with interpret_gpu("sm_80" if how == "cp.async" else "sm_90a") as recording:
        out = kernel(np.int32([page, row]), POOL)
    return out, recording.launches[0]


def write_page(page, row=0, predicate=True):
    def body(at, page_ref, out_ref, smem):
        smem[...] = page_ref[...]
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(smem, out_ref.at[at[0], pl.ds(at[1], 8)], predicate=at[2] > 0)
        plgpu.wait_smem_to_gmem(0)

    with interpret_gpu():
        kernel = launch(body, POOL, plgpu.SMEM(PAGE.shape, PAGE.dtype))
        return kernel(np.int32([page, row, predicate]), PAGE)


@pytest.mark.parametrize(("page", "row"), [(2, 0), (3, 0), (-1, 0), (1, 5), (1, -3), (1, 8)])
def test_tma_reads_zeros_out_of_bounds(page, row):
    out, counts = read_page(page, row)
    expected = np.pad(POOL, [(1, 1), (8, 8), (0, 0)])[page + 1, row + 8 : row + 16]
    np.testing.assert_array_equal(out, expected)
    assert counts.copied_bytes.tolist() == [[0, 4 * np.count_nonzero(expected)]]


def test_an_undefined_fill_is_nan():
    out, _ = read_page(1, 4, oob_mode=plgpu.OOBFillMode.UNDEFINED)
    np.testing.assert_array_equal(out, [*POOL[1, 4:], *np.full((4, 32), np.nan)])


@pytest.mark.parametrize("options", [{"how": "cp.async"}, {"how": "load"}, {"oob_mode": PROMISE}])
def test_other_reads_must_stay_in_bounds(options):
    np.testing.assert_array_equal(read_page(2, **options)[0], POOL[2])
    for page, row in (3, 0), (-1, 0), (1, 1):
        with pytest.raises(OutOfBoundsError, match="input 1"):
            read_page(page, row, **options)


def test_tma_stores_are_clipped_and_leave_the_rest_uninitialised():
    expected = np.full_like(POOL, np.nan)
    np.testing.assert_array_equal(write_page(3), expected)
    np.testing.assert_array_equal(write_page(1, predicate=False), expected)
    expected[1, 5:] = PAGE[:3]
    np.testing.assert_array_equal(write_page(1, 5), expected)
    with pytest.raises(OutOfBoundsError, match="negative"):
        write_page(-1)


def test_a_load_predicated_off_does_not_arrive():
    np.testing.assert_array_equal(read_page(1, predicate=jnp.bool(True))[0], POOL[1])
    with pytest.raises(DeadlockError, match="0 of 1 arrivals"):
        read_page(1, predicate=False)


def test_traffic_is_counted_by_launch_block_and_input():
    def body(pool_ref, lengths_ref, out_ref, smem, barrier):
        @pl.loop(0, lengths_ref[lax.axis_index("block")])
        def _(page):
            plgpu.copy_gmem_to_smem(pool_ref.at[page], smem, barrier)
            plgpu.barrier_wait(barrier)

    kernel = launch(body, PAGE, plgpu.SMEM(PAGE.shape, PAGE.dtype), plgpu.Barrier(), blocks=2)
    with interpret_gpu() as recording:
        kernel(POOL, np.int32([3, 1]))
        kernel(POOL, np.int32([0, 2]))
    first, second = recording.launches
    assert first.grid == (2,)
    assert [x.shape for x in first.inputs] == [POOL.shape, (2,)]
    assert first.copied_bytes.tolist() == [[3 * PAGE.nbytes, 0], [PAGE.nbytes, 0]]
    assert second.copied_bytes.tolist() == [[0, 0], [2 * PAGE.nbytes, 0]]
    assert second.loaded_bytes.tolist() == [[0, 4], [0, 4]]


def test_views_compose():
    def body(pool_ref, out_ref, smem):
        smem.reshape(3, 8, 32)[...] = pool_ref[...]
        out_ref[...] = smem.at[pl.ds(8, 16)].reshape(4, 4, 32).at[1].transpose((1, 0))[1::2]

    expected = POOL[1, 4:].T[1::2]
    with interpret_gpu():
        out = launch(body, expected, plgpu.SMEM((24, 32), jnp.float32))(POOL)
    np.testing.assert_array_equal(out, expected)


def test_multiple_of_must_be_true():
    def body(start_ref, x_ref, out_ref):
        out_ref[...] = x_ref[pl.ds(pl.multiple_of(start_ref[0], 8), 8)]

    x, kernel = POOL.reshape(24, 32), launch(body, PAGE)
    with interpret_gpu():
        np.testing.assert_array_equal(kernel(np.int32([16]), x), POOL[2])
    with pytest.raises(KernelError, match="multiple of 8, but the value is 12"), interpret_gpu():
        kernel(np.int32([12]), x)


@pytest.mark.parametrize(
    ("smem", "good", "bad", "message"),
    [
        (plgpu.SMEM((N, 16), jnp.bfloat16), 4, 3, "128-byte aligned, but is 96 bytes"),
        (tile(), 8, 4, "whole tile"),
    ],
)
def test_tma_needs_an_aligned_address(smem, good, bad, message):
    def body(row_ref, x_ref, out_ref, smem, barrier):
        target = smem.at[pl.ds(row_ref[0], 8)]
        plgpu.copy_gmem_to_smem(x_ref, target, barrier)
        plgpu.barrier_wait(barrier)
        out_ref[...] = target[...]

    x = integers(8, smem.shape[1])
    kernel = launch(body, x, smem, plgpu.Barrier())
    with interpret_gpu():
        np.testing.assert_array_equal(kernel(np.int32([good]), x), x)
    with pytest.raises(KernelError, match=message), interpret_gpu():
        kernel(np.int32([bad]), x)


def test_warpgroups_share_a_register_budget():
    def run(loader):
        def body(out_ref):
            loads = lax.axis_index("warpgroup") == 2
            pl.when(loads)(lambda: plgpu.set_max_registers(loader, action="decrease"))
            pl.when(~loads)(lambda: plgpu.set_max_registers(232, action="increase"))

        with interpret_gpu() as recording:
            launch(body, PAGE, warpgroups=3)()
        return recording

    assert len(run(40).launches) == 1
    with pytest.raises(DeadlockError, match="504"):
        run(48)


@pytest.mark.parametrize(
    ("arch", "kernel", "shape", "missing"),
    [
        ("sm_90a", ampere_matmul, (N, N), "copy without a barrier"),
        ("sm_89", pipelined_matmul, (2, N, N), "TMA load"),
        ("sm_120a", pipelined_matmul, (2, N, N), "wgmma"),
    ],
)
def test_instructions_must_exist_on_the_architecture(arch, kernel, shape, missing):
    with pytest.raises(KernelError, match=f"{arch} has no {missing}"), interpret_gpu(arch):
        kernel(integers(*shape), integers(2, N, N))


def test_four_bits_count_as_half_a_byte():
    def body(source_ref, out_ref, smem, barrier):
        plgpu.copy_gmem_to_smem(source_ref, smem, barrier)
        plgpu.barrier_wait(barrier)

    source = np.zeros((8, 128), jnp.float4_e2m1fn)
    kernel = launch(body, PAGE, plgpu.SMEM(source.shape, source.dtype), plgpu.Barrier())
    with interpret_gpu() as recording:
        kernel(source)
    assert recording.launches[0].copied_bytes.tolist() == [[8 * 64]]

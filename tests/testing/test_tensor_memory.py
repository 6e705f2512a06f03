"""The interpreter on Blackwell: a right kernel passes, and fails with one safeguard less."""

import functools

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxattn.testing import DeadlockError, KernelError, OutOfBoundsError, interpret_gpu
from tests.testing import test_races
from tests.testing.blackwell_kernels import (
    CHAINED,
    K,
    M,
    Q,
    V,
    chained_matmuls,
    launch,
    signal,
    smem,
)
from tests.testing.test_races import on
from tests.testing.tiny_kernels import N, integers, needs_interpreter

pytestmark = needs_interpreter

check = functools.partial(test_races.check, arch="sm_100a")
X = np.float32(Q)
PRODUCT = X @ np.float32(K[0])
ACC = plgpu.TMEM((M, N), jnp.float32)


@pytest.mark.parametrize(
    ("without", "race"),
    [
        (None, None),
        ("wait for keys", "TMA load by warp 0 .*\n(.*\n)*The copy runs until a barrier_wait"),
        ("wait for empty", "rings"),
        ("wait for scores", "tensor memory|before anyone has waited"),
        ("wait for weights", "tensor memory|before anyone has waited"),
        ("wait for the sum", "acc"),
        ("wait_load_tmem", "until a wait_load_tmem"),
        ("commit_tmem", "until a commit_tmem"),
        ("orders_tensor_core", "orders_tensor_core=True"),
    ],
)
def test_a_pipeline_of_warps(without, race):
    check(lambda: chained_matmuls(Q, K, V, without=without), CHAINED, race)


def test_warps_keep_their_parities_from_one_mesh_to_the_next():
    check(lambda: chained_matmuls(Q, K, V, reenter=True), CHAINED)


def test_deadlock_names_each_warp():
    with pytest.raises(DeadlockError) as raised, interpret_gpu("sm_100a"):
        chained_matmuls(Q, K, V, without="commit of scores")
    for thread in "warp 0 of warpgroup 0", "warp 2 of warpgroup 0", "warpgroup 1":
        assert f"wait by {thread}" in str(raised.value)


def with_operands(then, *scratch, commit_smem=True, **options):
    """Runs `then(multiply, out_ref, acc, done, *scratch)` with Q and K[0] in shared memory."""

    def body(a_ref, b_ref, out_ref, a, b, acc, *rest):
        a[...], b[...] = a_ref[...], b_ref[...]
        if commit_smem:
            plgpu.commit_smem()
        then(functools.partial(plgpu.tcgen05_mma, acc, a, b), out_ref, acc, *rest)

    return lambda: launch(body, X, smem(M, N), smem(N, N), ACC, signal(), *scratch, **options)(
        Q, K[0]
    )


@pytest.mark.parametrize("commit", [True, False])
def test_commit_before_a_matmul_reads_shared_memory(commit):
    def then(multiply, out_ref, acc, done):
        multiply(accumulate=False)
        multiply(done)
        plgpu.barrier_wait(done)
        out_ref[...] = plgpu.async_load_tmem(acc)

    check(with_operands(then, commit_smem=commit), 2 * PRODUCT, None if commit else "commit_smem")


@pytest.mark.parametrize("last", [None, "matmul", "commit", "store"])
def test_nothing_but_a_load_outlasts_the_kernel(last):
    def then(multiply, out_ref, acc, done, unseen):
        multiply(unseen, accumulate=False)
        plgpu.tcgen05_commit_arrive(done)
        plgpu.barrier_wait(done)
        out_ref[...] = result = plgpu.async_load_tmem(acc)
        if last:
            plgpu.wait_load_tmem()
        if last == "matmul":
            multiply()
        if last == "store":
            plgpu.async_store_tmem(acc, result)
        plgpu.tcgen05_commit_arrive(done, predicate=jnp.bool(last == "commit"))

    check(with_operands(then, signal()), PRODUCT, last and "freed while still in use")


@pytest.mark.parametrize("second", ["warp 0", "warp 1", "warp 1, after a wait"])
def test_only_one_threads_matmuls_are_in_order(second):
    """Warp 0 is the thread that issues for its whole warpgroup."""

    def then(multiply, out_ref, acc, done):
        multiply(accumulate=False)
        if "wait" in second:
            plgpu.tcgen05_commit_arrive(done)
            plgpu.barrier_wait(done)
        plgpu.warp_map(lambda warp: pl.when(warp == int(second[5]))(lambda: multiply(done)))
        plgpu.barrier_wait(done)
        out_ref[...] = plgpu.async_load_tmem(acc)

    check(with_operands(then), 2 * PRODUCT, "sees it committed" if second == "warp 1" else None)


@pytest.mark.parametrize("auto_barriers", [True, False])
def test_a_mesh_ends_with_a_barrier(auto_barriers):
    def then(multiply, out_ref, acc, done):
        multiply(done, accumulate=False)
        plgpu.warp_map(lambda warp: pl.when(warp == 3)(lambda: plgpu.barrier_wait(done)))
        out_ref[...] = plgpu.async_load_tmem(acc)

    run = with_operands(then, unsafe_no_auto_barriers=not auto_barriers)
    check(run, PRODUCT, None if auto_barriers else "sees it committed")


def test_a_warpgroup_cannot_wait_once_its_warps_disagree():
    def then(multiply, out_ref, acc, done):
        multiply(done, accumulate=False)
        plgpu.warp_map(lambda warp: pl.when(warp == 3)(lambda: plgpu.barrier_wait(done)))
        multiply(done)
        plgpu.barrier_wait(done)

    check(with_operands(then), None, r"\[0, 0, 0, 1\] phases")


@pytest.mark.parametrize("orders", [True, False])
def test_a_store_reaches_another_warpgroup(orders):
    def body(x_ref, out_ref, tmem, stored):
        @on(1)
        def write():
            plgpu.async_store_tmem(tmem, x_ref[...])
            plgpu.commit_tmem()
            plgpu.barrier_arrive(stored)

        @on(0)
        def read():
            plgpu.barrier_wait(stored)
            out_ref[...] = plgpu.async_load_tmem(tmem)

    kernel = launch(body, X, ACC, plgpu.Barrier(orders_tensor_core=orders), warpgroups=2)
    check(lambda: kernel(X), X, None if orders else "orders_tensor_core")


@pytest.mark.parametrize("wait", [True, False])
def test_a_load_ends_before_its_columns_are_allocated_again(wait):
    def body(x_ref, out_ref):
        def through(tmem):
            plgpu.async_store_tmem(tmem.at[:, :N], x_ref[...])
            plgpu.commit_tmem()
            out_ref[...] = plgpu.async_load_tmem(tmem.at[:, :N])

        for _ in range(2):
            pl.run_scoped(through, plgpu.TMEM((M, 512), jnp.float32), collective_axes="warpgroup")
            if wait:
                plgpu.wait_load_tmem()

    check(lambda: launch(body, X)(X), X, None if wait else "wait_load_tmem")


@pytest.mark.parametrize(("first", "race"), [(0, None), (32, "commit_tmem"), (64, None)])
def test_members_of_a_union_overlap_by_their_columns(first, race):
    """The second of two packed matrices lies in columns 32 to 63. The rest stay NaN."""

    def body(x_ref, out_ref, union):
        wide, pair = union
        plgpu.async_store_tmem(pair.at[lax.axis_index("warpgroup") + 1], x_ref[...])
        out_ref[...] = plgpu.async_load_tmem(wide.at[:, pl.ds(first, 32)])
        plgpu.commit_tmem()

    members = plgpu.TMEM((M, 96), jnp.float32), plgpu.TMEM((2, M, N), jnp.bfloat16, packed=True)
    unwritten = np.full((M, 32), np.nan)
    check(lambda: launch(body, unwritten, plgpu.RefUnion(*members))(Q), unwritten, race)


def test_batches_and_traced_slices_of_columns():
    def body(x_ref, first_ref, out_ref, tmem):
        plgpu.async_store_tmem(tmem.at[1, :, pl.ds(first_ref[0], N)], x_ref[...])
        plgpu.commit_tmem()
        out_ref[...] = plgpu.async_load_tmem(tmem)

    expected = np.full((2, M, 2 * N), np.nan)
    expected[1, :, 8 : 8 + N] = X
    kernel = launch(body, expected, plgpu.TMEM(expected.shape, jnp.float32))
    check(lambda: kernel(X, np.int32([8])), expected)
    with pytest.raises(OutOfBoundsError, match="tensor memory"), interpret_gpu("sm_100a"):
        kernel(X, np.int32([N + 8]))


def test_reductions_with_several_accumulators():
    def body(x_ref, out_ref):
        out_ref[0] = plgpu.max(x_ref[...], 1, accumulator_ilp=4)
        out_ref[1] = plgpu.sum(x_ref[...], 1, accumulator_ilp=4)

    x = integers(M, 4, dtype=np.float32)
    expected = np.stack([x.max(1), x.sum(1)])
    check(lambda: launch(body, expected)(x), expected)


@pytest.mark.parametrize(
    ("arch", "scratch", "error", "message"),
    [
        ("sm_90a", [ACC], KernelError, "sm_90a has no tensor memory"),
        ("sm_120a", [ACC], KernelError, "sm_120a has no tensor memory"),
        ("sm_100a", [ACC] * 8 + [plgpu.TMEM((M, 8), jnp.float32)], KernelError, "520 columns"),
        ("sm_100a", [plgpu.TMEM((64, N), jnp.float32)], NotImplementedError, "128 rows"),
        ("sm_100a", [plgpu.TMEM(X.shape, X.dtype, collective=True)], NotImplementedError, "one b"),
    ],
)
def test_allocations_that_are_refused(arch, scratch, error, message):
    def body(out_ref, tmem, *_):
        out_ref[: tmem.shape[0]] = plgpu.async_load_tmem(tmem)

    with pytest.raises(error, match=message), interpret_gpu(arch):
        launch(body, X, *scratch)()

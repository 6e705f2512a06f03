"""Each check passes a correct kernel, and fails the same kernel less one safeguard."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxattn.testing import DeadlockError, RaceError, interpret_gpu
from tests.testing.tiny_kernels import (
    N,
    ampere_matmul,
    integers,
    launch,
    matmul_reference,
    needs_interpreter,
    pipelined_matmul,
    tile,
)

pytestmark = needs_interpreter

X = integers(N, N)
SQUARE = np.float32(X) @ np.float32(X)


def check(run, expected, race=None, arch="sm_90a"):
    """Requires the expected result, or else a race whose message matches `race`."""
    outcome = pytest.raises(RaceError, match=race) if race else contextlib.nullcontext()
    with outcome, interpret_gpu(arch):
        result = run()
    if not race:
        np.testing.assert_array_equal(np.float64(result), np.float64(expected))


def on(warpgroup):
    return pl.when(lax.axis_index("warpgroup") == warpgroup)


@pytest.mark.parametrize(
    ("without", "race"),
    [
        (None, None),
        ("wait for full", "barrier_wait"),
        ("wait for empty", "barrier_wait"),
        ("wgmma_wait", "wgmma_wait"),
        ("a strong wgmma_wait", "wgmma_wait"),
    ],
)
def test_pipeline(without, race):
    a, b = integers(2, N, N), integers(7, N, N)
    check(lambda: pipelined_matmul(a, b, without=without), matmul_reference(a, b), race)


def test_deadlock_names_every_wait():
    with pytest.raises(DeadlockError) as raised, interpret_gpu():
        pipelined_matmul(integers(2, N, N), integers(4, N, N), without="release")
    message = str(raised.value)
    for warpgroup in range(3):
        assert f"wait by warpgroup {warpgroup}" in message
    assert "tiny_kernels.py" in message
    assert "barrier [0] of empty, with 0 of 2 arrivals" in message


def test_deadlock_on_a_finished_warpgroup():
    def body(out_ref, barrier):
        on(0)(lambda: plgpu.barrier_wait(barrier))

    with pytest.raises(DeadlockError, match="warpgroup 1 has finished"), interpret_gpu():
        launch(body, X, plgpu.Barrier(), warpgroups=2)()


@pytest.mark.parametrize("writer", [0, 1])
@pytest.mark.parametrize("reader", ["wgmma", "TMA store"])
@pytest.mark.parametrize("commit", ["after the store", "before the store", "never"])
def test_commit_before_an_asynchronous_read(writer, reader, commit):
    def body(x_ref, out_ref, smem, written):
        @on(writer)
        def write():
            if commit == "before the store":
                plgpu.commit_smem()
            smem[...] = x_ref[...]
            if commit == "after the store":
                plgpu.commit_smem()
            plgpu.barrier_arrive(written)

        @on(0)
        def read():
            plgpu.barrier_wait(written)
            if reader == "TMA store":
                plgpu.copy_smem_to_gmem(smem, out_ref)
                plgpu.wait_smem_to_gmem(0)
            else:
                zeros = plgpu.ACC.init(jnp.zeros((N, N), jnp.float32))
                out_ref[...] = pl.run_state(lambda acc: plgpu.wgmma(acc, smem, smem))(zeros)

    expected = SQUARE if reader == "wgmma" else X
    kernel = launch(body, expected, tile(), plgpu.Barrier(), warpgroups=2)
    check(lambda: kernel(X), expected, None if commit == "after the store" else "commit_smem")


@pytest.mark.parametrize("earlier", ["load", "store"])
@pytest.mark.parametrize("commit", [True, False])
def test_commit_before_a_tma_overwrite(earlier, commit):
    def body(x_ref, out_ref, smem, done, loaded):
        @on(0)
        def use():
            if earlier == "load":
                out_ref[...] = smem[...]
            else:
                smem[...] = jnp.zeros_like(X)
            if commit:
                plgpu.commit_smem()
            plgpu.barrier_arrive(done)

        @on(1)
        def overwrite():
            plgpu.barrier_wait(done)
            plgpu.copy_gmem_to_smem(x_ref, smem, loaded)
            plgpu.barrier_wait(loaded)
            out_ref[...] = smem[...]

    kernel = launch(body, X, tile(), plgpu.Barrier(), plgpu.Barrier(), warpgroups=2)
    check(lambda: kernel(X), X, None if commit else "commit_smem")


@pytest.mark.parametrize("retire", ["wgmma_wait", "read", "run_state", None])
def test_wgmma_reads_until_it_is_retired(retire):
    def body(x_ref, out_ref, smem):
        smem[...] = x_ref[...]
        plgpu.commit_smem()

        def multiply(acc):
            plgpu.wgmma(acc, smem, smem)
            if retire == "wgmma_wait":
                plgpu.wgmma_wait(0)
            if retire == "read":
                out_ref[...] = acc[...]
            if retire != "run_state":
                smem[...] = jnp.zeros_like(X)

        product = pl.run_state(multiply)(plgpu.ACC.init(jnp.ones((N, N), jnp.float32)))
        smem[...] = jnp.zeros_like(X)
        out_ref[...] = product

    check(lambda: launch(body, SQUARE, tile())(X), SQUARE + 1, None if retire else "wgmma_wait")


@pytest.mark.parametrize(("wait_n", "race"), [(1, None), (2, "accumulator"), (None, "accumulator")])
def test_accumulator_is_read_only_once_retired(wait_n, race):
    def body(x_ref, out_ref, smem):
        smem[...] = x_ref[...]
        plgpu.commit_smem()

        def multiply(first, second):
            plgpu.wgmma(first, smem, smem)
            plgpu.wgmma(second, smem, smem)
            out_ref[...] = plgpu.wgmma_accumulator_load(first, wait_n=wait_n) + second[...]

        pl.run_scoped(multiply, *[plgpu.ACC((N, N), jnp.float32)] * 2)

    check(lambda: launch(body, SQUARE, tile())(X), 2 * SQUARE, race)


@pytest.mark.parametrize(("in_flight", "race"), [(0, None), (1, None), (2, "wait_gmem_to_smem")])
def test_cp_async(in_flight, race):
    b = integers(5, N, N)
    check(lambda: ampere_matmul(X, b, in_flight=in_flight), matmul_reference(X, b), race, "sm_80")


@pytest.mark.parametrize(
    ("without", "race"),
    [
        (None, None),
        ("first wait", "wait_smem_to_gmem"),
        ("full wait", "full wait_smem_to_gmem"),
        ("commit_group", "wait_smem_to_gmem"),
        ("last wait", "freed while still in use"),
    ],
)
def test_tma_store(without, race):
    def body(x_ref, out_ref, smem):
        smem[...] = jnp.zeros_like(X)
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(smem, out_ref, commit_group=without != "commit_group")
        if without != "first wait":
            plgpu.wait_smem_to_gmem(0, wait_read_only=without == "full wait")
        smem[...] = x_ref[...]
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(smem, out_ref)
        if without != "last wait":
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    check(lambda: launch(body, X, tile())(X), X, race)


@pytest.mark.parametrize("waited", [11, 10])
def test_a_later_load_does_not_vouch_for_an_earlier_one(waited):
    def body(x_ref, out_ref, smem, barriers):
        for i in range(11):
            plgpu.copy_gmem_to_smem(x_ref, smem.at[i], barriers.at[i])
        for i in range(11 - waited, 11):
            plgpu.barrier_wait(barriers.at[i])
        out_ref[...] = smem[0]

    kernel = launch(body, X, tile(11), plgpu.Barrier(num_barriers=11))
    check(lambda: kernel(X), X, None if waited == 11 else "barrier_wait")


@pytest.mark.parametrize("writer", [0, 1])
@pytest.mark.parametrize("store_first", [True, False])
def test_a_phase_covers_only_what_came_before_its_arrivals(writer, store_first):
    def body(x_ref, out_ref, smem, barrier):
        @on(writer)
        def write():
            if store_first:
                smem[...] = x_ref[...]
            plgpu.barrier_arrive(barrier)
            if not store_first:
                smem[...] = x_ref[...]

        @on(1 - writer)
        def read():
            plgpu.barrier_wait(barrier)
            out_ref[...] = smem[...]

    kernel = launch(body, X, tile(), plgpu.Barrier(), warpgroups=2)
    check(lambda: kernel(X), X, None if store_first else "with a barrier")


@pytest.mark.parametrize("leader", [0, 1])
@pytest.mark.parametrize("without", [None, "any wait", "the follower's answer"])
def test_a_barrier_cannot_run_two_phases_ahead(leader, without):
    def body(x_ref, out_ref, barrier, answer):
        @on(leader)
        def lead():
            plgpu.barrier_arrive(barrier)
            if without != "any wait":
                plgpu.barrier_wait(barrier if without else answer)
            plgpu.barrier_arrive(barrier)

        @on(1 - leader)
        def follow():
            plgpu.barrier_wait(barrier)
            plgpu.barrier_arrive(answer)
            plgpu.barrier_wait(barrier)
            out_ref[...] = x_ref[...]

    kernel = launch(body, X, plgpu.Barrier(), plgpu.Barrier(), warpgroups=2)
    check(lambda: kernel(X), X, "phase" if without else None)


@pytest.mark.parametrize("axis", ["block", "warpgroup"])
@pytest.mark.parametrize(("stride", "race"), [(32, None), (31, "output 0")])
def test_writers_of_global_memory_must_not_overlap(axis, stride, race):
    def body(x_ref, out_ref):
        columns = pl.ds(lax.axis_index(axis) * stride, 32)
        out_ref[:, columns] = x_ref[:, columns]

    check(lambda: launch(body, X, **{f"{axis}s": 2})(X), X, race)


@pytest.mark.parametrize(("shift", "race"), [(0, None), (1, "Blocks run in any order")])
def test_a_block_cannot_read_what_another_updates_in_place(shift, race):
    def run():
        ref = jax.new_ref(jnp.asarray(X))

        def body(out_ref):
            row = lax.axis_index("block")
            ref[row] = ref[lax.rem(row + shift, N)] + 1

        launch(body, X, blocks=N)()
        return ref[...]

    check(jax.jit(run), X + 1, race)


@pytest.mark.parametrize("wait", [True, False])
def test_members_of_a_union_share_memory(wait):
    def body(x_ref, out_ref, union, barrier):
        narrow, wide = union
        plgpu.copy_gmem_to_smem(x_ref, narrow, barrier)
        if wait:
            plgpu.barrier_wait(barrier)
        wide[...] = x_ref[...].astype(jnp.float32)
        out_ref[...] = wide[...]

    home = pl if hasattr(pl, "RefUnion") else plgpu  # JAX 0.12.2 moved it.
    union = home.RefUnion(tile(), plgpu.SMEM((N, N), jnp.float32))
    kernel = launch(body, SQUARE, union, plgpu.Barrier())
    check(lambda: kernel(X), X, None if wait else "barrier_wait")

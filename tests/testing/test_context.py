"""`interpret_gpu` as a context: caches, failures, time limits and threads."""

import functools
import gc
import os
import pathlib
import subprocess
import sys
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import pallas_kernels
from jaxattn.testing import KernelTimeoutError, RaceError, interpret_gpu
from tests.testing.tiny_kernels import (
    N,
    integers,
    launch,
    matmul_reference,
    needs_interpreter,
    pipelined_matmul,
)

A, B = integers(2, N, N), integers(4, N, N)
racy_matmul = functools.partial(pipelined_matmul, without="wgmma_wait")


def run_python(*arguments):
    environment = {k: v for k, v in os.environ.items() if k not in ("PJRT_NPROC", "XLA_FLAGS")}
    child = subprocess.run(
        [sys.executable, *arguments],
        cwd=pathlib.Path(__file__).parents[2],
        env={**environment, "JAX_PLATFORMS": "cpu"},
        capture_output=True,
        text=True,
        timeout=240,
    )
    assert child.returncode == 0, child.stderr
    return child


@needs_interpreter
def test_traces_are_shared_only_between_contexts_of_one_architecture():
    traced = []

    @jax.jit
    def note_target(x):
        traced.append(pallas_kernels.current_target())
        return x

    note_target(0)
    for arch in "sm_90a", "sm_80", "sm_90a":
        with interpret_gpu(arch, timeout=10 + len(traced)):
            note_target(0)
    note_target(0)
    assert traced[0] == pallas_kernels.current_target()
    assert [target.arch for target in traced[1:]] == ["sm_90a", "sm_80"]


@needs_interpreter
def test_an_interpreted_kernel_does_not_leak_out_of_the_context():
    matmul = jax.jit(pipelined_matmul)
    with jax.default_device(jax.devices("cpu")[0]):
        for _ in range(2):
            with interpret_gpu():
                np.testing.assert_array_equal(matmul(A, B), matmul_reference(A, B))
            with pytest.raises(ValueError, match="Only interpret mode"):
                matmul(A, B)


@needs_interpreter
@pytest.mark.parametrize("result", ["read", "kept", "dropped"])
def test_a_failure_is_raised_quietly_and_leaves_nothing_behind(result, capfd, caplog):
    slow = jax.jit(lambda x: lax.fori_loop(0, 50, lambda _, x: jnp.tanh(x @ x), x)[0, 0])
    racy = jax.jit(lambda a, b, late: racy_matmul(a + late.astype(a.dtype), b))

    for _ in range(2):  # The second call takes jit's fast path.
        with pytest.raises(RaceError), interpret_gpu():
            out = racy(A, B, slow(jnp.zeros((400, 400))))
            if result == "read":
                np.asarray(out)
            if result == "dropped":
                del out
    with interpret_gpu():
        np.testing.assert_array_equal(pipelined_matmul(A, B), matmul_reference(A, B))
    jax.effects_barrier()
    assert capfd.readouterr() == ("", "")
    assert not caplog.records


@needs_interpreter
def test_other_exceptions_pass_through():
    with pytest.raises(KeyError, match="mine"), interpret_gpu():
        raise KeyError("mine")


@needs_interpreter
def test_nested_contexts_keep_their_own_launches():
    matmul = jax.jit(pipelined_matmul)
    with interpret_gpu() as outer:
        matmul(A, B)
        with interpret_gpu() as inner:
            matmul(A, B)
        matmul(A, B)
    assert (len(outer.launches), len(inner.launches)) == (2, 1)


@needs_interpreter
def test_vmap():
    with interpret_gpu():
        out = jax.vmap(pipelined_matmul, (0, None))(np.stack([A, -A]), B)
    np.testing.assert_array_equal(out, matmul_reference(np.stack([A, -A]), B))


@needs_interpreter
def test_an_endless_loop_times_out():
    def body(out_ref):
        out_ref[0] = lax.while_loop(lambda i: i >= 0, lambda i: i, 0)

    with pytest.raises(KernelTimeoutError), interpret_gpu(timeout=0.05):
        launch(body, np.int32([0]))()


@needs_interpreter
@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs to pin a process")
def test_nothing_hangs_on_one_core():
    assert run_python("-m", "tests.testing.one_core").stdout == "done\n"


@needs_interpreter
@pytest.mark.parametrize("options", [{"arch": "h100"}, {"timeout": 0}])
def test_bad_options_are_named(options):
    [name] = options
    with pytest.raises(ValueError, match=f"{name} must be"), interpret_gpu(**options):
        pass


@needs_interpreter
def test_a_launch_frees_its_operands_with_no_garbage_collection(monkeypatch):
    """The host gets a copy of each, and one may be a pool of gigabytes."""
    from jaxattn.testing._simulator.launch import Kernel

    def run(self, inputs, timeout):
        copies.extend(map(weakref.ref, inputs))
        return simulate(self, inputs, timeout)

    copies, simulate = [], Kernel.run
    monkeypatch.setattr(Kernel, "run", run)
    gc.disable()
    try:
        with interpret_gpu():
            pipelined_matmul(A, B)
        assert [copy() is None for copy in copies] == [True, True]
    finally:
        gc.enable()


def test_an_old_jax_is_refused(monkeypatch):
    monkeypatch.setattr(jax, "__version_info__", (0, 11, 2))
    with pytest.raises(RuntimeError, match=r"needs JAX 0\.12"), interpret_gpu():
        pass


def test_importing_changes_nothing():
    script = """
import os, sys, jax
from jax._src import xla_bridge
before = dict(os.environ), dict(jax.config.values)
import jaxattn.testing
assert dict(os.environ) == before[0]
assert all(jax.config.values[name] == value for name, value in before[1].items())
print(xla_bridge.backends_are_initialized(), "jaxattn.testing._simulator" in sys.modules)
"""
    assert run_python("-c", script).stdout == "False False\n"

"""`compile_for`, and its reading of machine code."""

import dataclasses
import importlib.util
import os
import pickle
import threading

import jax
import jax.numpy as jnp
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.sharding import AbstractMesh, AxisType

import pallas_kernels
from jaxattn.testing import GPUS, CompileError, compile_for
from jaxattn.testing._loops import find_loops
from jaxattn.testing._sass import matrix_loops
from pallas_kernels import ptxas
from tests.support import MATRIX, fake_ptxas, needs_compiler
from tests.testing.blackwell_kernels import K, Q, V, chained_matmuls
from tests.testing.tiny_kernels import (
    TILED,
    N,
    ampere_matmul,
    integers,
    launch,
    pipelined_matmul,
    tile,
)


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class State:
    total: jax.Array
    steps: int = dataclasses.field(metadata={"static": True})


def bf16(*shape, sharding=None):
    return jax.ShapeDtypeStruct(shape, jnp.bfloat16, sharding=sharding)


@needs_compiler
def test_hopper_kernels_and_a_donated_pytree(capfd, tmp_path, monkeypatch):
    def step(state, a, b):
        first = pipelined_matmul(a, b[: state.steps])
        again = pipelined_matmul(-a, b[: state.steps])
        return State(state.total + first + again + pipelined_matmul(a, b), state.steps)

    state = State(jnp.zeros((2, N, N)), steps=40)
    capfd.readouterr()  # What JAX logs on starting in this process.
    monkeypatch.setenv("XLA_FLAGS", f"--xla_dump_to={tmp_path}")
    report = compile_for("h100", step, state, integers(2, N, N), bf16(50, N, N), donate_argnums=0)

    assert pickle.loads(pickle.dumps(report)) == report
    assert report.alias_bytes == state.total.nbytes
    assert report.argument_bytes == state.total.nbytes + 52 * N * N * 2
    assert report.hlo.count('custom_call_target="mosaic_gpu') == 3
    assert report.thunks.count(": kCustomCall") == 3
    assert report.thunks in [path.read_text() for path in tmp_path.glob("*thunk*.txt")]
    assert len({kernel.sass for kernel in report.kernels}) == 2
    for kernel in report.kernels:
        assert "for 'sm_90a'" in kernel.ptxas_log and "EF_CUDA_SM90" in kernel.sass
        assert 32 < kernel.registers <= 168
        assert (kernel.spill_bytes, kernel.serialized) == (0, False)
        assert 2 * N * N * 2 <= kernel.smem_bytes < 3 * N * N * 2
        assert kernel.loops
        assert all(loop["HGMMA"] >= N // 16 for loop in kernel.loops)
    assert capfd.readouterr() == ("", "")


@needs_compiler
def test_the_wheels_ptxas_is_used_whatever_the_machine_has(tmp_path, monkeypatch):
    decoy = fake_ptxas(tmp_path / "bin", "13.9.1")  # It assembles nothing.
    monkeypatch.setenv("PATH", f"{decoy.parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))

    def step(a, b):
        from jax._src.lib import cuda_path

        assert ptxas.in_use().path.samefile(ptxas.from_wheels("bin/ptxas")[0])
        assert ptxas.in_use().path.samefile(f"{cuda_path}/bin/ptxas")
        return jnp.tanh(pipelined_matmul(a, b))

    assert compile_for("h100", step, bf16(2, N, N), bf16(4, N, N)).kernels


@needs_compiler
def test_too_many_accumulators_spill_and_serialize():
    def greedy(out_ref, a, b):
        def multiply(*accs):
            @pl.loop(0, 100)
            def _(_):
                for i, acc in enumerate(accs):
                    plgpu.wgmma(acc, a.at[i], b)

            for i, acc in enumerate(accs):
                out_ref[i] = acc[...]

        pl.run_scoped(multiply, *[plgpu.ACC((N, 128), jnp.float32)] * 3)

    out = jax.ShapeDtypeStruct((3, N, 128), jnp.float32)
    wide = plgpu.SMEM((N, 128), jnp.bfloat16, transforms=TILED)
    run = launch(greedy, out, tile(3), wide, warpgroups=3)
    [kernel] = compile_for("h100", lambda: run(), max_cpu_seconds=30).kernels
    assert kernel.name == "greedy"
    assert kernel.spill_bytes > 0
    assert kernel.serialized


@needs_compiler
def test_another_architecture_on_eight_devices():
    mesh = AbstractMesh((8,), ("model",), (AxisType.Explicit,))
    expected = pallas_kernels.Target("sm_80", GPUS["a100"].sms)

    @jax.shard_map(
        mesh=mesh, in_specs=(jax.P(), jax.P("model")), out_specs=jax.P(), check_vma=False
    )
    def step(a, b):
        assert pallas_kernels.current_target() == expected
        return jax.lax.psum(ampere_matmul(a, b), "model")

    b = bf16(8 * 50, N, N, sharding=jax.NamedSharding(mesh, jax.P("model")))
    report = compile_for("a100", step, bf16(N, N), b, devices=8)

    assert "all-reduce" in report.hlo
    assert report.argument_bytes == 51 * N * N * 2
    [kernel] = report.kernels
    assert "for 'sm_80'" in kernel.ptxas_log and "EF_CUDA_SM80" in kernel.sass
    assert all(kernel.loops[0][opcode] for opcode in ("HMMA", "LDGSTS"))


@needs_compiler
def test_an_error_keeps_its_type_and_shows_where_it_arose():
    def refuse(x):
        raise ValueError(f"{x.shape} on {jax.sharding.get_abstract_mesh().axis_names}")

    with pytest.raises(ValueError, match=r"\(3,\) on \('data', 'model'\)") as raised:
        compile_for("b200", refuse, bf16(3), devices={"data": 2, "model": 4})
    assert "in refuse" in raised.value.__notes__[-1]


@needs_compiler
def test_a_crash_is_reported_with_its_last_words():
    def crash():
        os.write(2, b"last words")
        os.abort()

    with pytest.raises(CompileError, match=r"(?s)died \(Aborted\).*last words"):
        compile_for("l4", crash)


@needs_compiler
def test_an_endless_compilation_is_stopped():
    def spin():
        while True:
            pass

    with pytest.raises(CompileError, match="CPU time limit"):
        compile_for("l4", spin, max_cpu_seconds=1)


@needs_compiler
def test_bad_calls_are_refused_before_compiling():
    with pytest.raises(ValueError, match="gpu must be one of a100"):
        compile_for("sm_90a", jnp.sin, bf16(8))
    sharding = jax.NamedSharding(AbstractMesh((4,), ("x",)), jax.P("x"))
    with pytest.raises(ValueError, match="Pass devices=4"):
        compile_for("h100", jnp.sin, bf16(8, sharding=sharding))
    lock = threading.Lock()
    with pytest.raises(TypeError, match="cannot send fn"):
        compile_for("h100", lock.locked)


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(ImportError, match=r"pip install .\.\[compile\]"):
        compile_for("h100", jnp.sin, bf16(8))


def test_only_innermost_loops_with_a_matrix_instruction_are_counted():
    sass = """
.L_x_0:
    /*0000*/      HGMMA.64x64x16.F32.BF16 R24, gdesc[UR4], R24
.L_x_1:
    /*0010*/      SYNCS.PHASECHK.TRANS64.TRYWAIT P0, [R2], R3
    /*0020*/ @!P0 BRA `(.L_x_1)
    /*0030*/  @P2 BRA `(.L_x_3)
.L_x_2:
    /*0040*/      HGMMA.64x64x16.F32.BF16 R24, gdesc[UR4], R24
    /*0050*/ @!PT MUFU.EX2 R4, R4
    /*0060*/ @UP0 BRA `(.L_x_1)
    /*0070*/  @P1 BRA `(.L_x_0)
    /*0080*/      EXIT
.L_x_3:
    /*0090*/      BRA `(.L_x_2)
"""
    assert matrix_loops(sass) == ({"SYNCS": 1, "BRA": 3, "HGMMA": 1, "MUFU": 1},)


def test_every_loop_is_found_with_its_schedule():
    """The jump to .L_x_0 goes backwards and is no loop. .L_x_4 is a wait's slow path."""
    sass = """
  -:-:-:Y:05 /*0000*/      BRA.U UP0, `(.L_x_1)
.L_x_0:
  -:-:-:Y:01 /*0010*/      STG.E [R2], R3
  -:-:-:Y:05 /*0020*/      BRA `(.L_x_5)
.L_x_1:
  0:-:0:Y:02 /*0030*/      SYNCS.PHASECHK.TRANS64.TRYWAIT P0, [R2], R3
1&0:-:-:Y:05 /*0040*/ @!P0 BRA `(.L_x_4)
.L_x_2:
  -:-:1:Y:01 /*0050*/      LDTM.x32 R4, tmem[UR4]
  1:-:-:-:12 /*0060*/      MUFU.EX2 R4, R4
  -:-:-:Y:05 /*0070*/      BRA.U UP1, `(.L_x_2)
  -:-:-:Y:05 /*0080*/  @P1 BRA `(.L_x_1)
  -:-:-:Y:05 /*0090*/  @P2 BRA `(.L_x_0)
.L_x_5:
  -:-:-:Y:05 /*00a0*/      EXIT
.L_x_4:
  -:-:-:Y:09 /*00b0*/      NANOSLEEP 0x10
  -:-:-:Y:05 /*00c0*/ @!P0 BRA `(.L_x_4)
  -:-:-:Y:05 /*00d0*/      BRA `(.L_x_2)
"""
    assert [(loop.opcodes, loop.cycles, loop.depth) for loop in find_loops(sass)] == [
        ({"SYNCS": 1, "LDTM": 1, "MUFU": 1, "BRA": 3}, 30, 0),
        ({"LDTM": 1, "MUFU": 1, "BRA": 1}, 18, 1),
    ]
    with pytest.raises(CompileError, match="no control code"):
        find_loops("/*0000*/ EXIT")


@needs_compiler
@pytest.mark.exhaustive
@pytest.mark.parametrize("gpu", ["b200", pytest.param("b300", marks=MATRIX)])
def test_the_loops_of_a_blackwell_kernel(gpu):
    [kernel] = compile_for(gpu, chained_matmuls, Q, K, V).kernels
    assert f"for '{GPUS[gpu].arch}'" in kernel.ptxas_log
    assert kernel.loops and all(loop["UTCHMMA"] and not loop["LDTM"] for loop in kernel.loops)
    for opcode in "UTCHMMA", "LDTM":
        [loop] = (loop for loop in kernel.all_loops if loop.opcodes[opcode])
        assert loop.opcodes.total() < loop.cycles < 16 * loop.opcodes.total()

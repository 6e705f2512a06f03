"""What XLA makes of a step of two layers at Llama-3-8B's shapes, for an H100 with a 40 GB cache."""

import dataclasses
import math
import re

import jax
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AbstractMesh, AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxattn as ja
from jaxattn import engine, testing
from jaxattn._support.compiling import compiler_options
from jaxattn.engine._runner import Runner
from jaxattn.models import Adapters, Decoder, DecoderConfig
from tests.support import MATRIX, needs_compiler

SIZES = {"vocab_size": 512, "features": 4096, "mlp_features": 14336, "max_positions": 8192}
CONFIG = DecoderConfig(**SIZES, layers=2, heads=32, kv_heads=8, head_dim=128)
SPEC = ja.CacheSpec(CONFIG.layer_specs, max_seq_len=8192, max_tokens=5_000_000)
SLOW = pytest.mark.exhaustive


def compile_step(tokens, *, slots=0, mesh=None, jit_options=None, **options):
    def build():
        model = Decoder(CONFIG, dtype=SPEC.dtype, rngs=nnx.Rngs(0), **options)
        return Adapters(model, slots=slots, max_rank=16).model if slots else model

    def split(path, leaf):
        name = jax.tree_util.keystr(path)
        by_rows = P(None, "model") if re.search("(o|down)_proj", name) else P(None, None, "model")
        return leaf.update(sharding=NamedSharding(mesh, by_rows if "_proj" in name else P()))

    model = jax.eval_shape(build)
    model = jax.tree.map_with_path(split, model) if mesh else model
    cache = jax.eval_shape(lambda: ja.KVCache.create(SPEC, mesh=mesh, head_axis=mesh and "model"))
    if mesh:
        by_head = NamedSharding(mesh, P(None, "model"))
        cache = jax.tree.map(lambda x: x.update(sharding=by_head) if x.ndim == 4 else x, cache)
    small = dataclasses.replace(SPEC, max_tokens=16)
    empty = ja.CacheManager(small).prepare
    _, meta = empty(ja.KVCache.create(small), {}, pad_to=tokens, prefill=tokens > SPEC.max_seqs)

    def step(model, ids, cache, meta):
        return model(ids, cache, meta, adapter_slots=ids if slots else None)

    arguments = model, meta.positions, cache, dataclasses.replace(meta, spec=SPEC)
    jit_options = {"donate_argnums": 2, "devices": mesh.size if mesh else 1} | (jit_options or {})
    return testing.compile_for("h100", step, *arguments, **jit_options)


def readers(hlo):
    """For each operation that reads a projection's weights, its name and those weights'."""
    weights, found = {}, []
    for name, kind, operands in re.findall(
        r"%(\S+) = .*? ([a-z-]+)\((.*?)\)", hlo.partition("\nENTRY")[2]
    ):
        read = {weights[x] for x in re.findall(r"%([\w.-]+)", operands) if x in weights}
        if kind == "parameter" and (own := re.search(r"[a-z]+_proj_(kernel|lora)", name)):
            weights[name] = own[0]
        elif kind == "bitcast" and read:
            [weights[name]] = read
        elif read:
            found.append((name, read))
    return found


def copies(hlo):
    """The fusions and copies that write as many 16-bit numbers as a key projection has."""
    found = re.findall(r"%(\S+) = \(?bf16\[([\d,]+)\].* (?:fusion|copy)\(", hlo)
    return [name for name, shape in found if math.prod(map(int, shape.split(","))) >= 4096 * 1024]


def assert_one_graph_and_no_copy(report):
    assert re.findall(r"^\d+: (\w+)", report.thunks, re.MULTILINE) == ["kCommandBuffer"]
    assert not re.search("kWhile|kDynamicSliceFusion", report.thunks)
    found = readers(report.hlo)
    assert [name for name, _ in found if not name.startswith("gemm_fusion")] == []
    qkv = {f"{x}_proj_kernel" for x in "qkv"}
    assert [read for _, read in found if read & qkv] == [qkv] * CONFIG.layers


@pytest.fixture
def engines_options(monkeypatch):
    with monkeypatch.context() as patch:
        patch.delenv("XLA_FLAGS", raising=False)
        patch.setattr(jax, "default_backend", lambda: "gpu")
        return {"compiler_options": compiler_options()}


@needs_compiler
@pytest.mark.parametrize(
    ("tokens", "options"),
    [
        pytest.param(64, {}, id="decode", marks=SLOW),
        pytest.param(1, {}, id="one token", marks=SLOW),
        pytest.param(2048, {}, id="prefill", marks=MATRIX),
        pytest.param(64, {"slots": 4}, id="adapters", marks=SLOW),
        pytest.param(1, {"scan_layers": False}, id="one token, a list", marks=MATRIX),
    ],
)
def test_the_step_is_one_graph_that_reads_weights_in_place(tokens, options, engines_options):
    report = compile_step(tokens, jit_options=engines_options, **options)
    assert_one_graph_and_no_copy(report)
    assert ".remat" not in report.hlo
    # The layers share their kernels, each of which a GPU autotunes. The odd one is the logits',
    # which for one token is a reduction.
    products = re.findall(r"kernel=(gemm_fusion\w+)", report.thunks)
    assert sum(products.count(name) == 1 for name in products) == (tokens > 1)


@needs_compiler
@SLOW
def test_xla_rematerializes_unless_told_not_to():
    assert ".remat" in compile_step(64).hlo


@needs_compiler
@SLOW
def test_a_loop_copies_no_weight_either():
    report = compile_step(64, unroll=False)
    assert "kWhile" in report.thunks
    assert copies(report.hlo) == []
    assert "kDynamicSliceFusion" not in report.thunks


@needs_compiler
@SLOW
def test_a_copy_of_a_layers_weights_is_found():
    def step(stack, index):
        return jax.lax.optimization_barrier(stack[index])

    stack = jax.ShapeDtypeStruct((2, 4096, 1024), "bfloat16")
    assert copies(testing.compile_for("h100", step, stack, np.int32(0)).hlo)


@needs_compiler
@SLOW
def test_weights_that_a_mesh_splits_stay_where_they_are(engines_options):
    mesh = AbstractMesh((2,), ("model",), (AxisType.Auto,))
    report = compile_step(64, mesh=mesh, jit_options=engines_options)
    moves = re.findall(r" (all-\w+|collective-permute)(?:-start)?\(", report.hlo)
    assert set(moves) == {"all-reduce"}
    assert copies(report.hlo) == []


@pytest.mark.parametrize("flags", ["", "--xla_disable_hlo_passes=cse"])
def test_the_engine_turns_rematerialization_off_but_keeps_a_users_list(flags, monkeypatch):
    given = []
    monkeypatch.setenv("XLA_FLAGS", flags)
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(jax, "jit", lambda _, **options: given.append(options))
    Runner(engine.Model(print, {}, 8), None, {}, None)
    wanted = None if flags else {"xla_disable_hlo_passes": "rematerialization"}
    assert given and all(options["compiler_options"] == wanted for options in given)

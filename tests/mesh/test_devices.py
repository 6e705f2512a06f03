"""Pools that are split over heads and over a data axis give what one device gives."""

import contextlib
import functools
import os
import re
import socket
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AbstractMesh, AxisType
from jax.sharding import PartitionSpec as P

import jaxattn as ja
from jaxattn import engine, models
from jaxattn.testing import compile_for, conformance
from tests.mesh import program
from tests.support import able_to_run, case, needs_compiler

four_devices = pytest.mark.skipif(len(jax.devices()) < 4, reason="needs four devices")
COLLECTIVE = re.compile(r"\b(all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter)")


@four_devices
@pytest.mark.parametrize(
    ("shape", "style", "kv_heads"),
    [
        pytest.param((2, 2), "Explicit", 1, marks=pytest.mark.exhaustive),
        ((1, 4), "Auto", 2),
        pytest.param((2, 2), "shard_map", 4, marks=pytest.mark.exhaustive),
        pytest.param((1, 4), "shard_map", 2, marks=[pytest.mark.exhaustive, pytest.mark.matrix]),
        pytest.param((1, 4), "Explicit", 4, marks=pytest.mark.exhaustive),
    ],
    ids=str,
)
def test_in_the_callers_own_jit_or_shard_map(shape, style, kv_heads):
    program.check(shape, style, kv_heads)


@pytest.mark.exhaustive
@pytest.mark.parametrize("processes", [pytest.param(1, marks=pytest.mark.matrix), 2])
def test_on_eight_devices(processes):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = str(probe.getsockname()[1])
    # A proxy would take gRPC's loopback traffic.
    environment = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
    options = {
        "env": environment | {"JAX_PLATFORMS": "cpu"},
        "text": True,
        "stdout": subprocess.PIPE,
    }
    with contextlib.ExitStack() as stack:
        children = []
        for rank in range(processes):
            arguments = [port, str(rank)] if processes > 1 else []
            command = [sys.executable, program.__file__, *arguments]
            children.append(stack.enter_context(subprocess.Popen(command, **options)))
            stack.callback(children[-1].kill)
        for child in children:
            assert child.communicate(timeout=400)[0].endswith("equal\n")


@four_devices
def test_a_head_on_several_devices_goes_to_the_host_once():
    spec = ja.CacheSpec([ja.LayerSpec(2, 8)], max_seq_len=16, max_tokens=16, dtype="float32")
    manager = ja.CacheManager(spec, host_bytes=spec.nbytes)
    cache = ja.KVCache.create(spec, mesh=jax.make_mesh((4,), ("model",)), head_axis="model")
    kv = np.random.default_rng(0).standard_normal((16, 2, 8), np.float32)
    for name, x in ("a", kv), ("b", -kv):
        manager.add(name, [0])
        cache, meta = manager.prepare(cache, {name: 16})
        cache = jax.block_until_ready(ja.append(cache, meta, x, x, layer=0))
        manager.suspend("a") if name == "a" else manager.release("b")
    manager.resume("a")
    cache, _ = manager.prepare(cache, {"a": 0})
    assert manager.stats().pools[0].restores == 1
    np.testing.assert_array_equal(
        np.asarray(cache.planes[0]["key"])[0], kv.swapaxes(0, 1).repeat(2, 0)
    )


@four_devices
def test_shards_are_prepared_one_by_one_and_no_page_is_copied():
    spec = ja.CacheSpec([ja.LayerSpec(2, 8)], max_seq_len=64, max_seqs=2, max_tokens=16)
    mesh = jax.make_mesh((2, 2), ("data", "model"))
    cache = ja.KVCache.create(spec, mesh=mesh, head_axis="model", batch_axis="data")
    managers = ja.CacheManager(spec), ja.CacheManager(spec)

    def addresses(cache):
        return [s.data.unsafe_buffer_pointer() for s in cache.planes[0]["key"].addressable_shards]

    with pytest.raises(ValueError, match="DataShards"):
        managers[0].prepare(cache, {})
    before, shards = addresses(cache), ja.DataShards(cache)
    for manager in managers:
        manager.add("a", [0])
    shards.prepare(1, managers[1], {"a": 3})
    with pytest.raises(ja.CacheFull):
        shards.prepare(0, managers[0], {"a": 17})
    with pytest.raises(ValueError, match=r"Shards \[0\] have no step"):
        shards.join()
    with pytest.raises(ValueError, match=r"to prepare, \[0\]"):
        shards.prepare(1, managers[1], {"a": 1})
    shards.prepare(0, managers[0], {"a": 16})
    with pytest.raises(ValueError, match="padded_tokens must be at least 16"):
        shards.join(padded_tokens=8)
    cache, meta = shards.join()
    assert addresses(cache) == before
    assert np.asarray(meta.last_rows)[::2].tolist() == [15, 16 + 2]
    assert np.asarray(meta.positions).tolist() == [*range(16), 0, 1, 2, *[0] * 13]


@four_devices
def test_stateless_pages_on_an_auto_axis_are_not_gathered():
    one = case("mixed").using("sinks", "fp8")
    given = conformance.inputs(one, "float32")
    with jax.set_mesh(jax.make_mesh((2,), ("model",), (AxisType.Auto,))):
        split = jax.tree.map(
            lambda x: jax.device_put(x, P(*[None][: x.ndim - 1], "model")), given[:3]
        )
        attend = jax.jit(conformance.call(one, backend="xla", head_axis="model"))
        assert not COLLECTIVE.search(attend.lower(*split, *given[3:]).compile().as_text())
        conformance.compare(attend(*split, *given[3:]), given, **conformance.options(one))
        with pytest.raises(ValueError, match="must be one of the mesh's axes"):
            ja.paged_attention(*given, head_axis="heads")


@needs_compiler
@pytest.mark.exhaustive
@pytest.mark.parametrize(("kind", "kv_heads"), [(AxisType.Explicit, 8), (AxisType.Auto, 2)])
def test_eight_h100s_need_no_collective_and_copy_no_pool(kind, kv_heads):
    mesh = AbstractMesh((8,), ("model",), (kind,))
    spec = ja.CacheSpec([ja.LayerSpec(kv_heads, 128)] * 8, max_seq_len=8192, max_tokens=2_000_000)
    with jax.sharding.use_abstract_mesh(mesh):
        cache = jax.eval_shape(lambda: ja.KVCache.create(spec, head_axis="model"))
    small = jax.eval_shape(lambda: ja.KVCache.create(spec))
    manager = ja.CacheManager(spec)
    manager.add("a", [0])  # `prepare` touches only the tables, so the pages need not exist.
    tables = jax.tree.map(lambda x: jnp.zeros(x.shape if x.ndim < 4 else (), x.dtype), small)
    _, meta = manager.prepare(tables, {"a": 300})

    def split(shape, dtype="bfloat16"):
        by_head = P(None, "model") if len(shape) > 2 and shape[1] >= 8 else P()
        return jax.ShapeDtypeStruct(shape, dtype, sharding=jax.NamedSharding(mesh, by_head))

    def step(cache, meta, q, kv):
        meta = ja.plan(cache, meta, heads=32)

        def layer(carry, index):
            return ja.attend(carry[1], meta, carry[0], kv, kv, layer=index), None

        return jax.lax.scan(layer, (q, cache), jnp.arange(8))[0]

    cache = jax.tree.map(lambda x: split(x.shape, x.dtype), cache)
    arrays = (split((meta.padded_tokens, heads, 128)) for heads in (32, kv_heads))
    report = compile_for("h100", step, cache, meta, *arrays, devices=8, donate_argnums=0)
    own = spec.nbytes // kv_heads
    names = sorted(kernel.name.removeprefix("paged_") for kernel in report.kernels)
    assert names == ["append", "decode", "merge", "prefill"] and not COLLECTIVE.search(report.hlo)
    assert report.alias_bytes >= own and report.temp_bytes < own / 8 / 2  # One layer's keys.


@four_devices
@pytest.mark.parametrize("backend", ["xla", "mosaic"])
def test_stateless_pages_in_a_shard_map_that_checks_what_varies(backend):
    given, heads = conformance.inputs(case("decode"), "bfloat16"), P(None, "model")
    attend = jax.shard_map(
        conformance.call(case("decode"), backend=backend),
        mesh=jax.make_mesh((2,), ("model",), (AxisType.Auto,)),
        in_specs=(heads, heads, heads, P(), P(), P()),
        out_specs=heads,
    )
    with able_to_run(backend):
        conformance.compare(jax.jit(attend)(*given), given, mask=ja.Causal())


@four_devices
@pytest.mark.exhaustive
def test_the_engine_with_a_models_weights_and_cache_split_by_heads():
    sizes = {"vocab_size": 50, "features": 16, "mlp_features": 16, "max_positions": 64}
    config = models.DecoderConfig(**sizes, layers=2, heads=4, kv_heads=2, head_dim=8)
    model = models.Decoder(config, rngs=nnx.Rngs(0))
    spec = ja.CacheSpec(config.layer_specs, max_seq_len=32, max_seqs=4, dtype="float32")
    sampling = engine.Sampling(max_new_tokens=5, temperature=1, seed=0, n=2)

    def samples(**options):
        requests = engine.Engine(model, spec, **options).generate([[3, 4, 5], [9] * 9], sampling)
        return [sample for request in requests for sample in request.samples]

    alone, mesh = samples(), jax.make_mesh((4,), ("model",), (AxisType.Auto,))
    with jax.set_mesh(mesh):
        nnx.update(model, jax.device_put(nnx.state(model), P()))
        attention = model.layers.self_attn
        for layer, split in (
            (attention.q_proj, P(None, None, "model")),
            (attention.o_proj, P(None, "model")),
        ):
            layer.kernel.set_value(jax.device_put(layer.kernel[...], split))
        together = samples(new_cache=functools.partial(ja.KVCache.create, head_axis="model"))
    for got, want in zip(together, alone, strict=True):
        assert got.tokens == want.tokens and got.logprobs == pytest.approx(want.logprobs, abs=1e-4)

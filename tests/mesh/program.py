"""Serves a few requests with a small attention-only model, on one device and on a mesh.

As a script it runs on 8 CPU devices: in one process or, given `PORT RANK`, in each of two.
"""

import contextlib
import functools
import sys

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxattn as ja

HEADS, DIM, FEATURES, TOKENS = 8, 8, 16, 16
# For each data shard and step, the sequences' new tokens. "b" is forked from "a" inside a page.
STEPS = [[{"a": 13}, {"a": 1, "b": 2}, {"b": 1}], [{"a": 3}, {}, {"a": 6, "b": 1}]]


def spec_for(kv_heads):
    layers = [ja.LayerSpec(kv_heads, DIM, window=window) for window in (None, 6)]
    sizes = {"page_size": 4, "max_seq_len": 32, "max_seqs": 2, "max_step_tokens": TOKENS}
    return ja.CacheSpec(layers, **sizes, dtype="float32")


def weights_for(kv_heads):
    rng = np.random.default_rng(0)
    shapes = [(2, FEATURES, heads, DIM) for heads in (HEADS, kv_heads, kv_heads, HEADS)]
    return [rng.standard_normal(shape, np.float32) / 4 for shape in shapes]


def layers(weights, cache, meta, x, *, project_out, own_heads=lambda x: x):
    meta = ja.plan(cache, meta, heads=weights[0].shape[2])

    def layer(carry, item):
        (x, cache), (index, (*projections, out)) = carry, item
        q, k, v = (jnp.einsum("tf,fhd->thd", x, w) for w in projections)
        attended, cache = ja.attend(cache, meta, q, own_heads(k), own_heads(v), layer=index)
        return (x + project_out(attended, out), cache), None

    return jax.lax.scan(layer, (x, cache), (jnp.arange(2), weights))[0]


def inputs(shard, step, rows):
    return np.random.default_rng([shard, step]).standard_normal((TOKENS, FEATURES), "f4")[:rows]


def admit(manager, step):
    if step == 0:
        manager.add("a", [0])
    if step == 1:
        manager.fork("a", "b")


@functools.cache
def on_one_device(kv_heads, shard):
    spec, outs = spec_for(kv_heads), []
    cache, manager = ja.KVCache.create(spec), ja.CacheManager(spec)
    step = jax.jit(
        functools.partial(layers, project_out=functools.partial(jnp.einsum, "thd,fhd->tf"))
    )
    for index, counts in enumerate(STEPS[shard]):
        admit(manager, index)
        cache, meta = manager.prepare(cache, counts)
        out, cache = step(
            weights_for(kv_heads), cache, meta, inputs(shard, index, meta.padded_tokens)
        )
        outs.append(np.asarray(out)[: sum(counts.values())])
    return outs


def sharded_step(style, kv_heads, shards, cache, rows):
    """The step in the caller's own `jit` or `shard_map`, and its weights' specs."""
    by_head = P(None, None, "model")
    kv = by_head if kv_heads >= shards else P()
    weights = [by_head, kv, kv, by_head]
    if style != "shard_map":
        where = {"out_sharding": rows} if style == "Explicit" else {}
        project = functools.partial(jnp.einsum, "thd,fhd->tf", **where)
        return functools.partial(layers, project_out=project), weights

    def own_heads(x):
        head = jax.lax.axis_index("model") * kv_heads // shards
        return x if kv_heads >= shards else jax.lax.dynamic_slice_in_dim(x, head, 1, axis=1)

    def project(attended, out):
        return jax.lax.psum(jnp.einsum("thd,fhd->tf", attended, out), "model")

    own = jax.tree.map(lambda x: x.sharding.spec, cache)
    step = functools.partial(layers, project_out=project, own_heads=own_heads)
    specs = {"in_specs": (weights, own, rows, rows), "out_specs": (rows, own)}
    return jax.shard_map(step, **specs), weights


def check(shape, style, kv_heads):
    """On a mesh of `(data, model)` devices, each data shard gets what one device gives it."""
    data, model = shape
    wanted = [on_one_device(kv_heads, shard) for shard in range(data)]
    kind = AxisType.Auto if style == "Auto" else AxisType.Explicit
    mesh = jax.sharding.Mesh(
        np.reshape(jax.devices()[: data * model], shape), ("data", "model"), (kind,) * 2
    )
    spec, rows = spec_for(kv_heads), P("data") if data > 1 else P()

    def put(x, spec):
        return jax.make_array_from_callback(x.shape, NamedSharding(mesh, spec), x.__getitem__)

    with jax.set_mesh(mesh):
        cache = ja.KVCache.create(spec, head_axis="model", batch_axis="data" if data > 1 else None)
        assert cache.planes[0]["key"].addressable_shards[0].data.shape[1] == max(
            kv_heads // model, 1
        )
        step, specs = sharded_step(style, kv_heads, model, cache, rows)
        step = jax.jit(
            step, donate_argnums=1, out_shardings=(rows, jax.tree.map(lambda x: x.sharding, cache))
        )
        weights = list(map(put, weights_for(kv_heads), specs))
        managers = [ja.CacheManager(spec) for _ in range(data)]
        for index in range(3):
            for manager in managers if data == 1 else ():
                admit(manager, index)
                cache, meta = manager.prepare(cache, STEPS[0][index])
            if data > 1:
                shards = ja.DataShards(cache)
                for shard in shards.local:
                    admit(managers[shard], index)
                    shards.prepare(shard, managers[shard], STEPS[shard][index])
                agreed = {"padded_tokens": TOKENS, "max_q_len": TOKENS}
                cache, meta = shards.join(**agreed if jax.process_count() > 1 else {})
            each = meta.padded_tokens // data
            x = np.concatenate([inputs(shard, index, each) for shard in range(data)])
            out, cache = step(weights, cache, meta, put(x, rows))
            for piece in out.addressable_shards:
                want = wanted[(piece.index[0].start or 0) // each][index]
                np.testing.assert_allclose(np.asarray(piece.data)[: len(want)], want, atol=2e-5)


def main(port=None, rank=None):
    jax.config.update("jax_num_cpu_devices", 8 if port is None else 4)
    with contextlib.ExitStack() as stack:
        if port is not None:
            jax.distributed.initialize(
                f"127.0.0.1:{port}", 2, int(rank), initialization_timeout=120
            )
            stack.callback(jax.distributed.shutdown)
        assert jax.device_count() == 8
        check((1, 8), "Explicit", kv_heads=2)
        check((2, 4), "Auto", kv_heads=4)
    print("equal")


if __name__ == "__main__":
    main(*sys.argv[1:])

"""States that are split over heads and over a data axis."""

import re

import jax
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jaxattn as ja
from tests.recurrent.test_fixed_batch import Rows
from tests.recurrent.toy import Toy, spec_of, text
from tests.support import mesh_of

SMALL = {"snapshot_tokens": 8, "max_step_tokens": 16, "max_seq_len": 64}


def test_a_manager_with_a_host_tier():
    """The toy's one group of keys is on all four devices."""
    spec = spec_of(("delta", "attention", "custom"), max_snapshots=1, **SMALL)
    mesh = mesh_of((4,), ("model",), (AxisType.Auto,))
    served = Toy(spec, spec.nbytes, {"mesh": mesh, "head_axis": "model"})
    assert served.cache.planes[1]["state"].addressable_shards[0].data.shape[1] == 1
    for seed in range(3):
        served.serve(text(seed, 11))
    assert served.add("a", [*text(0, 11), 1]) == 11 and served.states().restores == 1
    served.decode_ahead(3, a=[1, 2, 3])


def test_a_fixed_batch_over_both_axes():
    mesh = mesh_of((2, 2), ("data", "model"), (AxisType.Auto,) * 2)
    spec = spec_of(("delta", "custom"), max_rollback=1, **SMALL)
    rows = Rows(spec, mesh=mesh, head_axis="model", batch_axis="data")
    rows.feed(text(0, 5), [1], [], text(1, 4), width=5)
    rows.feed([2], [3], text(2, 5), [], width=5)


@pytest.mark.parametrize("style", ["Explicit", "shard_map"])
def test_data_shards_with_no_communication(style):
    """Six heads in three groups, so a device's heads are in two of them."""
    mesh = mesh_of((2, 2), ("data", "model"), (AxisType.Explicit,) * 2)
    layers = [ja.RecurrentSpec(state=(6, 2, 2))]
    spec, rng = ja.CacheSpec(layers, max_seqs=2, **SMALL), np.random.default_rng(0)
    shapes = (3, 2), (3, 2), (6, 2), (6,), (6,)
    q, k, v, g, beta = (rng.random((2, 9, *shape), np.float32) for shape in shapes)
    if style == "shard_map":
        q, k = q.repeat(2, axis=2), k.repeat(2, axis=2)
    whole = ja.KVCache.create(spec, batch=2)
    meta = ja.metadata(whole, [0, 0], np.ones((2, 9), bool))
    want, _ = ja.gated_delta_rule(whole, meta, q, k, v, -g, beta, layer=0, backend="reference")

    def step(cache, meta, arrays):
        return ja.gated_delta_rule(cache, meta, *arrays, layer=0)

    managers, by_head = [ja.CacheManager(spec) for _ in range(2)], P("data", "model")
    for manager in managers:
        manager.add("a", [0])
    with jax.set_mesh(mesh):
        cache = ja.KVCache.create(spec, head_axis="model", batch_axis="data")
        if style == "shard_map":
            own = jax.tree.map(lambda x: x.sharding.spec, cache)
            step = jax.shard_map(step, in_specs=(own, P("data"), by_head), out_specs=(by_head, own))
        step, done = jax.jit(step), [0, 0]
        for counts in (8, 1), (1, 3):
            shards = ja.DataShards(cache)
            for index, count in enumerate(counts):
                shards.prepare(index, managers[index], {"a": count})
            cache, meta = shards.join(padded_tokens=16)
            taken = np.minimum(np.add.outer(done, np.arange(16)), 8)
            arrays = [np.concatenate([x[0, taken[0]], x[1, taken[1]]]) for x in (q, k, v, -g, beta)]
            arrays = [jax.device_put(x, P("data") if x.shape[1] == 3 else by_head) for x in arrays]
            hlo = step.lower(cache, meta, arrays).compile().as_text()
            assert not re.search(r"all-(gather|reduce|to-all)|collective-permute", hlo)
            out, cache = step(cache, meta, arrays)
            for index, count in enumerate(counts):
                got, start = np.asarray(out)[16 * index :][:count], done[index]
                np.testing.assert_allclose(got, np.asarray(want)[index, start:][:count], atol=1e-5)
                done[index] += count


def test_heads_that_do_not_divide_are_refused():
    spec = ja.CacheSpec([ja.RecurrentSpec(state=(6, 2, 2))], max_seq_len=8)
    with pytest.raises(ValueError, match="does not divide the state heads, 6"):
        ja.KVCache.create(spec, mesh=mesh_of((4,), ("model",)), head_axis="model")

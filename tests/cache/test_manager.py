import dataclasses

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxattn as ja
from tests.support import BACKENDS, able_to_run, assert_attends, fill_with_nan, mesh_of

pytestmark = pytest.mark.strict


def make(windows=(None,), **options):
    layers = [ja.LayerSpec(1, 64, window=window) for window in windows]
    options = {"max_seq_len": 256, "max_seqs": 3, "max_step_tokens": 64} | options
    spec = ja.CacheSpec(layers, **options)
    return fill_with_nan(ja.KVCache.create(spec)), ja.CacheManager(spec)


def run_steps(cache, manager, steps, backend="xla"):
    """Runs steps of `{id: tokens}` and releases, without waiting, then checks every output."""

    def step(cache, meta, q, k, v):
        results = []
        for layer in range(len(cache.spec.layers)):
            result, cache = ja.attend(
                cache, meta, q, k, v, layer=layer, return_lse=True, backend=backend
            )
            results.append(result)
        return results, cache

    step, rng, history, pending = jax.jit(step, donate_argnums=0), np.random.default_rng(0), {}, []
    for counts in steps:
        if isinstance(counts, str):
            manager.release(counts)
            del history[counts]
            continue
        for name in counts.keys() - history.keys():
            assert manager.add(name, [ord(name)] * counts[name]) == 0
            history[name] = np.zeros((2, 0, 1, 64), jnp.bfloat16)
        cache, meta = manager.prepare(cache, counts)
        q, k, v = (
            rng.normal(size=(meta.padded_tokens, h, 64)).astype("bfloat16") for h in (2, 1, 1)
        )
        results, cache = step(cache, meta, q, k, v)
        for (name, count), end in zip(counts.items(), np.cumsum([*counts.values()]), strict=True):
            rows = slice(end - count, end)
            history[name] = np.concatenate([history[name], [k[rows], v[rows]]], axis=1)
            pending.append((results, rows, q[rows], history[name]))
    for results, rows, q, dense in pending:
        for result, layer in zip(results, manager.spec.layers, strict=True):
            assert_attends([np.asarray(x)[rows] for x in result], q, *dense, window=layer.window)
    return cache


@pytest.mark.parametrize("backend", BACKENDS)
def test_sequences_come_grow_and_go(backend):
    steps = [{"a": 40, "b": 7}, {"b": 1, "c": 33, "a": 20}, "b", {"c": 1, "a": 1}]
    with able_to_run(backend):
        run_steps(*make((None, 20), max_tokens=176), [*steps, {"d": 48, "a": 1}], backend)


def test_steps_prepared_before_any_has_run_each_see_their_own_table():
    cache, manager = make(max_seqs=1)
    slow = jax.jit(lambda x: jax.lax.fori_loop(0, 30, lambda _, x: jnp.tanh(x @ x), x)[0, 0])
    delay = slow(jnp.ones((512, 512))).astype(jnp.int32) * 0
    cache = jax.tree.map(lambda x: x + delay.astype(x.dtype), cache)  # Everything queues behind it.
    run_steps(cache, manager, [{"a": 40}, "a", {"b": 60}, {"b": 35}, "b", {"c": 33}, {"c": 64}])


def test_a_window_pool_serves_sequences_far_longer_than_itself():
    cache, manager = make((17,), max_seq_len=1024, max_seqs=2)
    assert manager.spec.pools[0].pages * 16 < 200
    run_steps(cache, manager, [{"a": 63}, {"b": 63, "a": 1}] * 8)


def test_metadata_follows_the_order_given():
    cache, manager = make()
    for name in "ab":
        manager.add(name, [1, 2, 3])
    cache, _ = manager.prepare(cache, {"a": 3})
    cache, meta = manager.prepare(cache, {"b": 3, "a": 2})
    assert meta.positions.tolist() == [0, 1, 2, 3, 4] + [0] * 11
    assert (meta.last_rows.tolist(), meta.max_q_len) == ([2, 4, 0], 16)
    _, meta = manager.prepare(cache, {"a": 1, "b": 1})
    assert (meta.positions.tolist(), meta.max_q_len) == ([5, 3, 0, 0], 1)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda m, c: m.add("a", [1]), ValueError, "seq_id='a' is in use"),
        (lambda m, c: m.add("c", [1]), ja.CacheFull, "max_seqs=2"),
        (lambda m, c: m.add("c", [1] * 65), ValueError, "past max_seq_len=64"),
        (lambda m, c: m.add("c", "text"), TypeError, "tokens must be"),
        (lambda m, c: m.add("c", [1], salt=1.5), TypeError, "salt must be a str"),
        (lambda m, c: m.add("c", [1], priority=101), ValueError, "priority must be at most"),
        (lambda m, c: m.extend("a", 7), TypeError, "tokens must be"),
        (lambda m, c: m.extend("c", [7]), ValueError, "seq_id='c' is unknown"),
        (lambda m, c: m.fork("a", "b"), ValueError, "seq_id='b' is in use"),
        (lambda m, c: m.fork("a", "c"), ja.CacheFull, "max_seqs=2"),
        (lambda m, c: m.truncate("a", 17), ValueError, "more than the 16 tokens"),
        (lambda m, c: m.resume("a"), ValueError, "is running"),
        (lambda m, c: m.suspend("c"), ValueError, "seq_id='c' is unknown"),
        (lambda m, c: m.reserve(c, ["a", "a"], 1), ValueError, "each only once"),
        (lambda m, c: m.reserve(c, ["a", "b"], 32), ja.CacheFull, "raise max_tokens"),
        (lambda m, c: m.reserve(c, ["a"], 10**30), ValueError, "past max_seq_len=64"),
        (lambda m, c: m.prepare(ja.KVCache.create(m.spec), {"a": 1}), ValueError, "cache is new"),
        (lambda m, c: m.prepare(jax.device_get(c), {"a": 1}), TypeError, "not on a device"),
        (lambda m, c: m.release("c"), ValueError, "seq_id='c' is unknown"),
        (lambda m, c: m.prepare(c, {"a": 1, "c": 1}), ValueError, "seq_id='c' is unknown"),
        (lambda m, c: m.prepare(c, {"a": 1, "b": 33}), ja.CacheFull, "raise max_tokens"),
        (lambda m, c: m.prepare(c, {"a": 49}), ValueError, "past max_seq_len=64"),
        (lambda m, c: m.prepare(c, {"a": 40, "b": 40}), ValueError, "max_step_tokens=64"),
        (lambda m, c: m.prepare(c, {"a": -1}), ValueError, r"new_tokens\['a'\]"),
        (lambda m, c: m.prepare(c, {"a": [5]}), TypeError, "must be an int"),
        (lambda m, c: m.prepare(make()[0], {"a": 1}), ValueError, "another spec"),
        (lambda m, c: jax.jit(lambda c: m.prepare(c, {"a": 1}))(c), TypeError, "outside jit"),
    ],
)
def test_a_failed_call_changes_nothing(call, error, message):
    def history(disturb):
        cache, manager = make(max_seqs=2, max_seq_len=64, max_tokens=64)
        manager.add("a", [1] * 16), manager.add("b", [2] * 32)
        cache, _ = manager.prepare(cache, {"a": 16})
        disturb(manager, cache)
        cache, meta = manager.prepare(cache, {"b": 32, "a": 16})
        return cache.tables, meta, *dataclasses.astuple(manager.stats())

    def fail(manager, cache):
        with pytest.raises(error, match=message):
            call(manager, cache)

    chex.assert_trees_all_equal(history(fail), history(lambda *_: None))


def test_a_second_release_frees_nothing():
    cache, manager = make(max_tokens=32)
    manager.add("a", [1])
    cache, _ = manager.prepare(cache, {"a": 32})
    manager.release("a")
    with pytest.raises(ValueError, match="released already"):
        manager.release("a")
    manager.add("b", [1])
    with pytest.raises(ja.CacheFull):
        manager.prepare(cache, {"b": 33})


def test_a_consumed_cache_is_refused():
    cache, manager = make()
    manager.add("a", [1])
    manager.prepare(cache, {"a": 1})
    with pytest.raises(ValueError, match="cache was consumed"):
        manager.prepare(cache, {"a": 1})


def test_a_cache_on_other_devices_than_the_mesh_is_refused_with_nothing_changed():
    cache, manager = make()
    cache = jax.device_put(cache, jax.devices()[0])
    manager.add("a", [1] * 40)
    with jax.set_mesh(mesh_of((2,), ("x",))), pytest.raises(ValueError, match="mesh has 2"):
        manager.prepare(cache, {"a": 40})
    assert manager.length("a") == manager.add("b", [1] * 40) == 0

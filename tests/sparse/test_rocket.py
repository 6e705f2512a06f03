"""Eviction from the prompt, and the choice of pages at each decode step."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

import jaxattn as ja
from jaxattn.cache._manager.groups import compaction
from jaxattn.sparse import _bounds, _rocket
from jaxattn.testing import compile_for
from tests.interrupts import Persistent
from tests.sparse.rocket_rules import NUMBERS, rocket
from tests.sparse.served import Served, attention, step, text
from tests.support import fresh_trace, mesh_of, needs_compiler

pytestmark = pytest.mark.strict

SMALL = ja.sparse.RocketConfig(
    window_size=5, kernel_size=3, prompt_budget=22, topr=6, topk=3, page_size=2
)


def spec_for(layers=None, sparse=None, **options):
    sizes = {"page_size": 4, "max_seq_len": 128, "max_seqs": 3, "max_step_tokens": 16}
    defaults = sizes | {"dtype": "float32", "max_tokens": 160}
    config = dataclasses.replace(SMALL, **sparse or {})
    return ja.CacheSpec(layers or [ja.LayerSpec(2, 8)] * 2, **defaults | options, sparse=config)


def by_the_rules(served, name, layer, position):
    q, k, v = served.qkv(name)
    if window := served.spec.layers[layer].window:
        keys = range(max(position + 1 - window, 0), position + 1)
        return attention(q[position], k, v, [keys] * k.shape[1])
    selects = served.counts[name] == 1
    return rocket(served.spec, q, k, v, served.prompts[name], position, selects=selects)


def dense(served, name, layer, position):
    q, k, v = served.qkv(name)
    return attention(q[position], k, v, [range(position + 1)] * k.shape[1])


def prefilled(spec=None, prompt=61, **options):
    served = Served(spec or spec_for(), by_the_rules, **options)
    served.add("a", text(0, 100), prompt)
    served.prefill("a")
    return served


def test_both_stages_follow_the_rules():
    served = prefilled()
    assert served.used() == [16]
    served.one_shape = False
    served.decode("a", steps=12)
    assert (served.used(), served.manager.length("a")) == ([(22 + 12 + 3) // 4], 73)
    served.expected = dense
    with pytest.raises(AssertionError):
        served.decode("a")
    served.manager.release("a")
    assert served.used() == [0]


def test_a_budget_that_covers_everything_equals_dense():
    served = Served(spec_for(sparse={"prompt_budget": 32, "topk": 500, "topr": 128}), dense)
    served.add("a", text(0, 60), 32)
    served.prefill("a")
    served.decode("a", steps=10)


def test_chunks_and_other_sequences_change_nothing():
    alone = prefilled().decode("a", steps=2)
    served = Served(spec_for(), by_the_rules)
    served.add("b", text(1, 100), 45)
    served.add("a", text(0, 100), 61)
    served.add("short", text(2, 100), 9)
    served.prefill("a", 58)
    served.step(b=14, a=2)
    served.step(short=10, a=1, b=5)  # One token of a prompt is not a decode step.
    mixed = [served.step(b=13, short=1, a=1), served.step(b=13, a=1, short=1)]
    np.testing.assert_allclose(mixed[0][:, 14], alone[0][:, 0], atol=1e-6)
    np.testing.assert_allclose(mixed[1][:, 13], alone[1][:, 0], atol=1e-6)
    served.step(a=7, b=1, short=1)


def test_forks_before_and_after_compaction():
    served = Served(spec_for(), by_the_rules)
    served.add("a", text(0, 100), 61)
    served.prefill("a", 59)
    served.fork("a", "b", text(1, 30))
    served.step(a=2), served.step(b=2)
    served.decode("a", steps=3), served.decode("b")
    served.fork("a", "c", text(2, 30))
    served.decode("a", "b", "c", steps=3)
    for name in "abc":
        served.manager.release(name)
    assert served.used() == [0]


@pytest.mark.parametrize("read", [59, 61, 63])
def test_suspended_to_the_host_and_resumed_in_another_row(read):
    served = Served(spec_for(), by_the_rules, host_pages=40)
    served.add("a", text(0, 100), 61)
    served.prefill("a", min(read, 61))
    served.decode("a", steps=read - 61)
    served.manager.suspend("a")
    for seed, name in enumerate("bc", 1):  # They take its row and its pages.
        served.add(name, text(seed, 100), 80)
        served.prefill(name)
    served.manager.release("c")
    served.manager.resume("a")
    served.prefill("a", max(read, 61))
    served.decode("a", "b", steps=2)
    assert served.manager.stats().pools[0].restores >= 6


def test_truncation_leaves_no_trace_in_the_bounds():
    served = prefilled()
    served.manager.truncate("a", 58)
    served.tokens["a"][58:] = text(1, 40)
    served.step(a=3)
    for seed in range(2, 8):
        served.step(a=4)
        served.manager.truncate("a", kept := served.manager.length("a") - 3)
        served.tokens["a"][kept:] = text(seed, 30)
        served.decode("a", steps=seed % 2 + 1)
    with pytest.raises(ValueError, match="inside the prompt of seq_id='a', which has been compac"):
        served.manager.truncate("a", 60)


def test_only_the_dense_prompt_is_reused_and_its_tail_is_computed():
    served = prefilled()
    served.decode("a", steps=8)
    served.manager.extend("a", served.tokens["a"][61:69])
    served.manager.release("a")
    for name, prompt, reused in ("same", 61, 56), ("longer", 69, 61), ("short", 19, 18):
        assert served.add(name, text(0, 100), prompt) == reused
        served.prefill(name)
        served.decode(name, steps=2)
        served.manager.release(name)
    served.add("b", text(1, 100), 16)  # Nothing is evicted, but its decode steps were sparse.
    served.prefill("b")
    served.decode("b", steps=9)
    served.manager.extend("b", served.tokens["b"][16:25])
    served.manager.release("b")
    assert served.add("c", text(1, 100), 22) == 16


def test_a_full_pool_compacts_unless_the_prompt_is_shared():
    served = prefilled(prompt=64)
    served.add("b", text(1, 100), 96)
    served.prefill("b")
    served.fork("a", "c")
    before = served.manager.stats()
    assert before.pools[0].used == served.spec.pools[0].pages
    with pytest.raises(ja.CacheFull, match="needs 6 more pages"):
        served.decode("a", "b")
    assert (served.manager.stats(), served.manager.length("a")) == (before, 64)
    served.decode("b", "a", "c", steps=2)
    assert served.used() == [3 * 6]


def test_a_step_may_not_run_past_a_long_prompt():
    served = Served(spec_for(), by_the_rules)
    served.add("a", text(0, 100), 33)
    served.prefill("a", 32)
    for too_far in lambda: served.step(a=2), lambda: served.decode_ahead("a", steps=2):
        with pytest.raises(ValueError, match="runs past the prompt of seq_id='a'"):
            too_far()
    served.step(a=1)
    served.decode_ahead("a", steps=5)
    served.decode("a")


@pytest.mark.exhaustive
def test_window_layers_stay_dense_and_max_seq_len_counts_positions():
    spec = spec_for([ja.LayerSpec(2, 8, window=30), ja.LayerSpec(2, 8, heads=4)], max_seq_len=64)
    served = prefilled(spec)
    served.decode("a", steps=3)
    assert served.used() == [8, 7]
    with pytest.raises(ValueError, match="past max_seq_len=64"):
        served.decode("a")


@pytest.mark.parametrize("lanes", [1, pytest.param(2, marks=pytest.mark.exhaustive)])
def test_blocks_are_scored_in_many_chunks(monkeypatch, lanes):
    monkeypatch.setattr(_rocket, "_ON_A_CPU", {"lanes": lanes, "chunk": 4})
    sparse = {"prompt_budget": 9, "kernel_size": 4, "topk": 5, "kt_cache_dtype": "bfloat16"}
    with fresh_trace(lanes):
        served = prefilled(spec_for([ja.LayerSpec(2, 8)], sparse), prompt=16)
        for _ in range(4):  # To more chunks than are remembered.
            served.step(a=14)
        for seed, name in enumerate("bc", 1):
            served.add(name, text(seed, 30), 5 * seed)
            served.prefill(name)
        served.decode("b", "a", "c", steps=6)


@pytest.mark.exhaustive
@pytest.mark.parametrize("kv_dtype", ["float8_e4m3fn", "int8"])
def test_8_bit_pages_on_a_mesh(kv_dtype):
    fp8, scales = kv_dtype != "int8", np.float32([[0.5], [0.03125]])

    def stored(x):
        if fp8:
            return (x / scales).astype(jnp.float8_e4m3fn).astype(np.float32) * scales
        step = abs(x).max(axis=2, keepdims=True) * np.float32(1 / 127)
        return np.round(x / step) * step

    def expected(served, name, layer, position):
        q, k, v = served.qkv(name)
        return rocket(served.spec, q, stored(k), stored(v), 61, position)

    own = dict.fromkeys(["k_scale", "v_scale"], scales[:, 0]) if fp8 else {}
    mesh = mesh_of((2,), ("model",), (AxisType.Auto if fp8 else AxisType.Explicit,))
    with jax.set_mesh(mesh):
        spec = spec_for([ja.LayerSpec(2, 8, **own)], kv_dtype=kv_dtype)
        served = Served(spec, expected, placement={"head_axis": "model"})
        served.add("a", text(0, 100), 61)
        served.prefill("a", 59)
        served.fork("a", "b")
        served.step(b=2)
        served.decode("b", steps=5)


@pytest.mark.exhaustive
def test_with_no_eviction_it_runs_in_a_fixed_batch():
    spec = spec_for([ja.LayerSpec(2, 8)], {"prompt_budget": 128}, max_tokens=None)
    served, cache = Served(spec, None), ja.KVCache.create(spec, batch=2)
    served.tokens, cached = {0: text(0, 99), 1: text(1, 99)}, np.zeros(2, int)
    rows = [served.qkv(row) for row in (0, 1)]
    for counts in (30, 17), (1, 25), (1, 1):
        meta = ja.metadata(cache, cached, np.arange(30) < np.c_[[*counts]])
        given = [
            [x[start : start + 30] for x in row] for row, start in zip(rows, cached, strict=True)
        ]
        cache, out = step(cache, meta, *map(np.stack, zip(*given, strict=True)))
        for row, count in enumerate(counts):
            prompt = cached[row] if count == 1 else 99
            wanted = rocket(spec, *rows[row], prompt, cached[row])
            np.testing.assert_allclose(np.asarray(out)[0, row, 0], wanted, atol=2e-5)
        cached = cached + counts


@pytest.mark.exhaustive
def test_on_mosaic():
    sizes = {"page_size": 16, "dtype": "bfloat16", "max_step_tokens": 64}
    sparse = {"prompt_budget": 70, "topr": 32, "topk": 2, "page_size": 4}
    served = prefilled(spec_for([ja.LayerSpec(2, 64)], sparse, **sizes), prompt=90)
    served.add("b", text(1, 20), 3)
    served.backend, served.one_shape = "mosaic", False
    served.step(a=1), served.step(b=3, a=1)


def test_the_defaults_hold_a_tenth_of_the_pages_after_32k():
    def pages_held(sparse):
        sizes = {"max_seq_len": 2**15 + 1, "max_seqs": 1, "max_step_tokens": 2**15}
        spec = ja.CacheSpec([ja.LayerSpec(1, 2, heads=1)], **sizes, sparse=sparse)
        cache, manager = ja.KVCache.create(spec), ja.CacheManager(spec)
        manager.add(0, range(2**15))
        for count in 2**15, 1:
            cache, _ = manager.prepare(cache, {0: count})
        return manager.stats().pools[0].used

    assert pages_held(ja.sparse.RocketConfig()) == 2048 // 16 + 1 < 0.1 * pages_held(None)


@pytest.mark.exhaustive
def test_warming_up_changes_no_page_and_leaves_no_compaction_to_compile():
    served = prefilled()
    served.cache = served.manager.warm_up(served.cache)
    compiled = compaction._compact._cache_size()
    for seed, prompt in (1, 23), (2, 99):
        served.add("b", text(seed, 100), prompt)
        served.decode("a"), served.prefill("b"), served.decode("b")
        served.manager.release("b")
    assert compaction._compact._cache_size() == compiled


@needs_compiler
@pytest.mark.exhaustive
def test_the_decode_step_compiles_for_an_h100_and_copies_no_pool():
    layers, sizes = [ja.LayerSpec(8, 128, heads=32)] * 2, {"max_seq_len": 2**17, "max_seqs": 16}
    spec = ja.CacheSpec(layers, **sizes, sparse=ja.sparse.RocketConfig())
    cache = jax.eval_shape(lambda: ja.KVCache.create(spec))
    tiny = dataclasses.replace(spec, max_tokens=16)
    meta = ja.CacheManager(tiny).prepare(ja.KVCache.create(tiny), {}, pad_to=16)[1]
    given = [jax.ShapeDtypeStruct((16, heads, 128), "bfloat16") for heads in (32, 8, 8)]
    meta = dataclasses.replace(meta, spec=spec)
    report = compile_for(
        "h100", lambda *x: step(*x, "mosaic"), cache, meta, *given, donate_argnums=0
    )
    planes = [x.size * x.dtype.itemsize for x in jax.tree.leaves(cache.planes)]
    assert len(report.kernels) == 4 and not any(kernel.spill_bytes for kernel in report.kernels)
    assert report.alias_bytes >= sum(planes)
    assert report.temp_bytes < cache.planes[0]["key_bounds"].size / 8


@pytest.mark.parametrize("name", NUMBERS)
def test_bounds_round_outwards_to_the_nearest_number(name):
    rng, numbers = np.random.default_rng(0), NUMBERS[name]
    x = np.float32(rng.normal(size=4000) * 2.0 ** rng.integers(-22, 13, 4000))
    x = np.concatenate([x, NUMBERS["float8_e5m2"]])
    low, high = np.split(_bounds.decode(_bounds.encode(x, x, _bounds.STORED_AS[name])), 2)
    np.testing.assert_array_equal(low, numbers[numbers.searchsorted(x, side="right") - 1])
    np.testing.assert_array_equal(high, numbers[numbers.searchsorted(x, side="left")])


def test_equal_configs_share_a_compilation():
    prefilled().decode("a")
    compiled = step._cache_size()
    prefilled(spec_for(sparse={"seq_len_threshold": 7})).decode("a")
    assert step._cache_size() == compiled


def test_a_head_on_several_devices_is_refused():
    with pytest.raises(ValueError, match=r"each KV head on one device.*has 4 for 2"):
        ja.KVCache.create(spec_for(), mesh=mesh_of((4,), ("x",)), head_axis="x")


def test_what_cannot_work_is_refused_by_name():
    with pytest.raises(ValueError, match="layer 0 is latent"):
        spec_for([ja.LayerSpec(1, 8, latent=True)])
    with pytest.raises(ValueError, match="page_size=3 must divide the cache's page_size=4"):
        spec_for(sparse={"page_size": 3})
    with pytest.raises(ValueError, match="an extra plane with other heads"):
        spec_for([ja.LayerSpec(2, 8, extra=[ja.PlaneSpec("index", 1, 4)])])
    with pytest.raises(ValueError, match="fixed batch cannot evict"):
        ja.KVCache.create(spec_for(), batch=1)
    manager = ja.CacheManager(spec := spec_for())
    manager.add("a", [1, 2, 3, 4])
    cache, meta = manager.prepare(ja.KVCache.create(spec), {"a": 4})
    x = np.zeros((4, 2, 8), np.float32)
    with pytest.raises(ja.Unsupported, match="tree mask cannot go with rocket"):
        ja.attend(cache, meta, x, x, x, layer=0, mask=ja.Tree.from_parents([-1, 0, 0, 0]))
    with pytest.raises(ja.Unsupported, match="keep_path cannot go with RocketParams"):
        ja.keep_path(cache, meta, [[0, 2]])
    with pytest.raises(ja.Unsupported, match="bias cannot go with RocketParams"):
        ja.attend(cache, meta, x, x, x, layer=0, bias=ja.Alibi.standard(2))
    with pytest.raises(ValueError, match=r"room for 16.*LayerSpec\(heads=\)"):
        ja.attend(cache, meta, np.zeros((4, 34, 8), np.float32), x, x, layer=0)


@pytest.mark.parametrize("every", [53, pytest.param(3, marks=pytest.mark.exhaustive)])
def test_a_compaction_that_is_interrupted_leaves_the_prompt_and_its_state(every):
    """With no page to spare, the kept keys overwrite the prompt's own."""
    served = prefilled(spec_for(max_tokens=64), host_pages=16)
    served.manager = Persistent(served.manager, every=every)
    served.manager.suspend("a")
    served.manager.resume("a")
    served.decode("a", steps=2)
    assert served.manager.tries["prepare"] > 500 / every

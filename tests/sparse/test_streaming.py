"""The first keys and the last, in a pool that gives back those between."""

import jax
import numpy as np
import pytest

import jaxattn as ja
from jaxattn.sparse._streaming import StreamingParams
from tests.sparse.served import Served, attention, step, text

pytestmark = pytest.mark.strict


def spec_for(sinks=6, window=9, layers=None, **options):
    sizes = {"page_size": 4, "max_seq_len": 160, "max_seqs": 3, "max_step_tokens": 16}
    defaults = sizes | {"dtype": "float32", "max_rollback": 3}
    layers = layers or [ja.LayerSpec(2, 8)]
    return ja.CacheSpec(layers, **defaults | options, sparse=StreamingParams(sinks, window))


def seen(spec, layer, position):
    sinks, window = spec.sparse.sink_tokens, spec.sparse.window_size
    if spec.layers[layer].window:
        sinks, window = 0, spec.layers[layer].window
    return [key for key in range(position + 1) if key < sinks or key > position - window]


def by_the_rule(served, name, layer, position):
    q, k, v = served.qkv(name)
    return attention(q[position], k, v, [seen(served.spec, layer, position)] * 2)


def test_it_decodes_to_max_seq_len_in_a_constant_number_of_pages():
    served = Served(spec_for(), by_the_rule)
    assert served.spec.pools[0].pages < 160 // 4
    served.add("a", text(0, 160), 41)
    served.prefill("a")
    used = [served.decode("a") and served.used()[0] for _ in range(160 - 41)]
    assert set(used) == {2 + 3, 2 + 4}  # The sinks, and the window with its rollback.
    served.manager.release("a")
    assert served.used() == [0]


def test_a_window_that_covers_everything_equals_dense():
    def dense(served, name, layer, position):
        q, k, v = served.qkv(name)
        return attention(q[position], k, v, [range(position + 1)] * 2)

    served = Served(spec_for(window=30), dense)
    served.add("a", text(0, 37), 36)
    served.step(a=16), served.step(a=10), served.step(a=10)
    with pytest.raises(AssertionError):  # The first key falls out.
        served.step(a=1)


def test_fork_truncate_and_reserve():
    served = Served(spec_for(), by_the_rule)
    served.add("a", text(0, 80), 39)
    served.prefill("a")
    served.fork("a", "b", text(1, 40))
    served.step(a=9, b=1)
    served.manager.truncate("a", 45)
    served.decode_ahead("a", "b", steps=7)
    with pytest.raises(ValueError, match="given back"):
        served.manager.truncate("a", 30)
    served.manager.truncate("b", 7)  # The sinks' pages are still there.
    served.prefill("b", 55)
    served.step(a=6, b=6)
    served.manager.release("a"), served.manager.release("b")
    assert served.used() == [0]


def test_a_suspended_sequence_comes_back_from_the_host():
    served = Served(spec_for(), by_the_rule, host_pages=16)
    served.add("a", text(0, 80), 48)
    served.prefill("a")
    served.manager.suspend("a")
    for seed, name in enumerate("bcd", 1):
        served.add(name, text(seed, 80), 64)
        served.prefill(name, 48)
    # Their reserved pages crowd it out.
    served.cache, meta = served.manager.reserve(served.cache, list("bcd"), 12)
    served.manager.commit(meta)
    served.manager.release("b"), served.manager.resume("a")
    served.step(a=8)
    assert served.manager.stats().pools[0].restores


def test_reuse_needs_the_sinks_and_the_window():
    served = Served(spec_for(), by_the_rule)
    served.add("a", text(0, 48), 48)
    served.prefill("a")
    served.manager.release("a")
    for name, shared in ("b", 42), ("c", 5):
        assert served.add(name, text(0, shared) + text(1, 10), shared + 10) == shared
        served.prefill(name)
        served.manager.release(name)
    pool = served.manager._pools[0]
    served.add("d", text(0, 6), 6)
    second = served.manager._paged.holding("d", served.manager._seqs.running["d"]).blocks[0][1:]
    served.manager.release("d")
    served.manager._paged.reuse.withdraw(0, second)
    assert pool.cached > 10
    assert served.add("e", text(0, 48), 48) <= 5


@pytest.mark.exhaustive
def test_the_fixed_batch_keeps_its_sinks_out_of_the_ring():
    served = Served(spec := spec_for(), by_the_rule)
    served.tokens = {0: text(0, 96), 1: text(1, 96)}
    cache, rows = ja.KVCache.create(spec, batch=2), [served.qkv(name) for name in (0, 1)]
    assert len(cache.planes[0]["key"]) < 2 * 96 // 4
    for start in range(0, 96, 16):
        meta = ja.metadata(cache, np.full(2, start), np.ones((2, 16), bool))
        given = [np.stack(x)[:, start : start + 16] for x in zip(*rows, strict=True)]
        cache, out = step(cache, meta, *given)
        wanted = [[by_the_rule(served, b, 0, start + i) for i in range(16)] for b in (0, 1)]
        np.testing.assert_allclose(out[0], wanted, atol=2e-5)


@pytest.mark.exhaustive
def test_a_tree_and_its_accepted_path():
    served = Served(spec_for(), by_the_rule)
    served.add("a", tokens := text(0, 60), 32)
    served.prefill("a")
    served.tokens["drafts"] = [tokens[32], 999, tokens[33], tokens[34]]
    cache, meta = served.manager.prepare(served.cache, {"a": 4})
    given = served.qkv("drafts")
    with pytest.raises(ja.Unsupported, match="10 drafts does not fit in streaming's window_size=9"):
        ja.attend(cache, meta, *given, layer=0, mask=ja.Tree.from_parents(np.arange(10) - 1))
    meta = ja.with_options(cache, meta, mask=ja.Tree.from_parents([-1, 0, 0, 2]))
    cache, out = step(cache, meta, *given)
    wanted = [by_the_rule(served, "a", 0, position) for position in (32, 33, 34)]
    np.testing.assert_allclose(np.asarray(out)[0, [0, 2, 3]], wanted, atol=2e-5)
    served.cache = ja.keep_path(cache, meta, np.int32([[0, 2, 3]]))
    served.manager.truncate("a", 35)
    served.step(a=8)


def test_a_bias_counts_true_distances_and_window_layers_keep_their_own_pool():
    slopes = np.float32([0.5, 0.25, 0.1, 0.01])

    def biased(served, name, layer, position):
        q, k, v = served.qkv(name)
        keys = [seen(served.spec, layer, position)] * 2
        return attention(q[position], k, v, keys, lambda h, own: slopes[h] * (own - position))

    served = Served(spec_for(layers=[ja.LayerSpec(2, 8), ja.LayerSpec(2, 8, window=9)]), biased)
    served.options = {"bias": ja.Alibi(slopes)}
    served.add("a", text(0, 48), 48)
    served.prefill("a")
    assert served.used() == [2 + 3, 3]


@pytest.mark.exhaustive
def test_on_mosaic():
    spec = spec_for(4, 20, [ja.LayerSpec(2, 64)], page_size=16, dtype="bfloat16")
    served = Served(spec, by_the_rule)
    served.add("a", text(0, 80), 64)
    served.prefill("a")
    served.backend, served.one_shape = "mosaic", False
    served.step(a=1), served.step(a=15)


def test_equal_params_share_a_compilation():
    traces = []
    count = jax.jit(lambda cache: traces.append(cache.spec.sparse))
    for window in 9, 9, 10:
        count(ja.KVCache.create(spec_for(window=window)))
    assert [params.window_size for params in traces] == [9, 10]

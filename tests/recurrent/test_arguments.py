"""The spec's sizes, and what is refused."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxattn as ja
from tests.recurrent.toy import LAYERS, Toy, spec_of, text

QWEN = [ja.RecurrentSpec(state=(32, 128, 128), conv=(4, 8192))] * 3 + [ja.LayerSpec(4, 256)]


@pytest.mark.parametrize("layers", [QWEN * 8, QWEN[:1]], ids=["hybrid", "no attention"])
@pytest.mark.parametrize("max_snapshots", [None, 0, 100])
def test_max_bytes_counts_the_states(layers, max_snapshots):
    options = {"max_seq_len": 2**15, "max_seqs": 32, "max_snapshots": max_snapshots}
    spec = ja.CacheSpec(layers, max_bytes=20 * 10**9, **options)
    arrays = jax.tree.leaves(jax.eval_shape(lambda: ja.KVCache.create(spec)).planes)
    assert sum(x.size * x.dtype.itemsize for x in arrays) == spec.nbytes <= spec.max_bytes
    states = spec.pools[-1]
    assert states.page_bytes == len(states.layers) * 4 * (32 * 128 * 128 + 3 * 8192)
    assert states.recurrent and f"(recurrent): {states.pages} states" in str(spec)
    if max_snapshots is not None:
        assert states.pages == 2 * 32 + max_snapshots
    if max_snapshots is None or len(layers) > 1:
        assert spec.nbytes > 0.99 * spec.max_bytes


def test_a_budget_too_small_for_the_running_states_says_so():
    with pytest.raises(ValueError, match="after 5 recurrent states for each of max_seqs=64"):
        ja.CacheSpec(QWEN, max_seq_len=64, max_bytes=10**9, max_rollback=3)


def test_by_default_snapshots_take_no_more_than_the_pages():
    pages, states = ja.CacheSpec(QWEN * 8, max_seq_len=2**15, max_tokens=2**18).pools
    snapshots = states.pages - 2 * 64
    assert 0 <= pages.pages * pages.page_bytes - snapshots * states.page_bytes < states.page_bytes


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: ja.RecurrentSpec(), ValueError, "would hold nothing"),
        (lambda: ja.RecurrentSpec(state=(2, 2)), ValueError, r"\(heads, k_dim, v_dim\)"),
        (lambda: ja.RecurrentSpec(conv=(0, 2)), ValueError, r"conv\[0\] must be at least 1"),
        (lambda: ja.RecurrentSpec(custom=3), TypeError, "custom must be a shape"),
        (lambda: ja.RecurrentSpec(custom=(2.0,)), TypeError, "must be an int"),
        (lambda: ja.RecurrentSpec(custom=(), dtype="int8"), TypeError, "dtype must be float32"),
        (lambda: spec_of(snapshot_tokens=0), ValueError, "snapshot_tokens must be at least 1"),
        (lambda: spec_of(max_snapshots=-1), ValueError, "max_snapshots must be at least 0"),
        (lambda: spec_of(max_snapshots=2**40), ValueError, "max_snapshots"),
        (lambda: spec_of(max_rollback=2**40), ValueError, "max_rollback"),
        (
            lambda: ja.KVCache.create(
                ja.CacheSpec([ja.RecurrentSpec(custom=[2**40])], max_seq_len=1)
            ),
            ValueError,
            "The cache",
        ),
    ],
)
def test_bad_specs(make, error, message):
    with pytest.raises(error, match=message):
        make()


def test_equal_specs_are_equal_however_they_are_written():
    written = ja.RecurrentSpec(state=[4, np.int64(2), 2], dtype="float32")
    assert {written} == {LAYERS["mamba"]}


def ones(*shape, dtype="float32"):
    return jnp.ones(shape, dtype)


GOOD = {
    "gated_delta_rule": {
        **dict.fromkeys("qk", ones(4, 2, 2)),
        **{"v": ones(4, 4, 2), "g": ones(4, 4), "beta": ones(4, 4), "layer": 1},
    },
    "mamba2": {
        **dict.fromkeys("bc", ones(4, 2, 2)),
        **{"x": ones(4, 4, 2), "dt": ones(4, 4), "a": ones(4), "layer": 2},
    },
    "causal_conv": {"x": ones(4, 8), "weight": ones(3, 8), "layer": 1},
    "read_state": {"layer": 3},
    "write_state": {"state": ones(4, 4, 2), "layer": 3},
    "attend": dict.fromkeys("qkv", ones(4, 4, 2)) | {"layer": 0},
}


@pytest.fixture(scope="module")
def step():
    spec = spec_of(("attention", "delta", "mamba", "custom"))
    manager = ja.CacheManager(spec)
    manager.add("a", [1])
    return manager.prepare(ja.KVCache.create(spec), {"a": 3})


@pytest.mark.parametrize(
    ("name", "changes", "error", "message"),
    [
        (
            "gated_delta_rule",
            {"layer": 0},
            ValueError,
            r"not a recurrent layer. Those are \[1, 2, 3",
        ),
        ("gated_delta_rule", {"layer": -1}, ValueError, "not in the cache"),
        ("gated_delta_rule", {"layer": 3}, ValueError, "has no state"),
        ("gated_delta_rule", {"v": ones(4, 4, 3)}, ValueError, r"the layer has state=\(4, 2, 2\)"),
        ("gated_delta_rule", {"v": ones(3, 4, 2)}, ValueError, "meta's tokens, padding included"),
        ("gated_delta_rule", {"k": ones(4, 4, 2)}, ValueError, "that of q"),
        ("gated_delta_rule", dict.fromkeys("qk", ones(4, 3, 2)), ValueError, "multiple of the 3"),
        ("gated_delta_rule", {"q": ones(4, 2, 2, dtype="float16")}, TypeError, "Cast it"),
        ("gated_delta_rule", {"g": ones(4, 2)}, ValueError, "the tokens and heads of v"),
        ("gated_delta_rule", {"beta": ones(4, 4, dtype="int32")}, TypeError, "beta must be float"),
        ("gated_delta_rule", {"beta": 1.0}, TypeError, "beta must be an array"),
        ("gated_delta_rule", {"scale": np.nan}, ValueError, "scale must be finite"),
        ("gated_delta_rule", {"backend": "mosiac"}, ValueError, "Did you mean"),
        ("gated_delta_rule", {"backend": "mosaic"}, ja.Unsupported, "multiple of 16|JAX 0.11.2"),
        ("mamba2", {"a": ones(4, 1)}, ValueError, r"a must be \[heads\]"),
        ("mamba2", {"d": ones(2)}, ValueError, "d has shape"),
        ("mamba2", {"b": ones(4, 2)}, ValueError, r"b must be \[tokens, groups, k_dim\]"),
        ("causal_conv", {"weight": ones(8, 3)}, ValueError, r"it is \[width, channels\]"),
        ("causal_conv", {"weight": ones(4, 8)}, ValueError, r"the layer has conv=\(3, 8\)"),
        ("causal_conv", {"bias": ones(4)}, ValueError, "bias has shape"),
        ("causal_conv", {"layer": 2}, ValueError, "has no conv"),
        ("read_state", {"layer": 1}, ValueError, "has no custom"),
        ("write_state", {"state": ones(1, 4, 2)}, ValueError, "meta's sequences"),
        ("write_state", {"state": ones(4, 4, 2, dtype="bfloat16")}, TypeError, "Cast it"),
        ("attend", {"layer": 1}, ValueError, r"not an attention layer. Those are \[0\]"),
        ("attend", {"mask": ja.Tree(np.tri(3, dtype=bool))}, ja.Unsupported, "tree of drafts"),
    ],
)
def test_bad_calls(step, name, changes, error, message):
    with pytest.raises(error, match=message):
        getattr(ja, name)(*step, **GOOD[name] | changes)


def test_what_cannot_work_is_unsupported(step):
    with pytest.raises(ja.Unsupported, match="tree of drafts"):
        ja.with_options(*step, mask=ja.Tree(np.tri(3, dtype=bool)))
    with pytest.raises(ja.Unsupported, match="keep_path cannot go with recurrent"):
        ja.keep_path(*step, [[0, 2]])
    for option, message in ({"batch_invariant": True}, "rounding"), ({"mask": ja.Full()}, "later"):
        with pytest.raises(ja.Unsupported, match=message):
            ja.mamba2(step[0], ja.with_options(*step, **option), **GOOD["mamba2"])
    with pytest.raises(NotImplementedError, match="no gradients"):
        jax.grad(lambda x: ja.causal_conv(*step, x, ones(3, 8), layer=1)[0].sum())(ones(4, 8))


def test_a_backend_for_attention_alone_is_passed_over(step):
    class Attention(ja.backends.Backend):
        single_pool = True

        def run(self, *arguments):
            return ja.backends.get("reference").run(*arguments)

    ja.backends.register("attention", Attention(), auto=True)
    try:
        assert ja.attend(*step, **GOOD["attend"], backend="attention")[0][0, 0, 0] == 1
        assert ja.causal_conv(*step, **GOOD["causal_conv"])[0][:, 0].tolist() == [1, 2, 3, 0]
        with pytest.raises(ja.Unsupported, match="does not implement causal_conv"):
            ja.causal_conv(*step, **GOOD["causal_conv"], backend="attention")
    finally:
        ja.backends.unregister("attention")


def test_the_checked_mode_finds_a_traced_layer_that_does_not_fit(step):
    run = jax.jit(lambda layer: ja.causal_conv(*step, ones(4, 8), ones(3, 8), layer=layer)[0])
    with ja.checked():
        assert run(1)[2, 0] == 3
        with pytest.raises(
            (ValueError, jax.errors.JaxRuntimeError), match="no state to start from"
        ):
            run(2).block_until_ready()


def test_a_cache_whose_states_were_indexed_is_refused(step):
    cache, meta = step
    planes = cache.planes[0], *jax.tree.map(lambda x: x[:2], cache.planes[1:])
    with pytest.raises(ValueError, match="cache has recurrent"):
        ja.read_state(dataclasses.replace(cache, planes=planes), meta, layer=3)


def test_a_huge_snapshot_tokens_leaves_only_the_ends():
    toy = Toy(spec_of(snapshot_tokens=2**62))
    toy.add("a", text(0, 300)), toy.decode_ahead(2, a=[1, 2])
    toy.manager.extend("a", [1, 2]), toy.manager.release("a")
    assert [toy.serve([*text(0, 300), 1, last, 3]) for last in (2, 0)] == [302, 0]

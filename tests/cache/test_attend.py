"""What `attend` and `plan` do whatever made the metadata."""

import dataclasses

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxattn as ja
from tests.support import assert_attends

LAYERS = [ja.LayerSpec(2, 8), ja.LayerSpec(1, 16, v_dim=4), ja.LayerSpec(2, 8, window=3)]
SPEC = ja.CacheSpec(LAYERS, max_seq_len=32, max_seqs=2, dtype="float32")


def start(spec=SPEC):
    manager = ja.CacheManager(spec)
    manager.add("a", [0] * 4)
    return manager.prepare(ja.KVCache.create(spec), {"a": 4})


def qkv(layer=0):
    rng, (key, value) = np.random.default_rng(layer), LAYERS[layer].planes(SPEC.dtype)
    shapes = (4, 4, key.dim), (4, key.heads, key.dim), (4, value.heads, value.dim)
    return [rng.standard_normal(shape, np.float32) for shape in shapes]


def test_layers_keep_their_own_keys_and_can_be_read_again():
    cache, meta = start()
    for layer in range(3):
        _, cache = ja.attend(cache, meta, *qkv(layer), layer=layer)
    for layer in range(3):
        q = qkv(layer)[0]
        result, after = ja.attend(cache, meta, q, None, None, layer=layer, return_lse=True)
        assert_attends(result, *qkv(layer), window=LAYERS[layer].window)
        chex.assert_trees_all_equal(after, cache)


@pytest.mark.parametrize("layer", [-1, 1, 3])
def test_a_traced_layer_that_does_not_fit_gives_nan_and_writes_nothing(layer):
    cache, meta = start()
    out, after = jax.jit(ja.attend)(cache, meta, *qkv(), layer=layer)
    assert np.isnan(out).all()
    chex.assert_trees_all_equal(after, cache)


def test_a_bound_on_new_tokens_is_used_and_is_checked():
    manager = ja.CacheManager(SPEC)
    for name in "ab":
        manager.add(name, [0] * 4)
    cache, meta = manager.prepare(ja.KVCache.create(SPEC), {"a": jnp.int32(3), "b": 1})
    q, k, v = qkv()
    drafts = ja.with_options(cache, meta, max_q_len=3)
    assert (meta.max_q_len, drafts.max_q_len) == (4, 3)
    (out, lse), _ = ja.attend(cache, drafts, q, k, v, layer=0, v_dim=8, return_lse=True)
    assert_attends((out[:3], lse[:3]), q[:3], k[:3], v[:3])

    with pytest.raises(ValueError, match="sequence 0 3 new tokens"):
        ja.attend(cache, meta, q, k, v, layer=0, max_q_len=1)
    out, _ = jax.jit(lambda meta: ja.attend(cache, meta, q, k, v, layer=0, max_q_len=1))(meta)
    assert np.isnan(out).all(axis=(1, 2)).tolist() == [True, True, True, False]
    with pytest.raises(ValueError, match="LayerSpec has 8"):
        ja.attend(cache, meta, q, k, v, layer=0, v_dim=4)


def test_lists_serve_as_arrays_also_inside_jit():
    cache, meta = start()
    tree = ja.Tree([[[True, False], [False, True]]])
    assert ja.with_options(cache, meta, mask=tree).mask.visible.shape == (2, 2, 2)
    cache = ja.KVCache.create(SPEC, batch=2)
    for metadata in ja.metadata, jax.jit(ja.metadata):
        meta = metadata(cache, [3, 0], [[True, True], [False, True]])
        assert meta.positions.tolist() == [[3, 4], [0, 0]]


def test_a_full_mask_with_a_traced_layer_beside_a_window():
    with pytest.raises(ValueError, match="needs every key"):
        jax.jit(ja.attend)(*start(), *qkv(), layer=0, mask=ja.Full())

    layers = [LAYERS[2], ja.LayerSpec(2, 8, cross=True)]
    cache = ja.KVCache.create(dataclasses.replace(SPEC, layers=layers, max_encoder_len=4), batch=1)
    (q, k, v), valid = (x[None] for x in qkv()), np.ones((1, 4), bool)
    cache = ja.append(cache, ja.encoder_metadata(cache, valid), k, v, layer=1)
    given = cache, ja.metadata(cache, [0], valid, encoder_lens=[4]), q, None, None
    out, _ = jax.jit(ja.attend)(*given, layer=1, mask=ja.Full())
    np.testing.assert_allclose(out, ja.attend(*given, layer=1)[0], atol=1e-6)


def test_streaming_refuses_a_full_mask():
    sparse = ja.sparse.StreamingConfig(sink_tokens=1, window_size=2)
    with pytest.raises(ja.Unsupported, match="Full"):
        ja.attend(*start(dataclasses.replace(SPEC, sparse=sparse)), *qkv(), layer=0, mask=ja.Full())


def test_a_plan_is_made_once_per_pool_and_only_used_where_it_fits():
    plans = []

    class Counting(type(ja.backends.get("xla"))):
        def plan(self, problem, batch):
            plans.append(problem.heads)
            return super().plan(problem, batch)

    ja.backends.register("counting", Counting())
    try:
        cache, meta = start(dataclasses.replace(SPEC, layers=LAYERS[:1] * 3))
        meta = ja.plan(cache, meta, heads=4, backend="counting")
        q, k, v = qkv()
        for layer, heads in enumerate((4, 4, 2)):
            options = {"layer": layer, "backend": "counting", "return_lse": True}
            result, cache = ja.attend(cache, meta, q[:, :heads], k, v, **options)
            assert_attends(result, q[:, :heads], k, v)
    finally:
        ja.backends.unregister("counting")
    assert plans == [4, 2]


def test_the_pytrees_hold_only_arrays_and_hashable_fields():
    cache, meta = start()
    leaves, structure = jax.tree.flatten((cache, ja.plan(cache, meta, heads=4)))
    assert all(isinstance(leaf, jax.Array) for leaf in leaves)
    again = start(dataclasses.replace(SPEC))
    assert {structure} == {jax.tree.structure((again[0], ja.plan(*again, heads=4)))}


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"layer": 3}, ValueError, "layer=3 is not in the cache"),
        ({"layer": -1}, ValueError, "layer=-1 is not in the cache"),
        ({"layer": 0.0}, TypeError, "layer must be one integer"),
        ({"layer": 1}, ValueError, r"q has shape \(4, 4, 8\) but must be \(4, 4, 16\)"),
        ({"q": np.ones((3, 4, 8), "f4")}, ValueError, "q has shape"),
        ({"q": np.ones((4, 3, 8), "f4")}, ValueError, "q has 3 heads"),
        ({"q": np.ones((1, 4, 4, 8), "f4")}, ValueError, r"q must be \[tokens, heads, dim\]"),
        ({"k": np.ones((4, 1, 8), "f4")}, ValueError, "k has shape"),
        ({"v": np.ones((4, 2, 8), jnp.bfloat16)}, TypeError, r"v.astype\(jnp.float32\)"),
        ({"v": None}, ValueError, "k and v go together"),
        ({"mask": ja.Causal(window=2)}, ValueError, "Set it in ja.LayerSpec"),
        ({"mask": ja.Full(), "layer": 2}, ValueError, "keep only a window of 3"),
        ({"backend": "flash"}, ValueError, "backend='flash' is unknown"),
        ({"meta": None}, TypeError, "meta must come from"),
        ({"cache": {}}, TypeError, "cache must be a ja.KVCache"),
    ],
)
def test_attend_refuses(changes, error, message):
    good = dict(zip(("cache", "meta", "q", "k", "v"), (*start(), *qkv()), strict=True), layer=0)
    with pytest.raises(error, match=message):
        ja.attend(**good | changes)


def test_metadata_of_another_cache_is_refused():
    _, meta = start()
    other_spec = dataclasses.replace(SPEC, page_size=8)
    for cache in ja.KVCache.create(SPEC, batch=2), ja.KVCache.create(other_spec):
        with pytest.raises(ValueError, match="meta was made for another cache"):
            ja.attend(cache, meta, *qkv(), layer=0)


@pytest.mark.parametrize("kv_dtype", [None, jnp.float8_e4m3fn])
@pytest.mark.parametrize(
    "change",
    [lambda a: a[np.array([1, 0])], lambda a: a.repeat(2, 0), lambda a: a.astype("float16")],
)
def test_a_cache_that_was_mapped_as_a_dense_one_is_refused(kv_dtype, change):
    spec = ja.CacheSpec([ja.LayerSpec(1, 8)], max_seq_len=32, max_seqs=2, kv_dtype=kv_dtype)
    fixed, managed = ja.KVCache.create(spec, batch=2), ja.KVCache.create(spec)
    meta, x = ja.metadata(fixed, [0, 0], [[True]] * 2), np.ones((2, 1, 1, 8), spec.dtype)
    manager = ja.CacheManager(spec)
    managed, _ = manager.prepare(managed, {})
    for cache, call in [
        (fixed, lambda cache: ja.attend(cache, meta, x, x, x, layer=0)),
        (fixed, jax.jit(lambda cache: ja.append(cache, meta, x, x, layer=0))),
        (fixed, lambda cache: ja.keep_path(cache, meta, [[0], [0]])),
        (fixed, lambda cache: ja.metadata(cache, [0, 0], [[True]] * 2)),
        (managed, lambda cache: manager.prepare(cache, {})),
    ]:
        with pytest.raises(ValueError, match=r"its spec gives.*jax\.tree\.map"):
            call(jax.tree.map(change, cache))
    with pytest.raises(ValueError, match="meta's arrays have been indexed"):
        ja.attend(fixed, jax.tree.map(lambda a: a[np.array([1, 0])], meta), x, x, x, layer=0)


def test_heads_before_tokens_is_named():
    cache = ja.KVCache.create(ja.CacheSpec([ja.LayerSpec(2, 8)], max_seq_len=32), batch=1)
    meta, x = ja.metadata(cache, [0], [[True] * 5]), np.ones((1, 5, 2, 8), cache.spec.dtype)
    for name, arrays in ("q", (x.swapaxes(1, 2), x, x)), ("k", (x, x.swapaxes(1, 2), x)):
        with pytest.raises(ValueError, match=rf"must be \(1, 5, heads, dim\).*{name}\.swapaxes"):
            ja.attend(cache, meta, *arrays, layer=0)

"""Gradients and a user's functions under a mesh equal those on one device."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jaxattn as ja
from jaxattn import models
from tests.attention.test_custom import stripes, tilted
from tests.gradients.dense import pull, randoms
from tests.mesh.test_devices import COLLECTIVE
from tests.recurrent import toy
from tests.support import EXHAUSTIVE, mesh_of

T, HEADS, BY_HEAD = 24, 4, P("a", None, "b")


def attend(q, k, v, sinks, tilts, scale, **axes):
    spec = ja.CacheSpec([ja.LayerSpec(k.shape[2], 8)], max_seq_len=T, dtype="float32")
    valid = np.arange(T) >= np.arange(len(q))[:, None]
    meta = ja.uncached(spec, valid, np.int32(valid) * np.arange(T) // 9, **axes)
    meta = ja.with_options(None, meta, mask=ja.CustomMask(stripes, (np.int32([3, 4, 5, 6]),)))
    bias = ja.CustomScore(tilted, (tilts,))
    return ja.attend(None, meta, q, k, v, layer=0, sinks=sinks, bias=bias, scale=scale)[0]


def assert_same(got, wanted):
    for own, want in zip(*map(jax.tree.leaves, (got, wanted)), strict=True):
        np.testing.assert_allclose(own, want, atol=1e-5 * abs(want).max())


@pytest.mark.parametrize(
    ("kind", "rows", "kv_heads", "axes"),
    [
        (AxisType.Explicit, 4, 1, {}),
        pytest.param(AxisType.Auto, 3, 2, {"batch_axis": "a", "head_axis": "b"}, marks=EXHAUSTIVE),
        pytest.param(AxisType.Explicit, 3, 2, {"batch_axis": ("a", "b")}, marks=EXHAUSTIVE),
        pytest.param(AxisType.Auto, 2, 2, {"head_axis": ("b", "a")}, marks=EXHAUSTIVE),
    ],
    ids=str,
)
def test_attend(kind, rows, kv_heads, axes):
    by_head = [(rows, T, heads, 8) for heads in (HEADS, HEADS, kv_heads, kv_heads)]
    d_out, *arrays = randoms("float32", *by_head, (HEADS,), (4,), ())
    wanted = pull(attend, arrays, d_out)
    with jax.set_mesh(mesh_of((2, 2), ("a", "b"), (kind,) * 2)):
        if not axes:
            d_out, arrays[0] = jax.device_put((d_out, arrays[0]), BY_HEAD)
        assert_same(pull(functools.partial(attend, **axes), arrays, d_out), wanted)


@pytest.mark.parametrize("style", ["Explicit", "Auto", "shard_map"])
@pytest.mark.exhaustive
def test_a_split_batch_and_heads_need_no_communication(style):
    *qkv, d_out = randoms("float32", *[(2, T, HEADS, 8)] * 4)
    fn = plain = functools.partial(ja.dot_product_attention, is_causal=True)
    wanted, kind = pull(plain, qkv, d_out), AxisType.Auto if style == "Auto" else AxisType.Explicit
    if style == "Auto":
        fn = functools.partial(plain, batch_axis="a", head_axis="b")
    elif style == "shard_map":
        fn = jax.shard_map(plain, in_specs=BY_HEAD, out_specs=BY_HEAD)
    with jax.set_mesh(mesh_of((2, 2), ("a", "b"), (kind,) * 2)):
        arrays = jax.device_put((qkv, d_out), BY_HEAD)
        compiled = jax.jit(lambda x, d: jax.vjp(fn, *x)[1](d)).lower(*arrays).compile()
        assert_same(compiled(*arrays), wanted[1:])
    assert not COLLECTIVE.search(compiled.as_text())


@pytest.mark.exhaustive
@pytest.mark.parametrize("split", [P("a", None, "b"), P(("a", "b"))], ids=str)
def test_vmap_over_an_explicit_axis(split):
    [q] = randoms("float32", (4, T, HEADS, 8))
    each = jax.jit(jax.vmap(jax.grad(lambda q: (ja.dot_product_attention(q, q, q) ** 2).sum())))
    wanted = np.asarray(each(q))
    with jax.set_mesh(mesh_of((2, 2), ("a", "b"))):
        assert_same(each(jax.device_put(q, split)), wanted)


@pytest.mark.exhaustive
def test_a_decoder_with_its_rows_on_an_explicit_axis():
    sizes = {"vocab_size": 16, "features": 8, "mlp_features": 8, "max_positions": T, "layers": 2}
    config = models.DecoderConfig(**sizes, heads=2, kv_heads=1, head_dim=4)
    model, tokens = models.Decoder(config, rngs=nnx.Rngs(0)), np.arange(4 * T).reshape(4, T) % 16
    spec = ja.CacheSpec(config.layer_specs, max_seq_len=T, dtype="float32")
    gradient = jax.jit(jax.grad(lambda m, x: m(x, None, ja.uncached(spec, x > 0))[0].std()))
    wanted = jax.device_get(gradient(model, tokens))
    with jax.set_mesh(mesh_of((4,), ("a",))):
        assert_same(gradient(jax.device_put(model, P()), jax.device_put(tokens, P("a"))), wanted)


@pytest.mark.exhaustive
@pytest.mark.parametrize("style", ["Explicit", "shard_map"])
def test_weights_that_the_rows_share(style):
    """A filter, a rate, and a sink each get the sum over all rows, once."""
    spec = toy.spec_of(("delta", "mamba", "attention"))
    shapes = *[(2, T, toy.HEADS, toy.DIM)] * 2, (3, toy.WIDTH), (toy.HEADS,)
    d_out, *arrays = randoms("float32", *shapes)

    def model(x, weight, rates):
        meta = ja.uncached(spec, np.ones(x.shape[:2], bool))
        y = ja.causal_conv(None, meta, x.reshape(*x.shape[:2], -1), weight, layer=0)[0]
        y = y.reshape(x.shape)
        y = ja.mamba2(None, meta, y, x[..., 0] ** 2, -jnp.exp(rates), x, x, layer=1)[0]
        return ja.attend(None, meta, x, x, y, layer=2, sinks=rates)[0]

    wanted = pull(model, arrays, d_out)
    if style == "shard_map":
        model = jax.shard_map(model, in_specs=(BY_HEAD, P(None, "b"), P("b")), out_specs=BY_HEAD)
    with jax.set_mesh(mesh_of((2, 2), ("a", "b"))):
        arrays = list(map(jax.device_put, arrays, (BY_HEAD, P(None, "b"), P("b"))))
        assert_same(pull(model, arrays, jax.device_put(d_out, BY_HEAD)), wanted)


@pytest.mark.exhaustive
def test_functions_on_a_split_cache_see_the_whole_batchs_numbers():
    spec = ja.CacheSpec([ja.LayerSpec(2, 8)], max_seq_len=T, dtype="float32")
    qkv = randoms("float32", (3, T, HEADS, 8), *[(3, T, 2, 8)] * 2)
    mask, bias = (
        ja.CustomMask(stripes, (np.int32([3, 4, 5]),)),
        ja.CustomScore(tilted, (qkv[0][:, 0, 0, 0],)),
    )

    def run(**axes):
        cache = ja.KVCache.create(spec, batch=3, **axes)
        meta = ja.with_options(cache, ja.metadata(cache, [0] * 3, np.ones((3, T), bool)), mask=mask)
        return ja.attend(cache, ja.plan(cache, meta, heads=HEADS), *qkv, layer=0, bias=bias)[0]

    wanted = np.asarray(run())
    with jax.set_mesh(mesh_of((2, 2), ("a", "b"))):
        assert_same(run(batch_axis="a", head_axis="b"), wanted)


@pytest.mark.exhaustive
def test_managers_on_a_tuple_of_axes():
    spec, x = toy.spec_of(("attention",), max_seq_len=16), toy.embed(range(16))
    with jax.set_mesh(mesh_of((2, 2), ("a", "b"))):
        shards = ja.DataShards(ja.KVCache.create(spec, batch_axis=("b", "a")))
        for index in shards.local:
            (manager := ja.CacheManager(spec)).add("one", range(index + 1))
            shards.prepare(index, manager, {"one": index + 1})
        out = np.asarray(toy.step(*shards.join(padded_tokens=4), x)[0])[0]
    for index in range(4):
        rows = slice(4 * index, 5 * index + 1)
        np.testing.assert_allclose(out[rows], toy.cold(spec.layers[0], x[rows]), atol=1e-5)

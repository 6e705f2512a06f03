"""4-bit pages against ml_dtypes, and the calibration of scales."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

import jaxattn as ja
from jaxattn.testing import conformance
from tests.support import BACKENDS, able_to_run, as_nvfp4, fill_with_nan, mesh_of

pytestmark = pytest.mark.strict
FP4, FP8 = jnp.float4_e2m1fn, jnp.float8_e4m3fn


def stored(x, scale=None):
    empty = ja.Quantized.zeros((1, x.shape[1], len(x), x.shape[2]), FP4, scale)
    pages, _ = ja.append_pages(x, None, empty, None, [[0]], [len(x)], [0, len(x)])
    assert pages.shape == empty.shape == (1, x.shape[1], len(x), x.shape[2])
    assert pages.dtype == FP4
    return np.asarray(pages.decode())[0].swapaxes(0, 1)


def test_values_round_to_the_nearest_and_ties_to_even():
    rng, scale = np.random.default_rng(0), np.float32([0.25, 4])
    x = rng.normal(size=(200, 2, 32)) * 2.0 ** rng.integers(-12, 14, (200, 1, 1))
    x[:4] = rng.integers(-24, 25, (4, 2, 32)) / 4  # Every midpoint,
    x[:4, :, ::16] = 6  # under a step of exactly 1.
    np.testing.assert_array_equal(stored(np.float32(x), scale), as_nvfp4(x, scale))


def test_zeros_and_values_past_the_range_are_safe():
    x = np.zeros((5, 1, 32), np.float32)
    x[1:, 0, :2] = (1e-30, -1e-30), (3e38, -1e4), (np.inf, -np.inf), (np.nan, 1)
    got = stored(x)[:, 0]
    assert not got[:2].any() and not got[:4, 2:].any() and not got[:, 16:].any()
    assert got[2:4, :2].tolist() == [[6 * 448, -6 * 448]] * 2
    assert np.isnan(got[4, 0])


def test_the_cache_takes_under_029_of_the_bytes():
    def size(**options):
        spec = ja.CacheSpec([ja.LayerSpec(8, 128)], max_seq_len=1024, max_seqs=1, **options)
        assert spec.nbytes == sum(x.nbytes for x in jax.tree.leaves(ja.KVCache.create(spec).planes))
        return spec.nbytes

    assert 9 / 32 <= size(kv_dtype=FP4) / size() <= 0.29


def test_bad_sizes_and_pages_are_refused():
    with pytest.raises(ValueError, match="multiple of 16, not 72"):
        ja.CacheSpec([ja.LayerSpec(1, 64, v_dim=72)], max_seq_len=16, kv_dtype=FP4)
    with pytest.raises(ValueError, match="multiple of 16, not 8"):
        ja.Quantized.zeros((1, 1, 16, 8), FP4)
    pages, q = ja.Quantized.zeros((1, 1, 16, 32), FP4), np.zeros((1, 1, 32), np.float32)
    wrong = dataclasses.replace(pages, block_scales=pages.block_scales[..., :1])
    with pytest.raises(ValueError, match="block_scales"):
        ja.paged_attention(q, wrong, wrong, [[0]], [1], [0, 1])


def test_a_cross_layer_is_not_quantized():
    layers = [ja.LayerSpec(1, 16), ja.LayerSpec(1, 24, cross=True)]
    spec = ja.CacheSpec(layers, max_seq_len=16, max_encoder_len=16, kv_dtype=FP4, dtype="float32")
    cache, manager = ja.KVCache.create(spec), ja.CacheManager(spec)
    manager.add("a", [1], encoder_tokens=range(8))
    k, v = np.random.default_rng(0).standard_normal((2, 8, 1, 24), np.float32)
    cache, meta = manager.prepare_encoder(cache, ["a"])
    cache = ja.append(cache, meta, meta.pad(k), meta.pad(v), layer=1)
    cache, meta = manager.prepare(cache, {"a": 1})
    out, _ = ja.attend(cache, meta, meta.pad(0 * k[:1]), None, None, layer=1)
    np.testing.assert_allclose(out[0], v.mean(axis=0), atol=1e-6)
    scaled = [layers[0], dataclasses.replace(layers[1], k_scale=2)]
    with pytest.raises(ValueError, match="cross layer is not stored as"):
        dataclasses.replace(spec, layers=scaled)


@pytest.mark.parametrize(
    "backend",
    [b if b == "xla" else pytest.param(b, marks=pytest.mark.exhaustive) for b in BACKENDS],
)
def test_windows_and_latents_through_reuse_forks_and_the_host_tier(backend):
    layers = [
        ja.LayerSpec(2, 64, window=20, k_scale=(0.5, 0.125), v_scale=2.0),
        ja.LayerSpec(1, 128, v_dim=64, latent=True, k_scale=0.25),
    ]
    sizes = {"max_seq_len": 128, "max_seqs": 4, "max_tokens": 160, "max_step_tokens": 128}
    spec, rng = ja.CacheSpec(layers, **sizes, kv_dtype=FP4), np.random.default_rng(0)
    cache, manager = fill_with_nan(ja.KVCache.create(spec)), ja.CacheManager(spec, host_bytes=2**22)

    def fresh():
        shapes = (4, 64), (2, 64), (2, 64), (4, 128), (1, 128)
        return [rng.normal(size=(128, *shape)).astype("bfloat16") for shape in shapes]

    @jax.jit
    def both(cache, meta, q, k, v, wide_q, latent):
        options = {"return_lse": True, "backend": backend}
        first, cache = ja.attend(cache, meta, q, k, v, layer=0, **options)
        second, cache = ja.attend(cache, meta, wide_q, latent, None, layer=1, **options)
        return (first, second), cache

    def step(seq, count):
        nonlocal cache
        end = manager.length(seq) + count
        q, k, v, wide_q, latent = own = [x[:end] for x in rows[seq]]
        cache, meta = manager.prepare(cache, {seq: count}, pad_to=128, prefill=True)
        with able_to_run(backend):
            got, cache = both(cache, meta, *(meta.pad(x[-count:]) for x in own))
            got = jax.tree.map(lambda x: np.asarray(x)[:count], got)
        latent = as_nvfp4(latent, 0.25)
        for result, (queries, *pages), window in [
            (got[0], (q, as_nvfp4(k, (0.5, 0.125)), as_nvfp4(v, 2)), 20),
            (got[1], (wide_q, latent, latent[..., :64]), None),
        ]:
            pages = (x.swapaxes(0, 1)[None] for x in pages)
            given = conformance.Inputs(queries[-count:], *pages, np.int32([[0]]), [end], [0, count])
            conformance.compare(result, given, mask=ja.Causal(window))

    rows = {"a": fresh(), "large": fresh()}
    rows["again"] = rows["a"]
    rows["fork"] = [
        np.concatenate([x[:50], y[50:]]) for x, y in zip(rows["a"], fresh(), strict=True)
    ]
    manager.add("a", range(50))
    step("a", 50)
    assert manager.add("again", range(50)) >= 48
    manager.fork("a", "fork")
    for seq in "fork", "again", "a":
        step(seq, 5)
        manager.suspend(seq)
    manager.add("large", range(200, 328))
    step("large", 128)
    assert any(pool.offloads for pool in manager.stats().pools)
    manager.release("large")
    for seq in "fork", "a":
        manager.resume(seq)
        step(seq, 1)


def written(k, v, **placement):
    layers = [ja.LayerSpec(2, 16), ja.LayerSpec(2, 16)]
    spec = ja.CacheSpec(layers, max_seq_len=16, dtype="float32")
    cache = ja.KVCache.create(spec, batch=2, **placement)
    meta = ja.metadata(cache, np.zeros(2, np.int32), np.ones(k.shape[:2], bool))
    return ja.append(ja.append(cache, meta, k, v, layer=0), meta, 3 * k, v, layer=1)


@pytest.mark.parametrize(("kv_dtype", "largest", "devices"), [(FP8, 448, 1), (FP4, 6 * 448, 4)])
def test_calibration_puts_each_heads_peak_at_half_of_the_range(kv_dtype, largest, devices):
    k, v = np.ones((2, 2, 5, 2, 16), np.float32)
    k[1, 3, 0, 7], k[0, 0, 1, 0], v[1, 4, 1, 2] = -900, 20, 8
    with jax.set_mesh(mesh_of((devices,), ("model",), (AxisType.Auto,))):  # Each head is on two.
        spec = ja.calibrated(written(k, v, head_axis="model"), kv_dtype)
    assert spec.kv_dtype == kv_dtype
    got = np.array([layer.scales() for layer in spec.layers]) * largest / 2
    np.testing.assert_allclose(got, [[[900, 20], [1, 8]], [[2700, 60], [1, 8]]], rtol=1e-6)


@pytest.mark.parametrize(
    ("fill", "kv_dtype", "headroom", "message"),
    [
        (0, FP8, 2, "keys of layer 0 are all 0"),
        (np.inf, FP8, 2, "not finite"),
        (1, "int8", 2, "no scales to calibrate"),
        (1, FP4, 0.5, "headroom must be"),
    ],
)
def test_what_cannot_be_calibrated(fill, kv_dtype, headroom, message):
    x = np.full((2, 5, 2, 16), fill, np.float32)
    with pytest.raises(ValueError, match=message):
        ja.calibrated(written(x, x), kv_dtype, headroom=headroom)


def test_a_row_that_does_not_exist_is_nan():
    spec = ja.CacheSpec([ja.LayerSpec(1, 16)], max_seq_len=16, kv_dtype=FP4, dtype="float32")
    x, lens = np.full((2, 1, 1, 16), 3, np.float32), np.zeros(2, np.int32)

    @jax.jit
    def step(cache, rows):
        meta = ja.metadata(cache, lens, np.ones((2, 1), bool))
        cache = ja.take_rows(ja.append(cache, meta, x, x, layer=0), rows)
        return ja.attend(cache, meta, x, None, None, layer=0)[0]

    out = step(ja.KVCache.create(spec, batch=2), np.int32([1, 5]))
    np.testing.assert_array_equal(out[:, 0, 0, 0], [3, np.nan])

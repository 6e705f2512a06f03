"""The features of attention, through a cache."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

import jaxattn as ja
from jaxattn.testing import compile_for, conformance
from tests.support import (
    BACKENDS,
    able_to_run,
    mesh_of,
    needs_compiler,
    old_xla_copies,
)

RNG = np.random.default_rng(0)
FP8 = jnp.float8_e4m3fn


@pytest.fixture(autouse=True)
def _same_numbers_in_any_order():
    RNG.bit_generator.state = np.random.default_rng(0).bit_generator.state


def normal(*shape, dtype="float32"):
    return RNG.standard_normal(shape, np.float32).astype(dtype)


def one_page(q, k, v, scales=None, kv_dtype=None):
    """The last `len(q)` tokens of one sequence, as level 1 stores them."""
    where = np.zeros((1, 1), int), [len(k)], [0, len(k)]

    def empty(x, scale):
        shape = 1, x.shape[1], len(x), x.shape[2]
        return ja.Quantized.zeros(shape, kv_dtype, scale) if kv_dtype else np.zeros(shape, x.dtype)

    k_scale, v_scale = scales or (None, None)
    pages = ja.append_pages(k, v, empty(k, k_scale), v if v is None else empty(v, v_scale), *where)
    return conformance.Inputs(q, *pages, *where[:2], [0, len(q)])


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("kv_dtype", [FP8, jnp.int8])
def test_8_bit_layers_keep_their_own_scales(backend, kv_dtype):
    scales = [(2.0, 1.0), ((0.25, 0.3), 0.5)] if kv_dtype == FP8 else [None, None]
    named = [dict(zip(("k_scale", "v_scale"), each or (), strict=False)) for each in scales]
    layers = [ja.LayerSpec(2, 64, **each) for each in named]
    cache = ja.KVCache.create(ja.CacheSpec(layers, max_seq_len=64, kv_dtype=kv_dtype), batch=1)
    q, k, v = (normal(1, 40, heads, 64, dtype="bfloat16") for heads in (4, 2, 2))
    meta = ja.metadata(cache, np.zeros(1, int), np.ones((1, 40), bool))
    attend = jax.jit(
        lambda i: ja.attend(cache, meta, q, k, v, layer=i, return_lse=True, backend=backend)
    )
    with able_to_run(backend):
        for layer in range(2):
            out, lse = attend(layer)[0]
            given = one_page(q[0], k[0], v[0], scales[layer], kv_dtype)
            conformance.compare((out[0], lse[0]), given, mask=ja.Causal())


@pytest.mark.parametrize("kv_dtype", [FP8, jnp.int8])
def test_an_8_bit_page_takes_half_the_bytes(kv_dtype):
    def size(**options):
        spec = ja.CacheSpec([ja.LayerSpec(8, 128)], max_seq_len=64, max_seqs=1, **options)
        return sum(x.nbytes for x in jax.tree.leaves(ja.KVCache.create(spec).planes))

    assert 0.5 <= size(kv_dtype=kv_dtype) / size() <= 0.53


def test_chunked_and_latent_layers_over_many_steps():
    layers = [ja.LayerSpec(1, 12, chunk=10), ja.LayerSpec(1, 12, v_dim=8, latent=True)]
    spec = ja.CacheSpec(
        layers, page_size=4, max_seq_len=64, max_seqs=1, max_step_tokens=4, dtype="float32"
    )
    cache, manager = ja.KVCache.create(spec), ja.CacheManager(spec)
    assert spec.pools[0].pages < 44 // 4
    q, k, v = normal(44, 2, 12), normal(44, 1, 12), normal(44, 1, 12)
    manager.add("a", range(44))
    for end in range(4, 45, 4):
        cache, meta = manager.prepare(cache, {"a": 4})
        new = slice(end - 4, end)
        got, cache = ja.attend(cache, meta, q[new], k[new], v[new], layer=0, return_lse=True)
        cache = ja.append(cache, meta, k[new], None, layer=1)
    conformance.compare(got, one_page(q[new], k, v), mask=ja.Causal(chunk=10))
    got, _ = ja.attend(cache, meta, q[new], None, None, layer=1, return_lse=True)
    conformance.compare(got, one_page(q[new], k, None), mask=ja.Causal(), v_dim=8)
    with pytest.raises(ValueError, match="Pass v=None"):
        ja.attend(cache, meta, q[new], k[new], v[new], layer=1)
    with pytest.raises(ValueError, match="window or a chunk"):
        ja.attend(cache, meta, q[new], k[new], v[new], layer=0, mask=ja.Causal(chunk=3))


def test_a_tree_rides_on_the_metadata_beside_a_prompt_and_a_shared_prefix():
    spec = ja.CacheSpec(
        [ja.LayerSpec(1, 8)], page_size=4, max_seq_len=64, max_seqs=4, dtype="float32"
    )
    cache, manager = ja.KVCache.create(spec), ja.CacheManager(spec)
    q, k, v = normal(32, 2, 8), normal(32, 1, 8), normal(32, 1, 8)
    manager.add("a", range(16))
    cache, meta = manager.prepare(cache, {"a": 16})
    cache = ja.append(cache, meta, k[:16], v[:16], layer=0)
    manager.fork("a", "b")
    manager.add("prompt", range(100, 108))
    cache, meta = manager.prepare(cache, {"a": 4, "b": 4, "prompt": 8})

    tree = ja.Tree.from_parents([[-1, 0, 0, 2], [-1, -1, 1, 2]])
    options = {"bias": ja.Alibi.standard(2), "soft_cap": 2.0}

    @jax.jit
    def step(cache, meta):
        meta = ja.with_options(cache, meta, mask=tree, cascade=True)
        meta = ja.plan(cache, meta, heads=2, **options)
        result, _ = ja.attend(
            cache, meta, q[16:], k[16:], v[16:], layer=0, return_lse=True, **options
        )
        return result, meta.positions

    (out, lse), positions = step(cache, meta)
    assert positions.tolist() == [16, 17, 17, 18, 16, 16, 17, 18, *range(8)]
    for rows, cached, mask in [
        (np.r_[:4], 16, ja.Tree(tree.visible[0])),
        (np.r_[4:8], 16, ja.Tree(tree.visible[1])),
        (np.r_[8:16], 0, ja.Causal()),
    ]:
        keys = np.r_[:cached, 16 + rows]
        given = one_page(q[16 + rows], k[keys], v[keys])
        conformance.compare((out[rows], lse[rows]), given, mask=mask, **options)


def test_spans_sinks_and_scales_in_a_padded_batch_under_a_mesh():
    layer = ja.LayerSpec(2, 8, k_scale=(0.1, 0.2))
    spec = ja.CacheSpec([layer], max_seq_len=16, dtype="float32", kv_dtype=FP8)
    q, k, v = (normal(2, 6, heads, 8) for heads in (4, 2, 2))
    valid = np.arange(6) >= np.array([[2], [0]])
    ids = np.int32([[1, 1, 0, 1, 1, 1], [1, 1, 2, 2, 0, 0]])
    options = {"sinks": normal(4), "bias": ja.RelativeBias(normal(4, 8), 16)}

    @jax.jit
    def step(cache):
        meta = ja.metadata(cache, jnp.zeros(2, "int32"), valid)
        meta = ja.with_options(cache, meta, mask=ja.ImageSpans(ids))
        return ja.attend(cache, meta, q, k, v, layer=0, return_lse=True, **options)[0]

    with jax.set_mesh(mesh_of((2, 2), ("data", "model"), (AxisType.Explicit,) * 2)):
        cache = ja.KVCache.create(spec, batch=2, head_axis="model", batch_axis="data")
        out, lse = map(np.asarray, step(cache))
    for row, real in enumerate(valid):
        given = one_page(q[row, real], k[row, real], v[row, real], ((0.1, 0.2), 1.0), FP8)
        mask = ja.ImageSpans(ids[row, real])
        conformance.compare((out[row, real], lse[row, real]), given, mask=mask, **options)


def test_a_reservation_keeps_its_options():
    spec = ja.CacheSpec([ja.LayerSpec(1, 8)], max_seq_len=16, max_seqs=1)
    manager = ja.CacheManager(spec)
    manager.add("a", [1])
    cache, meta = manager.reserve(ja.KVCache.create(spec), ["a"], 2)
    meta = ja.with_options(cache, meta, batch_invariant=True)
    assert ja.advance(meta).batch_invariant
    with pytest.raises(ValueError, match="Drop one of them"):
        ja.with_options(cache, meta, cascade=True)


def _decode_step(kv_dtype):
    spec = ja.CacheSpec([ja.LayerSpec(8, 128)] * 2, max_seq_len=16384, kv_dtype=kv_dtype)
    cache = jax.eval_shape(lambda: ja.KVCache.create(spec, batch=8))

    def step(cache, lens, x):
        meta = ja.metadata(cache, lens, jnp.ones((8, 1), bool))
        return ja.attend(cache, meta, x, x, x, layer=1)

    shapes = jax.ShapeDtypeStruct((8,), "int32"), jax.ShapeDtypeStruct((8, 1, 8, 128), "bfloat16")
    return step, (cache, *shapes), cache.planes[0]["key"].size


@old_xla_copies
@pytest.mark.parametrize("kv_dtype", [FP8, jnp.int8])
def test_8_bit_pools_are_not_copied(kv_dtype):
    step, shapes, size = _decode_step(kv_dtype)
    compiled = jax.jit(step, donate_argnums=0).lower(*shapes).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < size / 8


@needs_compiler
@pytest.mark.exhaustive
@pytest.mark.parametrize("kv_dtype", [FP8, jnp.int8])
def test_8_bit_pools_are_not_copied_on_an_h100(kv_dtype):
    step, shapes, size = _decode_step(kv_dtype)
    report = compile_for("h100", step, *shapes, donate_argnums=0)
    assert report.kernels and report.temp_bytes < size / 40  # Less than a plane of int8's scales.

"""A fixed batch, with no manager: alone, under a mesh, and with layers scanned."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jaxattn as ja
from jaxattn.testing import compile_for
from tests.support import (
    BACKENDS,
    able_to_run,
    assert_attends,
    fill_with_nan,
    needs_compiler,
    old_xla_copies,
)

pytestmark = pytest.mark.strict

B, PROMPT, STEPS = 4, 20, 3
WINDOWS = None, 6
SPEC = ja.CacheSpec(
    [ja.LayerSpec(2, 64, window=window) for window in WINDOWS], max_seq_len=64, max_seqs=B
)
LEFT_PADDED = np.arange(PROMPT)[None] >= np.array([[0], [17], [5], [PROMPT]])


def random_qkv(tokens, layers=2):
    rng = np.random.default_rng(0)
    return [rng.normal(size=(layers, B, tokens, h, 64)).astype(jnp.bfloat16) for h in (4, 2, 2)]


def step(cache, lens, valid, qkv, backend="auto"):
    meta = ja.plan(cache, ja.metadata(cache, lens, valid), heads=qkv[0].shape[3], backend=backend)

    def layer(cache, xs):
        result, cache = ja.attend(
            cache, meta, *xs[1], layer=xs[0], return_lse=True, backend=backend
        )
        return cache, result

    return lax.scan(layer, cache, (jnp.arange(len(qkv[0])), qkv))


def generate(qkv, valid, backend="auto", **placement):
    """Prefills, then decodes the rows that had a prompt. Results are `[layers, B, tokens, ...]`."""
    cache = fill_with_nan(ja.KVCache.create(SPEC, batch=len(valid), **placement))
    lens = jnp.sum(valid, axis=1, dtype=jnp.int32)
    cache, first = step(cache, lens * 0, valid, [x[:, :, :PROMPT] for x in qkv], backend)

    def decode(cache, xs):
        return step(cache, lens + xs[0], lens[:, None] > 0, [x[:, :, None] for x in xs[1]], backend)

    later = [jnp.moveaxis(x[:, :, PROMPT:], 2, 0) for x in qkv]
    _, rest = lax.scan(decode, cache, (jnp.arange(STEPS), later))
    return [
        jnp.concatenate([a, jnp.moveaxis(b[:, :, :, 0], 0, 2)], axis=2)
        for a, b in zip(first, rest, strict=True)
    ]


def assert_generated(result, qkv, valid):
    out, lse = map(np.asarray, result)
    valid = np.concatenate([valid, np.repeat(valid.any(axis=1)[:, None], STEPS, 1)], axis=1)
    assert (out[:, ~valid] == 0).all() and (lse[:, ~valid] == -np.inf).all()
    for layer, window in enumerate(WINDOWS):
        for row in np.flatnonzero(valid.any(axis=1)):
            got_out, got_lse, *dense = (x[layer, row, valid[row]] for x in (out, lse, *qkv))
            assert_attends((got_out, got_lse), *dense, window=window)


@pytest.mark.parametrize("backend", BACKENDS)
def test_left_padded_prefill_and_decode_in_one_jit(backend):
    qkv = random_qkv(PROMPT + STEPS)
    with able_to_run(backend):
        result = jax.jit(functools.partial(generate, backend=backend))(qkv, LEFT_PADDED)
        assert_generated(result, qkv, LEFT_PADDED)


def test_padding_may_lie_anywhere():
    qkv, valid = random_qkv(PROMPT + STEPS), LEFT_PADDED[:, ::-1].copy()
    valid[0, 3:9] = False
    assert_generated(jax.jit(generate)(qkv, valid), qkv, valid)


SPLIT = {"head_axis": "model", "batch_axis": "data"}


@pytest.mark.parametrize(
    ("axis_type", "placement", "backend"),
    [
        (AxisType.Explicit, {}, "xla"),
        (AxisType.Explicit, SPLIT, "xla"),
        (AxisType.Explicit, SPLIT, "mosaic"),
        (AxisType.Auto, SPLIT, "xla"),
        (AxisType.Manual, {}, "xla"),
    ],
)
@pytest.mark.exhaustive
def test_under_a_mesh(axis_type, placement, backend):
    devices = jax.devices()[:4]
    shape = (2, 2) if len(devices) == 4 else (1, 1)
    types = (AxisType.Explicit if axis_type == AxisType.Manual else axis_type,) * 2
    qkv, rows, heads = random_qkv(PROMPT + STEPS), P("data"), P(None, "data", None, "model")
    run = functools.partial(generate, backend=backend, **placement)
    with jax.set_mesh(jax.make_mesh(shape, ("data", "model"), types)), able_to_run(backend):
        if axis_type == AxisType.Manual:
            heads = P(None, "data")
            run = jax.shard_map(run, in_specs=(heads, rows), out_specs=heads, check_vma=False)
        result = jax.jit(run)(jax.device_put(qkv, heads), jax.device_put(LEFT_PADDED, rows))
        assert_generated(result, qkv, LEFT_PADDED)
    if axis_type == AxisType.Explicit:
        assert result[0].sharding.is_equivalent_to(
            jax.NamedSharding(result[0].sharding.mesh, heads), 5
        )


@pytest.mark.parametrize("in_context", [True, False])
def test_eager_calls_under_a_mesh(in_context):
    mesh = jax.make_mesh((min(jax.device_count(), 2),), ("model",), (AxisType.Explicit,))
    dense = [x[0] for x in random_qkv(5)]
    with jax.set_mesh(mesh) if in_context else contextlib.nullcontext():
        cache = ja.KVCache.create(SPEC, batch=B, mesh=mesh, head_axis="model")
        meta = ja.metadata(cache, np.zeros(B, int), np.ones((B, 5), bool))
        qkv = jax.device_put(dense, jax.NamedSharding(mesh, P(None, None, "model")))
        result, cache = ja.attend(cache, meta, *qkv, layer=0, return_lse=True)
    assert cache.planes[0]["key"].addressable_shards[0].data.shape[1] == 2 // mesh.size
    assert_attends([np.asarray(x)[1] for x in result], *(x[1] for x in dense))


def test_positions_and_last_rows():
    cache = ja.KVCache.create(SPEC, batch=B)
    valid = np.array([[0, 1, 1], [1, 1, 0], [0, 0, 0], [1, 1, 1]], bool)
    meta = ja.metadata(cache, np.int32([0, 7, 3, 1]), valid)
    assert meta.positions.tolist() == [[0, 0, 1], [7, 8, 0], [0, 0, 0], [1, 2, 3]]
    assert np.asarray(meta.last_rows)[[0, 1, 3]].tolist() == [2, 4, 11]


def test_a_window_layer_reuses_a_ring_of_pages():
    layers = [ja.LayerSpec(2, 64, window=20)]
    spec = ja.CacheSpec(layers, max_seq_len=4096, max_seqs=B, max_step_tokens=13)
    cache, qkv = fill_with_nan(ja.KVCache.create(spec, batch=B)), random_qkv(130, layers=1)
    assert len(cache.planes[0]["key"]) == B * 4
    for done in range(0, 130, 13):
        chunk = [x[:, :, done : done + 13] for x in qkv]
        cache, result = jax.jit(step)(cache, np.full(B, done), np.ones((B, 13), bool), chunk)
        seen = (x[0, 2, : done + 13] for x in qkv[1:])
        assert_attends([np.asarray(x)[0, 2] for x in result], chunk[0][0, 2], *seen, window=20)
    with pytest.raises(ValueError, match="max_step_tokens=13"):
        ja.metadata(cache, np.zeros(B, int), np.ones((B, 14), bool))


def test_a_row_past_max_seq_len_is_an_error_or_inside_jit_nan():
    cache, lens, valid = ja.KVCache.create(SPEC, batch=B), np.r_[0, 63, 0, 0], np.ones((B, 2), bool)
    with pytest.raises(ValueError, match="row 1 to 65 tokens, past max_seq_len=64"):
        ja.metadata(cache, lens, valid)
    cache, (out, _) = jax.jit(step)(cache, lens, valid, random_qkv(2))
    nan = np.isnan(np.asarray(out, np.float32))
    assert nan[:, 1].all() and not nan[:, [0, 2, 3]].any()
    assert not np.asarray(cache.planes[0]["key"][4:8], np.float32).any()


@old_xla_copies
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_donated_cache_in_a_scan_is_never_copied(dtype):
    def temporaries(max_seq_len):
        spec = ja.CacheSpec(SPEC.layers, max_seq_len=max_seq_len, dtype=dtype)
        cache = jax.eval_shape(lambda: ja.KVCache.create(spec, batch=B))
        args = (
            cache,
            np.zeros(B, int),
            np.ones((B, 1), bool),
            [x.astype(dtype) for x in random_qkv(1)],
        )
        run = jax.jit(functools.partial(step, backend="xla"), donate_argnums=0)
        return run.lower(*args).compile().memory_analysis().temp_size_in_bytes

    assert temporaries(2**20) < temporaries(2**12) + 2**21  # The larger pool takes gigabytes.


@needs_compiler
@pytest.mark.exhaustive
def test_switching_between_pools_copies_neither_on_an_h100():
    layers = [ja.LayerSpec(2, 64, window=window) for window in (None, 2**19)]
    spec = ja.CacheSpec(layers, max_seq_len=2**20)
    cache = jax.eval_shape(lambda: ja.KVCache.create(spec, batch=B))
    args = cache, np.zeros(B, np.int32), np.ones((B, 1), bool), random_qkv(1)
    report = compile_for("h100", step, *args, donate_argnums=0)
    planes = [x.size * x.dtype.itemsize for x in jax.tree.leaves(cache.planes)]
    assert [kernel.name for kernel in report.kernels].count("paged_decode") == 2
    assert report.temp_bytes < min(planes) / 20 and report.alias_bytes >= sum(planes)


@pytest.mark.parametrize(("width", "hidden"), [(16, True), (1, False)])
def test_a_constant_mask_is_hidden_from_constant_folding_except_in_decode(width, hidden):
    def describe(cache):
        return ja.metadata(cache, jnp.zeros(B, int), jnp.ones((B, width), bool))

    spec = ja.CacheSpec([ja.LayerSpec(1, 8)], max_seq_len=16, max_seqs=B)
    lowered = jax.jit(describe).lower(jax.eval_shape(lambda: ja.KVCache.create(spec, batch=B)))
    assert ("optimization_barrier" in lowered.as_text()) == hidden

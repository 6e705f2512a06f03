"""`attend` with no cache: its gradients, and that it gives what a cache gives."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxattn as ja
from tests.gradients.dense import assert_close, documents, plain_attention, pull, randoms
from tests.support import EXHAUSTIVE, able_to_run

pytestmark = pytest.mark.strict
B, T = 3, 300
LAYERS = [ja.LayerSpec(2, 64), ja.LayerSpec(2, 64, window=140), ja.LayerSpec(2, 64, chunk=50)]
SPEC = ja.CacheSpec(LAYERS, max_seq_len=T, max_seqs=8, max_step_tokens=512)
VALID = np.arange(T) >= np.array([[0], [37], [T]])
VALID[0, 100:103] = VALID[1, -5:] = False
IDS = np.int32(np.searchsorted([90, 91, 101, 260], np.arange(T), "right") % 2 + np.zeros((B, 1)))
BACKENDS = ["xla", pytest.param("mosaic", marks=EXHAUSTIVE)]


def arrays(dtype="bfloat16"):
    *qkv, d_out = randoms(dtype, (B, T, 4, 64), *[(B, T, 2, 64)] * 2, (B, T, 4, 64))
    for x in qkv:
        x[~VALID] = np.nan
    return qkv, d_out


def by_layer(ids):
    """What each of `LAYERS` lets a token see."""
    same, ahead = documents(VALID, ids)
    causal = same & (ahead <= 0)
    position = causal.sum(axis=3, keepdims=True) - 1
    return causal, causal & (ahead > -140), causal & (-ahead <= position % 50)


@pytest.mark.parametrize(
    ("backend", "ids", "invariant"),
    [
        ("xla", IDS, False),
        pytest.param("xla", IDS, True, marks=EXHAUSTIVE),
        pytest.param("xla", None, False, marks=EXHAUSTIVE),
        pytest.param("mosaic", IDS, False, marks=EXHAUSTIVE),
    ],
)
def test_a_scan_over_layers_with_windows(backend, ids, invariant):
    qkv, d_out = arrays()
    sinks = np.float32([0, 1, 2, 3])

    def ours(q, k, v):
        meta = ja.with_options(None, ja.uncached(SPEC, VALID, ids), batch_invariant=invariant)
        meta = ja.plan(None, meta, heads=4)
        options = {"soft_cap": 4.0, "sinks": sinks, "backend": backend}
        return lax.map(
            lambda i: ja.attend(None, meta, q, k, v, layer=i, **options)[0], jnp.arange(3)
        )

    def plain(*qkv):
        attend = functools.partial(plain_attention, *qkv, soft_cap=4.0, sinks=sinks)
        return jnp.stack([attend(visible=visible) for visible in by_layer(ids)])

    with able_to_run(backend):
        got = pull(ours, qkv, d_outs := np.stack([d_out] * 3))
    assert_close(got, plain, qkv, d_outs)
    assert not any(gradient[~VALID].any() for gradient in got[1:])


def test_positions_start_again_with_each_document():
    valid, ids = np.array([[0, 1, 1, 0, 1, 1, 1, 1]], bool), np.int32([[5, 5, 5, 9, 5, 7, 7, 5]])
    meta = ja.uncached(SPEC, valid, ids)
    assert meta.positions.tolist() == [[0, 0, 1, 0, 2, 0, 1, 0]] and meta.uncached


def through_a_cache(spec, q, k, v, **options):
    """One document: two chunks of prefill, and then decode."""
    cache, manager, outs = ja.KVCache.create(spec), ja.CacheManager(spec), []
    manager.add("a", [0] * len(q))
    for rows in np.split(np.arange(len(q)), [len(q) // 3, len(q) - 2, len(q) - 1]):
        cache, meta = manager.prepare(cache, {"a": len(rows)}, pad_to=256 * (len(rows) > 1))
        own = (meta.pad(x[rows]) for x in (q, k, v))
        out, cache = ja.attend(cache, meta, *own, batch_invariant=True, **options)
        outs.append(np.asarray(out)[: len(rows)])
    return np.concatenate(outs)


@pytest.mark.optimised
@pytest.mark.parametrize(
    ("backend", "changes", "layer"),
    [
        ("xla", {}, 1),
        pytest.param("xla", {"dtype": "float32", "page_size": 24}, 0, marks=EXHAUSTIVE),
        pytest.param("xla", {"kv_dtype": "int8"}, 2, marks=EXHAUSTIVE),
        pytest.param("xla", {"kv_dtype": "float4_e2m1fn"}, 1, marks=EXHAUSTIVE),
        pytest.param("mosaic", {}, 1, marks=EXHAUSTIVE),
        pytest.param(
            "mosaic",
            {"kv_dtype": "float8_e4m3fn", "layers": [ja.LayerSpec(2, 64, k_scale=(0.3, 2.0))]},
            0,
            marks=EXHAUSTIVE,
        ),
    ],
    ids=str,
)
def test_training_sees_the_bits_that_sampling_saw(backend, changes, layer):
    spec = dataclasses.replace(SPEC, **changes)
    qkv, d_out = arrays(spec.dtype)
    meta = ja.uncached(spec, VALID, IDS)
    options = {"layer": layer, "backend": backend}
    with able_to_run(backend):
        out, *gradients = pull(
            lambda *x: ja.attend(None, meta, *x, batch_invariant=True, **options)[0], qkv, d_out
        )
        for row, tokens in (0, np.arange(103, 260)), (1, np.arange(37, 90)):
            cached = through_a_cache(spec, *(x[row, tokens] for x in qkv), **options)
            assert out[row, tokens].tobytes() == cached.tobytes()
    assert all(np.isfinite(x.astype(float)).all() and x.any() for x in gradients)


@pytest.mark.exhaustive
def test_the_gradient_passes_straight_through_8_bit_storage():
    spec = dataclasses.replace(SPEC, kv_dtype="int8", dtype="float32")
    qkv, d_out = arrays("float32")

    def stored(x):
        step = abs(x).max(axis=3, keepdims=True) * np.float32(1 / 127)
        return np.round(x / step) * step

    got = pull(lambda *x: ja.attend(None, ja.uncached(spec, VALID), *x, layer=0)[0], qkv, d_out)
    plain = functools.partial(plain_attention, visible=by_layer(None)[0])
    assert_close(got, plain, (qkv[0], *map(stored, qkv[1:])), d_out)


@pytest.mark.exhaustive
def test_streaming_has_a_gradient():
    sparse = ja.sparse.StreamingConfig(sink_tokens=4, window_size=30)
    (qkv, d_out), meta = arrays(), ja.uncached(dataclasses.replace(SPEC, sparse=sparse), VALID, IDS)
    causal, ahead = by_layer(IDS)[0], documents(VALID, IDS)[1]
    visible = causal & ((ahead > -30) | (causal.cumsum(axis=3) <= 4))
    got = pull(lambda *x: ja.attend(None, meta, *x, layer=0)[0], qkv, d_out)
    assert_close(got, functools.partial(plain_attention, visible=visible), qkv, d_out)


@pytest.mark.exhaustive
def test_a_latent_layer_and_image_spans_in_a_row_past_max_seq_len():
    layer = ja.LayerSpec(2, 64, window=200, v_dim=48, latent=True)
    spec, ((q, k, _), d_out) = ja.CacheSpec([layer], max_seq_len=64), arrays()
    spans = np.int32(np.arange(T) // 20 % 2 + np.zeros((B, 1)))
    (same, ahead), block = documents(VALID, IDS), np.arange(T) // 20
    together = (block[:, None] == block) & (block % 2 == 1)
    visible = same & ((ahead <= 0) | together) & (ahead > -200)

    def ours(q, k):
        meta = ja.uncached(spec, VALID, IDS)
        return ja.attend(None, meta, q, k, None, layer=0, mask=ja.ImageSpans(spans))[0]

    got = pull(ours, (q, k), d_out[..., :48])
    assert_close(
        got,
        lambda q, k: plain_attention(q, k, k[..., :48], visible=visible),
        (q, k),
        d_out[..., :48],
    )


@pytest.mark.exhaustive
def test_with_64_bit_types():
    qkv, d_out = arrays()
    with jax.enable_x64():
        meta = ja.uncached(SPEC, VALID, IDS.astype(np.int64))
        got = pull(lambda *x: ja.attend(None, meta, *x, layer=2)[0], qkv, d_out)
    assert_close(got, functools.partial(plain_attention, visible=by_layer(IDS)[2]), qkv, d_out)


def test_mistakes():
    (q, k, v), _ = arrays()
    meta, cache = ja.uncached(SPEC, VALID), ja.KVCache.create(SPEC, batch=B)
    few, packed = ja.uncached(SPEC, VALID, IDS, max_segments=4), ja.uncached(SPEC, VALID, IDS)
    rocket = dataclasses.replace(SPEC, sparse=ja.sparse.RocketConfig())
    fixed = ja.metadata(cache, [0] * B, VALID)
    attend = functools.partial(ja.attend, None, layer=0)
    for error, message, call in [
        (TypeError, "valid must be bool", lambda: ja.uncached(SPEC, IDS)),
        (ValueError, "that of valid", lambda: ja.uncached(SPEC, VALID, IDS[:2])),
        (TypeError, "must be a ja.CacheSpec", lambda: ja.uncached(cache, VALID)),
        (TypeError, "a meta from ja.uncached", lambda: attend(fixed, q, k, v)),
        (ValueError, "Pass cache=None", lambda: ja.attend(cache, meta, q, k, v, layer=0)),
        (ValueError, "nothing to read", lambda: attend(meta, q, None, None)),
        (ValueError, "LayerSpec's sizes", lambda: attend(meta, q, q, q)),
        (ValueError, "meta's tokens", lambda: attend(meta, q[:2], k[:2], v[:2])),
        (ValueError, "extra is for a cache", lambda: attend(meta, q, k, v, extra={"a": k})),
        (ValueError, "cascade", lambda: attend(meta, q, k, v, cascade=True)),
        (ValueError, "segment_ids", lambda: attend(packed, q, k, v, mask=ja.Tree([[True]]))),
        (ValueError, "Row 0 has 5 documents", lambda: attend(few, q, k, v, batch_invariant=True)),
        (ja.Unsupported, "RocketParams", lambda: attend(ja.uncached(rocket, VALID), q, k, v)),
        (
            ValueError,
            "mesh's axes",
            lambda: attend(ja.uncached(SPEC, VALID, head_axis="x"), q, k, v),
        ),
    ]:
        with pytest.raises(error, match=message):
            call()


@pytest.mark.exhaustive
def test_inside_jit_a_mistake_gives_nan():
    (q, k, v), _ = arrays()

    @jax.jit
    def attend(ids, layer):
        meta = ja.uncached(SPEC, VALID, ids, max_segments=2)
        return ja.attend(None, meta, q, k, v, layer=layer, batch_invariant=True)[0]

    out = np.asarray(attend(IDS * np.int32([[1], [0], [0]]), 0), float)
    assert np.isnan(out[0, VALID[0]]).all() and not np.isnan(out[1:]).any()
    assert np.isnan(np.asarray(attend(0 * IDS, 3), float)).all()

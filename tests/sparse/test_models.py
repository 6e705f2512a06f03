"""Sparse configs in whole layers and models, and a user's own algorithm."""

import pathlib
import runpy

import jax
import numpy as np
import pytest
from flax import nnx

import jaxattn as ja
from jaxattn.models import T5, T5Config
from jaxattn.sparse import RocketConfig, SkipSoftmaxConfig, StreamingConfig, _config

SIZES = {"vocab_size": 32, "features": 16, "mlp_features": 16, "heads": 2, "head_dim": 8}
TOKENS = np.random.default_rng(0).integers(0, 32, (1, 12))


@pytest.fixture(scope="module")
def t5():
    config = T5Config(**SIZES, encoder_layers=1, decoder_layers=1)
    shapes, rng = nnx.eval_shape(lambda: T5(config, rngs=nnx.Rngs(0))), np.random.default_rng(0)
    return jax.tree.map(lambda x: rng.normal(0, 0.5, x.shape).astype(x.dtype), shapes)


def spec_for(model, sparse):
    sizes = {"page_size": 4, "max_seq_len": 16, "max_encoder_len": 12, "dtype": "float32"}
    return ja.CacheSpec(model.config.layer_specs, **sizes, sparse=sparse)


def translate(model, sparse):
    @jax.jit
    def run(model):
        cache = ja.KVCache.create(spec_for(model, sparse), batch=1)
        encoder = ja.encoder_metadata(cache, TOKENS >= 0)
        cache = model.encode(TOKENS, cache, encoder)
        meta = ja.metadata(cache, [0], TOKENS >= 0, encoder_lens=encoder.encoder_lens)
        return model(TOKENS, cache, meta)[0][0]

    return run(model)


def test_t5_is_sparse_only_where_the_algorithm_applies(t5, monkeypatch):
    dense, given, ragged_attention = translate(t5, None), [], ja.ragged_attention

    def spy(*args, **options):
        given.append(options["sparse"])
        return ragged_attention(*args, **options)

    # The first six tokens see all they saw before, unless the encoder or a cross layer is sparse.
    streaming = translate(t5, StreamingConfig(sink_tokens=2, window_size=4))
    np.testing.assert_allclose(streaming[:6], dense[:6], atol=1e-5)
    assert np.abs(streaming[6:] - dense[6:]).max(axis=1).min() > 1e-4

    monkeypatch.setattr(ja, "ragged_attention", spy)
    config = SkipSoftmaxConfig(threshold_scale_factor=1e-6)
    np.testing.assert_allclose(translate(t5, config), dense, atol=1e-5)
    assert given == [config.lower()]
    stacks = spec_for(t5, config).stacks
    assert {stack.cross: stack.sparse for stack in stacks} == {False: config.lower(), True: None}


def test_t5_refuses_what_cannot_take_its_bias(t5):
    cache = ja.KVCache.create(spec_for(t5, RocketConfig(window_size=2, prompt_budget=16)), batch=1)
    with pytest.raises(ja.Unsupported, match="T5's relative bias"):
        t5.encode(TOKENS, cache, ja.encoder_metadata(cache, TOKENS >= 0))


def test_the_example_reads_the_pages_that_it_names(monkeypatch):
    monkeypatch.setattr(_config, "_REGISTERED", {})
    path = pathlib.Path(__file__).parents[2] / "examples/sparse_custom.py"
    assert len(path.read_text().splitlines()) < 50
    names = runpy.run_path(str(path))
    q, k, v, out = (np.asarray(names[name], float) for name in ("q", "k", "v", "out"))
    keys = np.r_[0:16, 64:80, 96:121]
    weights = jax.nn.softmax(np.einsum("hd,khd->hk", q[120], k[keys]) / 8)
    np.testing.assert_allclose(out[0], np.einsum("hk,khd->hd", weights, v[keys]), atol=0.01)

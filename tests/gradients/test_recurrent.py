"""The recurrent functions with no cache."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxattn as ja
from tests.gradients.dense import pull, randoms
from tests.recurrent import toy

pytestmark = pytest.mark.strict
B, T = 2, 150
SPEC = toy.spec_of(("delta", "mamba"))
VALID = np.arange(T) >= np.array([[0], [70]])
VALID[0, 30:33] = False
IDS = np.int32(np.searchsorted([64, 65, 120], np.arange(T), "right") + np.zeros((B, 1)))


def run(layer, backend, x):
    return toy.mix(None, ja.uncached(SPEC, VALID, IDS), x, SPEC.layers[layer], layer, backend)[0]


def cold(layer, x):
    out = np.zeros(x.shape)
    for row, document in np.ndindex(B, 4):
        if (own := VALID[row] & (IDS[row] == document)).any():
            out[row, own] = toy.cold(SPEC.layers[layer], x[row, own])
    return out


@pytest.mark.parametrize("backend", ["xla", "reference"])
@pytest.mark.parametrize("layer", [0, 1])
def test_packed_documents_against_float64(layer, backend):
    x, d_out, step = randoms("float32", *[(B, T, toy.HEADS, toy.DIM)] * 3)
    x = np.tanh(x)
    out, gradient = pull(lambda x: run(layer, backend, x), (x,), d_out)
    np.testing.assert_allclose(out, cold(layer, x), atol=1e-5)
    ahead, behind = (cold(layer, x.astype(float) + 1e-5 * sign * step) for sign in (1, -1))
    wanted = ((ahead - behind) * d_out).sum() / 2e-5
    np.testing.assert_allclose((gradient * step).sum(dtype=float), wanted, rtol=1e-4)
    assert not gradient[~VALID].any()


def test_every_argument_has_its_gradient_whatever_the_padding_holds():
    sizes = (toy.HEADS, toy.DIM), (toy.HEADS,), (2, toy.DIM), (2, toy.DIM)
    by_row = randoms("float32", *((B, T, *size) for size in sizes))
    shared = randoms("float32", (toy.HEADS,), (toy.HEADS,), (3, toy.WIDTH), (toy.WIDTH,))
    d_out, meta = by_row[0].copy(), ja.uncached(SPEC, VALID, IDS)
    by_row[1] = abs(by_row[1]) * np.float32(np.where(np.arange(T) == 9, 1e4, 0.1))[None, :, None]
    for x in by_row:
        x[~VALID] = np.nan

    def gradients(backend):
        def both(x, dt, b, c, a, d, weight, bias):
            flat = x.reshape(B, T, -1)
            y, _ = ja.causal_conv(None, meta, flat, weight, bias, layer=0, backend=backend)
            y, options = y.reshape(x.shape), {"layer": 1, "backend": backend}
            out, cache = ja.mamba2(None, meta, y, dt, -jnp.exp(a), b, c, d=d, **options)
            assert cache is None
            gate = jnp.tanh(jnp.where(VALID[..., None], dt, 0))
            return (
                out
                + ja.gated_delta_rule(None, meta, c, b / 3, y, -dt, gate, scale=d[0], **options)[0]
            )

        return pull(both, (*by_row, *shared), d_out)

    for got, want in zip(gradients("xla"), gradients("reference"), strict=True):
        assert want.any() and np.isfinite(want).all()
        np.testing.assert_allclose(got, want, atol=2e-5 * abs(want).max())


def test_a_state_of_ones_own_starts_at_zero_and_is_not_kept():
    meta = ja.uncached(toy.spec_of(("custom",)), VALID)
    state = ja.read_state(None, meta, layer=0)
    np.testing.assert_array_equal(state, np.zeros((B, toy.HEADS, toy.DIM), np.float32), strict=True)
    assert ja.write_state(None, meta, state, layer=0) is None


def test_mistakes():
    x, meta = np.ones((B, T, toy.WIDTH), np.float32), ja.uncached(SPEC, VALID)
    with pytest.raises(ja.Unsupported, match="'mosaic' cannot run causal_conv with no cache"):
        ja.causal_conv(None, meta, x, toy.WEIGHT, layer=0, backend="mosaic")
    with pytest.raises(ValueError, match="but the layer has conv"):
        ja.causal_conv(None, meta, x, toy.WEIGHT[:2], layer=0)
    traced = jax.jit(lambda layer: ja.causal_conv(None, meta, x, toy.WEIGHT, layer=layer)[0])
    assert np.isnan(traced(1)).all()

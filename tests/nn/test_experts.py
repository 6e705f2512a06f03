"""Experts give what a loop over them gives, at the cost of those that are chosen."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from jaxattn import testing
from jaxattn.nn import Experts
from jaxattn.nn._experts import by_row, in_tiles
from tests.support import needs_compiler

pytestmark = pytest.mark.strict


@pytest.mark.parametrize(
    "sizes",
    [(0, 1, 0, 0, 2, 0), (0, 0, 23), (23, 0, 0), (1, 1, 21), (8, 8, 8), (7,), (9, 0, 1, 5, 9, 1)],
    ids=str,
)
def test_both_forms_give_lax_ragged_dot(sizes):
    rng = np.random.default_rng(0)
    rows = rng.standard_normal((sum(sizes), 4), np.float32)
    arrays = rows, rng.standard_normal((len(sizes), 4, 3), np.float32), np.int32(sizes)
    expected = jax.lax.ragged_dot(*arrays, precision="highest")
    for form in by_row, in_tiles:
        np.testing.assert_allclose(jax.jit(form)(*arrays), expected, atol=1e-5)


def test_each_token_gets_its_own_experts_and_no_other_tokens_nan():
    rng, layer = np.random.default_rng(0), Experts(8, count=5, width=6, rngs=nnx.Rngs(0))
    x, weights = rng.standard_normal((2, 7, 8), np.float32), rng.random((2, 7, 2), np.float32)
    chosen = rng.integers(0, 5, (2, 7, 2), np.int32)
    first, second = (np.asarray(w[...])[chosen] for w in (layer.gate_up_proj, layer.down_proj))
    gate, up = np.split(np.einsum("btf,btkfw->btkw", x, first), 2, axis=-1)
    expected = np.einsum("btkw,btkwf,btk->btf", gate / (1 + np.exp(-gate)) * up, second, weights)
    x[0, 1], chosen[1, 2, 0], chosen[1, 3, 1] = np.nan, 5, -1
    expected[0, 1] = expected[1, 2:4] = np.nan
    np.testing.assert_allclose(
        jax.jit(Experts.__call__)(layer, x, chosen, weights), expected, atol=1e-5
    )
    with pytest.raises(ValueError, match="a row for each token"):
        layer(x, chosen[0], weights[0])


def shapes(count, tokens, features, width, top_k, dtype):
    layer = nnx.eval_shape(
        lambda: Experts(features, count=count, width=width, dtype=dtype, rngs=nnx.Rngs(0))
    )
    chosen, weights = (jax.ShapeDtypeStruct((tokens, top_k), kind) for kind in (jnp.int32, dtype))
    return layer, jax.ShapeDtypeStruct((tokens, features), dtype), chosen, weights


@pytest.mark.parametrize("tokens", [1, 512])
def test_arithmetic_follows_the_experts_chosen(tokens):
    def flops(function, *arrays):
        return jax.jit(function).lower(*arrays).compile().cost_analysis()["flops"]

    needed = 2 * tokens * 2 * 3 * 256 * 256
    layer, x, *choice = shapes(64, tokens, 256, 256, 2, jnp.float32)
    assert needed <= flops(Experts.__call__, layer, x, *choice) <= 2.1 * needed
    if jax.default_backend() == "cpu":  # If this ever fails, `lax.ragged_dot` alone will do.
        arrays = x, layer.down_proj.get_value(), jax.ShapeDtypeStruct((64,), jnp.int32)
        assert flops(jax.lax.ragged_dot, *arrays) >= 64 * 2 * tokens * 256 * 256


@needs_compiler
@pytest.mark.exhaustive
@pytest.mark.parametrize(("tokens", "share"), [(1, 0.001), (32, 0.25), (2048, 2)])
def test_an_h100_runs_them_in_one_graph(tokens, share):
    """At Qwen3-30B-A3B's sizes. `share` bounds the temporaries, as a part of the weights."""
    arrays = shapes(128, tokens, 2048, 768, 8, jnp.bfloat16)
    report = testing.compile_for("h100", Experts.__call__, *arrays)
    assert "kWhile" not in report.thunks and "kConditional" not in report.thunks
    assert report.temp_bytes <= share * 128 * 3 * 2048 * 768 * 2

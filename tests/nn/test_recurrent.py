"""The recurrent layers by themselves. The families' tests compare them with transformers."""

import functools

import jax
import numpy as np
import pytest
from flax import nnx

from jaxattn.nn import GatedDeltaNet, Mamba2, ShortConv
from tests.models.stepping import LENGTHS, spec_for, through_fixed_batch, through_manager

SIZES = {"heads": 4, "groups": 2, "k_dim": 8, "v_dim": 6, "conv_width": 3}


@pytest.mark.strict
@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("kind", "sizes"), [(GatedDeltaNet, SIZES), (Mamba2, SIZES), (ShortConv, {})]
)
def test_chunks_through_the_manager_equal_a_padded_batch(kind, sizes):
    layer = kind(16, **sizes, rngs=nnx.Rngs(0))
    spec = spec_for([layer.layer_spec])
    sequences = [np.random.default_rng(n).standard_normal((n, 16), np.float32) for n in LENGTHS]
    chunked = through_manager(jax.jit(functools.partial(layer, layer=0)), spec, sequences)
    by_token = functools.partial(layer, layer=0, backend="reference")
    assert np.abs(chunked).mean() > 0.05
    np.testing.assert_allclose(chunked, through_fixed_batch(by_token, spec, sequences), atol=1e-4)


@pytest.mark.parametrize("kind", [GatedDeltaNet, Mamba2])
def test_heads_must_share_groups_evenly(kind):
    with pytest.raises(ValueError, match="heads=4 must be a multiple of groups=3"):
        kind(16, **SIZES | {"groups": 3}, rngs=nnx.Rngs(0))

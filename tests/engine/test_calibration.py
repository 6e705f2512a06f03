"""Scales from sample prompts."""

import dataclasses

import numpy as np
import pytest

from jaxattn import engine
from tests.engine import toy


def model(gain=1.0):
    weights = toy.weights()
    for table in weights["token"], weights["position"]:
        table[:, 1] *= gain
    return engine.Model(toy.apply, weights, toy.VOCAB)


def test_the_scales_are_those_of_the_prompts_keys_and_values():
    loud, prompts = model(1000), toy.prompts(21, 3)  # The keys would saturate at a scale of 1.
    given = toy.spec(kv_dtype="float8_e4m3fn")
    spec = engine.calibrate(loud, given, prompts, headroom=1.5)
    tables = loud.weights
    x = np.concatenate([tables["token"][ids] + tables["position"][: len(ids)] for ids in prompts])
    want = np.abs(x).max(axis=(0, 2))[1:] * 1.5 / 448
    np.testing.assert_allclose(spec.layers[0].scales()[:, 0], want, rtol=1e-5)
    assert dataclasses.replace(spec, layers=given.layers) == given
    assert engine.calibrate(loud, spec, prompts, headroom=1.5) == spec


@pytest.mark.parametrize(
    ("kv_dtype", "prompts", "message"),
    [
        ("float8_e4m3fn", [], "one or more lists"),
        ("float8_e4m3fn", ["text"], "lists of token ids"),
        ("float8_e4m3fn", [1, 2], "lists of token ids"),
        ("float8_e4m3fn", [[toy.VOCAB]], "ids from 0 to 31"),
        (None, [[1]], "no scales to calibrate"),
    ],
)
def test_bad_input(kv_dtype, prompts, message):
    with pytest.raises(ValueError, match=message):
        engine.calibrate(model(), toy.spec(kv_dtype=kv_dtype), prompts)

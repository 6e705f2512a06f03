"""examples/disaggregated.py, against a model with no cache."""

import pathlib
import runpy

import jax
import numpy as np
import pytest

EXAMPLES = pathlib.Path(__file__).parents[2] / "examples"


@pytest.mark.exhaustive
def test_the_tokens_are_those_of_a_model_with_no_cache(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    before = jax.config.jax_default_matmul_precision
    try:
        names = runpy.run_path(str(EXAMPLES / "disaggregated.py"), run_name="__main__")
        uncached = runpy.run_path(str(EXAMPLES / "toy_model.py"))["uncached"]
        best = uncached(np.array([[*names["PROMPT"], *names["generated"]]]))[0].argmax(axis=1)
    finally:
        jax.config.update("jax_default_matmul_precision", before)
    np.testing.assert_array_equal(names["generated"], best[-17:-1])
    assert names["computed"] == 1 and len(set(names["generated"].tolist())) > 1

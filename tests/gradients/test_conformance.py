"""Every backend's backward pass, against float64."""

import dataclasses

import jax.numpy as jnp
import pytest

import jaxattn as ja
from jaxattn.testing.conformance import gradients
from tests.support import BACKENDS, EXHAUSTIVE, MATRIX, able_to_run

pytestmark = pytest.mark.strict
EVERYTHING = gradients.CASES[-2:]


def cases():
    """A case's backends run one after another, and share what is expected of them."""
    for index, case in enumerate(gradients.CASES):
        for backend in BACKENDS:
            marks = EXHAUSTIVE
            if case is gradients.RAGGED or (case in EVERYTHING and backend == "xla"):
                marks = ()
            elif case not in EVERYTHING:  # The kernels and xla take these by turns.
                marks = EXHAUSTIVE if backend == ("mosaic", "xla")[index % 2] else MATRIX
            yield pytest.param(case, backend, "bfloat16", marks=marks, id=f"{case}-{backend}")
        marks = EXHAUSTIVE if index % 4 == 0 else MATRIX
        yield pytest.param(case, "xla", "float32", marks=marks, id=f"{case}-float32")


@pytest.mark.parametrize(("case", "backend", "dtype"), list(cases()))
def test_case(case, backend, dtype):
    with able_to_run(backend):
        gradients.check(case, backend=backend, dtype=dtype)


class Careless(type(ja.backends.get("xla"))):
    def __init__(self, spoil):
        self.spoil = spoil

    def backward(self, problem, operands, wanted):
        return super().backward(problem, self.spoil(operands), wanted)


def _one_key_short(x):
    sight = x.packing.sight
    return x._replace(packing=x.packing._replace(sight=sight.within(0, sight.stop - 1)))


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "spoil",
    [
        _one_key_short,
        lambda x: x._replace(d_lse=jnp.zeros_like(x.d_lse)),
        lambda x: x._replace(d_out=x.d_out * 1.03),
        lambda x: x._replace(packing=x.packing._replace(k_rows=None)),
    ],
)
def test_the_check_can_fail(spoil):
    ja.backends.register("careless", Careless(spoil))
    try:
        with pytest.raises(AssertionError, match=r"off by|Padding"):
            gradients.check(dataclasses.replace(gradients.RAGGED), backend="careless")
    finally:
        ja.backends.unregister("careless")

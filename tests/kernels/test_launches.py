"""What a layer costs beside its main loops, on an H100."""

import pytest

from bench.launches import STEPS, layer_cost
from tests.support import MATRIX, needs_compiler

pytestmark = [needs_compiler, pytest.mark.exhaustive]


@pytest.mark.parametrize(
    ("name", "launches", "megabytes"),
    [
        ("decode", 3, 0.3),
        ("mixed", 4, 5),
        pytest.param("mixed, MLA", 4, 100, marks=MATRIX),
        pytest.param("decode, RocketKV", 12, 32, marks=MATRIX),
        ("decode, DSA", 12, 128),
    ],
)
def test_a_layer_stays_within_its_budget(name, launches, megabytes):
    cost = layer_cost(STEPS[name])
    assert 3 <= cost.launches <= launches and 0 < cost.written <= megabytes * 1e6
    assert cost.waits == 0


def test_the_count_sees_the_launches_copies_and_waits_of_plain_xla():
    cost = layer_cost(STEPS["decode"]._replace(tokens=16), backend="xla")
    assert cost.launches > 12 and cost.written > 5e6 and cost.waits >= 1

"""DSA's kernels and attention over chosen keys: in the interpreter, and what they cost."""

import dataclasses
import functools

import pytest

from bench.rows import dsa_traffic
from jaxattn.testing import interpret_gpu
from pallas_kernels.indexed import launch
from pallas_kernels.target import H100
from tests.kernels.indexed_proofs import check_best_keys, check_chosen_keys, check_layer
from tests.support import needs_interpreter

pytestmark = [needs_interpreter, pytest.mark.strict]
exhaustive = functools.partial(pytest.param, marks=pytest.mark.exhaustive)


@pytest.mark.parametrize(
    ("arch", "options"),
    [
        ("sm_90a", {}),
        exhaustive("sm_90a", {"fp8": True, "heads": 64, "dim": 128, "length": 4500, "best": 2048}),
        exhaustive("sm_80", {"fp8": True, "best": 1}),
    ],
)
def test_the_best_keys_are_exact_and_the_earlier_wins_a_tie(arch, options):
    target = dataclasses.replace(H100, arch=arch)
    check_best_keys(functools.partial(interpret_gpu, arch), target, **options)


@pytest.mark.exhaustive
def test_a_step_with_too_many_scores_goes_in_parts(monkeypatch):
    monkeypatch.setattr(launch, "_SCORE_BYTES", 3 * 4 * 4096)
    assert len(check_best_keys(interpret_gpu).launches) == 2 * 3


@pytest.mark.parametrize(
    "options", [{}, exhaustive({"batch_invariant": True}), exhaustive({"window": 16})]
)
def test_a_layer_follows_the_rules(options):
    check_layer(interpret_gpu, **options)


@pytest.mark.parametrize(
    ("arch", "features"),
    [
        exhaustive("sm_90a", ("latent", "nvfp4")),
        exhaustive("sm_90a", ("soft_cap", "fp8")),
        exhaustive("sm_80", ("int8", "sinks")),
    ],
)
def test_chosen_keys(arch, features):
    check_chosen_keys(functools.partial(interpret_gpu, arch), *features)


@pytest.mark.exhaustive
@pytest.mark.parametrize("fp8", [False, True])
def test_decode_reads_each_key_once_and_one_sequence_fills_many_sms(fp8):
    read = dsa_traffic(1, 5000, 64, fp8=fp8)
    assert 1 <= read["index keys"] <= 1.01 and 1 <= read["chosen rows"] <= 1.05
    assert read["SMs at work"] >= 8

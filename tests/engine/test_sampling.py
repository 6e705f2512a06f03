"""The distribution that tokens are drawn from."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxattn.engine import Sampling
from jaxattn.engine._sampler import _by_bits, _by_digits, _gumbel, choose, draw_of, noise_key

pytestmark = pytest.mark.strict
LOGITS = np.float32([0.5, -np.inf, 2.0, -1.0, 1.5, 0.0, -3.0, 1.0])
DRAWS = 4000
jitted = jax.jit(choose)


def pack(draws):
    """Each is a `Sampling`, with the noise's key, the sample's number and the token's."""
    rows = [np.frombuffer(draw_of(*each[:3], first=7), np.int32) for each in draws]
    return np.stack(rows), np.int32([7 + each[3] for each in draws])


def draw(draws):
    return np.asarray(jitted(np.tile(LOGITS, (DRAWS, 1)), *pack(draws))[0])


def probabilities(options):
    """By sorting, in the order of transformers: temperature, top-k, top-p."""
    order = np.argsort(-LOGITS)[: options.top_k]
    p = np.exp((LOGITS[order].astype(float) - LOGITS.max()) / options.temperature)
    p *= p.cumsum() - p < options.top_p * p.sum()
    return np.bincount(order, p / p.sum(), len(LOGITS))


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 1},
        {"temperature": 1e-60},
        {"temperature": 3, "top_k": 3},
        {"temperature": 1e30, "top_k": 2},
        {"temperature": 1, "top_k": 100},
        {"temperature": 1, "top_p": 0.7},
        {"temperature": 1, "top_p": 1e-60},
        {"temperature": 2, "top_k": 4, "top_p": 0.55},
    ],
    ids=str,
)
def test_frequencies(options):
    options = Sampling(**options)
    tokens = draw([(options, 1, i % 50, i // 50) for i in range(DRAWS)])
    seen, wanted = np.bincount(tokens, minlength=len(LOGITS)) / DRAWS, probabilities(options)
    assert np.all(np.abs(seen - wanted) <= 4 * np.sqrt(wanted * (1 - wanted) / DRAWS))


def test_a_row_does_not_depend_on_the_others():
    kinds = Sampling(), Sampling(temperature=2), Sampling(temperature=2, top_k=3, top_p=0.8)
    alone = np.array([draw([(kind, i, 0, 0) for i in range(DRAWS)]) for kind in kinds])
    mixed = draw([(kinds[i % 3], i, 0, 0) for i in reversed(range(DRAWS))])[::-1]
    assert set(alone[0]) == {2}
    np.testing.assert_array_equal(mixed, alone[np.arange(DRAWS) % 3, np.arange(DRAWS)])


@pytest.mark.parametrize("search", [_by_bits, _by_digits])
def test_the_searches_of_a_cpu_and_a_gpu_keep_what_a_sort_keeps(search):
    """Masses are whole numbers, so that every order of adding them is exact."""
    rng = np.random.default_rng(0)
    gaps = np.float32(np.abs(rng.normal(size=(200, 50))) * 10.0 ** rng.integers(-37, 37, (200, 1)))
    gaps[:, 0], gaps[:, 1], gaps[:, 2], gaps[:, 3] = (
        0,
        np.inf,
        gaps[:, 4],
        np.nextafter(gaps[:, 4], 0),
    )
    mass, wanted = (
        np.float32(rng.integers(3, size=gaps.shape)),
        np.float32(range(1, 201))[:, None] / 3,
    )
    bound = np.asarray(jax.jit(search)(gaps.view(np.uint32), mass, wanted))
    nearer = ((gaps[:, None] < gaps[..., None]) * mass[:, None]).sum(axis=-1)
    np.testing.assert_array_equal(gaps.view(np.uint32) <= bound, nearer < wanted)


def test_prompts_with_one_seed_get_different_noise():
    assert len({noise_key(0, [1]), noise_key(0, [2]), noise_key(2**64 - 1, [1])}) == 3


@pytest.mark.parametrize(
    "option",
    [
        {"max_new_tokens": 0},
        {"temperature": -1},
        {"temperature": float("nan")},
        {"temperature": "1"},
        {"top_k": 0},
        {"top_p": 0},
        {"seed": 2**64},
        {"n": 1.5},
        {"stop_tokens": 2},
        {"stop_tokens": ["</s>"]},
    ],
    ids=str,
)
def test_a_bad_option_is_refused_by_name(option):
    with pytest.raises((TypeError, ValueError), match=next(iter(option))):
        Sampling(**option)


def test_the_noise_has_a_gumbel_tail_past_float32_s_steps(monkeypatch):
    step, uniform = 2.0**-23, iter([[1e-38, 0.25, 0.5, *[1 - 2.0**-23] * 2], [0.9, 0, 0, 0, 0.999]])
    monkeypatch.setattr(jax.random, "uniform", lambda *_, **__: jnp.float32(next(uniform)) + 2e-38)
    wanted = -np.log(-np.log([2e-38, 0.25, 0.5, 1 - step, 1 - step / 1000]))
    np.testing.assert_allclose(_gumbel(jax.random.key(0), 5), wanted, rtol=1e-4)


@pytest.mark.exhaustive
@pytest.mark.optimised
def test_tokens_far_behind_the_first_are_drawn_as_often_as_they_should_be():
    """Gumbel noise from one float32 draw ends at 16, so that tokens 17 behind would seldom win."""
    logits = np.full((8, 2**18 + 1), -17, np.float32)
    logits[:, 0] = 0
    rounds, options = 192, Sampling(temperature=1)
    rows = (pack([(options, 1, row, i) for row in range(8)]) for i in range(rounds))
    tail = sum(np.count_nonzero(jitted(logits, *each)[0]) for each in rows)
    assert 9 <= tail <= 27  # 16.5 are expected.

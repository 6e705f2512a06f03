"""Speculation changes no token, whatever is guessed."""

import dataclasses
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxattn as ja
from jaxattn import engine
from jaxattn.engine import ModelDraft, NgramDraft, Sampling
from tests.engine import toy
from tests.support import EXHAUSTIVE, MATRIX

PROMPTS = toy.prompts(3, 11, 6)
NEW = Sampling(max_new_tokens=21)
STATES = {
    "delta": ja.RecurrentSpec(state=(1, toy.DIM, toy.DIM)),
    "custom": ja.RecurrentSpec(custom=(toy.DIM,)),
}


@pytest.mark.parametrize(
    ("ids", "n", "guess"),
    [
        ([1, 2, 3, 4, 5, 9, 3, 7, 1, 2, 3], 2, [4, 5]),
        ([1, 2, 3, 1, 2, 4, 1, 2], 1, [4]),
        ([5, 6, 7, 6], 5, [7, 6, 7, 6, 7]),
        ([1, 1], 2, [1, 1]),
        ([1, 2, 1], 0, []),
        ([1, 2, 3], 4, []),
        ([], 4, []),
    ],
)
def test_ngrams(ids, n, guess):
    assert NgramDraft()(ids, n) == guess


def with_state(weights, tokens, cache, meta, rows):
    x = weights["token"][tokens] + weights["position"][meta.positions]
    q, k, v = jnp.split(x, 3, axis=1)
    out, cache = ja.attend(cache, meta, q, k, v, layer=0, backend="reference")
    if cache.spec.layers[1].custom:  # The sum of all the values so far.
        place, starts = jnp.arange(len(tokens)), meta.q_starts
        own = (starts[:-1, None] <= place) & (place < starts[1:, None])
        state = ja.read_state(cache, meta, layer=1)
        mixed = own.T @ state + (jnp.tril(own.T @ own * 1.0) @ v[:, 0])
        cache = ja.write_state(cache, meta, state + own @ v[:, 0], layer=1)
    else:
        gate = jnp.full((len(tokens), 1), 0.1)
        mixed, cache = ja.gated_delta_rule(cache, meta, q, k / 3, v, -gate, gate, layer=1)
    return (out[:, 0] + mixed.reshape(-1, toy.DIM))[rows] @ weights["head"] / 3, cache


class Oracle:
    """Knows the right tokens, and spoils some."""

    def __init__(self, requests):
        self.rng = random.Random(0)
        self.texts = [r.prompt + sample.tokens for r in requests for sample in r.samples]

    def __call__(self, ids, n):
        right = next((text[len(ids) :] for text in self.texts if text[: len(ids)] == ids), [])
        guess = [*right, *[0] * 9][: self.rng.randint(0, n + 2)]
        return [self.rng.choice([5, -1, 99]) if self.rng.random() < 0.2 else x for x in guess]


def random_request(rng):
    options = [{}, {"repetition_penalty": 1.5}, {"top_logprobs": 2}, {"stop_strings": ["3 1"]}]
    options.append({"logit_processors": [lambda ids, logits: np.roll(logits, len(ids))]})
    sampling = Sampling(
        max_new_tokens=rng.randint(1, 25),
        temperature=rng.choice([0, 1]),
        seed=rng.randrange(9),
        n=rng.choice([1, 1, 2]),
        stop_tokens=rng.choice([(), (3, 4)]),
        **rng.choice(options),
    )
    return PROMPTS[1][: rng.randint(1, 11)], sampling


@pytest.mark.parametrize(
    ("kind", "host_bytes"),
    [
        ("window", 0),
        pytest.param("full", 2**12, marks=EXHAUSTIVE),
        pytest.param("delta", 2**13, marks=EXHAUSTIVE),
        pytest.param("custom", 0, marks=MATRIX),
    ],
)
def test_any_draft_gives_the_same_samples_and_leaves_good_pages(kind, host_bytes):
    sizes = {"max_tokens": 48, "max_step_tokens": 16, "snapshot_tokens": 4}
    spec, apply = toy.spec((6, None) if kind == "window" else (None,), **sizes), toy.apply
    if kind in STATES:
        spec, apply = dataclasses.replace(spec, layers=[*spec.layers, STATES[kind]]), with_state
    rng, options = random.Random(1), {"detokenize": lambda ids: " ".join(map(str, ids))}
    plain = toy.serve(spec, apply, **options)
    first = plain.generate(*zip(*(random_request(rng) for _ in range(30)), strict=True))
    turns = [r.prompt + r.tokens + [7] for r in first]  # They reuse what speculation left.
    wanted = first + plain.generate(turns, Sampling(max_new_tokens=3), salt="cold")

    served = toy.serve(spec, apply, draft=Oracle(wanted), host_bytes=host_bytes, **options)
    got = served.generate([r.prompt for r in first], [r.sampling for r in first])
    for request, turn in zip(first, wanted[30:], strict=True):
        served.generate([request.prompt], request.sampling, salt=(salt := str(len(got))))
        got += served.generate([turn.prompt], turn.sampling, salt=salt)
        assert got[-1].reused_tokens >= len(turn.prompt) - (9 if kind == "custom" else 2)
    for ours, theirs in zip(got, wanted, strict=True):
        for a, b in zip(ours.samples, theirs.samples, strict=True):
            assert (a.tokens, a.finish, a.text) == (b.tokens, b.finish, b.text)
            assert [*map(list, a.top_logprobs)] == [*map(list, b.top_logprobs)]
            np.testing.assert_allclose(a.logprobs, b.logprobs, atol=1e-4)
    stats = served.stats()
    assert 50 < stats.accepted_tokens < stats.drafted_tokens and stats.preemptions
    assert served.spec.max_rollback == 4 * (kind != "full")


@pytest.fixture(scope="module")
def twin():
    """An engine whose draft is its own model, in a cache for shorter sequences."""
    draft = ModelDraft(engine.Model(toy.apply, toy.weights(), toy.VOCAB), toy.spec(max_seq_len=40))
    served = toy.serve(toy.spec(max_step_tokens=32), draft=draft)
    served.warm_up(persistent=False)
    return served, draft


@pytest.mark.exhaustive
def test_a_perfect_draft_takes_a_fifth_of_the_steps_even_when_sampling(twin, caplog):
    served, draft = twin
    sampling = dataclasses.replace(NEW, temperature=1.0, seed=2, top_k=9)
    requests, steps = [served.add(prompt, sampling) for prompt in PROMPTS], 0
    with jax.log_compiles():
        while served.busy:
            served.step()
            steps += 1
    assert "Compiling" not in caplog.text
    assert (steps, served.stats().accepted_tokens, served.stats().drafted_tokens) == (6, 48, 48)
    alone = draft.engine.generate(PROMPTS, sampling)
    assert [r.tokens for r in requests] == [r.tokens for r in alone]
    assert draft.engine.stats().hit_rate > 0.6


def test_a_model_guesses_only_what_its_cache_holds(twin):
    (served, draft), [long] = twin, toy.prompts(38)
    assert draft(long, 5) == toy.greedy(toy.weights(), long, 3)
    assert draft([1, 99], 2) == draft([1] * 41, 2) == draft([1], 0) == []
    assert served.generate([long], NEW)[0].tokens == toy.greedy(toy.weights(), long, 21)
    served.free_cache()
    assert draft.engine.stats().pools[0].cached == 0


@pytest.mark.parametrize("fault", [lambda: 1 / 0, lambda: None, lambda: [0.5]])
def test_a_draft_that_fails_ends_that_request(twin, monkeypatch, fault):
    served = twin[0]
    failing = toy.serve(toy.spec(), draft=lambda ids, n: fault() if ids[0] == 31 else [1])
    monkeypatch.setattr(served, "_drafter", failing._drafter)
    with pytest.raises(RuntimeError, match=r"ZeroDivisionError|TypeError") as raised:
        served.generate([[31], [2]], NEW)
    assert [r.samples[0].finish for r in raised.value.requests] == ["error", "length"]


def test_a_model_that_fails_ends_only_the_requests_that_it_guessed_for(twin, monkeypatch):
    served, draft = twin
    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="ZeroDiv") as raised:
        patch.setattr(draft.engine, "step", lambda: 1 / 0)
        served.generate([[1], [2]], [NEW, Sampling(max_new_tokens=2)])
    assert [r.samples[0].finish for r in raised.value.requests] == ["error", "length"]


def test_nothing_is_guessed_that_a_step_has_no_room_for():
    asked = []
    served = toy.serve(toy.spec(max_step_tokens=4), draft=lambda ids, n: asked.append(n) or [0] * n)
    served.generate([[1], [2], [3]], Sampling(max_new_tokens=6))
    assert sum(asked) == served.stats().drafted_tokens > 0


def test_what_cannot_speculate_is_refused():
    rocket = ja.sparse.RocketConfig(prompt_budget=16, window_size=4, kernel_size=3, topr=4)
    with pytest.raises(ValueError, match="would change the tokens"):
        toy.serve(toy.spec(sparse=rocket), draft=NgramDraft())
    with pytest.raises(TypeError, match="draft must be a function"):
        toy.serve(toy.spec(), draft="ngram")
    with pytest.raises(ValueError, match="draft_tokens"):
        toy.serve(toy.spec(), draft=NgramDraft(), draft_tokens=0)
    with pytest.raises(ValueError, match="ngram"):
        NgramDraft(0)

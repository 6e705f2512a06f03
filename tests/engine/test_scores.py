"""`Engine.score`, against a model in NumPy with no cache."""

import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxattn as ja
from jaxattn import engine
from jaxattn.engine import Sampling, _scheduler
from jaxattn.engine._runner import named_rows, pack
from jaxattn.engine._step import Step, Widths
from tests.engine import toy
from tests.support import EXHAUSTIVE

[TEXT] = toy.prompts(60)


def expected(prompt, start=1, windows=(None,)):
    places = range(start, len(prompt))
    return [toy.logprobs(prompt[:end], windows)[prompt[end]] for end in places]


def assert_scores(got, prompts, starts, windows=(None,)):
    for values, prompt, start in zip(got, prompts, starts, strict=True):
        assert (values.dtype, values.shape) == (np.float32, (len(prompt) - start,))
        np.testing.assert_allclose(values, expected(prompt, start, windows), atol=2e-5)


@pytest.fixture(scope="module")
def served():
    return toy.serve(toy.spec())


def test_every_token_but_the_first_is_scored_whatever_is_cached(served):
    prompts = [TEXT[:21], TEXT[:1], TEXT[:2], TEXT[:21], np.array(TEXT[:30])]
    served.generate([TEXT[:40]], Sampling(max_new_tokens=1))
    before = served.stats()
    assert_scores(served.score(prompts), prompts, [1] * 5)
    assert served.stats().new_tokens == before.new_tokens and not served.busy
    assert served.score([]) == []


def test_choices_read_their_context_once(served):
    prompts = [TEXT[:33] + [n] * n for n in range(1, 5)] + [TEXT[:33]]
    before = served.stats().reused_tokens
    assert_scores(served.score(prompts, salt="choices", start=33), prompts, [33] * 5)
    assert served.stats().reused_tokens - before == 3 * 32
    [request] = served.generate([TEXT[:34]], Sampling(max_new_tokens=1), salt="choices")
    assert request.reused_tokens == 33


def test_scores_share_steps_with_samples_and_change_none(served, monkeypatch):
    sampling = Sampling(max_new_tokens=20, temperature=1.0, seed=3, n=2)
    [alone] = served.generate([TEXT[:5]], sampling)
    request, kinds, spans_of = served.add(TEXT[:5], sampling), [], _scheduler.spans_of

    def watched(counts, *more, **options):
        kinds.append({seq.request is request for seq in counts})
        return spans_of(counts, *more, **options)

    monkeypatch.setattr(_scheduler, "spans_of", watched)
    assert_scores(served.score([TEXT[10:40]]), [TEXT[10:40]], [1])
    toy.finish(served)
    assert [s.tokens for s in request.samples] == [s.tokens for s in alone.samples]
    assert kinds.count({True, False}) > 2


@pytest.mark.parametrize(
    ("windows", "host_bytes"), [((None,), 0), pytest.param((6, None), 2**12, marks=EXHAUSTIVE)]
)
def test_few_rows_a_step_in_a_full_cache(windows, host_bytes, monkeypatch):
    monkeypatch.setattr(Widths, "of", lambda spec, *_: Widths(4, 5))
    served, rng = (
        toy.serve(toy.spec(windows, max_tokens=64), host_bytes=host_bytes),
        random.Random(0),
    )
    for _ in range(6):
        prompts = [TEXT[rng.randrange(2) : rng.randint(3, 50)] for _ in range(5)]
        starts = [rng.randint(1, len(prompt)) for prompt in prompts]
        others = [served.add(TEXT[n : n + 9], Sampling(max_new_tokens=25)) for n in (3, 4)]
        assert_scores(served.score(prompts, start=starts), prompts, starts, windows)
        toy.finish(served)
        for other in others:
            assert other.tokens == toy.greedy(toy.weights(), other.prompt, 25, windows)
    assert served.stats().preemptions and served.stats().reused_tokens


def test_a_long_prompt_over_a_large_vocabulary_takes_under_a_gigabyte():
    vocab = 128_256

    def apply(weights, tokens, cache, meta, rows):
        return weights[tokens[rows]] @ weights.T, cache

    spec = ja.CacheSpec([ja.LayerSpec(1, 8)], max_seq_len=2**15, max_tokens=2**15)
    served = engine.Engine(engine.Model(apply, jnp.zeros((vocab, 8)), vocab), spec)
    runner, scheduler = served._runner, served._ledger.scheduler
    cache, meta = scheduler.manager.prepare(runner.cache, {}, pad_to=2048, prefill=True)
    step = Step(meta, {}, [], width=(widest := scheduler.widths.scored))
    inputs = pack(step, 64, slots=False), np.zeros((2, 64), np.int32), None, named_rows(step)
    memory = runner.jitted.lower(runner.weights, cache, meta, *inputs).compile().memory_analysis()
    # The step before may still have its logits.
    assert widest * vocab * 4 < memory.temp_size_in_bytes + 2 * memory.output_size_in_bytes < 1e9


def test_an_impossible_token_scores_minus_infinity_and_nan_is_an_error():
    def apply(weights, tokens, cache, meta, rows):
        logits, cache = toy.apply(weights, tokens, cache, meta, rows)
        return jnp.where(tokens[rows, None] == 9, jnp.nan, logits.at[:, 0].set(-jnp.inf)), cache

    served = toy.serve(toy.spec(), apply)
    [values] = served.score([[1, 0, 2]])
    assert values[0] == -np.inf < values[1]
    with pytest.raises(RuntimeError, match="NaN"):
        served.score([[1, 2, 3], [1, 9, 3]])
    assert not served.busy


@pytest.mark.parametrize(
    ("prompts", "options", "error", "message"),
    [
        ([[1, 2], []], {}, ValueError, "no tokens"),
        ([[1, 2], [1, 99]], {}, ValueError, "vocabulary"),
        ([[1] * 65], {}, ValueError, "past the limit"),
        ([1, 2], {}, TypeError, "flat list"),
        ([[1, 2]], {"start": 0}, ValueError, "start must be at least 1"),
        ([[1, 2]], {"start": 3}, ValueError, "below 3"),
        ([[1, 2]], {"start": [1, 1]}, ValueError, "2 entries, for 1 prompts"),
        ([[1, 2]], {"adapter": "x"}, ValueError, "adapters="),
    ],
)
def test_bad_input_adds_nothing(served, prompts, options, error, message):
    with pytest.raises(error, match=message):
        served.score(prompts, **options)
    assert not served.busy


def test_a_continuation_is_refused_where_generating_it_would_differ():
    rocket = ja.sparse.RocketConfig(prompt_budget=16, window_size=4, kernel_size=3, topr=4)
    with pytest.raises(ValueError, match="treats a prompt otherwise"):
        toy.serve(toy.spec(sparse=rocket)).score([TEXT], start=30)


def test_warm_up_compiles_scores_when_asked(caplog):
    served = toy.serve(toy.spec(max_seqs=1))
    served.warm_up(persistent=False, score=True)
    with jax.log_compiles():
        served.score([TEXT[:2], TEXT[:30]], start=[1, 20])
    assert "Compiling" not in caplog.text

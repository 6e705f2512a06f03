"""Stop strings, processors, the penalty, `min_p` and `top_logprobs`, against NumPy."""

import dataclasses
import random

import jax
import numpy as np
import pytest

from jaxattn.engine import Sampling, _runner
from jaxattn.engine._text import Reader
from tests.engine import toy

PROMPTS = toy.prompts(3, 11, 6)
NEW = Sampling(max_new_tokens=20)
DRAWN = Sampling(max_new_tokens=20, temperature=1.5, seed=5, n=2)


def text_of(ids):
    return "".join(f"<{token}>" for token in ids)


def by_hand(prompt, change, count=20):
    ids = list(prompt)
    for _ in range(count):
        ids.append(int(change(ids, toy.logits(toy.weights(), ids)).argmax()))
    return ids[len(prompt) :]


def penalised(penalty):
    def change(ids, logits):
        for token in set(ids):
            logits[token] *= penalty if logits[token] < 0 else 1 / penalty
        return logits

    return change


def only_odd(ids, logits):
    logits[::2] = -np.inf
    return logits


def tokens_of(request):
    return [sample.tokens for sample in request.samples]


def assert_own_logprobs(request):
    for sample in request.samples:
        ends = range(len(sample.tokens))
        own = [toy.logprobs(request.prompt + sample.tokens[:i])[sample.tokens[i]] for i in ends]
        np.testing.assert_allclose(sample.logprobs, own, atol=2e-5)


@pytest.fixture(scope="module")
def served():
    served = toy.serve(toy.spec(max_tokens=80), detokenize=text_of)
    served.warm_up(persistent=False)
    return served


def test_each_prompt_has_its_own_options_and_nothing_compiles(served, caplog):
    changes = [penalised(1.7), only_odd, penalised(0.6), lambda ids, logits: logits]
    options = [
        {"repetition_penalty": 1.7},
        {"logit_processors": [only_odd], "top_logprobs": 2},
        {"repetition_penalty": 0.6},
        {},
    ]
    prompts = [*PROMPTS, PROMPTS[0]]
    with jax.log_compiles():
        requests = served.generate(prompts, [dataclasses.replace(NEW, **x) for x in options])
        served.generate(PROMPTS, dataclasses.replace(DRAWN, **options[1], min_p=0.1))
    assert "Compiling" not in caplog.text and served.stats().preemptions
    for request, change in zip(requests, changes, strict=True):
        assert request.tokens == by_hand(request.prompt, change)
        assert_own_logprobs(request)
    assert requests[0].tokens != requests[3].tokens
    with pytest.raises(ValueError, match="2 entries, for 3 prompts"):
        served.generate(PROMPTS, [NEW, NEW])


def test_the_penalty_counts_the_token_that_is_still_on_the_device(served):
    strong = dataclasses.replace(NEW, repetition_penalty=1e30)
    for request in served.generate(PROMPTS, strong):
        assert request.tokens == by_hand(request.prompt, penalised(1e30))


def test_the_host_and_the_device_draw_alike_and_the_penalty_comes_first(served):
    def drawn(**options):
        [request] = served.generate(PROMPTS[:1], dataclasses.replace(DRAWN, top_k=9, **options))
        assert_own_logprobs(request)
        return tokens_of(request)

    def shift(ids, logits):
        return jax.numpy.asarray(logits) - 3

    assert drawn() == drawn(logit_processors=[shift]) == drawn(repetition_penalty=1 - 1e-16)
    assert drawn() != drawn(repetition_penalty=2) == drawn(logit_processors=[penalised(2)])
    assert drawn(repetition_penalty=2, logit_processors=[shift]) == drawn(repetition_penalty=2)
    assert drawn(logit_processors=[shift, penalised(2)]) != drawn(repetition_penalty=2)


def test_a_processor_sees_each_position_once_and_may_keep_its_ids(served):
    calls = []
    watch = [lambda ids, logits: calls.append(ids) or logits]
    others = [served.add(prompt, NEW) for prompt in PROMPTS]
    [request] = served.generate(PROMPTS[1:2], dataclasses.replace(NEW, logit_processors=watch))
    toy.finish(served)
    assert calls == [request.prompt + request.tokens[:end] for end in range(20)]
    assert request.tokens == others[1].tokens


@pytest.mark.parametrize(
    ("fault", "error"),
    [
        (lambda served, logits: 1 / 0, ZeroDivisionError),
        (lambda served, logits: None, ValueError),
        (lambda served, logits: logits[1:], ValueError),
        (lambda served, logits: logits - np.inf, ValueError),
        (lambda served, logits: np.r_[logits[1:], np.nan], ValueError),
        (lambda served, logits: served.step(), RuntimeError),
    ],
)
def test_a_processor_that_fails_ends_its_own_request_alone(served, fault, error):
    late = [lambda ids, logits: logits if len(ids) < 6 else fault(served, logits)]
    failing = dataclasses.replace(NEW, n=2, logit_processors=late)
    with pytest.raises(RuntimeError, match=error.__name__) as raised:
        served.generate(PROMPTS[:2], [failing, NEW])
    bad, good = raised.value.requests
    assert isinstance(bad.error, error) and raised.value.__cause__ is bad.error
    assert [(len(s.tokens), s.finish) for s in bad.samples] == [(3, "error")] * 2
    assert good.tokens == toy.greedy(toy.weights(), good.prompt, 20) and good.error is None


def test_top_logprobs_are_the_model_s_own_in_order(served):
    counts = 1, toy.VOCAB, 0
    options = [dataclasses.replace(DRAWN, top_logprobs=n, repetition_penalty=2) for n in counts]
    for request, count in zip(served.generate(PROMPTS, options), counts, strict=True):
        for sample in request.samples:
            assert len(sample.top_logprobs) == 20 * bool(count)
            for end, top in enumerate(sample.top_logprobs):
                own = toy.logprobs(request.prompt + sample.tokens[:end])
                assert [*top] == np.argsort(-own)[:count].tolist()
                np.testing.assert_allclose([*top.values()], own[[*top]], atol=2e-5)


def test_min_p_applies_after_the_temperature(served):
    sampling = Sampling(max_new_tokens=1, temperature=4.0, seed=0, n=300, min_p=0.35)
    own = np.exp(toy.logprobs(PROMPTS[0]) / 4)
    kept = set(np.flatnonzero(own >= 0.35 * own.max()).tolist())
    [request] = served.generate(PROMPTS[:1], sampling)
    assert {sample.tokens[0] for sample in request.samples} == kept and 2 < len(kept) < 20


def test_a_stop_string_ends_one_sample_and_its_text(served):
    [free] = served.generate(PROMPTS[:1], DRAWN)
    first, second = (sample.text for sample in free.samples)
    assert first == text_of(free.tokens)
    stop = text_of(free.tokens[11:14])[2:-1]
    assert stop not in second
    request = served.add(PROMPTS[0], dataclasses.replace(DRAWN, stop_strings=["never", stop]))
    stepped = toy.finish(served)
    assert [(s.finish, s.text) for s in request.samples] == [
        ("stop", first[: first.index(stop)]),
        ("length", second),
    ]
    end = next(end for end in range(20) if stop in text_of(free.tokens[:end]))
    assert request.tokens == free.tokens[:end]
    for tokens in stepped, served.stream(request):
        assert [token.last for token in tokens if not token.sample] == [False] * (end - 1) + [True]


def test_stop_strings_are_found_from_the_end_of_the_text_alone():
    """Ids are bytes, or nothing. A run with a broken character is all lost, as in SentencePiece."""
    rng, read = random.Random(0), []

    def detokenize(ids):
        read.append(len(ids))
        runs = bytes(token for token in ids if token).split(b" ")
        runs = [
            r.decode() if "\ufffd" not in r.decode(errors="replace") else "\ufffd" for r in runs
        ]
        return " ".join(runs).removeprefix(" ")

    for _ in range(300):
        text = "".join(rng.choices(" aé語\0", [2, 2, 3, 9, 1], k=60))
        start = rng.randrange(20, 50)
        ids, stop = [*text.encode()], text[start : start + rng.randint(1, 9)].replace("\0", "a")
        for end in range(1, len(ids) + 1):
            found = stop in detokenize(ids[:end])
            assert Reader(detokenize).has_stop(ids[:end], [stop]) == found
            if found:
                break
    read.clear()
    assert not Reader(detokenize).has_stop([*b"ab " * 10_000], ["abc"]) and max(read) < 20


@pytest.mark.parametrize("stops", [(), ["x"]])
def test_a_detokenize_that_raises_ends_that_request(served, monkeypatch, stops):
    [wanted, _] = (request.tokens for request in served.generate(PROMPTS[:2], NEW))
    reader = Reader(lambda ids: None if ids == wanted[:3] else "")
    monkeypatch.setattr(served._ledger, "_reader", reader)
    with pytest.raises(RuntimeError, match="must return a str") as raised:
        served.generate(PROMPTS[:2], Sampling(max_new_tokens=3 + len(stops), stop_strings=stops))
    assert [r.samples[0].finish for r in raised.value.requests] == ["error", "length"]


def test_a_request_with_no_option_pays_for_none(served, monkeypatch):
    monkeypatch.setattr(served._runner, "options", None)
    monkeypatch.setattr(_runner, "named_rows", None)
    texts = []
    monkeypatch.setattr(served._ledger, "_reader", Reader(lambda ids: texts.append(ids) or ""))
    [request] = served.generate(PROMPTS[:1], NEW)
    assert texts == [request.tokens]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"stop_strings": "end"}, TypeError, r"such as \['end'\]"),
        ({"stop_strings": [""]}, ValueError, "empty"),
        ({"stop_strings": [1]}, TypeError, "must be a str"),
        ({"stop_strings": range(2**40)}, ValueError, "limit"),
        ({"logit_processors": only_odd}, TypeError, "list of functions"),
        ({"logit_processors": [1]}, TypeError, "list of functions"),
        ({"repetition_penalty": 0}, ValueError, "above 0"),
        ({"repetition_penalty": np.nan}, ValueError, "above 0"),
        ({"min_p": 1.5}, ValueError, "from 0 to 1"),
        ({"top_logprobs": True}, TypeError, "whole number"),
        ({"top_logprobs": 33}, ValueError, "vocabulary of 32"),
        ({"stop_strings": ["a"]}, ValueError, "detokenize"),
    ],
)
def test_bad_options(options, error, message):
    with pytest.raises(error, match=message):
        toy.serve(toy.spec()).add([1], Sampling(**options))

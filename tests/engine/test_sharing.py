"""Requests that arrive together read their common prefix once."""

import dataclasses

import numpy as np
import pytest

import jaxattn as ja
from jaxattn import engine
from jaxattn.engine import Sampling
from jaxattn.engine._sharing import NextPages
from jaxattn.models import Adapter
from tests.engine import toy

FEW = Sampling(max_new_tokens=3)
[SYSTEM] = toy.prompts(200)
PROMPTS = [[*SYSTEM, n, 1, 2, 3, 4] for n in range(8)]
WEIGHTS = toy.weights() | {"position": np.tile(toy.weights()["position"], (4, 1, 1))}


def serve(windows=(None,), **sizes):
    sizes = {"page_size": 16, "max_seq_len": 256, "max_seqs": 9, "max_step_tokens": 256} | sizes
    return engine.Engine(engine.Model(toy.apply, WEIGHTS, toy.VOCAB), toy.spec(windows, **sizes))


@pytest.fixture(scope="module")
def served():
    return serve()


def assert_right(requests, windows=(None,)):
    for request in requests:
        assert request.tokens == toy.greedy(WEIGHTS, request.prompt, 3, windows)


def reused(requests):
    return [request.reused_tokens for request in requests]


def test_eight_prompts_read_their_system_prompt_once(served):
    requests = served.generate(PROMPTS, FEW, salt="eight")
    assert reused(requests) == [0] + [200] * 7
    assert_right(requests)


def test_so_they_do_in_chunks_and_behind_a_window():
    requests = serve((24, None), max_step_tokens=16).generate(PROMPTS, FEW)
    assert reused(requests)[0] == 0 and min(reused(requests[1:])) >= 192
    assert_right(requests, (24, None))


def test_prompts_that_share_no_page_do_not_wait(served):
    short = SYSTEM[:17]
    first, second = (served.add(short, FEW, salt="a") for _ in range(2))
    others = [served.add(short, FEW, salt="b"), served.add([*short[:13], 0], FEW, salt="a")]
    others.append(served.add(short[:16], FEW, salt="a"))  # Its last token must be computed.
    served.step()
    assert reused([first, second, *others]) == [0, None, 0, 0, 0]
    served.step()
    assert second.reused_tokens == 16
    toy.finish(served)
    assert_right([first, second, *others])


def test_another_adapter_or_a_tail_that_must_be_read_is_no_reason_to_wait():
    rocket = ja.sparse.RocketConfig(window_size=8, prompt_budget=16, topk=2, page_size=2)
    pages, prompt = NextPages(toy.spec(sparse=rocket)), np.arange(30)
    request = engine.Request([], FEW, [], Adapter(0, "x"))
    pages.add(request, prompt, 20)
    assert pages.wanted_by(request, np.arange(32), 31)
    assert not pages.wanted_by(request, np.arange(31), 30)
    for adapter in None, Adapter(0, "y"):
        assert not pages.wanted_by(dataclasses.replace(request, adapter=adapter), np.arange(32), 31)


def test_the_next_in_line_takes_over_from_a_cancelled_reader():
    served = serve(max_step_tokens=16)
    first, *others = [served.add(prompt, FEW) for prompt in PROMPTS]
    for _ in range(3):
        served.step()
    served.cancel(first)
    toy.finish(served)
    assert reused(others)[0] == 48 and min(reused(others[1:])) >= 192
    assert_right(others)


def test_they_outlive_a_reader_that_fails(served):
    broken = WEIGHTS | {"token": WEIGHTS["token"].copy()}
    bad_token = 31
    broken["token"][bad_token] = np.nan
    shared = [token % 8 for token in SYSTEM]
    served.set_weights(broken)
    bad = served.add([*shared, bad_token], FEW)
    others = [served.add([*shared, n], Sampling(max_new_tokens=1)) for n in range(4)]
    toy.finish(served)
    served.set_weights(WEIGHTS)
    assert bad.samples[0].finish == "error"
    assert [r.tokens for r in others] == [toy.greedy(WEIGHTS, r.prompt, 1) for r in others]


def test_they_outlive_a_reader_that_is_preempted():
    """The reader fits until the older request opens another page."""
    served = toy.serve(toy.spec(max_tokens=40))
    [shared], weights = toy.prompts(24), toy.weights()
    requests = [served.add([1] * 15, Sampling(max_new_tokens=12))]
    requests += [served.add(shared, FEW) for _ in range(3)]
    while not served.stats().preemptions:
        served.step()
    assert not requests[1].tokens and reused(requests) == [0, 0, None, None]
    toy.finish(served)
    for request in requests:
        assert request.tokens == toy.greedy(
            weights, request.prompt, request.sampling.max_new_tokens
        )
    assert min(reused(requests[2:])) >= 20


def test_a_reply_can_be_reused_while_it_is_being_written(served):
    first = served.add(SYSTEM[:3], Sampling(max_new_tokens=60), salt="reply")
    while len(first.tokens) < 40:
        served.step()
    [second] = served.generate([first.prompt + first.tokens], FEW, salt="reply")
    toy.finish(served)
    assert second.reused_tokens == 3 + 40 - 1  # A prompt's last token is always computed.
    assert_right([second])

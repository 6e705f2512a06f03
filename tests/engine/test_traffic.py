"""Requests with common prefixes come and go at random. Each gets the tokens that it gets alone."""

import random

import pytest

from jaxattn.engine import Sampling
from tests.engine import toy
from tests.support import MATRIX

STEMS = toy.prompts(9, 22)


def random_request(rng):
    stem = rng.choice(STEMS)
    prompt = stem[: rng.randint(1, len(stem))] + rng.choices(range(4), k=rng.randrange(4))
    sampling = Sampling(
        max_new_tokens=rng.randint(1, 30),
        temperature=rng.choice([0, 1]),
        top_k=rng.choice([None, 5]),
        seed=rng.randrange(9),
        n=rng.choice([1, 1, 3]),
        stop_tokens=rng.choice([(), (3, 4)]),
    )
    return prompt, sampling


@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=MATRIX) for n in range(1, 4))])
@pytest.mark.parametrize(
    ("windows", "host_bytes"),
    [((None,), 0), pytest.param((6, None), 2**12, marks=pytest.mark.exhaustive)],
)
def test_each_request_gets_its_own_tokens(windows, host_bytes, seed):
    rng, requests = random.Random(seed), []
    served = toy.serve(toy.spec(windows, max_tokens=72), host_bytes=host_bytes)
    for _ in range(600):
        for _ in range(rng.choices([0, 1, 4], [40, 1, 1])[0]):
            requests.append(served.add(*random_request(rng)))
        if requests and rng.random() < 0.02:
            served.cancel(rng.choice(requests[-4:]))
        served.step()
    toy.finish(served)
    stats = served.stats()
    assert stats.preemptions and stats.reused_tokens and not any(p.used for p in stats.pools)

    roomy = toy.serve(toy.spec(windows))
    for index, request in enumerate(requests):
        [alone] = roomy.generate([request.prompt], request.sampling, salt=str(index))
        for got, want in zip(request.samples, alone.samples, strict=True):
            if got.finish == "cancelled":
                assert got.tokens == want.tokens[: len(got.tokens)]
            else:
                assert (got.tokens, got.finish) == (want.tokens, want.finish)

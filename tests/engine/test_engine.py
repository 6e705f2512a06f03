"""Batching, preemption, streams and failures, on a model written as a plain function."""

import concurrent.futures
import dataclasses
import gc
import tracemalloc

import jax
import numpy as np
import pytest

import jaxattn as ja
from jaxattn import engine
from jaxattn.engine import Sampling, _runner
from jaxattn.engine._runner import pack
from tests.engine import toy

PROMPTS = toy.prompts(3, 25, 1, 17, 9, 12)
NEW = Sampling(max_new_tokens=12)
RANDOM = Sampling(max_new_tokens=12, temperature=4, top_k=20, top_p=0.95, seed=7, n=5)
WEIGHTS = toy.weights()
EXPECTED = [toy.greedy(WEIGHTS, prompt, 12) for prompt in PROMPTS]


@pytest.fixture(scope="module")
def roomy():
    return toy.serve(toy.spec())


@pytest.fixture(
    scope="module",
    params=["recomputing", "suspending", pytest.param("windows", marks=pytest.mark.exhaustive)],
)
def tight(request):
    """An engine with room for little more than the longest request, warmed up, and its windows."""
    windows = (5, None) if request.param == "windows" else (None,)
    spec = toy.spec(windows, max_tokens=40)
    served = toy.serve(spec, host_bytes=0 if request.param == "recomputing" else spec.nbytes // 2)
    served.warm_up(persistent=False)
    return served, windows


def tokens(requests):
    return [request.tokens for request in requests]


def samples(requests):
    return [[sample.tokens for sample in request.samples] for request in requests]


def test_chunked_prefill_mixes_with_decode(roomy):
    requests = [roomy.add(prompt, NEW, salt="cold") for prompt in PROMPTS]
    order = [token.request for token in toy.finish(roomy)]
    assert tokens(requests) == EXPECTED
    assert order[:3] == requests[:1] * 3  # while prompt 1 is being read
    assert {request.samples[0].finish for request in requests} == {"length"}


def test_logprobs_are_the_models_own(roomy):
    [request] = roomy.generate(PROMPTS[:1], RANDOM)
    for sample in request.samples:
        for index, (token, logprob) in enumerate(zip(sample.tokens, sample.logprobs, strict=True)):
            logits = toy.logits(WEIGHTS, PROMPTS[0] + sample.tokens[:index])
            assert logprob == pytest.approx(logits[token] - np.logaddexp.reduce(logits), abs=1e-4)


def test_a_stop_token_is_the_last(roomy):
    stop = EXPECTED[1][2]
    options = dataclasses.replace(NEW, stop_tokens=[stop])
    requests = [roomy.add(prompt, options) for prompt in PROMPTS]
    last = {token.request: token.id for token in toy.finish(roomy) if token.last}
    assert tokens(requests) == [x[: x.index(stop) + 1] if stop in x else x for x in EXPECTED]
    assert last == {request: request.tokens[-1] for request in requests}
    assert requests[1].samples[0].finish == "stop"


def test_a_prompt_and_its_reply_are_reused_under_one_salt(roomy):
    [first] = roomy.generate([PROMPTS[1]], NEW, salt="a")
    longer = PROMPTS[1] + first.tokens + [1, 2]
    same, other = (roomy.generate([longer], NEW, salt=salt)[0] for salt in "ab")
    assert (first.reused_tokens, same.reused_tokens, other.reused_tokens) == (0, 36, 0)
    assert same.tokens == other.tokens == toy.greedy(WEIGHTS, longer, 12)


def test_samples_share_the_prompts_pages(roomy):
    request = roomy.add(PROMPTS[1], dataclasses.replace(RANDOM, n=4), salt="forks")
    while not all(sample.tokens for sample in request.samples):
        roomy.step()
    assert roomy.stats().pools[0].used == 6 + 4
    toy.finish(roomy)
    assert len({tuple(sample.tokens) for sample in request.samples}) == 4


def test_preemption_changes_no_greedy_token(tight):
    served, windows = tight
    before = served.stats().preemptions
    requests = served.generate(PROMPTS, NEW)
    assert tokens(requests) == [toy.greedy(WEIGHTS, prompt, 12, windows) for prompt in PROMPTS]
    assert served.stats().preemptions > before


def test_samples_depend_on_their_seed_alone(roomy, tight):
    served, windows = tight
    alone = roomy if len(windows) == 1 else served
    expected = [samples(alone.generate([prompt], RANDOM))[0] for prompt in PROMPTS]
    assert samples(served.generate(PROMPTS[::-1], RANDOM, salt="cold")) == expected[::-1]
    assert samples(served.generate(PROMPTS, dataclasses.replace(RANDOM, seed=8))) != expected


def test_a_request_that_can_never_fit_is_refused_at_once(tight):
    served, windows = tight
    other = served.add(PROMPTS[0], NEW)
    served.step()
    with pytest.raises(ValueError, match=r"limit of 40\. .* max_new_tokens to 16"):
        served.add(PROMPTS[1], Sampling(max_new_tokens=17))
    largest = served.add(PROMPTS[1], Sampling(max_new_tokens=16))
    toy.finish(served)
    assert other.tokens == toy.greedy(WEIGHTS, PROMPTS[0], 12, windows)
    assert largest.tokens == toy.greedy(WEIGHTS, PROMPTS[1], 16, windows)


def traffic(served, windows, rng, count):
    """Random requests with shared prefixes, a third of them cancelled at a random moment."""
    live = []
    while count or served.busy:
        for _ in range(min(count, rng.integers(3) * (len(live) < 8))):
            prompt = [*PROMPTS[rng.integers(6)][: rng.integers(26)], int(rng.integers(toy.VOCAB))]
            n, new, temperature = rng.choice([1, 1, 3]), rng.integers(1, 9), rng.integers(2)
            options = Sampling(max_new_tokens=new, n=n, temperature=temperature, stop_tokens=[3])
            live.append(served.add(prompt, options))
            count -= 1
        if live and rng.random() < 0.1:
            served.cancel(live[rng.integers(len(live))])
        served.step()
        for request in [request for request in live if request.done]:
            live.remove(request)
            for sample in () if request.sampling.temperature else request.samples:
                assert sample.finish != "error"
                wanted = toy.greedy(WEIGHTS, request.prompt, len(sample.tokens), windows)
                assert sample.tokens == wanted


def test_random_traffic_compiles_nothing_and_leaks_nothing(tight, caplog):
    served, windows = tight
    rng = np.random.default_rng(0)

    def held_after(count):
        traffic(served, windows, rng, count)
        gc.collect()
        return tracemalloc.get_traced_memory()[0], len(jax.live_arrays())

    with jax.log_compiles():
        traffic(served, windows, rng, 500)
        assert not caplog.records
        jax.jit(lambda x: x)(0)
        assert caplog.records
    tracemalloc.start()
    try:
        before, after = held_after(30), held_after(200)
    finally:
        tracemalloc.stop()
    # A request that stayed would hold about a kilobyte.
    assert after[0] - before[0] < 60_000 and after[1] <= before[1] + 8
    for pool, stats in zip(served.spec.pools, served.stats().pools, strict=True):
        assert stats.used == 0 and stats.free + stats.cached == pool.pages


@dataclasses.dataclass(frozen=True)
class Irreplaceable(ja.sparse.Params):
    recomputable = False

    def attend(self, call):
        return call.dense()


def test_what_cannot_be_recomputed_starts_only_with_room_to_finish():
    served = toy.serve(toy.spec(max_tokens=40, sparse=Irreplaceable()))
    requests = served.generate(PROMPTS, dataclasses.replace(NEW, n=2))
    assert samples(requests) == [[tokens] * 2 for tokens in EXPECTED]
    assert served.stats().preemptions == 0


@pytest.mark.exhaustive
def test_rocket_is_never_computed_again(caplog):
    sizes = {"window_size": 2, "kernel_size": 3, "prompt_budget": 8, "topk": 2, "page_size": 2}
    served = toy.serve(toy.spec(max_tokens=56, max_seqs=3, sparse=ja.sparse.RocketConfig(**sizes)))
    served.warm_up(persistent=False)
    with jax.log_compiles():
        alone = [served.generate([prompt], NEW)[0].tokens for prompt in PROMPTS]
        requests = served.generate(PROMPTS, dataclasses.replace(NEW, n=3))
    assert samples(requests) == [[tokens] * 3 for tokens in alone] and alone != EXPECTED
    assert served.stats().preemptions == 0 and not caplog.records


def test_a_window_serves_a_sequence_longer_than_the_cache():
    served = toy.serve(toy.spec([6], max_tokens=12))
    requests = served.generate(PROMPTS, NEW)
    assert tokens(requests) == [toy.greedy(WEIGHTS, prompt, 12, [6]) for prompt in PROMPTS]


def test_a_cancelled_request_keeps_its_tokens_and_the_others_go_on(roomy):
    requests = [roomy.add(prompt, NEW) for prompt in PROMPTS]
    roomy.cancel(requests[5])
    for token in roomy.stream(requests[0]):
        if len(requests[0].tokens) == 3:
            roomy.cancel(token.request)
    toy.finish(roomy)
    assert tokens(requests) == [EXPECTED[0][:3], *EXPECTED[1:5], []]
    assert requests[0].samples[0].finish == requests[5].samples[0].finish == "cancelled"


def test_threads_stream_at_once(roomy):
    def ask(prompt):
        return [token.id for token in roomy.stream(roomy.add(prompt, NEW))]

    with concurrent.futures.ThreadPoolExecutor(6) as pool:
        assert list(pool.map(ask, PROMPTS * 4)) == EXPECTED * 4


def test_new_weights_compile_nothing_and_reuse_nothing(roomy, caplog):
    roomy.generate(PROMPTS, NEW, salt="swap")
    new = toy.weights(1)
    with jax.log_compiles():
        roomy.set_weights(jax.device_put(new, jax.devices()[0]))
        requests = roomy.generate(PROMPTS, NEW, salt="swap")
    roomy.set_weights(WEIGHTS)
    assert tokens(requests) == [toy.greedy(new, prompt, 12) for prompt in PROMPTS]
    assert requests[1].reused_tokens == 0 and not caplog.records


def test_wrong_weights_or_a_wrong_moment_change_nothing(roomy):
    with pytest.raises(ValueError, match="another structure"):
        roomy.set_weights({"head": WEIGHTS["head"]})
    with pytest.raises(ValueError, match=r"weights\['token'\] is float16"):
        roomy.set_weights(toy.weights(1) | {"token": WEIGHTS["token"].astype(np.float16)})
    request = roomy.add(PROMPTS[0], NEW)
    with pytest.raises(ValueError, match="needs an idle engine"):
        roomy.set_weights(toy.weights(1))
    assert [token.id for token in roomy.stream(request)] == EXPECTED[0]


def test_logits_of_nan_fail_only_their_request(roomy):
    broken = toy.weights()
    broken["position"][20] = np.nan
    roomy.set_weights(broken)
    good, bad = roomy.add(PROMPTS[0], NEW), roomy.add(PROMPTS[3], NEW)
    with pytest.raises(RuntimeError, match="NaN"):
        list(roomy.stream(bad))
    toy.finish(roomy)
    assert (good.tokens, bad.tokens) == (EXPECTED[0], EXPECTED[3][:4])
    roomy.set_weights(WEIGHTS)


def test_an_interrupted_step_leaves_no_page_that_passes_for_written():
    interruptions = [KeyboardInterrupt]

    def apply(*args):
        if interruptions:
            raise interruptions.pop()
        return toy.apply(*args)

    served = toy.serve(toy.spec(), apply)
    request = served.add(PROMPTS[1], NEW)
    with pytest.raises(KeyboardInterrupt):
        served.step()
    assert request.samples[0].finish == "error" and not served.busy
    assert tokens(served.generate([PROMPTS[1]], NEW)) == [EXPECTED[1]]


@pytest.mark.parametrize("option", ["cascade", "batch_invariant"])
def test_options_reach_the_model(option):
    def apply(weights, tokens, cache, meta, rows):
        assert getattr(meta, option)
        return weights["head"][:1, :2], cache

    with pytest.raises(ValueError, match=r"logits of shape \(1, 2\)"):
        toy.serve(toy.spec(), apply, **{option: True}).generate([[1]])


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ([], {}, "no tokens"),
        ("text", {}, "flat list of token ids"),
        ([1.0], {}, "flat list of token ids"),
        ([-1], {}, "token id -1"),
        ([32], {}, "vocabulary of 32"),
        ([1] * 65, {}, "past the limit of 64"),
        ([1], {"sampling": {}}, "engine.Sampling"),
        ([1], {"salt": []}, "salt must be"),
        ([1], {"adapter": "x"}, r"Engine\(adapters=\)"),
    ],
)
def test_a_bad_request_is_refused(roomy, prompt, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        roomy.add(prompt, **options)
    assert not roomy.busy


def test_a_bad_engine_is_refused():
    with pytest.raises(TypeError, match=r"engine\.Model"):
        engine.Engine(toy.apply, toy.spec())
    for options in {"backend": "xla"}, {"start_token": 0}:
        with pytest.raises(ValueError, match=next(iter(options))):
            toy.serve(toy.spec(), **options)
    with pytest.raises(TypeError, match="CacheSpec"):
        toy.serve(ja.LayerSpec(1, 8))


def test_a_run_of_decode_steps_is_planned_and_sent_once(roomy, monkeypatch):
    """Until a request joins it, which does not wait for the run to end."""
    packed = []
    monkeypatch.setattr(_runner, "pack", lambda *a, **k: packed.append(a) or pack(*a, **k))
    first = roomy.add(PROMPTS[0], NEW, salt="run")
    while len(first.tokens) < 2:
        roomy.step()
    packed.clear()
    for _ in range(5):
        roomy.step()
    assert len(first.tokens) == 7 and not packed
    second = roomy.add(PROMPTS[1], NEW, salt="run")
    roomy.step()
    assert second.reused_tokens == 0 and len(packed) == 1
    toy.finish(roomy)
    assert tokens([first, second]) == EXPECTED[:2]

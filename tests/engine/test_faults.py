"""One request's fault harms no other, and a call that raises leaves the engine usable."""

import itertools
import sys
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxattn as ja
from jaxattn import engine
from jaxattn.engine import Sampling
from tests.engine import toy
from tests.interrupts import Failed, interrupted_at, persistently

SHARED, POISON = [1 + n % 29 for n in range(40)], 0
FEW = Sampling(max_new_tokens=3)


def two_layers(weights, tokens, cache, meta, rows):
    """The second layer's keys come from the first's output, so a NaN there is stored."""
    x = (weights["token"][tokens] + weights["position"][meta.positions]).astype("float16")
    q, k, v = jnp.split(x, 3, axis=1)
    v *= jnp.where(tokens == POISON, 6e4, 1).astype("float16")[:, None, None]
    out, cache = ja.attend(cache, meta, q, k, v, layer=0, backend="xla")
    out, cache = ja.attend(cache, meta, q, out, out, layer=1, backend="xla")
    return out[rows, 0].astype("float32") @ weights["head"], cache


@pytest.fixture(scope="module")
def overflowing():
    layers = [ja.LayerSpec(1, toy.DIM)] * 2
    sizes = {"page_size": 4, "max_seq_len": 64, "max_seqs": 2, "max_step_tokens": 48}
    served = toy.serve(ja.CacheSpec(layers, dtype="float16", **sizes), two_layers)
    return served, served.generate([[*SHARED, 5]], FEW, salt="alone")[0].tokens


@pytest.mark.parametrize("new", [1, 3])
def test_a_failed_request_s_pages_do_not_stay_on_offer(overflowing, new):
    (served, wanted), salt = overflowing, f"failed {new}"
    bad = served.add([*SHARED, POISON], Sampling(max_new_tokens=new), salt=salt)
    toy.finish(served)
    assert bad.samples[0].finish == "error"
    before = served.stats().prompt_tokens
    good = served.add([*SHARED, 5], FEW, salt=salt)
    served.step()
    assert good.reused_tokens == 0
    toy.finish(served)
    assert (good.tokens, served.stats().prompt_tokens - before) == (wanted, 41)


@pytest.mark.parametrize("cancelled", [False, True])
def test_a_request_that_reused_such_pages_starts_again(overflowing, cancelled):
    (served, wanted), salt = overflowing, f"reused {cancelled}"
    bad = served.add([*SHARED, POISON], FEW, salt=salt)
    served.step()
    if cancelled:
        served.cancel(bad)
    first = served.add([*SHARED, 5], Sampling(max_new_tokens=3, n=3), salt=salt)
    served.step()
    assert first.reused_tokens == 40
    toy.finish(served)
    assert [sample.tokens for sample in first.samples] == [wanted] * 3
    assert bad.samples[0].finish == ("cancelled" if cancelled else "error")
    assert served.generate([[*SHARED, 5]], FEW, salt=salt)[0].tokens == wanted


def test_a_sample_that_starts_later_than_the_others_starts_again_too(overflowing):
    """The good request's prompt is read before the bad one's is offered, in the same step."""
    served, short = overflowing[0], SHARED[:20]
    wanted = served.generate([[*short, 5]], FEW, salt="short")[0].tokens
    bad = served.add([*short, POISON], FEW, salt="later")
    good = served.add([*short, 5], Sampling(max_new_tokens=3, n=4), salt="later")
    served.step()
    served.cancel(bad)
    toy.finish(served)
    assert [sample.tokens for sample in good.samples] == [wanted] * 4


def test_generate_finishes_the_other_requests(overflowing):
    served, wanted = overflowing
    with pytest.raises(RuntimeError, match="NaN") as raised:
        served.generate([[*SHARED, POISON], [*SHARED, 5]], FEW, salt="others")
    assert [request.tokens for request in raised.value.requests] == [[], wanted]


@pytest.mark.parametrize("new", [1, 3])
def test_a_failed_request_leaves_the_prefix_that_it_found(overflowing, new):
    served, wanted = overflowing
    served.generate([[*SHARED, 5]], FEW, salt="found")
    bad = served.add([*SHARED, POISON], Sampling(max_new_tokens=new), salt="found")
    toy.finish(served)
    [good] = served.generate([[*SHARED, 5]], FEW, salt="found")
    assert (bad.samples[0].finish, good.tokens, good.reused_tokens) == ("error", wanted, 40)


PROMPTS = toy.prompts(9, 3)
EXPECTED = [toy.greedy(toy.weights(), prompt, 3) for prompt in PROMPTS]


@pytest.fixture(scope="module")
def served():
    served = toy.serve(toy.spec(max_seqs=2, max_tokens=16))
    served.warm_up(persistent=False)
    return served


def observe(served):
    return served.busy, served.stats()


def assert_works(served):
    assert [request.tokens for request in served.generate(PROMPTS, FEW)] == EXPECTED
    assert not served.busy and served.stats().pools[0].used == 0


@pytest.mark.parametrize("every", [149, pytest.param(3, marks=pytest.mark.exhaustive)])
def test_a_step_that_is_interrupted_anywhere_ends_its_requests_and_keeps_the_totals(served, every):
    for index in itertools.count(0, every):
        requests, before = [served.add(prompt, FEW) for prompt in PROMPTS], served.stats()
        with interrupted_at(index) as raised:
            toy.finish(served)
        toy.finish(served)
        for request, wanted in zip(requests, EXPECTED, strict=True):
            [sample] = request.samples
            assert sample.finish in ("error", "length") and len(sample.logprobs) == len(
                sample.tokens
            )
            assert sample.tokens == (
                wanted if sample.finish == "length" else wanted[: len(sample.tokens)]
            )
        after = served.stats()
        assert after.preemptions >= before.preemptions and after.evictions >= before.evictions
        assert_works(served)
        if not raised:
            break
    assert index > 1000 and after.evictions


def test_preemptions_outlast_a_step_that_raises(served):
    served.generate(toy.prompts(6, 7), Sampling(max_new_tokens=8))
    served.add(PROMPTS[0], FEW)
    before = served.stats()
    with interrupted_at(40, error=Failed) as raised:
        served.step()
    assert raised and served.stats().preemptions == before.preemptions > 0


def test_the_other_methods_change_nothing_if_they_are_interrupted(served):
    assert_works(served)
    request = persistently(lambda: served.add(PROMPTS[0], FEW), lambda: observe(served))
    toy.finish(served)
    assert request.tokens == EXPECTED[0]

    def with_tokens():
        return served.generate(PROMPTS[:1], FEW)[0].tokens, served.stats().pools[0].cached

    persistently(lambda: served.set_weights(toy.weights(1)), with_tokens, every=13)
    assert served.stats().pools[0].cached == 0
    served.set_weights(toy.weights())
    assert_works(served)


def test_an_interrupted_warm_up_keeps_the_reusable_pages(served):
    def progress(done, *_):
        if done == 2:
            raise KeyboardInterrupt

    served.generate(PROMPTS[:1], FEW)
    before = observe(served)
    with pytest.raises(KeyboardInterrupt):
        served.warm_up(progress, persistent=False)
    assert observe(served) == before
    [request] = served.generate(PROMPTS[:1], FEW)
    assert (request.reused_tokens, request.tokens) == (8, EXPECTED[0])


def test_generate_adds_all_its_prompts_or_none(served):
    with pytest.raises(ValueError, match="token id -1"):
        served.generate([PROMPTS[0], [-1]], FEW)
    assert not served.busy


def test_cancel_and_stream_take_a_request(served):
    [request] = served.generate(PROMPTS[:1], FEW)
    for call in served.cancel, lambda x: next(served.stream(x)):
        with pytest.raises(TypeError, match=r"the Request that add returned.*got Sample"):
            call(request.samples[0])


def test_weights_that_were_donated_elsewhere(served):
    served.set_weights(weights := jax.tree.map(jnp.array, toy.weights()))
    updated = jax.jit(lambda w: jax.tree.map(lambda x: x + 0, w), donate_argnums=0)(weights)
    with pytest.raises(ValueError, match=r"donated.*set_weights"):
        served.generate(PROMPTS, FEW)
    with pytest.raises(ValueError, match="donated"):
        served.set_weights(weights)
    with pytest.raises(ValueError, match="donated"):
        engine.Engine(engine.Model(toy.apply, weights, toy.VOCAB), served.spec)
    served.set_weights(updated)
    assert_works(served)


def no_attention(weights, tokens, cache, meta, rows):
    return jnp.zeros((len(rows), toy.VOCAB)), cache


def lines_run(call):
    """The work in our code, which unlike its time is the same on every machine."""
    count = 0

    def trace(frame, event, _):
        nonlocal count
        count += 1
        return trace if "jaxattn" in frame.f_code.co_filename else None

    sys.settrace(trace)
    try:
        call()
    finally:
        sys.settrace(None)
    return count


@pytest.mark.parametrize(("prompts", "n", "max_seqs"), [(1, 0, 256), (0, 1, 256), (0, 1, 2)])
def test_work_is_linear_in_requests_and_samples(prompts, n, max_seqs):
    served = toy.serve(toy.spec(max_seqs=max_seqs, max_step_tokens=256), no_attention)

    def work(size):
        job = [[1]] * max(prompts * size, 1), Sampling(max_new_tokens=2, n=max(n * size, 1))
        served.generate(*job)  # It compiles.
        return lines_run(lambda: served.generate(*job))

    assert work(256) < 4.4 * work(64)


def test_samples_share_one_copy_of_their_prompt():
    sizes = {"page_size": 256, "max_seq_len": 2**15 + 2, "max_tokens": 2**18}
    served = toy.serve(toy.spec(max_seqs=256, max_step_tokens=2**15, **sizes), no_attention)
    job = [np.ones(2**15, int)], Sampling(max_new_tokens=2, n=256)
    served.generate(*job, salt="compiling")
    tracemalloc.start()
    served.generate(*job)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 32 * job[0][0].nbytes

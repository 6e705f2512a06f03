"""Recurrent state under a manager. `Toy` checks every output of every step."""

import dataclasses

import jax
import numpy as np
import pytest

import jaxattn as ja
from tests.interrupts import Persistent
from tests.recurrent.toy import Toy, embed, spec_of, step, text

HYBRID = spec_of(("delta", "attention", "mamba", "window"), max_rollback=3)
PLAIN = spec_of()
SMALL = spec_of(("delta", "attention"), snapshot_tokens=8, max_step_tokens=32, max_snapshots=3)
CUSTOM = spec_of(("custom", "mamba"), snapshot_tokens=8, max_step_tokens=32, max_rollback=2)


def test_prefill_and_decode_share_a_step():
    toy = Toy(HYBRID)
    toy.add("a", text(0, 9)), toy.add("b", text(1, 1)), toy.add("c", text(2, 70), chunk=1 + 64)
    toy.feed(c=[5], a=text(3, 130), b=[])
    toy.feed(b=[7, 8], a=[1], c=text(4, 5))


@pytest.mark.parametrize("chunk", [256, 100, 37])
@pytest.mark.parametrize("spec", [HYBRID, spec_of(["mamba"])], ids=["hybrid", "no attention"])
def test_reuse_ends_at_a_snapshot_however_steps_were_cut(spec, chunk):
    toy, shared = Toy(spec), text(0, 600)
    toy.add("a", shared, chunk=chunk)
    assert toy.serve(shared[:300] + text(1, 9)) == 256
    assert toy.serve(shared) == 512
    assert toy.serve(shared[:257]) == 256
    assert toy.serve(shared[:256]) == 0
    assert toy.serve(shared, max_reuse=511) == 257  # Where an earlier one was released.
    assert toy.serve(shared, salt="other") == 0
    assert spec.page_size == 16 and toy.manager.stats().reused_tokens == 256 + 512 + 256 + 257


@pytest.mark.parametrize("suspended", [False, True])
def test_a_chats_next_turn_resumes_where_the_last_ended(suspended):
    toy, prompt, answer = Toy(PLAIN), text(0, 202), text(1, 100)
    toy.add("a", prompt)
    toy.feed(a=answer[:90]), toy.decode_ahead(9, a=answer[90:99])
    toy.manager.extend("a", answer)  # Late, and with the last sampled token, which never ran.
    if suspended:
        toy.manager.suspend("a")
    toy.manager.release("a")
    assert toy.serve(prompt + answer + text(2, 5)) == 301
    assert toy.serve(prompt + answer[:70]) == 256


def test_a_state_whose_ids_were_never_told_is_not_reused():
    toy, prompt = Toy(SMALL), text(0, 10)
    toy.add("a", prompt)
    toy.feed(a=text(1, 9)), toy.feed(a=[1])
    toy.manager.release("a")
    assert toy.states().cached == 1
    assert toy.serve(prompt + text(1, 9) + [1, 2]) == 8


def test_reuse_needs_the_pages_too():
    toy, prompt = Toy(dataclasses.replace(SMALL, max_tokens=64, max_snapshots=20)), text(0, 40)
    toy.serve(prompt)
    toy.serve(text(1, 40))  # It takes all pages but the first.
    assert toy.states().evictions == 0
    assert toy.serve([*prompt, 1]) == 16


def test_rejected_drafts_leave_no_trace():
    toy, rng = Toy(HYBRID), np.random.default_rng(0)
    toy.add("a", text(0, 250)), toy.add("b", text(1, 2))
    for turn in range(8):
        toy.feed(a=text(10 + turn, 4), b=text(20 + turn, 4))
        for name in "ab":
            toy.truncate(name, len(toy.tokens[name]) - rng.integers(0, 5))
        toy.manager.extend("a", toy.tokens["a"], start=0)
    for token in 1, 2, 3:  # As a draft model makes them.
        toy.feed(a=[token])
    toy.truncate("a", len(toy.tokens["a"]) - 3)
    toy.feed(a=[4])
    assert toy.serve(toy.tokens["a"]) == 256


def test_truncate_takes_back_the_last_step_or_the_rollback_and_no_more():
    toy = Toy(spec_of(max_rollback=3))
    toy.add("a", text(0, 30)), toy.feed(a=text(1, 20))
    for length in 0, 29, 31, 46:
        with pytest.raises(ValueError, match=r"those at \[30, 47, 48, 49, 50\].*max_rollback=3"):
            toy.truncate("a", length)
    assert toy.manager.length("a") == 50
    toy.truncate("a", 47), toy.truncate("a", 30)
    toy.feed(a=text(2, 3))


def test_a_step_that_never_ran_leaves_no_snapshot():
    toy, prompt = Toy(SMALL), text(0, 30)
    toy.add("a", prompt[:9])
    toy.manager.extend("a", prompt[9:])
    toy.cache, _ = toy.manager.prepare(toy.cache, {"a": 21})
    toy.manager.truncate("a", 9)
    assert toy.states().cached == 1
    assert toy.serve(prompt) == 8


def test_forks_share_a_state_until_they_step():
    toy = Toy(PLAIN)
    toy.add("a", text(0, 20)), toy.fork("a", "b"), toy.fork("a", "c")
    assert toy.states().used == 1
    toy.feed(a=[1], b=[2, 3])
    toy.manager.release("a")
    toy.decode_ahead(9, b=text(1, 9), c=text(2, 4))
    toy.feed(c=[4], b=[5])


@pytest.mark.parametrize("spec", [SMALL, CUSTOM], ids=["built in", "custom"])
def test_a_reserved_loop_takes_snapshots_and_keeps_its_rollback(spec):
    toy = Toy(spec)
    toy.add("a", text(0, 5)), toy.add("b", text(1, 7))
    toy.decode_ahead(14, a=text(2, 14), b=[9])
    toy.manager.extend("a", text(2, 14))
    assert toy.serve(toy.tokens["a"][:17]) == 16
    toy.truncate("a", 19 - max(spec.max_rollback, 1)), toy.truncate("b", 7)
    toy.feed(a=[1], b=[2])


def test_a_reserved_loop_overwrites_no_snapshot_and_no_forks_state():
    toy, prompt = Toy(SMALL), text(0, 8)
    toy.add("a", prompt), toy.add("b", text(1, 5)), toy.fork("b", "c")
    toy.decode_ahead(14, a=[1, 2, 3], b=[4, 5, 6])
    toy.feed(c=[7])
    assert toy.serve([*prompt, 9]) == 8


def test_a_sequence_released_in_a_reservation_offers_no_overwritten_state():
    toy, prompt = Toy(SMALL), text(0, 5)
    toy.add("a", prompt)
    toy.cache, meta = toy.manager.reserve(toy.cache, ["a"], 6)
    for token in range(4):
        _, toy.cache = step(toy.cache, meta, embed([token]))
        meta = ja.advance(meta)
    toy.manager.release("a"), toy.manager.commit(meta)
    assert toy.states().used == 0
    assert toy.serve([*prompt, 1]) == 0


def test_a_custom_state_is_known_only_where_a_step_ends():
    toy, prompt = Toy(CUSTOM), text(0, 30)
    toy.add("a", prompt, chunk=12)  # Of the multiples of 8, only 24 ends a step.
    assert [toy.serve([*prompt[:n], 0]) for n in (23, 29)] == [0, 24]
    with pytest.raises(ValueError, match=r"\[24, 30\].*where a step ended"):
        toy.truncate("a", 29)
    toy.feed(a=[1]), toy.feed(a=[2])
    toy.truncate("a", 30), toy.feed(a=[3, 4])


def test_snapshots_leave_by_priority_and_then_by_age():
    toy, prompts = Toy(SMALL), [text(seed, 6) for seed in range(5)]
    toy.serve(prompts[0], priority=90)
    for prompt in prompts[1:]:
        toy.serve(prompt)
    assert (toy.states().cached, toy.states().evictions) == (3, 2)
    reused = [toy.manager.add(i, [*prompt, 1]) for i, prompt in enumerate(prompts[:4])]
    assert reused == [6, 0, 0, 6]


def test_a_long_prompts_snapshots_push_out_none_of_a_higher_priority():
    toy = Toy(SMALL)
    toy.serve(text(0, 6), priority=90), toy.serve(text(1, 63))
    assert [toy.serve([*text(0, 6), 1]), toy.states().cached] == [6, 3]


def test_no_snapshots():
    toy, prompt = Toy(dataclasses.replace(SMALL, max_snapshots=0)), text(0, 30)
    assert [toy.serve(prompt), toy.serve([*prompt, 1]), toy.states().cached] == [0, 0, 0]


def test_snapshots_and_suspended_states_come_back_from_the_host():
    toy, prompt = Toy(SMALL, host_bytes=2 * SMALL.nbytes), text(0, 20)
    toy.serve(prompt)
    for seed in range(1, 9):  # Each holds two states, and there are 11.
        toy.add(f"s{seed}", text(seed, 5), chunk=3)
        toy.manager.suspend(f"s{seed}")
    assert toy.states().offloads >= 8
    assert toy.serve([*prompt, 1]) == 20
    toy.manager.resume("s1"), toy.manager.resume("s2")
    toy.truncate("s2", 3)
    toy.feed(s1=[1], s2=[2])
    assert toy.states().restores == 3


def test_with_no_host_tier_suspended_states_can_fill_the_pool():
    toy = Toy(SMALL)
    for seed in range(11):
        toy.add(f"s{seed}", text(seed, 3))
        toy.manager.suspend(f"s{seed}")
    with pytest.raises(ja.CacheFull, match="1 more recurrent states, and 0 can be had"):
        toy.add("a", [1])
    toy.manager.release("s0"), toy.feed(a=[1])


@pytest.mark.parametrize("how", ["disowned", "new weights"])
def test_withdrawn_states_are_not_reused(how):
    toy, prompt = Toy(CUSTOM), text(0, 20)
    toy.add("a", prompt[:16], chunk=8)
    assert toy.manager.add("early", [*prompt[:16], 1]) == 16
    toy.manager.release("early")
    if how == "new weights":
        toy.manager.drop_reusable()
    toy.feed(a=text(1, 8)), toy.manager.extend("a", text(1, 8))
    toy.manager.release("a", reusable=how != "disowned")
    assert toy.manager.add("b", [*toy.tokens["a"], 1]) == 0
    assert (toy.states().used, toy.states().cached) == (0, 0)


def test_an_interrupted_call_changes_nothing():
    toy, prompt = Toy(SMALL, host_bytes=SMALL.nbytes // 2), text(0, 20)
    toy.manager = persistent = Persistent(toy.manager, every=7)
    toy.serve(prompt), toy.serve(text(1, 30)), toy.add("a", [*prompt, 1]), toy.fork("a", "b")
    toy.manager.suspend("b"), toy.decode_ahead(14, a=text(2, 14)), toy.manager.resume("b")
    toy.feed(a=[1], b=[2, 3]), toy.truncate("b", 21), toy.feed(b=[4])
    assert persistent.tries["prepare"] > 100 and toy.states().restores


def test_warm_up_leaves_nothing_to_compile(caplog):
    toy = Toy(SMALL, host_bytes=SMALL.nbytes)
    toy.serve(text(0, 3))
    toy.cache = toy.manager.warm_up(toy.cache)
    with jax.log_compiles():
        reused = [toy.serve(text(seed % 3, 25 + seed)) for seed in range(1, 6)]
    assert reused[-1] == 27 and toy.states().restores and "Compiling" not in caplog.text

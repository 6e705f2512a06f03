import numpy as np
import pytest

from jaxattn.cache._manager.queue import EvictionQueue
from tests.cache.toy import Toy, text

WINDOWS = pytest.mark.parametrize("windows", [(None,), (None, 40)], ids=str)


@WINDOWS
def test_generated_tokens_are_reused_though_their_ids_came_late(windows):
    toy, prompt, generated = Toy(windows), text(0, 202), text(1, 500)
    toy.add("a", prompt)
    toy.feed("a", generated[:-1])  # The last one is sampled, and never fed.
    toy.manager.extend("a", generated)
    toy.manager.release("a")
    assert toy.serve([*prompt, *generated, 7]) == 701


@WINDOWS
@pytest.mark.parametrize("length", [1, 5, 16, 64, 70])
def test_a_wholly_cached_prompt_leaves_one_token(windows, length):
    toy = Toy(windows)
    assert [toy.serve(text(0, length)) for _ in range(3)] == [0, length - 1, length - 1]


def test_a_partly_matching_page_is_copied_and_both_stay_right():
    toy, prompt = Toy(), text(0, 45)
    toy.add("a", prompt)
    assert toy.add("b", [*prompt[:37], *text(1, 9)]) == 37
    toy.feed("a", [1, 2])
    assert toy.pages() == (4, 0)
    assert toy.serve([*prompt[:37], *text(1, 5), 3]) == 42  # The nearer of two siblings.


def test_a_partial_hit_needs_no_spare_page():
    toy = Toy(max_tokens=32)
    assert [toy.serve(text(0, 32)) for _ in range(2)] == [0, 31]


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({"adapter": "x"}, {"adapter": "y"}),
        ({"adapter": "x"}, {"salt": "x"}),
        ({"adapter": "x"}, {}),
        ({"salt": "1"}, {"salt": 1}),
        ({"salt": "x"}, {"salt": b"x"}),
        ({"salt": ""}, {}),
        ({"adapter": "ab", "salt": "c"}, {"adapter": "a", "salt": "bc"}),
        ({"adapter": ("x", 1)}, {"adapter": ("x", 2)}),
    ],
)
def test_adapter_and_salt_keep_pages_apart(first, second):
    toy = Toy()
    assert [toy.serve(text(0, 40), **labels) for labels in (first, second, first)] == [0, 0, 39]


def test_max_reuse():
    toy = Toy()
    assert [toy.serve(text(0, 40), max_reuse=n) for n in (None, 0, 21)] == [0, 0, 21]
    stats = toy.manager.stats()
    assert (stats.prompt_tokens, stats.reused_tokens, stats.hit_rate) == (120, 21, 21 / 120)


def test_only_written_tokens_are_offered():
    toy, prompt = Toy(), text(0, 100)
    toy.manager.add("a", prompt)
    toy.tokens["a"] = []
    assert toy.manager.add("b", prompt) == 0
    toy.feed("a", prompt[:40])
    assert toy.manager.add("c", prompt) == 32


def test_a_step_that_is_taken_back_offers_nothing():
    toy = Toy()
    for name in "ab":
        toy.manager.add(name, text(ord(name), 40))
    toy.cache, _ = toy.manager.prepare(toy.cache, {"a": 40, "b": 40})
    for name in "ab":
        toy.manager.truncate(name, 0)
    assert toy.pages() == (0, 0)
    assert toy.serve(text(ord("b"), 40)) == 0


@pytest.mark.parametrize(("told_again", "reused"), [(False, 14), (True, 17)])
def test_ids_never_shift_after_a_step_is_taken_back(told_again, reused):
    toy, prompt = Toy(), text(0, 14)
    toy.add("a", prompt)
    toy.manager.extend("a", [10])
    toy.cache, _ = toy.manager.prepare(toy.cache, {"a": 1})
    toy.manager.truncate("a", 14)
    if told_again:
        toy.manager.extend("a", [10], start=14)
    for token in 10, 11, 12:
        toy.feed("a", [token])
        toy.manager.extend("a", [token + 1])
    toy.manager.release("a")
    assert toy.serve([*prompt, 11, 12, 13, 0]) == 14
    assert toy.serve([*prompt, 10, 11, 12, 0]) == reused


@pytest.mark.parametrize(("told_again", "reused"), [(False, 0), (True, 21)])
def test_a_prompt_that_is_taken_back_and_read_again(told_again, reused):
    toy, prompt = Toy(), text(0, 20)
    toy.manager.add("a", prompt)
    toy.cache, _ = toy.manager.prepare(toy.cache, {"a": 20})
    toy.manager.truncate("a", 0)
    if told_again:
        toy.manager.extend("a", prompt, start=0)
    toy.tokens["a"] = []
    toy.feed("a", [*prompt, 5])
    toy.manager.extend("a", [5])
    toy.manager.release("a")
    assert toy.serve([5, 0]) == 0
    assert toy.serve([*prompt, 5, 0]) == reused


def test_rejected_drafts_are_not_offered():
    toy, prompt = Toy(), text(0, 14)
    toy.add("a", prompt)
    toy.feed("a", [1, 2, 3, 4])
    toy.manager.extend("a", [1, 2, 3, 4])
    toy.truncate("a", 15)
    toy.feed("a", [8, 9])
    toy.manager.extend("a", [8, 9])
    toy.manager.release("a")
    assert toy.serve([*prompt, 1, 2, 3, 4, 0]) == 15
    assert toy.serve([*prompt, 1, 8, 9, 0]) == 17


def test_after_a_weight_update_a_prompt_runs_cold():
    toy = Toy(host_pages=8, max_tokens=128)
    for seed in range(3):
        toy.serve(text(seed, 48))
    toy.add("running", text(5, 20))
    toy.manager.drop_reusable()
    toy.manager.release("running")  # Its pages are from the old weights.
    assert (toy.pages(), toy.manager.stats().pools[0].on_host) == ((0, 0), 0)
    toy.weights = 2.0
    assert [toy.serve(text(seed, 48)) for seed in (0, 2, 5, 5)] == [0, 0, 0, 47]


def test_a_match_needs_its_window_in_every_pool():
    toy, prompt = Toy((None, 20), max_seqs=1, max_step_tokens=32), text(0, 300)
    toy.serve(prompt)  # The window pool has room only for the last pages.
    assert toy.serve([*prompt, 1]) == 300
    assert toy.serve(prompt[:100]) == 0


def cached_prefix(toy, prompt):
    """How much of `prompt` is cached. Counts as a use."""
    reused = toy.manager.add("probe", [*prompt, 0])
    toy.manager.release("probe")
    return reused


def test_eviction_goes_by_priority_then_age_and_leaves_first():
    toy = Toy(max_tokens=9 * 16)
    for seed, priority in enumerate((90, 35, 35)):
        toy.serve(text(seed, 48), priority=priority)
    cached_prefix(toy, text(1, 48))
    toy.add("new", text(9, 64))
    assert [cached_prefix(toy, text(seed, 48)) for seed in range(3)] == [48, 32, 0]
    assert toy.manager.stats().evictions == 4


def test_a_prefix_computed_twice_outlives_the_pages_that_follow_it():
    toy, shared = Toy(max_tokens=8 * 16), text(0, 32)
    toy.add("a", shared)
    toy.add("b", shared + text(1, 32), max_reuse=0)
    toy.manager.release("a")
    toy.manager.release("b")
    toy.add("new", text(9, 5 * 16))
    assert cached_prefix(toy, shared + text(1, 32)) == 48


def test_the_queue_stays_small_in_a_cache_that_never_fills():
    queue, blocks = EvictionQueue(8), np.arange(8, dtype=np.int32)
    queue.push(blocks[4:], np.full(4, 50))
    for _ in range(1000):
        queue.remove(blocks[:4])
        queue.push(blocks[:4], np.array([60, 0, 60, 50]))
    assert sum(run.size for runs in queue._runs.values() for _, run in runs) <= 16
    assert queue.pop(9).tolist() == [1, 4, 5, 6, 7, 3, 0, 2]


@pytest.mark.parametrize("with_start", [False, True])
def test_a_fork_whose_ids_come_late_never_gives_a_page_the_wrong_ones(with_start):
    toy, prompt, before, after = Toy(), text(0, 16), text(1, 16), text(2, 16)
    toy.add("a", prompt)
    toy.feed("a", before)
    toy.fork("a", "b")
    toy.feed("b", after)
    if with_start:
        for start, ids in (32, after), (0, after):
            with pytest.raises(ValueError, match="from position 16 on"):
                toy.manager.extend("b", ids, start=start)
        toy.manager.extend("b", prompt + before + after, start=0)
    else:
        toy.manager.extend("b", after)
    toy.manager.release("b")
    assert toy.serve([*prompt, *after, 1]) == 16
    assert toy.serve([*prompt, *before, *after, 1]) == (48 if with_start else 16)


def test_truncating_leaves_what_others_hold_and_the_prompt_on_offer():
    toy, prompt = Toy(), text(0, 40)
    toy.add("a", prompt)
    toy.feed("a", [1, 2, 3])
    toy.truncate("a", 41)
    assert toy.add("b", prompt) == 39
    toy.truncate("a", 0)
    assert toy.serve(prompt) == 39


def test_a_running_twin_takes_over_when_the_first_copy_is_evicted():
    toy, prompt = Toy(max_tokens=6 * 16), text(0, 48)
    toy.add("a", prompt)
    toy.add("b", prompt, max_reuse=0)
    toy.manager.release("a")
    toy.serve(text(1, 48))
    assert toy.serve([*prompt, 1]) == 48

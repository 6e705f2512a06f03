"""Reuse in pools that give pages back behind a window."""

import pytest

import jaxattn as ja
from tests.cache.toy import Toy, text


class Chats:
    """A manager with no model, so that long conversations are quick."""

    def __init__(self, windows=(64, None), host_bytes=0, **options):
        sizes = {"max_seqs": 8, "max_seq_len": 2048, "max_step_tokens": 256} | options
        self.spec = ja.CacheSpec([ja.LayerSpec(1, 1, window) for window in windows], **sizes)
        self.manager = ja.CacheManager(self.spec, host_bytes=host_bytes)
        self.cache = ja.KVCache.create(self.spec)

    def turn(self, prompt, reply=(), **options):
        reused = self.manager.add(0, prompt, **options)
        self.manager.extend(0, reply)
        while left := len(prompt) + len(reply) - self.manager.length(0):
            self.cache, _ = self.manager.prepare(self.cache, {0: min(left, 256)}, pad_to=256)
        self.manager.release(0)
        return reused


@pytest.mark.parametrize(
    ("count", "options"),
    [
        (4, {}),
        (12, {}),
        (4, {"host_bytes": 2**12}),
        (4, {"max_seqs": 1, "max_tokens": 8192}),
        (40, {"max_tokens": 2**16}),
    ],
)
def test_conversations_that_take_turns_reuse_all_that_they_would_with_no_window(count, options):
    chats, said = Chats(**options), [[seed, *text(seed, 1200)] for seed in range(count)]
    for length, known in (1000, 0), (1040, 1020), (1080, 1060), (1120, 1100):
        reused = [chats.turn(own[:length], own[length:][:20]) for own in said]
        assert reused == [known] * count


def test_pages_behind_a_window_go_first_whatever_their_priority():
    chats = Chats()
    chats.turn(text(0, 1000), priority=0)
    chats.turn(text(1, 2000), priority=100)
    assert chats.turn(text(0, 1100)) == 1000


def test_a_system_prompt_s_window_stays_once_a_prompt_has_parted_there():
    """The first request gives no sign of where its system prompt ends."""
    chats, system = Chats(), text(0, 500)
    reused = [chats.turn(system + text(seed, 1400)) for seed in range(1, 30)]
    assert reused[2:] == [500] * 27


def test_a_prompt_sent_again_is_found_behind_a_long_reply():
    chats = Chats()
    chats.turn(text(0, 300), text(1, 1700))
    assert chats.turn(text(0, 300)) == 299


def test_an_earlier_turn_can_be_answered_again():
    chats = Chats()
    chats.turn(text(0, 300))
    chats.turn(text(0, 300) + text(1, 1700))
    assert chats.turn(text(0, 300) + text(2, 10)) == 300


def test_a_match_needs_no_page_between_the_sinks_and_the_window():
    streaming = ja.sparse.StreamingConfig(sink_tokens=4, window_size=8)
    sizes = {"page_size": 4, "max_seqs": 1, "max_tokens": 64, "max_seq_len": 256}
    spec = ja.CacheSpec([ja.LayerSpec(1, 1)], max_step_tokens=16, sparse=streaming, **sizes)
    cache, manager = ja.KVCache.create(spec), ja.CacheManager(spec)
    manager.add("a", text(0, 160))
    for _ in range(10):
        cache, _ = manager.prepare(cache, {"a": 16})
    manager.release("a")
    assert manager.stats().evictions > 20
    for prompt, reused in (text(0, 170), 160), (text(0, 160), 159), (text(0, 8) + [0] * 150, 4):
        assert manager.add("b", prompt) == reused
        manager.release("b")


def test_a_model_of_only_window_layers_goes_on_from_its_last_window():
    toy = Toy((20,), max_seqs=1, max_step_tokens=32)
    toy.serve(text(0, 300))
    assert toy.serve(text(0, 310)) == 300


@pytest.mark.parametrize("windows", [(20,), (20, None)])
def test_a_sequence_that_failed_leaves_only_what_it_found(windows):
    toy = Toy(windows, max_step_tokens=64)
    toy.serve(text(0, 32))
    before = [toy.pages(pool) for pool in range(len(windows))]
    toy.add("bad", text(0, 150))
    toy.fork("bad", "worse")
    for name in "worse", "bad":
        toy.feed(name, [1])
    for name in "bad", "worse":
        toy.manager.release(name, reusable=False)
    assert [toy.pages(pool) for pool in range(len(windows))] == before
    assert toy.serve(text(0, 150)) == 32


def test_a_full_window_pool_names_the_field_that_helps():
    def reserve(**options):
        chats = Chats(max_seqs=1, **options)
        chats.manager.add(0, [])
        chats.manager.reserve(chats.cache, [0], 1000)

    with pytest.raises(ja.CacheFull, match="raise max_step_tokens"):
        reserve()
    reserve(max_step_tokens=1000)
    with pytest.raises(ja.CacheFull, match="raise max_bytes"):
        reserve(max_step_tokens=1000, max_bytes=2000)

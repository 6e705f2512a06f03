"""`CacheManager.events`. The state machines check that they add up to what is cached."""

from tests.cache.stored import Stored, filled, opened
from tests.cache.toy import text
from tests.cache.travel_machine import Router, rows_on_disk

A, B = (text(seed, 22) for seed in range(2))


def test_events_follow_a_page_through_the_tiers(tmp_path):
    toy = Stored(tmp_path, host_bytes=64, max_events=100, sizes={"max_tokens": 4})
    for seed in range(3):
        toy.serve(text(seed, 4))
    toy.finish_writes()
    events = toy.manager.events()
    own = [event for event in events if event.tokens == tuple(text(0, 4))]
    assert [(event.kind, event.tier) for event in own] == [
        ("stored", "device"),
        ("stored", "host"),
        ("removed", "device"),
        ("removed", "host"),
        ("stored", "disk"),
    ]
    assert {(event.pool, event.key, event.parent) for event in own} == {(0, own[0].key, None)}
    assert [event.serial for event in events] == [*range(len(events))]
    assert toy.manager.events() == []


def test_events_chain_pages_and_show_an_overflow():
    toy = Stored(max_events=4)
    toy.serve(A[:10], salt="s")
    first, second, last = toy.manager.events()
    assert (second.parent, last.parent, last.tokens) == (first.key, second.key, tuple(A[8:10]))
    assert first.parent is not None
    toy.serve(B)
    assert [event.serial for event in toy.manager.events()] == [5, 6, 7, 8]


def test_events_tell_of_another_process_s_changes_however_many(tmp_path):
    toy, router = Stored(tmp_path, max_events=100), Router()
    for prompt in A, B:
        filled(tmp_path, prompt)
        with opened(tmp_path) as db:  # As if more had happened than the log holds.
            db.execute("DELETE FROM blocks WHERE id = (SELECT min(id) FROM blocks)")
            db.execute("DELETE FROM log WHERE serial < (SELECT max(serial) FROM log)")
        router.hear(toy.manager.events())
        assert len(router.cached) == len(rows_on_disk(tmp_path))
    assert len(router.cached) == 10

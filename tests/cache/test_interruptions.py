"""A call of the manager that raises has changed nothing, wherever it was."""

import signal

import jax
import numpy as np
import pytest

import jaxattn as ja
from jaxattn._support import undo
from jaxattn.cache._manager.transfers import Transfers
from tests.cache.toy import Toy, text
from tests.interrupts import Failed, Persistent
from tests.support import mesh_of

EVERYWHERE = pytest.mark.exhaustive
WAYS = [
    (KeyboardInterrupt, 41),
    (Failed, 29),
    pytest.param(KeyboardInterrupt, 1, marks=EVERYWHERE),
    pytest.param(Failed, 1, marks=EVERYWHERE),
]


def busy_day(**options):
    """Every method, with pages that are copied, evicted, dropped, offloaded and restored."""
    sizes = {"page_size": 4, "max_seq_len": 32, "max_seqs": 2, "max_step_tokens": 16}
    toy = Toy((None, 5), max_tokens=24, max_rollback=2, host_pages=4, **sizes)
    toy.cache = toy.manager.warm_up(toy.cache)
    toy.manager = manager = Persistent(toy.manager, **options)
    toy.add("a", text(0, 10))
    toy.fork("a", "b")
    toy.feed("b", [1, 2])
    manager.extend("b", [1, 2])
    toy.truncate("b", 11)
    manager.release("b")
    manager.suspend("a")
    toy.serve(text(1, 21))
    manager.resume("a")
    toy.feed("a", [3])
    toy.cache, meta = manager.reserve(toy.cache, ["a"], 2)
    manager.commit(meta)
    manager.release("a", reusable=False)
    assert toy.serve([*text(1, 21)[:19], 7]) > 0
    assert all(pool.restores and pool.offloads for pool in manager.stats().pools[:1])
    manager.drop_reusable()
    return toy


@pytest.mark.parametrize(("error", "every"), WAYS)
def test_every_method_wherever_it_is_interrupted(error, every):
    toy = busy_day(error=error, every=every)
    assert toy.manager.tries["prepare"] > 1000 / every
    toy.cache = toy.manager.warm_up(toy.cache)
    toy.serve(text(2, 9))
    untested = {name for name in vars(ja.CacheManager) if name[0] != "_"} - {*toy.manager.tries}
    elsewhere = {"prepare_encoder", "export_pages", "import_pages", "flush", "events"}
    assert untested == {"length", *elsewhere}  # The state machine interrupts those.


def test_a_change_that_is_not_recorded_is_noticed(monkeypatch):
    monkeypatch.setattr(undo, "keep_end", lambda *_: None)
    with pytest.raises(AssertionError, match="changed the state"):
        busy_day(every=23)


def test_a_page_that_is_not_put_back_is_noticed(monkeypatch):
    """The copy of "a"'s last page lands on the one page of another prompt, which is evicted."""

    def scene():
        toy = Toy(max_tokens=32, max_seq_len=32)
        toy.serve(text(1, 16))
        toy.add("a", text(0, 5))
        toy.fork("a", "b")
        with monkeypatch.context() as patch, pytest.raises(Failed):
            patch.setattr("jaxattn.cache._step._unpack", fail)
            toy.feed("b", [1])
        for name in "ab":
            toy.manager.release(name)
        assert toy.serve([*text(1, 16), 0]) == 16

    def fail(*_):
        raise Failed

    scene()
    monkeypatch.setattr(Transfers, "protect", lambda *_: None)
    with pytest.raises(AssertionError, match="Not equal"):
        scene()


def test_a_step_that_could_not_compile_takes_its_own_pages_the_next_time():
    toy = Toy(max_seq_len=48)
    toy.add("a", [1])
    toy.manager.add("b", text(0, 9))
    toy.tokens["b"], before = [], toy.manager.stats()
    with jax.no_tracing(), pytest.raises(RuntimeError, match="no_tracing"):
        toy.feed("b", text(0, 9))
    assert (toy.manager.stats(), toy.manager.length("b")) == (before, 0)
    toy.feed("b", text(0, 9))
    toy.feed("a", [2])


def test_a_shard_s_step():
    spec = ja.CacheSpec([ja.LayerSpec(1, 2)], max_seq_len=32, max_seqs=1)
    mesh = mesh_of((2,), ("data",))
    shards = ja.DataShards(ja.KVCache.create(spec, mesh=mesh, batch_axis="data"))
    for index in shards.local:
        manager = ja.CacheManager(spec)
        manager.add("a", [1, 2, 3])
        with jax.no_tracing(), pytest.raises(RuntimeError, match="no_tracing"):
            shards.prepare(index, manager, {"a": 3})
        shards.prepare(index, manager, {"a": 3})
    np.testing.assert_array_equal(shards.join()[1].positions, [0, 1, 2, 0] * 2)


def test_ctrl_c_is_held_back_for_the_program_s_own_handler():
    events = []
    before = signal.signal(signal.SIGINT, handler := lambda *_: events.append("handled"))
    try:
        undo.uninterrupted(lambda: (signal.raise_signal(signal.SIGINT), events.append("done")))()
        assert events == ["done", "handled"] and signal.getsignal(signal.SIGINT) is handler
    finally:
        signal.signal(signal.SIGINT, before)

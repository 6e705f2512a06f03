"""The disk tier, while nothing goes wrong with the disk."""

import gc
import threading
import weakref

import jax
import numpy as np
import psutil
import pytest

import jaxattn as ja
from jaxattn.cache._manager import transfers
from jaxattn.cache._manager.store import database, writer
from jaxattn.cache._manager.store.layout import Layout
from tests.cache.stored import Stored, filled
from tests.cache.toy import text
from tests.cache.travel_machine import Router, folder_bytes, rows_on_disk
from tests.interrupts import Failed, Persistent
from tests.recurrent import toy as recurrent
from tests.support import EXHAUSTIVE, MATRIX

A, B, C = (text(seed, 22) for seed in range(3))


@pytest.fixture
def held(monkeypatch):
    """No write goes ahead until the event is set."""
    go, write = threading.Event(), writer.Writer._write
    monkeypatch.setattr(writer.Writer, "_write", lambda *args: go.wait(60) and write(*args))
    yield go
    go.set()


@pytest.mark.parametrize("host_bytes", [0, 256])
def test_evicted_pages_come_back_with_no_flush(tmp_path, host_bytes):
    toy = Stored(tmp_path, host_bytes=host_bytes)
    prompts = [text(seed, 30) for seed in range(4)]
    assert [toy.serve(prompt) for prompt in prompts * 2] == [0] * 4 + [29] * 4
    toy.finish_writes()
    assert toy.serve([*prompts[0][:13], 5, 5]) == 13


def test_a_restart_finds_what_was_flushed_under_the_same_names(tmp_path):
    toy = filled(tmp_path, A)
    toy.add("running", B, adapter="an-adapter", salt="a-secret")
    toy.flush()
    toy.feed("running", [1])
    assert Stored(tmp_path, model_id="other").would_reuse(A) == 0
    assert Stored(tmp_path, windows=(5,)).would_reuse(A) == 0
    again = Stored(tmp_path)
    assert [again.would_reuse(A, max_reuse=n) for n in (0, 6)] == [0, 6]
    assert again.would_reuse(B, adapter="an-adapter") == 0
    assert [again.serve(A), again.serve(B, adapter="an-adapter", salt="a-secret")] == [21, 21]
    again.finish_writes()
    [file] = tmp_path.iterdir()
    assert file.name == "pages-v1.sqlite"
    assert not any(word in file.read_bytes() for word in (b"an-adapter", b"a-secret", b"toy"))


def test_pages_read_for_a_sequence_wait_for_its_step(tmp_path):
    filled(tmp_path, A, B)
    filled(tmp_path, C)
    toy = Stored(tmp_path)
    assert [toy.manager.add(name, A) for name in "ab"] == [21, 21]
    assert [toy.manager.add("c", B), toy.would_reuse(C)] == [21, 0]  # A cache's worth is waiting.
    toy.manager.release("c")
    toy.manager.suspend("a")
    toy.manager.release("b")
    (tmp_path / database.FILE).unlink()
    toy.serve(text(5, 48))
    toy.manager.resume("a")
    toy.tokens["a"] = A[:21]
    toy.feed("a", A[21:])
    assert not toy.manager._pools[0].staged


def test_no_step_waits_for_a_write_and_a_new_manager_sees_those_under_way(tmp_path, held):
    toy = Stored(tmp_path)
    assert [toy.serve(prompt) for prompt in (A, B, C, A)] == [0, 0, 0, 21]
    toy.flush(wait=False)
    assert [Stored(tmp_path).serve(prompt) for prompt in (A, B, C)] == [21] * 3
    assert not [*tmp_path.iterdir()]
    held.set()
    toy.flush()
    assert len(rows_on_disk(tmp_path)) == 18


def test_the_queue_is_bounded_and_keeps_a_prefix_s_first_pages(tmp_path, held, monkeypatch):
    monkeypatch.setattr(writer, "QUEUE_BYTES", 2 * 64)
    toy = Stored(tmp_path)
    toy.serve(A)
    for _ in range(2):
        toy.flush(wait=False)
        assert Stored(tmp_path).would_reuse(A) == 8
    held.set()
    toy.flush()
    assert Stored(tmp_path).serve(A) == 21


def test_flush_reads_only_the_new_pages(tmp_path, monkeypatch):
    toy, sizes, gather = filled(tmp_path, A), [], transfers._gather
    toy.serve([*A[:20], 1, 2, 3, 4, 5])
    monkeypatch.setattr(transfers, "_gather", lambda *a: sizes.append(a[3].size) or gather(*a))
    toy.flush()
    monkeypatch.setattr(writer.Writer, "submit", lambda *_: sizes.append("a job"))
    toy.flush()
    toy.flush(wait=False)
    assert sizes == [2]


@pytest.mark.exhaustive
def test_warm_up_compiles_what_the_disk_needs(tmp_path):
    toy = Stored(tmp_path, sizes={"max_tokens": 44})
    toy.cache = toy.manager.warm_up(toy.cache)
    toy.serve(A)
    with jax.no_tracing():
        assert [toy.serve(prompt) for prompt in (B, C, A)] == [0, 0, 21]
        toy.flush()


class Bulky:
    """Pages of 16 KiB, in which the file's own tables count for little. No model runs."""

    spec = ja.CacheSpec([ja.LayerSpec(8, 64)], page_size=8, max_seq_len=64, max_seqs=2)

    def __init__(self, folder, pages):
        self.limit = 2**15 + pages * 18_500
        disk = {"model_id": "m", "disk_path": folder, "disk_bytes": self.limit}
        self.cache, self.manager = ja.KVCache.create(self.spec), ja.CacheManager(self.spec, **disk)

    def serve(self, seed, **options):
        reused = self.manager.add("a", [seed] * 32, **options)
        self.cache, _ = self.manager.prepare(self.cache, {"a": 32 - reused}, pad_to=32)
        self.manager.release("a")
        self.manager.flush(self.cache)

    def kept(self, folder):
        """The pages on disk of each prompt, which must be its first."""
        seeds = [ids[0] for (ids,) in rows_on_disk(folder, "SELECT ids FROM blocks")]
        counts = {seed: seeds.count(seed) for seed in sorted(seeds)}
        fresh = ja.CacheManager(self.spec, model_id="m", disk_path=folder, disk_bytes=self.limit)
        for seed, count in counts.items():
            assert fresh.add("a", [seed] * 33) == 8 * count
            fresh.release("a")
        return counts


def test_it_evicts_by_priority_then_by_last_use_and_later_pages_first(tmp_path):
    bulky = Bulky(tmp_path, 15)
    bulky.serve(1, priority=90)
    for seed in 2, 3, 2, 4:
        bulky.serve(seed)
    assert bulky.kept(tmp_path) == {1: 4, 2: 4, 3: 2, 4: 4}
    bulky.serve(5, priority=10)
    assert bulky.kept(tmp_path) == {1: 4, 2: 4, 3: 2, 4: 4}
    bulky = Bulky(tmp_path, 15)
    bulky.serve(1)  # A later user's lower priority does not count.
    for seed in 6, 7, 8:
        bulky.serve(seed)
    assert bulky.kept(tmp_path) == {1: 4, 6: 2, 7: 4, 8: 4}


def test_a_running_sequence_s_later_pages_go_first_too(tmp_path):
    bulky = Bulky(tmp_path, 5)
    bulky.manager.add("a", [1] * 64)
    for _ in range(2):
        bulky.cache, _ = bulky.manager.prepare(bulky.cache, {"a": 32})
        bulky.manager.flush(bulky.cache)
    assert bulky.kept(tmp_path) == {1: 4}


@pytest.mark.parametrize("pages", [4, 40, pytest.param(300, marks=MATRIX)])
def test_the_folder_stays_within_its_limit_with_its_journal(tmp_path, monkeypatch, pages):
    sizes, transaction = [], database.Editor._transaction

    def watched(editor):
        """Just before a commit, the journal is whole, and the file may be about to grow."""
        with transaction(editor):
            yield
            file = database._one(editor._db, "PRAGMA page_count") * editor._page_size
            sizes.append(folder_bytes(tmp_path) - (tmp_path / database.FILE).stat().st_size + file)

    monkeypatch.setattr(
        database.Editor, "_transaction", database.contextlib.contextmanager(watched)
    )
    (tmp_path / "pages-v2.sqlite").write_bytes(later := b"of a later version" * 500)
    bulky = Bulky(tmp_path, pages)
    for seed in range(pages // 2 + 1):
        bulky.serve(seed)
    assert bulky.limit * 0.9 - 2**16 < max(sizes) <= bulky.limit
    smaller = Bulky(tmp_path, max(pages // 4, 3))
    smaller.manager.flush(smaller.cache)
    assert folder_bytes(tmp_path) <= smaller.limit
    assert pages // 2 in smaller.kept(tmp_path)
    assert (tmp_path / "pages-v2.sqlite").read_bytes() == later


def test_new_weights_neither_read_nor_write_under_the_old_name(tmp_path):
    toy = filled(tmp_path, A)
    toy.add("old", B)
    toy.weights = 2.0
    toy.manager.drop_reusable()
    toy.manager.release("old")
    assert [toy.serve(prompt) for prompt in (A, B, C)] == [0] * 3
    toy.flush()
    assert len(rows_on_disk(tmp_path)) == 6
    toy.manager.drop_reusable(model_id="second")
    assert toy.serve(A) == 0
    toy.flush()
    toy.manager.drop_reusable(model_id="second")
    assert toy.serve(A) == 21
    assert [Stored(tmp_path).serve(prompt) for prompt in (A, B)] == [21, 0]


@pytest.mark.parametrize("written", [True, False])
def test_what_a_bad_sequence_wrote_is_withdrawn_from_the_disk(tmp_path, held, written):
    toy = Stored(tmp_path, (None, 5))
    toy.serve(A[:8])
    toy.add("bad", A)
    toy.flush(wait=False)
    if written:
        held.set()
        toy.flush()
        held.clear()
    other = Stored(tmp_path, (None, 5))
    assert other.would_reuse(A) == 21
    toy.manager.release("bad", reusable=False)
    assert [each.would_reuse(A) for each in (toy, other, Stored(tmp_path, (None, 5)))] == [8] * 3
    held.set()
    toy.flush()
    assert len(rows_on_disk(tmp_path)) == 4


def test_so_are_its_snapshots_and_what_it_cut_off(tmp_path):
    spec = recurrent.spec_of(["mamba"], max_seq_len=64, max_step_tokens=32, snapshot_tokens=7)
    cache = ja.KVCache.create(spec)
    manager = ja.CacheManager(spec, model_id="m", disk_path=tmp_path, disk_bytes=2**22)
    manager.add("a", A)
    for count in 8, 14:
        cache, _ = manager.prepare(cache, {"a": count})
    for change, left in (
        (manager.stats, 3),
        (lambda: manager.truncate("a", 8), 1),
        (lambda: manager.release("a", reusable=False), 0),
    ):
        change()
        manager.flush(cache)
        assert len(rows_on_disk(tmp_path)) == left


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_page_that_is_not_finite_is_never_served_from_disk(tmp_path, held, bad):
    toy = Stored(tmp_path)
    toy.manager.add("a", A[:16])
    toy.cache, meta = toy.manager.prepare(toy.cache, {"a": 16})
    x = toy.rows(A[:16])[:, None]
    x[9] = bad
    toy.run(meta, x)
    toy.flush(wait=False)
    assert Stored(tmp_path).would_reuse(A) == 8
    held.set()
    toy.flush()
    assert Stored(tmp_path).serve(A) == 8


@pytest.mark.parametrize(
    ("kv_dtype", "role", "bad"),
    [
        (None, "value", np.nan),
        ("float8_e4m3fn", "value", 0xFF),
        ("int8", "key_scale", np.nan),
        ("float4_e2m1fn", "value_scale", 0x7F),
    ],
)
def test_nan_is_seen_in_every_format(kv_dtype, role, bad):
    spec = ja.CacheSpec([ja.LayerSpec(1, 16)], max_seq_len=16, kv_dtype=kv_dtype)
    content = {key: np.zeros(shape, dtype) for key, shape, dtype in transfers.contents_of(spec, 0)}
    if kv_dtype == "float4_e2m1fn":
        content[0, "key"][:] = 0xFF  # Two numbers.
    content[0, role][0, 0, 3, 0] = bad
    layout, names = Layout(spec), (database.Name(0, b"", bytes(8 * n)) for n in (3, 4))
    assert [layout.is_sound(0, layout.to_tensors(name, content)) for name in names] == [True, False]


def test_a_dropped_manager_leaves_no_thread_no_handle_and_no_host_tier(tmp_path):
    gc.disable()
    try:
        toy = filled(tmp_path, A, B, C, host_bytes=256)
        hosted = weakref.ref(toy.manager._groups.transfers[0])
        del toy
        assert hosted() is None
    finally:
        gc.enable()
    assert not [t for t in threading.enumerate() if t.name == "jaxattn disk" and t.join(5)]
    assert not [file for file in psutil.Process().open_files() if str(tmp_path) in file.path]


def test_any_thread_may_call(tmp_path):
    filled(tmp_path, A)
    toy, reused = Stored(tmp_path), []
    thread = threading.Thread(target=lambda: (reused.append(toy.serve(A)), toy.flush()))
    thread.start()
    thread.join()
    assert reused == [21]


@pytest.mark.parametrize(
    ("error", "every"),
    [
        (KeyboardInterrupt, 97),
        *(pytest.param(e, 11, marks=EXHAUSTIVE) for e in (KeyboardInterrupt, Failed)),
    ],
)
def test_wherever_it_is_interrupted(tmp_path, error, every):
    pages = filled(tmp_path, A[:10]).export(A)
    toy, router = Stored(tmp_path, max_events=1000, sizes={"max_tokens": 16}), Router()
    finish = toy.manager._storage._disk.writer.wait
    toy.cache = toy.manager.warm_up(toy.cache)
    toy.manager = manager = Persistent(toy.manager, error=error, every=every)
    assert [toy.serve(A[:10]), toy.serve(B[:14])] == [9, 0]
    toy.bring_in(pages)
    toy.flush()
    assert toy.export(B).length == 14
    toy.add("bad", C[:6])
    toy.flush(wait=False)
    manager.release("bad", reusable=False)
    finish()
    manager.drop_reusable(model_id="other")
    manager.drop_reusable(model_id="toy")
    router.hear(manager.events())
    assert len(router.cached) == len(rows_on_disk(tmp_path)) == 7
    assert [toy.serve(prompt) for prompt in (A[:10], B[:14], C[:6])] == [9, 13, 0]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"model_id": None}, ValueError, "disk_path needs a model_id"),
        ({"model_id": ""}, ValueError, "model_id is empty"),
        ({"model_id": 3}, TypeError, "model_id must be a str"),
        ({"disk_bytes": 0}, ValueError, "disk_bytes=0 is too few for a page. Pass 65616"),
        ({"disk_bytes": 1e9}, TypeError, "disk_bytes must be an int"),
        ({"disk_path": None}, ValueError, "Pass its folder as disk_path"),
        ({"disk_path": 3}, TypeError, "disk_path must be the path"),
        ({"disk_path": ""}, ValueError, "disk_path is empty"),
        ({"disk_path": __file__}, ValueError, "cannot be a folder"),
        ({"max_events": -1}, ValueError, "max_events must be at least 0"),
    ],
)
def test_bad_arguments(tmp_path, options, error, message):
    with pytest.raises(error, match=message):
        Stored(tmp_path, **options)


def test_a_manager_with_no_disk_and_no_events_watches_nothing():
    toy = Stored()
    toy.serve(A)
    assert toy.manager.events() == [] and toy.manager._pools[0].watcher is None
    with pytest.raises(ValueError, match="flush needs a disk tier"):
        toy.flush()

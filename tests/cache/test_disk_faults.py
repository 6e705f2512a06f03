"""The disk tier never serves a wrong page, whatever happens to its file. The toy checks each."""

import contextlib
import pathlib
import shutil
import signal
import sqlite3
import subprocess
import sys

import numpy as np
import pytest

from jaxattn.cache._manager.store import database, disk, envelope, writer
from jaxattn.cache._manager.store.database import FILE
from tests.cache.stored import Stored, filled, opened
from tests.cache.toy import text
from tests.cache.travel_machine import folder_bytes, rows_on_disk
from tests.support import MATRIX

A, B, C = (text(seed, 22) for seed in range(3))
PROLOGUE = """
import atexit, os, pathlib, signal, sys
from jaxattn.cache._manager.store import database, writer
from tests.cache.stored import Stored, filled
from tests.cache.toy import text
folder = pathlib.Path(sys.argv[1])
"""


def process(program, *arguments):
    command = [sys.executable, "-c", PROLOGUE + program, *map(str, arguments)]
    return subprocess.Popen(command, cwd=pathlib.Path(__file__).parents[2])


@contextlib.contextmanager
def full_disk(size=0):
    """No file can grow past that size. Python ignores the signal, so the write fails."""
    resource = pytest.importorskip("resource")
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def serve_and_mend(folder):
    """Returns how much of a damaged folder was served. Some damage shows only after a write."""
    reused = []
    for _ in range(3):
        toy = Stored(folder, disk_bytes=2**17)
        reused.append([toy.serve(A), toy.serve(B[:4])])
        toy.flush()
        if reused[-1] == [21, 3]:
            return reused[0][0]
    raise AssertionError(f"The folder did not mend: {reused}")


@pytest.mark.parametrize("count", [6, pytest.param(100, marks=MATRIX)])
def test_flipped_and_cut_bytes_are_misses_and_the_folder_mends(tmp_path, count):
    filled(tmp_path, A, disk_bytes=2**17)
    whole, rng, reused = (tmp_path / FILE).read_bytes(), np.random.default_rng(0), set()
    places = rng.choice(np.flatnonzero(np.frombuffer(whole, np.uint8)), count).tolist()
    flips = [whole[:i] + bytes([whole[i] ^ 1 << i % 8]) + whole[i + 1 :] for i in [0, 18, *places]]
    for damaged in *flips, *(whole[:i] for i in [0, *places[: count // 4]]):
        (tmp_path / FILE).write_bytes(damaged)
        reused.add(serve_and_mend(tmp_path))
    assert 0 in reused and len(reused) > 1


def test_without_the_checksum_a_flipped_byte_would_be_served(tmp_path, monkeypatch):
    toy = filled(tmp_path, A, disk_bytes=2**17)
    row, whole = toy.rows(A)[9].tobytes(), (tmp_path / FILE).read_bytes()
    damaged = whole.replace(row, row[:3] + bytes([row[3] ^ 128]) + row[4:])
    (tmp_path / FILE).write_bytes(damaged)
    assert serve_and_mend(tmp_path) == 8

    def trusting(data):
        return envelope.unseal(data[:-32] + envelope.hashlib.sha256(data[:-32]).digest())

    (tmp_path / FILE).write_bytes(damaged)
    monkeypatch.setattr(disk, "unseal", trusting)
    with pytest.raises(AssertionError, match="Not equal"):
        Stored(tmp_path).serve(A)


@pytest.mark.parametrize(
    "change",
    [
        "UPDATE contents SET value = (SELECT value FROM contents ORDER BY id LIMIT 1)",
        "UPDATE contents SET value = zeroblob(2000000) WHERE id % 2",
        "UPDATE contents SET value = 7",
        "DELETE FROM contents",
        "UPDATE blocks SET ids = 'text', parent = NULL",
        "UPDATE blocks SET pool = -1",
        "DELETE FROM log",
        "DROP TABLE contents",
    ],
)
def test_rows_that_are_not_what_they_claim_are_misses(tmp_path, change):
    filled(tmp_path, A)
    with opened(tmp_path) as db:
        db.execute(change)
    toy = Stored(tmp_path)
    assert toy.serve(A) <= 4
    toy.flush()
    assert Stored(tmp_path).serve(A) == 21


def test_a_value_of_an_unknown_version_is_a_miss(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(envelope, "VERSION", 2)
        filled(tmp_path, A)
    assert Stored(tmp_path).serve(A) == 0


def test_a_much_lower_limit_starts_the_file_afresh(tmp_path):
    filled(tmp_path, A)
    filled(tmp_path, B, disk_bytes=2**17)
    assert [Stored(tmp_path).serve(prompt) for prompt in (A, B)] == [0, 21]


def test_a_folder_that_is_deleted_is_filled_again(tmp_path):
    toy = filled(folder := tmp_path / "a ?%41#" / "pages", A)
    other = Stored(folder)
    shutil.rmtree(folder)
    assert other.would_reuse(A) == 0
    toy.flush()
    assert other.serve(A) == 21


def test_a_full_disk_loses_only_the_new_pages_until_there_is_room(tmp_path, caplog):
    toy = filled(tmp_path, A)
    toy.serve(B)
    with full_disk((tmp_path / FILE).stat().st_size):
        toy.flush()
    assert "lost pages" in caplog.text
    assert Stored(tmp_path).serve(A) == 21 and Stored(tmp_path).serve(B) < 21
    toy.flush()
    assert Stored(tmp_path).serve(B) == 21


def test_a_disk_that_is_too_full_to_withdraw_a_page_loses_the_file(tmp_path):
    toy = Stored(tmp_path)
    toy.add("bad", A)
    toy.flush()
    with full_disk():
        toy.manager.release("bad", reusable=False)
        toy.finish_writes()
    assert rows_on_disk(tmp_path) == []


def test_another_s_lock_holds_up_only_a_prompt_that_needs_the_disk(tmp_path, monkeypatch):
    filled(tmp_path, A)
    toy, waits, connect = Stored(tmp_path), [], sqlite3.connect
    toy.add("bad", text(3, 8))
    toy.flush()

    def impatient(address, timeout, **options):
        if writer.threading.current_thread().name != "jaxattn disk":
            waits.append(timeout)
        return connect(address, timeout=0, **options)

    with opened(tmp_path) as db, monkeypatch.context() as patch:
        db.execute("BEGIN EXCLUSIVE")
        patch.setattr(database.sqlite3, "connect", impatient)
        toy.manager.release("bad", reusable=False)
        assert [toy.serve(prompt) for prompt in (B, C, text(4, 22))] == [0] * 3
        toy.flush(wait=False)
        assert waits and not any(waits)
        assert toy.would_reuse(A) == 0 and [*filter(None, waits)] == [disk.READ_SECONDS]
        toy.finish_writes()
    assert toy.serve(A) == 21
    assert Stored(tmp_path).would_reuse(text(3, 8)) == 0
    toy.flush()
    assert not rows_on_disk(tmp_path, f"SELECT 1 FROM blocks WHERE ids = x'{first_page(3)}'")


def first_page(seed):
    return np.array(text(seed, 4), "<i8").tobytes().hex()


@pytest.mark.skipif(sys.platform == "win32", reason="it has no SIGKILL")
def test_a_kill_in_the_middle_of_a_write(tmp_path):
    """With a cache of one page, SQLite has changed the file itself by then."""
    filled(tmp_path, A)
    before = (tmp_path / FILE).read_bytes()
    program = """
insert, rows = database.Editor._insert, []
def killed(editor, row):
    insert(editor, row)
    rows.append(row)
    if len(rows) == 2:
        os.kill(os.getpid(), signal.SIGKILL)
def spilling(editor, *arguments, start=database.Editor.__init__):
    start(editor, *arguments)
    editor._db.executescript("PRAGMA cache_size = 1; PRAGMA cache_spill = ON")
database.Editor.__init__, database.Editor._insert = spilling, killed
filled(folder, text(1, 22))
"""
    assert process(program, tmp_path).wait() == -signal.SIGKILL
    assert (tmp_path / f"{FILE}-journal").exists() and (tmp_path / FILE).read_bytes() != before
    toy = Stored(tmp_path)
    assert [toy.serve(A), toy.serve(B)] == [21, 0]
    toy.flush()
    assert Stored(tmp_path).serve(B) == 21


@pytest.mark.exhaustive
def test_writes_that_were_started_finish_at_exit(tmp_path):
    program = """
import threading
write = writer.Writer._write
def late(*arguments):
    if threading.current_thread() is not threading.main_thread():
        threading.main_thread().join()
    write(*arguments)
writer.Writer._write = late
toy = Stored(folder)
toy.serve(text(0, 22))
toy.flush(wait=False)
toy.serve(text(1, 22))
atexit.register(toy.flush, wait=False)
"""
    assert process(program, tmp_path).wait() == 0
    assert [Stored(tmp_path).serve(prompt) for prompt in (A, B)] == [21, 21]


@pytest.mark.exhaustive
def test_two_processes_fill_and_evict_one_folder(tmp_path):
    """Each checks every output, and goes on until it has reused pages that only the other wrote."""
    program = """
own, toy, hits = int(sys.argv[2]), Stored(folder, disk_bytes=2**17), 0
for turn in range(10**4):
    toy.serve(text(2 * (turn % 12) + own, 22))
    toy.flush(wait=turn % 2 == 0)
    if toy.would_reuse(theirs := text(2 * (turn * 7 % 12) + 1 - own, 22)) > 8:
        hits += toy.serve(theirs) > 8
    if hits >= 3 and turn >= 12:
        (folder.parent / str(own)).touch()
        if (folder.parent / str(1 - own)).exists():
            sys.exit(toy.manager._storage._disk.resets)
sys.exit(1)
"""
    both = [process(program, tmp_path / "pages", own) for own in range(2)]
    try:
        assert [each.wait(300) for each in both] == [0, 0]
    finally:
        for each in both:
            each.kill()
    assert folder_bytes(tmp_path / "pages") <= 2**17
    assert rows_on_disk(tmp_path / "pages", "PRAGMA integrity_check") == [("ok",)]

"""Makes a folder's changes in a thread, which lives only while there are any to make."""

import contextlib
import dataclasses
import functools
import logging
import pathlib
import threading
from collections.abc import Iterable, Iterator, Sequence

from jaxattn._support import undo
from jaxattn.cache._manager.blocks import Later
from jaxattn.cache._manager.prefix import Name
from jaxattn.cache._manager.store.database import Database, Row, Worth, is_damage, is_locked
from jaxattn.cache._manager.store.envelope import Tensors, seal
from jaxattn.cache._manager.store.layout import Layout

QUEUE_BYTES = 2**29  # Of blocks that wait to be written.
LOCK_SECONDS = 10.0  # After that long behind another process's lock, the waiting blocks are lost.
_SEALED_BYTES = 2**24

_logger = logging.getLogger("jaxattn")


@dataclasses.dataclass(eq=False)
class Item:
    """A block to write. It has no `content` once that is done, has failed or is called off."""

    address: bytes
    owner: bytes
    name: Name
    worth: Worth
    layout: Layout
    content: Later | None

    def tensors(self) -> Tensors | None:
        """What is to be stored. `None` if it is too late to ask, or they are not sound."""
        if (content := self.content) is None:
            return None
        tensors = self.layout.to_tensors(self.name, content())
        return tensors if self.layout.is_sound(self.name.pool, tensors) else None

    @property
    def nbytes(self) -> int:
        return self.layout.block_bytes(self.name.pool)


@dataclasses.dataclass(eq=False)
class Job:
    limit: int  # Of the folder's bytes.
    items: Sequence[Item] = ()
    uses: Sequence[tuple[bytes, Worth]] = ()
    removals: Sequence[bytes] = ()
    vital: bool = False  # What it removes is wrong, so better lose the file than keep that.
    damaged: bool = False  # A reader has found the file so.


class Writer:
    """All managers of one process share a folder's. The interpreter waits for it at exit.

    Attributes:
        doomed: Addresses whose removal has been asked for. One that fails is tried again.
        failures: How often blocks were lost, other than by eviction.
    """

    def __init__(self, folder: pathlib.Path) -> None:
        self.database, self.failures = Database(folder), 0
        self.doomed: dict[bytes, Job] = {}
        self._jobs: list[Job] = []
        self._lock = threading.Lock()  # Unlike that of a `Condition`, its `with` survives Ctrl-C.
        self._changed = threading.Condition(self._lock)
        self._thread: threading.Thread | None = None
        self._bytes = self._finished = 0
        self._complaint = ""

    def room_for(self, block_bytes: int) -> int:
        """How many blocks the queue can still take. An empty one takes at least one."""
        return max((QUEUE_BYTES - self._bytes) // block_bytes, int(not self._bytes))

    @undo.uninterrupted
    def submit(self, job: Job) -> None:
        nbytes, doomed = sum(item.nbytes for item in job.items), dict.fromkeys(job.removals, job)
        with self._lock:
            started = self._thread is not None or self._start()
            self._bytes += nbytes
            self.doomed |= doomed
            for item in _items(self._jobs) if doomed else ():
                item.content = None if item.address in doomed else item.content
            self._jobs += [job]
        if not started:
            self._run()

    def wait(self) -> None:
        """For the jobs so far."""
        with self._lock:
            goal, thread = self._finished + len(self._jobs), self._thread
        while not self._has_finished(goal):
            pass
        if thread is not None and thread is not self._thread:
            thread.join()

    def waiting(self) -> list[Item]:
        with self._lock:
            return _items(self._jobs)

    def complain(self, error: BaseException) -> None:
        """Logs a problem, unless it is the same as the last."""
        if (complaint := f"{type(error).__name__}: {error}") != self._complaint:
            self._complaint = complaint
            _logger.warning("The disk tier in %s lost pages. %s", self.database.folder, complaint)

    @undo.uninterrupted
    def _has_finished(self, goal: int) -> bool:
        """It waits briefly, since Ctrl-C is held off while it has the lock."""
        with self._lock:
            return self._changed.wait_for(lambda: self._finished >= goal, 0.05)

    def _start(self) -> bool:
        thread = threading.Thread(target=self._run, name="jaxattn disk", daemon=False)
        try:
            if not threading.current_thread().is_alive():  # In `atexit`, nothing would join it.
                return False
            thread.start()
        except RuntimeError:
            return False
        self._thread = thread
        return True

    def _run(self) -> None:
        while True:
            with self._lock:
                jobs, doomed = [*self._jobs], {**self.doomed}
                if not jobs:
                    self._thread = None
                    return
            done = self._attempt(jobs, doomed)
            with self._lock:
                self.failures += not done
                for item in _items(jobs):
                    item.content = None
                    self._bytes -= item.nbytes
                del self._jobs[: len(jobs)]
                self._finished += len(jobs)
                self._changed.notify_all()
                if not self._jobs:
                    self._thread = None
                    return

    def _attempt(self, jobs: list[Job], doomed: dict[bytes, Job]) -> bool:
        """A damaged file is replaced by a new one."""
        try:
            if any(job.damaged for job in jobs):
                self.database.discard()
            try:
                self._write(jobs, doomed)
            except Exception as error:
                if not is_damage(error):
                    raise
                self.complain(error)
                self.database.discard()
                self._write(jobs, doomed)
        except BaseException as error:  # A step that failed on the device shows here too.
            self.complain(error)
            if any(job.vital for job in self.doomed.copy().values()) and not is_locked(error):
                with contextlib.suppress(OSError):
                    self.database.discard()
            return False
        return True

    def _write(self, jobs: list[Job], doomed: dict[bytes, Job]) -> None:
        with self.database.editing(jobs[-1].limit, LOCK_SECONDS) as editor:
            editor.remove([*doomed])
            with self._lock:
                self.doomed = {at: job for at, job in self.doomed.items() if doomed.get(at) != job}
            editor.touch([use for job in jobs for use in job.uses])
            for rows in _sealed(sorted(_items(jobs), key=lambda item: item.worth, reverse=True)):
                editor.insert(rows)


@functools.cache
def writer_for(folder: pathlib.Path) -> Writer:
    return Writer(folder)


def _items(jobs: Iterable[Job]) -> list[Item]:
    return [item for job in jobs for item in job.items]


def _sealed(items: Iterable[Item]) -> Iterator[list[Row]]:
    rows, size = [], 0
    for item in items:
        if (tensors := item.tensors()) is not None:
            value = seal({"address": item.address.hex()}, tensors)
            rows.append(Row(item.address, item.owner, item.name, item.worth, value))
            size += len(value)
        if size >= _SEALED_BYTES:
            yield rows
            rows, size = [], 0
    yield rows

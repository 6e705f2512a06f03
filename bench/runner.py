"""Runs a suite's cases in worker processes, so that a failure of any kind costs only its case."""

import collections
import contextlib
import dataclasses
import math
import multiprocessing.connection
import os
import pathlib
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from typing import IO, Any

_ROOT = pathlib.Path(__file__).parent.parent
_START_SECONDS = 120
_HANGS_TO_DEFER = 3
_NO_TIME = {"status": "skipped", "reason": "it did not fit in the budget"}


def environment(extra: Mapping[str, str]) -> dict[str, str]:
    """For a child process, which finds this checkout whether or not it is installed."""
    path = os.pathsep.join(filter(None, [str(_ROOT), os.environ.get("PYTHONPATH")]))
    return {**os.environ, "PYTHONPATH": path, "PYTHONUNBUFFERED": "1", **extra}


class _Worker:
    """A process, in a group of its own with the compilers that it starts."""

    def __init__(self, module: str, env: Mapping[str, str], log: IO[str]) -> None:
        self.pipe, theirs = multiprocessing.Pipe()
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "bench._worker", module, str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                env=environment(env),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                process_group=0,
            )
        self.ready = False
        self.case: str | None = None
        self.seconds = 0.0  # Spent on this case or on starting, less waits for other workers.

    def send(self, message: Any) -> None:
        with contextlib.suppress(OSError):  # Reading from it will show that it died.
            self.pipe.send(message)

    def signal(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, number)

    def kill(self) -> None:
        self.signal(signal.SIGKILL)
        self.pipe.close()
        with contextlib.suppress(subprocess.TimeoutExpired):  # It may be stuck in a driver.
            self.process.wait(10)


@dataclasses.dataclass
class Runner:
    """One run of the suite in `module`.

    Attributes:
        record: Called once for each wanted case, with its name and its outcome.
        wanted: Selects cases by name.
        timeout: The most seconds for one case, not counting its waits for other workers.
        deadline: The `time.monotonic()` at which all cases not yet finished are skipped.
    """

    module: str
    record: Callable[[str, dict[str, Any]], None]
    log: IO[str]
    wanted: Callable[[str], bool] = lambda name: True
    env: Mapping[str, str] = dataclasses.field(default_factory=dict)
    workers: int = 1
    timeout: float = 600
    deadline: float = math.inf

    def __post_init__(self) -> None:
        self._pool: list[_Worker] = []
        self._listed = False
        self._queue: list[str] = []
        self._hangs: collections.Counter[str] = collections.Counter()
        self._waiting: dict[_Worker, tuple[bool, float]] = {}
        self._holder: _Worker | None = None  # Whose turn it is.
        self._quiet, self._turn_ends = False, math.inf

    def run(self) -> None:
        left = {"status": "skipped", "reason": "the run was interrupted"}
        try:
            if time.monotonic() < self.deadline:
                self._pool = [_Worker(self.module, self.env, self.log) for _ in range(self.workers)]
            while self._pool and self._unfinished() and time.monotonic() < self.deadline:
                self._step()
            left = _NO_TIME
            if not self._pool and time.monotonic() < self.deadline:
                left = {"status": "failed", "reason": "no worker could start; see the log"}
        finally:
            for worker in self._pool:
                worker.signal(signal.SIGKILL)
            for name in self._unfinished():
                self.record(name, left)
            for worker in self._pool:
                worker.kill()

    def _unfinished(self) -> list[str]:
        running = [worker.case for worker in self._pool if worker.case is not None]
        return running + self._queue if self._listed else ["*"]

    def _step(self) -> None:
        self._assign()
        # A suspended worker may have sent half a message.
        awake = [self._holder] if self._holder and self._quiet else list(self._pool)
        start = time.monotonic()
        readable = multiprocessing.connection.wait([worker.pipe for worker in awake], 0.1)
        now = time.monotonic()
        for worker in awake:
            if worker not in self._waiting and (worker.case is not None or not worker.ready):
                worker.seconds += now - start
            if worker.pipe in readable:
                self._receive(worker)
            elif worker is self._holder and now > self._turn_ends:
                self._hangs[_family(worker.case or "")] += 1
                # A kernel that always hangs must not use up the time of all the others.
                self._queue.sort(key=lambda name: self._hangs[_family(name)] >= _HANGS_TO_DEFER)
                self._fail(worker, "it hung on the device")
            elif worker.seconds > (self.timeout if worker.ready else _START_SECONDS):
                self._fail(worker, f"it timed out after {worker.seconds:.0f} s")

    def _assign(self) -> None:
        for worker in self._pool:
            if worker.ready and worker.case is None and self._queue:
                worker.case = self._queue.pop(0)
                worker.send(worker.case)
        if self._holder is None and self._waiting:
            self._holder = next(iter(self._waiting))
            self._quiet, seconds = self._waiting.pop(self._holder)
            self._turn_ends = time.monotonic() + seconds
            self._signal_others(signal.SIGSTOP)
            self._holder.send(None)

    def _receive(self, worker: _Worker) -> None:
        try:
            kind, content = worker.pipe.recv()
        except (EOFError, OSError):
            with contextlib.suppress(subprocess.TimeoutExpired):
                worker.process.wait(2)
            self._fail(worker, f"its process ended with status {worker.process.returncode}")
            return
        if kind == "ready":
            worker.ready, worker.seconds = True, 0.0
            if not self._listed:
                self._listed, self._queue = True, list(filter(self.wanted, content))
        elif kind == "turn":
            self._waiting[worker] = content
        elif kind == "turn over":
            self._end_turn()
        elif content["status"] == "failed":
            self._fail(worker, content["reason"])  # A CUDA error can outlast its case.
        else:
            self._finish(worker, content)

    def _finish(self, worker: _Worker, outcome: dict[str, Any]) -> None:
        name, seconds = worker.case, worker.seconds
        worker.case, worker.seconds = None, 0.0
        if name is not None:
            self.record(name, outcome | {"seconds": round(seconds, 1)})

    def _fail(self, worker: _Worker, reason: str) -> None:
        worker.kill()
        self._pool.remove(worker)
        self._waiting.pop(worker, None)
        if worker is self._holder:
            self._end_turn()
        self._finish(worker, {"status": "failed", "reason": reason})
        if worker.ready and self._queue:
            self._pool.append(_Worker(self.module, self.env, self.log))

    def _end_turn(self) -> None:
        self._signal_others(signal.SIGCONT)
        self._holder = None

    def _signal_others(self, number: int) -> None:
        for worker in self._pool:
            if self._quiet and worker is not self._holder:
                worker.signal(number)


def _family(name: str) -> str:
    return name.partition(" ")[0]

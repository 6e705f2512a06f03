"""Cases that misbehave in every way, for the runner's tests. Imports no JAX."""

import os
import pathlib
import signal
import time

from bench.case import Skip, turn


def fine():
    return [{"group": "toy", "name": "pid", "value": os.getpid(), "unit": "ms", "extra": [1]}]


def raises():
    raise RuntimeError("broken")


def skips():
    raise Skip("not here")


def hangs():
    pathlib.Path(os.environ["TOY_FOLDER"], "hung").write_text(str(os.getpid()))
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    time.sleep(600)


def hangs_in_its_turn():
    with turn(quiet=True, seconds=0.1):
        time.sleep(600)


def takes_a_turn():
    lock = pathlib.Path(os.environ["TOY_FOLDER"], "lock")
    with turn():
        lock.touch(exist_ok=False)
        time.sleep(0.1)
        lock.unlink()
    return fine()


def keeps_busy():
    folder = pathlib.Path(os.environ["TOY_FOLDER"])
    (folder / f"busy-{os.getpid()}").touch()
    while not (folder / "seen").exists():
        time.sleep(0.01)
    return fine()


def sees_the_other_suspended():
    folder = pathlib.Path(os.environ["TOY_FOLDER"])
    while not (busy := list(folder.glob("busy-*"))):
        time.sleep(0.01)
    status = pathlib.Path("/proc", busy[0].name.removeprefix("busy-"), "status")
    with turn(quiet=True):
        while "(stopped)" not in status.read_text():
            time.sleep(0.01)
    (folder / "seen").touch()
    return fine()


CASES = {
    "first": fine,
    "skips": skips,
    "second": fine,
    "raises": raises,
    "third": fine,
    "aborts": os.abort,
    "malformed": lambda: [{"value": 1}],
    "hangs": hangs,
    **{f"stuck {n}": hangs_in_its_turn for n in range(4)},
    **{f"turn {n}": takes_a_turn for n in range(6)},
    "quiet busy": keeps_busy,
    "quiet watcher": sees_the_other_suspended,
    "last": fine,
}

"""What a benchmark case may use. A case takes no arguments and returns rows."""

import contextlib
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import Any

Row = dict[str, Any]  # "group", "name", "value" and "unit"; any other keys are kept.
Case = Callable[[], list[Row]]

runner: Connection | None = None  # Set in a worker process.


class Skip(Exception):
    """The case cannot run on this machine, which is not a failure."""


@contextlib.contextmanager
def turn(*, quiet: bool = False, seconds: float = 20.0) -> Iterator[None]:
    """Waits until no other worker is in its turn. One that lasts over `seconds` counts as hung.

    With `quiet`, the other workers are suspended meanwhile, so that neither their compilers nor
    the kernels that XLA autotunes disturb a timing.
    """
    if runner is None:
        yield
        return
    runner.send(("turn", (quiet, seconds)))
    runner.recv()
    try:
        yield
    finally:
        runner.send(("turn over", None))

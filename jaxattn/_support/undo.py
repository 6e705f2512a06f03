"""Makes a call all or nothing: if it raises, even for Ctrl-C, what it changed is put back.

Inside an `atomic` call, code says what it is about to change, and then changes it:

    undo.keep(self.page, blocks)
    self.page[blocks] = -1

The call may be interrupted between those two lines, so an entry must do no harm if its change was
never made. A call that succeeds pays for its own entries, and never for the size of the state.
"""

import collections
import functools
import signal
import threading
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import numpy as np

P = ParamSpec("P")
T = TypeVar("T")
_NOWHERE: collections.deque[Any] = collections.deque(maxlen=0)


class _Thread(threading.local):
    log: list[tuple[Any, ...]] | collections.deque[Any] = _NOWHERE


_thread = _Thread()


def atomic(fn: Callable[P, T]) -> Callable[P, T]:
    """Undoes what `fn` recorded if it raises, or if an atomic call around it does."""

    @functools.wraps(fn)
    def all_or_nothing(*args: P.args, **kwargs: P.kwargs) -> T:
        outer = _thread.log
        log = [] if outer is _NOWHERE else outer
        start = len(log)
        try:
            _thread.log = log
            return fn(*args, **kwargs)
        except BaseException:
            _thread.log = _NOWHERE
            try:
                if len(log) > start:
                    _roll_back(log, start)
            finally:  # After another error, Ctrl-C can come before `_roll_back` holds it off.
                if len(log) > start:
                    _roll_back(log, start)
            raise
        finally:
            _thread.log = outer

    return all_or_nothing


def uninterrupted(fn: Callable[P, T]) -> Callable[P, T]:
    """Holds Ctrl-C back until `fn` returns.

    A launch that donates arrays needs it, until its results are stored. In between, nothing else
    has their contents.
    """

    @functools.wraps(fn)
    def held(*args: P.args, **kwargs: P.kwargs) -> T:
        handler = signal.getsignal(signal.SIGINT)
        if not callable(handler) or threading.current_thread() is not threading.main_thread():
            return fn(*args, **kwargs)
        caught, holding = [], True

        def hold(*signalled: Any) -> None:
            caught.append(signalled) if holding else handler(*signalled)

        try:
            signal.signal(signal.SIGINT, hold)
            return fn(*args, **kwargs)
        finally:
            holding = False
            signal.signal(signal.SIGINT, handler)
            if caught:
                handler(*caught[0])

    return held


def record(*undo: Any) -> None:
    """Takes a function and its arguments, to call if the work is undone. The newest goes first."""
    _thread.log.append(undo)


def keep(owner: Any, key: Any) -> None:
    """Records `owner[key]` of an array, a list or a dict, or whether `key` is in a set."""
    entry: tuple[Any, ...]
    if isinstance(owner, np.ndarray):
        entry = owner.__setitem__, key, owner[key].copy()
    elif isinstance(owner, set):
        entry = owner.add if key in owner else owner.discard, key
    elif isinstance(owner, dict) and key not in owner:
        entry = owner.pop, key, None
    else:
        entry = owner.__setitem__, key, owner[key]
    _thread.log.append(entry)


def keep_rows(arrays: Sequence[np.ndarray], rows: np.ndarray | int) -> None:
    """Records these rows of each of some arrays, which have one dimension."""
    _thread.log.append((_put_rows, arrays, rows, [array[rows] for array in arrays]))


def keep_end(items: list[Any] | bytearray, start: int | None = None) -> None:
    """Records `items[start:]`. With no `start`, that is enough to undo appending."""
    end = slice(len(items) if start is None else min(start, len(items)), None)
    _thread.log.append((items.__setitem__, end, items[end]))


def keep_attributes(owner: object) -> None:
    """Records what each attribute refers to, and not what that holds."""
    attributes = vars(owner)
    _thread.log.append((attributes.update, attributes.copy()))


def _put_rows(arrays: Sequence[np.ndarray], rows: np.ndarray | int, kept: list[Any]) -> None:
    for array, values in zip(arrays, kept, strict=True):
        array[rows] = values


@uninterrupted
def _roll_back(log: Any, start: int) -> None:
    while len(log) > start:
        undo, *arguments = log.pop()
        undo(*arguments)

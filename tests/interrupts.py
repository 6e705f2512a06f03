"""Interrupts a call at each function that it calls, and compares the state before and after."""

import collections
import contextlib
import itertools
import os
import signal
import sys

import jax
import numpy as np

import jaxattn

_OURS = os.path.dirname(jaxattn.__file__)
# Scratch, work that is owed to the device, and marks for which too many is harmless.
_NOT_STATE = {"_last_seen", "_freed_in", "_call", "_transfers", "_state", "_unsent", "_any_due"}
_NOT_STATE |= {"_types", "spec", "_spec", "_specs"}
_NOT_STATE |= {"transfers", "_layout", "writer"}


class Failed(Exception):
    """Stands for any error, such as a launch that runs out of memory."""


@contextlib.contextmanager
def interrupted_at(index, *, error=KeyboardInterrupt):
    """Interrupts the block at this point, counted from 0. Yields a list of what the block raised.

    Ctrl-C is a real signal. It comes where Python looks for one: as a function of ours, or one that
    we call, starts, and as a built-in returns. Another error comes only as a function starts.
    """
    points, raised = itertools.count(), []

    def watch(frame, event, built_in):
        if event == "call":
            ours = _is_ours(frame) or _is_ours(frame.f_back)
        else:
            ours = event == "c_return" and error is KeyboardInterrupt and _is_ours(frame)
            # Ctrl-C as a method gives up its lock is Ctrl-C after the method: its work is public.
            ours = ours and not (built_in.__name__ == "__exit__" and "Lock" in repr(built_in))
        # Python ignores an error in a generator that is being discarded.
        if ours and not frame.f_code.co_flags & 0x20 and next(points) == index:
            sys.setprofile(None)
            if error is not KeyboardInterrupt:
                raise error
            signal.raise_signal(signal.SIGINT)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        sys.setprofile(watch)
        yield raised
    except BaseException as caught:
        # JAX wraps in a ValueError whatever comes while it compares two pytrees' static fields.
        if not isinstance(caught, error) and not isinstance(caught.__cause__, error):
            raise
        raised.append(caught)
    finally:
        sys.setprofile(None)
        signal.signal(signal.SIGINT, before)


def persistently(call, state, *, every=1, first=0, error=KeyboardInterrupt):
    """Tries `call` with a later interruption each time, until it returns. Each leaves `state()`."""
    before = state()
    for index in itertools.count(first, every):
        with interrupted_at(index, error=error) as raised:
            result = call()
        if not raised:
            return result
        assert state() == before, f"Point {index} changed the state."


class Persistent:
    """Stands for a manager, and makes each call on it `persistently`."""

    def __init__(self, manager, *, every=1, error=KeyboardInterrupt):
        self.manager, self.tries = manager, collections.Counter()
        self._every, self._error, self._calls = every, error, itertools.count()

    def __getattr__(self, name):
        def call(*args, **options):
            def attempt():
                self.tries[name] += 1
                return getattr(self.manager, name)(*args, **options)

            first = next(self._calls) % self._every
            options_ = {"every": self._every, "first": first, "error": self._error}
            return persistently(attempt, lambda: state_of(self.manager), **options_)

        return call


def state_of(x, seen=None):
    """All that an object holds, as values that compare."""
    seen = set() if seen is None else seen
    if isinstance(x, np.ndarray | jax.Array):
        return np.asarray(x).tobytes()
    if isinstance(x, dict):
        return {key: state_of(value, seen) for key, value in x.items()}
    if isinstance(x, list | tuple | collections.deque):
        return [state_of(value, seen) for value in x]
    if isinstance(x, set | bytearray):
        return x.copy()
    if not type(x).__module__.startswith("jaxattn") or type(x).__name__ in ("Saved", "Item"):
        return x
    if type(x).__name__ not in ("Trail", "Node"):  # The others are reached by several ways.
        if id(x) in seen:
            return None
        seen.add(id(x))
    names = getattr(x, "__slots__", None) or vars(x)
    return {name: state_of(getattr(x, name), seen) for name in names if name not in _NOT_STATE}


def _is_ours(frame):
    return frame is not None and frame.f_code.co_filename.startswith(_OURS)

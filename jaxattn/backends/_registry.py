"""Backends by name, and the choice that `backend="auto"` makes."""

import dataclasses
import difflib
import warnings

from jaxattn._core.errors import Unsupported
from jaxattn.backends._base import Backend, Problem
from jaxattn.backends._mosaic import MosaicBackend
from jaxattn.backends._reference import ReferenceBackend
from jaxattn.backends._xla import XlaBackend


@dataclasses.dataclass(frozen=True, eq=False)
class Choice:
    """One registration. Hashed by identity, so it can be static whatever the backend is."""

    name: str
    backend: Backend
    auto: bool


MOSAIC = Choice("mosaic", MosaicBackend(), auto=True)
_XLA = Choice("xla", XlaBackend(), auto=True)
_BUILT_IN = MOSAIC, _XLA, Choice("reference", ReferenceBackend(), auto=False)
_choices = {choice.name: choice for choice in _BUILT_IN}
_warned: set[str] = set()


def register(name: str, backend: Backend, *, auto: bool = False) -> None:
    """Makes `backend=name` work everywhere. With `auto`, "auto" tries it before the others."""
    if not isinstance(name, str) or not name:
        raise TypeError(f"name must be a non-empty string, got {name!r}.")
    if name == "auto" or name in _choices:
        raise ValueError(f"name={name!r} is taken. Pick another, or unregister that one first.")
    if not isinstance(backend, Backend):
        raise TypeError(
            f"backend must be an instance of a subclass of ja.backends.Backend, got {backend!r}."
        )
    _choices[name] = Choice(name, backend, auto)


def unregister(name: str) -> None:
    """Removes a backend that `register` added."""
    if _find(name) in _BUILT_IN:
        raise ValueError(f"name={name!r} is built in, and cannot be removed.")
    del _choices[name]


def names() -> tuple[str, ...]:
    """Every backend's name."""
    return tuple(_choices)


def get(name: str) -> Backend:
    """The backend registered as `name`."""
    return _find(name).backend


def select(name: str, problem: Problem) -> str:
    """The backend that runs `problem`: the named one, or for "auto" the first that accepts it.

    Raises:
        jaxattn.Unsupported: The named one refuses.
    """
    choice, passed_over = choose(name, problem, candidates(name))
    warn_of_fallback(passed_over)
    return choice.name


def candidates(name: str) -> tuple[Choice, ...]:
    """The registrations that `name` may come to, as they are now, in the order they are tried."""
    if name != "auto":
        return (_find(name),)
    added = (choice for choice in reversed(_choices.values()) if choice not in _BUILT_IN)
    return (*(choice for choice in added if choice.auto), MOSAIC, _XLA)


def choose(name: str, problem: Problem, among: tuple[Choice, ...]) -> tuple[Choice, str | None]:
    """The first of `name`'s candidates that accepts, and why `mosaic` did not, if it was asked."""
    passed_over = None
    for choice in among:
        if name == "auto" and choice is MOSAIC and problem.gpu is None:
            continue
        if not (reason := refusal(choice.backend, problem)):
            return choice, passed_over
        passed_over = reason if choice is MOSAIC else None
    raise Unsupported(f"backend={name!r} cannot run this: {reason}. Try backend='auto'.")


def warn_of_fallback(reason: str | None) -> None:
    if reason and reason not in _warned:
        _warned.add(reason)
        warnings.warn(
            f"jaxattn is using the slower 'xla' backend, because 'mosaic' refuses: {reason}. "
            "Pass backend='xla' to silence this.",
            stacklevel=2,
        )


def refusal(backend: Backend, problem: Problem) -> str | None:
    if backend.single_pool and len(problem.pools) > 1:
        windows = (
            f"layers {list(pool.layers)} keep {pool.window} tokens" for pool in problem.pools
        )
        return f"it needs a single pool, but {' and '.join(windows)}"
    if missing := problem.features - set(backend.features):
        return f"its `features` lack {', '.join(sorted(missing))}"
    answer = backend.supports(problem)
    if answer is not None and not (isinstance(answer, str) and answer):
        raise TypeError(
            f"{type(backend).__name__}.supports returned {answer!r}. It must return None to "
            "accept, or a reason to refuse."
        )
    return answer


def _find(name: str) -> Choice:
    if not isinstance(name, str):
        raise TypeError(f"backend must be a name, got {name!r}. See ja.backends.register.")
    if name not in _choices:
        nearest = difflib.get_close_matches(name.lower(), _choices, n=1)
        hint = f"Did you mean {nearest[0]!r}? " if nearest else ""
        known = ", ".join(("auto", *_choices))
        raise ValueError(f"backend={name!r} is unknown. {hint}Choose from: {known}.")
    return _choices[name]

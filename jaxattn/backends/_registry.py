"""Backends by name."""

import dataclasses
import difflib

import jax
import jax.numpy as jnp

from jaxattn.backends._base import Backend, Problem
from jaxattn.backends._mosaic import MosaicBackend
from jaxattn.backends._recurrence import Recurrence
from jaxattn.backends._reference import ReferenceBackend
from jaxattn.backends._xla import XlaBackend
from pallas_kernels.merge import Partial


@dataclasses.dataclass(frozen=True, eq=False)
class Choice:
    """One registration. Hashed by identity, so it can be static whatever the backend is."""

    name: str
    backend: Backend
    auto: bool

    def refusal(self, problem: Problem | Recurrence) -> str | None:
        if isinstance(problem, Recurrence):
            return self._answer("supports_recurrence", problem)
        if self.backend.single_pool and len(problem.pools) > 1:
            windows = (f"layers {list(p.layers)} keep {p.window} tokens" for p in problem.pools)
            return f"it needs a single pool, but {' and '.join(windows)}"
        return self._lacks(problem) or self._answer("supports", problem)

    def backward_refusal(self, problem: Problem) -> str | None:
        return self._lacks(problem) or self._answer("supports_backward", problem)

    def _lacks(self, problem: Problem) -> str | None:
        missing = problem.features - set(self.backend.features)
        return f"its `features` lack {', '.join(sorted(missing))}" if missing else None

    def _answer(self, method: str, problem: Problem | Recurrence) -> str | None:
        answer = getattr(self.backend, method)(problem)
        if answer is not None and not (isinstance(answer, str) and answer):
            raise TypeError(
                f"{type(self.backend).__name__}.{method} returned {answer!r}. It must return None "
                "to accept, or a reason to refuse."
            )
        return answer

    def checked(self, problem: Problem, result: Partial) -> Partial:
        """What the backend's `run` returned, if it has the right types."""
        rows = problem.tokens, problem.heads
        want = [((*rows, problem.v_dim), problem.dtype), (rows, jnp.dtype(jnp.float32))]
        if (got := [(x.shape, x.dtype) for x in jax.tree.leaves(result)]) != want:
            raise TypeError(f"backend={self.name!r} must return (out, lse) as {want}, got {got}.")
        out, lse = result
        return out, lse


MOSAIC = Choice("mosaic", MosaicBackend(), auto=True)
XLA = Choice("xla", XlaBackend(), auto=True)
_BUILT_IN = MOSAIC, XLA, Choice("reference", ReferenceBackend(), auto=False)
_choices = {choice.name: choice for choice in _BUILT_IN}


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
    if find(name) in _BUILT_IN:
        raise ValueError(f"name={name!r} is built in, and cannot be removed.")
    del _choices[name]


def names() -> tuple[str, ...]:
    """Every backend's name."""
    return tuple(_choices)


def get(name: str) -> Backend:
    """The backend registered as `name`."""
    return find(name).backend


def for_auto() -> tuple[Choice, ...]:
    """The registrations that "auto" tries, in order."""
    added = (choice for choice in reversed(_choices.values()) if choice not in _BUILT_IN)
    return (*(choice for choice in added if choice.auto), MOSAIC, XLA)


def find(name: str) -> Choice:
    if not isinstance(name, str):
        raise TypeError(f"backend must be a name, got {name!r}. See ja.backends.register.")
    if name not in _choices:
        nearest = difflib.get_close_matches(name.lower(), _choices, n=1)
        hint = f"Did you mean {nearest[0]!r}? " if nearest else ""
        known = ", ".join(("auto", *_choices))
        raise ValueError(f"backend={name!r} is unknown. {hint}Choose from: {known}.")
    return _choices[name]

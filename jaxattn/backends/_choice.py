"""Which backend takes a problem: the named one, or those that `backend="auto"` comes to."""

import dataclasses
import functools
import warnings
from collections.abc import Callable
from typing import NamedTuple

import jax

from jaxattn._core.errors import Unsupported
from jaxattn.backends._base import Problem
from jaxattn.backends._per_phase import Phased
from jaxattn.backends._phases import decode_problem
from jaxattn.backends._recurrence import Recurrence
from jaxattn.backends._registry import MOSAIC, XLA, Choice, find, for_auto
from pallas_kernels.target import target_of

_warned: set[str] = set()


def select(name: str, problem: Problem) -> str:
    """The backend that runs `problem`: the named one, or for "auto" the first that accepts it.

    If "auto" gives the two phases to different backends, the answer is "prefill+decode" with
    their names.

    Raises:
        jaxattn.Unsupported: The named one refuses.
    """
    choice, passed_over = Candidates.of(name).choose(problem)
    warn_of_fallback(passed_over)
    return choice.name


class Candidates(NamedTuple):
    """The registrations that a name came to when it was given, in the order they are tried."""

    name: str
    choices: tuple[Choice, ...]

    @classmethod
    def of(cls, name: str) -> "Candidates":
        return cls(name, for_auto() if name == "auto" else (find(name),))

    def choose(self, problem: Problem) -> tuple[Choice, str | None]:
        """Who takes `problem`, and why `mosaic` did not, if it was asked."""
        whole, passed_over = self.first(problem)
        # With no backend added, what `mosaic` or the CPU's `xla` accepts, it takes in both phases.
        settled = self.name != "auto" or (self.choices == (MOSAIC, XLA) and not passed_over)
        if settled or problem.max_q_len == 1 or problem.batch_invariant:
            return whole, passed_over
        decode, reason = self.first(decode_problem(problem))
        return whole if decode is whole else _phased(whole, decode), passed_over or reason

    def accepts_on(self, device: jax.Device, problem: Problem) -> bool:
        """Whether the named backend takes `problem` on another device."""
        # With no GPU, `mosaic` accepts what Hopper would, to be interpreted or exported.
        if (gpu := target_of(device)) is None and self.choices[0] is MOSAIC:
            return False
        return not self.choices[0].refusal(dataclasses.replace(problem, gpu=gpu))

    def first(
        self, problem: Problem | Recurrence, refusal: Callable[..., str | None] = Choice.refusal
    ) -> tuple[Choice, str | None]:
        """Like `choose`, with one backend for both phases."""
        passed_over = None
        for choice in self.choices:
            if self.name == "auto" and choice is MOSAIC and problem.gpu is None:
                continue
            if not (reason := refusal(choice, problem)):
                return choice, passed_over
            passed_over = reason if choice is MOSAIC else None
        raise Unsupported(f"backend={self.name!r} cannot run this: {reason}. Try backend='auto'.")


@functools.lru_cache  # The same object each time, or every eager call would compile anew.
def _phased(prefill: Choice, decode: Choice) -> Choice:
    return Choice(f"{prefill.name}+{decode.name}", Phased(prefill, decode), auto=True)


def warn_of_fallback(reason: str | None) -> None:
    if reason and reason not in _warned:
        _warned.add(reason)
        warnings.warn(
            f"jaxattn is using the slower 'xla' backend, because 'mosaic' refuses: {reason}. "
            "Pass backend='xla' to silence this.",
            stacklevel=2,
        )

"""One call of a backend, on whichever kind of device holds its arrays.

A trace does not know that device. On a host with a GPU it is the default device or the other kind,
so the call has a branch for each, and JAX lowers one of them.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.backend import get_default_device

from jaxattn._core.batch import Batch, Pages
from jaxattn._core.errors import Unsupported
from jaxattn.backends._base import Problem
from jaxattn.backends._deferred import deferred
from jaxattn.backends._phases import no_keys
from jaxattn.backends._registry import MOSAIC, Choice, candidates, choose, refusal, warn_of_fallback
from pallas_kernels.merge import Partial
from pallas_kernels.scoring import Scoring
from pallas_kernels.target import other_device, target_of


class Pass(NamedTuple):
    """A problem as the default device sees it, and the backend that takes it there."""

    name: str
    among: tuple[Choice, ...]
    problem: Problem
    choice: Choice | None  # None if the named backend takes it only on the other device.
    passed_over: str | None  # Why "auto" did not take `mosaic`.
    elsewhere: Any  # The other kind of device, if there is one.

    @classmethod
    def of(cls, name: str, problem: Problem) -> "Pass":
        among, elsewhere = candidates(name), other_device()
        try:
            choice, passed_over = choose(name, problem, among)
        except Unsupported:
            if not _accepts_on(elsewhere, among[0], problem):
                raise
            return cls(name, among, problem, None, None, elsewhere)
        if elsewhere is None:
            warn_of_fallback(passed_over)
        return cls(name, among, problem, choice, passed_over, elsewhere)

    def plan(self, batch: Batch) -> Any:
        """For the default device. On the other, `run` plans for itself."""
        return () if self.choice is None else self.choice.backend.plan(self.problem, batch)

    def run(self, plan: Any, batch: Batch, q: jax.Array, pages: Pages, scoring: Scoring) -> Partial:
        arrays = batch, q, pages, scoring if self.problem.sinks else scoring._replace(sinks=None)
        if self.elsewhere is None:
            assert self.choice is not None
            return _run(self.choice, self.problem, plan, *arrays)

        def on(device: Any) -> Partial:
            start_over = functools.partial(self._start_over, device)
            return deferred(start_over, arrays, like=no_keys(self.problem), device=device)

        def by_default() -> Partial:
            if self.choice is None:
                return on(get_default_device())  # It raises the refusal.
            result = _run(self.choice, self.problem, plan, *arrays)
            if self.passed_over is None:
                return result
            return deferred(self._warn, (result,), like=result, device=get_default_device())

        otherwise = functools.partial(on, self.elsewhere)
        if self.problem.gpu is None:
            return lax.platform_dependent(cuda=otherwise, default=by_default)
        return lax.platform_dependent(cuda=by_default, default=otherwise)

    def _start_over(self, device: Any, batch: Batch, *arrays: Any) -> Partial:
        problem = dataclasses.replace(self.problem, gpu=target_of(device))
        choice, passed_over = choose(self.name, problem, self.among)
        warn_of_fallback(passed_over)
        return _run(choice, problem, choice.backend.plan(problem, batch), batch, *arrays)

    def _warn(self, result: Partial) -> Partial:
        warn_of_fallback(self.passed_over)
        return result


def _accepts_on(device: Any, choice: Choice, problem: Problem) -> bool:
    # With no GPU, `mosaic` accepts what Hopper would, so that it can be interpreted or exported.
    if device is None or (choice is MOSAIC and target_of(device) is None):
        return False
    return not refusal(choice.backend, dataclasses.replace(problem, gpu=target_of(device)))


def _run(choice: Choice, problem: Problem, *arguments: Any) -> Partial:
    result = choice.backend.run(problem, *arguments)
    rows = problem.tokens, problem.heads
    wanted = [((*rows, problem.v_dim), problem.dtype), (rows, jnp.dtype(jnp.float32))]
    if (got := [(x.shape, x.dtype) for x in jax.tree.leaves(result)]) != wanted:
        raise TypeError(f"backend={choice.name!r} must return (out, lse) as {wanted}, got {got}.")
    out, lse = result
    return out, lse

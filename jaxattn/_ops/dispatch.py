"""All that is static about a call of any attention function: its problem, and who runs it.

A trace does not know which device holds its arrays. On a host with a GPU it is the default device
or the other kind, so a call has a branch for each, and JAX lowers one of them.
"""

import dataclasses
import functools
import math
import numbers
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
from jax import lax
from jax.extend.backend import get_default_device

from jaxattn._core import checks
from jaxattn._core.batch import Batch, New, Pages
from jaxattn._core.errors import Unsupported
from jaxattn._core.masks import Causal, Full, Rule, Tree
from jaxattn._core.mesh import Placement
from jaxattn._ops import cascade
from jaxattn.backends import Problem
from jaxattn.backends._choice import Candidates, warn_of_fallback
from jaxattn.backends._deferred import deferred, on_its_device
from jaxattn.backends._phases import no_keys
from jaxattn.backends._registry import Choice
from jaxattn.sparse import Call, Params
from pallas_kernels.backward.operands import Backward, Gradients, Wanted
from pallas_kernels.functions import Functions
from pallas_kernels.merge import Partial
from pallas_kernels.scoring import Scoring
from pallas_kernels.target import Target, other_device, target_of

_MOST_ROWS = 2**30  # So that a row's index, and a tile past it, fit in int32.
_FEW_QUERIES = 64  # Up to here, a step's sequences are decoding or checking drafts.

T = TypeVar("T")
Operands = tuple[Batch, jax.Array, Pages, Scoring]


class Plan(NamedTuple):
    batch: Batch
    rows: jax.Array  # Each of its sequences' row of the table.
    own: object  # From the backend's `plan`.


class Dispatch(NamedTuple):
    """A problem as the default device sees it, and the backend that takes it there. Hashable."""

    problem: Problem
    among: Candidates
    choice: Choice | None  # None if the named backend takes it only on the other device.
    passed_over: str | None  # Why "auto" did not take `mosaic`.
    elsewhere: jax.Device | None  # The other kind of device, if there is one.
    sparse: Params | None = None
    shared: "Dispatch | None" = None  # With `cascade`: a second pass, over the shared prefixes.

    @classmethod
    def of(
        cls,
        backend: str,
        placement: Placement,
        whole: Problem,
        mask: Rule | None,
        scoring: Scoring,
        sparse: Params | None,
        *,
        cascade: bool = False,
    ) -> "Dispatch":
        """Makes one device's problem from `whole` and the other arguments, and chooses its backend.

        It checks the `soft_cap` and `batch_invariant` of `whole`, which are as the user gave them.
        A `mask` of `None` means that the batch comes with its `sight`.
        """
        check_modes(cascade=cascade, batch_invariant=whole.batch_invariant)
        by_head, by_row = map(placement.shards, (placement.head_axis, placement.batch_axis))
        functions = (scoring.bias and scoring.bias.functions) or Functions()
        problem = dataclasses.replace(
            whole,
            tokens=whole.tokens // by_row,
            seqs=whole.seqs // by_row,
            heads=whole.heads // by_head,
            kv_heads=whole.kv_heads // by_head,
            mask=mask if isinstance(mask, Causal | Full) and not cascade else None,
            tree=isinstance(mask, Tree),
            soft_cap=None if whole.soft_cap is None else _soft_cap(whole.soft_cap),
            sinks=scoring.sinks is not None,
            bias=None if scoring.bias is None else scoring.bias.kind,
            custom_mask=functions.mask and functions.mask.signature,
            custom_score=functions.score and functions.score.signature,
            skip_softmax=sparse is not None and sparse.skips,
            batch_invariant=bool(whole.batch_invariant),
        )
        if (rows := problem.tokens * problem.heads) > _MOST_ROWS:
            raise ValueError(f"q has {rows} tokens × heads, past the limit of 2**30. Use chunks.")
        if sparse is not None:
            _check_sparse(sparse, mask, problem, cascade=cascade)
        own = cls._choose(problem, Candidates.of(backend))._replace(sparse=sparse)
        if not cascade:
            return own
        longest = min(problem.max_q_len * problem.seqs, problem.tokens)
        few = problem.max_q_len <= _FEW_QUERIES
        shared = own.changed(tree=False, sinks=False, max_q_len=longest, few_tiles=few)
        return own._replace(shared=shared)

    @classmethod
    def _choose(cls, problem: Problem, among: Candidates) -> "Dispatch":
        elsewhere = other_device()
        try:
            choice, passed_over = among.choose(problem)
        except Unsupported:
            if elsewhere is None or not among.accepts_on(elsewhere, problem):
                raise
            return cls(problem, among, None, None, elsewhere)
        if elsewhere is None:
            warn_of_fallback(passed_over)
        return cls(problem, among, choice, passed_over, elsewhere)

    def changed(self, **changes: Any) -> "Dispatch":
        """One dense pass of a problem that differs from this one."""
        problem = dataclasses.replace(self.problem, skip_softmax=False, **changes)
        return self._choose(problem, self.among)

    @property
    def passes(self) -> tuple["Dispatch", ...]:
        """Over disjoint keys. Their results are merged."""
        return (self,) if self.shared is None else (self, self.shared)

    def plan(self, mask: Rule | None, batch: Batch, pages: Pages) -> tuple[Plan, ...]:
        """One for each pass. It reads the table but not the pages, so it serves a whole pool."""
        if mask is not None and self.problem.mask is None:
            batch = batch._replace(sight=mask.sight(batch, self.problem.tokens))
        parts = [(batch, pages.rows)] if self.shared is None else cascade.split(batch, pages)
        return tuple(
            Plan(batch, rows, each.choice and each.choice.backend.plan(each.problem, batch))
            for each, (batch, rows) in zip(self.passes, parts, strict=True)
        )

    def append(self, plan: object, batch: Batch, pages: Pages, new: New) -> Pages:
        """By the backend on the default device, and by XLA on the other kind."""
        plainly = functools.partial(pages.append, batch, *new)
        if self.choice is None:
            return plainly()
        here = functools.partial(
            self.choice.backend.append_step, self.problem, plan, batch, pages, new
        )
        return self._either(here, plainly)

    def attend_sparsely(self, params: Params, call: Call, scoring: Scoring) -> Partial:
        """By the backend's own means if it has them, and else by the algorithm's."""
        choice, plainly = self.choice, functools.partial(params.attend, call)
        if choice is None or (own := choice.backend.own_sparse(self.problem, params)) is None:
            return plainly()
        return self._either(lambda: choice.checked(self.problem, own(call, scoring)), plainly)

    def attend_to_keys(
        self,
        call: Call,
        scoring: Scoring,
        indices: jax.Array,
        counts: jax.Array,
        plainly: Callable[[], Partial],
    ) -> Partial:
        """The same for lists of keys."""
        choice = self.choice
        if choice is None or (own := choice.backend.own_keys(self.problem)) is None:
            return plainly()
        arrays = call, scoring, indices, counts
        return self._either(lambda: choice.checked(self.problem, own(*arrays)), plainly)

    def run(self, plan: object, operands: Operands) -> Partial:
        """One pass, on the default device."""
        if self.choice is None:
            return self._run_on(get_default_device(), operands)  # It raises the refusal.
        result = self.choice.backend.run(self.problem, plan, *operands)
        result = self.choice.checked(self.problem, result)
        if self.elsewhere is None or self.passed_over is None:
            return result
        return deferred(self._warn, (result,), like=result, device=get_default_device())

    def backward(self, operands: Backward, wanted: Wanted) -> Gradients:
        """By the named backend or, for "auto", the first that has a backward pass for it."""
        like = Gradients._make((*operands[:3], *wanted.arrays(operands.scoring)))

        def run(gpu: Target | None, operands: Backward) -> Gradients:
            plain: Any = {"kv_dtype": None, "latent": False, "batch_invariant": False}
            problem = dataclasses.replace(self.problem, gpu=gpu, **plain)
            choice, passed_over = self.among.first(problem, Choice.backward_refusal)
            warn_of_fallback(passed_over)
            return choice.backend.backward(problem, operands, wanted)

        if isinstance(scale := operands.scoring.scale, float):  # As in `BackendCall.of`.
            operands = operands._replace(scoring=operands.scoring._replace(scale=float(scale)))
        return on_its_device(run, (operands,), like=like, elsewhere=self.elsewhere)

    def branches(self, plan: object, operands: Operands) -> dict[str, Callable[[], Partial]]:
        """The same on either kind of device, for `lax.platform_dependent`."""
        here = functools.partial(self.run, plan, operands)
        return self._by_platform(here, functools.partial(self._run_on, self.elsewhere, operands))

    def _either(self, here: Callable[[], T], there: Callable[[], T]) -> T:
        if self.elsewhere is None:
            return here()
        return lax.platform_dependent(**self._by_platform(here, there))

    def _by_platform(self, here: T, there: T) -> dict[str, T]:
        cuda, default = (there, here) if self.problem.gpu is None else (here, there)
        return {"cuda": cuda, "default": default}

    def _run_on(self, device: jax.Device, operands: Operands) -> Partial:
        start_over = functools.partial(self._start_over, device)
        return deferred(start_over, (operands,), like=no_keys(self.problem), device=device)

    def _start_over(self, device: jax.Device, operands: Operands) -> Partial:
        problem = dataclasses.replace(self.problem, gpu=target_of(device))
        choice, passed_over = self.among.choose(problem)
        warn_of_fallback(passed_over)
        plan = choice.backend.plan(problem, operands[0])
        return choice.checked(problem, choice.backend.run(problem, plan, *operands))

    def _warn(self, result: Partial) -> Partial:
        warn_of_fallback(self.passed_over)
        return result


def check_modes(*, cascade: object, batch_invariant: object) -> None:
    if checks.flag("cascade", cascade) & checks.flag("batch_invariant", batch_invariant):
        raise ValueError(
            "cascade=True splits a sequence's keys by what shares its batch, so it cannot go with "
            "batch_invariant=True. Drop one of them."
        )


def _soft_cap(value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"soft_cap must be a static Python number, got {value!r}.")
    if not 0 < float(value) < math.inf:
        raise ValueError(f"soft_cap must be positive and finite, got {value}. For none, pass None.")
    return float(value)


def _check_sparse(sparse: Params, mask: Rule | None, problem: Problem, *, cascade: bool) -> None:
    clashes = {
        "cascade": cascade,
        "mask=Full()": isinstance(mask, Full) and sparse.keeps().window is not None,
        "batch_invariant": problem.batch_invariant and sparse.skips,
        "bias": (problem.bias or problem.custom_score) and not sparse.takes_bias,
        "A CustomMask": problem.custom_mask and not sparse.takes_bias,
    }
    for name in filter(clashes.get, clashes):
        raise Unsupported(f"{name} cannot go with {type(sparse).__name__}. Drop one of them.")

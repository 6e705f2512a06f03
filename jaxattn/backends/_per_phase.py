"""One backend for prefill and another for decode, in the same step."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from jaxattn._core.batch import Batch, Pages
from jaxattn.backends._base import Backend, Problem
from jaxattn.backends._phases import Decoding, decode_problem, with_keys_for
from jaxattn.backends._recurrence import Inputs, Recurrence, RowsRun, Rule
from jaxattn.backends._registry import Choice, find
from pallas_kernels.backward.operands import Backward, Gradients, Wanted
from pallas_kernels.merge import Partial
from pallas_kernels.recurrent.operands import SKIP, States
from pallas_kernels.scoring import Scoring


class Phased(Backend):
    def __init__(self, prefill: Choice, decode: Choice) -> None:
        self._prefill, self._decode = prefill, decode
        # A row's bits would depend on how its sequence was cut into steps.
        either = frozenset(prefill.backend.features).union(decode.backend.features)
        self.features = either - {"batch_invariant"}

    def supports(self, problem: Problem | Recurrence) -> str | None:
        if problem.max_q_len > 1:
            if reason := self._prefill.refusal(problem):
                return f"its prefill backend, {self._prefill.name!r}, refuses: {reason}"
            problem = _one_token(problem)
        reason = self._decode.refusal(problem)
        return reason and f"its decode backend, {self._decode.name!r}, refuses: {reason}"

    supports_recurrence = supports

    def supports_backward(self, problem: Problem) -> str | None:
        reason = self._prefill.backward_refusal(problem)
        return reason and f"its prefill backend, {self._prefill.name!r}, refuses: {reason}"

    def backward(self, problem: Problem, operands: Backward, wanted: Wanted) -> Gradients:
        return self._prefill.backend.backward(problem, operands, wanted)

    def recur_rows(self, rule: Rule) -> RowsRun | None:
        return self._prefill.backend.recur_rows(rule)

    def recur(
        self, problem: Recurrence, batch: Batch, inputs: Inputs, states: States
    ) -> tuple[jax.Array, jax.Array]:
        if problem.max_q_len == 1:
            return self._decode.backend.recur(problem, batch, inputs, states)
        decoding = batch.spans.tokens == 1
        rest = states._replace(reads=jnp.where(decoding, SKIP, states.reads))
        out, pool = self._prefill.backend.recur(problem, batch, inputs, rest)
        part = states._replace(pool=pool, reads=jnp.where(decoding, states.reads, SKIP))
        own, pool = self._decode.backend.recur(_one_token(problem), batch, inputs, part)
        seq, _, real = batch.locate(problem.tokens)
        return jnp.where(jnp.expand_dims(decoding[seq] & real, range(1, out.ndim)), own, out), pool

    def plan(self, problem: Problem, batch: Batch) -> Any:
        if problem.max_q_len == 1:
            return self._decode.backend.plan(problem, batch)
        decoding = batch.spans.tokens == 1
        rest, part = with_keys_for(batch, ~decoding), Decoding.of(problem, batch, decoding)
        decode_plan = self._decode.backend.plan(decode_problem(problem), part.batch)
        return rest, self._prefill.backend.plan(problem, rest), part, decode_plan

    def run(
        self,
        problem: Problem,
        plan: Any,
        batch: Batch,
        q: jax.Array,
        pages: Pages,
        scoring: Scoring,
    ) -> Partial:
        def run(choice: Choice, problem: Problem, *arguments: Any) -> Partial:
            return choice.checked(problem, choice.backend.run(problem, *arguments))

        if problem.max_q_len == 1:
            return run(self._decode, problem, plan, batch, q, pages, scoring)
        rest, prefill_plan, part, decode_plan = plan
        result = run(self._prefill, problem, prefill_plan, rest, q, pages, scoring)
        own = part.take(q, pages, scoring)
        return part.put(result, run(self._decode, decode_problem(problem), decode_plan, *own))


def _one_token(problem: Any) -> Any:
    """The decode backend's problem. A recurrence keeps its rows, and skips the other sequences."""
    if isinstance(problem, Recurrence):
        return dataclasses.replace(problem, max_q_len=1)
    return decode_problem(problem)


class PerPhase(Phased):
    """Gives the sequences with one new token to `decode`, and the rest to `prefill`.

    Both are names of registered backends, and are looked up now. `decode` gets a problem with
    `max_q_len == 1` and only its own rows; for `prefill`, those rows have no keys.
    `batch_invariant` is refused.
    """

    def __init__(self, *, prefill: str, decode: str) -> None:
        if "auto" in (prefill, decode):
            raise ValueError("PerPhase needs two backends' names. 'auto' divides a step by itself.")
        super().__init__(find(prefill), find(decode))

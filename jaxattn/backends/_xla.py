"""Blockwise attention in plain JAX, for any device. Cost follows the tokens present.

`_xla_tile` does the arithmetic. `_xla_serial` and `_xla_lanes` decide which tile runs when.
"""

import functools
from typing import Any

import jax

from jaxattn._core.batch import Batch, Pages
from jaxattn.backends import _xla_backward, _xla_conv, _xla_lanes, _xla_recurrent, _xla_serial
from jaxattn.backends._base import Backend, Problem
from jaxattn.backends._phases import count_sinks
from jaxattn.backends._recurrence import Inputs, Recurrence, RowsRun, Rule
from jaxattn.backends._xla_tile import Operands
from pallas_kernels.backward.operands import Backward, Gradients, Wanted
from pallas_kernels.recurrent.operands import Convolved, States
from pallas_kernels.scoring import Scoring


class XlaBackend(Backend):
    features = frozenset(
        {"alibi", "dense_bias", "relative_bias", "sinks", "soft_cap"}
        | {"custom_mask", "custom_score", "nvfp4"}
        | {"chunk", "sight", "tree", "skip_softmax", "batch_invariant", "fp8", "int8", "latent"}
    )

    def plan(self, problem: Problem, batch: Batch) -> Any:
        return () if problem.gpu is None else _xla_lanes.plan(problem, batch)

    def supports_backward(self, problem: Problem) -> str | None:
        return None

    def backward(self, problem: Problem, operands: Backward, wanted: Wanted) -> Gradients:
        return _xla_backward.backward(problem, operands, wanted)

    def recur_rows(self, rule: Rule) -> RowsRun | None:
        return (
            _xla_conv.rows
            if rule == "causal_conv"
            else functools.partial(_xla_recurrent.rows, rule)
        )

    def supports_recurrence(self, problem: Recurrence) -> str | None:
        return None

    def recur(
        self, problem: Recurrence, batch: Batch, inputs: Inputs, states: States
    ) -> tuple[jax.Array, jax.Array]:
        if isinstance(inputs, Convolved):
            return _xla_conv.recur(problem, batch, inputs, states)
        return _xla_recurrent.recur(problem, batch, inputs, states)

    def run(
        self,
        problem: Problem,
        plan: Any,
        batch: Batch,
        q: jax.Array,
        pages: Pages,
        scoring: Scoring,
    ) -> tuple[jax.Array, jax.Array]:
        operands = Operands(problem, problem.rule_or_sight(batch), q, pages, scoring)
        out, lse = (
            _xla_serial.run(operands, batch)
            if problem.gpu is None
            else _xla_lanes.run(operands, plan)
        )
        return out, count_sinks(lse, scoring.sinks, batch)

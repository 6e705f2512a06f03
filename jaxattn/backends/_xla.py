"""Blockwise attention in plain JAX, for any device. Cost follows the tokens present.

`_xla_tile` does the arithmetic. `_xla_serial` and `_xla_lanes` decide which tile runs when.
"""

from typing import Any

import jax

from jaxattn._batch import Batch, Pages
from jaxattn.backends import _xla_lanes, _xla_serial
from jaxattn.backends._base import Backend, Problem


class XlaBackend(Backend):
    def plan(self, problem: Problem, batch: Batch) -> Any:
        return () if problem.gpu is None else _xla_lanes.plan(problem, batch)

    def run(
        self,
        problem: Problem,
        plan: Any,
        batch: Batch,
        q: jax.Array,
        pages: Pages,
        scale: float | jax.Array,
    ) -> tuple[jax.Array, jax.Array]:
        if problem.gpu is None:
            return _xla_serial.run(problem, batch, q, pages, scale)
        return _xla_lanes.run(problem, plan, q, pages, scale)

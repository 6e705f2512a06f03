"""Turns a function of scalars into steps that a kernel can take on whole tiles.

What does not depend on the scalars is computed once, outside the kernel, and becomes a *table*.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

from pallas_kernels.functions import Function

_CALLS = {
    "jit": "jaxpr",
    "pjit": "jaxpr",
    "closed_call": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
}
# A constant that passes through these stays one, for the compiler to fold.
_FOLDED = "convert_element_type", "sign", "neg", "add", "sub", "mul", "eq", "ne", "select_n"


class CannotLower(Exception):
    """Its message names the operation."""


class Step(NamedTuple):
    """An operation on the results of earlier steps. Others are "input", "table" and "constant"."""

    name: str
    inputs: tuple[int, ...]
    params: dict[str, Any]
    shape: tuple[int, ...]
    dtype: np.dtype


@dataclasses.dataclass(frozen=True, eq=False)
class Steps:
    steps: tuple[Step, ...]
    outputs: tuple[int, ...]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Program:
    tables: tuple[Any, ...]  # Flat, and int8 in place of bool.
    code: Steps = dataclasses.field(metadata={"static": True})

    @classmethod
    def of_mask(cls, mask: Function) -> "Program":
        """From `seq, head, q_pos, k_pos`."""
        return _trace(lambda mask, *place: mask(*place), mask, ["int32"] * 4)

    @classmethod
    def of_score(cls, score: Function, *, with_slope: bool = False) -> "Program":
        """From the score and the same four. The slope is the derivative by the score."""

        def call(score: Function, *scalars: jax.Array) -> Any:
            return (jax.value_and_grad(score) if with_slope else score)(*scalars)

        return _trace(call, score, ["float32", *["int32"] * 4])


@dataclasses.dataclass
class _Value:
    """It is known outside the kernel, or inside it, or both."""

    outside: Any = None
    step: int | None = None
    constant: bool = False


def _trace(call: Callable[..., Any], function: Function, dtypes: Sequence[str]) -> Program:
    steps: list[Step] = []
    tables: list[jax.Array] = []

    def add(name: str, inputs: Sequence[int], params: dict[str, Any], like: Any) -> int:
        if jnp.issubdtype(like.dtype, jax.dtypes.extended):
            raise CannotLower("jax.random")
        if 0 in like.shape:
            raise CannotLower("an empty array")
        steps.append(Step(name, tuple(inputs), params, like.shape, np.dtype(like.dtype)))
        return len(steps) - 1

    def inside(value: _Value) -> int:
        if value.step is None:
            table = jnp.asarray(value.outside)
            value.step = add("table", (), {"index": len(tables)}, table)
            tables.append(table.ravel().astype(jnp.int8 if table.dtype == bool else table.dtype))
        return value.step

    def run(jaxpr: Any, given: Sequence[_Value]) -> list[_Value]:
        consts, jaxpr = getattr(jaxpr, "consts", ()), getattr(jaxpr, "jaxpr", jaxpr)
        known = dict(zip(jaxpr.invars, given, strict=True))
        known |= {var: _Value(x) for var, x in zip(jaxpr.constvars, consts, strict=True)}

        def read(var: Any) -> _Value:
            if not isinstance(var, Literal):
                return known[var]
            number = np.asarray(var.val, cast(Any, var.aval).dtype)
            step = None if number.ndim else add("constant", (), {"value": number[()]}, number)
            return _Value(var.val, step, constant=step is not None)

        for eqn in jaxpr.eqns:
            name, inputs = eqn.primitive.name, list(map(read, eqn.invars))
            if name in _CALLS:
                results = run(eqn.params[_CALLS[name]], inputs)
            else:
                results = [_Value() for _ in eqn.outvars]
                if fixed := all(x.outside is not None for x in inputs):
                    made = eqn.primitive.bind(*(x.outside for x in inputs), **eqn.params)
                    results = list(map(_Value, made if eqn.primitive.multiple_results else [made]))
                constant = fixed and name in _FOLDED and all(x.constant for x in inputs)
                if constant or not fixed:
                    for index, (result, var) in enumerate(zip(results, eqn.outvars, strict=True)):
                        params = eqn.params | {"result": index}
                        result.step = add(name, list(map(inside, inputs)), params, var.aval)
                        result.constant = constant
            known |= zip(eqn.outvars, results, strict=True)
        return list(map(read, jaxpr.outvars))

    types = [jax.ShapeDtypeStruct((), dtype) for dtype in dtypes]
    given = [_Value(x) for x in jax.tree.leaves(function)]
    given += [_Value(step=add("input", (), {"index": i}, x)) for i, x in enumerate(types)]
    outputs = tuple(map(inside, run(jax.make_jaxpr(call)(function, *types), given)))
    return Program(tuple(tables), Steps(tuple(steps), outputs))

"""Turns a jaxpr into a list of steps that a warpgroup runs, and runs control flow."""

import enum
import inspect
from collections.abc import Callable, Generator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax._src import source_info_util
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.core import Literal

from jaxattn.testing._simulator import tcgen05
from jaxattn.testing._simulator.arithmetic import function_for
from jaxattn.testing._simulator.inline import inline
from jaxattn.testing._simulator.instructions import BUILDERS, Instruction
from jaxattn.testing._simulator.memory import Buffer, Space
from jaxattn.testing._simulator.ordering import Kind, Wait, Warpgroup
from jaxattn.testing._simulator.scopes import Scope
from jaxattn.testing._simulator.warps import run_warps

Run = Generator[Wait, None, Sequence[Any]]
"""Yields what it is blocked on, and returns its results."""


class _Mode(enum.Enum):
    PURE = enum.auto()  # function(*operands)
    EFFECT = enum.auto()  # function(group, *operands)
    BLOCKING = enum.auto()  # The same, but a generator.


class _Step(NamedTuple):
    mode: _Mode
    function: Callable[..., Any]
    operands: list[int]
    results: int | slice | None
    eqn: Any


class Program:
    """A jaxpr whose variables are slots of a list, and whose equations are Python functions."""

    def __init__(self, jaxpr: Any) -> None:
        self._initial: list[Any] = []
        self._slots: dict[Any, int] = {}
        self._define([*jaxpr.constvars, *jaxpr.invars])
        self._arguments = len(self._initial)
        for slot, value in enumerate(jaxpr.consts):
            if isinstance(value, np.ndarray | jax.Array) and not isinstance(value, jax.core.Tracer):
                self._initial[slot] = np.asarray(value)
        self._steps = [self._step(eqn) for eqn in jaxpr.eqns]
        self._results = [self._slot(atom) for atom in jaxpr.outvars]

    def run(self, group: Warpgroup, arguments: Sequence[Any]) -> Run:
        values = self._initial.copy()
        # Some equations pass their jaxpr's constants as leading arguments.
        values[self._arguments - len(arguments) : self._arguments] = arguments
        pure, effect = _Mode.PURE, _Mode.EFFECT
        for mode, function, operands, results, eqn in self._steps:
            inputs = [values[slot] for slot in operands]
            if mode is pure:
                outputs = function(*inputs)
            else:
                group.eqn = eqn
                outputs = function(group, *inputs)
                if mode is not effect:
                    outputs = yield from outputs
            if results is not None:
                values[results] = outputs
        return [values[slot] for slot in self._results]

    def _define(self, variables: Sequence[Any]) -> slice:
        start = len(self._initial)
        for variable in variables:
            self._slots[variable] = len(self._initial)
            self._initial.append(None)
        return slice(start, len(self._initial))

    def _slot(self, atom: Any) -> int:
        if not isinstance(atom, Literal):
            return self._slots[atom]
        aval: Any = atom.aval
        self._initial.append(np.asarray(atom.val).astype(aval.dtype)[()])
        return len(self._initial) - 1

    def _step(self, eqn: Any) -> _Step:
        name = eqn.primitive.name
        if builder := BUILDERS.get(name) or tcgen05.BUILDERS.get(name) or _CONTROL_FLOW.get(name):
            function = builder(eqn)
            mode = _Mode.BLOCKING if inspect.isgeneratorfunction(function) else _Mode.EFFECT
        elif arithmetic := function_for(eqn):
            function, mode = arithmetic, _Mode.PURE
        else:
            where = source_info_util.summarize(eqn.source_info)
            raise NotImplementedError(f"interpret_gpu cannot run `{name}`, used at {where}.")
        operands = [self._slot(atom) for atom in eqn.invars]
        slots = self._define(eqn.outvars)
        results = slots if eqn.primitive.multiple_results else slots.start
        return _Step(mode, function, operands, results if eqn.outvars else None, eqn)


def _call(eqn: Any) -> Instruction:
    body = Program(eqn.params["jaxpr" if "jaxpr" in eqn.params else "call_jaxpr"])

    def call(group: Warpgroup, *operands: Any) -> Run:
        return (yield from body.run(group, operands))

    return call


def _cond(eqn: Any) -> Instruction:
    branches = [Program(branch) for branch in eqn.params["branches"]]

    def cond(group: Warpgroup, index: Any, *operands: Any) -> Run:
        return (yield from branches[int(index)].run(group, operands))

    return cond


def _while(eqn: Any) -> Instruction:
    test, body = Program(eqn.params["cond_jaxpr"]), Program(eqn.params["body_jaxpr"])
    first = eqn.params["cond_nconsts"]
    second = first + eqn.params["body_nconsts"]

    def loop(group: Warpgroup, *operands: Any) -> Run:
        carry: Sequence[Any] = operands[second:]
        while (yield from test.run(group, [*operands[:first], *carry]))[0]:
            group.block.check_deadline()
            carry = yield from body.run(group, [*operands[first:second], *carry])
        return carry

    return loop


def _scan(eqn: Any) -> Instruction:
    body = Program(eqn.params["jaxpr"])
    consts, carried, scanned = (
        len(list(part)) for part in eqn.params["ft_in"].update(eqn.invars).unpack()
    )
    if scanned or carried != len(eqn.outvars):
        raise NotImplementedError(
            "Mosaic GPU lowers only scans without per-step inputs or outputs."
        )

    def loop(group: Warpgroup, *operands: Any) -> Run:
        carry: Sequence[Any] = operands[consts:]
        for _ in range(eqn.params["length"]):
            group.block.check_deadline()
            carry = yield from body.run(group, [*operands[:consts], *carry])
        return carry

    return loop


def _run_state(eqn: Any) -> Instruction:
    body = Program(eqn.params["jaxpr"])

    def run_state(group: Warpgroup, *operands: Any) -> Run:
        refs = [
            x
            if isinstance(x, Buffer)
            else Buffer("an accumulator", Space.REGISTERS, np.array(x, order="C"))
            for x in operands
        ]
        yield from body.run(group, refs)
        group.wait_groups(Kind.WGMMA, 0)
        return [x if x is ref else ref.data for x, ref in zip(operands, refs, strict=True)]

    return run_state


def _run_scoped(eqn: Any) -> Instruction:
    body, collective = Program(eqn.params["jaxpr"]), bool(eqn.params["collective_axes"])

    def run_scoped(group: Warpgroup, *operands: Any) -> Run:
        block = group.block
        if group.warp is not None:
            raise NotImplementedError("interpret_gpu cannot run a run_scoped in a warp mesh.")
        if collective and block.size > 1:
            block.all_threads.arrive(group)
            yield from block.all_threads.wait(group)
            if group.scopes_entered == len(block.scopes):
                block.scopes.append(Scope(eqn, block, users=block.size))
            scope = block.scopes[group.scopes_entered]
            group.scopes_entered += 1
        else:
            scope = Scope(eqn, block, users=1)
        scope.enter(group)
        results = yield from body.run(group, [*operands, *scope.buffers])
        scope.leave(group)
        return results

    return run_scoped


def _warp_map(eqn: Any) -> Instruction:
    mesh, *others = eqn.params["meshes"]
    if others or eqn.outvars or not isinstance(mesh, plgpu.WarpMesh):
        raise NotImplementedError("Inside a kernel, interpret_gpu maps only over one warp mesh.")
    body = Program(eqn.params["jaxprs"][0])

    def warp_map(group: Warpgroup, *operands: Any) -> Run:
        yield from run_warps(group, mesh.axis_name, lambda warp: body.run(warp, operands))
        return ()

    return warp_map


_CONTROL_FLOW: dict[str, Callable[[Any], Instruction]] = {
    "closed_call": _call,
    "cond": _cond,
    "custom_jvp_call": _call,
    "custom_vjp_call": _call,
    "eval_jaxpr": _call,
    "inline_mgpu": inline,
    "jit": _call,
    "mpmd_map": _warp_map,
    "run_scoped": _run_scoped,
    "run_state": _run_state,
    "scan": _scan,
    "while": _while,
}

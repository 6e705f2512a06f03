"""Blackwell's matmuls, and its loads and stores of tensor memory. All are asynchronous."""

from collections.abc import Callable
from typing import Any

import numpy as np

from jaxattn.testing._failures import KernelError
from jaxattn.testing._simulator.arithmetic import matmul
from jaxattn.testing._simulator.instructions import Instruction, barrier_at, require_arch
from jaxattn.testing._simulator.memory import Locator, Space, View, locator
from jaxattn.testing._simulator.ordering import Kind, Warpgroup

WITH_TCGEN05 = ("sm_100a", "sm_103a")


def _mma(eqn: Any) -> Instruction:
    params = eqn.params
    if params["collective_axis"] is not None or params["scaled"] or params["sparse"]:
        raise NotImplementedError(
            "interpret_gpu cannot run a collective, block-scaled or sparse tcgen05_mma."
        )
    refs = {"acc": 0, "a": 1, "b": 2} | ({"barrier": 4} if params["arrive"] else {})
    at: dict[str, Locator] = {}
    first_index = len(refs) + 1  # The fourth operand is `accumulate`.
    for name, place in refs.items():
        tree = params[f"{name}_transforms_tree"]
        at[name] = locator(place, tree, first_index)
        first_index += tree.num_leaves

    def mma(group: Warpgroup, *operands: Any) -> None:
        require_arch(group, "tcgen05_mma", WITH_TCGEN05)
        event = group.record("tcgen05_mma")
        streams = {
            Space.SHARED: group.issue(Kind.MMA_SHARED, event),
            Space.TENSOR: group.issue(Kind.MMA_TENSOR, event),
        }

        def access(name: str, write: bool = False) -> np.ndarray:
            view = at[name](operands).require_inside(group, "tcgen05_mma")
            return view.buffer.access(view, group, streams[view.buffer.space], event, write=write)

        product = matmul(access("a"), access("b"))
        acc = access("acc", write=True)
        acc[...] = acc + product if operands[3] else product
        if params["arrive"]:
            _commit(group, at["barrier"](operands))

    return mma


def _commit_arrive(eqn: Any) -> Instruction:
    if eqn.params["collective_axis"] is not None or eqn.params.get("commit_a_read_only"):
        raise NotImplementedError("interpret_gpu cannot run a collective or partial commit.")
    locate = locator(0, eqn.params["barrier_transforms_tree"], 1)
    predicated = eqn.params.get("has_user_predicate", False)

    def commit_arrive(group: Warpgroup, *operands: Any) -> None:
        require_arch(group, "tcgen05_commit_arrive", WITH_TCGEN05)
        if not predicated or operands[-1]:
            _commit(group, locate(operands))

    return commit_arrive


def _commit(group: Warpgroup, signal: View) -> None:
    """Arrives once this thread's earlier matmuls and commits are done."""
    barrier, event = barrier_at(group, signal), group.record("commit of matmuls")
    shared, tensor = (group.issue(kind, event) for kind in (Kind.MMA_SHARED, Kind.MMA_TENSOR))
    signal.buffer.access(signal, group, shared, event, write=False)  # So that it is not freed.
    barrier.arrive(group, after={shared: event, tensor: event})


def _require_warpgroup(group: Warpgroup, action: str) -> None:
    require_arch(group, action, WITH_TCGEN05)
    if group.warp is not None:
        raise KernelError(f"{action} needs a whole warpgroup.\n  {group.describe(action)}")


def _transfer(group: Warpgroup, view: View, kind: Kind, action: str) -> np.ndarray:
    _require_warpgroup(group, action)
    view.require_inside(group, action)
    event = group.record(action)
    stream = group.issue(kind, event)
    return view.buffer.access(view, group, stream, event, write=kind is Kind.TMEM_STORE)


def _load(eqn: Any) -> Instruction:
    if eqn.params.get("reduce") is not None:
        raise NotImplementedError("interpret_gpu cannot run an async_load_tmem that reduces.")
    locate = locator(0, eqn.params["tree"], 1)

    def load(group: Warpgroup, *operands: Any) -> Any:
        values = _transfer(group, locate(operands), Kind.TMEM_LOAD, "async_load_tmem").copy()
        return [values] if eqn.primitive.multiple_results else values

    return load


def _store(eqn: Any) -> Instruction:
    locate = locator(0, eqn.params["tree"], 2)

    def store(group: Warpgroup, *operands: Any) -> None:
        _transfer(group, locate(operands), Kind.TMEM_STORE, "async_store_tmem")[...] = operands[1]

    return store


def _wait(eqn: Any, kind: Kind) -> Instruction:
    def wait(group: Warpgroup) -> None:
        _require_warpgroup(group, eqn.primitive.name)
        group.close_group(kind)
        group.wait_groups(kind, 0)

    return wait


BUILDERS: dict[str, Callable[[Any], Instruction]] = {
    "async_load": _load,
    "async_store_tmem": _store,
    "commit_tmem": lambda eqn: _wait(eqn, Kind.TMEM_STORE),
    "tcgen05_commit_arrive": _commit_arrive,
    "tcgen05_mma": _mma,
    "wait_load_tmem": lambda eqn: _wait(eqn, Kind.TMEM_LOAD),
}

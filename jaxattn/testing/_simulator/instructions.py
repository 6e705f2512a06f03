"""Loads, stores, copies, `wgmma` and barriers.

Each builder takes an equation and returns a function of the warpgroup and the operands. One that
can block returns a generator function.
"""

import math
from collections.abc import Callable, Generator, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxattn.testing._failures import KernelError, OutOfBoundsError
from jaxattn.testing._simulator.arithmetic import matmul
from jaxattn.testing._simulator.memory import Locator, Space, View, locator, poison
from jaxattn.testing._simulator.ordering import Barrier, Kind, Wait, Warpgroup

Instruction = Callable[..., Any]

_TMA_ALIGNMENT = 128
_WITHOUT_TMA = ("sm_80", "sm_86", "sm_89")
_WITH_TMA = ("sm_90a", "sm_100a", "sm_103a", "sm_120a")
_TMA_STORE = (Kind.TMA_STORE_READ, Kind.TMA_STORE_WRITE)


def require_arch(group: Warpgroup, action: str, archs: Sequence[str]) -> None:
    if group.block.arch not in archs:
        raise KernelError(
            f"{group.block.arch} has no {action}; it needs {' or '.join(archs)}.\n"
            f"  {group.describe(action)}"
        )


def _locators(eqn: Any, trees: Sequence[str], first_index: int) -> list[Locator]:
    """For an equation whose operands are refs, and then the indices of each in turn."""
    locators = []
    for ref, name in enumerate(trees):
        locators.append(locator(ref, eqn.params[name], first_index))
        first_index += eqn.params[name].num_leaves
    return locators


def touch(group: Warpgroup, view: View, action: str, *, write: bool) -> np.ndarray:
    """A synchronous access."""
    if view.buffer.space is Space.TENSOR:
        raise KernelError(
            f"Only async_load_tmem and async_store_tmem reach {view.buffer}.\n"
            f"  {group.describe(action)}"
        )
    view.require_inside(group, action)
    return view.buffer.access(view, group, group.stream, group.record(action), write=write)


def _load(eqn: Any) -> Instruction:
    locate = locator(0, eqn.params["tree"], 1)

    def load(group: Warpgroup, *operands: Any) -> Any:
        view = locate(operands)
        values = touch(group, view, "load", write=False)
        if view.buffer.operand is not None:
            group.block.loaded_bytes[view.buffer.operand] += view.nbytes
        return values.copy() if view.shape else values[()]

    return load


def _store(eqn: Any) -> Instruction:
    locate, swaps = locator(0, eqn.params["tree"], 2), bool(eqn.outvars)

    def store(group: Warpgroup, *operands: Any) -> Any:
        values = touch(group, locate(operands), "store", write=True)
        old = values.copy() if swaps else None
        values[...] = operands[1]
        return old

    return store


def _check_tma_address(group: Warpgroup, view: View, action: str) -> None:
    """Allocations start on a multiple of the alignment, so the offset within one decides."""
    view.require_inside(group, action)
    base, shape = 0, view.buffer.data.shape
    if view.member is not None:
        base, shape, *_ = view.buffer.members[view.member]
    offset = view.offset - base
    if tiling := view.buffer.tilings.get(view.member):
        tile = (1,) * (len(shape) - len(tiling)) + tiling
        element, tiles_before = offset // view.dtype.itemsize, 0
        for axis, (size, step) in enumerate(zip(shape, tile, strict=True)):
            index, element = divmod(element, math.prod(shape[axis + 1 :]))
            if index % step:
                raise KernelError(
                    f"A TMA copy must start on a whole tile of {list(tiling)}, but starts at index "
                    f"{index} of axis {axis} of {view.buffer}.\n  {group.describe(action)}"
                )
            tiles_before = (tiles_before * size + index) // step
        offset = tiles_before * math.prod(tile) * view.dtype.itemsize
    if offset % _TMA_ALIGNMENT:
        raise KernelError(
            f"A TMA copy's shared-memory address must be {_TMA_ALIGNMENT}-byte aligned, but is "
            f"{offset} bytes into {view.buffer}.\n  {group.describe(action)}"
        )


def barrier_at(group: Warpgroup, view: View) -> Barrier:
    """A buffer of barriers holds their numbers. As in Mosaic, a slice means its first element."""
    view.require_inside(group, "use of a barrier")
    return group.block.barriers[view.buffer.data.flat[view.offset // view.dtype.itemsize]]


def _count_copy(group: Warpgroup, source: View) -> None:
    if source.buffer.operand is not None:
        group.block.copied_bytes[source.buffer.operand] += source.nbytes


def _copy_in(eqn: Any) -> Instruction:
    if eqn.params["collective_axes"]:
        raise NotImplementedError("interpret_gpu cannot run collective copies.")
    return _tma_load(eqn) if eqn.params["has_barrier"] else _cp_async(eqn)


def _tma_load(eqn: Any) -> Instruction:
    trees = ["src_transforms_treedef", "dst_transforms_treedef", "barrier_transforms_treedef"]
    locators = _locators(eqn, trees, 3)
    predicated, mode = eqn.params["has_user_predicate"], eqn.params["oob_mode"]

    def tma_load(group: Warpgroup, *operands: Any) -> None:
        require_arch(group, "TMA load", _WITH_TMA)
        if predicated and not operands[-1]:
            return  # There is no arrival either.
        source, target, signal = (locate(operands) for locate in locators)
        _check_tma_address(group, target, "TMA load")
        if mode is plgpu.OOBFillMode.PROMISE_IN_BOUNDS:
            source.require_inside(group, "TMA load")
        barrier, event = barrier_at(group, signal), group.record("TMA load")
        values = target.buffer.access(target, group, barrier.loads, event, write=True)
        found: tuple[View, Any] | None = source, ...
        if not source.inside():
            undefined = mode is plgpu.OOBFillMode.UNDEFINED
            values[...] = poison((), values.dtype) if undefined else 0
            found = source.clipped()
        if found is not None:
            part, where = found
            values[where] = part.buffer.access(part, group, barrier.loads, event, write=False)
            _count_copy(group, part)
        barrier.arrive(group, after={barrier.loads: event})

    return tma_load


def _cp_async(eqn: Any) -> Instruction:
    locators = _locators(eqn, ["src_transforms_treedef", "dst_transforms_treedef"], 2)
    if eqn.params["has_user_predicate"]:
        raise NotImplementedError("Mosaic GPU cannot predicate a cp.async copy. Use pl.when.")

    def cp_async(group: Warpgroup, *operands: Any) -> None:
        require_arch(group, "copy without a barrier", _WITHOUT_TMA)
        source, target = (at(operands).require_inside(group, "cp.async") for at in locators)
        event = group.record("cp.async")
        stream = group.issue(Kind.CP_ASYNC, event)
        values = source.buffer.access(source, group, stream, event, write=False)
        target.buffer.access(target, group, stream, event, write=True)[...] = values
        group.close_group(Kind.CP_ASYNC)  # Mosaic commits after every copy.
        _count_copy(group, source)

    return cp_async


def _tma_store(eqn: Any) -> Instruction:
    locators = _locators(eqn, ["src_transforms_treedef", "dst_transforms_treedef"], 2)
    predicated, commits = eqn.params["has_user_predicate"], eqn.params["commit_group"]
    if eqn.params["reduction_op"] is not None:
        raise NotImplementedError("interpret_gpu cannot run a copy with a reduction_op.")

    def copy(group: Warpgroup, source: View, target: View) -> None:
        _check_tma_address(group, source, "TMA store")
        if target.negative:
            raise OutOfBoundsError(
                f"A TMA store cannot start at a negative index of {target.buffer}.\n"
                f"  {group.describe('TMA store')}"
            )
        event = group.record("TMA store")
        reading, writing = (group.issue(kind, event) for kind in _TMA_STORE)
        values = source.buffer.access(source, group, reading, event, write=False)
        if (found := target.clipped()) is not None:
            part, where = found
            part.buffer.access(part, group, writing, event, write=True)[...] = values[where]

    def tma_store(group: Warpgroup, *operands: Any) -> None:
        require_arch(group, "TMA store", _WITH_TMA)
        if not predicated or operands[-1]:
            copy(group, *(locate(operands) for locate in locators))
        if commits:  # The predicate does not cover the commit.
            _commit_stores(group)

    return tma_store


def _commit_stores(group: Warpgroup) -> None:
    for kind in _TMA_STORE:
        group.close_group(kind)


def _wait_stores(eqn: Any) -> Instruction:
    kinds = _TMA_STORE[:1] if eqn.params["wait_read_only"] else _TMA_STORE

    def wait(group: Warpgroup) -> None:
        for kind in kinds:
            group.wait_groups(kind, eqn.params["n"])

    return wait


def _wait_cp_async(eqn: Any) -> Instruction:
    def wait(group: Warpgroup) -> None:
        require_arch(group, "wait_gmem_to_smem", _WITHOUT_TMA)
        group.wait_groups(Kind.CP_ASYNC, eqn.params["n"])

    return wait


def _commit_smem(group: Warpgroup) -> None:
    require_arch(group, "commit_smem", _WITH_TMA)
    group.commit_smem()


def _wgmma(eqn: Any) -> Instruction:
    trees = ["acc_transforms_tree", "a_transforms_tree", "b_transforms_tree"]
    locate_acc, locate_a, locate_b = _locators(eqn, trees, 3)
    a_in_registers = isinstance(eqn.invars[1].aval, jax.core.ShapedArray)

    def wgmma(group: Warpgroup, *operands: Any) -> None:
        require_arch(group, "wgmma", ("sm_90a",))
        event = group.record("wgmma")
        stream = group.issue(Kind.WGMMA, event)

        def access(locate: Locator, write: bool = False) -> np.ndarray:
            view = locate(operands).require_inside(group, "wgmma")
            return view.buffer.access(view, group, stream, event, write=write)

        product = matmul(operands[1] if a_in_registers else access(locate_a), access(locate_b))
        acc = access(locate_acc, write=True)
        np.add(acc, product, out=acc, casting="unsafe")
        group.close_group(Kind.WGMMA)

    return wgmma


def _read_accumulator(eqn: Any) -> Instruction:
    def read(group: Warpgroup, acc: Any) -> np.ndarray:
        if eqn.params["wait_n"] is not None:
            group.wait_groups(Kind.WGMMA, eqn.params["wait_n"])
        return touch(group, acc.whole, "read of an accumulator", write=False).copy()

    return read


def _write_accumulator(group: Warpgroup, acc: Any, value: np.ndarray) -> np.ndarray:
    touch(group, acc.whole, "write to an accumulator", write=True)[...] = value
    return value


def _arrive(eqn: Any) -> Instruction:
    locate = locator(0, eqn.params["transforms_treedef"], 1)
    predicated = eqn.params.get("has_user_predicate", False)

    def arrive(group: Warpgroup, *operands: Any) -> None:
        if not predicated or operands[-1]:
            barrier_at(group, locate(operands)).arrive(group)

    return arrive


def _wait(eqn: Any) -> Instruction:
    locate = locator(0, eqn.params["transforms_treedef"], 1)
    arrives = eqn.primitive.name == "barrier_arrive_and_wait"

    def wait(group: Warpgroup, *operands: Any) -> Generator[Wait, None, None]:
        barrier = barrier_at(group, locate(operands))
        if arrives:
            barrier.arrive(group)
        yield from barrier.wait(group)

    return wait


def _multiple_of(eqn: Any) -> Instruction:
    def check(group: Warpgroup, x: Any) -> Any:
        for divisor in eqn.params["values"]:
            if (x % divisor).any():
                raise KernelError(
                    f"pl.multiple_of promises a multiple of {divisor}, but the value is {x}.\n"
                    f"  {group.describe('promise')}"
                )
        return x

    return check


def _axis_index(eqn: Any) -> Instruction:
    name = eqn.params["axis_name"]
    names = name if isinstance(name, tuple) else (name,)

    def axis_index(group: Warpgroup) -> np.int32:
        index = 0
        for axis in names:
            if axis not in group.axes:
                raise NotImplementedError(
                    f"interpret_gpu knows only the kernel's own axes. Pass the index along {axis!r}"
                    " to the kernel as an input."
                )
            position, size = group.axes[axis]
            index = index * size + position
        return np.int32(index)

    return axis_index


def _set_max_registers(eqn: Any) -> Instruction:
    def set_max_registers(group: Warpgroup) -> None:
        require_arch(group, "set_max_registers", _WITH_TMA)
        group.registers = eqn.params["n"]

    return set_max_registers


def _debug_print(eqn: Any) -> Instruction:
    return lambda _, *values: print(eqn.params["fmt"].format(*values))


def _no_effect(eqn: Any) -> Instruction:
    return lambda *_: None


BUILDERS: dict[str, Callable[[Any], Instruction]] = {
    "async_prefetch": _no_effect,
    "axis_index": _axis_index,
    "barrier_arrive": _arrive,
    "barrier_arrive_and_wait": _wait,
    "barrier_wait": _wait,
    "commit_group": lambda _: _commit_stores,
    "commit_smem": lambda _: _commit_smem,
    "copy_gmem_to_smem": _copy_in,
    "copy_smem_to_gmem": _tma_store,
    "debug_print": _debug_print,
    "delay": _no_effect,
    "get": _load,
    "griddepcontrol_launch_dependents": _no_effect,
    "griddepcontrol_wait": _no_effect,
    "load": _load,
    "multiple_of": _multiple_of,
    "print_layout": _no_effect,
    "set_max_registers": _set_max_registers,
    "store": _store,
    "swap": _store,
    "wait_gmem_to_smem": _wait_cp_async,
    "wait_smem_to_gmem": _wait_stores,
    "wgmma_accumulator_deref": _read_accumulator,
    "wgmma_accumulator_store": lambda _: _write_accumulator,
    "wgmma_ref": _wgmma,
    "wgmma_wait": lambda eqn: lambda group: group.wait_groups(Kind.WGMMA, eqn.params["n"]),
}

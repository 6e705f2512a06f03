"""Inline MLIR cannot run here, so its author says what it computes, in a `numpy_equivalent`."""

from typing import Any

import jax
import numpy as np

from jaxattn.testing._failures import OutOfBoundsError
from jaxattn.testing._simulator.instructions import Instruction, touch
from jaxattn.testing._simulator.memory import Buffer, Locator, View, locator
from jaxattn.testing._simulator.ordering import Warpgroup


class _Elements:
    """A reference that takes arrays of indices, and counts only those elements as touched."""

    def __init__(self, group: Warpgroup, view: View) -> None:
        self._group, self._view = group, view

    def __getitem__(self, indices: tuple[np.ndarray, ...]) -> np.ndarray:
        values, distinct = self._touch(indices, "inline load", write=False)
        if (operand := self._view.buffer.operand) is not None:
            self._group.block.loaded_bytes[operand] += np.unique(distinct).size * values.itemsize
        return values[indices]

    def __setitem__(self, indices: tuple[np.ndarray, ...], values: np.ndarray) -> None:
        self._touch(indices, "inline store", write=True)[0][indices] = values

    def _touch(self, indices: Any, action: str, *, write: bool) -> tuple[np.ndarray, np.ndarray]:
        try:
            flat = np.ravel_multi_index(indices, self._view.shape)
        except ValueError:
            raise OutOfBoundsError(
                f"An index is out of bounds of {self._view.buffer}.\n"
                f"  {self._group.describe(action)}"
            ) from None
        return touch(self._group, self._view._replace(picked=indices), action, write=write), flat


def inline(eqn: Any) -> Instruction:
    inlined, tree = eqn.params["mgpu_fn"], eqn.params["pytree_args"]
    if (equivalent := getattr(inlined, "numpy_equivalent", None)) is None:
        raise NotImplementedError(
            f"interpret_gpu cannot run the inline_mgpu function {inlined.__name__}. Set its "
            "`numpy_equivalent` attribute to a function of NumPy arrays."
        )
    avals, by_element = [v.aval for v in eqn.outvars], getattr(inlined, "by_element", False)
    locators: list[Locator] = []
    first = tree.num_leaves
    for place, transforms in enumerate(eqn.params["pytree_ref_transforms"].children()):
        locators.append(locator(place, transforms, first))
        first += transforms.num_leaves

    def argument(group: Warpgroup, operands: tuple[Any, ...], place: int) -> Any:
        if not isinstance(operands[place], Buffer):
            return operands[place]
        view = locators[place](operands)
        if by_element:
            return _Elements(group, view)
        values = touch(group, view, "inline load", write=False).view()
        values.flags.writeable = False
        return values

    def run(group: Warpgroup, *operands: Any) -> list[np.ndarray]:
        arguments = [argument(group, operands, place) for place in range(tree.num_leaves)]
        pairs = zip(jax.tree.leaves(equivalent(*tree.unflatten(arguments))), avals, strict=True)
        return [np.asarray(x, aval.dtype).reshape(aval.shape) for x, aval in pairs]

    return run

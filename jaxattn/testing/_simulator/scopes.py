"""The allocations of a `run_scoped`."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from jax._src.pallas.mosaic_gpu import core as gpu_core

from jaxattn.testing._simulator import unions
from jaxattn.testing._simulator.memory import Buffer, Space, poison
from jaxattn.testing._simulator.ordering import Barrier, Block, Clock, Warpgroup, join


class Scope:
    """Buffers that live until each of the `users` warpgroups has left."""

    def __init__(self, eqn: Any, block: Block, users: int) -> None:
        jaxpr, transforms = eqn.params["jaxpr"], eqn.params["ref_transforms"]
        avals = [v.aval for v in jaxpr.invars[len(jaxpr.invars) - len(transforms) :]]
        names = (jaxpr.debug_info.arg_names or ())[-len(avals) :]
        if len(names) != len(avals) or not all(names):
            names = [f"scratch {i}" for i in range(len(avals))]
        self.buffers = [
            _allocate(block, *ref) for ref in zip(names, avals, transforms, strict=True)
        ]
        self._users = users
        self._clock: Clock = {}

    def leave(self, group: Warpgroup) -> None:
        join(self._clock, group.clock)
        self._users -= 1
        if not self._users:
            for buffer in self.buffers:
                if buffer.space is Space.SHARED:
                    buffer.free(group.block, self._clock)


def _allocate(block: Block, name: str, aval: Any, transforms: Any) -> Buffer:
    if isinstance(aval, unions.AbstractRefUnion) and aval.memory_space == gpu_core.SMEM:
        members = unions.members(aval)
        tilings = {key: _tiling(t) for (key, _), t in zip(members, transforms, strict=True)}
        # All ones is NaN in every floating-point type.
        data = poison([max(member.end for _, member in members)], np.uint8)
        return Buffer(name, Space.SHARED, data, tilings=tilings, members=dict(members))
    if isinstance(aval, gpu_core.WGMMAAbstractAccumulatorRef):
        return Buffer("an accumulator", Space.REGISTERS, np.zeros(aval.shape, aval.dtype))
    dtype = getattr(aval, "dtype", None)  # A union may have none.
    if isinstance(dtype, gpu_core.BarrierType):
        numbers = np.empty(aval.shape, np.int32)
        for index in np.ndindex(aval.shape):
            label = f"barrier {list(index)} of {name}" if index else f"the barrier in {name}"
            numbers[index] = Barrier(block, label, dtype.num_arrivals).loads.owner
        return Buffer(name, Space.SHARED, numbers)
    if aval.memory_space != gpu_core.SMEM or not isinstance(dtype, np.dtype):
        raise NotImplementedError(f"interpret_gpu cannot allocate {aval}.")
    data = poison(aval.shape, aval.dtype)
    return Buffer(name, Space.SHARED, data, tilings={None: _tiling(transforms)})


def _tiling(transforms: Iterable[Any]) -> tuple[int, ...]:
    tilings = (tuple(t.tiling) for t in transforms if isinstance(t, gpu_core.TilingTransform))
    return next(tilings, ())

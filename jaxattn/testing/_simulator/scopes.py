"""The allocations of a `run_scoped`."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from jax._src.pallas.mosaic_gpu import core as gpu_core

from jaxattn.testing._failures import KernelError, RaceError
from jaxattn.testing._simulator import tensor_memory, unions
from jaxattn.testing._simulator.instructions import require_arch
from jaxattn.testing._simulator.memory import Buffer, Space, poison
from jaxattn.testing._simulator.ordering import Barrier, Block, Clock, Kind, Stream, Warpgroup, join
from jaxattn.testing._simulator.tcgen05 import WITH_TCGEN05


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
        self._columns = sum(map(tensor_memory.columns, filter(tensor_memory.holds, avals)))
        block.tensor_columns += self._columns
        if block.tensor_columns > tensor_memory.COLUMNS:
            raise KernelError(
                f"It needs {block.tensor_columns} columns of tensor memory, but there are "
                f"{tensor_memory.COLUMNS}."
            )

    def enter(self, group: Warpgroup) -> None:
        if not self._columns:
            return
        require_arch(group, "tensor memory", WITH_TCGEN05)
        if group.last_freed_load > group.clock.get(_loads(group), 0):
            raise RaceError(
                "Race on tensor memory: it is allocated again before a wait_load_tmem.\n"
                f"  {group.block.events[group.last_freed_load - 1]}"
            )

    def leave(self, group: Warpgroup) -> None:
        for thread in group, *group.warps:
            join(self._clock, thread.clock)
        for buffer in self.buffers:
            group.last_freed_load = max(group.last_freed_load, buffer.last_read(_loads(group)))
        self._users -= 1
        if not self._users:
            group.block.tensor_columns -= self._columns
            for buffer in self.buffers:
                if buffer.space is not Space.REGISTERS:
                    buffer.free(group.block, self._clock)


def _loads(group: Warpgroup) -> Stream:
    return Stream(Kind.TMEM_LOAD, group.queues.owner)


def _allocate(block: Block, name: str, aval: Any, transforms: Any) -> Buffer:
    if tensor_memory.holds(aval):
        return tensor_memory.allocate(name, aval)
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
            barrier = Barrier(block, label, dtype.num_arrivals, dtype.orders_tensor_core)
            numbers[index] = barrier.loads.owner
        return Buffer(name, Space.SHARED, numbers)
    if aval.memory_space != gpu_core.SMEM or not isinstance(dtype, np.dtype):
        raise NotImplementedError(f"interpret_gpu cannot allocate {aval}.")
    data = poison(aval.shape, aval.dtype)
    return Buffer(name, Space.SHARED, data, tilings={None: _tiling(transforms)})


def _tiling(transforms: Iterable[Any]) -> tuple[int, ...]:
    tilings = (tuple(t.tiling) for t in transforms if isinstance(t, gpu_core.TilingTransform))
    return next(tilings, ())

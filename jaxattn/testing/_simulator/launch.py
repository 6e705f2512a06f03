"""Runs a grid block by block, and the warpgroups of a block by turns."""

import math
import time
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxattn.testing._failures import DeadlockError, KernelError
from jaxattn.testing._recording import Launch
from jaxattn.testing._simulator.memory import Buffer, Space, poison
from jaxattn.testing._simulator.ordering import Block, Event, Warpgroup
from jaxattn.testing._simulator.program import Program

_REGISTERS_PER_LANE = 512  # An SM's 64K registers, over the 128 lanes of a warpgroup.


class Kernel:
    """A kernel that is ready to run. Launches share no state, so they may overlap."""

    def __init__(
        self,
        name: str,
        arch: str,
        mesh: Any,
        jaxpr: Any,
        aliases: Mapping[int, int],
        *,
        auto_barriers: bool,
    ) -> None:
        if math.prod(mesh.cluster) > 1:
            raise NotImplementedError("interpret_gpu cannot run clusters of several blocks.")
        self._name, self._arch, self._mesh = name, arch, mesh
        self._auto_barriers = auto_barriers
        self._program = Program(jaxpr)
        self._avals = [v.aval for v in jaxpr.invars]
        self._aliases = aliases  # From an input to the output that overwrites it.

    def run(
        self, inputs: Sequence[np.ndarray], timeout: float | None
    ) -> tuple[list[np.ndarray], Launch]:
        """Returns the kernel's outputs, and what it read."""
        grid = tuple(self._mesh.grid)
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        buffers = self._global_memory(inputs)
        copied, loaded = np.zeros((2, math.prod(grid), len(inputs)), np.int64)
        events: list[Event] = []
        size = self._mesh.num_threads or 1
        try:
            with np.errstate(all="ignore"):
                for i, position in enumerate(np.ndindex(grid)):
                    block = Block(
                        self._arch,
                        position,
                        size,
                        events,
                        deadline,
                        copied[i],
                        loaded[i],
                        self._auto_barriers,
                    )
                    self._run_block(block, buffers)
        except KernelError as error:
            raise type(error)(f"Kernel {self._name}: {error}") from None
        for buffer in set(buffers):
            buffer.end_launch()
        shapes = tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in inputs)
        outputs = [buffer.data for buffer in buffers[len(inputs) :]]
        return outputs, Launch(self._name, grid, shapes, copied, loaded)

    def _global_memory(self, inputs: Sequence[np.ndarray]) -> list[Buffer]:
        buffers, overwritten = [], {}
        for i, x in enumerate(inputs):
            aliased = i in self._aliases
            data = np.array(x, order="C", copy=aliased or None)
            buffers.append(Buffer(f"input {i}", Space.GLOBAL, data, i, read_only=not aliased))
            if aliased:
                overwritten[self._aliases[i]] = buffers[i]
        for i, aval in enumerate(self._avals[len(inputs) :]):
            buffers.append(
                overwritten.get(i)
                or Buffer(f"output {i}", Space.GLOBAL, poison(aval.shape, aval.dtype))
            )
        return buffers

    def _run_block(self, block: Block, buffers: Sequence[Buffer]) -> None:
        block.check_deadline()
        mesh = self._mesh
        axes = dict.fromkeys(mesh.cluster_names, (0, 1))
        axes.update(zip(mesh.grid_names, zip(block.position, mesh.grid, strict=True), strict=False))
        groups = [
            Warpgroup(block, i, {**axes, mesh.thread_name: (i, block.size)})
            for i in range(block.size)
        ]
        running = {group: self._program.run(group, buffers) for group in groups}
        while running:
            arrivals = block.arrivals
            blocked = {group: next(run, None) for group, run in running.items()}
            running = {group: run for group, run in running.items() if blocked[group]}
            if running and block.arrivals == arrivals:
                states = [
                    f"{thread.describe('wait')}\n    on {barrier}"
                    for wait in blocked.values()
                    for thread, barrier in wait or ()
                ]
                states += [f"warpgroup {g.index} has finished" for g in groups if g not in running]
                raise DeadlockError("Deadlock: no warpgroup can go on.\n  " + "\n  ".join(states))
        _check_registers(groups)
        for buffer in buffers:
            buffer.end_block()


def _check_registers(groups: Sequence[Warpgroup]) -> None:
    """A block starts with equal shares in multiples of 8, and can only trade among them."""
    share = _REGISTERS_PER_LANE // len(groups) // 8 * 8
    limits = [group.registers or share for group in groups]
    if sum(limits) > share * len(groups):
        raise DeadlockError(
            f"Deadlock: set_max_registers waits for ever, since the warpgroups ask for {limits} "
            f"registers and have {share * len(groups)} between them."
        )

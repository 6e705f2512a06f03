"""`run_ptx`: a stand-in for a card, which runs each launch from its compiled code."""

import contextlib
import dataclasses
import functools
import math
import time
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from jax._src.pallas import mpmd

from jaxattn.testing import GPUS, KernelError, Recording
from jaxattn.testing._interpret import recorded
from jaxattn.testing._simulator.lowering import Runner, run_kernels_with
from jaxattn.testing._topology import target_devices
from pallas_kernels import assume_arch
from tests.ptx import assembler, host, machine
from tests.ptx.memory import Buffer, GlobalMemory
from tests.ptx.program import Program


class Launch(NamedTuple):
    name: str
    grid: tuple[int, ...]
    instructions: int  # Counted once for each warp.
    program: Program


@dataclasses.dataclass(eq=False)
class Conditions(Recording):
    """What may change from one run to the next with no new trace."""

    fill: int = 0
    seed: int = 0
    edit: Callable[[str], str] = str


@contextlib.contextmanager
def run_ptx(gpu, *, sms=3, fill=0xFFFF, seed=0, edit=str, timeout=300.0):
    """Like `interpret_gpu`, but each kernel is compiled for `gpu` and run from its PTX.

    Args:
        gpu: A key of `GPUS`.
        sms: How many SMs the kernels are told of. With few, a block takes enough steps for its
            rings to wrap.
        fill: What each 16 bits of shared and tensor memory hold at first. The default is NaN.
        seed: For the order of the warps, and the moments at which copies and matmuls land.
        edit: Rewrites the text of the PTX and of the launch code, to plant a fault.
        timeout: The most seconds that one launch may take.
    """
    assembler.start(gpu)
    recording = Conditions(timeout, fill=fill, seed=seed, edit=edit)
    with recorded(recording), assume_arch(GPUS[gpu].arch, sms=sms), run_kernels_with(Card(gpu)):
        yield recording


@dataclasses.dataclass(frozen=True)
class Card(Runner):
    gpu: str

    def prepare(self, params, inputs):
        lowered = self._lower(params, inputs)
        compiled = assembler.assemble(self.gpu, lowered.as_text())
        aliases = dict(params["input_output_aliases"])
        return functools.partial(self._run, params["name"], compiled, lowered.out_info, aliases)

    def _lower(self, params, inputs):
        """The launch alone, as it is lowered on that GPU."""
        device = _device(self.gpu)
        where = jax.sharding.make_single_device_sharding(device)
        types = [jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=where) for x in inputs]
        launch = functools.partial(mpmd.mpmd_map_p.bind, **{**params, "interpret": False})
        with jax.default_device(device), run_kernels_with(None):
            return jax.jit(launch, keep_unused=True).lower(*types)

    def _run(self, name, compiled, results, aliases, inputs, conditions):
        buffers = [
            Buffer(np.array(x), writable=True) if i in aliases else Buffer(x, writable=False)
            for i, x in enumerate(inputs)
        ]
        overwritten = {result: buffers[operand] for operand, result in aliases.items()}
        outputs = [overwritten.get(i) or Buffer.unwritten(x) for i, x in enumerate(results)]
        memory = GlobalMemory(buffers + outputs)

        spec = host.run(conditions.edit(compiled.host), memory.pointers)
        if (smem := spec.smem + compiled.static_smem) > GPUS[self.gpu].smem_bytes:
            raise KernelError(f"{name} asks for {smem} bytes of shared memory, which is too many.")
        program = _program(conditions.edit(compiled.ptx), compiled.registers)
        deadline = time.monotonic() + (conditions.timeout or math.inf)
        count = machine.execute(program, spec, memory, conditions.fill, conditions.seed, deadline)
        return [output.array for output in outputs], Launch(name, spec.grid, count, program)


_program = functools.lru_cache(8)(Program)


@functools.cache
def _device(gpu):
    [device] = target_devices(GPUS[gpu], 1)
    return device

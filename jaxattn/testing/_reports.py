"""What `compile_for` returns."""

import collections
import dataclasses

from jaxattn.testing._loops import Loop, find_loops


@dataclasses.dataclass(frozen=True)
class KernelReport:
    """The machine code of one Mosaic GPU kernel."""

    name: str
    registers: int
    """Per thread at launch, before any `set_max_registers`."""
    spill_bytes: int
    """The spill stores that ptxas reports."""
    smem_bytes: int
    serialized: bool
    """Whether ptxas gave up overlapping `wgmma` instructions."""
    loops: tuple[collections.Counter[str], ...] = dataclasses.field(repr=False)
    """The opcodes of each innermost loop that holds a matrix instruction, in code order."""
    sass: str = dataclasses.field(repr=False)
    ptxas_log: str = dataclasses.field(repr=False)

    @property
    def all_loops(self) -> tuple[Loop, ...]:
        """Every loop, in code order, with its opcodes and the cycles that ptxas scheduled."""
        return find_loops(self.sass)


@dataclasses.dataclass(frozen=True)
class CompileReport:
    """A function compiled for a GPU. Sizes are per device."""

    hlo: str = dataclasses.field(repr=False)
    """The optimized HLO."""
    temp_bytes: int
    alias_bytes: int
    argument_bytes: int
    output_bytes: int
    kernels: tuple[KernelReport, ...]
    """In the order lowered. JAX may compile identical launches only once."""
    thunks: str = dataclasses.field(default="", repr=False)
    """XLA's list of what it runs, in order. What is under a `kCommandBuffer` is one CUDA graph.

    It is empty if this XLA dumps no such list.
    """

"""The main loops of the tcgen05 kernel, in which each kind of warp has its own."""

from typing import NamedTuple

from jaxattn.testing import KernelReport, Loop

# By head size, for an unmasked 128 x 128 tile: the loops of tokamax 0.0.18's softmax, matmul and
# rescaling warps. It is causal, with `collective=False` and `rescale_threshold=2**-8`.
TOKAMAX = {64: (430, 154, 128), 128: (430, 162, 229), 256: (430, 261, 433)}


class StepLoops(NamedTuple):
    softmax: Loop  # With no mask. It holds one turn of the rare rescaling.
    matmuls: Loop
    loads: Loop

    def per_tile(self, loop: Loop) -> int:
        """One of these loops' instructions for 128 keys. A step has an exponential for each."""
        return loop.opcodes.total() * round(128 / self.softmax.opcodes["MUFU"])


def step_loops(kernel: KernelReport) -> StepLoops:
    def innermost(opcode: str, least: int = 1) -> list[Loop]:
        found = [loop for loop in kernel.all_loops if loop.opcodes[opcode] >= least]
        depth = max(loop.depth for loop in found)
        return sorted((x for x in found if x.depth == depth), key=lambda x: x.opcodes.total())

    # Before and after the main one, a loop issues only one of the two products.
    return StepLoops(innermost("MUFU", 64)[0], innermost("UTCHMMA")[-1], innermost("UTMALDG")[0])

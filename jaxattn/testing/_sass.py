"""Reads the disassembly of a kernel."""

import collections
import re
from collections.abc import Callable

_LABEL = re.compile(r"\s*(\.L\w+):")
_INSTRUCTION = re.compile(r"/\*[0-9a-f]{4,}\*/\s+(?:@!?\w+\s+)?([A-Z][A-Z0-9_]*)")
_BRANCH_TARGET = re.compile(r"\((\.L\w+)\)")


def matrix_loops(sass: str) -> tuple[collections.Counter[str], ...]:
    """Counts the opcodes of each innermost loop that holds a matrix instruction, in code order."""
    return loops_with(sass, lambda opcode: opcode.endswith("MMA"))


def loops_with(sass: str, wanted: Callable[[str], bool]) -> tuple[collections.Counter[str], ...]:
    opcodes: list[str] = []
    labels: dict[str, int] = {}
    back_edges: list[tuple[int, int]] = []
    for line in sass.splitlines():
        if label := _LABEL.match(line):
            labels[label[1]] = len(opcodes)
        elif instruction := _INSTRUCTION.search(line):
            opcodes.append(instruction[1])
            target = _BRANCH_TARGET.search(line)
            if instruction[1] == "BRA" and target and target[1] in labels:
                back_edges.append((labels[target[1]], len(opcodes)))

    # ptxas moves the slow path of each barrier wait past the final EXIT. Its jump back is no loop.
    last_exit = max((i for i, opcode in enumerate(opcodes) if opcode == "EXIT"), default=0)
    ends = {start: end for start, end in back_edges if end <= last_exit}
    loops = [
        range(start, end)
        for start, end in sorted(ends.items())
        if any(map(wanted, opcodes[start:end]))
    ]
    return tuple(
        collections.Counter(opcodes[loop.start : loop.stop])
        for loop in loops
        if not any(loop.start < other.start and other.stop <= loop.stop for other in loops)
    )

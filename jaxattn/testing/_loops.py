"""Finds every loop of a disassembly from its flow of control, and what ptxas scheduled for it."""

import collections
import dataclasses
import re
from typing import NamedTuple

from jaxattn.testing._failures import CompileError

_LABEL = re.compile(r"\.L\w+")
_INSTRUCTION = re.compile(
    r"(?::(?P<stall>\d+)\s+)?/\*[0-9a-f]{4,}\*/\s+(?P<guard>@!?\w+\s+)?(?P<opcode>[A-Z]\w*)(.*)"
)


@dataclasses.dataclass(frozen=True)
class Loop:
    """One loop of a kernel. Each instruction counts once, on every branch and in inner loops."""

    opcodes: collections.Counter[str]
    cycles: int
    """The sum of the stall counts in ptxas's control codes: the time to issue, with no waits."""
    depth: int
    """How many loops enclose it."""


class _Instruction(NamedTuple):
    opcode: str
    stall: int
    targets: list[str]
    goes_on: bool


def find_loops(sass: str) -> tuple[Loop, ...]:
    """In code order. What lies past the final EXIT, as a wait's slow path does, is left out."""
    code, labels = _read(sass)
    sources: list[list[int]] = [[] for _ in code]
    reached, pending = set(), [0] if code else []
    while pending:
        if (i := pending.pop()) not in reached:
            reached.add(i)
            following = [labels[name] for name in code[i].targets] + [i + 1] * code[i].goes_on
            for after in following:
                if after < len(code):
                    sources[after].append(i)
                    pending.append(after)

    end = max((i for i, each in enumerate(code) if each.opcode == "EXIT"), default=len(code))
    heads = sorted({i for i in labels.values() if i <= end} & reached)
    bodies = [body for head in heads if (body := _body(head, sources))]
    in_line = [sorted(i for i in body if i <= end) for body in bodies]
    return tuple(
        Loop(
            collections.Counter(code[i].opcode for i in own),
            cycles=sum(code[i].stall for i in own),
            depth=sum(body < other for other in bodies),
        )
        for body, own in zip(bodies, in_line, strict=True)
        if _repeats(own, sources)
    )


def _read(sass: str) -> tuple[list[_Instruction], dict[str, int]]:
    code: list[_Instruction] = []
    labels = {}
    for line in sass.splitlines():
        if label := _LABEL.fullmatch(line.strip().removesuffix(":")):
            labels[label[0]] = len(code)
        elif found := _INSTRUCTION.search(line):
            stall, guard, opcode, rest = found.groups()
            if stall is None:
                raise CompileError(f"The disassembly has no control code in {line.strip()!r}.")
            targets = _LABEL.findall(rest) if opcode == "BRA" else []
            leaves = bool(targets) or opcode in ("EXIT", "RET")
            conditional = bool(guard) or (opcode == "BRA" and "," in rest)
            code.append(_Instruction(opcode, int(stall), targets, conditional or not leaves))
    _guess_tables(code, labels)
    return code, labels


def _guess_tables(code: list[_Instruction], labels: dict[str, int]) -> None:
    """No BRX shows its table. So a label that nothing else leads to is of the last one before."""
    named = {labels[name] for each in code for name in each.targets}
    tables = [i for i, each in enumerate(code) if each.opcode.startswith("BRX")]
    for name, i in labels.items():
        earlier = [table for table in tables if table < i]
        if earlier and i not in named and not code[i - 1].goes_on:
            code[earlier[-1]].targets.append(name)


def _body(head: int, sources: list[list[int]]) -> set[int]:
    """What leads back to `head`, and cannot be reached but through it. Empty if nothing does."""
    body: set[int] = set()
    for source in sources[head]:
        seen, pending = {head}, [source]
        while pending and (head == 0 or 0 not in seen):
            if (i := pending.pop()) not in seen:
                seen.add(i)
                pending += sources[i]
        if head == 0 or 0 not in seen:
            body |= seen
    return body


def _repeats(own: list[int], sources: list[list[int]]) -> bool:
    """Whether one of these instructions jumps back to another."""
    members = set(own)
    return any(source >= i and source in members for i in own for source in sources[i])

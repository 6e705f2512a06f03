"""Turns each statement of a kernel into a function of a warp."""

import re

import numpy as np

from tests.ptx import divergence, isa
from tests.ptx.isa.common import LANES, TYPES, bits
from tests.ptx.memory import SMEM_BASE
from tests.ptx.parser import parse, split

_UNSET = 0x7FC5A5A57FC5FFA5  # NaN in 16 and 32 bits, and far out of range as an address.
_INSTRUCTION = re.compile(r"(?:@(!?)(\S+) )?([\w.:]+) ?(.*)")


class Program:
    """A decoded kernel. Registers, constants and special registers are all slots of one list.

    Attributes:
        code: For each statement, a function of a warp. It returns None to go on, the index to
            jump to, `BLOCKED` or `EXITED`.
        reads: For each statement, the slots that must not be an accumulator in flight.
        writes: For each statement, the slots that it sets.
        whole_warp: For each statement, whether all 32 lanes must come to it together.
        reached: The statements that some warp has come to, in any launch.
    """

    def __init__(self, text, registers):
        self.entry, self.registers = parse(text), registers
        self.statements, self.reached = self.entry.statements, set()
        self.initial, self._slots, self._special = [], {}, {}
        self.code, self.reads, self.writes, self.whole_warp = [], [], [], []
        for statement in self.statements:
            self._decode(statement)

    def slot(self, key, value, dtype):
        if key not in self._slots:
            self._slots[key] = len(self.initial)
            mask = 1 if dtype.kind == "b" else 2 ** (8 * dtype.itemsize) - 1
            self.initial.append(np.full(32, value & mask, dtype))
        return self._slots[key]

    def special(self, name, dtype):
        slot = self.slot(("special", name, dtype), 0, dtype)
        self._special[slot] = name
        return slot

    def new_registers(self, spec, position, warp):
        if spec.block[1:] != (1, 1):
            raise NotImplementedError(f"A block of shape {spec.block}.")
        known = {"%tid.x": LANES + 32 * warp, "%tid.y": 0, "%tid.z": 0, "%laneid": LANES}
        known["__dynamic_shmem__0"] = SMEM_BASE
        triples = {"ctaid": position, "nctaid": spec.grid, "ntid": spec.block}
        triples |= {"clusterid": position, "cluster_ctaid": (0, 0, 0)}  # Each block is a cluster.
        for kind, values in triples.items():
            known |= {f"%{kind}.{axis}": value for axis, value in zip("xyz", values, strict=True)}
        known |= dict(zip(self.entry.params, spec.params, strict=True))
        registers = self.initial.copy()
        for slot, name in self._special.items():
            if name not in known:
                raise NotImplementedError(f"The operand {name}.")
            registers[slot] = np.full(32, known[name], registers[slot].dtype)
        return registers

    def _decode(self, statement):
        negated, guard, opcode, rest = _INSTRUCTION.fullmatch(statement.text).groups()
        operands, index = Operands(self, statement, split(rest)), len(self.code)
        try:
            run = isa.build(opcode, operands)
        except NotImplementedError as error:
            raise NotImplementedError(f"{error}\n  at {statement}") from None
        # A move only renames a value, and one wgmma may follow another on the same accumulator.
        self.reads.append(() if opcode.startswith(("mov", "wgmma")) else tuple(operands.read))
        self.writes.append(operands.written)
        self.whole_warp.append(divergence.needs_whole_warp(opcode))
        if guard:
            test = operands.source(guard, "pred"), bool(negated)
            if opcode.startswith("bra"):
                run = divergence.branch(*test, operands.label(operands[0]))
            else:
                alike = self.whole_warp[-1] or opcode.startswith("brx")
                run = divergence.guarded(run, *test, operands.written, alike)

        def first_time(warp):
            self.reached.add(statement)
            self.code[index] = run
            return run(warp)

        self.code.append(first_time)


class Operands:
    """One statement's operands. Asking for one by its text gives its slot."""

    def __init__(self, program, statement, words):
        self._program, self._scopes, self.words = program, statement.scopes[::-1], words
        self.read, self.written = [], []

    def __getitem__(self, index):
        return self.words[index]

    def __len__(self):
        return len(self.words)

    def source(self, word, kind="b32"):
        self.read.append(self._slot(word, TYPES[kind]))
        return self.read[-1]

    def target(self, word):
        self.written.append(self._slot(word, TYPES["b32"]))
        return self.written[-1]

    def dtype(self, slot):
        return self._program.initial[slot].dtype

    def address(self, word):
        """For `[base+offset]`, a function of a warp that gives its active lanes' addresses."""
        base, _, offset = word.strip("[] ").partition("+")
        base, offset = self.source(base.strip(), "b64"), int(offset or 0)
        if self.dtype(base) == np.uint32:
            return lambda warp: (warp.active(warp.R[base]).astype(np.int64) + offset) & 0xFFFFFFFF
        return lambda warp: warp.active(warp.R[base]).view(np.int64) + offset

    def label(self, name):
        labels = self._program.entry.labels
        return next(labels[scope, name] for scope in self._scopes if (scope, name) in labels)

    def table(self, name):
        return [*map(self.label, self._program.entry.tables[name])]

    def opaque(self, word):
        """A 128-bit register, of which only 64 are kept."""
        scope = next(s for s in self._scopes if (s, word) in self._program.entry.registers)
        return self._program.slot((scope, word), _UNSET, TYPES["b64"])

    def _slot(self, word, dtype):
        program = self._program
        for scope in self._scopes:
            if kind := program.entry.registers.get((scope, word)):
                if kind not in TYPES:
                    raise NotImplementedError(f"A register of type {kind}.")
                return program.slot((scope, word), _UNSET, bits(TYPES[kind]))
        if word == "_":
            return program.slot("sink", 0, TYPES["b64"])
        if not re.match(r"-?\d", word):
            return program.special(word, bits(dtype))
        if word[:2] in ("0f", "0F"):
            value = int(word[2:], 16)
        elif dtype == np.float32:
            raise NotImplementedError(f"The decimal constant {word}.")
        else:
            value = int(word.rstrip("U"), 0)
        return program.slot(("constant", value, bits(dtype)), value, bits(dtype))

"""Runs the LLVM IR that launches a kernel, which has no branches.

Only it knows the kernel's parameters: they are not in the operands' order, and an operand that only
TMA touches is not among them.
"""

import dataclasses
import math
import re

from jaxattn.testing import KernelError
from tests.ptx.parser import split

NO_SWIZZLE = 16
_ITEM_BYTES = {
    1: 1,
    2: 2,
    3: 4,
    4: 8,
    5: 2,
    6: 4,
    7: 2,
    9: 4,
    10: 8,
}  # By Mosaic's code for a type.
_SCALAR_BYTES = {"ptr": 8, "half": 2, "bfloat": 2, "float": 4}
_ARGUMENTS, _STACK = 1 << 12, 1 << 20  # Addresses on the host.


@dataclasses.dataclass(frozen=True)
class TensorMap:
    """The arguments of `cuTensorMapEncodeTiled`: innermost dimension first, strides in bytes."""

    base: int
    item: int
    sizes: list[int]
    strides: list[int]
    box: list[int]
    swizzle: int

    def __post_init__(self):
        row = self.box[0] * self.item
        rules = {
            "the rank is 1 to 5": 1 <= len(self.sizes) <= 5,
            "the base is 16-byte aligned": self.base % 16 == 0,
            "sizes are 1 to 2**32": all(0 < n <= 2**32 for n in self.sizes),
            "rows are contiguous": self.strides[0] == self.item,
            "strides are multiples of 16": all(s % 16 == 0 and s < 2**40 for s in self.strides[1:]),
            "a box's sides are 1 to 256": all(0 < n <= 256 for n in self.box),
            "a box's row is a multiple of 16 bytes": row % 16 == 0,
            "a box's row fits the swizzle": self.swizzle == NO_SWIZZLE or row <= self.swizzle,
        }
        for rule, holds in rules.items():
            if not holds:
                raise KernelError(f"The driver refuses a tensor map unless {rule}: {self}")
        if self.swizzle not in (NO_SWIZZLE, row):
            raise NotImplementedError(f"A box's row is narrower than its swizzle: {self}")


@dataclasses.dataclass(frozen=True)
class LaunchSpec:
    grid: tuple[int, ...]
    block: tuple[int, ...]
    smem: int
    params: list[int]  # A pointer, or the address of tensor maps that are passed by value.
    maps: dict[int, TensorMap]  # By address.
    dependent: bool = False  # Whether it may start while the kernel before it still runs.

    @property
    def threads(self):
        return math.prod(self.block)


def run(ir, pointers):
    """`pointers` are the device's addresses of the operands, and then of the results."""
    host = _Host(pointers)
    for line in ir.split("\ndefine ", 1)[1].split("\n}")[0].splitlines()[1:]:
        name, op, rest = re.fullmatch(r"\s*(?:(%\d+) = )?(\w+) ?(.*)", line).groups()
        result = host.values[name] = host.evaluate(op, re.sub(r"^((inbounds|nuw|nsw) )+", "", rest))
        if isinstance(result, LaunchSpec):
            return result
    raise NotImplementedError("The host's code launches nothing.")


class _Host:
    """Memory holds whole values, by the address at which each was stored."""

    def __init__(self, pointers):
        self.memory = {_ARGUMENTS + 8 * i: pointer for i, pointer in enumerate(pointers)}
        self.values, self.maps, self.top = {"%0": 0, "%1": _ARGUMENTS}, {}, _STACK

    def value(self, typed):
        word = typed.split()[-1]
        if word in ("undef", "poison"):
            return {}
        return self.values[word] if word[0] == "%" else int(word)

    def evaluate(self, op, rest):
        value = self.value
        match op, split(rest):
            case "insertvalue", [whole, part, *path]:
                return value(whole) | {tuple(path): value(part)}
            case "extractvalue", [whole, *path]:
                return value(whole)[tuple(path)]
            case "alloca", [kind, count, *_]:
                size = _size(kind) * (1 if count.startswith("align") else value(count))
                address, self.top = self.top, self.top + (size // 128 + 1) * 128
                return address
            case "getelementptr", [kind, base, index]:
                return value(base) + value(index) * _size(kind)
            case "getelementptr", [kind, base, index, field]:
                before = split(kind[1:-1])[: value(field)]
                return value(base) + value(index) * _size(kind) + sum(map(_size, before))
            case "load", [_, address, *_]:
                return self.memory.get(value(address))
            case "store", [stored, address, *_]:
                self.memory[value(address)] = value(stored)
                return None
            case "add", [x, y]:
                return value(x) + value(y)
            case "mul", [x, y]:
                return value(x) * value(y)
            case "ptrtoint" | "inttoptr", _:
                return value(rest.split(" to ")[0])
            case "call", _:
                callee, arguments = re.search(r"@(\w+)\((.*)\)", rest).groups()
                if callee == "mosaic_gpu_init_tma_desc":
                    return self._make_map(*map(value, split(arguments)))
                if callee == "mosaic_gpu_build_kernel_spec":
                    return self._launch(*map(value, split(arguments)))
        raise NotImplementedError(f"The host's code has `{op} {rest}`.")

    def _array(self, address, count, width=8):
        return [self.memory[address + width * i] for i in range(count)]

    def _make_map(self, address, base, kind, rank, sizes, strides, swizzle, box):
        """Mosaic's runtime takes the outermost dimension first, and strides in elements."""
        sizes, strides, box = (self._array(each, rank)[::-1] for each in (sizes, strides, box))
        item = _ITEM_BYTES[kind]
        self.maps[address] = TensorMap(base, item, sizes, [s * item for s in strides], box, swizzle)

    def _launch(self, _spec, *arguments):
        grid, cluster, block = arguments[:3], arguments[3:6], arguments[6:9]
        smem, dependent, count, slots, widths = arguments[9:]
        if max(cluster) > 1:
            raise NotImplementedError("The kernel runs in clusters.")
        by_value = self._array(widths, count, width=4)
        slots = zip(self._array(slots, count), by_value, strict=True)
        params = [slot if width else self.memory[slot] for slot, width in slots]
        return LaunchSpec(grid, block, smem, params, self.maps, bool(dependent))


def _size(kind):
    if kind[0] == "{":
        return sum(map(_size, split(kind[1:-1])))
    if array := re.fullmatch(r"\[(\d+) x (.*)\]", kind):
        return int(array[1]) * _size(array[2])
    return _SCALAR_BYTES.get(kind) or int(kind.removeprefix("i")) // 8

"""The table of instructions, and PTX's types."""

import functools
import re

import jax.numpy as jnp
import numpy as np

from jaxattn.testing import KernelError

LANES = np.arange(32, dtype=np.uint32)
TYPES = {
    **{f"{kind}{n}": np.dtype(f"uint{n}") for kind in "bu" for n in (8, 16, 32, 64)},
    **{f"s{n}": np.dtype(f"int{n}") for n in (8, 16, 32, 64)},
    "pred": np.dtype(bool),
    "f32": np.dtype(np.float32),
    "f16": np.dtype(np.float16),
    "bf16": np.dtype(jnp.bfloat16),
    "f16x2": np.dtype(np.uint32),
    "bf16x2": np.dtype(np.uint32),
}
_BUILDERS = {}


def instruction(pattern):
    def register(builder):
        _BUILDERS[re.compile(pattern)] = builder
        return builder

    return register


def build(opcode, operands):
    builder, groups = _find(opcode)
    return builder(operands, *groups)


@functools.cache
def _find(opcode):
    for pattern, builder in _BUILDERS.items():
        if found := pattern.fullmatch(opcode):
            return builder, found.groups()
    raise NotImplementedError(f"The runner does not know `{opcode}`.")


def bits(dtype):
    """How a register stores `dtype`."""
    return dtype if dtype.kind == "b" else np.dtype(f"u{dtype.itemsize}")


def uniform(values):
    if values.tobytes() != values[:1].tobytes() * len(values):
        raise KernelError("An operand that must be the same in every lane is not.")
    return int(values[0])


def lanewise(operands, kinds, fn, words=None):
    """`target = fn(*sources)`, with the sources viewed as `kinds`."""
    target, *sources = words or operands.words
    slots = [operands.source(word, kind) for word, kind in zip(sources, kinds, strict=True)]
    typed = [(slot, TYPES[kind]) for slot, kind in zip(slots, kinds, strict=True)]
    target = operands.target(target)
    stored = operands.dtype(target)
    if any(operands.dtype(slot).itemsize != dtype.itemsize for slot, dtype in typed):
        raise NotImplementedError("A register is wider than the instruction's type.")

    def any_number(warp):
        warp.R[target] = fn(*[warp.R[slot].view(dtype) for slot, dtype in typed]).view(stored)

    if len(typed) != 2:
        return any_number
    (x, x_type), (y, y_type) = typed

    def two(warp):  # Most instructions are these, so they are spared the list.
        R = warp.R
        R[target] = fn(R[x].view(x_type), R[y].view(y_type)).view(stored)

    return two

"""Instructions that compute in each lane alone. The approximate ones are exact here."""

import operator

import jax.numpy as jnp
import numpy as np

from jaxattn.testing import KernelError
from tests.ptx.isa.common import TYPES, bits, instruction, lanewise, uniform
from tests.ptx.parser import vector

_INTEGER = r"([bus](?:16|32|64)|pred)"
_SCALAR = r"([us]\d+|b?f16|f32)"


def _quotient(x, y):
    """Rounds towards zero."""
    if not y.all():
        raise KernelError("An integer is divided by zero.")
    return (x - np.fmod(x, y)) // y


def _fused(x, y, z):
    return (x.astype(np.float64) * y.astype(np.float64) + z.astype(np.float64)).astype(x.dtype)


def _flushed(x):
    return np.where(np.abs(x) < np.float32(2.0**-126), x * np.float32(0), x)


_BINARY = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "mul.lo": operator.mul,
    "div": _quotient,
    "rem": np.fmod,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "min": np.minimum,
    "max": np.maximum,
}


@instruction(rf"(add|sub|mul\.lo|div|rem|and|or|xor|min|max)\.{_INTEGER}")
@instruction(r"(add|sub|mul)(?:\.rn)?\.(f32|b?f16)")
def _binary(operands, op, kind):
    return lanewise(operands, [kind] * 2, _BINARY[op])


@instruction(rf"(not)\.{_INTEGER}")
@instruction(r"(neg|abs)\.(s16|s32|s64|f32)")
def _unary(operands, op, kind):
    return lanewise(operands, [kind], {"not": np.invert, "neg": np.negative, "abs": np.abs}[op])


@instruction(r"(min|max)\.relu\.s32")
def _clamped_extreme(operands, op):
    return lanewise(operands, ["s32"] * 2, lambda x, y: np.maximum(_BINARY[op](x, y), 0))


@instruction(rf"mad\.lo\.{_INTEGER}")
def _multiply_add(operands, kind):
    return lanewise(operands, [kind] * 3, lambda x, y, z: x * y + z)


@instruction(r"(mul|mad)\.(wide|hi)\.([us])(16|32)")
def _long_product(operands, op, part, sign, width):
    kind, wide = sign + width, f"{sign}{2 * int(width)}"

    def product(x, y):
        whole = x.astype(TYPES[wide]) * y
        return whole if part == "wide" else (whole >> int(width)).astype(TYPES[kind])

    if op == "mul":
        return lanewise(operands, [kind] * 2, product)
    kinds = [kind, kind, wide if part == "wide" else kind]
    return lanewise(operands, kinds, lambda x, y, z: product(x, y) + z)


@instruction(r"mul\.hi\.([us]64)")
def _high_product(operands, kind):
    def high(x, y):
        return ((x.astype(object) * y.astype(object)) >> 64).astype(TYPES[kind])

    return lanewise(operands, [kind] * 2, high)


@instruction(rf"(shl|shr)\.{_INTEGER}")
def _shift(operands, op, kind):
    """NumPy, like PTX, shifts everything out when the amount is too large."""
    shift = np.left_shift if op == "shl" else np.right_shift
    return lanewise(
        operands, [kind, "u32"], lambda x, n: shift(x, np.minimum(n, 64).astype(x.dtype))
    )


@instruction(r"bfe\.([us])(32|64)")
def _bit_field(operands, sign, width):
    def extract(x, start, length):
        start, length = uniform(start), uniform(length)
        if not 0 < length <= int(width) - start:
            raise NotImplementedError("A bit field that is empty, or passes the top.")
        return (x << (int(width) - start - length)) >> (int(width) - length)

    return lanewise(operands, [sign + width, "u32", "u32"], extract)


@instruction(r"prmt\.b32")
def _permute(operands):
    """Each nibble picks one of eight bytes, or with its top bit that byte's sign."""

    def permute(low, high, selector):
        nibbles = (selector[:, None] >> np.arange(0, 16, 4, dtype=np.uint32)) & 15
        picked = np.take_along_axis(np.stack([low, high], 1).view(np.uint8), nibbles & 7, 1)
        return np.where(nibbles & 8, (picked >> 7) * 255, picked).reshape(-1)

    return lanewise(operands, ["b32"] * 3, permute)


@instruction(r"fma\.rn\.f32")
def _fused_multiply_add(operands):
    return lanewise(operands, ["f32"] * 3, _fused)


@instruction(r"div\.(?:full|rn)\.f32")
def _divide(operands):
    return lanewise(operands, ["f32"] * 2, operator.truediv)


@instruction(r"(min|max)(\.NaN)?\.f32")
def _float_extreme(operands, op, keeps_nan):
    fn = _BINARY[op] if keeps_nan else {"min": np.fmin, "max": np.fmax}[op]
    if len(operands) == 3:
        return lanewise(operands, ["f32"] * 2, fn)
    return lanewise(operands, ["f32"] * 3, lambda x, y, z: fn(fn(x, y), z))


@instruction(r"(ex2|lg2|rcp|tanh|sqrt|rsqrt)\.(?:approx|rn)(\.ftz)?\.f32")
def _function(operands, op, flushes):
    fn = {
        "ex2": np.exp2,
        "lg2": np.log2,
        "rcp": np.reciprocal,
        "tanh": np.tanh,
        "sqrt": np.sqrt,
        "rsqrt": lambda x: 1 / np.sqrt(x),
    }[op]
    return lanewise(operands, ["f32"], (lambda x: _flushed(fn(_flushed(x)))) if flushes else fn)


@instruction(r"(add|sub|mul|fma)(?:\.rn)?\.(b?f16)x2")
@instruction(r"(add|sub|mul|fma)(?:\.rn)?\.(f32)x2")
def _pairs(operands, op, kind):
    fn, dtype = _fused if op == "fma" else _BINARY[op], TYPES[kind]
    kinds = [f"b{16 * dtype.itemsize}"] * (len(operands) - 1)
    return lanewise(operands, kinds, lambda *pairs: fn(*(x.view(dtype) for x in pairs)))


@instruction(r"setp\.(eq|ne|lt|le|gt|ge|nan|num)(u)?(?:\.(and|or|xor))?\.([busf]\d+)")
def _compare(operands, op, unordered, combine, kind):
    def compare_floats(x, y):
        nan = np.isnan(x) | np.isnan(y)
        if op in ("nan", "num"):
            return nan if op == "nan" else ~nan
        holds = getattr(operator, op)(x, y)
        return holds | nan if unordered else holds & ~nan

    compare = compare_floats if kind[0] == "f" else getattr(operator, op)
    if not combine:
        return lanewise(operands, [kind] * 2, compare)
    negated, words = operands[3][0] == "!", [*operands[:3], operands[3].lstrip("!")]

    def combined(x, y, other):
        return _BINARY[combine](compare(x, y), other ^ negated)

    return lanewise(operands, [kind, kind, "pred"], combined, words)


@instruction(r"selp\.(\w+)")
def _select(operands, kind):
    return lanewise(operands, [kind, kind, "pred"], lambda x, y, flag: np.where(flag, x, y))


@instruction(r"cvt\.rn\.(b?f16)x2\.f32")
def _round_pair(operands, kind):
    def pack(high, low):
        return np.stack([low, high], 1).astype(TYPES[kind]).reshape(-1)

    return lanewise(operands, ["f32"] * 2, pack)


@instruction(r"cvt\.rni\.f32\.f32")
def _round_to_whole(operands):
    return lanewise(operands, ["f32"], np.rint)


@instruction(r"copysign\.f32")
def _copy_sign(operands):
    return lanewise(operands, ["f32"] * 2, lambda sign, size: np.copysign(size, sign))


@instruction(r"cvt\.rn\.f16x2\.e4m3x2")
def _widen_fp8_pair(operands):
    return lanewise(operands, ["b16"], lambda x: x.view(jnp.float8_e4m3fn).astype(np.float16))


@instruction(rf"cvt(?:\.rn)?\.{_SCALAR}\.{_SCALAR}")
def _convert(operands, to, kind):
    """Either register may be wider than its type."""
    if "f" in kind and "f" not in to:
        raise NotImplementedError("A conversion from a float to an integer.")
    target, source = operands.target(operands[0]), operands.source(operands[1], kind)
    to, dtype, stored = TYPES[to], TYPES[kind], operands.dtype(target)

    def convert(warp):
        x = warp.R[source].astype(bits(dtype)).view(dtype)
        if to.kind in "iu":
            warp.R[target] = x.astype(to).astype(stored)
        else:
            warp.R[target] = x.astype(np.float64).astype(to).view(stored)

    return convert


@instruction(r"mov\.(\w+)")
def _move(operands, kind):
    """It also packs `{a, b}` into a register, lowest first, and unpacks one."""
    if len(parts := vector(operands[1])) > 1:
        kinds = [f"b{int(kind[1:]) // len(parts)}"] * len(parts)
        return lanewise(operands, kinds, lambda *x: np.stack(x, 1).ravel(), [operands[0], *parts])
    source, targets = operands.source(parts[0], kind), [*map(operands.target, vector(operands[0]))]
    target, part = targets[0], f"u{TYPES[kind].itemsize // len(targets)}"

    def move(warp):
        warp.R[target] = warp.R[source]

    def unpack(warp):
        parts = warp.R[source].view(part).reshape(32, -1).T.copy()
        for slot, values in zip(targets, parts, strict=True):
            warp.R[slot] = values

    return move if len(targets) == 1 else unpack

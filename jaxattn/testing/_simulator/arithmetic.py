"""NumPy versions of the operations on values that Mosaic GPU can lower."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

Function = Callable[..., Any]

# OpenBLAS uses threads above this many multiplications. On a busy machine, waiting for them makes
# a whole launch ten times slower, so larger products are cut into strips.
_SERIAL_PRODUCT = 2**18


def matmul(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """A tensor core's product: exact for integers, and otherwise at least float32.

    It is summed in float64, so that a row's bits do not depend on its place, as on the hardware.
    """
    narrow = jnp.issubdtype(a.dtype, jnp.floating) and a.itemsize < 8
    (m, k), n = a.shape, b.shape[1]
    rows = math.gcd(m, 2 ** max((_SERIAL_PRODUCT // (k * n)).bit_length() - 1, 0))
    product = (a.astype(np.float64).reshape(-1, rows, k) @ b.astype(np.float64)).reshape(m, n)
    return product.astype(np.float32) if narrow else product


def _identity(x: Any) -> Any:
    return x


def _divide_integers(x: Any, y: Any) -> Any:
    return (x - np.fmod(x, y)) // y  # Toward zero.


def _shift_right(x: Any, n: Any, *, kind: str) -> Any:
    dtype = np.dtype(f"{kind}{x.itemsize}")
    return (x.astype(dtype) >> n.astype(dtype)).astype(x.dtype)


def _select(which: Any, *cases: Any) -> Any:
    if not which.ndim:
        return cases[int(which)]
    return np.where(which, cases[1], cases[0]) if len(cases) == 2 else np.choose(which, cases)


def _leading_zeros(x: Any) -> Any:
    count = np.vectorize(lambda word: 8 * x.itemsize - int(word).bit_length())
    return count(x.astype(f"u{x.itemsize}")).astype(x.dtype)


# These keep their operands' dtype, or compare.
_EXACT: dict[str, Function] = {
    "abs": abs,
    "add": operator.add,
    "and": operator.and_,
    "ceil": np.ceil,
    "clamp": lambda lo, x, hi: np.minimum(np.maximum(x, lo), hi),
    "clz": _leading_zeros,
    "copy": _identity,
    "eq": operator.eq,
    "floor": np.floor,
    "ge": operator.ge,
    "gt": operator.gt,
    "layout_cast": _identity,
    "le": operator.le,
    "lt": operator.lt,
    "max": np.maximum,
    "min": np.minimum,
    "ne": operator.ne,
    "neg": operator.neg,
    "not": operator.invert,
    "optimization_barrier": lambda *xs: xs,
    "or": operator.or_,
    "relayout": _identity,
    "rem": np.fmod,
    "reshard": _identity,
    "select_n": _select,
    "shift_left": operator.lshift,
    "shift_right_arithmetic": functools.partial(_shift_right, kind="i"),
    "shift_right_logical": functools.partial(_shift_right, kind="u"),
    "sign": np.sign,
    "square": lambda x: x * x,
    "stop_gradient": _identity,
    "sub": operator.sub,
    "xor": operator.xor,
}

# These are computed in at least float32, and rounded once.
_ROUNDED: dict[str, Function] = {
    "atan2": np.arctan2,
    "cos": np.cos,
    "erf": np.vectorize(math.erf),
    "exp": np.exp,
    "exp2": np.exp2,
    "log": np.log,
    "log2": np.log2,
    "logistic": lambda x: 1 / (1 + np.exp(-x)),
    "one_minus_square": lambda x: (1 - x) * (1 + x),
    "reciprocal": np.reciprocal,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sin": np.sin,
    "sqrt": np.sqrt,
    "tanh": np.tanh,
}

_REDUCTIONS: dict[str, np.ufunc] = {
    "reduce_max": np.maximum,
    "reduce_min": np.minimum,
    "reduce_prod": np.multiply,
    "reduce_sum": np.add,
}


def function_for(eqn: Any) -> Function | None:
    """Returns what computes `eqn` from its operands, or None if it is not arithmetic."""
    name, params = eqn.primitive.name.removeprefix("mosaic_gpu_"), eqn.params
    if name in _EXACT:
        return _EXACT[name]
    if len(eqn.outvars) != 1 or eqn.primitive.multiple_results:
        return None
    shape, dtype = eqn.outvars[0].aval.shape, eqn.outvars[0].aval.dtype
    wide = np.float64 if dtype == np.float64 else np.float32
    if name in _ROUNDED:
        rounded = _ROUNDED[name]
        return lambda *xs: rounded(*(np.asarray(x, wide) for x in xs)).astype(dtype, copy=False)
    if name in _REDUCTIONS:
        reduce, axes = _REDUCTIONS[name].reduce, tuple(params["axes"])
        return lambda x: reduce(x, axes, dtype)
    match name:
        case "mul":
            if all(v.aval.dtype == dtype for v in eqn.invars):
                return operator.mul
            return lambda x, y: x.astype(dtype) * y.astype(dtype)
        case "div":
            return _divide_integers if jnp.issubdtype(dtype, jnp.integer) else operator.truediv
        case "integer_pow":
            return lambda x: (x ** params["y"]).astype(dtype)
        case "round":
            if params["rounding_method"].name == "TO_NEAREST_EVEN":
                return np.rint
            return lambda x: np.trunc(x + np.copysign(0.5, x.astype(np.float64))).astype(dtype)
        case "mma":
            return lambda acc, a, b: (acc + matmul(a, b)).astype(dtype, copy=False)
        case "convert_element_type":
            return _conversion(eqn.invars[0].aval.dtype, dtype)
        case "bitcast_convert_type":
            return lambda x: np.ascontiguousarray(x).reshape(-1).view(dtype).reshape(shape)
    return _rearrangement(eqn, name, shape, dtype)


def _conversion(source: Any, target: Any) -> Function:
    if jnp.issubdtype(source, jnp.floating) and jnp.issubdtype(target, jnp.integer):
        info = jnp.iinfo(target)  # The GPU saturates, where NumPy wraps.
        return lambda x: np.nan_to_num(np.float64(x)).clip(info.min, info.max).astype(target)
    return lambda x: x.astype(target, copy=False)


def _rearrangement(eqn: Any, name: str, shape: tuple[int, ...], dtype: Any) -> Function | None:
    params = eqn.params
    match name:
        case "broadcast_in_dim":
            sizes = dict(zip(params["broadcast_dimensions"], eqn.invars[0].aval.shape, strict=True))
            padded = tuple(sizes.get(axis, 1) for axis in range(len(shape)))
            return lambda x: np.broadcast_to(x.reshape(padded), shape)
        case "broadcast_to":
            return lambda x: np.broadcast_to(x, shape)
        case "iota":
            iota = np.indices(shape)[params["dimension"]].astype(dtype)
            return lambda: iota
        case "reshape" | "squeeze" if name == "squeeze" or params["dimensions"] is None:
            return lambda x: x.reshape(shape)
        case "transpose":
            return lambda x: x.transpose(params["permutation"])
        case "slice":
            steps = params["strides"] or (1,) * len(shape)
            index = tuple(map(slice, params["start_indices"], params["limit_indices"], steps))
            return lambda x: x[index]
        case "concatenate":
            return lambda *xs: np.concatenate(xs, params["dimension"])
    return None

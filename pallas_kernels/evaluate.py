"""Runs a `Program` on tiles, in operations that Mosaic GPU has. It imports nothing of Pallas.

A step's result is a small NumPy array of `Number`s, each a tile or one scalar for the whole tile,
or else a `_View` of a table that has not been read yet.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels.functions import Function, Signature
from pallas_kernels.limits import MAX_SOFT_CAP
from pallas_kernels.program import CannotLower, Program, Step

LOG2_E = math.log2(math.e)
Load = Callable[[Any, jax.Array], jax.Array]  # `table[index]`, for a tile of indices.
_MOST_ELEMENTS = 16


@dataclasses.dataclass(frozen=True)
class Number:
    """`value * factor + offset`. The two scalars stay apart, so that a chain of them is one FMA.

    That rounds otherwise, so only the score starts with a factor. Positions stay exact.
    """

    value: Any
    factor: Any = None
    offset: Any = None
    gain: float = 0.0  # If it is the score times constants, their product.

    def times(self, scalar: Any) -> "Number":
        factor = scalar if self.factor is None else self.factor * scalar
        offset = None if self.offset is None else self.offset * scalar
        gain = self.gain * float(scalar) if isinstance(scalar, float | np.floating) else 0.0
        return Number(self.value, factor, offset, gain)

    def get(self) -> jax.Array:
        scaled = self.value if self.factor is None else self.value * self.factor
        return scaled if self.offset is None else scaled + self.offset


def tanh(x: Number) -> Number:
    """The hardware's is right to only 11 bits. This form of it is right to 22, of 1."""
    return Number(jnp.reciprocal(jnp.exp2(x.times(2 * LOG2_E).get()) + 1.0), -2.0, 1.0)


def tanh_slope(y: Number) -> Number:
    """`1 - y ** 2` for a result of `tanh`."""
    return Number(y.value - y.value * y.value, 4.0)


def _is_tanh(x: Number) -> bool:
    return (
        isinstance(x.factor, float)
        and isinstance(x.offset, float)
        and (x.factor, x.offset) == (-2, 1)
    )


def _near_zero(x: jax.Array, series: Sequence[float], otherwise: jax.Array) -> jax.Array:
    """A function that is about `x` there, and whose usual form would lose a small `x`."""
    total: Any = series[-1]
    for term in series[-2::-1]:
        total = total * x + term if term else total * x
    return jnp.where(abs(x) < 0.125, total * x, otherwise)


def _floor(x: jax.Array) -> jax.Array:
    nearest = lax.round(x, lax.RoundingMethod.TO_NEAREST_EVEN)
    return jnp.where(nearest > x, nearest - 1, nearest)


def _select(which: jax.Array, *cases: jax.Array) -> jax.Array:
    if which.dtype == bool:
        return jnp.where(which, cases[1], cases[0])
    return functools.reduce(
        lambda so_far, i: jnp.where(which == i, cases[i], so_far), range(1, len(cases)), cases[0]
    )


_AS_IN_LAX = (
    "abs add sub mul div rem neg sign max min eq ne lt le gt ge exp exp2 log sqrt rsqrt square "
    "shift_left shift_right_logical shift_right_arithmetic"
)
_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    **{name: getattr(lax, name) for name in _AS_IN_LAX.split()},
    **{name: getattr(lax, f"bitwise_{name}") for name in ("and", "or", "xor", "not")},
    **dict.fromkeys(("stop_gradient", "copy", "copy_p"), lambda x: x),
    "add_any": lax.add,
    "ceil": lambda x: -_floor(-x),
    "clamp": lambda least, x, most: jnp.minimum(jnp.maximum(x, least), most),
    "expm1": lambda x: _near_zero(x, [1 / math.factorial(n) for n in range(1, 7)], jnp.exp(x) - 1),
    "floor": _floor,
    "log1p": lambda x: _near_zero(x, [-((-1) ** n) / n for n in range(1, 9)], jnp.log(x + 1)),
    "log2": lambda x: jnp.log(x) * LOG2_E,
    "logistic": lambda x: jnp.reciprocal(jnp.exp(-x) + 1),
    "one_minus_square": lambda x: (1 - x) * (1 + x),
    "select_n": _select,
    "tanh": lambda x: _near_zero(x, [1, 0, -1 / 3, 0, 2 / 15, 0, -17 / 315], tanh(Number(x)).get()),
}
_REDUCTIONS = {"sum": "add", "prod": "mul", "max": "max", "min": "min", "and": "and", "or": "or"}


@dataclasses.dataclass(frozen=True)
class _View:
    table: Any
    first: Any  # An int, or a tile of them.
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: np.dtype

    def cut(self, starts: Sequence[Any], shape: Sequence[int]) -> "_View":
        """As `lax.dynamic_slice` does, it moves a start that would leave the table."""
        first = self.first
        for start, size, whole, stride in zip(starts, shape, self.shape, self.strides, strict=True):
            if size < whole:
                first += jnp.minimum(jnp.maximum(jnp.int32(start), 0), whole - size) * stride
        return dataclasses.replace(self, first=first, shape=tuple(shape))

    def reshaped(self, shape: tuple[int, ...]) -> "_View | None":
        """If only axes of 1 come or go."""
        kept = [(n, stride) for n, stride in zip(self.shape, self.strides, strict=True) if n != 1]
        if [n for n, _ in kept] != [n for n in shape if n != 1]:
            return None
        strides = tuple(0 if n == 1 else kept.pop(0)[1] for n in shape)
        return dataclasses.replace(self, shape=shape, strides=strides)


def evaluate(program: Program, inputs: Sequence[Number], load: Load) -> list[Number]:
    """The program's outputs, each of which may be a scalar.

    Raises:
        CannotLower: It needs an operation that is not here.
    """

    @functools.cache
    def result(index: int) -> Any:
        step = program.code.steps[index]
        if step.name == "input":
            return np.array(inputs[step.params["index"]])
        if step.name == "constant":
            return np.array(Number(step.params["value"]))
        if step.name == "table":
            if (size := math.prod(step.shape)) >= 2**31:
                raise CannotLower(f"an array of {size} elements")
            strides = tuple(math.prod(step.shape[i + 1 :]) for i in range(len(step.shape)))
            return _View(program.tables[step.params["index"]], 0, step.shape, strides, step.dtype)
        operands = list(map(result, step.inputs))
        if operands and isinstance(operands[0], _View):
            rest = (elements(i, step) for i in step.inputs[1:])
            if (view := _index(step, operands[0], rest, load)) is not None:
                return view
        return _compute(step, [elements(i, step) for i in step.inputs])

    def elements(index: int, step: Step) -> np.ndarray:
        if math.prod(shape := program.code.steps[index].shape) > _MOST_ELEMENTS:
            raise CannotLower(f"{step.name} on an array of shape {shape}")
        return loaded(index)

    @functools.cache
    def loaded(index: int) -> np.ndarray:
        return _read(x, load) if isinstance(x := result(index), _View) else x

    return [loaded(index).item() for index in program.code.outputs]


def _read(view: _View, load: Load) -> np.ndarray:
    numbers = np.empty(view.shape, object)
    for place in np.ndindex(view.shape):
        index = view.first + int(np.dot(place, view.strides))
        value = load(view.table, index) if np.ndim(index) else view.table[index]
        numbers[place] = Number(value.astype(jnp.int32) != 0 if view.dtype == bool else value)
    return numbers


def _index(step: Step, view: _View, rest: Any, load: Load) -> Any:
    """The result of a step that only picks from a table, or else `None`."""
    params = step.params
    if step.name == "dynamic_slice":
        return view.cut([start.item().get() for start in rest], step.shape)
    if step.name == "slice" and set(params["strides"] or ()) <= {1}:
        return view.cut(params["start_indices"], step.shape)
    if step.name in ("squeeze", "broadcast_in_dim", "reshape"):
        moves = step.name == "reshape" and params["dimensions"] is not None
        return None if moves else view.reshaped(step.shape)
    if step.name != "gather" or (listed := next(rest)).ndim != 1:
        return None
    sizes, starts = params["slice_sizes"], [0] * len(view.shape)
    inside: Any = np.True_
    for axis, start in zip(params["dimension_numbers"].start_index_map, listed, strict=True):
        starts[axis] = start.get()
        inside &= (start.get() >= 0) & (start.get() <= view.shape[axis] - sizes[axis])
    cut = view.cut(starts, sizes).reshaped(step.shape)
    if cut is None or params["mode"] != lax.GatherScatterMode.FILL_OR_DROP:
        return cut
    if math.prod(step.shape) > _MOST_ELEMENTS:
        return None
    fill = np.asarray(params["fill_value"], step.dtype)
    return _each(lambda x: Number(jnp.where(inside, x.get(), fill)), _read(cut, load))


def _compute(step: Step, operands: list[np.ndarray]) -> np.ndarray:
    name, params = step.name, step.params
    if name in ("squeeze", "reshape") and not (name == "reshape" and params["dimensions"]):
        return operands[0].reshape(step.shape)
    if name == "broadcast_in_dim":
        new = set(range(len(step.shape))) - set(params["broadcast_dimensions"])
        return np.broadcast_to(np.expand_dims(operands[0], tuple(new)), step.shape)
    if name == "concatenate":
        return np.concatenate(operands, params["dimension"])
    if name == "stack":
        return np.stack(operands, params["axis"])
    if (joins := _REDUCTIONS.get(name.removeprefix("reduce_"))) and name.startswith("reduce_"):
        pair = np.frompyfunc(functools.partial(_apply, step._replace(name=joins)), 2, 1)
        axes = sorted(params["axes"], reverse=True)
        return functools.reduce(lambda x, axis: np.array(pair.reduce(x, axis)), axes, operands[0])
    return _each(functools.partial(_apply, step), *operands)


def _each(fn: Callable[..., Number], *operands: np.ndarray) -> np.ndarray:
    return np.asarray(np.frompyfunc(fn, len(operands), 1)(*operands), object)


def _apply(step: Step, *numbers: Number) -> Number:
    name, (x, *others) = step.name, numbers
    if name == "mul" and x.factor is None:
        x, *others = numbers[::-1]
    if x.factor is not None and name in ("mul", "div") and not np.ndim(others[0].value):
        return x.times(others[0].get() if name == "mul" else 1 / others[0].get())
    if name == "tanh" and abs(x.gain) >= 0.999 / MAX_SOFT_CAP:  # As exact as the built-in cap.
        return tanh(x)
    if name == "one_minus_square" and _is_tanh(x):
        return tanh_slope(x)
    values = [number.get() for number in numbers]
    if name == "convert_element_type":
        return x if values[0].dtype == step.dtype else Number(_converted(values[0], step.dtype))
    if name == "integer_pow":
        power = functools.reduce(lax.mul, values * abs(step.params["y"]) or [step.dtype.type(1)])
        return Number(power if step.params["y"] >= 0 else 1 / power)
    if name == "pow" and isinstance(base := values[0], np.floating) and base > 0:
        return Number(jnp.exp2(values[1].astype(step.dtype) * math.log2(base)))
    floats = jnp.issubdtype(step.dtype, jnp.floating)
    if name not in _ELEMENTWISE or (floats and name == "rem"):
        raise CannotLower(name)
    if floats and step.dtype == np.float64:
        raise CannotLower(f"{name} in float64")
    if floats and step.dtype != np.float32 and name != "select_n":
        wide = (value.astype(jnp.float32) for value in values)
        return Number(_ELEMENTWISE[name](*wide).astype(step.dtype))
    return Number(_ELEMENTWISE[name](*values))


def _converted(x: Any, dtype: np.dtype) -> Any:
    if isinstance(x, np.generic):
        return x.astype(dtype)
    if x.dtype == bool:
        return jnp.where(x, dtype.type(1), dtype.type(0))
    return x != 0 if dtype.kind == "b" else x.astype(dtype)


@functools.lru_cache
def examine(signature: Signature, role: str) -> tuple[str | None, bool]:
    """What a kernel cannot lower of a "mask", a "score" or its "slope"; and if it reads tables."""
    reads = []

    def load(table: jax.Array, index: jax.Array) -> jax.Array:
        reads.append(table)
        return table[index]

    def run(function: Function) -> None:
        inputs = [Number(jnp.zeros(1, jnp.int32))] * 4
        if role == "mask":
            evaluate(Program.of_mask(function), inputs, load)
        else:
            program = Program.of_score(function, with_slope=role == "slope")
            evaluate(program, [Number(jnp.zeros(1, jnp.float32), 1.0, gain=1.0), *inputs], load)

    try:
        jax.eval_shape(run, signature.abstract())
    except CannotLower as error:
        return str(error), False
    return None, bool(reads)

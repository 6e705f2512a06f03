"""Masks and score functions that the user writes, as in FlexAttention."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxattn._core import checks
from pallas_kernels.functions import Function, Signature

_STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class CustomMask:
    """Hides the keys for which `fn(seq, head, q_pos, k_pos, *args)` is false. Pass it as `mask`.

    `fn` is written for int32 scalars, with `jnp.where` and `&` in place of `if` and `and`. It is
    static, so define it once: a new function compiles anew. `args` are traced arrays, which `fn`
    may index. A prefix that is seen whole, and is causal after that:

        def prefix_lm(seq, head, q_pos, k_pos, prefix_lens):
            return (k_pos <= q_pos) | (k_pos < prefix_lens[seq])

        ja.CustomMask(prefix_lm, (prefix_lens,), causal=False)

    It narrows `Causal(window, chunk)`, or `Full()` if not `causal`. Only those save work.
    """

    fn: Callable[..., Any] = dataclasses.field(metadata=_STATIC)
    args: Sequence[Any] = ()
    _: dataclasses.KW_ONLY
    causal: bool = dataclasses.field(default=True, metadata=_STATIC)
    window: int | None = dataclasses.field(default=None, metadata=_STATIC)
    chunk: int | None = dataclasses.field(default=None, metadata=_STATIC)

    def __post_init__(self) -> None:
        _check_fields(self)
        checks.normalise_counts(self, optional=("window", "chunk"))
        if not checks.flag("causal", self.causal) and (self.window or self.chunk):
            raise ValueError("window and chunk need causal=True. Otherwise, put them in fn.")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class CustomScore:
    """Replaces each logit by `fn(score, seq, head, q_pos, k_pos, *args)`. Pass it as `bias`.

    `score` is a float32 scalar, already scaled and capped. The mask comes after. The rest is as for
    `CustomMask`, and gradients reach `args`.
    """

    fn: Callable[..., Any] = dataclasses.field(metadata=_STATIC)
    args: Sequence[Any] = ()

    def __post_init__(self) -> None:
        _check_fields(self)


def _check_fields(custom: CustomMask | CustomScore) -> None:
    name = type(custom).__name__
    if not callable(custom.fn):
        raise TypeError(f"{name} takes a function first, got {type(custom.fn).__name__}.")
    if not isinstance(custom.args, tuple | list):
        raise TypeError(f"{name}'s args must be a tuple. For one array, pass (array,).")
    object.__setattr__(custom, "args", tuple(custom.args))


def lower_function(custom: CustomMask | CustomScore) -> Function:
    """The form in which backends call it, once it has been tried on scalars."""
    name = type(custom).__name__

    def array(x: Any) -> Any:
        if not isinstance(x, jax.Array | np.ndarray | np.generic | int | float):
            raise TypeError(
                f"{name}'s args must be arrays or numbers, got {x!r}. Bind anything static to fn "
                "with functools.partial, once."
            )
        return x if isinstance(x, jax.Array) else np.asarray(x, jnp.result_type(x))

    function = Function(jax.tree.map(array, tuple(custom.args)), custom.fn)
    _check_result(function.signature, name)
    return function


@functools.lru_cache
def _check_result(signature: Signature, name: str) -> None:
    wanted = np.dtype(bool if name == "CustomMask" else np.float32)
    scalars = [jax.ShapeDtypeStruct((), jnp.float32)] * (name == "CustomScore")
    scalars += [jax.ShapeDtypeStruct((), jnp.int32)] * 4
    traced = jax.make_jaxpr(lambda function, *rest: function(*rest))(signature.abstract(), *scalars)
    if not checks.known(*traced.consts):
        raise TypeError(f"{name}'s function closes over a traced array. Pass that in args.")
    [result] = traced.out_avals
    if (result.shape, result.dtype) != ((), wanted):
        raise TypeError(
            f"{name}'s function must return one {wanted}, got {result.dtype} {result.shape}."
        )

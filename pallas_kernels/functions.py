"""A user's mask and score functions, with their arrays. Plain JAX."""

import dataclasses
import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp


class Signature(NamedTuple):
    """All that is static about a `Function`. Hashable."""

    fn: Callable[..., Any]
    structure: Any
    types: tuple[jax.ShapeDtypeStruct, ...]

    def abstract(self) -> "Function":
        """With types in place of the arrays, for `jax.eval_shape`."""
        return Function(jax.tree.unflatten(self.structure, self.types), self.fn)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Function:
    """`fn` takes scalars, and then `args`."""

    args: tuple[Any, ...]
    fn: Callable[..., Any] = dataclasses.field(metadata={"static": True})

    def __call__(self, *scalars: jax.Array) -> jax.Array:
        result = jnp.asarray(self.fn(*scalars, *self.args))
        floats = jnp.issubdtype(result.dtype, jnp.floating)
        return result.astype(jnp.float32) if floats else result

    def over(self, *arrays: jax.Array) -> jax.Array:
        """At each element of arrays of one rank. What an axis does not affect is computed once."""
        fn: Callable[..., jax.Array] = self
        for axis in reversed(range(arrays[0].ndim)):
            size = max(x.shape[axis] for x in arrays)
            mapped = tuple(0 if x.shape[axis] == size else None for x in arrays)
            fn = functools.partial(_mapped, fn, mapped)
        return fn(*arrays)

    @property
    def floats(self) -> list[jax.Array]:
        """The arrays that can have a gradient."""
        return [x for x in jax.tree.leaves(self.args) if jnp.issubdtype(x.dtype, jnp.floating)]

    def with_floats(self, floats: Iterable[jax.Array]) -> "Function":
        new = iter(floats)
        return jax.tree.map(
            lambda x: next(new) if jnp.issubdtype(x.dtype, jnp.floating) else x, self
        )

    @property
    def signature(self) -> Signature:
        leaves, structure = jax.tree.flatten(self.args)
        types = tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in leaves)
        return Signature(self.fn, structure, types)


def _mapped(fn: Callable[..., Any], axes: tuple[int | None, ...], *arrays: jax.Array) -> jax.Array:
    own = (x[0] if axis is None else x for x, axis in zip(arrays, axes, strict=True))
    return jax.vmap(fn, axes)(*own)


class Functions(NamedTuple):
    """A call's functions, and what turns a backend's rows and heads into their arguments.

    Attributes:
        seq: int32 `[tokens]`.
        origin: int32 `[tokens]`: is taken from positions, where documents share a sequence.
        first_head: int32 `[1]`: the number of this device's first query head.
    """

    mask: Any = None  # A `Function` or, inside a kernel, its `Program`.
    score: Any = None
    seq: Any = None
    origin: Any = None
    first_head: Any = None

    def of_rows(self, rows: jax.Array) -> "Functions":
        """For a batch that is made of these rows."""
        seq, origin = jax.tree.map(lambda x: x[rows], (self.seq, self.origin))
        return self._replace(seq=seq, origin=origin)

    def places(
        self, heads: int, token: jax.Array, position: jax.Array, distance: jax.Array
    ) -> tuple[jax.Array, ...]:
        """`seq, head, q_pos, k_pos`, which broadcast to `[heads, tokens, keys]`."""
        seq, origin = jax.tree.map(lambda x: x.at[token].get(mode="clip"), (self.seq, self.origin))
        q_pos = (position if origin is None else position - origin)[None, :, None]
        head = self.first_head + jnp.arange(heads, dtype=jnp.int32)
        return seq[None, :, None], head[:, None, None], q_pos, q_pos + distance[None]

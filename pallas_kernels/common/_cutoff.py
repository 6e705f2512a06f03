"""Finds the best few of many scores with no sort: by counting those that pass a cutoff."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax


class Cutoff(NamedTuple):
    """The best are the int32 scores above this one, and those at it that come before `end`."""

    score: jax.Array
    end: jax.Array | int

    def passes(self, scores: jax.Array, index: jax.Array) -> jax.Array:
        return (scores > self.score) | ((scores == self.score) & (index < self.end))


def find_cutoff(
    count: Callable[[Cutoff], jax.Array], best: int, *, total: jax.Array, room: int, signed: bool
) -> Cutoff:
    """Two bisections, so that `best` of the `total` pass, or all if there are fewer.

    Indices are below `room`. Scores are not negative, unless `signed`.
    """

    def tighten(cutoff_at: Callable[[Any], Cutoff], top: int, passing: jax.Array) -> Any:
        """Finds a number, from bit `top` down, at which fewer pass but still enough."""

        def one_bit(state: Any) -> Any:
            bit, found, passing = state
            new = count(cutoff_at(found ^ bit))
            found, passing = (
                jnp.where(new >= best, found ^ bit, found),
                jnp.where(new >= best, new, passing),
            )
            return lax.shift_right_logical(bit, jnp.int32(1)), found, passing

        start = jnp.int32(top), jnp.int32(min(top, 0)), passing
        return lax.while_loop(lambda x: (x[0] != 0) & (x[2] > best), one_bit, start)[1:]

    score, passing = tighten(
        lambda score: Cutoff(score, room), -(2**31) if signed else 2**30, total
    )
    top = 1 << (room.bit_length() - 1)
    return Cutoff(score, room - tighten(lambda n: Cutoff(score, room - n), top, passing)[0])

"""What turns a product of a query and a key into a weight, besides the mask."""

import dataclasses
import enum
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from pallas_kernels.functions import Functions


class BiasKind(enum.Enum):
    SLOPE = "alibi"  # values[head] * distance
    BY_DISTANCE = "relative_bias"  # values[head, distance + middle]; further ones as at the ends
    DENSE = "dense_bias"  # values[head, rows[token], key]; an axis of 1 is broadcast


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class BiasTable:
    """float32 `values`, by query head, that are added to the logits in the way `kind` says.

    With `functions` there may be no values and no kind.
    """

    values: Any
    rows: jax.Array | None = None  # int32 [tokens]
    kind: BiasKind | None = dataclasses.field(kw_only=True, metadata={"static": True})
    functions: Functions | None = dataclasses.field(default=None, kw_only=True)

    def at(self, token: jax.Array, key: jax.Array, distance: jax.Array) -> jax.Array:
        """`[heads or 1, tokens, keys or 1]`, from `[tokens]`, `[keys]` and `[tokens, keys]`."""
        if self.kind is BiasKind.SLOPE:
            return self.values[:, None, None] * distance[None].astype(jnp.float32)
        return self.values[:, *self.index(token, key, distance)]

    def index(self, token: jax.Array, key: jax.Array, distance: jax.Array) -> tuple[jax.Array, ...]:
        """Into the axes of `values` after the heads. `key` may also be `[tokens, keys]`."""
        last = self.values.shape[-1] - 1
        if self.kind is BiasKind.BY_DISTANCE:
            return (jnp.clip(distance, -last // 2, last // 2) + last // 2,)
        assert self.rows is not None
        return self.rows.at[token].get(mode="clip")[:, None], jnp.clip(jnp.atleast_2d(key), 0, last)

    def apply(
        self,
        logits: jax.Array,
        token: jax.Array,
        key: jax.Array,
        position: jax.Array,
        distance: jax.Array,
    ) -> jax.Array:
        """Capped logits `[heads, tokens, keys]` after the score function, `at` and the mask's."""
        own = self.functions or Functions()
        place = own.places(len(logits), token, position, distance) if self.functions else ()
        if own.score is not None:
            logits = own.score.over(logits, *place)
        if self.kind is not None:
            logits += self.at(token, key, distance)
        return logits if own.mask is None else jnp.where(own.mask.over(*place), logits, -jnp.inf)

    @property
    def score_floats(self) -> list[jax.Array]:
        """Those of a score function's arrays that can have a gradient."""
        return self.functions.score.floats if self.functions and self.functions.score else []

    def with_floats(self, values: Any, score_floats: list[jax.Array]) -> "BiasTable":
        functions = self.functions
        if functions and functions.score:
            functions = functions._replace(score=functions.score.with_floats(score_floats))
        return dataclasses.replace(self, values=values, functions=functions)

    def of_rows(self, rows: jax.Array) -> "BiasTable":
        """For a batch that is made of these rows."""
        own = None if self.rows is None else self.rows[rows]
        functions = self.functions and self.functions.of_rows(rows)
        return dataclasses.replace(self, rows=own, functions=functions)


class Scoring(NamedTuple):
    """A logit is `cap(scale * q · k) + bias`. The cap is static, and so is given elsewhere.

    Attributes:
        sinks: float32 `[heads]`: a logit that joins each real row's denominator.
        skip_below: float32 `[seqs]`: a block of keys may be left out if, in every row, its largest
            logit minus the largest so far is below this.
    """

    scale: float | jax.Array
    bias: BiasTable | None = None
    sinks: jax.Array | None = None
    skip_below: jax.Array | None = None

"""What turns a product of a query and a key into a weight, besides the mask."""

import dataclasses
import enum
from typing import NamedTuple

import jax
import jax.numpy as jnp


class BiasKind(enum.Enum):
    SLOPE = "alibi"  # values[head] * distance
    BY_DISTANCE = "relative_bias"  # values[head, distance + middle]; further ones as at the ends
    DENSE = "dense_bias"  # values[head, rows[token], key]; an axis of 1 is broadcast


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class BiasTable:
    """float32 `values`, by query head, that are added to the logits in the way `kind` says."""

    values: jax.Array
    rows: jax.Array | None = None  # int32 [tokens]
    kind: BiasKind = dataclasses.field(kw_only=True, metadata={"static": True})

    def at(self, token: jax.Array, key: jax.Array, distance: jax.Array) -> jax.Array:
        """`[heads or 1, tokens, keys or 1]`, from `[tokens]`, `[keys]` and `[tokens, keys]`."""
        last = self.values.shape[-1] - 1
        if self.kind is BiasKind.SLOPE:
            return self.values[:, None, None] * distance[None].astype(jnp.float32)
        if self.kind is BiasKind.BY_DISTANCE:
            return self.values[:, jnp.clip(distance, -last // 2, last // 2) + last // 2]
        assert self.rows is not None
        row = self.rows.at[token].get(mode="clip")
        return self.values[:, row[:, None], jnp.minimum(key, last)[None]]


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

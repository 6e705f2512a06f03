"""The online softmax, on tiles in registers. Logits are in base 2."""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp

from pallas_kernels.common._tiles import LOWEST, STRIP, Layout, by_row, full, strips


class Softmax(NamedTuple):
    """Each row's largest logit so far, and its sum of `2 ** (logit - peak)`.

    The sum stays in eight parts until the end, so that threads need not exchange it at each step.
    """

    peak: jax.Array  # [rows]
    totals: jax.Array  # [rows, 8]

    @classmethod
    def empty(cls, rows: int, layout: Layout) -> "Softmax":
        # The peak is finite, so a row that has seen no key gets weights of 0 and not NaN.
        return cls(full((rows,), LOWEST, layout.reduce(1)), full((rows, STRIP), 0.0, layout))

    def update(
        self, logits: jax.Array, factor: jax.Array | None, slack: int = 0
    ) -> tuple["Softmax", jax.Array, jax.Array]:
        """The new state, the tile's weights, and the factor by which earlier weights shrink.

        A row keeps its peak, and so has a factor of 1, unless it would rise by more than `slack`.
        """
        if slack:
            peak = row_peaks(functools.reduce(jnp.maximum, strips(logits).values()), factor)
            peak = jnp.where(peak - self.peak <= slack, self.peak, peak)
        else:
            peak = jnp.maximum(self.peak, row_peaks(logits, factor))
        decay = jnp.exp2(self.peak - peak)
        weights = jnp.exp2((logits if factor is None else logits * factor) - by_row(peak, logits))
        totals = sum(strips(weights).values(), self.totals * by_row(decay, self.totals))
        return Softmax(peak, totals), weights, decay

    def finish(self, sinks: jax.Array | None) -> tuple[jax.Array, jax.Array]:
        """The factor that makes the weighted sum the output, and the log-sum-exp in natural log."""
        total = self.totals.sum(axis=1)
        factor = 1.0 / jnp.where(total == 0.0, 1.0, total)
        lse = self.peak * math.log(2) + jnp.log(total)
        if sinks is None:
            return factor, lse
        sinks = jnp.minimum(sinks, -LOWEST)
        top = jnp.maximum(jnp.maximum(lse, sinks), LOWEST)
        own = jnp.exp(lse - top)
        whole = own + jnp.exp(sinks - top)
        return factor * own / jnp.where(whole == 0.0, 1.0, whole), top + jnp.log(whole)


def row_peaks(logits: jax.Array, factor: jax.Array | None) -> jax.Array:
    return logits.max(axis=1) if factor is None else logits.max(axis=1) * factor

"""The mask and the online softmax, on tiles in registers. Logits are in base 2."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels._tiles import Layout, by_row, div, full
from pallas_kernels._work import Item
from pallas_kernels.config import ROWS, Config


class Mask:
    """Which keys each of a warpgroup's rows sees. `tokens` is each row's index in the batch."""

    def __init__(self, config: Config, item: Item, tokens: jax.Array, layout: Layout) -> None:
        self._config, self._item, self._layout = config, item, layout
        self._start, self._stop = self._keys(tokens)

    def _keys(self, token: jax.Array) -> tuple[jax.Array, jax.Array]:
        tile = self._item.tile
        position = jnp.minimum(token + tile.shift, tile.kv_len - 1)
        return self._config.visibility.keys(position, tile.kv_len)

    def clear_steps(self) -> tuple[jax.Array, jax.Array]:
        """The steps `[first, last)` in which every row of the whole tile sees every key."""
        tile, group, keys = self._item.tile, self._config.group, self._config.tuning.keys
        start, _ = self._keys(div(tile.first_row + tile.rows - 1, group))
        _, stop = self._keys(div(tile.first_row, group))
        return div(start + keys - 1, keys), div(stop, keys)

    def apply(self, scores: jax.Array, step: jax.Array) -> jax.Array:
        key = plgpu.broadcasted_iota(jnp.int32, scores.shape, 1, layout=self._layout)
        first = step * scores.shape[1]
        visible = key < by_row(self._stop - first, key)
        if self._config.visibility.window is not None:
            visible &= key >= by_row(self._start - first, key)
        return jnp.where(visible, scores, -jnp.inf)


class Softmax(NamedTuple):
    """Each row's largest logit so far, and its sum of `2 ** (logit - peak)`."""

    peak: jax.Array
    total: jax.Array

    @classmethod
    def empty(cls, layout: Layout) -> "Softmax":
        # The peak is finite, so a row that has seen no key gets weights of 0 and not NaN.
        lowest = float(jnp.finfo(jnp.float32).min)
        return cls(full((ROWS,), lowest, layout.reduce(1)), full((ROWS,), 0.0, layout.reduce(1)))

    def update(self, scores: jax.Array, scale: jax.Array) -> tuple["Softmax", jax.Array, jax.Array]:
        """The new state, the tile's weights, and the factor by which earlier weights shrink."""
        peak = jnp.maximum(self.peak, scores.max(axis=1) * scale)
        decay = jnp.exp2(self.peak - peak)
        weights = jnp.exp2(scores * scale - by_row(peak, scores))
        return Softmax(peak, self.total * decay + weights.sum(axis=1)), weights, decay

    def finish(self, acc: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The output, and the log-sum-exp in natural log."""
        inverse = 1.0 / jnp.where(self.total == 0.0, 1.0, self.total)
        return acc * by_row(inverse, acc), self.peak * math.log(2) + jnp.log(self.total)

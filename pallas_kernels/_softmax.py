"""The mask and the online softmax, on tiles in registers. Logits are in base 2."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels._tiles import Layout, by_row, div, full
from pallas_kernels._work import Item
from pallas_kernels.config import ROWS, Config

_STRIP = 8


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
        # Bounds relative to a thread's own columns are compared with constants, which saves the
        # registers that a whole tile of key numbers would take.
        key = plgpu.broadcasted_iota(jnp.int32, (ROWS, _STRIP), 1, layout=self._layout)
        key += step * scores.shape[1]
        start, stop = (by_row(bound, key) - key for bound in (self._start, self._stop))
        strips = []
        for column, strip in _strips(scores).items():
            visible = column < stop
            if self._config.visibility.window is not None:
                visible &= column >= start
            strips.append(jnp.where(visible, strip, -jnp.inf))
        return jnp.concatenate(strips, axis=1)


class Softmax(NamedTuple):
    """Each row's largest logit so far, and its sum of `2 ** (logit - peak)`.

    The sum stays in eight parts until the end, so that threads need not exchange it at each step.
    """

    peak: jax.Array  # [rows]
    totals: jax.Array  # [rows, 8]

    @classmethod
    def empty(cls, layout: Layout) -> "Softmax":
        # The peak is finite, so a row that has seen no key gets weights of 0 and not NaN.
        lowest = float(jnp.finfo(jnp.float32).min)
        return cls(full((ROWS,), lowest, layout.reduce(1)), full((ROWS, _STRIP), 0.0, layout))

    def update(self, scores: jax.Array, scale: jax.Array) -> tuple["Softmax", jax.Array, jax.Array]:
        """The new state, the tile's weights, and the factor by which earlier weights shrink."""
        peak = jnp.maximum(self.peak, scores.max(axis=1) * scale)
        decay = jnp.exp2(self.peak - peak)
        weights = jnp.exp2(scores * scale - by_row(peak, scores))
        totals = sum(_strips(weights).values(), self.totals * by_row(decay, self.totals))
        return Softmax(peak, totals), weights, decay

    def finish(self, acc: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The output, and the log-sum-exp in natural log."""
        total = self.totals.sum(axis=1)
        inverse = 1.0 / jnp.where(total == 0.0, 1.0, total)
        return acc * by_row(inverse, acc), self.peak * math.log(2) + jnp.log(total)


def _strips(tile: jax.Array) -> dict[int, jax.Array]:
    """The tile in strips, by first column. A thread holds the same places in every strip."""
    return {first: tile[:, first : first + _STRIP] for first in range(0, tile.shape[1], _STRIP)}

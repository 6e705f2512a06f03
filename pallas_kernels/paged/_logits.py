"""From a tile of scores to masked logits, in base 2."""

import jax
import jax.numpy as jnp

from pallas_kernels.common._scores import Queries, Scores
from pallas_kernels.common._tiles import STRIP, Layout, by_row, iota, strips
from pallas_kernels.config import Config
from pallas_kernels.paged._operands import Operands
from pallas_kernels.paged._queries import Rows
from pallas_kernels.paged._work import Item
from pallas_kernels.sight import Sight


class Logits:
    """For one item and one warpgroup's rows. An unused feature adds no instruction.

    Attributes:
        factor: What the result of `of` must still be multiplied by, if anything. Left to the
            softmax, it costs nothing.
    """

    def __init__(
        self, config: Config, refs: Operands, item: Item, rows: Rows, layout: Layout
    ) -> None:
        self._config, self._refs = config, refs
        self._queries = queries = Queries(rows.token, rows.head, 0, layout)
        scale = refs.scale[0]
        if config.head_scaled:
            scale *= refs.pages.scales[0][item.head]
        self._plain = config.soft_cap is None and config.bias is None and not config.custom_score
        self.factor = scale if self._plain else None

        if config.visibility is not None:
            position = rows.token + item.tile.shift
            self._sight = Sight(position, *config.visibility.keys(position, item.tile.kv_len))
        else:
            assert refs.sight is not None
            self._sight = queries.sight(refs.sight)
        self._scores = Scores(config.soft_cap, refs.bias, scale, queries, self._sight.position)

    def of(self, scores: jax.Array, step: jax.Array, *, masked: bool) -> jax.Array:
        if self._plain and not masked:
            return scores
        # Bounds relative to a thread's own columns are compared with constants, which saves the
        # registers that a whole tile of key numbers would take.
        config, sight, queries = self._config, self._sight, self._queries
        key = iota((config.rows, STRIP), 1, queries.layout)
        key += step * scores.shape[1]
        position, start, stop = (by_row(bound, key) - key for bound in sight[:3])
        parts = []
        for column, strip in strips(scores).items():
            visible, distance = column < stop, column - position
            if config.has_start:
                visible &= column >= start
            if config.tree and masked:
                assert self._refs.sight is not None
                shown, distance = queries.in_tree(self._refs.sight, sight, key + column, distance)
                visible &= shown
            if (allowed := self._scores.allowed(distance)) is not None:
                visible &= allowed
            if not self._plain:
                strip, _ = self._scores.logits(strip, key + column, distance)
            parts.append(jnp.where(visible, strip, -jnp.inf) if masked else strip)
        return jnp.concatenate(parts, axis=1)

"""From a tile of scores to logits: the soft cap, the bias and the mask. Logits are in base 2."""

import math

import jax
import jax.numpy as jnp

from pallas_kernels.common._inline import gather
from pallas_kernels.common._tiles import STRIP, Layout, by_row, iota, strips
from pallas_kernels.config import ROWS, Config
from pallas_kernels.paged._operands import Operands
from pallas_kernels.paged._queries import Rows
from pallas_kernels.paged._work import Item
from pallas_kernels.scoring import BiasKind
from pallas_kernels.sight import HIDDEN, Sight

_LOG2_E = math.log2(math.e)


class Logits:
    """For one item and one warpgroup's rows. An unused feature adds no instruction.

    Attributes:
        factor: What the result of `of` must still be multiplied by, if anything. Left to the
            softmax, it costs nothing.
    """

    def __init__(
        self, config: Config, refs: Operands, item: Item, rows: Rows, layout: Layout
    ) -> None:
        self._config, self._refs, self._rows, self._layout = config, refs, rows, layout
        self._scale = refs.scale[0]
        if config.fp8:
            self._scale *= refs.pages.scales[0][item.head]
        self._plain = config.soft_cap is None and config.bias is None
        self.factor = self._scale if self._plain else None

        if config.visibility is not None:
            position = rows.token + item.tile.shift
            self._sight = Sight(position, *config.visibility.keys(position, item.tile.kv_len))
        else:
            assert refs.sight is not None
            by_token = refs.sight._replace(drafts=None)
            self._sight = jax.tree.map(lambda ref: self._per_row(ref, rows.token), by_token)
        if config.bias is BiasKind.SLOPE:
            self._slope = self._per_row(refs.bias, rows.head)
        elif config.bias is BiasKind.DENSE:
            self._bias_row = self._per_row(refs.bias_rows, rows.token)

    def of(self, scores: jax.Array, step: jax.Array, *, masked: bool) -> jax.Array:
        if self._plain and not masked:
            return scores
        # Bounds relative to a thread's own columns are compared with constants, which saves the
        # registers that a whole tile of key numbers would take.
        config, sight = self._config, self._sight
        key = iota((ROWS, STRIP), 1, self._layout)
        key += step * scores.shape[1]
        position, start, stop = (by_row(bound, key) - key for bound in sight[:3])
        parts = []
        for column, strip in strips(scores).items():
            visible, distance = column < stop, column - position
            if config.has_start:
                visible &= column >= start
            if config.tree and masked:
                distance = self._in_tree(key + column, distance)
                visible &= distance != HIDDEN
            if not self._plain:
                strip = self._capped(strip)
            if config.bias is not None:
                strip += self._bias(key + column, distance)
            parts.append(jnp.where(visible, strip, -jnp.inf) if masked else strip)
        return jnp.concatenate(parts, axis=1)

    def _capped(self, scores: jax.Array) -> jax.Array:
        if self._config.soft_cap is None:
            return scores * self._scale
        # The hardware's tanh is right to only 11 bits. This form of it is right to 22.
        cap = self._config.soft_cap
        grown = jnp.exp2(scores * (self._scale * (2 / cap)))
        return cap * _LOG2_E - (2 * cap * _LOG2_E) * jnp.reciprocal(grown + 1.0)

    def _bias(self, key: jax.Array, distance: jax.Array) -> jax.Array:
        table = self._refs.bias
        if self._config.bias is BiasKind.SLOPE:
            return by_row(self._slope, key) * distance.astype(jnp.float32)
        head = by_row(jnp.minimum(self._rows.head, table.shape[0] - 1), key)
        last = table.shape[-1] - 1
        if self._config.bias is BiasKind.BY_DISTANCE:
            column = jnp.maximum(jnp.minimum(distance, last // 2), -last // 2) + last // 2
            return gather(table, head, column, layout=self._layout)
        row = by_row(self._bias_row, key)
        return gather(table, head, row, jnp.minimum(key, last), layout=self._layout)

    def _in_tree(self, key: jax.Array, distance: jax.Array) -> jax.Array:
        assert self._refs.sight is not None and self._sight.first_draft is not None
        drafts, draft = self._refs.sight.drafts, key - by_row(self._sight.first_draft, key)
        assert drafts is not None
        column = jnp.minimum(jnp.maximum(draft, 0), drafts.shape[1] - 1)
        listed = gather(drafts, by_row(self._rows.token, key), column, layout=self._layout)
        return jnp.where(draft >= 0, listed, distance)

    def _per_row(self, ref: jax.Array, index: jax.Array) -> jax.Array:
        return gather(ref, index, layout=self._layout.reduce(1))

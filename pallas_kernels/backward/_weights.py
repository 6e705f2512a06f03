"""From a step's scores to its weights and their gradient, whichever side the consumer holds."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.backward._matmul import Results
from pallas_kernels.backward.config import Config, Job
from pallas_kernels.common._scores import Queries, Scores
from pallas_kernels.common._tiles import STRIP, Layout, Ref, iota, strips
from pallas_kernels.config import ROWS
from pallas_kernels.scoring import BiasKind, BiasTable
from pallas_kernels.sight import Sight


class Rules(NamedTuple):
    """What turns scores into logits, as references. Each has an entry for every padded query."""

    scale: Any  # [2]: in base 2, and as it is
    sight: Sight
    first_key: Any
    bias: BiasTable | None


class Place(NamedTuple):
    """Where a tile of scores begins."""

    query: jax.Array
    key: jax.Array
    head: jax.Array  # The queries'.


class Weights:
    """A tile's rows are what the consumer holds. Its columns are the step's."""

    def __init__(self, config: Config, job: Job, rules: Rules, layout: Layout) -> None:
        self._config, self._rules, self._layout = config, rules, layout
        self._axis = int(job.holds_keys)  # Along which the queries lie.
        self._scale, self._step = rules.scale[0], job.step

    def read(self, rows: Ref, index: int) -> jax.Array:
        """One of `Tiles.rows`."""
        layout = self._layout.reduce(1 - self._axis)
        return plgpu.load(rows.at[index], layout=layout, optimized=False)

    def mask(self, place: Place) -> jax.Array:
        """A strip of integers, whose bit `i` is whether that place in strip `i` is visible.

        Made before the matmuls, it leaves them the registers that the queries' bounds would take.
        """

        def add(index: Any, bits: jax.Array) -> jax.Array:
            visible, distance, _, scores = self._look(place, index * STRIP, masked=True)
            allowed = scores.allowed(distance)
            visible = visible if allowed is None else visible & allowed
            return bits | (jnp.where(visible, jnp.int32(1), jnp.int32(0)) << index)

        count = self._step // STRIP
        bits = plgpu.layout_cast(jnp.zeros((ROWS, STRIP), jnp.int32), self._layout)
        if self._config.custom_mask or self._config.tree:  # Unrolled, they could spill.
            return lax.fori_loop(jnp.int32(0), jnp.int32(count), add, bits)
        for index in range(count):
            bits = add(index, bits)
        return lax.optimization_barrier(bits)

    def of(
        self,
        results: Results,
        by_query: Callable[[int], jax.Array],
        place: Place,
        mask: jax.Array | None,
    ) -> tuple[jax.Array, Any]:
        """The weights and, if there is a second result, the gradient of the scaled scores."""
        raw = results[0]()

        def spread(index: int) -> jax.Array:
            return lax.broadcast_in_dim(by_query(index), raw.shape, [self._axis])

        def masked(strip: jax.Array, column: int, fill: float) -> jax.Array:
            return (
                strip
                if mask is None
                else jnp.where(mask & (1 << column // STRIP) != 0, strip, fill)
            )

        if self._config.plain:
            weights = jnp.exp2(raw * self._scale - spread(0))
            if mask is not None:
                parts = [masked(strip, at, 0.0) for at, strip in strips(weights).items()]
                weights = jnp.concatenate(parts, axis=1)
            return weights, weights * (results[1]() - spread(1)) if results[1:] else None

        # A strip is finished before the next, so that its slopes need not stay in registers.
        lse, rest = strips(spread(0)), strips(results[1]() - spread(1)) if results[1:] else None
        correction = strips(spread(2)) if self._config.renormalises and self._axis else None
        parts, gradients = [], []
        for at, strip in strips(raw).items():
            _, distance, key, scores = self._look(place, at, masked=mask is not None)
            logits, back = scores.logits(strip, key, distance)
            logits = masked(logits, at, -jnp.inf)
            above = logits - lse[at]
            parts.append(jnp.exp2(above if correction is None else above - correction[at]))
            if rest is not None:
                gradient = back(parts[-1] * rest[at])
                if mask is not None and self._config.custom_score:  # A hidden slope may be NaN.
                    gradient = jnp.where(logits == -jnp.inf, 0.0, gradient)
                gradients.append(gradient)
        whole = jnp.concatenate(gradients, axis=1) if gradients else None
        return jnp.concatenate(parts, axis=1), whole

    def _look(
        self, place: Place, column: Any, *, masked: bool
    ) -> tuple[jax.Array, jax.Array, jax.Array, Scores]:
        """For a strip: what the sight shows, the distances, and the keys as a bias numbers them."""
        config, rules, axis = self._config, self._rules, self._axis
        size, across = (STRIP if axis else ROWS), self._layout.reduce(1 - axis)
        token = iota((size,), 0, across) + (place.query + column * axis)
        head = plgpu.layout_cast(jnp.broadcast_to(place.head, token.shape), across)
        queries = Queries(token, head, axis, self._layout)
        # As in the forward kernel, bounds relative to a thread's own keys meet constants.
        key, offset = iota((ROWS, STRIP), 1 - axis, self._layout) + place.key, column * (1 - axis)
        sight = queries.sight(rules.sight)
        position, start, stop = (queries.spread(x, key) - key for x in sight[:3])
        visible, distance = (offset >= start) & (offset < stop), offset - position
        key += offset
        if config.tree and masked:
            shown, distance = queries.in_tree(rules.sight, sight, key, distance)
            visible &= shown
        if config.bias is BiasKind.DENSE:
            key -= queries.spread(queries.read(rules.first_key), key)
        scores = Scores(config.soft_cap, rules.bias, self._scale, queries, sight.position)
        return visible, distance, key, scores

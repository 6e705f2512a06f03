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

    scale: Any  # [1], in base 2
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
        self._scale = rules.scale[0]

    def read(self, rows: Ref, index: int) -> jax.Array:
        """One of `lse` and `delta`."""
        layout = self._layout.reduce(1 - self._axis)
        return plgpu.load(rows.at[index], layout=layout, optimized=False)

    def of(
        self, results: Results, by_query: Callable[[int], jax.Array], place: Place, *, masked: bool
    ) -> tuple[jax.Array, jax.Array | None]:
        """The weights and, if there is a second result, the gradient of the scaled scores."""
        config, raw = self._config, results[0]()

        def spread(index: int) -> jax.Array:
            return lax.broadcast_in_dim(by_query(index), raw.shape, [self._axis])

        if config.plain:
            logits = raw * self._scale - spread(0)
            if masked:
                parts = (self._strip(x, place, at, masked)[0] for at, x in strips(logits).items())
                logits = jnp.concatenate(list(parts), axis=1)
            weights = jnp.exp2(logits)
            return weights, weights * (results[1]() - spread(1)) if results[1:] else None

        # A strip is finished before the next, so that its slopes need not stay in registers.
        lse = strips(spread(0))
        rest = strips(results[1]() - spread(1)) if results[1:] else None
        all_weights, gradients = [], []
        for at, strip in strips(raw).items():
            logits, back = self._strip(strip, place, at, masked)
            all_weights.append(weights := jnp.exp2(logits - lse[at]))
            if rest is not None:
                gradient = back(weights * rest[at])
                if masked and config.custom_score:  # A hidden key's slope may be NaN.
                    gradient = jnp.where(logits == -jnp.inf, 0.0, gradient)
                gradients.append(gradient)
        gradient = jnp.concatenate(gradients, axis=1) if gradients else None
        return jnp.concatenate(all_weights, axis=1), gradient

    def _strip(
        self, strip: jax.Array, place: Place, column: int, masked: bool
    ) -> tuple[jax.Array, Callable[[jax.Array], jax.Array]]:
        """Masks a plain strip. Any other is rescored as well."""
        config, rules, axis = self._config, self._rules, self._axis
        size, across = (STRIP if axis else ROWS), self._layout.reduce(1 - axis)
        token = iota((size,), 0, across) + (place.query + column * axis)
        head = plgpu.layout_cast(jnp.broadcast_to(place.head, token.shape), across)
        queries = Queries(token, head, axis, self._layout)
        key = iota(strip.shape, 1 - axis, self._layout) + (place.key + column * (1 - axis))
        sight = queries.sight(rules.sight)
        position, start, stop = (queries.spread(x, strip) for x in sight[:3])
        visible, distance = (key >= start) & (key < stop), key - position
        if config.tree and masked:
            shown, distance = queries.in_tree(rules.sight, sight, key, distance)
            visible &= shown
        scores = Scores(config.soft_cap, rules.bias, self._scale, queries, sight.position)
        if (allowed := scores.allowed(distance)) is not None:
            visible &= allowed
        if config.bias is BiasKind.DENSE:
            key -= queries.spread(queries.read(rules.first_key), strip)
        strip, back = (strip, jnp.asarray) if config.plain else scores.logits(strip, key, distance)
        return jnp.where(visible, strip, -jnp.inf) if masked else strip, back

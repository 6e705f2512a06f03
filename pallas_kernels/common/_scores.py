"""From a strip of scores to logits in base 2: the cap, a user's functions, and the bias."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common._inline import gather
from pallas_kernels.common._tiles import Layout, Ref
from pallas_kernels.evaluate import LOG2_E, Number, evaluate, tanh, tanh_slope
from pallas_kernels.functions import Functions
from pallas_kernels.program import Program
from pallas_kernels.scoring import BiasKind, BiasTable
from pallas_kernels.sight import HIDDEN, Sight


def in_base_2(logits: Any) -> Any:
    """The lowest float32, with which many write a mask, stays finite, as it does elsewhere."""
    if logits is None:
        return None
    return jnp.where(logits == -jnp.inf, logits, jnp.maximum(logits, -2e38)) * LOG2_E


def for_kernel(bias: BiasTable | None, *, with_slope: bool = False) -> BiasTable | None:
    """A bias as `Scores` takes it."""
    if bias is None:
        return None
    if (functions := bias.functions) is not None:
        mask = functions.mask and Program.of_mask(functions.mask)
        score = functions.score and Program.of_score(functions.score, with_slope=with_slope)
        functions = functions._replace(mask=mask, score=score)
    return BiasTable(in_base_2(bias.values), bias.rows, kind=bias.kind, functions=functions)


class Queries(NamedTuple):
    """Those of a strip, as vectors that lie along its `axis`."""

    token: jax.Array
    head: jax.Array
    axis: int
    layout: Layout  # Of the strip.

    def read(self, ref: Ref, index: jax.Array | None = None) -> jax.Array:
        """`ref` at each query's token, or at another index."""
        index = self.token if index is None else index
        return gather(ref, index, layout=self.layout.reduce(1 - self.axis))

    def spread(self, vector: jax.Array, like: jax.Array) -> jax.Array:
        return lax.broadcast_in_dim(vector, like.shape, [self.axis] * vector.ndim)

    def sight(self, refs: Sight) -> Sight:
        """Without the drafts, which `in_tree` reads."""
        return jax.tree.map(self.read, refs._replace(drafts=None))

    def in_tree(
        self, refs: Sight, own: Sight, key: jax.Array, distance: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """Which keys no tree hides, and their distances."""
        assert refs.drafts is not None and own.first_draft is not None
        draft = key - self.spread(own.first_draft, key)
        column = jnp.minimum(jnp.maximum(draft, 0), refs.drafts.shape[1] - 1)
        listed = gather(refs.drafts, self.spread(self.token, key), column, layout=self.layout)
        distance = jnp.where(draft >= 0, listed, distance)
        return distance != HIDDEN, distance


class Scores:
    """An unused feature adds no instruction. `scale` is in base 2, and `key` and others are strips.

    What it needs of each query is read when it is made.
    """

    def __init__(
        self,
        soft_cap: float | None,
        bias: BiasTable | None,
        scale: jax.Array,
        queries: Queries,
        position: jax.Array,
    ) -> None:
        self._cap, self._scale, self._queries = soft_cap, scale, queries
        self._bias = bias = bias or BiasTable(None, kind=None)
        self._functions = functions = bias.functions or Functions()
        if bias.kind is BiasKind.SLOPE:
            self._slope = queries.read(bias.values, queries.head)
        elif bias.kind is BiasKind.DENSE:
            self._row = queries.read(bias.rows)
        if bias.functions is not None:
            origin = 0 if functions.origin is None else queries.read(functions.origin)
            head = queries.head + functions.first_head[0]
            self._place = queries.read(functions.seq), head, position - origin

    def allowed(self, distance: jax.Array) -> jax.Array | None:
        """What a mask function lets through, if there is one."""
        if self._functions.mask is None:
            return None
        return self._strip(self._run(self._functions.mask, distance)[0].get(), distance)

    def logits(
        self, scores: jax.Array, key: jax.Array, distance: jax.Array
    ) -> tuple[jax.Array, Callable[[jax.Array], jax.Array]]:
        """Also returns what takes a gradient back through the cap and the score function."""
        slopes: list[Callable[[], jax.Array]] = []
        number = Number(scores, self._scale)
        if self._cap is not None:
            unit = tanh(number.times(math.log(2) / self._cap))
            slopes.append(lambda: tanh_slope(unit).get())
            number = unit.times(self._cap * LOG2_E)
        if self._functions.score is None:
            logits = number.get()
        else:
            score = dataclasses.replace(number.times(math.log(2)), gain=1.0)
            number, *slope = self._run(self._functions.score, distance, score)
            slopes += [each.get for each in slope]
            logits = (
                in_base_2(number.value) if number.factor is None else number.times(LOG2_E).get()
            )
            logits = self._strip(logits, scores)
        if self._bias.kind is not None:
            logits += self._added(key, distance)
        return logits, lambda gradient: math.prod((slope() for slope in slopes), start=gradient)

    def _added(self, key: jax.Array, distance: jax.Array) -> jax.Array:
        table, queries = self._bias.values, self._queries
        if self._bias.kind is BiasKind.SLOPE:
            return queries.spread(self._slope, key) * distance.astype(jnp.float32)
        head = queries.spread(jnp.minimum(queries.head, table.shape[0] - 1), key)
        last = table.shape[-1] - 1
        if self._bias.kind is BiasKind.BY_DISTANCE:
            column = jnp.maximum(jnp.minimum(distance, last // 2), -last // 2) + last // 2
            return gather(table, head, column, layout=queries.layout)
        row, column = queries.spread(self._row, key), jnp.minimum(jnp.maximum(key, 0), last)
        return gather(table, head, row, column, layout=queries.layout)

    def _run(self, program: Program, distance: jax.Array, *score: Number) -> list[Number]:
        def load(table: Ref, index: jax.Array) -> jax.Array:
            return gather(table, index, layout=self._queries.layout)

        place = [self._strip(self._queries.spread(x, distance), distance) for x in self._place]
        return evaluate(program, [*score, *map(Number, (*place, place[-1] + distance))], load)

    def _strip(self, x: Any, like: jax.Array) -> jax.Array:
        return plgpu.layout_cast(jnp.broadcast_to(x, like.shape), self._queries.layout)

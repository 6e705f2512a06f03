"""Lets two consumers share the rows of a wide output, with the scores computed once.

The *leader* computes the scores and the softmax, as any consumer does, and hands each step's
weights to the *follower*. Each multiplies them by its own half of the values' columns.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common._inline import any_row
from pallas_kernels.common._tiles import by_row, full, store_untiled, tiled_smem
from pallas_kernels.config import ROWS, Config
from pallas_kernels.paged._matmul import Matmul
from pallas_kernels.paged._pipeline import KEYS, VALUES, Source
from pallas_kernels.paged._queries import Queries
from pallas_kernels.paged._work import Item

_SKIPPED = -1.0  # In place of the factors, for a step that skip-softmax leaves out.


class Relay:
    """One buffer, for a factor on each row of the output and the weights to add after it."""

    def __init__(self, config: Config, scratch: dict[str, Any], matmul: Matmul) -> None:
        self._config, self._scratch, self._matmul = config, scratch, matmul
        self._by_row = matmul.layout.reduce(1)

    @classmethod
    def scratch_types(cls, config: Config) -> dict[str, Any]:
        if not config.relays:
            return {}
        return {
            "relayed": tiled_smem((ROWS, config.tuning.keys), config.dtype),
            "factors": plgpu.SMEM((ROWS,), jnp.float32),
            "sent": plgpu.Barrier(),
            "taken": plgpu.Barrier(),
        }

    def send(self, factors: jax.Array, weights: jax.Array | None = None) -> None:
        """The leader's part. It does nothing if there is no follower."""
        if not self._config.relays:
            return
        plgpu.barrier_wait(self._scratch["taken"])
        store_untiled(self._scratch["factors"], factors)
        if weights is not None:
            self._scratch["relayed"][...] = weights
            plgpu.commit_smem()
        plgpu.barrier_arrive(self._scratch["sent"])

    def skip(self) -> None:
        if self._config.relays:
            self.send(full((ROWS,), _SKIPPED, self._by_row))

    def free(self) -> None:
        """The follower calls it at the start, and whenever it has finished with the buffer."""
        plgpu.barrier_arrive(self._scratch["taken"])

    def follow(self, source: Source, queries: Queries, item: Item) -> None:
        config, layout = self._config, self._matmul.layout

        def step(i: jax.Array, acc: jax.Array) -> jax.Array:
            source.acquire(KEYS, item, i)
            source.release(KEYS, item, i)
            values, decay = source.acquire(VALUES, item, i), self._receive()

            def add(acc: jax.Array) -> jax.Array:
                weights = self._scratch["relayed"]
                return self._matmul.add_values(acc * by_row(decay, acc), weights, values)

            if config.skip_softmax:
                acc = lax.cond(any_row(decay == _SKIPPED, self._by_row), lambda x: x, add, acc)
            else:
                acc = add(acc)
            self.free()
            source.release(VALUES, item, i)
            return acc

        empty = full((ROWS, config.own_columns), 0.0, layout)
        acc = lax.fori_loop(item.begin, item.end, step, empty)
        out = acc * by_row(self._receive(), acc)
        self.free()
        queries.store(item, out, None, layout)

    def _receive(self) -> jax.Array:
        plgpu.barrier_wait(self._scratch["sent"])
        return plgpu.load(self._scratch["factors"], layout=self._by_row, optimized=False)

"""The warp that issues a consumer's matmuls. It never waits for one.

A warp's matmuls run in order. So a step's scores can be issued straight after the product that
reads the weights which they overwrite.
"""

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.blackwell._memory import TensorMemory
from pallas_kernels.paged._pipeline import KEYS, VALUES, Source
from pallas_kernels.paged._queries import Queries
from pallas_kernels.paged._work import Item


def issue(source: Source, queries: Queries, memory: TensorMemory, item: Item) -> None:
    def score(step: jax.Array) -> None:
        q = queries.in_step(queries.tile, step)
        k = source.acquire(KEYS, item, step).transpose((1, 0))
        plgpu.tcgen05_mma(memory.scores(step), q, k, memory.scored(step), accumulate=False)
        source.release(KEYS, item, step)

    def add_values(step: jax.Array, tell: bool = True) -> None:
        plgpu.barrier_wait(memory.weighed)
        v = source.tile(VALUES, item, step)
        plgpu.tcgen05_mma(memory.total, memory.weights(step), v, accumulate=step > item.begin)
        source.release(VALUES, item, step)
        if tell:  # Last, so that no commit outlives the kernel.
            plgpu.tcgen05_commit_arrive(memory.summed)

    plgpu.barrier_wait(memory.queried)
    pl.loop(item.begin, jnp.minimum(item.begin + memory.ahead, item.end))(score)
    draining = jnp.maximum(item.end - memory.ahead, item.begin)

    @pl.loop(item.begin, draining)
    def one_step(step: jax.Array) -> None:
        add_values(step, tell=memory.ahead > 1)
        score(step + memory.ahead)

    pl.loop(draining, item.end)(add_values)

"""A warpgroup that turns scores into weights, in tensor memory. Each thread has one query row."""

import jax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.blackwell._memory import TensorMemory, columns
from pallas_kernels.common._inline import any_row
from pallas_kernels.common._tiles import by_row, changing_zero
from pallas_kernels.config import Config
from pallas_kernels.paged._consumer import conclude, over_steps
from pallas_kernels.paged._logits import Logits
from pallas_kernels.paged._operands import Operands
from pallas_kernels.paged._pipeline import VALUES, Source
from pallas_kernels.paged._queries import Queries
from pallas_kernels.paged._softmax import Softmax
from pallas_kernels.paged._work import Item

_LAYOUT = plgpu.Layout.TCGEN05_TMEM_NATIVE
_SLACK = 8  # A row's peak moves only once a weight would pass 2**8, which float16 still holds.
_RESCALED_AT_ONCE, _STORED_AT_ONCE = 32, 64  # Columns of the sum.


class TensorConsumer:
    def __init__(
        self, config: Config, refs: Operands, source: Source, queries: Queries, memory: TensorMemory
    ) -> None:
        self.config, self.refs, self.source = config, refs, source
        self.queries, self.memory = queries, memory

    def attend(self, item: Item) -> None:
        config, memory = self.config, self.memory
        self.queries.load(item)
        plgpu.barrier_arrive(memory.queried)
        rows = self.queries.rows(item, _LAYOUT)
        logits = Logits(config, self.refs, item, rows, _LAYOUT)

        def step(i: jax.Array, softmax: Softmax, masked: bool) -> Softmax:
            plgpu.barrier_wait(memory.scored(i))
            scores = plgpu.async_load_tmem(memory.scores(i), layout=_LAYOUT)
            plgpu.wait_load_tmem()
            scores = logits.of(scores, i, masked=masked)
            softmax, weights, decay = softmax.update(scores, logits.factor, _SLACK)
            plgpu.async_store_tmem(memory.weights(i), weights.astype(config.dtype))
            pl.when(i > item.begin)(lambda: self._rescale(decay, i))
            plgpu.commit_tmem()
            self.source.acquire(VALUES, item, i)
            plgpu.barrier_arrive(memory.weighed)
            return softmax

        softmax = over_steps(config, item.begin, item, step, Softmax.empty(config.rows, _LAYOUT))
        self._store(item, *conclude(config, self.refs, item, rows, softmax, _LAYOUT))

    def _rescale(self, decay: jax.Array, step: jax.Array) -> None:
        """Shrinks the sum of the earlier steps, if any row's peak has moved."""
        if self.memory.ahead > 1:
            plgpu.barrier_wait(self.memory.summed)

        @pl.when(any_row(decay != 1.0, _LAYOUT.reduce(1)))
        def multiply() -> None:
            # This is rare, so it stays a short loop, whose length the compiler does not know.
            @pl.loop(0, self.config.v_dim // _RESCALED_AT_ONCE + changing_zero(step))
            def some_columns(index: jax.Array) -> None:
                part = columns(self.memory.total, index, _RESCALED_AT_ONCE)
                total = plgpu.async_load_tmem(part, layout=_LAYOUT)
                plgpu.wait_load_tmem()
                plgpu.async_store_tmem(part, total * by_row(decay, total))

    def _store(self, item: Item, factor: jax.Array, lse: jax.Array) -> None:
        plgpu.barrier_wait(self.memory.summed)

        @pl.loop(0, self.config.v_dim // _STORED_AT_ONCE)
        def some_columns(index: jax.Array) -> None:
            part = columns(self.memory.total, index, _STORED_AT_ONCE)
            # The next item's first step waits for this load, before the sum is overwritten.
            total = plgpu.async_load_tmem(part, layout=_LAYOUT)
            out = total * by_row(factor, total)
            self.queries.store_columns(item, out, index * _STORED_AT_ONCE, lse, _LAYOUT)

"""The attention kernel: a block's warpgroups, and the loop over an item's keys.

With TMA, one warpgroup loads pages while one or two others compute. On Hopper, two consumers take
turns at the tensor cores, so that one's softmax hides behind the other's matmuls.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels._matmul import Matmul, Mma, Wgmma
from pallas_kernels._pipeline import (
    KEYS,
    VALUES,
    AsyncCopyPipeline,
    PageRefs,
    Pipeline,
    TmaPipeline,
)
from pallas_kernels._queries import InPlaceQueries, QueryRefs, SlottedQueries
from pallas_kernels._rules import check_registers
from pallas_kernels._softmax import Mask, Softmax
from pallas_kernels._tiles import Ref, by_row, full
from pallas_kernels._work import Item, for_each_item
from pallas_kernels.config import ROWS, Config


def attention_kernel(config: Config, workers: int, out_type: Any) -> Callable[..., Any]:
    """A function of `(q, k_pages, v_pages, table, rows, offset, scale, tiles, runs)`."""
    target, consumers = config.target, config.tuning.consumers
    pipeline_type = TmaPipeline if target.has_tma else AsyncCopyPipeline
    queries_type = InPlaceQueries if config.in_place else SlottedQueries
    matmul_type: type[Matmul] = Wgmma if target.has_wgmma else Mma

    def body(*refs: Ref, **scratch: Any) -> None:
        q, k_pages, v_pages, table, rows, offset, scale, tiles, runs, out, lse = refs
        pipeline = pipeline_type(config, PageRefs((k_pages, v_pages), table, rows, offset), scratch)
        warpgroup = lax.axis_index("warpgroup")

        def load() -> None:
            assert isinstance(pipeline, TmaPipeline)
            if config.registers:
                plgpu.set_max_registers(config.registers[1], action="decrease")
            for_each_item(config, tiles, runs, pipeline.load)

        def compute() -> None:
            if config.registers:
                plgpu.set_max_registers(config.registers[0], action="increase")
            me = warpgroup if consumers > 1 else jnp.int32(0)
            consumer = Consumer(
                config,
                pipeline,
                queries_type(config, QueryRefs(q, out, lse), scratch, me),
                matmul_type(config, scratch, me),
                Turns(config, scratch, me),
                scale[0],
            )
            for_each_item(config, tiles, runs, consumer.attend)

        if target.has_tma:
            lax.cond(warpgroup < consumers, compute, load)
        else:
            compute()

    if config.registers:
        check_registers(consumers, *config.registers)
    pieces = pipeline_type, queries_type, matmul_type, Turns
    return plgpu.kernel(
        body,
        out_type=out_type,
        scratch_types={k: v for piece in pieces for k, v in piece.scratch_types(config).items()},
        grid=(workers,),
        grid_names=("worker",),
        num_threads=consumers + target.has_tma,
        thread_name="warpgroup",
        kernel_name="paged_decode" if config.split else "paged_prefill",
        compiler_params=plgpu.CompilerParams(
            approx_math=True,
            lowering_semantics=plgpu.LoweringSemantics.Lane,
            reduction_scratch_bytes=0,
        ),
    )


class Turns:
    """Lets two consumers begin their matmuls in strict alternation. It guards no data."""

    def __init__(self, config: Config, scratch: dict[str, Any], me: jax.Array) -> None:
        self._barriers, self._me = scratch.get("turns"), me

    @classmethod
    def scratch_types(cls, config: Config) -> dict[str, Any]:
        needed = config.target.has_wgmma and config.tuning.consumers == 2
        return {"turns": plgpu.Barrier(num_barriers=2)} if needed else {}

    def open(self) -> None:
        if self._barriers is not None:
            pl.when(self._me == 1)(self.give)

    def take(self) -> None:
        if self._barriers is not None:
            plgpu.barrier_wait(self._barriers.at[self._me])

    def give(self) -> None:
        if self._barriers is not None:
            plgpu.barrier_arrive(self._barriers.at[1 - self._me])


class Consumer:
    """One computing warpgroup. `scale` is positive and includes the change to base 2."""

    def __init__(
        self,
        config: Config,
        pipeline: Pipeline,
        queries: SlottedQueries,
        matmul: Matmul,
        turns: Turns,
        scale: jax.Array,
    ) -> None:
        self.config, self.pipeline, self.queries = config, pipeline, queries
        self.matmul, self.turns, self.scale = matmul, turns, scale

    def attend(self, item: Item) -> None:
        layout = self.matmul.layout
        self.pipeline.start(item)
        self.turns.open()
        q = self.queries.load(item)
        if self.config.tuning.q_in_registers:
            q = plgpu.load(q, layout=layout)
        row = plgpu.broadcasted_iota(jnp.int32, (ROWS,), 0, layout=layout.reduce(1))
        mask = Mask(self.config, item, self.queries.tokens(item, row), layout)
        loop = self._overlapped if self.config.tuning.overlap else self._in_order
        self.turns.take()
        acc, softmax = loop(item, q, mask, full((ROWS, self.config.v_dim), 0.0, layout))
        self.turns.give()
        self.queries.store(item, *softmax.finish(acc))

    def _in_order(self, item: Item, q: Ref, mask: Mask, acc: jax.Array) -> tuple[Any, Softmax]:
        """Scores, softmax, values. A turn lasts from one step's values to the next one's scores."""
        matmul, pipeline = self.matmul, self.pipeline

        def step(i: jax.Array, state: tuple[jax.Array, Softmax], masked: bool) -> Any:
            def acquire_next_keys() -> None:
                @pl.when(i + 1 < item.end if masked else True)
                def acquire() -> None:
                    pipeline.acquire(KEYS, item, i + 1)

            acc, softmax = state
            scores = matmul.scores(q, pipeline.tile(KEYS, item, i), self.turns.give)
            pipeline.release(KEYS, item, i)
            scores = mask.apply(scores, i) if masked else scores
            softmax, weights, decay = softmax.update(scores, self.scale)
            acc, weights = acc * by_row(decay, acc), weights.astype(self.config.dtype)
            if isinstance(matmul, Wgmma):
                # Without the barrier, LLVM would sink the softmax into the turn.
                acc, weights, softmax = lax.optimization_barrier((acc, weights, softmax))
                v = pipeline.acquire(VALUES, item, i)
                self.turns.take()
                acc = matmul.add_values(acc, weights, v, meanwhile=acquire_next_keys)
                pipeline.release(VALUES, item, i)
            else:
                acc = matmul.add_values(acc, weights, pipeline.acquire(VALUES, item, i))
                pipeline.release(VALUES, item, i)
                acquire_next_keys()
            return acc, softmax

        pipeline.acquire(KEYS, item, item.begin)
        return self._steps(item.begin, item, mask, step, (acc, Softmax.empty(matmul.layout)))

    def _overlapped(self, item: Item, q: Ref, mask: Mask, acc: jax.Array) -> tuple[Any, Softmax]:
        """Values lag one step behind, and are multiplied while this step's softmax runs."""
        matmul, pipeline, dtype = self.matmul, self.pipeline, self.config.dtype
        assert isinstance(matmul, Wgmma)

        def step(i: jax.Array, state: tuple[Any, Any, Any, Softmax], masked: bool) -> Any:
            acc, last_weights, decay, softmax = state
            acc *= by_row(decay, acc)
            k, v = pipeline.acquire(KEYS, item, i), pipeline.acquire(VALUES, item, i - 1)

            def with_scores(scores: jax.Array) -> tuple[Softmax, jax.Array, jax.Array]:
                pipeline.release(KEYS, item, i)
                result = softmax.update(mask.apply(scores, i) if masked else scores, self.scale)
                # With no branch between them, ptxas would wait for the values before the softmax.
                result = lax.optimization_barrier(result)
                self.turns.take()
                return result

            acc, (softmax, weights, decay) = matmul.both(
                q, k, acc, last_weights, v, self.turns.give, with_scores
            )
            pipeline.release(VALUES, item, i - 1)
            return acc, weights.astype(dtype), decay, softmax

        k = pipeline.acquire(KEYS, item, item.begin)
        scores = mask.apply(matmul.scores(q, k, self.turns.give), item.begin)
        pipeline.release(KEYS, item, item.begin)
        softmax, weights, decay = Softmax.empty(matmul.layout).update(scores, self.scale)
        self.turns.take()
        state = acc, weights.astype(dtype), decay, softmax
        acc, weights, decay, softmax = self._steps(item.begin + 1, item, mask, step, state)
        v = pipeline.acquire(VALUES, item, item.end - 1)
        acc = matmul.add_values(acc * by_row(decay, acc), weights, v)
        pipeline.release(VALUES, item, item.end - 1)
        return acc, softmax

    def _steps(
        self, begin: jax.Array, item: Item, mask: Mask, step: Callable[..., Any], state: Any
    ) -> Any:
        """Runs the steps from `begin` on, masking the last and those at the edges of the mask."""
        masked, clear = (functools.partial(step, masked=flag) for flag in (True, False))
        if self.config.has_unmasked_loop:
            first, last = mask.clear_steps()
            if self.config.visibility.window is not None:
                first = jnp.minimum(jnp.maximum(first, begin), item.end)
                state, begin = lax.fori_loop(begin, first, masked, state), first
            last = jnp.maximum(jnp.minimum(last, item.end - 1), begin)
            state, begin = lax.fori_loop(begin, last, clear, state), last
        return lax.fori_loop(begin, item.end, masked, state)

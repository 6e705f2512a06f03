"""A computing warpgroup, and its loop over an item's keys.

On Hopper, two consumers take turns at the tensor cores, so that one's softmax hides behind the
other's matmuls.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common._inline import any_row, gather
from pallas_kernels.common._tiles import Layout, Ref, by_row, full
from pallas_kernels.config import ROWS, Config
from pallas_kernels.paged._logits import Logits
from pallas_kernels.paged._matmul import Matmul, Wgmma
from pallas_kernels.paged._operands import Operands
from pallas_kernels.paged._pipeline import KEYS, VALUES, Source
from pallas_kernels.paged._queries import Queries, Rows
from pallas_kernels.paged._relay import Relay
from pallas_kernels.paged._softmax import Softmax, row_peaks
from pallas_kernels.paged._work import Item

State = tuple[jax.Array, Softmax]


class Turns:
    """Lets two consumers begin their matmuls in strict alternation. It guards no data."""

    def __init__(self, config: Config, scratch: dict[str, Any], me: jax.Array) -> None:
        self._barriers, self._me = scratch.get("turns"), me

    @classmethod
    def scratch_types(cls, config: Config) -> dict[str, Any]:
        needed = config.looks_ahead and config.tuning.consumers == 2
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
    def __init__(
        self,
        config: Config,
        refs: Operands,
        source: Source,
        queries: Queries,
        matmul: Matmul,
        turns: Turns,
        relay: Relay,
    ) -> None:
        self.config, self.refs, self.source = config, refs, source
        self.queries, self.matmul, self.turns, self.relay = queries, matmul, turns, relay

    def attend(self, item: Item) -> None:
        config, layout = self.config, self.matmul.layout
        self.source.start(item)
        q = self.queries.load(item)
        if config.tuning.q_in_registers:
            q = plgpu.load(q, layout=layout)
        rows = self.queries.rows(item, layout)
        logits = Logits(config, self.refs, item, rows, layout)
        state = full((ROWS, config.own_columns), 0.0, layout), Softmax.empty(ROWS, layout)
        self.turns.take()
        if not config.looks_ahead:
            acc, softmax = self._one_by_one(item, q, logits, rows, state)
        else:
            loop = self._overlapped if config.tuning.overlap else self._in_order
            acc, softmax = loop(item, q, logits, state)
        self.turns.give()

        factor, lse = conclude(config, self.refs, item, rows, softmax, layout)
        self.relay.send(factor)
        self.queries.store(item, acc * by_row(factor, acc), lse, layout)

    def _one_by_one(self, item: Item, q: Ref, logits: Logits, rows: Rows, state: State) -> State:
        """Scores, softmax, values; the last two only if some row needs them, with skip-softmax."""
        matmul, source = self.matmul, self.source

        def step(i: jax.Array, state: State, masked: bool) -> State:
            k = source.acquire(KEYS, item, i)
            scores = matmul.scores(self.queries.in_step(q, i), k, lambda: None)
            source.release(KEYS, item, i)
            scores = logits.of(scores, i, masked=masked)

            def weigh(values: Callable[[], Ref], state: State) -> State:
                softmax, weights, decay = state[1].update(scores, logits.factor)
                weights = weights.astype(self.config.dtype)
                self.relay.send(decay, weights)
                acc = state[0] * by_row(decay, state[0])
                return matmul.add_values(acc, weights, values()), softmax

            def skip(state: State) -> State:
                self.relay.skip()
                return state

            if self.refs.skip_below is None:
                state = weigh(lambda: source.acquire(VALUES, item, i), state)
            else:
                margin = row_peaks(scores, logits.factor) - state[1].peak
                slight = margin < self.refs.skip_below[item.tile.seq]
                needed = any_row(rows.live & ~slight, matmul.layout.reduce(1))
                values = source.acquire(VALUES, item, i)
                state = lax.cond(needed, functools.partial(weigh, lambda: values), skip, state)
            source.release(VALUES, item, i)
            return state

        return over_steps(self.config, item.begin, item, step, state)

    def _in_order(self, item: Item, q: Ref, logits: Logits, state: State) -> State:
        """The same on Hopper. A turn lasts from one step's values to the next one's scores."""
        matmul, source = self.matmul, self.source
        assert isinstance(matmul, Wgmma)

        def step(i: jax.Array, state: State, masked: bool) -> State:
            def acquire_next_keys() -> None:
                @pl.when(i + 1 < item.end if masked else True)
                def acquire() -> None:
                    source.acquire(KEYS, item, i + 1)

            acc, softmax = state
            k = source.tile(KEYS, item, i)
            scores = matmul.scores(self.queries.in_step(q, i), k, self.turns.give)
            source.release(KEYS, item, i)
            scores = logits.of(scores, i, masked=masked)
            softmax, weights, decay = softmax.update(scores, logits.factor)
            acc, weights = acc * by_row(decay, acc), weights.astype(self.config.dtype)
            # Without the barrier, LLVM would sink the softmax into the turn.
            acc, weights, softmax = lax.optimization_barrier((acc, weights, softmax))
            v = source.acquire(VALUES, item, i)
            self.turns.take()
            acc = matmul.add_values(acc, weights, v, meanwhile=acquire_next_keys)
            source.release(VALUES, item, i)
            return acc, softmax

        source.acquire(KEYS, item, item.begin)
        return over_steps(self.config, item.begin, item, step, state)

    def _overlapped(self, item: Item, q: Ref, logits: Logits, state: State) -> State:
        """Values lag one step behind, and are multiplied while this step's softmax runs."""
        matmul, source, dtype = self.matmul, self.source, self.config.dtype
        assert isinstance(matmul, Wgmma)

        def step(i: jax.Array, state: tuple[Any, Any, Any, Softmax], masked: bool) -> Any:
            acc, last_weights, decay, softmax = state
            acc *= by_row(decay, acc)
            k, v = source.acquire(KEYS, item, i), source.acquire(VALUES, item, i - 1)

            def with_scores(scores: jax.Array) -> tuple[Softmax, jax.Array, jax.Array]:
                source.release(KEYS, item, i)
                result = softmax.update(logits.of(scores, i, masked=masked), logits.factor)
                # With no branch between them, ptxas would wait for the values before the softmax.
                result = lax.optimization_barrier(result)
                self.turns.take()
                return result

            acc, (softmax, weights, decay) = matmul.both(
                q, k, acc, last_weights, v, self.turns.give, with_scores
            )
            source.release(VALUES, item, i - 1)
            return acc, weights.astype(dtype), decay, softmax

        k = source.acquire(KEYS, item, item.begin)
        scores = logits.of(matmul.scores(q, k, self.turns.give), item.begin, masked=True)
        source.release(KEYS, item, item.begin)
        softmax, weights, decay = state[1].update(scores, logits.factor)
        self.turns.take()
        lagging = state[0], weights.astype(dtype), decay, softmax
        acc, weights, decay, softmax = over_steps(self.config, item.begin + 1, item, step, lagging)
        v = source.acquire(VALUES, item, item.end - 1)
        acc = matmul.add_values(acc * by_row(decay, acc), weights, v)
        source.release(VALUES, item, item.end - 1)
        return acc, softmax


def over_steps(
    config: Config, begin: jax.Array, item: Item, step: Callable[..., Any], state: Any
) -> Any:
    """Runs the steps from `begin` on, masking the last and those at the edges of the mask."""
    masked, clear = (functools.partial(step, masked=flag) for flag in (True, False))
    if config.has_unmasked_loop:
        first, last = item.tile.clear_first, item.tile.clear_end
        if config.has_start:
            first = jnp.minimum(jnp.maximum(first, begin), item.end)
            state, begin = lax.fori_loop(begin, first, masked, state), first
        last = jnp.maximum(jnp.minimum(last, item.end - 1), begin)
        state, begin = lax.fori_loop(begin, last, clear, state), last
    return lax.fori_loop(begin, item.end, masked, state)


def conclude(
    config: Config, refs: Operands, item: Item, rows: Rows, softmax: Softmax, layout: Layout
) -> tuple[jax.Array, jax.Array]:
    """The factor that makes an item's weighted sum its output, and its log-sum-exp."""
    sinks = refs.sinks
    if sinks is not None:  # A sink counts once, in its segment's first piece.
        sinks = gather(sinks, rows.head, layout=layout.reduce(1))
        sinks = jnp.where(item.slot < 0, sinks, -jnp.inf)
    factor, lse = softmax.finish(sinks)
    if config.head_scaled:
        factor *= refs.pages.scales[-1][item.head]
    return factor, lse

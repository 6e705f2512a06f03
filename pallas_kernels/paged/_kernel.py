"""The attention kernel: a block's warpgroups, and what each of them does.

With TMA, one or two warpgroups compute, one loads pages, and for 8-bit pages one more converts
them. Without, a single warpgroup does it all. With tensor memory, the last warpgroup has a warp for
each consumer, which issues its matmuls.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import ptxas
from pallas_kernels.blackwell._consumer import TensorConsumer
from pallas_kernels.blackwell._issuer import issue
from pallas_kernels.blackwell._memory import TensorMemory
from pallas_kernels.common._launch import Output, run_kernel
from pallas_kernels.common._rules import check_registers, nth_slice
from pallas_kernels.common._tiles import Ref
from pallas_kernels.config import Config
from pallas_kernels.paged._consumer import Consumer, Turns
from pallas_kernels.paged._fetching import Fetching
from pallas_kernels.paged._matmul import Matmul, Mma, Wgmma
from pallas_kernels.paged._operands import Operands
from pallas_kernels.paged._pipeline import (
    AsyncCopyPipeline,
    Latent,
    Pipeline,
    SomeValues,
    Source,
    TmaPipeline,
)
from pallas_kernels.paged._queries import Queries, QueryRefs
from pallas_kernels.paged._relay import Relay
from pallas_kernels.paged._widening import Widening
from pallas_kernels.paged._work import Item, Part, for_each_item
from pallas_kernels.target import on_a_card


def launch(config: Config, operands: Operands, outputs: Sequence[Output]) -> list[jax.Array]:
    """Runs one worker for each of `operands.runs`. The outputs are those of `QueryRefs`."""
    if on_a_card():
        ptxas.warn_if_it_miscompiles()
    if config.registers:
        check_registers(config.tuning.consumers, *config.registers)
    own = [TensorMemory] if config.tuning.tcgen05 else [_matmul(config), Turns, Relay]
    pieces: list[Any] = [_pipeline(config), Widening, Queries, *own]
    return run_kernel(
        lambda *refs: _Block(config, *refs).run(),
        operands,
        outputs,
        name="paged_decode" if config.split else "paged_prefill",
        target=config.target,
        blocks=len(operands.runs) * config.blocks_per_worker,
        warpgroups=config.warpgroups,
        scratch={k: v for piece in pieces for k, v in piece.scratch_types(config).items()},
    )


def _pipeline(config: Config) -> type[Pipeline]:
    copying = TmaPipeline if config.target.has_tma else AsyncCopyPipeline
    return Fetching if config.fetches else copying


def _matmul(config: Config) -> type[Matmul]:
    return Wgmma if config.target.has_wgmma else Mma


class _Block:
    def __init__(
        self, config: Config, refs: Operands, results: Sequence[Ref], scratch: dict[str, Any]
    ) -> None:
        self.config, self.refs, self.results, self.scratch = config, refs, results, scratch
        self.pipeline = _pipeline(config)(config, refs.pages, scratch)
        self.widening = Widening(config, self.pipeline, scratch)
        self.tiles: Source = self.widening if config.widens else self.pipeline
        self.warpgroup, self.consumers = lax.axis_index("warpgroup"), config.tuning.consumers
        self.each = functools.partial(for_each_item, config, refs)

    def run(self) -> None:
        def others() -> None:
            if not self.config.tuning.tcgen05:
                return self._help_out()
            last = self.config.warpgroups - 1
            return lax.cond(self.warpgroup < last, self._help_out, self._issue)

        if not self.config.target.has_tma:
            return self._compute()
        return lax.cond(self.warpgroup < self.consumers, self._compute, others)

    def _compute(self) -> None:
        config, refs, scratch = self.config, self.refs, self.scratch
        self._trade_registers("computing")
        me = self._consumer(self.warpgroup)
        part, source = Part.of(config, me), self.tiles
        if config.latent or config.wide:
            columns = nth_slice(part.columns, config.own_columns)
            source = (Latent if config.latent else SomeValues)(source, columns)
        queries = self._queries(part)
        if config.tuning.tcgen05:
            memory = TensorMemory(config, scratch, me)
            return self.each(TensorConsumer(config, refs, source, queries, memory).attend)
        matmul, turns = _matmul(config)(config, scratch, me), Turns(config, scratch, me)
        relay = Relay(config, scratch, matmul)

        def lead() -> None:
            turns.open()
            self.each(Consumer(config, refs, source, queries, matmul, turns, relay).attend)

        def follow() -> None:
            relay.free()
            self.each(functools.partial(relay.follow, source, queries))

        if not config.relays:
            return lead()
        return lax.cond(me == 0, lead, follow)

    def _help_out(self) -> None:
        def work(role: str, on_item: Callable[[Item], None]) -> None:
            self._trade_registers(role)
            self.each(on_item)

        pipeline = self.pipeline
        if isinstance(pipeline, Fetching):
            helper = self.warpgroup - self.consumers
            return work("loading", functools.partial(pipeline.load, helper=helper))
        assert isinstance(pipeline, TmaPipeline)
        if self.config.kv_dtype is None:
            return work("loading", pipeline.load)
        return lax.cond(
            self.warpgroup == self.consumers,
            lambda: work("loading", pipeline.load),
            lambda: work("converting", self.widening.convert),
        )

    def _issue(self) -> None:
        self._trade_registers("issuing")

        @plgpu.warp_map
        def for_its_consumer(warp: jax.Array) -> None:
            me = self._consumer(warp)
            memory = TensorMemory(self.config, self.scratch, me)
            queries = self._queries(Part.of(self.config, me))
            on_item = functools.partial(issue, self.tiles, queries, memory)
            pl.when(warp < self.consumers)(lambda: self.each(on_item))

    def _queries(self, part: Part) -> Queries:
        return Queries(self.config, QueryRefs(self.refs.q, *self.results), self.scratch, part)

    def _consumer(self, index: jax.Array) -> jax.Array:
        return index if self.consumers > 1 else jnp.int32(0)

    def _trade_registers(self, role: str) -> None:
        if registers := self.config.registers:
            count = getattr(registers, role)
            more = count > 512 // self.config.warpgroups
            plgpu.set_max_registers(count, action="increase" if more else "decrease")

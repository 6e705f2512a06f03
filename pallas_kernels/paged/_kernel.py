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
    target, consumers, registers = config.target, config.tuning.consumers, config.registers
    copying = TmaPipeline if target.has_tma else AsyncCopyPipeline
    pipeline_type = Fetching if config.fetches else copying
    matmul_type: type[Matmul] = Wgmma if target.has_wgmma else Mma
    if on_a_card():
        ptxas.warn_if_it_miscompiles()

    def body(refs: Operands, results: Sequence[Ref], scratch: dict[str, Any]) -> None:
        pipeline = pipeline_type(config, refs.pages, scratch)
        widening = Widening(config, pipeline, scratch)
        tiles: Source = widening if config.widens else pipeline
        warpgroup, each = (
            lax.axis_index("warpgroup"),
            functools.partial(for_each_item, config, refs),
        )

        def trade_registers(role: str) -> None:
            if registers:
                more = getattr(registers, role) > 512 // config.warpgroups
                action: Any = "increase" if more else "decrease"
                plgpu.set_max_registers(getattr(registers, role), action=action)

        def work(role: str, on_item: Callable[[Item], None]) -> None:
            trade_registers(role)
            each(on_item)

        def compute() -> None:
            trade_registers("computing")
            me = warpgroup if consumers > 1 else jnp.int32(0)
            part, source = Part.of(config, me), tiles
            if config.latent or config.wide:
                columns = nth_slice(part.columns, config.own_columns)
                source = (Latent if config.latent else SomeValues)(source, columns)
            queries = Queries(config, QueryRefs(refs.q, *results), scratch, part)
            if config.tuning.tcgen05:
                memory = TensorMemory(config, scratch, me)
                return each(TensorConsumer(config, refs, source, queries, memory).attend)
            matmul, turns = matmul_type(config, scratch, me), Turns(config, scratch, me)
            relay = Relay(config, scratch, matmul)

            def lead() -> None:
                turns.open()
                each(Consumer(config, refs, source, queries, matmul, turns, relay).attend)

            def follow() -> None:
                relay.free()
                each(functools.partial(relay.follow, source, queries))

            lax.cond(me == 0, lead, follow) if config.relays else lead()

        def help_out() -> None:
            if isinstance(pipeline, Fetching):
                return work(
                    "loading", functools.partial(pipeline.load, helper=warpgroup - consumers)
                )
            assert isinstance(pipeline, TmaPipeline)
            if config.kv_dtype is None:
                return work("loading", pipeline.load)
            lax.cond(
                warpgroup == consumers,
                lambda: work("loading", pipeline.load),
                lambda: work("converting", widening.convert),
            )

        def multiply() -> None:
            trade_registers("issuing")

            @plgpu.warp_map
            def own_consumer(warp: jax.Array) -> None:
                me = warp if consumers > 1 else jnp.int32(0)
                shared = tiles, scratch["q"].at[me], TensorMemory(config, scratch, me)
                pl.when(warp < consumers)(lambda: each(functools.partial(issue, *shared)))

        if config.tuning.tcgen05:
            others = functools.partial(
                lax.cond, warpgroup < config.warpgroups - 1, help_out, multiply
            )
            lax.cond(warpgroup < consumers, compute, others)
        elif target.has_tma:
            lax.cond(warpgroup < consumers, compute, help_out)
        else:
            compute()

    if registers:
        check_registers(consumers, *registers)
    own: list[Any] = [TensorMemory] if config.tuning.tcgen05 else [matmul_type, Turns, Relay]
    pieces = pipeline_type, Widening, Queries, *own
    return run_kernel(
        body,
        operands,
        outputs,
        name="paged_decode" if config.split else "paged_prefill",
        target=target,
        blocks=len(operands.runs) * config.blocks_per_worker,
        warpgroups=config.warpgroups,
        scratch={k: v for piece in pieces for k, v in piece.scratch_types(config).items()},
    )

"""The attention kernel: a block's warpgroups, and what each of them does.

With TMA, one or two warpgroups compute, one loads pages, and for 8-bit pages one more converts
them. Without, a single warpgroup does it all.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import ptxas
from pallas_kernels.config import Config
from pallas_kernels.paged._consumer import Consumer, Turns
from pallas_kernels.paged._matmul import Matmul, Mma, Wgmma
from pallas_kernels.paged._operands import Operands
from pallas_kernels.paged._pipeline import AsyncCopyPipeline, Latent, Source, TmaPipeline
from pallas_kernels.paged._queries import InPlaceQueries, QueryRefs, SlottedQueries
from pallas_kernels.paged._rules import check_registers, nth_slice
from pallas_kernels.paged._tiles import Ref
from pallas_kernels.paged._widening import Widening
from pallas_kernels.paged._work import Item, Part, for_each_item
from pallas_kernels.target import on_a_card


def launch(config: Config, operands: Operands, out_type: Any) -> tuple[jax.Array, jax.Array]:
    """Runs the kernel with one worker for each of `operands.runs`."""
    target, consumers, registers = config.target, config.tuning.consumers, config.registers
    pipeline_type = TmaPipeline if target.has_tma else AsyncCopyPipeline
    queries_type = InPlaceQueries if config.in_place else SlottedQueries
    matmul_type: type[Matmul] = Wgmma if target.has_wgmma else Mma
    arrays, structure = jax.tree.flatten(operands)
    if on_a_card():
        ptxas.warn_if_it_miscompiles()

    def body(*flat: Ref, **scratch: Any) -> None:
        refs, (out, lse) = jax.tree.unflatten(structure, flat[:-2]), flat[-2:]
        pipeline = pipeline_type(config, refs.pages, scratch)
        widening = Widening(config, pipeline, scratch)
        warpgroup = lax.axis_index("warpgroup")

        def work(role: str, set_up: Callable[[], Callable[[Item], None]]) -> None:
            if registers:
                action: Any = "increase" if role == "computing" else "decrease"
                plgpu.set_max_registers(getattr(registers, role), action=action)
            for_each_item(config, refs.tiles, refs.runs, set_up())

        def consumer() -> Callable[[Item], None]:
            me = warpgroup if consumers > 1 else jnp.int32(0)
            part, turns = Part.of(config, me), Turns(config, scratch, me)
            source: Source = pipeline if config.kv_dtype is None else widening
            if config.latent:
                source = Latent(source, nth_slice(part.columns, config.own_columns))
            queries = queries_type(config, QueryRefs(refs.q, out, lse), scratch, part)
            turns.open()
            return Consumer(
                config, refs, source, queries, matmul_type(config, scratch, me), turns
            ).attend

        def help_out() -> None:
            assert isinstance(pipeline, TmaPipeline)
            if config.kv_dtype is None:
                return work("loading", lambda: pipeline.load)
            lax.cond(
                warpgroup == consumers,
                lambda: work("loading", lambda: pipeline.load),
                lambda: work("converting", lambda: widening.convert),
            )

        if target.has_tma:
            lax.cond(warpgroup < consumers, lambda: work("computing", consumer), help_out)
        else:
            work("computing", consumer)

    if registers:
        check_registers(consumers, *registers)
    pieces = pipeline_type, Widening, queries_type, matmul_type, Turns
    return plgpu.kernel(
        body,
        out_type=out_type,
        scratch_types={k: v for piece in pieces for k, v in piece.scratch_types(config).items()},
        grid=(len(operands.runs) * config.blocks_per_worker,),
        grid_names=("block",),
        num_threads=config.warpgroups,
        thread_name="warpgroup",
        kernel_name="paged_decode" if config.split else "paged_prefill",
        compiler_params=plgpu.CompilerParams(
            approx_math=True,
            lowering_semantics=plgpu.LoweringSemantics.Lane,
            reduction_scratch_bytes=0,
        ),
    )(*arrays)

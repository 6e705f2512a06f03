"""The kernel for a causal convolution's decode steps and drafts. A thread has two channels."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.common._inline import gather, scatter
from pallas_kernels.common._launch import run_kernel
from pallas_kernels.common._tiles import THREADS, Ref, div, for_each_index, one_run_each, rem
from pallas_kernels.recurrent._step import Step
from pallas_kernels.recurrent.operands import Convolved
from pallas_kernels.target import Target

RUN = 2


def convolve(target: Target, step: Step, x: Convolved, pool: jax.Array) -> list[jax.Array]:
    """The output and the pool."""
    (tokens, channels), kept, seqs = x.x.shape, pool.shape[2], step.reads.size
    per_seq = -(-channels // (THREADS * RUN))

    def body(inputs: tuple[Step, Convolved], outputs: Sequence[Ref], _: object) -> None:
        (step, x), (out, pool), block = inputs, outputs, lax.axis_index("block")
        (layout, thread, within), seq = one_run_each(RUN), div(block, per_seq)
        run = rem(block, per_seq) * THREADS + thread
        real = run < channels // RUN
        channel = jnp.minimum(run, channels // RUN - 1) * RUN + within
        first, count = step.span(seq)

        def get(ref: Ref, *index: Any, in_runs: bool = True) -> jax.Array:
            return gather(ref, *index, layout=layout, in_runs=in_runs).astype(jnp.float32)

        def put(token: jax.Array, values: jax.Array) -> None:
            values = values.astype(out.dtype)
            scatter(out, (token, channel), values, real, layout=layout, in_runs=True)

        @for_each_index(seq, tokens - step.q_starts[seqs], seqs)
        def padding(i: jax.Array) -> None:
            put(step.q_starts[seqs] + i, jnp.zeros(channel.shape))

        @pl.when((count > 0) & step.runs(seq, pool))
        def sequence() -> None:
            taps = [get(x.weight, jnp.int32(i), channel) for i in range(x.weight.shape[0])]
            bias: Any = 0.0 if x.bias is None else get(x.bias, channel)

            def one_token(token: jax.Array, earlier: list[jax.Array]) -> list[jax.Array]:
                window = [*earlier, get(x.x, token, channel)]
                terms = zip(taps, window[-len(taps) :], strict=True)
                put(token, sum((tap * value for tap, value in terms), bias))

                @pl.when(step.writes[token] >= 0)
                def keep() -> None:
                    for i, value in enumerate(window[1:]):
                        index, new = (
                            (step.slot(token), channel, jnp.int32(i)),
                            value.astype(pool.dtype),
                        )
                        scatter(pool, index, new, real, layout=layout, after_reads=not i)

                return window[1:]

            slot, fresh = step.start(seq)
            stored = (get(pool, slot, channel, jnp.int32(i), in_runs=False) for i in range(kept))
            lax.fori_loop(
                first, first + count, one_token, [jnp.where(fresh, 0.0, s) for s in stored]
            )

    outputs = jax.ShapeDtypeStruct(x.x.shape, x.x.dtype), pool
    launch: Any = {"name": "recurrent_conv", "target": target, "blocks": seqs * per_seq}
    return run_kernel(body, (step, x), outputs, **launch)

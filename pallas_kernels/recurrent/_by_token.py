"""The kernel for decode steps and drafts. It is bound by memory: each state is read once.

A block holds some columns of one head's state in registers. Those of a column are all in one warp,
so its sums need no shared memory, and no warp waits for another.
"""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common._inline import gather, scatter
from pallas_kernels.common._launch import run_kernel
from pallas_kernels.common._tiles import Ref, div, for_each_index, iota, rem
from pallas_kernels.recurrent._step import Step, finish, log_decay
from pallas_kernels.recurrent.operands import Gated
from pallas_kernels.target import Target

_RUN = 4  # Columns of a thread: 16 bytes of float32.


def by_token(
    target: Target, step: Step, x: Gated, pool: jax.Array, *, delta: bool, short: int
) -> list[jax.Array]:
    """The output and the pool, for the sequences of up to `short` new tokens and the padding."""
    (tokens, heads, v_dim), (_, groups, k_dim), seqs = x.v.shape, x.q.shape, step.reads.size
    width = math.gcd(v_dim, 64)
    per_head, shape, rows = v_dim // width, (k_dim, width), 32 * 4 * _RUN // width
    tiling = plgpu.Tiling(((rows, width), (rows, width // 4), (_RUN,)))
    layout = plgpu.Layout.TILED(tiling, warp_dims=(-4,), lane_dims=(-3, -2), vector_dim=-1)

    def body(inputs: tuple[Step, Gated], outputs: Sequence[Ref], _: object) -> None:
        (step, x), (out, pool), block = inputs, outputs, lax.axis_index("block")
        seq, head = div(block, heads * per_head), rem(div(block, per_head), heads)
        left, group = rem(block, per_head) * width, div(head, heads // groups)
        first, count = step.span(seq)

        def columns() -> jax.Array:
            return left + iota((width,), 0, layout.reduce(0))

        def put(token: jax.Array, values: jax.Array) -> None:
            index, own = (token, head, columns()), values.astype(out.dtype)
            scatter(out, index, own, jnp.bool_(True), layout=layout.reduce(0), in_runs=True)

        @for_each_index(seq, tokens - step.q_starts[seqs], seqs)
        def padding(i: jax.Array) -> None:
            put(step.q_starts[seqs] + i, plgpu.layout_cast(jnp.zeros(width), layout.reduce(0)))

        @pl.when((count > 0) & (count <= short) & step.runs(seq, pool))
        def sequence() -> None:
            place = head, iota(shape, 0, layout), left + iota(shape, 1, layout)

            def spread(values: jax.Array, axis: int) -> jax.Array:
                return plgpu.layout_cast(lax.broadcast_in_dim(values, shape, [axis]), layout)

            def by_row(ref: Ref, token: jax.Array) -> jax.Array:
                row = iota((k_dim,), 0, layout.reduce(1))
                own = gather(ref, token, group, row, layout=layout.reduce(1))
                return spread(own.astype(jnp.float32), 0)

            def one_token(token: jax.Array, state: jax.Array) -> jax.Array:
                v = gather(x.v, token, head, columns(), layout=layout.reduce(0), in_runs=True)
                v = v.astype(jnp.float32)
                slot, kept = step.slot(token), step.writes[token] >= 0
                q, k = by_row(x.q, token), by_row(x.k, token)
                state *= jnp.exp(log_decay(x, x.g[token, head], head))
                news = v - (k * state).sum(axis=0) if delta else v
                news *= x.beta[token, head].astype(jnp.float32)
                state += k * spread(news, 1)
                put(token, finish(x, (q * state).sum(axis=0), v, head))

                @pl.when(kept)
                def keep() -> None:
                    index, new = (slot, *place), state.astype(pool.dtype)
                    scatter(pool, index, new, jnp.bool_(True), layout=layout, in_runs=True)

                return state

            slot, fresh = step.start(seq)
            stored = gather(pool, slot, *place, layout=layout, in_runs=True).astype(jnp.float32)
            state = jnp.where(fresh, 0.0, stored)
            if short == 1:  # With no loop, the token's loads need not wait for the state's.
                one_token(first, state)
            else:
                lax.fori_loop(first, first + count, one_token, state)

    outputs = jax.ShapeDtypeStruct(x.v.shape, x.v.dtype), pool
    launch = {"name": "recurrent_decode", "target": target, "blocks": seqs * heads * per_head}
    return run_kernel(body, (step, x), outputs, **launch)  # type: ignore[arg-type]

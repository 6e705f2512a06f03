"""Prefill's second kernel: carries a sequence's state through its chunks, in registers.

A block has some columns of one head's state. With `left = exp(so_far)`, each chunk is:

```py
news = solve @ (beta * (v - left * (k @ S)))  # Mamba-2 has just beta * v
out = left * (q @ S) + mix @ news
S = left[-1] * S + k.T @ (left[-1] / left * news)
```
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.common._inline import gather, scatter
from pallas_kernels.common._launch import run_kernel
from pallas_kernels.common._products import Products
from pallas_kernels.common._tiles import (
    Ref,
    by_row,
    changing_zero,
    div,
    for_each_index,
    iota,
    rem,
    tiled_smem,
)
from pallas_kernels.recurrent._staging import padded, stage
from pallas_kernels.recurrent._step import Step, finish
from pallas_kernels.recurrent._within import Within
from pallas_kernels.recurrent.chunks import CHUNK, Chunks
from pallas_kernels.recurrent.operands import Gated
from pallas_kernels.target import Target

_BLOCKS_PER_SM = 4
Inputs = tuple[Step, Chunks, Gated, Within]


def across(target: Target, inputs: Inputs, outputs: Sequence[jax.Array]) -> list[jax.Array]:
    """Updates `outputs`, the output and the pool, for the sequences that have chunks."""
    _, chunks, x, within = inputs
    (_, heads, v_dim), k_dim, dtype = x.v.shape, x.q.shape[2], x.v.dtype
    width, product = math.gcd(v_dim, 64), Products(target, dtype)
    per_head, shape, layout = v_dim // width, (padded(k_dim), width), product.layout
    blocks = min(chunks.seqs.size * heads * per_head, _BLOCKS_PER_SM * target.sms)

    def body(inputs: Inputs, outputs: Sequence[Ref], smem: dict[str, Any]) -> None:
        (step, chunks, *_), (out, pool) = inputs, outputs

        @for_each_index(lax.axis_index("block"), chunks.seq_count[0] * heads * per_head, blocks)
        def one_item(item: jax.Array) -> None:
            seq, head = chunks.seqs[div(item, heads * per_head)], rem(div(item, per_head), heads)
            left = rem(item, per_head) * width

            def place(zero: jax.Array) -> tuple[jax.Array, tuple[jax.Array, ...]]:
                row, column = zero + iota(shape, 0, layout), left + zero + iota(shape, 1, layout)
                if k_dim == shape[0]:
                    return jnp.bool_(True), (head, row, column)
                return row < k_dim, (head, jnp.minimum(row, k_dim - 1), column)

            def one_chunk(index: jax.Array, state: jax.Array) -> jax.Array:
                first, count = chunks.first[index], chunks.tokens[index]
                # Or the compiler would keep every address in registers, from chunk to chunk.
                zero = changing_zero(count)
                tiles = {name: ref.at[zero] for name, ref in smem.items()}
                state = _chunk(inputs, out, tiles, product, state, first, count, head, left + zero)

                @pl.when(step.writes[first + count - 1] >= 0)
                def keep() -> None:
                    (real, own), new = place(zero), state.astype(pool.dtype)
                    target = step.slot(first + count - 1), *own
                    scatter(pool, target, new, real, layout=layout, in_runs=True)

                return state

            @pl.when(step.runs(seq, pool))
            def sequence() -> None:
                (slot, fresh), (real, own) = step.start(seq), place(changing_zero(seq))
                stored = gather(pool, slot, *own, layout=layout, in_runs=True)
                state = jnp.where(real & ~fresh, stored.astype(jnp.float32), 0.0)
                lax.fori_loop(chunks.starts[seq], chunks.starts[seq + 1], one_chunk, state)

    shapes = {"q": (CHUNK, shape[0]), "k": (CHUNK, shape[0]), "mix": (CHUNK, CHUNK)}
    shapes |= {"state": shape, "news": (CHUNK, width), "lasting": (CHUNK, width)}
    shapes |= {} if within.solve is None else {"solve": (CHUNK, CHUNK)}
    scratch = {name: tiled_smem((1, *own), dtype, width) for name, own in shapes.items()}
    launch: Any = {"name": "recurrent_across", "target": target, "blocks": blocks}
    return run_kernel(body, inputs, outputs, scratch=scratch, **launch)


def _chunk(
    inputs: Inputs,
    out: Ref,
    smem: dict[str, Any],
    product: Products,
    state: jax.Array,
    first: jax.Array,
    count: jax.Array,
    head: jax.Array,
    left: jax.Array,
) -> jax.Array:
    """Writes a chunk's output, in the columns from `left`, and returns the state after it."""
    (_, _, x, within), layout, dtype = inputs, product.layout, out.dtype
    group, shape = div(head, x.v.shape[1] // x.q.shape[1]), (CHUNK, state.shape[1])
    sources = {"q": (x.q, group), "k": (x.k, group), "mix": (within.mix, head)}
    sources |= {} if within.solve is None else {"solve": (within.solve, head)}
    for name, (source, own) in sources.items():
        stage(smem[name], source, first, count, own, swizzled=shape[1])
    smem["state"][...] = state.astype(dtype)

    row, column = iota(shape, 0, layout), left + iota(shape, 1, layout)
    token = first + jnp.minimum(iota((CHUNK,), 0, layout.reduce(1)), count - 1)
    so_far, beta = (
        gather(ref, token, head, layout=layout.reduce(1)) for ref in (within.so_far, x.beta)
    )
    total, kept = within.so_far[first + count - 1, head], by_row(jnp.exp(so_far), row)

    def v() -> jax.Array:
        """It is loaded again for `d`, which spares the registers."""
        own = gather(x.v, by_row(token, row), head, column, layout=layout, in_runs=True)
        return own.astype(jnp.float32)

    news = v()
    if within.solve is not None:
        news -= kept * product(smem["k"], smem["state"])
    news *= by_row(beta.astype(jnp.float32), row)
    if within.solve is not None:
        smem["news"][...] = news.astype(dtype)
        news = product(smem["solve"], smem["news"])
    smem["news"][...] = news.astype(dtype)  # `mix` is zero for the rows past `count`.
    lasts = jnp.where(iota((CHUNK,), 0, layout.reduce(1)) < count, jnp.exp(total - so_far), 0.0)
    smem["lasting"][...] = (news * by_row(lasts, row)).astype(dtype)

    seen = product(smem["mix"], smem["news"], kept * product(smem["q"], smem["state"]))
    values, place = finish(x, seen, v(), head).astype(dtype), (first + row, head, column)
    scatter(out, place, values, row < count, layout=layout, in_runs=True)
    return product(smem["k"], smem["lasting"], state * jnp.exp(total), turn="left")

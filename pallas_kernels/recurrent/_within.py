"""Prefill's first kernel: how the tokens of a chunk act on each other. It needs no state.

So all chunks run at once. With `decay[i, j]` for what is left at token `i` of what `j <= i` added:

```py
mix = decay * (q @ k.T)
solve = inverse(1 + beta[:, None] * decay * tril(k @ k.T, -1))  # for the delta rule
```
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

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
    store_untiled,
    tiled_smem,
)
from pallas_kernels.recurrent._staging import padded, stage
from pallas_kernels.recurrent._step import log_decay
from pallas_kernels.recurrent.chunks import CHUNK, LEAST_LOG_DECAY, Chunks
from pallas_kernels.recurrent.operands import Gated
from pallas_kernels.target import Target

_SQUARE = CHUNK, CHUNK
_BLOCKS_PER_SM = 4
# The inverse's entries are near 1 or below, so it takes float16's three extra bits.
_HALF = jnp.dtype(jnp.float16)


class Within(NamedTuple):
    """Each has a row for each token. Those of tokens in no chunk are not written."""

    so_far: Ref  # float32 [tokens, heads]: the log-decay from the chunk's start to the token
    mix: Ref  # [tokens, heads, CHUNK]
    solve: Ref = None


def within(target: Target, chunks: Chunks, x: Gated, *, delta: bool) -> Within:
    (tokens, heads, _), (_, groups, k_dim), dtype = x.v.shape, x.q.shape, x.v.dtype
    blocks = min(chunks.first.size * heads, _BLOCKS_PER_SM * target.sms)
    product = Products(target, dtype)
    layout = product.layout

    def body(inputs: tuple[Chunks, Gated], outputs: Sequence[Ref], smem: dict[str, Any]) -> None:
        (chunks, x), out = inputs, Within(*outputs)
        items = chunks.starts[chunks.starts.shape[0] - 1] * heads

        @for_each_index(lax.axis_index("block"), items, blocks)
        def one_chunk(item: jax.Array) -> None:
            head, index = rem(item, heads), div(item, heads)
            first, count = chunks.first[index], chunks.tokens[index]
            for name, source in ("q", x.q), ("k", x.k):
                stage(smem[name], source, first, count, div(head, heads // groups))
            # Or the compiler would keep every mask in registers, from one item to the next.
            i, j = iota(_SQUARE, 0, layout) + changing_zero(count), iota(_SQUARE, 1, layout)
            row = iota((CHUNK,), 0, layout.reduce(1))

            def put(ref: Ref, square: jax.Array) -> None:
                place, values = (first + i, head, j), square.astype(dtype)
                scatter(ref, place, values, i < count, layout=layout, in_runs=True)

            g = gather(x.g, first + jnp.minimum(j, count - 1), head, layout=layout)
            g = jnp.maximum(log_decay(x, g, head), LEAST_LOG_DECAY)
            so_far = jnp.where(j <= i, g, 0.0).sum(axis=1)
            scatter(out.so_far, (first + row, head), so_far, row < count, layout=layout.reduce(1))
            store_untiled(smem["so_far"], so_far)
            between = by_row(so_far, i) - gather(smem["so_far"], j, layout=layout)
            decay = jnp.where((j <= i) & (i < count), jnp.exp(between), 0.0)
            put(out.mix, decay * product(smem["q"], smem["k"], turn="right"))
            if delta:
                token = first + jnp.minimum(row, count - 1)
                beta = gather(x.beta, token, head, layout=layout.reduce(1)).astype(jnp.float32)
                overlap = by_row(-beta, i) * decay * product(smem["k"], smem["k"], turn="right")
                put(out.solve, _inverse(overlap, i, j, product, smem))

    scratch = {name: tiled_smem((CHUNK, padded(k_dim)), dtype) for name in "qk"}
    scratch["so_far"] = plgpu.SMEM((CHUNK,), jnp.float32)
    scratch |= {
        name: tiled_smem(_SQUARE, _HALF) for name in ("lower", "inverse", "corner") if delta
    }
    square = jax.ShapeDtypeStruct((tokens, heads, CHUNK), dtype)
    outputs = [jax.ShapeDtypeStruct((tokens, heads), jnp.float32), *[square] * (1 + delta)]
    launch: Any = {"name": "recurrent_within", "target": target, "blocks": blocks}
    return Within(*run_kernel(body, (chunks, x), outputs, scratch=scratch, **launch))


def _inverse(
    lower: jax.Array, i: jax.Array, j: jax.Array, product: Products, smem: dict[str, Any]
) -> jax.Array:
    """The inverse of `1 - tril(lower, -1)`. `i` and `j` are rows and columns.

    Each round doubles the diagonal blocks that are inverted. A power series would take as many
    matmuls, but its terms reach 1e18 when a chunk's keys are alike.
    """

    def corners(square: jax.Array, level: int) -> jax.Array:
        """The part that joins pairs of diagonal blocks of size `2**level`."""
        return jnp.where((i >> level) ^ 1 == j >> level, square, 0.0)

    smem["lower"][...] = lower.astype(_HALF)
    inverse = jnp.where(i == j, 1.0, corners(lower, 0))
    for level in range(1, CHUNK.bit_length() - 1):
        smem["inverse"][...] = inverse.astype(_HALF)
        smem["corner"][...] = corners(product(smem["lower"], smem["inverse"]), level).astype(_HALF)
        inverse = product(smem["inverse"], smem["corner"], inverse)
    return inverse

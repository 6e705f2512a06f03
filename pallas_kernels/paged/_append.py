"""The kernel that writes a step's keys and values into their pages, all in one launch."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.common._inline import gather, scatter
from pallas_kernels.common._launch import run_kernel
from pallas_kernels.common._tiles import THREADS, Ref, div, for_each_index, one_run_each, rem
from pallas_kernels.paged._operands import Paged
from pallas_kernels.target import Target

_BLOCKS_PER_SM = 8


def append(
    target: Target, pages: Paged, new: Sequence[jax.Array], places: jax.Array
) -> list[jax.Array]:
    """`pages.planes`, updated in place with the rows of `new`, each `[tokens, heads, dim]`.

    `places` is int32 `[tokens, 2]`: a token's sequence and position. It is not written if that
    position is negative or past the table, or if its page is not in the pool.
    """
    pool, _, page_size, _ = pages.planes[0].shape
    blocks, width = min(len(places), _BLOCKS_PER_SM * target.sms), pages.table.shape[1]

    def body(inputs: tuple[Paged, Sequence[Ref], Ref], planes: Sequence[Ref], _: object) -> None:
        pages, new, places = inputs

        @for_each_index(lax.axis_index("block"), places.shape[0], blocks)
        def one_token(token: jax.Array) -> None:
            row, position = pages.rows[places[token, 0]], places[token, 1]
            column = div(jnp.maximum(position, 0), page_size)
            page = pages.table[row, jnp.minimum(column, width - 1)] + pages.offset[0]

            @pl.when((position >= 0) & (column < width) & (page >= 0) & (page < pool))
            def write() -> None:
                for plane, rows in zip(planes, new, strict=True):
                    _copy(rows, token, plane, page, rem(position, page_size))

    inputs = pages._replace(planes=(), offset=pages.offset.reshape(1)), tuple(new), places
    return run_kernel(body, inputs, pages.planes, name="paged_append", target=target, blocks=blocks)


def _copy(rows: Ref, token: jax.Array, plane: Ref, page: jax.Array, slot: jax.Array) -> None:
    """Each thread moves up to 16 bytes at a time."""
    _, heads, dim = rows.shape
    length = math.gcd(dim, 16 // rows.dtype.itemsize)
    layout, thread, within = one_run_each(length)
    per_head = dim // length
    for first in range(0, heads * per_head, THREADS):
        run = jnp.minimum(first + thread, heads * per_head - 1)
        head, column = div(run, per_head), rem(run, per_head) * length + within
        values = gather(rows, token, head, column, layout=layout, in_runs=True)
        index, own = (page, head, slot, column), run == first + thread
        scatter(plane, index, values, own, layout=layout, in_runs=True)

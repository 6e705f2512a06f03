"""The kernel that joins the pieces of the segments that a schedule has cut.

A segment's first piece is in the result already, and the later ones are in slots. They are merged
in the order of their keys, with no atomics, and no other row or slot is read.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.common._inline import gather, scatter
from pallas_kernels.common._launch import run_kernel
from pallas_kernels.common._tiles import (
    LOWEST,
    THREADS,
    Ref,
    div,
    for_each_index,
    one_run_each,
    rem,
)
from pallas_kernels.config import Config
from pallas_kernels.merge import Partial
from pallas_kernels.schedule import Joins, cdiv

_RUN = 4  # Columns for each thread.
_BLOCKS_PER_SM = 4
_State = tuple[jax.Array, jax.Array, jax.Array]  # The weighted sum, the peak and the total weight.


class Pieces(NamedTuple):
    """What one attention kernel left to merge: arrays outside this kernel, references inside."""

    joins: Ref  # int32 [slots, fields of `Joins`]
    out: Ref  # [slots, rows, v_dim]
    lse: Ref  # [slots, rows]


def merge(config: Config, every: Sequence[Pieces], result: Partial) -> Partial:
    """Updates `result` in place. A block takes a few whole rows of a segment at a time."""
    height = THREADS // (config.v_dim // _RUN)
    most = max(len(pieces.joins) * cdiv(pieces.lse.shape[1], height) for pieces in every)
    blocks = min(most, _BLOCKS_PER_SM * config.target.sms)

    def visit(pieces: Pieces, result: Sequence[Ref]) -> None:
        parts, table = cdiv(pieces.lse.shape[1], height), pieces.joins
        count = table[0, Joins._fields.index("total")] * parts

        @for_each_index(lax.axis_index("block"), count, blocks)
        def some_rows(index: jax.Array) -> None:
            join = Joins(*(table[div(index, parts), field] for field in range(table.shape[1])))
            first = rem(index, parts) * height
            end = jnp.minimum(first + height, join.rows)
            pl.when(first < end)(lambda: _merge_rows(config, pieces, result, join, first, end))

    def body(every: Sequence[Pieces], result: Sequence[Ref], _: object) -> None:
        for pieces in every:
            visit(pieces, result)

    target = config.target
    out, lse = run_kernel(body, every, result, name="paged_merge", target=target, blocks=blocks)
    return out, lse


def _merge_rows(
    config: Config,
    pieces: Pieces,
    result: Sequence[Ref],
    join: Joins,
    first: jax.Array,
    end: jax.Array,
) -> None:
    (out, lse), (layout, thread, within) = result, one_run_each(_RUN)
    per_row, group = config.v_dim // _RUN, config.group
    row, column = first + div(thread, per_row), rem(thread, per_row) * _RUN + within
    live, row = row < end, jnp.minimum(row, end - 1)
    place = div(join.first_row + row, group), join.head * group + rem(join.first_row + row, group)

    def read(out: Ref, lse: Ref, *index: jax.Array) -> Partial:
        values = gather(out, *index, column, layout=layout, in_runs=True)
        return values.astype(jnp.float32), gather(lse, *index, layout=layout)

    def add(size: int, start: jax.Array, turn: jax.Array, state: _State) -> _State:
        """Reads `size` pieces before it uses any, so that their loads overlap."""
        slots = (start + turn * size + i for i in range(size))
        parts = [read(pieces.out, pieces.lse, slot, row) for slot in slots]
        peak = functools.reduce(jnp.maximum, (own for _, own in parts), state[1])
        decay = jnp.exp(state[1] - peak)
        weighted, total = state[0] * decay, state[2] * decay
        for values, own in parts:
            weight = jnp.exp(own - peak)
            weighted, total = weighted + weight * values, total + weight
        return weighted, peak, total

    values, own = read(out, lse, *place)
    peak = jnp.maximum(own, LOWEST)
    total = jnp.exp(own - peak)
    state, done = (values * total, peak, total), jnp.int32(0)
    for size in 4, 1:
        turns = div(join.pieces - done, size)
        state = lax.fori_loop(0, turns, functools.partial(add, size, join.slot + done), state)
        done += turns * size
    weighted, peak, total = state
    merged = (weighted / jnp.where(total == 0.0, 1.0, total)).astype(out.dtype)
    scatter(out, (*place, column), merged, live, layout=layout, in_runs=True)
    writes = live & (column == 0)
    scatter(lse, place, peak + jnp.log(total), writes, layout=layout, after_reads=True)

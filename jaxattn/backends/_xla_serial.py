"""The `xla` backend's schedule for a CPU: one tile at a time, in the order of the rows.

XLA spreads each gather and product over the cores, so nothing is sorted, split or merged. There is
no plan either: the loop finds its next tile as it goes, which compiles to far fewer kernels.
"""

import jax
import jax.numpy as jnp
from jax import lax

from jaxattn._core.batch import Batch
from jaxattn.backends._base import Problem
from jaxattn.backends._phases import Phases, no_keys, put_rows
from jaxattn.backends._xla_tile import WIDENS_BFLOAT16, Operands, Tiling, attend_tile, rows_of
from pallas_kernels.merge import Partial
from pallas_kernels.schedule import Spans, Tiles, cdiv, tile_at

_QUERIES = 128
_KEYS = 128
_STRIDE_ELEMENTS = 2**20  # Of keys. Much less does not repay waking the other threads.
_MOST_STRIDE_KEYS = 4096  # Or a narrow model's stride would outrun its sequences.
_INVARIANT_QUERIES = 16
_SHORT = 512  # Keys.
_FEW_QUERIES = 8  # Up to here, a tile is bound by memory.


def run(operands: Operands, batch: Batch) -> Partial:
    problem = operands.problem

    def walk(spans: Spans, queries: int, result: Partial) -> Partial:
        tiling = _tiling(problem, queries, columns=operands.pages.table.shape[1])
        ends = jnp.where(spans.tokens > 0, spans.first + spans.tokens, 0)
        last = ends.max()

        def one_tile(state: tuple[jax.Array, Partial]) -> tuple[jax.Array, Partial]:
            row, result = state
            tile = _next_tile(operands, tiling, spans, ends, row)
            new = attend_tile(operands, tiling, tile)
            return tile.first_row + tile.rows, put_rows(result, rows_of(problem, tiling, tile), new)

        return lax.while_loop(lambda state: state[0] < last, one_tile, (jnp.int32(0), result))[1]

    phases = Phases.of(problem, most_short=1)
    out, lse = no_keys(problem)
    result = out.astype(jnp.float32) if WIDENS_BFLOAT16 else out, lse
    if phases.prefill:
        result = walk(phases.prefill_spans(batch), min(_QUERIES, problem.max_q_len), result)
    if phases.short:
        result = walk(phases.decode_spans(batch), 1, result)
    return result[0].astype(problem.dtype), result[1]


def _tiling(problem: Problem, queries: int, *, columns: int) -> Tiling:
    if problem.batch_invariant:  # One shape of product for every row.
        return Tiling(_INVARIANT_QUERIES, cdiv(_KEYS, problem.page_size) * problem.page_size)
    pages = min(cdiv(_KEYS, problem.page_size), columns)
    keys = pages * problem.page_size
    # With few queries a step is so brief that starting its kernels is much of its cost, so strides
    # are long. With many, more than two steps at once is no faster.
    wanted = min(cdiv(_STRIDE_ELEMENTS, problem.kv_heads * problem.head_dim), _MOST_STRIDE_KEYS)
    stride = cdiv(wanted, keys)
    if queries > _FEW_QUERIES or problem.skip_softmax:
        stride = 2
    # Strides are a second loop to compile, which short sequences would not repay.
    reach = problem.mask and problem.mask.visibility.reach
    longest = min(columns * problem.page_size, reach or 2**31)
    if problem.mask is None:  # A table of chosen pages is narrow, and nearly full.
        stride = min(stride, cdiv(longest // keys, 3))
    return Tiling(queries, keys, stride if longest >= max(stride * keys, _SHORT) else 0)


def _next_tile(
    operands: Operands, tiling: Tiling, spans: Spans, ends: jax.Array, row: jax.Array
) -> Tiles:
    """The first tile at or after `row`. `ends` is each span's end, or 0 if it is empty."""
    seq = jnp.min(jnp.where(ends > row, spans.seq, ends.size))
    first, count, kv_len = (
        lax.dynamic_index_in_dim(field, seq, keepdims=False, allow_negative_indices=False)
        for field in spans[1:]
    )
    span, offset = Spans(seq, first, count, kv_len), jnp.maximum(row - first, 0)
    return tile_at(span, offset, operands.sight, group=1, rows=tiling.queries, keys=tiling.keys)

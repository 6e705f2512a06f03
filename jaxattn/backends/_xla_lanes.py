"""The `xla` backend's schedule for a GPU: tiles run side by side, in lanes.

One tile is too little to fill a GPU. Decode has only one per sequence, so its keys are split
evenly among the lanes, and the pieces are merged. Every loop stops at the live count.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxattn._core.batch import Batch
from jaxattn.backends._base import Problem
from jaxattn.backends._phases import Phases, no_keys, put_rows
from jaxattn.backends._xla_tile import Operands, Tiling, attend_tile, rows_of
from pallas_kernels import schedule
from pallas_kernels.merge import Partial, find_splits, merge_splits, sink_share
from pallas_kernels.schedule import Tiles, cdiv

_PREFILL_LANES = 4
_DECODE_LANES = 64
_INVARIANT_QUERIES = 64


def plan(problem: Problem, batch: Batch) -> dict[str, Any]:
    def tiles_of(spans: schedule.Spans, tiling: Tiling, bound: int) -> Tiles:
        sizes = {"rows": tiling.queries, "keys": tiling.keys, "bound": bound}
        return schedule.query_tiles(spans, problem.rule_or_sight(batch), group=1, **sizes)

    phases = Phases.of(problem, most_short=1)
    work: dict[str, Any] = {}
    if phases.prefill:
        tiling = _tiling(problem, decode=False)
        bound = problem.tokens // tiling.queries + phases.decode_seqs
        bound = max(bound, _PREFILL_LANES * problem.batch_invariant)  # Always the same product.
        tiles = tiles_of(phases.prefill_spans(batch), tiling, bound)
        work["prefill"] = _longest_first(tiles)[0]
    if phases.short:
        tiling = _tiling(problem, decode=True)
        tiles = tiles_of(phases.decode_spans(batch), tiling, phases.decode_seqs)
        runs = schedule.split_evenly(tiles, kv_heads=1, workers=_DECODE_LANES)
        rows = phases.decode_rows(batch, problem.tokens)
        splits = find_splits(runs, segments=len(rows), kv_heads=1)
        work["decode"] = *_longest_first(_pieces(tiles, runs)), splits, rows
    return work


def run(operands: Operands, work: dict[str, Any]) -> Partial:
    problem, sinks = operands.problem, operands.scoring.sinks
    result = no_keys(problem)
    if "prefill" in work:
        tiling, items = _tiling(problem, decode=False), work["prefill"]
        rows = jax.vmap(functools.partial(rows_of, problem, tiling))(items)
        attend = functools.partial(attend_tile, operands, tiling)
        result = _for_each_item(attend, items, rows, result, _PREFILL_LANES)
    if "decode" in work:
        tiling, (items, slots, splits, rows) = _tiling(problem, decode=True), work["decode"]
        shape = slots.size, problem.heads
        pieces = jnp.zeros((*shape, problem.v_dim), "float32"), jnp.zeros(shape, "float32")
        no_sinks = operands._replace(scoring=operands.scoring._replace(sinks=None))
        attend = functools.partial(attend_tile, no_sinks, tiling)
        pieces = _for_each_item(attend, items, slots[:, None], pieces, _DECODE_LANES)
        out, lse = merge_splits(*pieces, splits)
        out = out if sinks is None else out * sink_share(lse, sinks)
        result = put_rows(result, rows, (out, lse))
    return result


def _tiling(problem: Problem, *, decode: bool) -> Tiling:
    queries, keys = (1, 512) if decode else (256, 1024)
    pages = cdiv(keys, problem.page_size)
    queries = _INVARIANT_QUERIES if problem.batch_invariant else min(queries, problem.max_q_len)
    return Tiling(queries, pages * problem.page_size)


def _pieces(tiles: Tiles, runs: schedule.Runs) -> Tiles:
    """The runs as one item per slot of `merge_splits`."""
    continues = runs.skip > 0
    cut_at = jnp.where(continues, runs.skip, jnp.iinfo(jnp.int32).max)
    firsts = tiles._replace(steps=tiles.steps.at[runs.first_segment].min(cut_at))
    rest = jax.tree.map(lambda field: field[runs.first_segment], tiles)
    steps = jnp.where(runs.segments == 1, runs.stop, rest.steps) - runs.skip
    steps = jnp.where(continues, steps, 0)
    rest = rest._replace(first_step=rest.first_step + runs.skip, steps=steps)
    return jax.tree.map(lambda a, b: jnp.concatenate([a, b]), firsts, rest)


def _longest_first(items: Tiles) -> tuple[Tiles, jax.Array]:
    """Sorts, so that items side by side are about equally long. Also returns the order."""
    order = jnp.argsort(-items.steps)
    return jax.tree.map(lambda field: field[order], items), order


def _for_each_item(
    attend: Callable[[Tiles], Partial], items: Tiles, rows: jax.Array, result: Partial, lanes: int
) -> Partial:
    """Writes each live item's result to its `rows`."""
    lanes = min(lanes, len(rows))

    def some(i: jax.Array, result: Partial) -> Partial:
        # The last slice slides back to fit, and repeats some items.
        own, own_rows = jax.tree.map(
            lambda x: lax.dynamic_slice_in_dim(x, i * lanes, lanes), (items, rows)
        )
        return put_rows(result, own_rows, jax.vmap(attend)(own))

    return lax.fori_loop(0, (jnp.sum(items.steps > 0) + lanes - 1) // lanes, some, result)

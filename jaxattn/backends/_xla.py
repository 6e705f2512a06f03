"""Blockwise attention with an online softmax, in plain JAX, for any device.

A work item is a tile of one sequence's queries and a range of its keys. Items run `lanes` at a
time, and every loop stops at the live count, so cost follows the tokens present.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxattn._batch import Batch, Pages
from jaxattn.backends._base import Backend, Problem
from jaxattn.backends._phases import Phases, no_keys, put_rows
from pallas_kernels import schedule
from pallas_kernels.merge import Partial, merge_splits
from pallas_kernels.schedule import Tiles, cdiv


class Tiling(NamedTuple):
    queries: int  # Tokens in a tile.
    keys: int  # Keys in a step: whole pages.
    lanes: int  # Items that run side by side.


def _tiling(problem: Problem, *, decode: bool) -> Tiling:
    if problem.gpu is None:
        queries, keys, lanes = (1, 128, 1) if decode else (128, 128, 1)
    else:
        queries, keys, lanes = (1, 512, 64) if decode else (256, 1024, 4)
    pages = cdiv(keys, problem.page_size)
    return Tiling(min(queries, problem.tokens), pages * problem.page_size, lanes)


class XlaBackend(Backend):
    def plan(self, problem: Problem, batch: Batch) -> dict[str, Any]:
        phases = Phases.of(problem, most_short=1)
        plan: dict[str, Any] = {}
        if phases.prefill:
            tiling = _tiling(problem, decode=False)
            bound = problem.tokens // tiling.queries + phases.decode_seqs
            tiles = _tiles(problem, phases.prefill_spans(batch), tiling, bound)
            plan["prefill"] = _longest_first(tiles)[0]
        if phases.short:
            tiling = _tiling(problem, decode=True)
            tiles = _tiles(problem, phases.decode_spans(batch), tiling, phases.decode_seqs)
            runs = schedule.split_evenly(tiles, kv_heads=1, workers=tiling.lanes)
            rows = phases.decode_rows(batch, problem.tokens)
            plan["decode"] = *_longest_first(_pieces(tiles, runs)), runs, rows
        return plan

    def run(
        self,
        problem: Problem,
        plan: dict[str, Any],
        batch: Batch,
        q: jax.Array,
        pages: Pages,
        scale: float | jax.Array,
    ) -> tuple[jax.Array, jax.Array]:
        def attend(tiling: Tiling) -> Callable[[Tiles], Partial]:
            return lambda item: _attend_item(problem, tiling, item, q, pages, scale)

        result = no_keys(problem)
        if "prefill" in plan:
            tiling, items = _tiling(problem, decode=False), plan["prefill"]
            token = jnp.arange(tiling.queries)[None]
            rows = items.first_row[:, None] + token
            rows = jnp.where(token < items.rows[:, None], rows, problem.tokens)
            result = _for_each_item(attend(tiling), items, rows, result, tiling.lanes)
        if "decode" in plan:
            tiling, (items, slots, runs, rows) = _tiling(problem, decode=True), plan["decode"]
            shape = slots.size, problem.heads
            pieces = jnp.zeros((*shape, problem.v_dim), "float32"), jnp.zeros(shape, "float32")
            pieces = _for_each_item(attend(tiling), items, slots[:, None], pieces, tiling.lanes)
            result = put_rows(result, rows[:, 0], merge_splits(*pieces, runs, kv_heads=1))
        return result


def _tiles(problem: Problem, spans: schedule.Spans, tiling: Tiling, bound: int) -> Tiles:
    return schedule.query_tiles(
        spans, problem.mask.visibility, group=1, rows=tiling.queries, keys=tiling.keys, bound=bound
    )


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
        if lanes == 1:
            return put_rows(result, own_rows[0], attend(jax.tree.map(lambda x: x[0], own)))
        return put_rows(result, own_rows, jax.vmap(attend)(own))

    return lax.fori_loop(0, (jnp.sum(items.steps > 0) + lanes - 1) // lanes, some, result)


def _attend_item(
    problem: Problem,
    tiling: Tiling,
    item: Tiles,
    q: jax.Array,
    pages: Pages,
    scale: float | jax.Array,
) -> Partial:
    """float32 `[queries, heads, v_dim]` and `[queries, heads]`."""
    kv_heads, group = problem.kv_heads, problem.group
    token = item.first_row + jnp.arange(tiling.queries, dtype=jnp.int32)
    queries = q.at[token].get(mode="clip").reshape(tiling.queries, kv_heads, group, -1)
    queries = queries.swapaxes(0, 1).reshape(kv_heads, tiling.queries * group, -1)
    position = jnp.minimum(jnp.repeat(token, group) + item.shift, item.kv_len - 1)
    start, stop = problem.mask.visibility.keys(position[None, :, None], item.kv_len)
    columns = jnp.arange(tiling.keys // problem.page_size, dtype=jnp.int32)

    def product(spec: str, a: jax.Array, b: jax.Array) -> jax.Array:
        precision = "highest" if a.dtype == jnp.float32 else None
        return jnp.einsum(spec, a, b, precision=precision, preferred_element_type=jnp.float32)

    def step(i: jax.Array, state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        acc, peak, total = state
        ids = pages.ids(item.seq, i * columns.size + columns)
        k, v = (
            plane.at[ids].get(mode="clip").swapaxes(0, 1).reshape(kv_heads, tiling.keys, -1)
            for plane in (pages.k, pages.v)
        )
        key = i * tiling.keys + jnp.arange(tiling.keys, dtype=jnp.int32)
        visible = (key[None, None] >= start) & (key[None, None] < stop)
        scores = jnp.where(visible, scale * product("hqd,hkd->hqk", queries, k), -jnp.inf)
        new_peak = jnp.maximum(peak, scores.max(axis=2, keepdims=True))
        weights, decay = jnp.exp(scores - new_peak), jnp.exp(peak - new_peak)
        # A weight of 0 does not hide a NaN in an unused slot.
        v = jnp.where(((key >= item.live_start) & (key < item.kv_len))[None, :, None], v, 0)
        acc = acc * decay + product("hqk,hkd->hqd", weights.astype(v.dtype), v)
        return acc, new_peak, total * decay + weights.sum(axis=2, keepdims=True)

    zero = jnp.zeros((*queries.shape[:2], 1), jnp.float32)
    acc = jnp.zeros((*queries.shape[:2], problem.v_dim), jnp.float32)
    state = acc, zero + jnp.finfo(jnp.float32).min, zero
    acc, peak, total = lax.fori_loop(item.first_step, item.first_step + item.steps, step, state)

    def by_token(x: jax.Array) -> jax.Array:
        x = x.reshape(kv_heads, tiling.queries, group, -1).swapaxes(0, 1)
        return x.reshape(tiling.queries, problem.heads, -1)

    out = jnp.where(total == 0, 0.0, acc / total)
    return by_token(out), by_token(peak + jnp.log(total))[..., 0]

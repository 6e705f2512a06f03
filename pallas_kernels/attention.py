"""Paged attention on a GPU: `plan` a step once, then `attend` for each layer."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels import schedule
from pallas_kernels.config import ROWS, Config
from pallas_kernels.merge import Splits, find_splits, merge_splits, sink_share, take
from pallas_kernels.paged._kernel import launch
from pallas_kernels.paged._operands import Operands, Paged
from pallas_kernels.schedule import Spans, Tiles, cdiv
from pallas_kernels.scoring import Scoring
from pallas_kernels.sight import Sight, Visibility

# Keys and values that workers running side by side can expect to find in L2.
_L2_BYTES = 16 * 2**20


class Plan(NamedTuple):
    tiles: jax.Array  # int32 [tiles, fields of `Tiles`]
    runs: jax.Array  # int32 [workers, fields of `Runs`]
    places: jax.Array  # int32 [wanted tokens, heads]: a row among all the slots' rows, or -1
    splits: Splits | None


def plan(
    config: Config, spans: Spans, sight: Visibility | Sight, wanted: jax.Array, *, tokens: int
) -> Plan:
    """Schedules `spans`, which are in order and do not overlap, in a batch of `tokens` rows.

    `attend` will return the `wanted` tokens; those in no span get 0 and -inf. With
    `config.in_place` it returns every token instead, and leaves the output of those in no span
    unwritten.
    """
    group, rows = config.group, config.tile_rows
    seqs = min(spans.first.size, tokens)
    bound = tokens * group // rows + seqs
    if config.split:
        bound = min(bound, seqs * cdiv(config.max_q_len * group, rows))
    tiles = schedule.query_tiles(
        spans, sight, group=group, rows=rows, keys=config.tuning.keys, bound=bound
    )
    splits = None
    if config.split:
        workers = config.target.sms * config.tuning.blocks_per_sm
        workers = max(workers // config.blocks_per_worker, 1)
        runs = schedule.split_evenly(tiles, kv_heads=config.kv_heads, workers=workers)
        splits = find_splits(runs, segments=bound * config.kv_heads, kv_heads=config.kv_heads)
    else:
        together = _heads_together(config, spans)
        runs = schedule.longest_first(tiles, kv_heads=config.kv_heads, heads_together=together)
    places = _places(config, tiles, wanted)
    return Plan(jnp.stack(tiles, axis=1), jnp.stack(runs, axis=1), places, splits)


def attend(
    config: Config,
    plan: Plan,
    q: jax.Array,
    pages: Paged,
    scoring: Scoring,
    sight: Sight | None = None,
) -> tuple[jax.Array, jax.Array]:
    """The planned tokens' output `[tokens, heads, v_dim]` and log-sum-exp `[tokens, heads]`.

    Sinks take their share of the output, but are left out of the log-sum-exp.
    """
    if reason := config.refusal():
        raise ValueError(f"The kernel cannot run this: {reason}.")
    scale = scoring.scale
    if not isinstance(scale, float) or scale < 1e-30:
        # The kernel takes each row's maximum before it scales, so the scale must be positive.
        q, scale = q * jnp.sign(scale).astype(q.dtype), jnp.maximum(jnp.abs(scale), 1e-30)

    kv_heads = config.kv_heads
    slots = len(plan.tiles) * kv_heads + (len(plan.runs) if config.split else 0)
    lse_type = jax.ShapeDtypeStruct((slots, config.row_parts, ROWS), jnp.float32)
    if config.in_place:
        out_type = jax.ShapeDtypeStruct(q.shape, q.dtype)
    else:
        pieces = config.column_parts, config.own_columns // config.stored_columns
        shape = slots, config.row_parts, *pieces, config.stored_rows, config.stored_columns
        out_type = jax.ShapeDtypeStruct(shape, jnp.float32 if config.split else q.dtype)
        q = q.reshape(len(q), kv_heads, config.group, -1).swapaxes(0, 1)
        q = jnp.pad(
            q.reshape(kv_heads, -1, config.head_dim), ((0, 0), (0, config.tile_rows), (0, 0))
        )

    planes = tuple(lax.bitcast_convert_type(x, config.stored_dtype) for x in pages.planes)
    operands = Operands(
        q=q,
        pages=pages._replace(planes=planes, offset=pages.offset.reshape(1)),
        scale=_in_base_2(jnp.full(1, scale, jnp.float32)),
        tiles=plan.tiles,
        runs=plan.runs,
        sight=sight,
        bias=scoring.bias and _in_base_2(scoring.bias.values),
        bias_rows=scoring.bias and scoring.bias.rows,
        sinks=None if config.split else _in_base_2(scoring.sinks),
        skip_below=_in_base_2(scoring.skip_below),
    )
    out, lse = launch(config, operands, (out_type, lse_type))

    lse = lse[..., : config.stored_rows].reshape(slots, -1)
    if not config.in_place:
        out = jnp.moveaxis(out, 4, 2).reshape(slots, -1, config.v_dim)
        if plan.splits is not None:
            out, lse = merge_splits(out, lse, plan.splits)
        out = take(out.reshape(-1, config.v_dim), plan.places, 0.0)
    lse = take(lse.ravel(), plan.places, -jnp.inf)
    if config.split and scoring.sinks is not None:  # A sink counts once, and not in every piece.
        out *= sink_share(lse, scoring.sinks)
    return out.astype(config.dtype), lse


def _in_base_2(logits: jax.Array | None) -> jax.Array | None:
    """The lowest float32, with which many write a mask, stays finite, as it does elsewhere."""
    if logits is None:
        return None
    return jnp.where(logits == -jnp.inf, logits, jnp.maximum(logits, -2e38)) * math.log2(math.e)


def _heads_together(config: Config, spans: Spans) -> jax.Array:
    """The largest divisor of `kv_heads` for which that many heads' keys and values fit in L2."""
    seen = spans.kv_len
    if reach := config.visibility and config.visibility.reach:
        seen = jnp.minimum(seen, spans.tokens + reach)
    keys = jnp.sum(jnp.where(spans.tokens > 0, seen, 0), dtype=jnp.float32)
    fit = _L2_BYTES / (sum(config.plane_dims) * config.stored_dtype.itemsize)
    divisors = jnp.array([n for n in range(1, config.kv_heads + 1) if config.kv_heads % n == 0])
    return jnp.max(jnp.where(divisors.astype(jnp.float32) * keys <= fit, divisors, 1)).astype(
        "int32"
    )


def _places(config: Config, tiles: Tiles, wanted: jax.Array) -> jax.Array:
    group = config.group
    row = wanted[:, None, None] * group + jnp.arange(group, dtype=jnp.int32)[None, None]
    ends = jnp.where(tiles.rows > 0, tiles.first_row + tiles.rows, jnp.iinfo(jnp.int32).max)
    tile = jnp.minimum(schedule.bucket_of(ends, row), ends.size - 1)
    offset = row - tiles.first_row[tile]
    part, within = jnp.divmod(offset, config.consumer_rows)
    if config.in_place:
        within = within % group * (ROWS // group) + within // group
    segment = tile * config.kv_heads + jnp.arange(config.kv_heads, dtype=jnp.int32)[None, :, None]
    place = (segment * config.row_parts + part) * config.stored_rows + within
    found = (offset >= 0) & (offset < tiles.rows[tile])
    return jnp.where(found, place, -1).reshape(wanted.size, -1)

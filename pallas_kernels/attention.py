"""Paged attention on a GPU: `plan` a step once, then `append` and `attend` for each layer."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels import schedule
from pallas_kernels.common._launch import Output
from pallas_kernels.common._scores import for_kernel, in_base_2
from pallas_kernels.config import Config
from pallas_kernels.merge import Partial
from pallas_kernels.paged._append import append
from pallas_kernels.paged._choosing import MOST_GROUP, choose_pages
from pallas_kernels.paged._kernel import launch
from pallas_kernels.paged._merging import Pieces, merge
from pallas_kernels.paged._operands import Operands, Paged
from pallas_kernels.schedule import Spans
from pallas_kernels.scoring import Scoring
from pallas_kernels.sight import Sight, Visibility

__all__ = ["MOST_GROUP", "Paged", "Plan", "append", "attend", "choose_pages", "plan"]

# Keys and values that workers running side by side can expect to find in L2.
_L2_BYTES = 16 * 2**20


class Plan(NamedTuple):
    tiles: jax.Array  # int32 [tiles, fields of `Tiles`]
    runs: jax.Array  # int32 [workers, fields of `Runs`]
    joins: jax.Array | None  # int32 [slots, fields of `Joins`], if segments may be cut


def plan(config: Config, spans: Spans, sight: Visibility | Sight, *, tokens: int) -> Plan:
    """Schedules `spans`, which are in order and do not overlap, in a batch of `tokens` rows."""
    group, rows, heads = config.group, config.tile_rows, config.kv_heads
    bound = tokens * group // rows + min(spans.first.size, tokens)
    tiles = schedule.query_tiles(
        spans, sight, group=group, rows=rows, keys=config.tuning.keys, bound=bound
    )
    if config.split:
        runs = schedule.split_evenly(tiles, kv_heads=heads, workers=config.slots)
    else:
        together = _heads_together(config, spans)
        runs = schedule.longest_first(
            tiles, kv_heads=heads, heads_together=together, slots=config.slots
        )
    joins = None
    if config.slots:
        joins = jnp.stack(schedule.joins(tiles, runs, kv_heads=heads, slots=config.slots), axis=1)
    return Plan(jnp.stack(tiles, axis=1), jnp.stack(runs, axis=1), joins)


def attend(
    phases: Sequence[tuple[Config, Plan]],
    q: jax.Array,
    pages: Paged,
    scoring: Scoring,
    sight: Sight | None = None,
    listed: tuple[jax.Array, jax.Array] | None = None,
) -> Partial:
    """The output `[tokens, heads, v_dim]` and the log-sum-exp `[tokens, heads]`, sinks included.

    It is one launch for each phase and one to merge, which all write into the same result. A token
    that no phase has planned is left unwritten. Only the last phase reads `pages.chosen`. One that
    is `indexed` reads `listed`: each token's row of the table, and its keys.
    """
    config, scale = phases[0][0], scoring.scale
    if not isinstance(scale, float) or scale < 1e-30:
        # The kernel takes each row's maximum before it scales, so the scale must be positive.
        q, scale = q * jnp.sign(scale).astype(q.dtype), jnp.maximum(jnp.abs(scale), 1e-30)
    planes = tuple(lax.bitcast_convert_type(x, config.stored_dtype) for x in pages.planes)
    operands = Operands(
        q=q,
        pages=pages._replace(planes=planes, offset=pages.offset.reshape(1)),
        scale=in_base_2(jnp.full(1, scale, jnp.float32)),
        tiles=None,
        runs=None,
        sight=sight,
        bias=for_kernel(scoring.bias),
        sinks=scoring.sinks,
        skip_below=in_base_2(scoring.skip_below),
    )

    outputs: Sequence[Output] = _types(q.shape[:2], config.v_dim, q.dtype)
    pieces = []
    for config, (tiles, runs, joins) in phases:
        if reason := config.refusal():
            raise ValueError(f"The kernel cannot run this: {reason}.")
        slots = _types((config.slots, config.slot_rows), config.v_dim, config.slot_dtype)
        outputs = [*outputs, *slots] if config.slots else outputs
        own = operands.pages if config is phases[-1][0] else operands.pages._replace(chosen=None)
        if config.indexed:
            assert listed is not None
            own = own._replace(rows=listed[0], listed=listed[1])
        seen = None if config.visibility else sight
        out, lse, *left = launch(
            config, operands._replace(pages=own, tiles=tiles, runs=runs, sight=seen), outputs
        )
        outputs = out, lse
        pieces += [Pieces(joins, *left)] if left else []
    return merge(config, pieces, (out, lse)) if pieces else (out, lse)


def _types(rows: tuple[int, ...], dim: int, dtype: jax.typing.DTypeLike) -> list[Output]:
    """Of an output and its log-sum-exp."""
    return [jax.ShapeDtypeStruct((*rows, dim), dtype), jax.ShapeDtypeStruct(rows, jnp.float32)]


def _heads_together(config: Config, spans: Spans) -> jax.Array:
    """The largest divisor of `kv_heads` for which that many heads' keys and values fit in L2."""
    seen = spans.kv_len
    if reach := config.visibility and config.visibility.reach:
        seen = jnp.minimum(seen, spans.tokens + reach)
    keys = jnp.sum(jnp.where(spans.tokens > 0, seen, 0), dtype=jnp.float32)
    fit = _L2_BYTES / (sum(config.plane_dims) * config.stored_dtype.itemsize) * (1 + config.fp4)
    heads = config.kv_heads
    divisors = jnp.array([n for n in range(1, heads + 1) if heads % n == 0], jnp.int32)
    return jnp.max(jnp.where(divisors.astype(jnp.float32) * keys <= fit, divisors, 1))

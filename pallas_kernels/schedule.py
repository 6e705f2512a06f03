"""Cuts a ragged batch into work items. Plain JAX, so it runs inside `jit` on any device.

A *tile* is a run of one sequence's query rows, with the range of keys that they see. A *step* is
one block of those keys. A *segment* is one tile under one KV head. A *worker* takes a run of
consecutive segments, of which the first and the last may be partial. A segment that is *cut* has
*pieces*. The first is written to the result, and each later one to a *slot* of its own.

Every array's size follows from the numbers of tokens, sequences, heads and workers. None depends on
how long the sequences are.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.sight import Sight, Visibility

_SHORTEST_SHARE = 4  # In steps. With less, a piece costs more to start and merge than it saves.


class Spans(NamedTuple):
    """Runs of query tokens: each one's sequence, first token, length, and number of keys."""

    seq: jax.Array
    first: jax.Array
    tokens: jax.Array
    kv_len: jax.Array


class Tiles(NamedTuple):
    """One entry per tile. Live tiles come first; the others have no rows and no steps.

    A token has `group` rows, numbered `token * group + head` through the whole batch.
    """

    seq: jax.Array
    first_row: jax.Array
    rows: jax.Array
    shift: jax.Array  # A token's position minus its index in the batch.
    kv_len: jax.Array
    live_start: jax.Array  # Slots outside `[live_start, live_stop)` may hold anything.
    live_stop: jax.Array
    clear_first: jax.Array  # In the steps `[clear_first, clear_end)`, every row sees every key.
    clear_end: jax.Array
    first_step: jax.Array
    steps: jax.Array  # At least 1 for a live tile, even if it sees no key.


class Runs(NamedTuple):
    """One entry per worker. Segment `tile * kv_heads + head` is that tile under that head."""

    first_segment: jax.Array
    segments: jax.Array
    skip: jax.Array  # Steps of the first segment that earlier workers take.
    stop: jax.Array  # Steps of the last segment up to this worker's end.
    slot: jax.Array  # For its first piece, if `skip` is not 0. A segment's slots are consecutive.


class Joins(NamedTuple):
    """One entry per segment that is cut. The entries after the first `total` mean nothing."""

    first_row: jax.Array
    rows: jax.Array
    head: jax.Array
    slot: jax.Array  # Of its second piece.
    pieces: jax.Array  # After the first.
    total: jax.Array


def cdiv(a: int, b: int) -> int:
    return -(-a // b)


def bucket_of(ends: jax.Array, index: jax.Array) -> jax.Array:
    """For each index, how many of the sorted `ends` it has reached."""
    # Comparing all pairs is one fused operation, where a binary search is a loop of them.
    method = "compare_all" if ends.size * index.size <= 2**22 else "scan_unrolled"
    return jnp.searchsorted(ends, index, side="right", method=method).astype(jnp.int32)


def running_total(x: jax.Array) -> jax.Array:
    return jnp.cumsum(x, dtype=jnp.int32)


def query_tiles(
    spans: Spans, sight: Visibility | Sight, *, group: int, rows: int, keys: int, bound: int
) -> Tiles:
    """Cuts each span into tiles of `rows` rows and steps of `keys` keys; `bound` tiles in all."""
    per_span = (spans.tokens * group + rows - 1) // rows
    ends = running_total(per_span)
    index = jnp.arange(bound, dtype=jnp.int32)
    span = jnp.minimum(bucket_of(ends, index), ends.size - 1)
    offset = (index - (ends - per_span)[span]) * rows
    own = Spans(*(field[span] for field in spans))
    tiles = tile_at(own, offset, sight, group=group, rows=rows, keys=keys)
    return Tiles(*(jnp.where(index < ends[-1], field, 0) for field in tiles))


def tile_at(
    span: Spans, offset: jax.Array, sight: Visibility | Sight, *, group: int, rows: int, keys: int
) -> Tiles:
    """The tile that begins `offset` rows into its span. Takes scalars, or one entry per tile."""
    seq, first, count, kv_len = span
    filled = jnp.clip(count * group - offset, 0, rows)
    top, bottom = offset // group, (offset + filled - 1) // group
    cached = kv_len - count
    if isinstance(sight, Visibility):
        start, clear_stop = sight.keys(cached + top, kv_len)
        clear_start, stop = sight.keys(cached + bottom, kv_len)
        live_start, live_stop = sight.keys(cached, kv_len)[0], kv_len
    else:
        ranges = sight.over(first + top, first + bottom, most=cdiv(rows, group) + 1)
        live_start, live_stop, clear_start, clear_stop = (jnp.minimum(x, kv_len) for x in ranges)
        start, stop = live_start, live_stop
    return Tiles(
        seq=seq,
        first_row=first * group + offset,
        rows=filled,
        shift=cached - first,
        kv_len=kv_len,
        live_start=live_start,
        live_stop=live_stop,
        clear_first=(clear_start + keys - 1) // keys,
        clear_end=clear_stop // keys,
        first_step=start // keys,
        steps=jnp.maximum((stop + keys - 1) // keys - start // keys, 1),
    )


def longest_first(tiles: Tiles, *, kv_heads: int, heads_together: jax.Array, slots: int) -> Runs:
    """One worker for each segment or piece, in the order in which a GPU should start them.

    Long ones go first, so that short ones fill the gaps at the end. Heads go `heads_together` at
    a time (a divisor of `kv_heads`), so that workers running side by side share keys in L2.

    `slots` is how many workers run at once, or 0 to cut nothing. Segments of more than 1.25 even
    shares are laid end to end, and cut after each share. A share that spans two of them is two
    pieces, and the SM that finishes the shortest of the long ones gets the longest short one.
    """
    steps = jnp.repeat(tiles.steps, kv_heads)
    segment, zero = jnp.arange(steps.size, dtype=jnp.int32), jnp.zeros_like(steps)
    runs, sweep = Runs(segment, zero, zero, steps, zero), segment % kv_heads // heads_together
    if slots:
        whole, rest = (x.sum(dtype=jnp.int32) for x in jnp.divmod(steps, slots))  # No overflow.
        share = jnp.maximum(whole + (rest + slots - 1) // slots, _SHORTEST_SHARE)
        long = steps > share + share // 4
        ends = running_total(jnp.where(long, steps, 0))
        starts, slot = ends - steps, jnp.arange(slots, dtype=jnp.int32)
        cut = jnp.minimum(bucket_of(ends, slot * share), steps.size - 1)
        skip = jnp.where(slot * share < ends[-1], slot * share - starts[cut], 0)
        stop = jnp.where(skip > 0, jnp.minimum(skip + share, steps[cut]), 0)
        firsts = runs._replace(stop=jnp.where(long, share - starts % share, steps))
        runs = jax.tree.map(jnp.append, firsts, Runs(cut, 0 * slot, skip, stop, slot))
        sweep = jnp.append(jnp.where(long.any(), 0, sweep), 0 * slot)
    length = runs.stop - runs.skip
    keys = jnp.where(length > 0, sweep, kv_heads), -length
    runs = runs._replace(segments=(length > 0).astype(jnp.int32))
    return Runs(*lax.sort((*keys, *runs), num_keys=2)[2:])


def split_evenly(tiles: Tiles, *, kv_heads: int, workers: int) -> Runs:
    """Lays all steps of all segments end to end, and gives each worker the same number, ±1."""
    steps = jnp.repeat(tiles.steps, kv_heads)
    ends = running_total(steps)
    share, extra = jnp.divmod(ends[-1], workers)
    worker = jnp.arange(workers + 1, dtype=jnp.int32)
    cuts = worker * share + jnp.minimum(worker, extra)
    start, stop = cuts[:-1], cuts[1:]
    busy = start < stop
    first = jnp.minimum(bucket_of(ends, start), ends.size - 1)
    last = bucket_of(ends, stop - 1)
    return Runs(
        first_segment=first,
        segments=jnp.where(busy, last - first + 1, 0),
        skip=jnp.where(busy, start - (ends - steps)[first], 0),
        stop=stop - (ends - steps)[last],
        slot=worker[:-1],
    )


def joins(tiles: Tiles, runs: Runs, *, kv_heads: int, slots: int) -> Joins:
    index = jnp.arange(slots, dtype=jnp.int32)
    fills = (runs.skip > 0)[None] & (runs.slot[None] == index[:, None])
    continued = jnp.where(fills, runs.first_segment[None], -1).max(axis=1)
    second = (continued >= 0) & (continued != jnp.append(jnp.int32(-1), continued[:-1]))
    slot = jnp.minimum(bucket_of(running_total(second), index), slots - 1)
    tile, head = jnp.divmod(continued[slot], kv_heads)
    pieces = (continued[slot][:, None] == continued[None]).sum(axis=1, dtype=jnp.int32)
    total = jnp.full(slots, second.sum(dtype=jnp.int32))
    return Joins(tiles.first_row[tile], tiles.rows[tile], head, slot, pieces, total)

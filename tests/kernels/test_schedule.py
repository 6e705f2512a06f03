"""The schedule covers every visible key exactly once, whatever the lengths."""

import collections
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from bench.offline import DECODE_BATCHES, prefill_balance
from pallas_kernels import schedule
from pallas_kernels.merge import find_splits, merge_splits
from pallas_kernels.sight import Visibility

SEQS = 6


@functools.partial(jax.jit, static_argnums=(2, 3))
def split(counts, kv_lens, kv_heads, workers):
    seq = jnp.arange(len(counts), dtype=np.int32)
    spans, causal = schedule.Spans(seq, seq, counts, kv_lens), Visibility(True)
    tiles = schedule.query_tiles(spans, causal, group=4, rows=64, keys=128, bound=len(counts))
    return tiles, schedule.split_evenly(tiles, kv_heads=kv_heads, workers=workers)


def items(tiles, runs, kv_heads):
    """`(worker, segment, first step, last step + 1)`, as the kernel reads them."""
    steps = np.asarray(tiles.steps)
    for worker, (first, count, skip, stop, _) in enumerate(np.stack(runs, axis=1)):
        for i in range(count):
            end = stop if i == count - 1 else steps[(first + i) // kv_heads]
            yield worker, first + i, skip if i == 0 else 0, end


@pytest.mark.parametrize(("kv_heads", "workers"), [(1, 1), (1, 7), (3, 20), (8, 132)])
def test_split_segments_merge_to_exactly_their_steps(kv_heads, workers):
    """Each step weighs 1 and has its number as its value, so a lost or repeated one shows."""

    @jax.jit
    def merge(out, lse, runs):
        splits = find_splits(runs, segments=SEQS * kv_heads, kv_heads=kv_heads)
        return merge_splits(out, lse, splits)

    rng = np.random.default_rng(0)
    lone = [(np.eye(SEQS, dtype=np.int32)[2], np.full(SEQS, 128 * n)) for n in range(1, 40)]
    mixed = [(rng.integers(0, 2, SEQS), 2 ** rng.uniform(0, 14, SEQS)) for _ in range(30)]
    for counts, kv_lens in lone + mixed:
        tiles, runs = split(np.int32(counts), np.int32(kv_lens), kv_heads, workers)
        out = np.full((SEQS * kv_heads + workers, 1, 1), np.nan, np.float32)
        lse = out[..., 0].copy()
        for worker, segment, begin, end in items(tiles, runs, kv_heads):
            slot = SEQS * kv_heads + worker if begin else segment
            assert np.isnan(lse[slot]) and begin < end
            out[slot], lse[slot] = np.arange(begin, end).mean(), np.log(end - begin)
        steps = np.repeat(-(-np.int32(kv_lens)[counts > 0] // 128), kv_heads)
        out, lse = (np.ravel(x)[: len(steps)] for x in merge(out, lse, runs))
        np.testing.assert_allclose(np.exp(lse), steps, rtol=1e-5)
        np.testing.assert_allclose(out, (steps - 1) / 2, rtol=1e-5)


@pytest.mark.parametrize("kv_lens", DECODE_BATCHES.values(), ids=DECODE_BATCHES)
def test_an_h100_is_evenly_loaded(kv_lens):
    tiles, runs = split(np.ones(len(kv_lens), np.int32), np.int32(kv_lens), 8, 132)
    keys = np.zeros(132)
    for worker, segment, begin, end in items(tiles, runs, 8):
        keys[worker] += min(end * 128, kv_lens[segment // 8]) - begin * 128
    assert keys.sum() == 8 * sum(kv_lens) and keys.max() <= 1.1 * keys.mean()


@pytest.mark.parametrize("together", [1, 2, 4])
def test_prefill_takes_each_segment_once_and_long_ones_first(together):
    tiles, _ = split(np.int32([1, 0, 1, 1]), np.int32([200, 900, 700, 5]), 4, 1)
    runs = schedule.longest_first(tiles, kv_heads=4, heads_together=together, slots=0)
    order = [(segment // 4, segment % 4) for _, segment, _, _ in items(tiles, runs, 4)]
    sweeps = range(0, 4, together)
    assert order == [(t, s + h) for s in sweeps for t in (1, 0, 2) for h in range(together)]


@pytest.mark.parametrize("new", [17, 64, 256, 1000])
def test_a_short_prefill_after_32k_fills_an_h100(new):
    longest, busiest = prefill_balance(new, 32768)
    assert longest <= 1.25 and 1 <= busiest <= 1.25


@pytest.mark.parametrize("decode", [False, True])
@pytest.mark.parametrize(("kv_heads", "slots"), [(1, 1), (1, 7), (3, 20), (8, 132)])
@pytest.mark.exhaustive
def test_the_joins_list_every_later_piece_in_order(decode, kv_heads, slots):
    @jax.jit
    def plan(counts, kv_lens):
        tiles, runs = split(counts, kv_lens, kv_heads, slots)
        if not decode:
            runs = schedule.longest_first(tiles, kv_heads=kv_heads, heads_together=1, slots=slots)
        return tiles, runs, schedule.joins(tiles, runs, kv_heads=kv_heads, slots=slots)

    rng = np.random.default_rng(0)
    for _ in range(60):
        lengths = np.int32(2 ** rng.uniform(0, rng.integers(8, 18), SEQS))
        tiles, runs, joins = jax.device_get(plan(np.int32(rng.integers(0, 2, SEQS)), lengths))
        pieces = collections.defaultdict(list)
        for worker, segment, begin, end in items(tiles, runs, kv_heads):
            pieces[segment].append((begin, end, runs.slot[worker]))
        assert sorted(pieces) == [*range(kv_heads * np.count_nonzero(tiles.steps))]
        wanted = []
        for segment, own in sorted(pieces.items()):
            (begins, ends, where), (tile, head) = (
                np.transpose(sorted(own)),
                divmod(segment, kv_heads),
            )
            assert [*begins, tiles.steps[tile]] == [0, *ends] and (begins < ends).all()
            if len(own) > 1:
                assert (np.diff(where[1:]) == 1).all()
                wanted.append([tiles.first_row[tile], 4, head, where[1], len(own) - 1])
        assert np.transpose(joins[:-1])[: joins.total[0]].tolist() == wanted

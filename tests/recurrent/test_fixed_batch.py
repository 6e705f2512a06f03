"""Recurrent layers in a fixed batch, in traced layers, and with no copy of the pool."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxattn as ja
from tests.recurrent import toy
from tests.recurrent.toy import DIM, HEADS, LAYERS, assert_last, embed, spec_of, text
from tests.support import fill_with_nan, old_xla_copies

SPEC = spec_of(("delta", "attention", "mamba", "custom"), max_seq_len=96, max_seqs=3)
DRAFTS = spec_of(("delta", "mamba"), max_seq_len=96, max_seqs=3, max_rollback=2)


@functools.partial(jax.jit, donate_argnums=0)
def step(cache, lens, valid, x):
    return toy.forward(cache, ja.metadata(cache, lens, valid), x)


class Rows:
    def __init__(self, spec, **placement):
        self.cache = fill_with_nan(ja.KVCache.create(spec, batch=spec.max_seqs, **placement))
        self.spec, self.tokens = spec, [[] for _ in range(spec.max_seqs)]

    def arrays(self, new, width):
        """Even rows are padded on the left."""
        valid = np.zeros((len(new), width), bool)
        for row, tokens in enumerate(new):
            valid[row, :: 1 if row % 2 else -1][: len(tokens)] = True
        x = np.zeros((*valid.shape, HEADS, DIM), np.float32)
        x[valid] = embed([token for tokens in new for token in tokens])
        return np.int32([len(tokens) for tokens in self.tokens]), valid, x

    def run(self, *new, width):
        lens, valid, x = self.arrays(new, width)
        outs, self.cache = step(self.cache, lens, valid, x)
        assert not np.asarray(outs)[0, ~valid].any()
        self.tokens = [old + tokens for old, tokens in zip(self.tokens, new, strict=True)]
        return [np.asarray(outs)[:, row, own] for row, own in enumerate(valid)]

    def feed(self, *new, width):
        for outs, tokens in zip(self.run(*new, width=width), self.tokens, strict=True):
            assert_last(self.spec, outs, tokens)


def test_padded_prompts_then_decode_then_a_new_prompt_in_a_used_row():
    rows = Rows(SPEC)
    rows.feed(text(0, 70), [1], text(1, 3), width=70)
    rows.feed([2], [3], [], width=1)
    rows.tokens[0] = []
    rows.feed(text(2, 2), text(3, 66), [4], width=70)


def test_cached_lens_may_go_back_by_max_rollback():
    rows, rng = Rows(DRAFTS), np.random.default_rng(0)
    rows.feed(text(0, 9), [1], text(1, 3), width=9)
    for turn in range(6):
        rows.feed(*(text(turn + row, 3) for row in range(3)), width=3)
        rows.tokens = [tokens[: len(tokens) - rng.integers(0, 3)] for tokens in rows.tokens]


@pytest.mark.parametrize("jump", [-3, 1])
def test_a_length_with_no_state_is_an_error_or_nan_from_then_on(jump):
    rows = Rows(DRAFTS)
    rows.feed(*[text(0, 9)] * 3, width=9)
    rows.tokens[1] = text(0, 9 + jump)
    lens, valid, x = rows.arrays([[1]] * 3, 3)
    with pytest.raises(ValueError, match=rf"row 1 {9 + jump} tokens.*only at \[0, 7, 8, 9\]"):
        toy.forward(rows.cache, ja.metadata(rows.cache, lens, valid), x)
    for _ in range(2):
        first, second, _ = rows.run([1], [1], [1], width=3)
        assert_last(DRAFTS, first, rows.tokens[0])
        assert np.isnan(second).all()


def test_a_row_past_max_seq_len_gives_nan_and_keeps_its_state():
    rows = Rows(SPEC)
    rows.feed(text(0, 70), [1], [], width=70)
    first, second, _ = rows.run(text(1, 30), [2], [], width=70)
    assert np.isnan(first).all() and not np.isnan(second).any()
    del rows.tokens[0][70:]
    rows.feed([3], [4], [5], width=1)


@pytest.mark.parametrize("kind", ["delta", "mamba", "custom"])
def test_layers_in_a_scan(kind):
    """The last index is an attention layer's."""
    spec = spec_of((kind, "delta", kind, "attention"), max_seq_len=16, max_seqs=1)
    cache, x = fill_with_nan(ja.KVCache.create(spec, batch=1)), embed(text(0, 9))

    @jax.jit
    def run(cache, length, x):
        meta = ja.metadata(cache, length, jnp.ones(x.shape[:2], bool))

        def layer(cache, index):
            return toy.mix(cache, meta, x * (index + 1) / 3, LAYERS[kind], index)[::-1]

        return jax.lax.scan(layer, cache, jnp.array([0, 2, 3]))

    for start in 0, 3, 6:
        cache, outs = run(cache, np.int32([start]), x[None, start : start + 3])
    for out, gain in zip(outs[:2], (1 / 3, 1), strict=True):
        np.testing.assert_allclose(out[0], toy.cold(LAYERS[kind], x * gain)[6:], atol=1e-5)
    assert np.isnan(outs[2]).all()


@old_xla_copies
@pytest.mark.parametrize("shape", ["decode", "prefill", "fixed decode", "fixed prefill"])
def test_no_step_copies_the_pool(shape):
    """Through two layers in a scan. The pool is made large by layers that take no part."""
    spec = spec_of(("delta", "custom") * 512, max_step_tokens=16, max_snapshots=0)
    fixed, prefill = "fixed" in shape, "prefill" in shape
    cache = ja.KVCache.create(spec, batch=4 if fixed else None)
    if fixed:
        meta = ja.metadata(cache, np.zeros(4, np.int32), np.ones((4, 4 if prefill else 1), bool))
    else:
        cache, meta = ja.CacheManager(spec).prepare(cache, {}, pad_to=4, prefill=prefill)

    def run(cache, meta, x):
        def layer(cache, index):
            first, cache = toy.mix(cache, meta, x, LAYERS["delta"], index)
            before = ja.read_state(cache, meta, layer=index + 1)
            cache = ja.write_state(cache, meta, jnp.ones_like(before), layer=index + 1)
            return cache, (first, 2 * before)  # What is written does not need what was read.

        return jax.lax.scan(layer, cache, jnp.array([0, 2]))

    x = jax.ShapeDtypeStruct((*meta.positions.shape, HEADS, DIM), "float32")
    memory = jax.jit(run, donate_argnums=0).lower(cache, meta, x).compile().memory_analysis()
    pools = [own[role] for own in cache.planes for role in own if "lens" not in role]
    assert memory.temp_size_in_bytes < min(pool.nbytes for pool in pools) / 2


def test_a_promise_of_few_tokens_is_not_relied_on():
    spec, x = dataclasses.replace(DRAFTS, max_seqs=1), embed(text(0, 9))

    @jax.jit
    def run(cache, valid):
        meta = ja.metadata(cache, jnp.zeros(1, int), valid)
        return toy.forward(cache, ja.with_options(cache, meta, max_q_len=1), x[None])[0]

    outs = run(ja.KVCache.create(spec, batch=1), np.ones((1, 9), bool))
    assert_last(spec, outs[:, 0], text(0, 9))

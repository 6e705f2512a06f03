"""`CustomMask` and `CustomScore`, beyond the conformance cases."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxattn as ja
from jaxattn.testing import conformance
from pallas_kernels import assume_arch
from pallas_kernels.evaluate import Number, evaluate
from pallas_kernels.functions import Function
from pallas_kernels.program import Program
from tests.attention.functions import ARGS, SCORES
from tests.gradients.dense import assert_close, plain_attention, pull, randoms
from tests.support import EXHAUSTIVE, able_to_run, needs_interpreter

BACKENDS = ["xla", pytest.param("mosaic", marks=EXHAUSTIVE)]


@pytest.mark.parametrize("name", SCORES)
def test_a_kernels_steps_give_what_the_function_gives(name):
    rng, function = np.random.default_rng(0), Function(ARGS, SCORES[name])
    score, place = (
        3 * rng.standard_normal(300, np.float32),
        rng.integers(-9, 40, (4, 300), np.int32),
    )

    @jax.jit
    def both(function):
        inputs = [Number(score * 2, 0.5, gain=1.0), *(Number(jnp.asarray(x)) for x in place)]
        program = Program.of_score(function, with_slope=True)
        got = [x.get() for x in evaluate(program, inputs, lambda table, index: table[index])]
        return got, jax.vmap(jax.value_and_grad(function))(jnp.asarray(score), *place)

    for got, want in zip(*both(function), strict=True):
        np.testing.assert_allclose(np.broadcast_to(got, want.shape), want, rtol=2e-6, atol=2e-5)


def prefix_lm(seq, head, q_pos, k_pos, prefix_lens):
    return (k_pos <= q_pos) | (k_pos < prefix_lens[seq])


def by_log_distance(score, seq, head, q_pos, k_pos, gains):
    """It is NaN, and so is its slope, for the keys that a causal mask hides."""
    return score * gains[head] * jnp.log(2.0 + q_pos - k_pos) / 4


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_prefix_with_more_keys_than_queries(backend):
    """As in `jax.nn`, query `t` has position `t`."""
    *qkv, d_out = randoms("bfloat16", (2, 40, 2, 64), *[(2, 90, 1, 64)] * 2, (2, 40, 2, 64))
    mask = ja.CustomMask(prefix_lm, (lens := np.int32([70, 9]),), causal=False)
    with able_to_run(backend):
        got = pull(
            functools.partial(ja.dot_product_attention, mask=mask, backend=backend), qkv, d_out
        )
    visible = prefix_lm(*np.ogrid[:2, :1, :40, :90], lens)
    assert_close(got, functools.partial(plain_attention, visible=visible), qkv, d_out)


@pytest.mark.parametrize("backend", [*BACKENDS, pytest.param("reference", marks=EXHAUSTIVE)])
def test_a_function_may_be_nan_where_the_mask_hides_it(backend):
    *qkv, d_out = randoms("bfloat16", *[(1, 100, 2, 64)] * 4)
    gains, (q_pos, k_pos) = np.float32([1, 2]), np.ogrid[:100, :100]

    def ours(q, k, v, gains):
        bias = ja.CustomScore(by_log_distance, (gains,))
        return ja.dot_product_attention(q, k, v, bias, is_causal=True, backend=backend)

    def plain(q, k, v, gains):
        scale = gains[:, None, None] * np.log(np.maximum(2.0 + q_pos - k_pos, 1)) / 32
        return plain_attention(q, k, v, scale=scale, visible=k_pos <= q_pos)

    with able_to_run(backend):
        got = pull(ours, (*qkv, gains), d_out)
    assert_close(got[:4], lambda *qkv: plain(*qkv, gains), qkv, d_out)
    np.testing.assert_allclose(got[4], pull(plain, (*qkv, gains), d_out)[4], rtol=0.03)


def far_along(score, seq, head, q_pos, k_pos):
    """ALiBi as BLOOM writes it, a million tokens in. The offset changes no weight."""
    return score + 0.25 * (k_pos + 2**20)


@pytest.mark.parametrize("backend", BACKENDS)
def test_logits_so_large_that_their_log_sum_exp_is_coarse(backend):
    *qkv, d_out = randoms("bfloat16", *[(1, 200, 1, 64)] * 4)
    options = {"bias": ja.CustomScore(far_along), "is_causal": True, "backend": backend}
    with able_to_run(backend):
        got = pull(functools.partial(ja.dot_product_attention, **options), qkv, d_out)
    bias, visible = far_along(0, 0, 0, 0, np.arange(200.0)), np.tri(200, dtype=bool)
    assert_close(
        got, lambda *x: plain_attention(*x, bias.astype("f4"), visible=visible), qkv, d_out
    )


def stripes(seq, head, q_pos, k_pos, periods):
    return (q_pos + 2 * k_pos + head) % periods[seq] > 0


def tilted(score, seq, head, q_pos, k_pos, tilts):
    return score + tilts[seq] * (k_pos % 5) + head * (q_pos % 3) * score / 8


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_cache_and_packed_documents_agree_on_the_arguments(backend):
    """The second document of each row goes through a window layer, in two steps."""
    spec = ja.CacheSpec([ja.LayerSpec(1, 64, window=20)], max_seq_len=64, max_seqs=2)
    qkv = randoms("bfloat16", (2, 50, 2, 64), *[(2, 50, 1, 64)] * 2)
    mask = ja.CustomMask(stripes, (np.int32([3, 4]),))
    options = {
        "bias": ja.CustomScore(tilted, (np.float32([1, -1]),)),
        "layer": 0,
        "backend": backend,
    }
    ids, cache, outs = np.int32([np.arange(50) >= 17] * 2), ja.KVCache.create(spec, batch=2), []
    with able_to_run(backend):
        whole, _ = ja.attend(None, ja.uncached(spec, ids >= 0, ids), *qkv, mask=mask, **options)
        for start, stop in (17, 49), (49, 50):
            meta = ja.metadata(cache, [start - 17] * 2, np.ones((2, stop - start), bool))
            meta = ja.plan(cache, ja.with_options(cache, meta, mask=mask), heads=2)
            out, cache = ja.attend(cache, meta, *(x[:, start:stop] for x in qkv), **options)
            outs.append(np.asarray(out, float))
        whole = np.asarray(whole, float)
    np.testing.assert_allclose(np.hstack(outs), whole[:, 17:], atol=0.03)
    place, (q, k, v) = np.ogrid[:2, :2, :33, :33], (x[:, 17:].astype("float32") for x in qkv)
    visible = stripes(*place, *mask.args) & np.tri(33, dtype=bool) & ~np.tri(33, k=-20, dtype=bool)
    added, scale = tilted(0, *place, np.float32([1, -1])), (1 + place[1] * (place[2] % 3) / 8) / 8
    wanted = plain_attention(q, k, v, added, scale=scale, visible=visible)
    np.testing.assert_allclose(whole[:, 17:], wanted, atol=0.03)


@pytest.mark.exhaustive
def test_sequences_keep_their_numbers_when_the_phases_are_split():
    ja.backends.register("split", ja.backends.PerPhase(prefill="xla", decode="reference"))
    try:
        case = conformance.BOTH_PHASES.using("custom_mask", "custom_score")
        conformance.check(case, backend="split")
    finally:
        ja.backends.unregister("split")


@needs_interpreter
@pytest.mark.parametrize(
    ("fn", "named"),
    [
        (lambda s, *_: jnp.sin(s), "sin"),
        (lambda s, _, __, q, *___: s + jax.random.uniform(jax.random.key(q)), "jax.random"),
        (lambda s, seq, head, q, k, table: s + (table[:0] == k).any(), "an empty array"),
        (lambda s, *_: lax.cond(s > 0, lambda: s, lambda: -s), "cond"),
        (lambda s, seq, head, q, k, table: jnp.sort(table + s)[0], "add on an array of shape"),
    ],
)
def test_what_a_kernel_cannot_lower_is_named(fn, named, monkeypatch):
    monkeypatch.setattr(ja.backends._choice, "_warned", set())
    [q] = randoms("bfloat16", (1, 8, 1, 64))
    attend = functools.partial(
        ja.dot_product_attention, q, q, q, ja.CustomScore(fn, (np.ones(99),))
    )
    with assume_arch("sm_90a"):
        with pytest.raises(ja.Unsupported, match=f"CustomScore's function uses {named}"):
            attend(backend="mosaic")
        with pytest.warns(UserWarning, match=named):
            jax.eval_shape(attend)


def test_mistakes():
    [q] = randoms("float32", (1, 8, 1, 8))
    attend = functools.partial(ja.dot_product_attention, q, q, q)
    pages = q.swapaxes(1, 2)
    paged = functools.partial(ja.paged_attention, q[0], pages, pages, [[0]], [8], [0, 8])
    every, chosen = ja.CustomMask(lambda *_: True), ja.sparse.ChosenKeys(np.zeros((8, 1), int))

    def closing(x):
        return attend(mask=ja.CustomMask(lambda seq, head, q_pos, k_pos: k_pos < x))

    for error, message, call in [
        (TypeError, "a function first", lambda: ja.CustomMask(q)),
        (TypeError, r"pass \(array,\)", lambda: ja.CustomScore(tilted, q)),
        (ValueError, "need causal=True", lambda: ja.CustomMask(stripes, causal=False, window=4)),
        (TypeError, "arrays or numbers", lambda: attend(ja.CustomScore(tilted, ("x",)))),
        (TypeError, "one bool, got int32", lambda: attend(mask=ja.CustomMask(lambda *x: x[0]))),
        (TypeError, "one float32, got bool", lambda: attend(ja.CustomScore(lambda s, *_: s > 0))),
        (TypeError, "Pass that in args", lambda: jax.eval_shape(closing, 3)),
        (ja.Unsupported, "lose their positions", lambda: paged(mask=every, sparse=chosen)),
    ]:
        with pytest.raises(error, match=message):
            call()

"""Gradients of the functions with no cache, under JAX's transformations."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxattn as ja
from bench import backward
from jaxattn.sparse._skip_softmax import SkipSoftmaxParams
from tests.gradients.dense import assert_close, plain_attention, pull, randoms
from tests.support import EXHAUSTIVE, able_to_run, old_xla_copies

pytestmark = pytest.mark.strict
B, T, S = 2, 70, 300
CAUSAL = np.tri(T, S, dtype=bool)
BACKENDS = ["xla", pytest.param("mosaic", marks=EXHAUSTIVE)]


def arrays(dtype="bfloat16", keys=S):
    *qkv, d_out = randoms(dtype, (B, T, 4, 64), *[(B, keys, 2, 64)] * 2, (B, T, 4, 64))
    return qkv, d_out


@pytest.mark.parametrize("backend", BACKENDS)
def test_lengths_and_a_window_on_both_sides(backend):
    (q, k, v), d_out = arrays()
    q_lens, kv_lens = np.int32([T, 9]), np.int32([40, S])
    q[1, 9:] = k[0, 40:] = v[0, 40:] = np.nan
    options = {"query_seq_lengths": q_lens, "key_value_seq_lengths": kv_lens, "backend": backend}
    attend = functools.partial(ja.dot_product_attention, local_window_size=(20, 150), **options)
    t, s = np.indices((T, S))
    visible = (t < q_lens[:, None, None]) & (s < kv_lens[:, None, None])
    visible = (visible & (s >= t - 20) & (s <= t + 150))[:, None]
    with able_to_run(backend):
        got = pull(attend, (q, k, v), d_out)
    assert_close(got, functools.partial(plain_attention, visible=visible), (q, k, v), d_out)


@pytest.mark.parametrize(
    ("backend", "shape"),
    [
        ("xla", (B, 1, T, S)),
        pytest.param("xla", (4, 1, S), marks=EXHAUSTIVE),
        pytest.param("mosaic", (B, 4, T, S), marks=EXHAUSTIVE),
        pytest.param("reference", (1, 4, T, 1), marks=EXHAUSTIVE),
    ],
    ids=str,
)
def test_a_bias_array_beside_a_mask_that_hides_whole_rows(backend, shape):
    (q, k, v), d_out = arrays()
    mask, [bias] = np.random.default_rng(0).random((B, 1, T, S)) < 0.7, randoms("float32", shape)
    mask[:, :, 3] = False
    sinks = np.float32([0, 1, 2, 3]) if backend == "reference" else None
    attend = functools.partial(ja.dot_product_attention, mask=mask, sinks=sinks, backend=backend)
    with able_to_run(backend):
        got = pull(attend, (q, k, v, bias), d_out)
    plain = functools.partial(plain_attention, visible=mask, sinks=sinks)
    assert_close(got, plain, (q, k, v, bias), d_out)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_row_whose_every_key_has_the_lowest_bias(backend):
    """Its weights are uniform, but its log-sum-exp has lost their number."""
    (q, k, v), d_out = arrays()
    bias = np.zeros((T, S), np.float32)
    bias[5] = np.finfo(np.float32).min
    attend = functools.partial(ja.dot_product_attention, bias=bias, backend=backend)
    if backend == "mosaic":
        with able_to_run(backend):
            assert np.isnan(pull(attend, (q, k, v), d_out)[1][:, 5]).all()
        d_out[:, 5] = 0  # As for padding.
    with able_to_run(backend):
        got = pull(attend, (q, k, v), d_out)
    plain = functools.partial(plain_attention, bias=bias, visible=True)
    assert_close(got, plain, (q, k, v), d_out)


@pytest.mark.parametrize("backend", BACKENDS)
def test_under_vmap_scan_and_checkpoint(backend):
    (q, k, v), d_out = arrays(keys=T)

    def through(attend, q, k, v):
        @jax.checkpoint
        def layer(x, gain):
            return jax.vmap(lambda *row: attend(*(y[None] for y in row))[0])(x * gain, k, v), None

        return lax.scan(layer, q, jnp.array([1, 2], q.dtype))[0]

    ours = functools.partial(ja.dot_product_attention, is_causal=True, backend=backend)
    with able_to_run(backend):
        got = pull(functools.partial(through, ours), (q, k, v), d_out)
    plain = functools.partial(plain_attention, visible=CAUSAL[:, :T])
    assert_close(got, functools.partial(through, plain), (q, k, v), d_out)


def test_a_hidden_rows_cotangent_goes_nowhere():
    """A norm of its zeros sends NaN back."""
    (q, k, v), d_out = arrays()
    mask = np.arange(T)[:, None] != 3
    attend, spoiled = jax.jit(functools.partial(ja.dot_product_attention, mask=mask)), d_out.copy()
    spoiled[:, 3] = np.nan
    np.testing.assert_equal(
        *([x.tobytes() for x in pull(attend, (q, k, v), d)] for d in (d_out, spoiled))
    )


def test_a_gradient_for_each_example_with_no_jit():
    (q, k, v), _ = arrays("float32", keys=T)

    def by_example(attend):
        return jax.vmap(jax.grad(lambda *x: (attend(*x, is_causal=True) ** 2).sum(), 1))(q, k, v)

    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        wanted = by_example(jax.nn.dot_product_attention)
    np.testing.assert_allclose(by_example(ja.dot_product_attention), wanted, atol=5e-5)


def test_merging_parts_of_which_some_rows_have_no_keys():
    (q, k, v), d_out = arrays("float32")
    lengths = np.int32([[0, 0], [0, 100]])

    def merged(q, k, v):
        halves = zip(jnp.split(k, 2, axis=1), jnp.split(v, 2, axis=1), lengths, strict=True)
        attend = functools.partial(ja.dot_product_attention, q, return_residual=True)
        out, lse = ja.merge_attention(
            *(attend(k, v, key_value_seq_lengths=n) for k, v, n in halves)
        )
        return out + 0 * jnp.where(lse == -jnp.inf, 0, lse)[..., None]

    visible = np.zeros((B, 1, 1, S), bool)
    visible[1, ..., 150:250] = True
    plain = functools.partial(plain_attention, visible=visible)
    assert_close(pull(merged, (q, k, v), d_out), plain, (q, k, v), d_out)


def test_the_gradient_of_a_merged_log_sum_exp():
    outs, lses = (
        np.ones((2, 3, 1), np.float32),
        np.float32([[0, -np.inf, 1], [0, -np.inf, -np.inf]]),
    )
    total = jax.grad(lambda lses: ja.merge_attention(*zip(outs, lses, strict=True))[1].sum())
    np.testing.assert_array_equal(total(lses), [[0.5, 0, 1], [0.5, 0, 0]])


class Forward(ja.backends.Backend):
    def run(self, *arguments):
        return ja.backends.get("xla").run(*arguments)


def test_what_has_no_gradient_says_so():
    q = jnp.ones((1, 4, 1, 8))

    def loss(q, **options):
        return ja.dot_product_attention(q, q, q, **options).sum()

    with pytest.raises(ja.Unsupported, match="SkipSoftmaxParams has no gradient"):
        jax.eval_shape(jax.grad(functools.partial(loss, sparse=SkipSoftmaxParams(2.0, None))), q)
    with pytest.raises(NotImplementedError, match="first derivatives only"):
        jax.eval_shape(jax.grad(lambda q: jax.grad(loss)(q).sum()), q)
    ja.backends.register("forward", Forward(), auto=True)
    try:
        with pytest.raises(ja.Unsupported, match="no backward pass"):
            jax.eval_shape(jax.grad(functools.partial(loss, backend="forward")), q)
        np.testing.assert_allclose(jax.grad(loss)(q), 1, atol=1e-6)
    finally:
        ja.backends.unregister("forward")


@pytest.mark.parametrize("kv_heads", [8, pytest.param(1, marks=EXHAUSTIVE)])
@pytest.mark.parametrize("entry", ["dot_product", pytest.param("uncached", marks=EXHAUSTIVE)])
@old_xla_copies
def test_memory_is_linear(entry, kv_heads):
    shapes = backward.shapes(tokens=32768, heads=8, kv_heads=kv_heads)
    attend = backward.ours("xla") if entry == "dot_product" else backward.packed("xla")
    compiled = jax.jit(backward.with_backward(attend)).lower(*shapes).compile()
    assert compiled.memory_analysis().temp_size_in_bytes <= 8 * 32768 * 8 * 128 * 2

"""Bad input to the stateless functions gets one error, which names the argument."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxattn as ja
from tests.support import BACKENDS, able_to_run


def arguments(**changes):
    pages = np.ones((4, 2, 16, 64), jnp.bfloat16)
    return {
        "q": np.ones((5, 4, 64), jnp.bfloat16),
        "k_pages": pages,
        "v_pages": pages,
        "page_table": np.int32([[0, 1], [2, 3]]),
        "kv_lens": np.int32([20, 3]),
        "q_starts": np.int32([0, 4, 5]),
    } | changes


NUMBERED = np.arange(1, 5).repeat(2 * 16 * 64).reshape(4, 2, 16, 64).astype(jnp.bfloat16)


def ones(*shape, dtype=jnp.bfloat16):
    return np.ones(shape, dtype)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"q": ones(1, 5, 4, 64)}, ValueError, r"q must be \[tokens, heads, dim\]"),
        ({"q": [1.0]}, TypeError, "q must be an array"),
        ({"q": ones(5, 4, 32)}, ValueError, r"q has shape .* must be \(5, 4, 64\)"),
        ({"q": ones(5, 3, 64)}, ValueError, "q has 3 heads.* 2 KV heads"),
        ({"q": ones(5, 4, 64, dtype="f4")}, TypeError, r"q.astype\(jnp.bfloat16\)"),
        ({"k_pages": ones(4, 2, 16, 64, dtype="i1")}, TypeError, "k_pages must be float32"),
        ({"v_pages": ones(4, 2, 8, 64)}, ValueError, "v_pages has shape"),
        ({"v_pages": ones(4, 2, 16, 64, dtype="f2")}, TypeError, "v_pages has dtype"),
        ({"v_pages": None}, ValueError, "v_pages=None, v_dim must say"),
        ({"page_table": np.ones((2, 2))}, TypeError, "page_table must hold integers"),
        ({"page_table": np.ones((2, 0), int)}, ValueError, "page_table has shape"),
        ({"kv_lens": [20]}, ValueError, "kv_lens has shape"),
        ({"kv_lens": [33, 3]}, ValueError, r"kv_lens must lie in \[0, 32\]"),
        ({"kv_lens": [2**32 + 1, 3]}, ValueError, "kv_lens must lie in"),
        ({"q_starts": [0, 4]}, ValueError, "q_starts has shape"),
        ({"q_starts": [0, 4, 6]}, ValueError, "q_starts must be sorted"),
        ({"q_starts": [0, 5, 4]}, ValueError, "q_starts must be sorted"),
        ({"max_q_len": 1}, ValueError, "max_q_len=1, but .* sequence 0 4 new tokens"),
        ({"max_q_len": 0}, ValueError, "max_q_len must be at least 1"),
        ({"mask": "causal"}, TypeError, "mask must be ja.Causal"),
        ({"scale": np.ones(4)}, TypeError, "scale must be one number"),
        ({"scale": float("nan")}, ValueError, "scale must be finite"),
        ({"soft_cap": 0}, ValueError, "soft_cap must be positive"),
        ({"soft_cap": jnp.ones(())}, TypeError, "soft_cap must be a static"),
        ({"sinks": np.ones(2)}, ValueError, r"sinks has shape .* must be \(4,\)"),
        ({"bias": np.ones((4, 5, 32))}, TypeError, "bias must be ja.Alibi or"),
        ({"bias": ja.Alibi.standard(2)}, ValueError, "bias.slopes has shape"),
        ({"bias": ja.RelativeBias(np.ones((32, 4)))}, ValueError, "bias.table has shape"),
        ({"bias": ja.RelativeBias(np.ones((4, 32)), 8)}, ValueError, "max_distance=8 must"),
        ({"mask": ja.ImageSpans(np.ones(4, int))}, ValueError, "mask.ids has shape"),
        ({"mask": ja.Tree(np.ones((3, 4, 4), bool))}, ValueError, "mask.visible has shape"),
        ({"mask": ja.Tree(np.ones((4, 4)))}, TypeError, "mask.visible must be bool"),
        ({"v_dim": 32}, ValueError, "v_dim=32, but v_pages has 64"),
        ({"v_pages": None, "v_dim": 65}, ValueError, "v_dim must say"),
        ({"k_pages": ja.Quantized(ones(4, 2, 16, 64, dtype="u1"))}, TypeError, "v_pages has dtype"),
        ({"k_pages": ja.Quantized(ones(4, 2, 16, 64, dtype="u1"), 0.0)}, ValueError, "positive"),
        ({"k_pages": ja.Quantized(ones(4, 2, 16, 64, dtype="i1"))}, TypeError, "k_pages.scale"),
        ({"k_pages": ja.Quantized(ones(4, 2, 16, 64))}, TypeError, "k_pages.values must be float8"),
        ({"cascade": True, "batch_invariant": True}, ValueError, "Drop one of them"),
        ({"batch_invariant": "no"}, TypeError, "batch_invariant must be a static True"),
        ({"backend": "mosiac"}, ValueError, "backend='mosiac' is unknown. Did you mean 'mosaic'"),
    ],
)
def test_paged_attention_refuses(changes, error, message):
    with pytest.raises(error, match=message):
        ja.paged_attention(**arguments(**changes))


@pytest.mark.parametrize(
    ("k", "v", "error", "message"),
    [
        (ones(5, 4, 64), ones(5, 2, 64), ValueError, "k has shape"),
        (ones(5, 2, 64), ones(6, 2, 64), ValueError, "v has shape"),
        (ones(5, 2, 64, dtype="f4"), ones(5, 2, 64), TypeError, "k has dtype float32"),
    ],
)
def test_append_pages_refuses(k, v, error, message):
    with pytest.raises(error, match=message):
        ja.append_pages(k, v, *list(arguments().values())[1:])


@pytest.mark.parametrize(
    ("window", "error"), [(0, ValueError), (2.5, TypeError), (True, TypeError)]
)
def test_window_must_be_a_positive_int(window, error):
    with pytest.raises(error, match="window must be"):
        ja.Causal(window=window)


def test_no_tokens_is_not_an_error():
    given = arguments(q=ones(0, 4, 64), q_starts=[0, 0, 0])
    out, lse = ja.paged_attention(**given, return_lse=True)
    assert (out.shape, lse.shape) == ((0, 4, 64), (0, 4))


def test_a_gradient_is_refused():
    given = arguments()
    with pytest.raises(NotImplementedError, match="no gradients"):
        jax.grad(lambda q: ja.paged_attention(**given | {"q": q}).sum())(given["q"])


@pytest.mark.skipif(jax.default_backend() == "gpu", reason="needs a machine with no GPU")
def test_mosaic_with_no_gpu_says_what_to_do():
    with pytest.raises(ja.Unsupported, match=r"interpret_gpu|need JAX"):
        ja.paged_attention(**arguments(), backend="mosaic")


@pytest.mark.parametrize("backend", BACKENDS)
def test_passing_max_q_len_inside_jit_gives_nan(backend):
    attend = jax.jit(lambda given: ja.paged_attention(**given, max_q_len=1, backend=backend))
    with able_to_run(backend):
        out = np.asarray(attend(arguments()), np.float32)
    assert np.isnan(out[:4]).all() and (out[4] == 1).all()


@pytest.mark.parametrize("backend", BACKENDS)
def test_wild_lengths_and_page_ids_inside_jit_read_the_nearest_page(backend):
    """Each page's values are its number. The interpreter fails on any access outside a buffer."""
    given = arguments(kv_lens=np.int32([2**31 - 1, -5]), q_starts=np.int32([-9, 2**30, 3]))
    given["v_pages"] = NUMBERED
    given["page_table"] = np.int32([[-1, 2**31 - 1], [7, 7]])
    with able_to_run(backend):
        out = jax.jit(lambda given: ja.paged_attention(**given, backend=backend))(given)
        of_last_page = np.arange(12, 17)  # The five tokens are the last of 32.
        wanted = (16 * 1 + of_last_page * 4) / (16 + of_last_page)
        np.testing.assert_allclose(np.asarray(out, np.float32)[:, 0, 0], wanted, atol=0.016)


@pytest.mark.parametrize(
    "sparse",
    [ja.sparse.ChosenKeys(np.zeros((5, 1), int)), ja.sparse.ChosenPages(np.zeros((2, 2, 1), int))],
    ids=["keys", "pages"],
)
def test_a_wild_page_id_reads_the_nearest_page_when_it_is_chosen(sparse):
    given = arguments(v_pages=NUMBERED, page_table=np.int32([[-1, 1], [9, 1]]))
    out = ja.paged_attention(**given, sparse=sparse, backend="reference")
    np.testing.assert_array_equal(out[:, 0, 0], [1, 1, 1, 1, 4])


def test_lengths_that_jit_closes_over_are_checked_as_they_stand():
    x, lengths = jnp.ones((2, 4, 1, 8)), jnp.array([4, 2])

    def attend(lengths):
        options = {"query_seq_lengths": lengths, "key_value_seq_lengths": lengths}
        return jax.jit(lambda x: ja.dot_product_attention(x, x, x, **options, backend="reference"))

    np.testing.assert_array_equal(attend(lengths)(x)[:, :, 0, 0], [[1, 1, 1, 1], [1, 1, 0, 0]])
    with pytest.raises(ValueError, match="must lie in"):
        attend(lengths + 1)(x)


def test_debug_infs_reports_only_what_the_caller_gets():
    x, given = jnp.ones((1, 4, 1, 8)), arguments(q_starts=np.int32([0, 2, 3]))
    cache = ja.KVCache.create(
        ja.CacheSpec([ja.LayerSpec(1, 8)], max_seq_len=16, dtype="float32"), batch=1
    )
    mask, options = np.tri(4, k=-1, dtype=bool), {"backend": "reference"}
    with jax.debug_infs(True):
        out = ja.dot_product_attention(x, x, x, mask=mask, **options)
        np.testing.assert_allclose(out[0, :, 0, 0], [0, 1, 1, 1], rtol=1e-6)
        ja.paged_attention(**given, **options)
        ja.ragged_attention(x[0], x[0], x[0], [0, 3], **options)
        ja.attend(cache, ja.metadata(cache, [0], mask[3:]), x, x, x, layer=0, **options)
        with pytest.raises(FloatingPointError):
            ja.ragged_attention(x[0], x[0], np.full((4, 1, 8), np.inf, "f"), [0, 3], **options)


@pytest.mark.parametrize("dtype", ["float8_e5m2", "int4", "bfloat16"])
def test_quantized_takes_no_other_dtype_for_fp8(dtype):
    pages = ja.Quantized(ones(1, 1, 4, 8, dtype=dtype), ones(1, dtype="float32"))
    for use in lambda: pages.dtype, pages.decode, lambda: pages.encode(ones(1, 1, 8)):
        with pytest.raises(TypeError, match=f"must be float8_e4m3fn or int8, got {dtype}"):
            use()


@pytest.mark.parametrize("shape", [(4,), (4, 2, 16)])
def test_empty_fp8_pages_need_four_axes(shape):
    with pytest.raises(ValueError, match=r"must be \[pages, kv_heads, page_size, dim\]"):
        ja.Quantized.zeros(shape, "float8_e4m3fn")

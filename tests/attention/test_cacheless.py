"""Attention with no cache."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jaxattn as ja
from jaxattn.testing import GPUS, compile_for, conformance, interpret_gpu
from tests.support import (
    BACKENDS,
    MATRIX,
    able_to_run,
    every_other_is_quick,
    mesh_of,
    needs_compiler,
    needs_interpreter,
)

RNG = np.random.default_rng(0)
B, T, S, HEADS = 2, 70, 150, 4
MASK = RNG.random((B, 1, T, S)) < 0.7
BIAS = RNG.standard_normal((HEADS, T, S), np.float32)
LEFT_PADDED = np.where(np.arange(S) < 130, np.float32(-1e9), np.float32(0))
LOWEST = np.finfo(np.float32).min
LENGTHS = {"query_seq_lengths": np.int32([70, 31]), "key_value_seq_lengths": np.int32([77, 150])}
EACH_GPU = ["h100"]
EACH_GPU += [pytest.param(gpu, marks=MATRIX) for gpu in GPUS if gpu not in EACH_GPU]
AS_IN_JAX = {
    "plain": (S, {}),
    "causal": (T, {"is_causal": True, "scale": 0.2}),
    "causal-window": (T, {"is_causal": True, "local_window_size": (9, 4)}),
    "causal-from-the-top-left": (S, {"is_causal": True}),
    "window-and-lengths": (S, {"local_window_size": (20, 70), **LENGTHS}),
    "bias-and-mask": (S, {"bias": BIAS, "mask": MASK}),
    "rows-masked-with-the-lowest-float": (S, {"bias": np.where(BIAS[..., :1] > 1, LOWEST, BIAS)}),
    "additive-padding": (S, {"bias": LEFT_PADDED}),
}


def arrays(keys, dtype="float32"):
    shapes = (B, T, HEADS, 64), (B, keys, 2, 64), (B, keys, 2, 64)
    rng = np.random.default_rng(1)
    return [rng.standard_normal(shape, np.float32).astype(dtype) for shape in shapes]


@pytest.mark.parametrize("name", every_other_is_quick(AS_IN_JAX))
@pytest.mark.parametrize(
    "backend", ["xla", "mosaic", pytest.param("reference", marks=pytest.mark.exhaustive)]
)
def test_equals_jax(backend, name):
    keys, options = AS_IN_JAX[name]
    given = arrays(keys, "float16" if backend == "mosaic" else "float32")
    with jax.default_matmul_precision("highest"):
        wide = [x.astype(np.float32) for x in given]
        want, want_lse = jax.nn.dot_product_attention(*wide, **options, return_residual=True)
    real = np.arange(T) < options.get("query_seq_lengths", np.full(B, T))[:, None]
    if "key_value_seq_lengths" in options:
        given[1][0, 77:] = given[2][0, 77:] = np.nan
    with able_to_run(backend):
        out, lse = ja.dot_product_attention(
            *given, **options, return_residual=True, backend=backend
        )
    np.testing.assert_allclose(out, want, atol=2e-3 if backend == "mosaic" else 3e-6)
    ordinary = np.asarray(want_lse) != LOWEST
    want_lse = np.where(real[..., None], want_lse, -np.inf)
    np.testing.assert_allclose(np.asarray(lse)[ordinary], want_lse[ordinary], atol=1e-5)


def test_with_no_batch_axis_and_a_bias_by_rule():
    q, k, v = (x[0] for x in arrays(S))
    alibi = ja.Alibi.standard(HEADS)
    dense = alibi.slopes[:, None, None] * (np.arange(S) - np.arange(T)[:, None])
    with jax.default_matmul_precision("highest"):
        want = jax.nn.dot_product_attention(q, k, v, dense)
    np.testing.assert_allclose(ja.dot_product_attention(q, k, v, alibi), want, atol=2e-5)


@pytest.mark.strict
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("encoder", [True, False], ids=["encoder", "causal-192-128"])
def test_ragged(backend, encoder):
    q_starts = np.int32([2, 132, 132, 133, 170])
    kv_starts = q_starts if encoder else np.int32([0, 200, 205, 269, 269])
    dim = 64 if encoder else 192
    shapes = (175, 4, dim), (175 if encoder else 270, 2, dim), (175 if encoder else 270, 2, 128)
    rng = np.random.default_rng(2)
    q, k, v = (rng.standard_normal(shape).astype(jnp.bfloat16) for shape in shapes)
    k[kv_starts[-1] :] = v[kv_starts[-1] :] = np.nan
    table = rng.standard_normal((4, 32), np.float32)
    options = {"mask": ja.Causal(), "sinks": table[:, 0]}
    if encoder:
        options = {"mask": ja.Full(), "bias": ja.RelativeBias(table, bidirectional=True)}
    with able_to_run(backend):
        packing = [q_starts] if encoder else [q_starts, kv_starts]
        result = ja.ragged_attention(q, k, v, *packing, **options, return_lse=True, backend=backend)
    pages = k[:, :, None], v[:, :, None], kv_starts[:-1, None] + np.arange(200)[None]
    given = conformance.Inputs(q, *pages, np.diff(kv_starts), q_starts)
    conformance.compare(result, given, **options)


def test_split_by_batch_and_heads():
    given, options = arrays(S), {"bias": BIAS, "mask": MASK, "sinks": BIAS[:, 0, 0], **LENGTHS}
    want = ja.dot_product_attention(*given, **options)
    with jax.set_mesh(mesh_of((2, 2), ("data", "model"), (AxisType.Explicit,) * 2)):
        given = jax.device_put(given, P("data", None, "model"))
        out = jax.jit(lambda *x: ja.dot_product_attention(*x, **options))(*given)
    assert out.sharding.spec == P("data", None, "model", None)
    np.testing.assert_allclose(out, want, atol=1e-6)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"key": np.ones((B, S, 3, 64), "f4")}, ValueError, "value has shape"),
        ({"key": np.ones((B, S, 2, 64), "f2")}, TypeError, "key has dtype"),
        ({"query": np.ones((3, T, 4, 64), "f4")}, ValueError, "its batch is that of query"),
        ({"mask": MASK[..., 1:]}, ValueError, "does not broadcast"),
        ({"mask": BIAS}, TypeError, "mask must be an array of bool"),
        ({"mask": ja.Causal()}, TypeError, "mask must be an array of bool"),
        ({"key_value_seq_lengths": [S + 1, 0]}, ValueError, r"must lie in \[0, 150\]"),
        ({"local_window_size": (1, 2, 3)}, ValueError, "local_window_size must be"),
    ],
)
def test_bad_input(changes, error, message):
    given = dict(zip(("query", "key", "value"), arrays(S), strict=True))
    with pytest.raises(error, match=message):
        ja.dot_product_attention(**given | changes)


@needs_interpreter
@pytest.mark.exhaustive
@pytest.mark.parametrize("gpu", EACH_GPU[1:])
def test_a_dense_bias_on_other_generations(gpu):
    given = [x.astype("float16") for x in arrays(S)]
    want = ja.dot_product_attention(*given, BIAS, MASK, backend="reference")
    with interpret_gpu(GPUS[gpu].arch):
        got = ja.dot_product_attention(*given, BIAS, MASK, backend="mosaic")
    np.testing.assert_allclose(got, want, atol=4e-3)


@needs_compiler
@pytest.mark.exhaustive
@pytest.mark.parametrize("gpu", EACH_GPU)
def test_a_dense_bias_compiles_and_no_score_matrix_is_built(gpu):
    x = jax.ShapeDtypeStruct((2, 32768, 8, 128), "bfloat16")
    mask = jax.ShapeDtypeStruct((2, 1, 1, 32768), bool)
    report = compile_for(gpu, lambda x, mask: ja.dot_product_attention(x, x, x, mask=mask), x, mask)
    assert report.kernels and not any(kernel.spill_bytes for kernel in report.kernels)
    assert report.temp_bytes < 6 * x.size * 2


def test_the_result_is_a_tuple_whatever_pair_an_algorithm_returns():
    class Listed(ja.sparse.Params):
        in_encoder = True

        def attend(self, call):
            return list(call.dense())

    x = np.zeros((2, 1, 8), np.float32)
    result = ja.ragged_attention(x, x, x, [0, 2], sparse=Listed(), return_lse=True)
    assert type(result) is tuple

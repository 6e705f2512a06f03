"""Inside an interpreted kernel, values are computed as XLA computes them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxattn.testing import interpret_gpu
from tests.testing.tiny_kernels import (
    N,
    integers,
    launch,
    needs_interpreter,
)

pytestmark = needs_interpreter


def on_numbers(x, y):
    return [
        *(op(x, y) for op in (lax.add, lax.sub, lax.mul, lax.div, lax.rem, lax.max, lax.min)),
        *(op(x, y) for op in (lax.eq, lax.ne, lax.lt, lax.le, lax.gt, lax.ge)),
        *(op(x) for op in (jnp.abs, lax.neg, lax.sign, lax.square)),
        x // y,
        x**2,
        jnp.where(x > y, x, 1),
        lax.clamp(y, x, y + 2),
        x.max(1),
        x.min(0),
        x[:, :2].sum(1),
        x[:2].prod(0),
        x.T,
        x[1:3, 2:6],
        x.reshape(-1),
        jnp.concatenate([x, y], 1),
        lax.broadcast_in_dim(x.max(1), x.shape, [0]),
        lax.broadcasted_iota(x.dtype, x.shape, 1),
        lax.bitcast_convert_type(x, jnp.uint8),
        x.astype(jnp.int8),
        x.astype(jnp.float32).astype(jnp.float8_e4m3fn),
        lax.optimization_barrier(x),
        lax.switch((x.max() > 0).astype(jnp.int32), [lambda: x, lambda: y]),
        lax.fori_loop(0, 3, lambda i, total: total + i.astype(x.dtype), jnp.round(x)),
    ]


def on_floats(x, y):
    positive = jnp.abs(y)
    return [
        *(op(x) for op in (lax.exp, lax.tanh, lax.logistic, lax.erf, lax.sin, lax.cos)),
        *(op(x) for op in (lax.round, jnp.round, lax.floor, lax.ceil, jax.nn.relu)),
        *(op(positive) for op in (lax.log, jnp.log2, lax.sqrt, lax.rsqrt)),
        jnp.exp2(x / 8),
        lax.atan2(x, y),
        (x * 100).astype(jnp.int8),
        jnp.maximum(x, jnp.nan),
        x / 0,
    ]


def on_integers(x, y):
    shifts = lax.shift_left, lax.shift_right_logical, lax.shift_right_arithmetic
    return [x & y, x | y, x ^ y, ~x, x % y, lax.clz(x), *(op(x, y & 7) for op in shifts)]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16", "int32"])
def test_operations_match_xla(dtype):
    def compute(x, y):
        return on_numbers(x, y) + (on_integers if dtype == "int32" else on_floats)(x, y)

    def body(x_ref, y_ref, *out_refs):
        for ref, value in zip(out_refs, compute(x_ref[...], y_ref[...]), strict=True):
            ref[...] = value

    rng = np.random.default_rng(0)
    x = jnp.asarray(rng.integers(-18, 18, (4, 8)) / 2, dtype)
    y = jnp.asarray(rng.choice([-4, -3, -1, 1, 2, 3], (4, 8)), dtype)
    expected = jax.jit(compute)(x, y)
    with interpret_gpu():
        results = plgpu.kernel(body, out_type=[jax.typeof(e) for e in expected])(x, y)
    tolerance = 0 if dtype == "int32" else 4 * float(jnp.finfo(dtype).eps)
    for i, (result, wanted) in enumerate(zip(results, expected, strict=True)):
        np.testing.assert_allclose(
            np.float64(result), np.float64(wanted), tolerance, err_msg=f"operation {i}"
        )


def test_inline_mlir_runs_through_its_numpy_equivalent():
    def double(ctx, x):
        return x + x

    def run():
        def body(x_ref, out_ref):
            layout = plgpu.Layout.WGMMA
            result = plgpu.ShapeDtypeStruct((N, N), jnp.bfloat16, layout)
            out_ref[...] = plgpu.inline_mgpu(arg_types=(layout,), return_type=result)(double)(
                x_ref[...]
            )

        with interpret_gpu():
            return launch(body, x)(x)

    x = integers(N, N)
    with pytest.raises(NotImplementedError, match="numpy_equivalent"):
        run()
    double.numpy_equivalent = lambda x: 2 * x
    np.testing.assert_array_equal(run(), 2 * x)


def test_an_operation_with_no_model_is_named():
    def body(x_ref, out_ref):
        out_ref[...] = lax.cumsum(x_ref[...])

    x = integers(8)
    with pytest.raises(NotImplementedError, match=r"cumsum.*test_arithmetic"), interpret_gpu():
        launch(body, x)(x)

"""Matrix products that keep the precision of their dtype."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike


def matmul_precision(dtype: DTypeLike) -> jax.lax.Precision | None:
    """The precision at which float32 stays float32: by default a GPU rounds it to TF32."""
    return jax.lax.Precision.HIGHEST if jnp.dtype(dtype) == jnp.float32 else None


def linear(
    inputs: int, outputs: int, *, bias: bool, dtype: DTypeLike, rngs: nnx.Rngs
) -> nnx.Linear:
    """An `nnx.Linear` that stores and computes in `dtype`."""
    return nnx.Linear(
        inputs,
        outputs,
        use_bias=bias,
        param_dtype=dtype,
        precision=matmul_precision(dtype),
        rngs=rngs,
    )

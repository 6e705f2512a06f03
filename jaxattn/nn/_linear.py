"""Matrix products that keep the precision of their dtype."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from jaxattn.nn._lora import LoraSlots

# Up to about this many rows, a GPU multiplies by a matrix in the time that it takes to read it.
FREE_ROWS = 256


def matmul_precision(dtype: DTypeLike) -> jax.lax.Precision | None:
    """The precision at which float32 stays float32: by default a GPU rounds it to TF32."""
    return jax.lax.Precision.HIGHEST if jnp.dtype(dtype) == jnp.float32 else None


class Linear(nnx.Linear):
    """An `nnx.Linear` in `dtype`, to which each token may add its adapter once `lora` is set."""

    def __init__(
        self, inputs: int, outputs: int, *, use_bias: bool, dtype: DTypeLike, rngs: nnx.Rngs
    ) -> None:
        precision = matmul_precision(dtype)
        super().__init__(
            inputs, outputs, use_bias=use_bias, param_dtype=dtype, precision=precision, rngs=rngs
        )
        self.lora: LoraSlots | None = nnx.data(None)

    def __call__(
        self, inputs: jax.Array, out_sharding: Any = None, *, adapter_slots: jax.Array | None = None
    ) -> jax.Array:
        out = super().__call__(inputs, out_sharding)
        if adapter_slots is None or self.lora is None:
            return out
        return out + self.lora(inputs, adapter_slots, self.precision)

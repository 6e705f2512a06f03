"""The activations of an MLP."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp

ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "relu": jax.nn.relu,
    "silu": jax.nn.silu,
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": functools.partial(jax.nn.gelu, approximate=True),
}
# By the names that transformers' configs have for them.
HF_ACTIVATIONS = {
    **{name: name for name in ("relu", "silu", "gelu")},
    "swish": "silu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}


def check_activation(name: str) -> None:
    if name not in ACTIVATIONS:
        raise ValueError(f"activation must be among {[*ACTIVATIONS]}; got {name!r}.")


@dataclasses.dataclass(frozen=True)
class Halves:
    """The activation of a vector's first half, times its second half."""

    activation: str

    def __call__(self, gate_up: jax.Array) -> jax.Array:
        gate, up = jnp.split(gate_up, 2, axis=-1)
        return ACTIVATIONS[self.activation](gate) * up


@dataclasses.dataclass(frozen=True)
class ClampedPairs:
    """GPT-OSS's SwiGLU, in which each gate lies just before what it multiplies."""

    alpha: float
    limit: float

    def __call__(self, gate_up: jax.Array) -> jax.Array:
        gate = jnp.minimum(gate_up[..., ::2], self.limit)
        up = jnp.clip(gate_up[..., 1::2], -self.limit, self.limit)
        return gate * jax.nn.sigmoid(self.alpha * gate) * (up + 1)

"""The jitted step."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike

import jaxattn as ja


class GreedyStep:
    """One jitted step of a model, which donates the cache and picks each sequence's next token.

    The model is any NNX module that can be called as `Decoder` is. It is taken apart once, here,
    because walking a module on every call costs more than a small model's step on a GPU.

    Attributes:
        weights: The model's arrays.
        jitted: The function `(weights, cache, meta, tokens) -> (next tokens, cache)`.
    """

    def __init__(
        self,
        model: nnx.Module,
        *,
        backend: str = "auto",
        on_compile: Callable[[int], None] | None = None,
    ) -> None:
        """`on_compile(padded_tokens)` is called before each step of a new shape."""
        graph, state = nnx.split(model)
        self.weights, structure = jax.tree.flatten(state)

        def step(
            weights: list[Any], cache: ja.KVCache, meta: ja.AttentionMetadata, tokens: jax.Array
        ) -> tuple[jax.Array, ja.KVCache]:
            if on_compile is not None:  # This body runs only when JAX traces it.
                on_compile(tokens.size)
            merged: Any = nnx.merge(graph, jax.tree.unflatten(structure, weights))
            logits, cache = merged(tokens, cache, meta, rows=meta.last_rows, backend=backend)
            return jnp.argmax(logits, axis=-1), cache

        self.jitted = jax.jit(step, donate_argnames="cache")

    def __call__(
        self, cache: ja.KVCache, meta: ja.AttentionMetadata, tokens: ArrayLike
    ) -> tuple[jax.Array, ja.KVCache]:
        """Returns a token for each of `meta.last_rows`, and the cache. Consumes `cache`."""
        return self.jitted(self.weights, cache, meta, tokens)

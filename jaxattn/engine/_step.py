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

        def trace(weights: list[Any], tokens: jax.Array) -> Any:
            if on_compile is not None:  # This runs only when JAX traces a step.
                on_compile(tokens.size)
            return nnx.merge(graph, jax.tree.unflatten(structure, weights))

        def step(
            weights: list[Any], cache: ja.KVCache, meta: ja.AttentionMetadata, tokens: jax.Array
        ) -> tuple[jax.Array, ja.KVCache]:
            merged = trace(weights, tokens)
            logits, cache = merged(tokens, cache, meta, rows=meta.last_rows, backend=backend)
            return jnp.argmax(logits, axis=-1), cache

        def encode(
            weights: list[Any], cache: ja.KVCache, meta: ja.AttentionMetadata, tokens: jax.Array
        ) -> ja.KVCache:
            return trace(weights, tokens).encode(tokens, cache, meta, backend=backend)

        self.jitted = jax.jit(step, donate_argnames="cache")
        self._encode = jax.jit(encode, donate_argnames="cache")

    def encode(
        self, cache: ja.KVCache, meta: ja.AttentionMetadata, tokens: ArrayLike
    ) -> ja.KVCache:
        """Runs an encoder-decoder's encoder. Consumes `cache`."""
        return self._encode(self.weights, cache, meta, tokens)

    def __call__(
        self, cache: ja.KVCache, meta: ja.AttentionMetadata, tokens: ArrayLike
    ) -> tuple[jax.Array, ja.KVCache]:
        """Returns a token for each of `meta.last_rows`, and the cache. Consumes `cache`."""
        return self.jitted(self.weights, cache, meta, tokens)

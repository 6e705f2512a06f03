"""What the engine needs to know about a model."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
from flax import nnx

import jaxattn as ja
from jaxattn.models import Adapters


@dataclasses.dataclass(frozen=True)
class Model:
    """A model as pure functions of its weights. The engine jits them.

    Attributes:
        apply: `(weights, tokens, cache, meta, rows) -> (logits, cache)`. `tokens` is int32
            `[meta.padded_tokens]`, and the logits are `[len(rows), vocab_size]`, for those rows.
        weights: Any pytree of arrays.
        encode: With cross layers, `(weights, tokens, cache, meta) -> cache`, which writes them.
    """

    apply: Callable[..., tuple[jax.Array, ja.KVCache]]
    weights: Any = dataclasses.field(repr=False)
    vocab_size: int
    encode: Callable[..., ja.KVCache] | None = None

    @classmethod
    def of(cls, module: Any, *, backend: str = "auto", adapters: Adapters | None = None) -> "Model":
        """For an NNX module that is called as `Decoder` or `T5` is, and has `config.vocab_size`.

        It is taken apart once, here: walking it costs more than a small model's step on a GPU.
        """
        if not isinstance(module, nnx.Module) or not hasattr(module, "config"):
            raise TypeError(
                "model must be a Decoder, a T5, or an engine.Model(apply, weights, vocab_size); "
                f"got {type(module).__name__}."
            )
        parts: Any = nnx.split(module, nnx.LoRAParam if adapters is not None else False, ...)
        graph, slots = parts[0], jax.tree.structure(parts[1])

        def apply(weights: Any, tokens: Any, cache: Any, meta: Any, rows: Any, *lora: Any) -> Any:
            options = {"adapter_slots": lora[1]} if lora else {}
            merged = nnx.merge(graph, weights, jax.tree.unflatten(slots, lora[0] if lora else []))
            return merged(tokens, cache, meta, rows=rows, backend=backend, **options)

        def encode(weights: Any, tokens: Any, cache: Any, meta: Any) -> ja.KVCache:
            return nnx.merge(graph, weights).encode(tokens, cache, meta, backend=backend)

        weights, vocab_size = weights_of(module, adapters), module.config.vocab_size  # type: ignore
        return cls(apply, weights, vocab_size, encode if hasattr(module, "encode") else None)


def weights_of(module: nnx.Module, adapters: Adapters | None) -> nnx.State:
    """A module's state, less the adapters' slots, which change on their own."""
    return nnx.state(module, ... if adapters is None else nnx.Not(nnx.LoRAParam))

"""Owns what is on the device, and launches steps without waiting for them."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxattn as ja
from jaxattn._support import undo
from jaxattn.engine._model import Model
from jaxattn.engine._sampling import Draw, choose, pack
from jaxattn.engine._scheduler import Step
from jaxattn.models import Adapters

_Leaves = list[jax.Array]
Results = tuple[jax.Array, jax.Array]  # Each row's token and log-probability.


class Runner:
    """The jitted functions of a model. `jitted` is `(weights, cache, meta, tokens, last, lora)`."""

    def __init__(
        self,
        model: Model,
        adapters: Adapters | None,
        options: dict[str, Any],
        on_compile: Callable[[str], None] | None,
    ) -> None:
        structure, vocab_size = jax.tree.structure(model.weights), model.vocab_size
        self._structure: object = structure
        _check_alive("The model's weights", model.weights, "Pass those that it returned.")
        self.weights = list(map(jnp.asarray, jax.tree.leaves(model.weights)))
        self._adapters = adapters
        self.cache: ja.KVCache | None = None  # What the last launch returned.
        self._last: jax.Array | None = None  # The tokens that the last step chose.
        apply, encoder = model.apply, model.encode  # Not `model`, whose weights may be replaced.

        def begin(
            weights: _Leaves, cache: ja.KVCache, meta: ja.AttentionMetadata
        ) -> tuple[object, ja.AttentionMetadata]:
            if on_compile is not None:  # This runs only when JAX traces a step.
                on_compile(describe(meta))
            return jax.tree.unflatten(structure, weights), ja.with_options(cache, meta, **options)

        def step(weights: Any, cache: Any, meta: Any, tokens: Any, last: Any, lora: Any) -> Any:
            tree, meta = begin(weights, cache, meta)
            tokens = jnp.where(tokens < 0, last[jnp.maximum(~tokens, 0)], tokens)
            rows = meta.last_rows[: meta.padded_tokens]  # There are no more sequences than tokens.
            logits, cache = apply(tree, tokens, cache, meta, rows, *lora)
            if logits.shape != (len(rows), vocab_size):
                raise ValueError(
                    f"The model gave logits of shape {logits.shape}. Return [len(rows), "
                    f"vocab_size], which is {(len(rows), vocab_size)} here."
                )
            return logits, cache

        def encode(
            weights: _Leaves, cache: ja.KVCache, meta: ja.AttentionMetadata, tokens: jax.Array
        ) -> ja.KVCache:
            tree, meta = begin(weights, cache, meta)
            return encoder(tree, tokens, cache, meta)  # type: ignore[misc]

        self.jitted = jax.jit(step, donate_argnames="cache")
        self._encode = jax.jit(encode, donate_argnames="cache")

    def launch(self, cache: ja.KVCache, step: Step) -> Results | None:
        """Replaces `self.cache`. A decoder step gives a token and log-probability for each row."""
        meta, seqs, self.cache = step.meta, step.meta.spec.max_seqs, cache
        tokens = meta.pad(step.tokens)
        try:
            if meta.encoding:
                self.cache = self._encode(self.weights, cache, meta, tokens)
                return None
            logits = self._decode(step, tokens)
        except (RuntimeError, ValueError):
            fix = "Pass the new ones to engine.set_weights, or give the engine a copy."
            _check_alive("The engine's weights", self.weights, fix)
            raise
        draws: list[Draw | None] = []
        for seq in step.counts:
            options = seq.request.sampling
            index = seq.cached - seq.limit + options.max_new_tokens
            draws.append(None if seq.row is None else (options, seq.key, seq.number, index))
        self._last, logprobs = _choose(logits, *pack(draws, len(logits)), seqs)
        for array in self._last, logprobs:
            array.copy_to_host_async()
        return self._last, logprobs

    def _decode(self, step: Step, tokens: np.ndarray) -> jax.Array:
        # Tokens from the host would compile apart from those that a step left on the device.
        last = self._last if self._last is not None else jnp.zeros_like(step.meta.last_rows)
        arguments = self.weights, self.cache, step.meta, tokens, last
        if self._adapters is None:
            logits, self.cache = self.jitted(*arguments, ())
            return logits
        own = [seq.request.adapter.slot if seq.request.adapter else -1 for seq in step.counts]
        slots = step.meta.pad(np.repeat(np.array(own, np.int32), [*step.counts.values()]), -1)
        with self._adapters.arrays() as arrays:
            logits, self.cache = self.jitted(*arguments, (arrays, slots))
        return logits

    def forget(self) -> None:
        """Drops the last step's results, which hold its error if it failed."""
        self.cache = self._last = None

    def set_weights(self, weights: object) -> None:
        leaves, structure = jax.tree.flatten_with_path(weights)
        if self._structure != structure:
            raise ValueError(
                "weights has another structure than the model's. Pass the same tree with new "
                "values, or make a new Engine."
            )
        _check_alive("weights", weights, "Pass those that it returned.")
        placed = []
        for (path, new), old in zip(leaves, self.weights, strict=True):
            if (np.shape(new), jnp.result_type(new)) != (old.shape, old.dtype):
                raise ValueError(
                    f"weights{jax.tree_util.keystr(path)} is {jnp.result_type(new)} "
                    f"{np.shape(new)}. Pass {old.dtype} {old.shape}, as in the model."
                )
            # Where an array lives, and whether it is tied there, is part of what jit compiles for.
            if old.committed:
                placed.append(jax.device_put(new, old.sharding))
            else:
                placed.append(jnp.asarray(np.asarray(new) if getattr(new, "committed", 0) else new))
        undo.keep_attributes(self)
        self.weights = placed


def is_deleted(tree: object) -> bool:
    arrays = (x for x in jax.tree.leaves(tree) if isinstance(x, jax.Array))
    return any(not isinstance(x, jax.core.Tracer) and x.is_deleted() for x in arrays)


def _check_alive(name: str, weights: object, fix: str) -> None:
    if is_deleted(weights):
        raise ValueError(
            f"{name} have been deleted, as when they are donated to a training step. {fix}"
        ) from None


def describe(meta: ja.AttentionMetadata) -> str:
    kind = "encoder" if meta.encoding else "decode" if meta.max_q_len == 1 else "prefill"
    return f"{meta.padded_tokens}-token {kind} step"


@functools.partial(jax.jit, static_argnums=3)
def _choose(logits: jax.Array, floats: jax.Array, ints: jax.Array, seqs: int) -> list[jax.Array]:
    return [jnp.pad(x, (0, seqs - len(x))) for x in choose(logits, floats, ints)]

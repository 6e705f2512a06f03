"""Owns what is on the device, and launches steps without waiting for them."""

import array
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxattn as ja
from jaxattn._support import undo
from jaxattn._support.compiling import compiler_options
from jaxattn.engine._model import Model
from jaxattn.engine._sampling import GREEDY, choose
from jaxattn.engine._scheduler import Step
from jaxattn.models import Adapters

_Leaves = list[jax.Array]


class Runner:
    """The jitted functions of a model.

    Attributes:
        jitted: `(weights, cache, meta, inputs, last, lora) -> (results, cache)`, which samples too.
            `inputs` is from `pack`, and `last` is the step before's results; see `read`.
    """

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
        self._last: jax.Array | None = None  # The last step's results.
        self._sent: tuple[list[int], jax.Array] | None = None  # Its tokens, and all its inputs.
        apply, encoder = model.apply, model.encode  # Not `model`, whose weights may be replaced.

        def begin(
            weights: _Leaves, cache: ja.KVCache, meta: ja.AttentionMetadata
        ) -> tuple[object, ja.AttentionMetadata]:
            if on_compile is not None:  # This runs only when JAX traces a step.
                on_compile(describe(meta))
            return jax.tree.unflatten(structure, weights), ja.with_options(cache, meta, **options)

        def step(weights: Any, cache: Any, meta: Any, inputs: Any, last: Any, lora: Any) -> Any:
            tree, meta = begin(weights, cache, meta)
            count = meta.padded_tokens
            rows = meta.last_rows[:count]  # There are no more sequences than tokens.
            tokens, slots, draws = jnp.split(inputs, [count, count if lora is None else 2 * count])
            tokens = jnp.where(tokens < 0, last[0, jnp.maximum(~tokens, 0)], tokens)
            lora = () if lora is None else (lora, slots)
            logits, cache = apply(tree, tokens, cache, meta, rows, *lora)
            if logits.shape != (len(rows), vocab_size):
                raise ValueError(
                    f"The model gave logits of shape {logits.shape}. Return [len(rows), "
                    f"vocab_size], which is {(len(rows), vocab_size)} here."
                )
            # The sampler compares logits with their maximum, so all must be rounded just once.
            logits = lax.optimization_barrier(logits)
            ids, logprobs = choose(logits, draws.reshape(len(rows), -1), meta.positions[rows])
            results = jnp.stack([ids, lax.bitcast_convert_type(logprobs, jnp.int32)])
            return jnp.pad(results, ((0, 0), (0, last.shape[1] - len(rows)))), cache

        def encode(
            weights: _Leaves, cache: ja.KVCache, meta: ja.AttentionMetadata, tokens: jax.Array
        ) -> ja.KVCache:
            tree, meta = begin(weights, cache, meta)
            return encoder(tree, tokens, cache, meta)  # type: ignore[misc]

        jit = functools.partial(jax.jit, compiler_options=compiler_options())
        self.jitted = jit(step, donate_argnames="cache")
        self._encode = jit(encode, donate_argnames="cache")

    def launch(self, cache: ja.KVCache, step: Step) -> jax.Array | None:
        """Replaces `self.cache`. A decoder step has results, which start for the host at once."""
        meta, self.cache = step.meta, cache
        try:
            if meta.encoding:
                self.cache = self._encode(self.weights, cache, meta, meta.pad(step.tokens))
                return None
            results = self._last = self._decode(step)
        except (RuntimeError, ValueError):
            fix = "Pass the new ones to engine.set_weights, or give the engine a copy."
            _check_alive("The engine's weights", self.weights, fix)
            raise
        results.copy_to_host_async()
        return results

    def _decode(self, step: Step) -> jax.Array:
        if self._sent is None or self._sent[0] is not step.tokens:
            self._sent = step.tokens, jax.device_put(pack(step, slots=self._adapters is not None))
        # Results from the host would compile apart from those that a step left on the device.
        last = self._last if self._last is not None else jnp.stack([0 * step.meta.last_rows] * 2)
        arguments = self.weights, self.cache, step.meta, self._sent[1], last
        if self._adapters is None:
            results, self.cache = self.jitted(*arguments, None)
            return results
        with self._adapters.arrays() as arrays:
            results, self.cache = self.jitted(*arguments, arrays)
        return results

    def forget(self) -> None:
        """Drops the last step's results, which hold its error if it failed."""
        self.cache = self._last = self._sent = None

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


def pack(step: Step, *, slots: bool) -> np.ndarray:
    """As int32: each token's id, then its adapter's slot if there are `slots`, then the draws."""
    count = step.meta.padded_tokens
    padding = count - len(step.tokens)
    words = step.tokens + [0] * padding
    if slots:
        for seq, tokens in step.counts.items():
            words += [seq.request.adapter.slot if seq.request.adapter else -1] * tokens
        words += [-1] * padding
    draws = [GREEDY if seq.row is None else seq.draw for seq in step.counts]
    draws += [GREEDY] * (min(count, step.meta.spec.max_seqs) - len(draws))
    return np.frombuffer(b"".join([array.array("i", words), *draws]), np.int32)


def read(results: jax.Array) -> tuple[list[int], list[float]]:
    """Each row's token and log-probability. This waits for their step."""
    ids, logprobs = np.asarray(results)
    return ids.tolist(), logprobs.view(np.float32).tolist()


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

"""Owns what is on the device, and launches steps without waiting for them."""

import array
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxattn as ja
from jaxattn._support import undo
from jaxattn._support.compiling import compiler_options
from jaxattn.engine._model import Model
from jaxattn.engine._options import Options, chosen_later
from jaxattn.engine._sampler import GREEDY, as_results, choose, logprobs_of
from jaxattn.engine._step import Sequence, Step
from jaxattn.models import Adapters

_Leaves = list[jax.Array]


class Launched(NamedTuple):
    """A decoder step that may still be running."""

    step: Step
    chosen: list[tuple[int, Sequence]]  # Rows of `results`, in a plain step.
    results: jax.Array
    likeliest: jax.Array | None = None
    logits: jax.Array | None = None  # If processors need them.


class Runner:
    """The jitted functions of a model, and its cache.

    Attributes:
        jitted: `(weights, cache, meta, inputs, last, lora, named) -> (results, cache, logits)`,
            which samples too. `inputs` is from `pack`, `named` from `named_rows`, and `last` is
            the step before's results.
    """

    def __init__(
        self,
        model: Model,
        adapters: Adapters | None,
        options: dict[str, Any],
        on_compile: Callable[[str], None] | None,
        new_cache: Callable[[], ja.KVCache] | None = None,
        draft_tokens: int = 0,
    ) -> None:
        structure, vocab_size = jax.tree.structure(model.weights), model.vocab_size
        self._structure: object = structure
        _check_alive("The model's weights", model.weights, "Pass those that it returned.")
        self.weights = list(map(jnp.asarray, jax.tree.leaves(model.weights)))
        self._adapters, self._new_cache, self._draft_tokens = adapters, new_cache, draft_tokens
        self.options = Options(vocab_size)
        self.cache: ja.KVCache | None = None  # What the last launch returned.
        self._homes: list[Any] = []  # Where the arrays of a cache that was freed were tied.
        self._last: jax.Array | None = None  # The last step's results.
        self._sent: tuple[list[int], jax.Array] | None = None  # Its tokens, and all its inputs.
        apply, encoder = model.apply, model.encode  # Not `model`, whose weights may be replaced.

        def begin(
            weights: _Leaves, cache: ja.KVCache, meta: ja.AttentionMetadata, width: int = 0
        ) -> tuple[object, ja.AttentionMetadata]:
            if on_compile is not None:  # This runs only when JAX traces a step.
                on_compile(describe(meta, width))
            return jax.tree.unflatten(structure, weights), ja.with_options(cache, meta, **options)

        def step(
            weights: Any,
            cache: Any,
            meta: Any,
            inputs: Any,
            last: Any,
            lora: Any,
            named: Any = None,
        ) -> Any:
            tree, meta = begin(weights, cache, meta, 0 if named is None else named.shape[1])
            count = meta.padded_tokens
            # There are no more sequences than tokens.
            rows = meta.last_rows[:count] if named is None else named[0]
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
            logits, draws = lax.optimization_barrier(logits), draws.reshape(-1, len(GREEDY) // 4)
            ids, logprobs = choose(logits[: len(draws)], draws, meta.positions[rows[: len(draws)]])
            if named is not None:
                ids = jnp.where(named[1] < 0, jnp.pad(ids, (0, len(rows) - len(ids))), named[1])
                logprobs = logprobs_of(logits, ids[:, None])[:, 0]
            padding = (0, 0), (0, max(last.shape[1] - len(rows), 0))
            return jnp.pad(as_results(ids, logprobs), padding), cache, logits

        def encode(
            weights: _Leaves, cache: ja.KVCache, meta: ja.AttentionMetadata, tokens: jax.Array
        ) -> ja.KVCache:
            tree, meta = begin(weights, cache, meta)
            return encoder(tree, tokens, cache, meta)  # type: ignore[misc]

        jit = functools.partial(jax.jit, compiler_options=compiler_options())
        self.jitted = jit(step, donate_argnames="cache")
        self._encode = jit(encode, donate_argnames="cache")

    def live_cache(self) -> ja.KVCache:
        """Makes a new one if there is none, placed so that the compiled steps take it."""
        if self.cache is None:
            assert self._new_cache is not None
            leaves, structure = jax.tree.flatten(self._new_cache())
            tied = {device for x in self.weights if x.committed for device in x.devices()}
            # A step ties its results to the device that the weights are tied to.
            homes = self._homes or [tied.pop() if len(tied) == 1 else None] * len(leaves)
            leaves = [
                x if x.committed or home is None else jax.device_put(x, home, donate=True)
                for x, home in zip(leaves, homes, strict=True)
            ]
            self.cache = jax.tree.unflatten(structure, leaves)
        return self.cache

    def launch(self, cache: ja.KVCache, step: Step, *, warming: bool = False) -> Launched | None:
        """Replaces `self.cache`. A decoder step has results, which start for the host at once."""
        meta, self.cache = step.meta, cache
        # Results from the host would compile apart from those that a step left on the device.
        last = self._last if self._last is not None else jnp.stack([0 * meta.last_rows] * 2)
        seqs = meta.spec.max_seqs
        rows = min(step.width or min(meta.padded_tokens, seqs), seqs * (self._draft_tokens + 1))
        try:
            if meta.encoding:
                self.cache = self._encode(self.weights, cache, meta, meta.pad(step.tokens))
                return None
            results, logits = self._decode(step, last, rows)
        except (RuntimeError, ValueError):
            fix = "Pass the new ones to engine.set_weights, or give the engine a copy."
            _check_alive("The engine's weights", self.weights, fix)
            raise
        if warming:
            self.options.warm_up(logits, results, last, rows)
        if step.spans:
            results = self.options.penalise(step, logits, results, last, rows)
            processed = any(span.seq.request.sampling.logit_processors for span in step.spans)
            likeliest = self.options.likeliest(step, logits, rows)
            launched = Launched(step, [], results, likeliest, logits if processed else None)
        else:
            chosen = [(s.row, s) for s in step.counts if s.row is not None]
            launched = Launched(step, chosen, results)
        self._last = results[:, :seqs] if step.width > seqs else results
        results.copy_to_host_async()
        return launched

    def _decode(self, step: Step, last: jax.Array, rows: int) -> tuple[jax.Array, jax.Array]:
        if self._sent is None or self._sent[0] is not step.tokens:
            inputs = pack(step, rows, slots=self._adapters is not None)
            self._sent = step.tokens, jax.device_put(inputs)
        arguments = self.weights, self.cache, step.meta, self._sent[1], last
        named = named_rows(step) if step.width else None
        if self._adapters is None:
            results, self.cache, logits = self.jitted(*arguments, None, named)
            return results, logits
        with self._adapters.arrays() as arrays:
            results, self.cache, logits = self.jitted(*arguments, arrays, named)
        return results, logits

    def forget(self) -> None:
        """Drops the last step's results, which hold its error if it failed."""
        self.cache = self._last = self._sent = None

    def free(self) -> None:
        """Deletes the cache, once the steps that use it have run."""
        if self.cache is not None:
            leaves = jax.tree.leaves(jax.block_until_ready(self.cache))
            self._homes = [x.sharding if x.committed else None for x in leaves]
            self.cache = self._sent = None
            for leaf in leaves:
                leaf.delete()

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


def pack(step: Step, rows: int, *, slots: bool) -> np.ndarray:
    """As int32: each token's id, then any `slots` of their adapters, then `rows` draws."""
    count = step.meta.padded_tokens
    padding = count - len(step.tokens)
    words = step.tokens + [0] * padding
    if slots:
        for seq, tokens in step.counts.items():
            words += [seq.request.adapter.slot if seq.request.adapter else -1] * tokens
        words += [-1] * padding
    if step.spans:
        draws = [GREEDY] * rows
        for seq, row, _, _, size in step.spans:
            if seq.draw is not GREEDY and not chosen_later(seq):
                draws[row : row + size] = [seq.draw] * size
    else:
        draws = [GREEDY if seq.row is None else seq.draw for seq in step.counts]
        draws += [GREEDY] * (rows - len(draws))
    return np.frombuffer(b"".join([array.array("i", words), *draws]), np.int32)


def named_rows(step: Step) -> np.ndarray:
    """`[2, width]`: the token of each row of logits, and the id to score there, or -1."""
    named = np.full((2, step.width), [[0], [-1]], np.int32)
    for seq, row, place, position, size in step.spans:
        named[0, row : row + size] = range(place, place + size)
        if seq.request._scores:
            named[1, row : row + size] = seq.request.prompt[position + 1 : position + size + 1]
    return named


def is_deleted(tree: object) -> bool:
    arrays = (x for x in jax.tree.leaves(tree) if isinstance(x, jax.Array))
    return any(not isinstance(x, jax.core.Tracer) and x.is_deleted() for x in arrays)


def _check_alive(name: str, weights: object, fix: str) -> None:
    if is_deleted(weights):
        raise ValueError(
            f"{name} have been deleted, as when they are donated to a training step. {fix}"
        ) from None


def describe(meta: ja.AttentionMetadata, width: int = 0) -> str:
    kind = "encoder" if meta.encoding else "decode" if meta.max_q_len == 1 else "prefill"
    return f"{meta.padded_tokens}-token {kind} step" + f" with {width} rows of logits" * bool(width)

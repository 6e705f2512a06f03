"""The options that work on a step's logits, in small launches after it.

So the step itself is the same for every request, and is compiled once.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxattn.engine._sampler import GREEDY, as_results, choose, logprobs_of
from jaxattn.engine._sampling import HUGE
from jaxattn.engine._step import Sequence, Step

_USUAL_TOP = 32  # Any `top_logprobs` up to this shares one program.


class Options:
    def __init__(self, vocab_size: int) -> None:
        self._vocab_size, self._bytes = vocab_size, -(-vocab_size // 8)

    def penalise(
        self, step: Step, logits: jax.Array, results: jax.Array, last: jax.Array, rows: int
    ) -> jax.Array:
        """`results`, with the tokens of requests that have a penalty chosen again.

        Only the first `rows` can be theirs. Those with processors are left to `process`.
        """
        spans = [s for s in step.spans if _penalised(s.seq)]
        if not spans:
            return results
        seen, draws, ints, penalties = self._blank(rows)
        for seq, row, place, position, size in spans:
            own, tokens = slice(row, row + size), step.tokens[place : place + size]
            seen[own], penalties[own] = self._seen(seq), seq.request.sampling.repetition_penalty
            for later, token in enumerate(tokens[1:], row + 1):
                seen[later : own.stop, token // 8] |= 1 << token % 8
            draws[own] = np.frombuffer(seq.draw, np.int32)
            ints[:, own] = tokens, range(position, position + size)
        return _penalise(logits, results, last, seen, draws, ints, penalties)

    def likeliest(self, step: Step, logits: jax.Array, rows: int) -> jax.Array | None:
        """Int32 `[2, rows, n]`, like a step's results, if any request wants them."""
        most = max((span.seq.request.sampling.top_logprobs for span in step.spans), default=0)
        if not most:
            return None
        count = min(max(_USUAL_TOP, 1 << (most - 1).bit_length()), self._vocab_size)
        return _likeliest(logits, rows, count)

    def process(
        self, seq: Sequence, logits: jax.Array, row: int, chosen: int, logprob: float
    ) -> tuple[int, float]:
        """Runs a request's processors on a row, and chooses its token again."""
        sampling = seq.request.sampling
        own = np.asarray(_row(logits, row))
        scores, ids = own.copy(), seq.ids(0, seq.known)
        if sampling.repetition_penalty != 1:
            with np.errstate(over="ignore"):
                scores[ids] = _with_penalty(np, own[ids], np.float32(sampling.repetition_penalty))
        for processor in sampling.logit_processors:
            scores = _checked(processor(ids.copy(), scores), self._vocab_size)
        token = int(scores.argmax())  # The first NaN, if there is one.
        if not np.isfinite(scores[token]):
            raise ValueError(
                f"The logit processors left no token to choose: the highest is {scores[token]}. "
                "Rule tokens out with -inf, and leave at least one finite."
            )
        if sampling.temperature:
            draw, position = np.frombuffer(seq.draw, np.int32), np.array([seq.known - 1], np.int32)
            token = np.asarray(_choose(scores[None], draw[None], position)[0]).item()
        return token, logprob + float(own[token] - own[chosen])

    def warm_up(self, logits: jax.Array, results: jax.Array, last: jax.Array, rows: int) -> None:
        _penalise(logits, results, last, *self._blank(rows))
        _likeliest(logits, rows, min(_USUAL_TOP, self._vocab_size))
        _choose(np.asarray(_row(logits, 0))[None], self._blank(1)[1], np.zeros(1, np.int32))

    def _blank(self, rows: int) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        seen, ints = np.zeros((rows, self._bytes), np.uint8), np.zeros((2, rows), np.int32)
        return seen, np.zeros((rows, len(GREEDY) // 4), np.int32), ints, np.ones(rows, np.float32)

    def _seen(self, seq: Sequence) -> np.ndarray:
        if seq.seen is None:
            seq.seen = np.zeros(self._bytes, np.uint8)
        ids, seq.marked = np.array(seq.ids(seq.marked, seq.known), np.int64), seq.known
        np.bitwise_or.at(seq.seen, ids // 8, (1 << ids % 8).astype(np.uint8))
        return seq.seen


def chosen_later(seq: Sequence) -> bool:
    """Whether the step's own choice will be replaced, so that it need draw no noise."""
    return _penalised(seq) or bool(seq.request.sampling.logit_processors)


def _penalised(seq: Sequence) -> bool:
    sampling = seq.request.sampling
    return sampling.repetition_penalty != 1 and not sampling.logit_processors


def _checked(scores: object, vocab_size: int) -> np.ndarray:
    if np.shape(scores) != (vocab_size,):  # type: ignore[call-overload]
        raise ValueError(
            f"A logit processor must return {vocab_size} logits; got {type(scores).__name__} of "
            f"shape {np.shape(scores)}."  # type: ignore[call-overload]
        )
    return np.array(scores, np.float32)


def _with_penalty(xp: Any, logits: Any, penalty: Any) -> Any:
    changed = xp.clip(xp.where(logits < 0, logits * penalty, logits / penalty), -HUGE, HUGE)
    return xp.where(xp.isfinite(logits), changed, logits)


@jax.jit
def _penalise(
    logits: jax.Array,
    results: jax.Array,
    last: jax.Array,
    seen: jax.Array,
    draws: jax.Array,
    ints: jax.Array,
    penalties: jax.Array,
) -> jax.Array:
    """`ints` are each row's own token, which the host may not have yet, and its position."""
    logits, (newest, positions) = logits[: len(seen)].astype(jnp.float32), ints
    newest = jnp.where(newest < 0, last[0, jnp.maximum(~newest, 0)], newest)
    seen = jnp.unpackbits(seen, axis=1, count=logits.shape[1], bitorder="little").astype(bool)
    seen |= jnp.arange(logits.shape[1], dtype=jnp.int32)[None] == newest[:, None]
    scores = jnp.where(seen, _with_penalty(jnp, logits, penalties[:, None]), logits)
    ids = choose(lax.optimization_barrier(scores), draws, positions)[0]
    again = as_results(ids, logprobs_of(logits, ids[:, None])[:, 0])
    own = results.at[:, : len(seen)]
    return own.set(jnp.where(penalties[None] != 1, again, own.get()))


@jax.jit(static_argnums=(1, 2))
def _likeliest(logits: jax.Array, rows: int, count: int) -> jax.Array:
    ids = lax.top_k(logits[:rows].astype(jnp.float32), count)[1]
    return as_results(ids, logprobs_of(logits[:rows], ids))


_row = jax.jit(lambda logits, row: logits[row].astype(jnp.float32))
_choose = jax.jit(choose)

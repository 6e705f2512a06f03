"""Runs the indexer's two kernels."""

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.indexed._scoring import score
from pallas_kernels.indexed._selecting import TURN, select
from pallas_kernels.indexed.operands import Tokens
from pallas_kernels.paged._operands import Paged
from pallas_kernels.schedule import cdiv
from pallas_kernels.target import Target

_SCORE_BYTES = 2**28  # A step with more scores than this takes its tokens a part at a time.


def best_keys(
    target: Target, keys: Paged, tokens: Tokens, *, best: int, max_q_len: int
) -> jax.Array:
    """int32 `[tokens, best]`: each token's best keys, as many as it sees, in no useful order."""
    count, room = len(tokens.q), cdiv(keys.table.shape[1] * keys.planes[0].shape[2], TURN) * TURN

    def part(own: Tokens) -> jax.Array:
        scores = score(target, keys, own, room=room, max_q_len=max_q_len)
        return select(target, scores, own.start, own.stop, best)

    parts = cdiv(count, max(_SCORE_BYTES // (4 * room), 1))
    if parts == 1:
        return part(tokens)

    def cut(x: jax.Array) -> jax.Array:
        x = jnp.pad(x, [(0, -count % parts), *[(0, 0)] * (x.ndim - 1)])
        return x.reshape(parts, -1, *x.shape[1:])

    return lax.collapse(lax.map(part, jax.tree.map(cut, tokens)), 0, 2)[:count]

"""The arrays of a backward pass, and which of its tiles meet. Plain JAX.

There are no sequences here. Queries are packed end to end, and so are keys. Each query sees one
range of all the keys, so a tile may span many short sequences and nothing is padded between them.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.schedule import bucket_of, cdiv
from pallas_kernels.scoring import Scoring
from pallas_kernels.sight import Sight

_FAR = 2**31 - 1


class Packing(NamedTuple):
    """Where the packed rows lie in the caller's arrays, and what they see.

    Attributes:
        sight: Of each packed query. Its numbers count among all the packed keys.
        first_key: int32 `[tokens]`: that of each query's sequence, for a dense bias.
        q_rows, k_rows: Each packed query's row in `q`, and each key's in `k` and `v`. The array's
            length is added for one that sees nothing, or that nothing sees, and so may hold
            anything. `None` if each is in its own place, and none is padding.
    """

    sight: Sight
    first_key: jax.Array
    q_rows: jax.Array | None
    k_rows: jax.Array | None


class Backward(NamedTuple):
    """With `p = exp(logits - lse)`, the logits' gradient is `p * (d_out @ v.T - delta)`."""

    q: jax.Array  # [tokens, heads, dim]
    k: jax.Array  # [keys, kv_heads, dim]
    v: jax.Array  # [keys, kv_heads, v_dim]
    d_out: jax.Array  # [tokens, heads, v_dim]
    lse: jax.Array  # float32 [tokens, heads], sinks included
    delta: jax.Array  # float32 [tokens, heads]: `out · d_out`, less the gradient of `lse`
    scoring: Scoring
    packing: Packing
    d_lse: jax.Array | None = None  # Given if the keys are all that `lse` was taken over.


class Gradients(NamedTuple):
    """Like the inputs, and 0 for padding. The last three are float32, or `None` if not wanted."""

    q: Any
    k: Any
    v: Any
    scale: Any = None
    bias: Any = None  # Of `scoring.bias.values`.
    args: Any = None  # Of `scoring.bias.score_floats`.


class Wanted(NamedTuple):
    """Which of the last three gradients are."""

    scale: bool = False
    bias: bool = False
    args: bool = False

    def arrays(self, scoring: Scoring) -> list[Any]:
        """What they are the gradients of, in float32; `None` for each of the others."""
        bias = scoring.bias
        every = scoring.scale, bias and bias.values, bias and bias.score_floats
        own = [each if wanted else None for each, wanted in zip(every, self, strict=True)]
        return jax.tree.map(lambda x: jnp.asarray(x, jnp.float32), own)


class Ranges(NamedTuple):
    """For each tile of one side, the other side's steps `[first, end)` that it meets.

    In those of `[clear_first, clear_end)`, which lie among them, every query sees every key.
    """

    first: jax.Array
    clear_first: jax.Array
    clear_end: jax.Array
    end: jax.Array


def key_steps(sight: Sight, *, queries: int, keys: int) -> Ranges:
    """For each tile of `queries` queries, in steps of `keys` keys."""
    start, stop, clear_start, clear_stop = _bounds(sight, queries)
    first = jnp.minimum(start, stop) // keys
    return _nested(first, -(-clear_start // keys), clear_stop // keys, -(-stop // keys))


def query_steps(sight: Sight, count: int, *, keys: int, queries: int) -> Ranges:
    """For each tile of `keys` among `count` keys, in steps of `queries` queries.

    The ranges are tight if later queries see later keys, as under all our masks, and safe if not.
    """
    start, stop, clear_start, clear_stop = _bounds(sight, queries)
    top = jnp.arange(cdiv(count, keys), dtype=jnp.int32) * keys
    bottom = top + (keys - 1)
    return _nested(
        bucket_of(lax.cummax(stop), top),
        bucket_of(lax.cummin(clear_stop, reverse=True), bottom),
        bucket_of(lax.cummax(clear_start), top),
        bucket_of(lax.cummin(start, reverse=True), bottom),
    )


def _bounds(sight: Sight, queries: int) -> tuple[jax.Array, ...]:
    """For each tile: the range of keys that any query sees, and then the one that all see."""
    draft = sight.stop if sight.first_draft is None else sight.first_draft
    spare = 0, -sight.stop.size % queries
    start, stop, draft = (jnp.pad(x, spare) for x in (sight.start, sight.stop, draft))
    sees = start < stop
    reached = lax.cummax(jnp.where(sees, stop, 0))  # An empty range there keeps the order.

    def tiles(x: jax.Array, otherwise: Any) -> jax.Array:
        return jnp.where(sees, x, otherwise).reshape(-1, queries)

    return (
        tiles(start, _FAR).min(axis=1),
        tiles(stop, 0).max(axis=1),
        tiles(start, reached).max(axis=1),
        tiles(jnp.minimum(stop, draft), reached).min(axis=1),
    )


def _nested(
    first: jax.Array, clear_first: jax.Array, clear_end: jax.Array, end: jax.Array
) -> Ranges:
    end = jnp.maximum(end, first)
    clear_first = jnp.clip(clear_first, first, end)
    return Ranges(first, clear_first, jnp.clip(clear_end, clear_first, end), end)


def take(x: jax.Array, rows: jax.Array, fill: float = 0.0) -> jax.Array:
    """`x[rows]`, with `fill` for those past the end."""
    return x.at[rows].get(mode="fill", fill_value=fill, wrap_negative_indices=False)


def padded_rows(rows: jax.Array | None, count: int, multiple: int) -> jax.Array:
    """`Packing.q_rows` or `k_rows`, and then distinct rows that lie nowhere."""
    place = jnp.arange(count + -count % multiple, dtype=jnp.int32)
    return jnp.concatenate([place[:count] if rows is None else rows, place[count:] + count])

"""Which keys each query sees: by a static rule, or spelled out token by token."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

HIDDEN = 2**31 - 1  # In `Sight.drafts`, in place of a distance.


class Visibility(NamedTuple):
    """All keys, or those up to the query's position, within a `window` and within its `chunk`."""

    causal: bool
    window: int | None = None
    chunk: int | None = None

    @property
    def reach(self) -> int | None:
        """The most keys that one query sees, if there is a limit."""
        return min(filter(None, (self.window, self.chunk)), default=None)

    def keys(self, position: jax.Array, kv_len: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The visible range `[start, stop)`, for a position below `kv_len`."""
        start = zero = position * 0
        if self.window is not None:
            start = jnp.maximum(position + 1 - self.window, 0)
        if self.chunk is not None:
            own = jnp.maximum(position, 0)
            start = jnp.maximum(start, own - lax.rem(own, jnp.int32(self.chunk)))
        return start, jnp.maximum(position + 1, 0) if self.causal else zero + kv_len


class Sight(NamedTuple):
    """Each token's position, and the keys `[start, stop)` that it sees. All int32 `[tokens]`.

    A key's *distance* is its position minus the query's, and its position is its index, except in
    a tree. There, key `first_draft + i` has the distance `drafts[token, i]`, or is `HIDDEN`.
    """

    position: jax.Array
    start: jax.Array
    stop: jax.Array
    first_draft: jax.Array | None = None
    drafts: jax.Array | None = None  # [tokens, most drafts]

    def within(self, start: jax.Array | int, stop: jax.Array | int) -> "Sight":
        """The same, without the keys outside `[start, stop)`."""
        return self._replace(
            start=jnp.maximum(self.start, start), stop=jnp.minimum(self.stop, stop)
        )

    def shifted(self, keys: jax.Array) -> "Sight":
        """The same, where this many other keys come before each token's."""
        moved = jax.tree.map(lambda x: x + keys, self._replace(drafts=None))
        return moved._replace(drafts=self.drafts)

    def look(self, key: jax.Array) -> tuple[jax.Array, jax.Array]:
        """For each token and each key, `[keys]` or `[tokens, keys]`: is it visible, and how far."""
        key = key[None] if key.ndim == 1 else key
        visible = (key >= self.start[:, None]) & (key < self.stop[:, None])
        distance = key - self.position[:, None]
        if self.drafts is not None and self.first_draft is not None:
            draft = key - self.first_draft[:, None]
            listed = jnp.take_along_axis(self.drafts, jnp.maximum(draft, 0), axis=1, mode="clip")
            distance = jnp.where(draft >= 0, listed, distance)
            visible &= distance != HIDDEN
        return visible, distance

    def over(self, first: jax.Array, last: jax.Array, *, most: int) -> tuple[jax.Array, ...]:
        """For the tokens `first` to `last`: the range that any sees, then the one that all see."""
        step = jnp.arange(most, dtype=jnp.int32).reshape((most,) + (1,) * first.ndim)
        token = jnp.clip(jnp.minimum(first[None] + step, last[None]), 0, self.start.size - 1)
        start, stop = self.start[token], self.stop[token]
        any_stop = jnp.where(start < stop, stop, 0).max(axis=0)
        any_start = jnp.where(start < stop, start, any_stop[None]).min(axis=0)
        if self.first_draft is not None:
            stop = jnp.minimum(stop, self.first_draft[token])
        return any_start, any_stop, start.max(axis=0), jnp.maximum(stop.min(axis=0), 0)

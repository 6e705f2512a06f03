"""A step's metadata as a pytree. It holds arrays and hashable static fields only."""

import dataclasses
import math
from collections.abc import Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxattn._core import checks
from jaxattn._core.batch import Batch
from jaxattn._core.errors import Unsupported
from jaxattn._core.masks import Causal, Mask
from jaxattn._core.mesh import Axis
from jaxattn.cache._kv_cache import KVCache, check_cache
from jaxattn.cache._slots import Ring, Slots
from jaxattn.cache._spec import CacheSpec

_STATIC = {"static": True}


class Padding(NamedTuple):
    """How a fixed batch's `[B, T]` tokens, flattened, map to packed rows and back."""

    source: jax.Array  # int32 [B * T]: the token in each packed row
    row: jax.Array  # int32 [B * T]: each token's packed row
    too_long: jax.Array  # bool [B * T]: the packed row's sequence has outgrown the cache


class Prompts(NamedTuple):
    """One entry for each sequence."""

    lens: Any  # int32: the length of its prompt
    evicted: Any  # int32: how many of those tokens a pool with a `prompt_budget` has lost


class Reservation(NamedTuple):
    """The state of a reserved decode loop: one entry for each row."""

    serial: jax.Array  # int32: which of the manager's reservations this is
    start: jax.Array  # int32: its length when the pages were reserved
    length: jax.Array  # int32: its length before this step
    limit: jax.Array  # int32: the length that its pages allow
    active: jax.Array  # bool: whether it takes part in this step


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Rows:
    """What `ja.uncached` was given. With the positions, it is all that a layer reads."""

    valid: Any
    max_segments: int | None = dataclasses.field(metadata=_STATIC)  # None with no documents.
    head_axis: Axis = dataclasses.field(metadata=_STATIC)
    batch_axis: Axis = dataclasses.field(metadata=_STATIC)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class AttentionMetadata:
    """One step, as every layer sees it. From `ja.metadata`, `ja.uncached` or a `CacheManager`.

    Attributes:
        spec: That of the cache.
        positions: int32, one per row of `q`, for RoPE. Padding has position 0.
        last_rows: int32, one per sequence: its last new token, as an index into the rows of `q`
            (flattened, for a fixed batch). Meaningless for a sequence with no new token.
        max_q_len: A static bound on one sequence's new tokens; 1 in a pure decode step.
        encoder_lens: int32, one per sequence: the length of its encoder input. `None` with no
            cross layers.
        encoding: Whether this is an encoder step, whose tokens go to the cross layers.
        mask, cascade, batch_invariant: The defaults of `attend`; see `ja.with_options`.
    """

    spec: CacheSpec = dataclasses.field(metadata=_STATIC)
    positions: jax.Array
    last_rows: jax.Array
    max_q_len: int = dataclasses.field(metadata=_STATIC)
    encoder_lens: jax.Array | None = None
    encoding: bool = dataclasses.field(default=False, metadata=_STATIC)
    mask: Mask = dataclasses.field(default_factory=Causal)
    cascade: bool = dataclasses.field(default=False, metadata=_STATIC)
    batch_invariant: bool = dataclasses.field(default=False, metadata=_STATIC)

    batch: Batch
    table_rows: jax.Array  # Each sequence's row in the cache's tables.
    padding: Padding | None = None  # None if the rows are packed already.
    reservation: Reservation | None = None
    prompts: Prompts | None = None  # In a manager's step, unless `spec.recomputable`.
    slots: Slots | None = None  # With recurrent layers.
    ring: Ring | None = None  # With those, in a reservation.
    rows: Rows | None = None  # With no cache.
    promised: bool = dataclasses.field(default=False, metadata=_STATIC)  # A caller's `max_q_len`.
    plans: tuple[Any, ...] = ()  # What `ja.plan` worked out, for each of `planned`.
    planned: tuple[Hashable, ...] = dataclasses.field(default=(), metadata=_STATIC)

    @property
    def uncached(self) -> bool:
        """Whether it is from `ja.uncached`, and so goes with `cache=None`."""
        return self.rows is not None

    @property
    def padded_tokens(self) -> int:
        """How many rows `q` has, padding included."""
        return math.prod(self.positions.shape)

    @property
    def q_starts(self) -> jax.Array:
        """int32 `[seqs + 1]`: where each sequence starts in `q`, or a fixed batch's `pack(q)`."""
        self._check_one_shard("q_starts")
        if self.reservation is not None:
            raise ValueError("A reserved step has no q_starts: row i of q is sequence i's.")
        return self.batch.q_starts

    @property
    def active(self) -> jax.Array:
        """bool `[padded_tokens]`: the rows that take part in a step of `CacheManager.reserve`."""
        if self.reservation is None:
            raise ValueError("Only a step from manager.reserve or ja.advance has `active`.")
        return self.reservation.active

    def pad(self, values: Any, fill: Any = 0) -> Any:
        """Pads a row for each of a managed step's tokens, such as their ids, to `padded_tokens`.

        A list or a NumPy array stays on the host. A list of ints becomes int32.
        """
        self._check_one_shard("pad")
        if self.positions.ndim > 1:
            raise ValueError("A fixed batch's tokens have the shape of `valid`. Pass them as such.")
        if isinstance(values, range) and len(values) > self.padded_tokens:
            values = np.broadcast_to(0, len(values))  # For the error below, with nothing built.
        if not hasattr(values, "dtype"):
            values = np.asarray(values)
            if values.dtype == int or not values.size:
                if np.abs(values).max(initial=0) > checks.INT32_MAX:
                    raise ValueError("values has a number past int32. Pass a NumPy array.")
                values = values.astype(np.int32)
        if not values.ndim or len(values) > self.padded_tokens:
            raise ValueError(
                f"values has shape {values.shape}. Pass a row for each of the step's tokens, of "
                f"which there are at most {self.padded_tokens}."
            )
        xp = np if isinstance(values, np.ndarray) else jnp
        shape = self.padded_tokens - len(values), *values.shape[1:]
        return xp.concatenate([values, xp.full(shape, fill, values.dtype)])

    def pack(self, x: jax.Array) -> jax.Array:
        """A fixed batch's `[B, T, ...]` as `[B * T, ...]`, with its valid tokens end to end.

        That is how `ragged_attention` takes them. A step from `prepare` is left as it is.
        """
        self._check_one_shard("pack")
        lead = self.positions.ndim
        checks.same_shape("x", x, (*self.positions.shape, *x.shape[lead:]), "meta's tokens")
        if self.padding is None:
            return x
        return jnp.asarray(x).reshape(-1, *x.shape[lead:])[self.padding.source]

    def unpack(self, x: jax.Array) -> jax.Array:
        """Undoes `pack`."""
        self._check_one_shard("unpack")
        checks.same_shape("x", x, (self.padded_tokens, *x.shape[1:]), "meta's tokens, packed")
        if self.padding is None:
            return x
        return jnp.asarray(x)[self.padding.row].reshape(self.positions.shape + x.shape[1:])

    def _check_one_shard(self, name: str) -> None:
        if self.batch.shards != 1:
            raise Unsupported(
                f"meta.{name} needs all of a step's rows together, and a batch_axis splits them. "
                "Leave that out, or use it inside a shard_map over that axis."
            )


def check_any_step(cache: KVCache | None, meta: AttentionMetadata) -> None:
    """`check_step` for a function that also works with no cache."""
    if cache is not None:
        check_step(cache, meta)
    elif not isinstance(meta, AttentionMetadata) or not meta.uncached:
        raise TypeError("cache must be a ja.KVCache. It may be None with a meta from ja.uncached.")


def check_step(cache: KVCache, meta: AttentionMetadata) -> None:
    check_cache(cache, heads=True)
    if not isinstance(meta, AttentionMetadata):
        raise TypeError(
            f"meta must come from ja.metadata or manager.prepare, got {type(meta).__name__}."
        )
    if meta.uncached:
        raise ValueError("meta is from ja.uncached. Pass cache=None, or use ja.metadata.")
    fixed_rows = None if meta.positions.ndim == 1 else len(meta.positions)
    if meta.spec != cache.spec or fixed_rows != (cache.batch and len(cache.tables[0])):
        raise ValueError("meta was made for another cache. Make it from this one.")
    packed = meta.padded_tokens if meta.padding is None else meta.padding.row.size
    if meta.batch.shards < 1 or packed != meta.padded_tokens:
        raise ValueError("meta's arrays have been indexed or cut. Make a new one for those rows.")

"""Masks: which keys each query sees.

A sequence's queries are its last positions: query i of n sits at `kv_len - n + i`. `Causal` and
`Full` reach a backend as they are. The others are first spelled out, token by token, as a `Sight`.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxattn._core import checks
from jaxattn._core.batch import Batch
from jaxattn._core.custom import CustomMask
from pallas_kernels.sight import HIDDEN, Sight, Visibility


class _Local:
    """A mask that looks back no further than `window` keys, nor past the start of a `chunk`."""

    window: int | None
    chunk: int | None

    def __post_init__(self) -> None:
        checks.normalise_counts(self, optional=("window", "chunk"))

    @property
    def visibility(self) -> Visibility:
        limited = (size and min(size, checks.MAX_SEQ_LEN) for size in (self.window, self.chunk))
        return Visibility(True, *limited)


def _static() -> Any:
    return dataclasses.field(default=None, kw_only=True, metadata={"static": True})


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Causal(_Local):
    """Each query sees the keys up to its own: all, the last `window`, or those of its `chunk`.

    Three queries over five keys:

        Causal()      Causal(window=2)    Causal(chunk=3)
        x x x . .     . x x . .           x x x . .
        x x x x .     . . x x .           . . . x .
        x x x x x     . . . x x           . . . x x
    """

    window: int | None = None
    chunk: int | None = None

    def sight(self, batch: Batch, tokens: int) -> Sight:
        return _by_rule(self.visibility, batch, tokens)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Full:
    """Each query sees every key of its sequence."""

    @property
    def visibility(self) -> Visibility:
        return Visibility(False)

    def sight(self, batch: Batch, tokens: int) -> Sight:
        return _by_rule(self.visibility, batch, tokens)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Cached(_Local):
    """Like `Causal`, without the step's own tokens. Attend to those apart, and merge the two.

    Three queries over five keys:

        x x . . .
        x x . . .
        x x . . .
    """

    window: int | None = None
    chunk: int | None = None

    def sight(self, batch: Batch, tokens: int) -> Sight:
        cached = batch.cached[batch.locate(tokens)[0]]
        return _by_rule(self.visibility, batch, tokens).within(0, cached)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ImageSpans(_Local):
    """Like `Causal`, but the tokens of a span also see its later tokens, as in Gemma 3.

    `ids` has one integer or bool for each row of `q`. A span is a run of equal positive ids within
    a sequence; text has 0. Keep each span within one step. With `ids = [0, 1, 1]`:

        x x x . .
        x x x x x
        x x x x x
    """

    ids: jax.Array
    window: int | None = _static()
    chunk: int | None = _static()

    def sight(self, batch: Batch, tokens: int) -> Sight:
        sight = _by_rule(self.visibility, batch, tokens)
        seq, _, real = batch.locate(tokens)
        row = jnp.arange(tokens, dtype=jnp.int32)
        ends = (self.ids <= 0) | (self.ids != jnp.roll(self.ids, -1))
        ends |= ~real | (row == batch.q_starts[seq + 1] - 1)
        last = lax.cummin(jnp.where(ends, row, tokens - 1), reverse=True)
        return sight._replace(stop=sight.stop[last])


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Tree(_Local):
    """For speculative decoding: new tokens see the cached ones, and each other as a matrix says.

    `visible[s, i, j]` is whether new token `i` of sequence `s` sees its new token `j`. It is bool
    `[seqs, n, n]`, or `[n, n]` for all sequences alike. A token's position is its depth: how many
    new tokens it sees, less itself. A sequence with more than `n` new tokens is a prompt, and is
    causal. A shorter prompt in the same step needs a lower triangle as its own matrix.

    A root with two children, over two cached keys:

        x x x . .
        x x x x .
        x x x . x
    """

    visible: jax.Array
    window: int | None = _static()
    chunk: int | None = _static()

    @classmethod
    def from_parents(
        cls, parents: Any, *, window: int | None = None, chunk: int | None = None
    ) -> "Tree":
        """Each token sees itself and its ancestors. `parents` is `[seqs, n]` or `[n]`.

        An entry is the index of an earlier new token, or -1 for a child of the cached ones.
        """
        parents = checks.from_list(parents)
        parents = checks.indices("parents", parents, "seqs, n" if np.ndim(parents) > 1 else "n")
        n = parents.shape[-1]
        if checks.known(parents):
            given = np.asarray(parents)
            if ((given < -1) | (given >= np.arange(n))).any():
                raise ValueError(f"parents must name an earlier token, or be -1; got {given}.")
        child, parent = jnp.indices((*parents.shape, n), jnp.int32)[-2:]
        visible = (child == parent) | (jnp.asarray(parents)[..., None] == parent)
        for _ in range((n - 1).bit_length()):  # Each pass doubles the generations.
            visible = (visible[..., None] & visible[..., None, :, :]).any(axis=-2)
        return cls(visible, window=window, chunk=chunk)

    def sight(self, batch: Batch, tokens: int) -> Sight:
        n = self.visible.shape[-1]
        seq, index, real = batch.locate(tokens)
        count, cached, kv_len = (x[seq] for x in (batch.spans.tokens, batch.cached, batch.kv_lens))
        exists = jnp.arange(n, dtype=jnp.int32)[None] < batch.spans.tokens[:, None]
        visible = self.visible & exists[:, None]
        depths = jnp.maximum(visible.sum(axis=2, dtype=jnp.int32) - 1, 0)
        own, drafted = jnp.clip(index - cached, 0, n - 1), count <= n
        position = jnp.where(drafted, cached + depths[seq, own], index)

        start, stop = self.visibility.keys(position, kv_len)
        theirs = cached[:, None] + depths[seq]
        sees = visible[seq, own] & (theirs >= start[:, None])
        return Sight(
            position=position,
            start=jnp.where(drafted, jnp.clip(cached, 0, start), start),
            stop=jnp.where(real, jnp.where(drafted, kv_len, stop), 0),
            first_draft=jnp.where(drafted, cached, kv_len),
            drafts=jnp.where(sees, theirs - position[:, None], HIDDEN),
        )


Rule = Causal | Full | Cached | ImageSpans | Tree
Mask = Rule | CustomMask


def rule_of(mask: Mask) -> Rule:
    """What a `CustomMask` narrows. Its function reaches a backend with the bias."""
    if not isinstance(mask, CustomMask):
        return mask
    return Causal(mask.window, mask.chunk) if mask.causal else Full()


def _by_rule(visibility: Visibility, batch: Batch, tokens: int) -> Sight:
    seq, position, real = batch.locate(tokens)
    start, stop = visibility.keys(position, batch.kv_lens[seq])
    return Sight(position, start, jnp.where(real, stop, 0))


def checked_mask(mask: Any, *, rows: tuple[int, ...], seqs: int) -> Mask:
    """`mask` with its arrays in full, for a `q` with these leading axes."""
    if not isinstance(mask, Mask):
        raise TypeError(
            "mask must be ja.Causal, ja.Full, ja.Cached, ja.ImageSpans or ja.Tree, or a "
            f"ja.CustomMask; got {mask!r}."
        )
    if isinstance(mask, ImageSpans):
        ids = checks.from_list(mask.ids)
        ids = ids.astype(np.int32) if getattr(ids, "dtype", None) == np.bool_ else ids
        ids = checks.indices("mask.ids", ids, "tokens" if len(rows) == 1 else "batch, tokens")
        checks.same_shape("mask.ids", ids, rows, "one for each row of q")
        return dataclasses.replace(mask, ids=ids)
    if isinstance(mask, Tree):
        visible = checks.from_list(mask.visible)
        checks.array("mask.visible", visible, "n, n" if np.ndim(visible) == 2 else "seqs, n, n")
        if visible.dtype != bool:
            raise TypeError(f"mask.visible must be bool, got {visible.dtype}. Use astype(bool).")
        shape = seqs, *[checks.count("mask.visible.shape[-1]", visible.shape[-1])] * 2
        checks.same_shape("mask.visible", visible, shape[-visible.ndim :], "[seqs, n, n]")
        return dataclasses.replace(mask, visible=jnp.broadcast_to(visible, shape))
    return mask

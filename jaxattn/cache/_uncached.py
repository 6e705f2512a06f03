"""Metadata for a batch that has no cache, as in training. Pure, so it runs inside `jit`."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec as P

from jaxattn._core import checks
from jaxattn._core.mesh import Axis, Placement, checked_axis, spec_of
from jaxattn.cache._fixed import checked_valid, lay_out
from jaxattn.cache._metadata import AttentionMetadata, Rows
from jaxattn.cache._spec import CacheSpec


def uncached(
    spec: CacheSpec,
    valid: jax.Array,
    segment_ids: jax.Array | None = None,
    *,
    max_segments: int = 64,
    head_axis: Axis = None,
    batch_axis: Axis = None,
) -> AttentionMetadata:
    """Describes whole sequences, for `attend` and the recurrent functions with `cache=None`.

    Those then have gradients. Their arrays are `[B, T, ...]`, as for a fixed batch.

    Args:
        spec: Gives each layer's shape, window and storage. Its capacities do not apply.
        valid: bool `[B, T]`: which tokens are real. Padding may lie anywhere.
        segment_ids: int32 `[B, T]`, for several documents in a row. A document is a run of valid
            tokens with one id. It sees no other, and its positions start at 0.
        max_segments: A static bound on a row's documents. Only batch-invariant mode and sparse
            layers need one. Past it, they raise an error or, inside `jit`, give the row NaN.
        head_axis, batch_axis: The Auto axes of the mesh that split the heads and the rows, or
            tuples of them. Explicit ones are found from the type of `q`.
    """
    if not isinstance(spec, CacheSpec):
        raise TypeError(f"spec must be a ja.CacheSpec, got {type(spec).__name__}.")
    valid = checked_valid(valid)
    checks.count("valid.shape[0]", len(valid))
    if segment_ids is not None:
        segment_ids = checks.indices("segment_ids", segment_ids, "batch, tokens")
        checks.same_shape("segment_ids", segment_ids, valid.shape, "that of valid")
    most = min(checks.count("max_segments", max_segments), valid.shape[1])
    axes = checked_axis("head_axis", head_axis), checked_axis("batch_axis", batch_axis)
    rows = Rows(None, None if segment_ids is None else most, *axes)
    return _describe(spec, Placement().following(valid, segment_ids), rows, valid, segment_ids)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _describe(
    spec: CacheSpec, placement: Placement, rows: Rows, valid: jax.Array, ids: jax.Array | None
) -> AttentionMetadata:
    def whole(valid: jax.Array, ids: jax.Array | None) -> dict[str, Any]:
        fields = packed(valid)
        if ids is not None:
            fields["positions"] = _in_documents(fields["positions"], valid, ids)
        return fields | {"table_rows": jnp.arange(len(valid), dtype=jnp.int32)}

    fields = placement.run(whole, (valid, ids), (P(), P()), P())
    fields["positions"] = placement.reshard(spec_of(valid), fields["positions"])
    rows = Rows(valid, rows.max_segments, rows.head_axis, rows.batch_axis)
    return AttentionMetadata(**fields, spec=spec, max_q_len=valid.shape[1], rows=rows)


def packed(valid: jax.Array) -> dict[str, Any]:
    """The fields of `AttentionMetadata` in which each row is one sequence."""
    return lay_out(jnp.zeros(len(valid), jnp.int32), valid, valid.shape[1])


def _in_documents(rank: jax.Array, valid: jax.Array, ids: jax.Array) -> jax.Array:
    """From each token's place among its row's valid ones to that in its document."""
    column = jnp.indices(valid.shape, jnp.int32)[1]
    latest = lax.cummax(jnp.where(valid, column, 0), axis=1)
    before = jnp.take_along_axis(ids, jnp.roll(latest, 1, axis=1), axis=1)
    return jnp.where(valid, rank - lax.cummax(jnp.where(ids != before, rank, 0), axis=1), 0)

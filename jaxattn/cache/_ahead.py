"""Decode steps in pages reserved ahead, with metadata that advances on the device."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec as P

from jaxattn._core import checks
from jaxattn._core.mesh import Placement
from jaxattn.cache._draft import Draft
from jaxattn.cache._fixed import lay_out
from jaxattn.cache._metadata import AttentionMetadata, Prompts, Reservation
from jaxattn.cache._slots import Ring, reserved_slots
from jaxattn.cache._spec import CacheSpec
from jaxattn.cache._step import send_edits


def advance(meta: AttentionMetadata, active: jax.Array | None = None) -> AttentionMetadata:
    """The metadata for the step after `meta`'s, in a reservation. Pure, so it runs in a loop.

    Args:
        meta: From `manager.reserve`, or from here. Its step counts as run.
        active: bool `[meta.padded_tokens]`: the rows that go on. One that has stopped stays
            stopped: it writes nothing, and its output is 0. By default all go on.

    A row that goes on past its reservation writes nothing, and its output is NaN. Options
    from `ja.with_options` carry over, and plans from `ja.plan` do not.
    """
    reservation = _reservation(meta)
    if active is not None:
        active = checks.from_list(active)
        checks.array("active", active, "rows")
        checks.same_shape("active", active, meta.positions.shape, "one for each row of q")
        if active.dtype != bool:
            raise TypeError(f"active must be bool, got {active.dtype}. Pass active.astype(bool).")
    placement = Placement().following(meta.positions)
    names = "table_rows", "encoder_lens", "prompts", "ring"
    fixed = {name: getattr(meta, name) for name in names}
    after = _describe(meta.spec, placement, fixed, reservation, active, ran=True)
    return dataclasses.replace(
        after, mask=meta.mask, cascade=meta.cascade, batch_invariant=meta.batch_invariant
    )


def reserved_metadata(
    draft: Draft,
    serial: int,
    rows: np.ndarray,
    lengths: np.ndarray,
    limits: np.ndarray,
    edits: Sequence[np.ndarray],
    encoder_lens: np.ndarray | None = None,
    prompts: Prompts | None = None,
    ring: Ring | None = None,
) -> AttentionMetadata:
    """Sends the edits, and describes the first step."""
    spec = draft.spec
    size = min(next((n for n in spec.buckets if n >= rows.size), spec.max_seqs), spec.max_seqs)

    def padded(x: Any, fill: int = 0) -> Any:
        rest = np.full((size - rows.size, *x.shape[1:]), fill)
        return np.concatenate([x, rest]).astype(np.int32)

    fixed = {"table_rows": rows, "encoder_lens": encoder_lens, "prompts": prompts}
    fixed, lengths, limits = jax.tree.map(padded, (fixed, lengths, limits))
    fixed["ring"] = jax.tree.map(functools.partial(padded, fill=-1), ring)
    state: Any = np.full(size, serial % 2**31, np.int32), lengths, lengths, limits, limits > 0
    send_edits(draft, edits)
    return _describe(spec, draft.placement, fixed, Reservation(*state), None, ran=False)


def tokens_written(meta: AttentionMetadata, serial: int) -> list[int]:
    """For each row of the reservation with this serial number."""
    reservation = _reservation(meta)
    if not checks.known(*reservation):
        raise TypeError("commit runs on the host. Return meta from the loop, and call it outside.")
    reservation = jax.device_get(reservation)
    if reservation.serial[0] != serial % 2**31:
        raise ValueError("meta is from another reservation. Pass the one that the loop returned.")
    return (reservation.length - reservation.start).tolist()


def _reservation(meta: Any) -> Reservation:
    if not isinstance(meta, AttentionMetadata) or meta.reservation is None:
        raise TypeError("meta must come from manager.reserve, or from ja.advance.")
    return meta.reservation


@functools.partial(jax.jit, static_argnames=("spec", "placement", "ran"))
def _describe(
    spec: CacheSpec,
    placement: Placement,
    fixed: dict[str, Any],  # The fields that no step changes.
    before: Reservation,
    active: jax.Array | None,
    *,
    ran: bool,
) -> AttentionMetadata:
    def shard(fixed: Any, before: Reservation, active: jax.Array | None) -> Any:
        wrote = before.active & (before.length < before.limit) & ran
        now = before._replace(
            length=before.length + wrote.astype(jnp.int32),
            active=before.active if active is None else before.active & active,
        )
        fields = lay_out(now.length, now.active[:, None], now.limit)
        fields["positions"] = fields["positions"][:, 0]
        if (ring := fixed["ring"]) is not None:
            fields["slots"] = reserved_slots(spec, ring, now.start, now.length, fields["batch"])
        return AttentionMetadata(**fields, **fixed, spec=spec, max_q_len=1, reservation=now)

    return placement.run(shard, (fixed, before, active), (P(), P(), P()), P())

"""Sends a managed step to the device: one packed array in, updated tables and metadata out.

Each array handed to JAX is new. On the CPU it is read in place, after the call has returned.
"""

import bisect
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec as P

from jaxattn._core import checks
from jaxattn._core.batch import Batch
from jaxattn._core.mesh import Placement
from jaxattn._support import undo
from jaxattn.cache._draft import Draft
from jaxattn.cache._metadata import AttentionMetadata, Prompts
from jaxattn.cache._slots import Slots
from jaxattn.cache._spec import CacheSpec

_EDITS_AT_ONCE = 4096
Arrays = tuple[jax.Array, ...]


def bucket(buckets: Sequence[int], total: int, pad_to: int) -> int:
    """The smallest of `buckets` that holds both numbers of tokens."""
    if checks.count("pad_to", pad_to, least=0) > buckets[-1]:
        raise ValueError(f"pad_to={pad_to} is past the largest bucket. Pass at most {buckets[-1]}.")
    if (size := buckets[bisect.bisect_left(buckets, max(total, pad_to))]) > checks.MAX_SEQ_LEN:
        raise ValueError(f"A step of {size} tokens is past the limit of {checks.MAX_SEQ_LEN}.")
    return size


@undo.uninterrupted
def send_step(
    draft: Draft,
    table_rows: np.ndarray,
    kv_lens: np.ndarray,
    counts: np.ndarray,
    edits: Sequence[np.ndarray],
    *,
    tokens: int,
    decode: bool,
    encoder_lens: np.ndarray | None = None,
    prompts: Prompts | None = None,
    slots: Slots | None = None,
    encoding: bool = False,
) -> AttentionMetadata:
    """Each pool's `edits` are `[3, n]`: table rows, columns and page ids.

    The packed array holds the rows of `by_seq`, then `q_starts`, the positions, any slots to
    write, and the edits.
    """
    spec, seqs, ends = draft.spec, draft.spec.max_seqs, counts.cumsum()
    room = tokens // spec.page_size + min(tokens, seqs)
    if any(edit.shape[1] > room for edit in edits):  # A row that came with pages.
        send_edits(draft, [edit[:, room:] for edit in edits])

    by_seq: dict[str, Any] = {"table_rows": table_rows, "kv_lens": kv_lens}
    by_seq["last_rows"] = np.maximum(ends - 1, 0)
    if encoder_lens is not None:
        by_seq["encoder_lens"] = encoder_lens
    if prompts is not None:
        by_seq |= prompts._asdict()
    if slots is not None:
        by_seq["reads"] = slots.reads + 1  # The zeros past the step's become -1.
    starts_at, total = len(by_seq) * seqs, ends.item(-1) if ends.size else 0
    positions_at = starts_at + seqs + 1
    packed = _pack(spec, edits, 0, room, header=positions_at + tokens * (2 if slots else 1))
    packed[:starts_at].reshape(-1, seqs)[:, : counts.size] = [*by_seq.values()]
    q_ends = packed[starts_at + 1 : positions_at]
    q_ends[: counts.size], q_ends[counts.size :] = ends, total
    packed[positions_at:][:total] = (kv_lens - ends).repeat(counts) + np.arange(total)
    if slots is not None:
        packed[positions_at + tokens :][:total] = slots.writes + 1

    draft.tables, rows, q_starts, positions, writes = _unpack(
        draft.tables, packed, draft.placement, len(by_seq), tokens, slots is not None
    )
    sent = dict(zip(by_seq, rows, strict=True))
    return AttentionMetadata(
        spec=spec,
        positions=positions,
        last_rows=sent["last_rows"],
        max_q_len=min(tokens, spec.pools[-1].window) if encoding else 1 if decode else tokens,
        encoder_lens=sent.get("encoder_lens"),
        encoding=encoding,
        batch=Batch(sent["kv_lens"], q_starts),
        table_rows=sent["table_rows"],
        prompts=prompts and Prompts(sent["lens"], sent["evicted"]),
        slots=slots and Slots(sent["reads"], writes),
    )


@undo.uninterrupted
def send_edits(draft: Draft, edits: Sequence[np.ndarray]) -> None:
    """Applies any number of edits to the tables, with one compilation."""
    for start in range(0, max(1, *(edit.shape[1] for edit in edits)), _EDITS_AT_ONCE):
        packed = _pack(draft.spec, edits, start, _EDITS_AT_ONCE)
        draft.tables = _edit(draft.tables, packed, draft.placement)


def _pack(
    spec: CacheSpec, edits: Sequence[np.ndarray], start: int, room: int, *, header: int = 0
) -> np.ndarray:
    """A header of zeros, and then each pool's edits from `start` on, padded to `room`."""
    packed = np.zeros(header + len(edits) * 3 * room, np.int32)
    padded = packed[header:].reshape(len(edits), 3, room)
    padded[:, 0] = spec.max_seqs  # An edit outside the table is dropped.
    for pool, edit in enumerate(edits):
        part = edit[:, start : start + room]
        padded[pool, :, : part.shape[1]] = part
    return packed


def _edited(tables: Arrays, packed: jax.Array) -> Arrays:
    return tuple(
        table.at[rows, columns].set(pages, mode="drop", wrap_negative_indices=False)
        for table, (rows, columns, pages) in zip(
            tables, packed.reshape(len(tables), 3, -1), strict=True
        )
    )


@functools.partial(jax.jit, static_argnums=2, donate_argnums=0)
def _edit(tables: Arrays, packed: jax.Array, placement: Placement) -> Arrays:
    return placement.run(_edited, (tables, packed), (P(), P()), P())


@functools.partial(jax.jit, static_argnums=(2, 3, 4, 5), donate_argnums=0)
def _unpack(
    tables: Arrays, packed: jax.Array, placement: Placement, rows: int, tokens: int, slots: bool
) -> Any:
    def shard(tables: Arrays, packed: jax.Array) -> Any:
        seqs = len(tables[0])
        sizes = [*[seqs] * rows, seqs + 1, tokens, tokens * slots]
        *by_seq, q_starts, positions, writes, edits = jnp.split(packed, np.cumsum(sizes))
        if slots:
            by_seq[-1] -= 1
        return _edited(tables, edits), by_seq, q_starts, positions, writes - 1 if slots else None

    return placement.run(shard, (tables, packed), (P(), P()), P())

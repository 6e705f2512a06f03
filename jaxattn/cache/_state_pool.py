"""How recurrent layers share arrays, and how many states their pool gets."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from jaxattn._core.recurrent_spec import RecurrentSpec

if TYPE_CHECKING:
    from jaxattn.cache._spec import CacheSpec

_RELEASES_PER_ROW = 4
_SMALL_BYTES = 2**26


class StateStack(NamedTuple):
    """Recurrent layers with one spec. They share arrays, layer after layer."""

    layers: tuple[int, ...]
    kind: RecurrentSpec

    def arrays(
        self, slots: int, fixed_rows: int | None
    ) -> dict[str, tuple[tuple[int, ...], np.dtype]]:
        """The shape and dtype of each role, when each layer has that many slots.

        A fixed batch has no manager to say which length each slot's state is for. It keeps that in
        one more array for each role.
        """
        layers, arrays = len(self.layers), {}
        for role, shape in self.kind.shapes.items():
            arrays[role] = (layers * slots, *shape), self.kind.dtype
            if fixed_rows:
                lens = layers * fixed_rows, 1, slots // fixed_rows
                arrays[lens_role(role)] = lens, np.dtype(np.int32)
        return arrays


def lens_role(role: str) -> str:
    return f"{role}_lens"


def state_stacks_of(spec: CacheSpec) -> tuple[StateStack, ...]:
    members: dict[RecurrentSpec, list[int]] = {}
    for index, layer in enumerate(spec.layers):
        if isinstance(layer, RecurrentSpec):
            members.setdefault(layer, []).append(index)
    return tuple(StateStack(tuple(layers), kind) for kind, layers in members.items())


def states_per_seq(spec: CacheSpec) -> int:
    """A managed sequence's newest state, those of its rollback, and that before its last step."""
    return spec.max_rollback + 2


def snapshots_for(spec: CacheSpec, one_state: int, pages: int, paged_bytes: int) -> int:
    """The room for snapshots, beside full pools of `pages` pages."""
    if spec.max_snapshots is not None:
        return spec.max_snapshots
    useful = pages * spec.page_size // spec.snapshot_tokens + _RELEASES_PER_ROW * spec.max_seqs
    if spec.max_bytes is None:
        return min(useful, max(spec.max_seqs, max(paged_bytes, _SMALL_BYTES) // one_state))
    return min(useful, paged_bytes // one_state) if paged_bytes else pages - 1

"""A kernel's static description: the problem, the tunable parameters, and what follows."""

import contextlib
import dataclasses
import functools
import importlib.resources
import json
import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.schedule import cdiv
from pallas_kernels.sight import Visibility
from pallas_kernels.target import SMEM_BYTES, Target

ROWS = 64  # Query rows of one computing warpgroup.
MAX_HEAD_DIM = 256
_RESERVED_SMEM = 1024  # Barriers and alignment.


@dataclasses.dataclass(frozen=True)
class Tuning:
    """What can be varied without changing the result.

    Attributes:
        keys: Keys in one step.
        stages: Steps that shared memory holds at once.
        consumers: Computing warpgroups in a block, each with its own 64 rows.
        overlap: Run a step's softmax while the last step's values are multiplied (Hopper).
        q_in_registers: Keep the queries in registers rather than shared memory (Hopper).
        blocks_per_sm: How many workers share an SM when keys are split.
    """

    keys: int
    stages: int
    consumers: int = 1
    overlap: bool = False
    q_in_registers: bool = False
    blocks_per_sm: int = 1


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config:
    """One kernel. With `split`, long sequences are cut so that all SMs have equal work."""

    target: Target
    split: bool
    kv_heads: int
    group: int
    head_dim: int
    v_dim: int
    page_size: int
    max_q_len: int
    dtype: np.dtype
    visibility: Visibility
    tuning: Tuning

    @classmethod
    def tuned(cls, **fields: Any) -> "Config":
        """The config with the architecture's stored parameters, unless they are overridden."""
        phase = "decode" if fields["split"] else "prefill"
        by_size = _stored_tunings()[fields["target"].arch][phase]
        size = max(fields["head_dim"], fields["v_dim"])
        fitting = min((int(most) for most in by_size if int(most) >= size), default=MAX_HEAD_DIM)
        stored = Tuning(**by_size[str(fitting)])
        # The loader has registers for the ids of eight copies.
        keys = min(stored.keys, max(8 * math.gcd(fields["page_size"], stored.keys), 64))
        return cls(**fields, tuning=_override.value or dataclasses.replace(stored, keys=keys))

    @property
    def copy_rows(self) -> int:
        """Keys in one copy, which lies inside one page and one step."""
        return math.gcd(self.page_size, self.tuning.keys)

    @property
    def in_place(self) -> bool:
        """Whether TMA reads queries and writes outputs where they are, with no pass in XLA."""
        # A copy may start at any row of shared memory, and must be aligned to 128 bytes.
        aligned = self.head_dim == self.v_dim and self.head_dim * self.dtype.itemsize % 128 == 0
        possible = self.target.has_tma and not self.split and self.group <= ROWS and aligned
        return possible and self._smem_bytes(in_place=True) <= SMEM_BYTES[self.target.arch]

    @property
    def consumer_rows(self) -> int:
        """Live rows of a computing warpgroup: whole tokens, if they are copied in place."""
        return ROWS // self.group * self.group if self.in_place else ROWS

    @property
    def tile_rows(self) -> int:
        return self.consumer_rows * self.tuning.consumers

    @property
    def stored_rows(self) -> int:
        """Rows that a warpgroup writes to a slot. A decode tile has few live ones."""
        return min(ROWS, 8 * cdiv(self.max_q_len * self.group, 8)) if self.split else ROWS

    @property
    def stored_columns(self) -> int:
        """Fewer than 64 rows are stored through shared memory, this many columns at a time."""
        return math.gcd(self.v_dim, 32) if self.stored_rows < ROWS else self.v_dim

    @property
    def has_unmasked_loop(self) -> bool:
        """Decode waits for memory anyway, and with `mma` a second loop makes large heads spill."""
        return not self.split and (self.target.has_wgmma or self.v_dim <= 128)

    @property
    def registers(self) -> tuple[int, int] | None:
        """Registers of a computing and of the loading warpgroup, if an even share is too few."""
        if not self.target.has_tma or self.tuning.consumers == 1:
            return None
        return 232, 40

    def refusal(self) -> str | None:
        """Why no kernel can be built for this, if none can."""
        if self.dtype not in (jnp.bfloat16, jnp.float16):
            return f"the tensor cores take bfloat16 or float16, not {self.dtype}"
        # `cp.async` spreads a copy over all 128 threads, which needs at least 16 rows of 64.
        columns, rows = (16, 8) if self.target.has_tma else (64, 16)
        for size in self.head_dim, self.v_dim:
            if size % columns or size > MAX_HEAD_DIM:
                return f"head sizes must be multiples of {columns} up to {MAX_HEAD_DIM}, not {size}"
        if self.page_size % rows:
            return f"page_size must be a multiple of {rows}, not {self.page_size}"
        tuning = self.tuning
        sizes = (64, 128, 256) if self.target.has_wgmma else (32, 64, 128)
        if tuning.keys not in sizes or tuning.stages < 1 + tuning.overlap:
            return f"{tuning} needs keys in {sizes}, and a stage for each step in flight"
        if not 1 <= tuning.consumers <= (2 if self.target.has_tma and not self.split else 1):
            return f"{tuning} has too many consumers: only prefill with TMA can have two"
        if (tuning.overlap or tuning.q_in_registers) and not self.target.has_wgmma:
            return f"{tuning} needs Hopper's matmul"
        if (needed := self._smem_bytes(self.in_place)) > SMEM_BYTES[self.target.arch]:
            return (
                f"{tuning} needs {needed} bytes of shared memory, too many for {self.target.arch}"
            )
        return None

    def _smem_bytes(self, in_place: bool) -> int:
        tuning = self.tuning
        per_row = self.head_dim + (0 if self.target.has_wgmma else tuning.keys)
        per_row += self.v_dim if in_place else 0
        elements = tuning.stages * tuning.keys * (self.head_dim + self.v_dim)
        elements += tuning.consumers * ROWS * per_row
        staging = ROWS * self.stored_columns * 4 if self.stored_rows < ROWS else 0
        return elements * self.dtype.itemsize + staging + _RESERVED_SMEM


_override = jax.make_user_context(default_value=None)


@contextlib.contextmanager
def override_tuning(tuning: Tuning | None) -> Iterator[None]:
    """Traces every kernel inside with these parameters; with `None`, the stored ones."""
    with _override(tuning):
        yield


@functools.cache
def _stored_tunings() -> dict[str, Any]:
    """By architecture, then phase, then the largest head size that an entry serves."""
    return json.loads(importlib.resources.files(__package__).joinpath("tuning.json").read_text())

"""A backward pass's static description, and the kernels that it takes."""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from pallas_kernels.config import ROWS
from pallas_kernels.limits import MAX_HEAD_DIM, MAX_SOFT_CAP, RESERVED_SMEM
from pallas_kernels.scoring import BiasKind
from pallas_kernels.target import SMEM_BYTES, Target

TILE = 2 * ROWS  # Every tile and every step divides it.


class Job(NamedTuple):
    """One kernel. Each consumer holds 64 queries, or 64 keys, while the other side streams past.

    Attributes:
        outputs: The gradients that it sums: "q", "kv", "k" or "v".
        step: Rows of the other side in one step.
    """

    outputs: str
    step: int
    stages: int
    consumers: int

    @property
    def holds_keys(self) -> bool:
        return self.outputs != "q"

    @property
    def rows(self) -> int:
        return ROWS * self.consumers


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config:
    """The fields are those of the forward kernel's."""

    target: Target
    kv_heads: int
    group: int
    head_dim: int
    v_dim: int
    dtype: np.dtype
    tree: bool = False
    soft_cap: float | None = None
    bias: BiasKind | None = None
    custom_mask: bool = False
    custom_score: bool = False

    @property
    def plain(self) -> bool:
        """Whether a logit is the scaled score."""
        return self.soft_cap is None and self.bias is None and not self.custom_score

    @property
    def renormalises(self) -> bool:
        """Whether the logits may be so large that their log-sum-exp is too coarse to rely on.

        The queries' kernel then sums each row's weights, and every kernel divides by that.
        """
        return self.custom_score or self.bias is BiasKind.DENSE

    @property
    def has_unmasked_loop(self) -> bool:
        """A score function's slope may be NaN where a bias hides a key, as under a mask."""
        return not (self.custom_mask or (self.custom_score and self.bias))

    @property
    def jobs(self) -> tuple[Job, ...]:
        """No two blocks add to the same row, so there are no atomics and the bits never vary."""
        together = self._steps("kv")
        return tuple(map(self._job, ("q", "kv") if together else ("q", "k", "v")))

    def _steps(self, outputs: str) -> list[int]:
        """Those whose scores fit in the registers that the gradients leave, the longest first.

        A thread has half a register for each column of a tile. A step has two tiles of scores.
        """
        room = 384 if self.target.has_wgmma else 320
        room -= sum(self.v_dim if name == "v" else self.head_dim for name in outputs)
        least = 64 if self.target.has_wgmma else 32  # Hopper's products are at least that deep.
        longer = self.plain and outputs == "q" and self.head_dim <= 128
        steps = [2 * least] * longer + [least]
        return [step for step in steps if 2 * step <= room - 64 * (not self.plain)]

    def _job(self, outputs: str) -> Job:
        hopper = self.target.has_wgmma
        jobs = [
            Job(outputs, step, stages, consumers)
            for consumers in range(1 + hopper, 0, -1)
            for step in self._steps(outputs) or [64 if hopper else 32]
            for stages in ((3, 2) if self.target.has_tma else (2,))  # Else two blocks share an SM.
        ]
        return next((job for job in jobs if self._fits(job)), jobs[-1])

    def _fits(self, job: Job) -> bool:
        elements = (job.rows + job.stages * job.step) * (self.head_dim + self.v_dim)
        needed = elements * self.dtype.itemsize + job.stages * 1024 + RESERVED_SMEM
        return needed <= SMEM_BYTES[self.target.arch]

    def refusal(self) -> str | None:
        """Why no kernel can be built for this, if none can."""
        if self.dtype not in (jnp.bfloat16, jnp.float16):
            return f"the tensor cores take bfloat16 or float16, not {self.dtype}"
        multiple, *limits = (16, *[MAX_HEAD_DIM] * 2) if self.target.has_wgmma else (64, 192, 128)
        for size, most in zip((self.head_dim, self.v_dim), limits, strict=True):
            if size % multiple or size > most:
                return (
                    f"gradients need head sizes in multiples of {multiple} up to {most}, not {size}"
                )
        if self.soft_cap is not None and self.soft_cap > MAX_SOFT_CAP:
            return f"a soft_cap above {MAX_SOFT_CAP} would round small logits too much"
        return None

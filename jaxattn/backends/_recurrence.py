"""What a backend is given for a recurrent layer."""

import dataclasses
from collections.abc import Callable
from typing import Literal

import jax
import numpy as np

from pallas_kernels import Target, current_target
from pallas_kernels.recurrent.operands import Convolved, Gated

Inputs = Gated | Convolved
Rule = Literal["gated_delta_rule", "mamba2", "causal_conv"]
RowsRun = Callable[[Inputs, jax.Array, jax.Array], jax.Array]
_MOST_DRAFTS = 16


@dataclasses.dataclass(frozen=True, kw_only=True)
class Recurrence:
    """Everything static about one call on a recurrent layer, as one device sees it. Hashable.

    Attributes:
        rule: The name of the function that was called.
        tokens: Rows of the inputs, padding included.
        max_q_len: No sequence has more new tokens than this. 1 is a pure decode step.
        shape: Of one state: `(heads, k_dim, v_dim)`, or `(channels, inputs)`.
        dtype: Of the output.
        max_rollback: The state is kept after each of a sequence's last `max_rollback + 1` tokens.
        most_writes: A bound on the states that the step keeps.
        gpu: The NVIDIA GPU to trace for, or `None` on any other device.
    """

    rule: Rule
    tokens: int
    seqs: int
    max_q_len: int
    shape: tuple[int, ...]
    dtype: np.dtype
    max_rollback: int
    most_writes: int
    gpu: Target | None = dataclasses.field(default_factory=current_target)

    @property
    def short(self) -> int:
        """Up to this many new tokens, a sequence is decoding or checking drafts."""
        return min(self.max_q_len, self.max_rollback + 1, _MOST_DRAFTS)

    @property
    def delta(self) -> bool:
        return self.rule == "gated_delta_rule"

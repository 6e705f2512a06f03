"""Masks: which keys each query sees.

A sequence's queries are its last positions: query i of n sits at `kv_len - n + i`.
"""

import dataclasses

import jax

from jaxattn import _checks
from pallas_kernels.schedule import Visibility


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Causal:
    """Each query sees the keys up to its own: all of them, or only the last `window`.

    Three queries over five keys:

        Causal()      Causal(window=2)
        x x x . .     . x x . .
        x x x x .     . . x x .
        x x x x x     . . . x x
    """

    window: int | None = None

    def __post_init__(self) -> None:
        if self.window is not None:
            object.__setattr__(self, "window", _checks.count("window", self.window))

    @property
    def visibility(self) -> Visibility:
        return Visibility(True, self.window and min(self.window, _checks.MAX_SEQ_LEN))


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Full:
    """Each query sees every key of its sequence."""

    @property
    def visibility(self) -> Visibility:
        return Visibility(False)


Mask = Causal | Full


def check_mask(mask: object) -> None:
    if not isinstance(mask, Causal | Full):
        raise TypeError(f"mask must be ja.Causal(window=...) or ja.Full(), got {mask!r}.")

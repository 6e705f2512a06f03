"""What one recurrent layer stores for each sequence. Static and hashable."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp

from jaxattn._core import checks


@dataclasses.dataclass(frozen=True, kw_only=True)
class RecurrentSpec:
    """One recurrent layer's state, which does not grow with the sequence. Give any of the three.

    Attributes:
        state: `(heads, k_dim, v_dim)`, for `gated_delta_rule` or `mamba2`.
        conv: `(width, channels)`, for `causal_conv`.
        custom: Any shape, for `read_state` and `write_state`.
        dtype: What they are stored in: float32, bfloat16 or float16.
    """

    state: Sequence[int] | None = None
    conv: Sequence[int] | None = None
    custom: Sequence[int] | None = None
    dtype: Any = jnp.float32

    def __post_init__(self) -> None:
        for name, axes in ("state", "heads, k_dim, v_dim"), ("conv", "width, channels"):
            self._normalise(name, f"({axes})", axes.count(",") + 1)
        self._normalise("custom", "a shape, such as (64,)", None)
        if not self.shapes:
            raise ValueError("A RecurrentSpec would hold nothing. Pass state=, conv= or custom=.")
        object.__setattr__(self, "dtype", checks.float_dtype("dtype", self.dtype))

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """One sequence's arrays as they are stored, by role. A mesh splits their first axis."""
        shapes = {}
        if self.state is not None:
            shapes["state"] = tuple(self.state)
        if self.conv is not None:  # The last inputs, oldest first.
            shapes["conv"] = self.conv[1], max(self.conv[0] - 1, 1)
        if self.custom is not None:  # Every device has all of it.
            shapes["custom"] = 1, *self.custom
        return shapes

    @property
    def nbytes(self) -> int:
        """The size of one state."""
        return sum(map(math.prod, self.shapes.values())) * self.dtype.itemsize

    def _normalise(self, name: str, form: str, rank: int | None) -> None:
        if (shape := getattr(self, name)) is None:
            return
        if not isinstance(shape, list | tuple):
            raise TypeError(f"{name} must be {form}, got {shape!r}.")
        if rank not in (None, len(shape)):
            raise ValueError(f"{name} must be {form}, got {shape!r}.")
        sizes = (checks.count(f"{name}[{i}]", size) for i, size in enumerate(shape))
        object.__setattr__(self, name, tuple(sizes))

"""What the kernels launched inside one `interpret_gpu` block did."""

import dataclasses

import jax
import numpy as np


@dataclasses.dataclass(frozen=True, eq=False)
class Launch:
    """One finished kernel launch on one device. Blocks are numbered row-major over `grid`."""

    name: str
    grid: tuple[int, ...]
    inputs: tuple[jax.ShapeDtypeStruct, ...]
    copied_bytes: np.ndarray
    """[blocks, inputs]: bytes copied to shared memory, less any out-of-bounds fill."""
    loaded_bytes: np.ndarray
    """[blocks, inputs]: bytes loaded straight into registers."""


@dataclasses.dataclass(eq=False)
class Recording:
    """The launches of one `interpret_gpu` block. Complete once the block has been left."""

    timeout: float | None
    launches: list[Launch] = dataclasses.field(default_factory=list)
    failures: list[Exception] = dataclasses.field(default_factory=list)


# Innermost last. Not thread-local, since kernels run on XLA's threads, and not part of the traced
# program, so that one compilation serves every block.
open_recordings: list[Recording] = []

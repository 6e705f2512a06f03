"""The kernel's inputs: arrays outside it, references inside. Those of unused features are None."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from pallas_kernels.scoring import BiasTable
from pallas_kernels.sight import Sight


class Paged(NamedTuple):
    """A key is in page `table[rows[seq], column] + offset`.

    Attributes:
        planes: Keys and, unless they begin with them, values.
        scales: Of each 8-bit plane. fp8: `[kv_heads]`. int8: `[pages, kv_heads, page_size]`.
        chosen: int32 `[seqs, kv_heads, 1 + n]`: a number of keys, and then the columns of the pages
            that hold them, which stand for all the sequence's. If the number is -1, nothing does.
    """

    planes: tuple[Any, ...]
    table: Any
    rows: Any
    offset: Any
    scales: tuple[Any, ...] = ()
    chosen: Any = None

    def in_pool(self, listed: jax.Array) -> jax.Array:
        """The page that an entry of the table names, moved inside the pool if it is not there."""
        return jnp.minimum(jnp.maximum(listed + self.offset[0], 0), self.planes[0].shape[0] - 1)


class Operands(NamedTuple):
    """Logits, and all that is added to them or compared with them, are in base 2. Sinks are not."""

    q: Any
    pages: Paged
    scale: Any  # [1], positive
    tiles: Any
    runs: Any
    sight: Sight | None
    bias: BiasTable | None
    sinks: Any
    skip_below: Any

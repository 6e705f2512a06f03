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
        scales: Of each narrow plane: `[kv_heads]`, or for int8 `[pages, kv_heads, page_size]`.
        blocks: Of each fp4 plane, the bits of its block scales.
        listed: int32 `[tokens, n]`: each token's keys, for a kernel that is `indexed`. `rows` then
            has an entry for each token.
        chosen: int32 `[seqs, kv_heads, 1 + n]`: a number of keys, and then the columns of the pages
            that hold them, which stand for all the sequence's. If the number is -1, nothing does.
    """

    planes: tuple[Any, ...]
    table: Any
    rows: Any
    offset: Any
    scales: tuple[Any, ...] = ()
    chosen: Any = None
    blocks: tuple[Any, ...] = ()
    listed: Any = None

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

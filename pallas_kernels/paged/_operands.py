"""The kernel's inputs: arrays outside it, references inside. Those of unused features are None."""

from typing import Any, NamedTuple

from pallas_kernels.sight import Sight


class Paged(NamedTuple):
    """A key is in page `table[rows[seq], column] + offset`."""

    planes: tuple[Any, ...]  # Keys and, unless they begin with them, values.
    table: Any
    rows: Any
    offset: Any
    scales: tuple[
        Any, ...
    ] = ()  # Of each 8-bit plane. fp8: [kv_heads]. int8: [pages, heads, slots].


class Operands(NamedTuple):
    """Logits, and all that is added to them or compared with them, are in base 2."""

    q: Any
    pages: Paged
    scale: Any  # [1], positive
    tiles: Any
    runs: Any
    sight: Sight | None
    bias: Any
    bias_rows: Any
    sinks: Any
    skip_below: Any

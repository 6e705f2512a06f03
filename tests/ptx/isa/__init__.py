"""What each PTX instruction does.

To add one, decorate a builder with `@instruction(pattern)`. It is given the statement's `Operands`
and the pattern's groups, once, and returns a function of a warp.
"""

from tests.ptx.isa import arithmetic, cancelling, control, copies, loads, tcgen05, tensor_cores
from tests.ptx.isa.common import build

__all__ = [
    "arithmetic",
    "build",
    "cancelling",
    "control",
    "copies",
    "loads",
    "tcgen05",
    "tensor_cores",
]

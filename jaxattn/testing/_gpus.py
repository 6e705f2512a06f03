"""The GPUs that kernels can be compiled for with none present."""

import dataclasses
import types
from collections.abc import Mapping

from pallas_kernels.target import SMEM_BYTES


@dataclasses.dataclass(frozen=True)
class GPU:
    """What the compiler needs to know about a card."""

    model: str
    arch: str
    sms: int
    memory_bytes: int
    bytes_per_second: int

    @property
    def smem_bytes(self) -> int:
        """The most shared memory that one block can ask for."""
        return SMEM_BYTES[self.arch]

    @property
    def capability(self) -> tuple[int, int]:
        """The compute capability: (9, 0) for sm_90a."""
        return divmod(int(self.arch.removeprefix("sm_").removesuffix("a")), 10)


_GIB, _GB = 2**30, 10**9

GPUS: Mapping[str, GPU] = types.MappingProxyType(
    {
        "a100": GPU("NVIDIA A100-SXM4-80GB", "sm_80", 108, 80 * _GIB, 2039 * _GB),
        "a10": GPU("NVIDIA A10", "sm_86", 72, 24 * _GIB, 600 * _GB),
        "l4": GPU("NVIDIA L4", "sm_89", 58, 24 * _GIB, 300 * _GB),
        "h100": GPU("NVIDIA H100 80GB HBM3", "sm_90a", 132, 80 * _GIB, 3350 * _GB),
        "b200": GPU("NVIDIA B200", "sm_100a", 148, 180 * _GIB, 7700 * _GB),
        "b300": GPU("NVIDIA B300 SXM6 AC", "sm_103a", 148, 268 * _GIB, 7700 * _GB),
        "rtx6000": GPU("NVIDIA RTX PRO 6000 Blackwell", "sm_120a", 188, 96 * _GIB, 1600 * _GB),
    }
)

"""Tools that prove GPU kernels on a machine with no GPU: run them, and compile them."""

from jaxattn.testing._compile import compile_for
from jaxattn.testing._failures import (
    CompileError,
    DeadlockError,
    KernelError,
    KernelTimeoutError,
    OutOfBoundsError,
    RaceError,
)
from jaxattn.testing._gpus import GPU, GPUS
from jaxattn.testing._interpret import interpret_gpu
from jaxattn.testing._loops import Loop
from jaxattn.testing._recording import Launch, Recording
from jaxattn.testing._reports import CompileReport, KernelReport

__all__ = [
    "GPU",
    "GPUS",
    "CompileError",
    "CompileReport",
    "DeadlockError",
    "KernelError",
    "KernelReport",
    "KernelTimeoutError",
    "Launch",
    "Loop",
    "OutOfBoundsError",
    "RaceError",
    "Recording",
    "compile_for",
    "interpret_gpu",
]

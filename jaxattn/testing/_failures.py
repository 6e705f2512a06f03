"""The ways in which a kernel can fail on the CPU, or fail to compile."""


class KernelError(RuntimeError):
    """An interpreted kernel did something that is undefined, or faults, on a GPU."""


class RaceError(KernelError):
    """The kernel's result depends on timing: a barrier, a wait or a commit is missing."""


class DeadlockError(KernelError):
    """Every warpgroup of a block that has not finished is waiting on a barrier."""


class OutOfBoundsError(KernelError):
    """An access that the hardware does not clip reaches outside its buffer."""


class KernelTimeoutError(KernelError):
    """One launch ran for longer than `interpret_gpu` allows."""


class CompileError(RuntimeError):
    """The process that compiles for a GPU failed."""

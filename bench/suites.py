"""The suites, and how each one's workers are set up. Only workers import a suite's module."""

from typing import Any, NamedTuple

_BYTES_PER_WORKER = 5 * 2**30  # A gigabyte of pages, a peer's dense copy, and temporaries.


class Suite(NamedTuple):
    module: str  # Has `CASES`, the most valuable first.
    gpu: bool = False  # Whether it needs a GPU. Any other suite runs on the CPU, a case at a time.
    timeout: float = 900  # Seconds for one case.
    alone: bool = False  # Whether a case needs all of the GPU's memory.

    def workers(self, machine: dict[str, Any]) -> int:
        """Lowering a kernel holds Python's lock, so compiling in parallel takes processes."""
        if not self.gpu or self.alone:
            return 1
        by_memory = machine.get("usable device bytes", 0) // _BYTES_PER_WORKER
        return max(1, min(by_memory, machine.get("cores", 1) - 2, 12))

    def env(self, workers: int) -> dict[str, str]:
        if not self.gpu:
            return {"JAX_PLATFORMS": "cpu"}
        return memory_env(workers, preallocate=True) | {"OPENBLAS_NUM_THREADS": "1"}


def memory_env(workers: int, *, preallocate: bool) -> dict[str, str]:
    """Divides JAX's usual share of the GPU's memory, whatever the caller's settings are."""
    return {
        "XLA_CLIENT_MEM_FRACTION": f"{0.75 / workers:.4f}",
        "XLA_PYTHON_CLIENT_MEM_FRACTION": "",
        "XLA_PYTHON_CLIENT_ALLOCATOR": "default",
        "XLA_PYTHON_CLIENT_PREALLOCATE": str(preallocate).lower(),
    }


SUITES = {
    # Before `gpu`, whose sweeps take whatever is left of the budget.
    "model": Suite("bench.model", gpu=True, timeout=150, alone=True),
    "gpu": Suite("bench.gpu", gpu=True, timeout=150),
    "cpu": Suite("bench.cpu"),
    "manager": Suite("bench.manager"),
    "engine": Suite("bench.engine"),
    "sparse": Suite("bench.sparse"),
    "offline": Suite("bench.offline"),
}

"""`interpret_gpu`: runs Mosaic GPU kernels on the CPU."""

import contextlib
from collections.abc import Iterator

import jax

import pallas_kernels
from jaxattn.testing._gpus import GPUS
from jaxattn.testing._recording import Recording, open_recordings


@contextlib.contextmanager
def interpret_gpu(arch: str = "sm_90a", *, timeout: float | None = 300.0) -> Iterator[Recording]:
    """Runs the Mosaic GPU kernels called inside on the CPU, and checks their synchronisation.

    Leaving the block waits for every launch, and raises the first failure among them. Inside the
    block, reading the result of a failed launch raises JAX's own error, so put `pytest.raises`
    around the block and not within it.

    Args:
      arch: The architecture that kernels are traced for, and whose instructions they may use.
      timeout: The most seconds that one launch may take. A deadlock is reported without waiting.

    Yields:
      A recording of the launches, with the bytes that each block read.

    Raises:
      KernelError: A kernel raced, deadlocked, left its buffers or broke a rule of the hardware.
    """
    if jax.__version_info__ < (0, 12):
        raise RuntimeError(
            f"interpret_gpu needs JAX 0.12 or newer, but this is JAX {jax.__version__}. "
            "On Python 3.12 or newer, run `pip install -U . 'jax>=0.12'` in a clone."
        )
    known = [gpu.arch for gpu in GPUS.values()]
    if arch not in known:
        raise ValueError(f"arch must be one of {', '.join(known)}, but got {arch!r}.")
    if timeout is not None and not timeout > 0:
        raise ValueError(f"timeout must be a positive number of seconds or None, not {timeout}.")

    # The simulator uses private names that older versions of JAX lack.
    from jaxattn.testing._simulator.lowering import Simulator, run_kernels_with

    recording = Recording(timeout)
    with recorded(recording), pallas_kernels.assume_arch(arch), run_kernels_with(Simulator(arch)):
        yield recording


@contextlib.contextmanager
def recorded(recording: Recording) -> Iterator[None]:
    """Gives `recording` the launches inside. Leaving waits for them, and raises their failure."""
    if open_recordings:
        _wait_for_launches()  # They belong to the enclosing block.
    open_recordings.append(recording)
    try:
        yield
    except Exception:
        _wait_for_launches()
        if not recording.failures:
            raise
    else:
        _wait_for_launches()
    finally:
        open_recordings.remove(recording)
    if recording.failures:
        raise recording.failures[0]


def _wait_for_launches() -> None:
    """Waits for all dispatched work. Its errors stay on its results, for their readers."""
    with contextlib.suppress(jax.errors.JaxRuntimeError):
        jax.effects_barrier()
    for array in jax.live_arrays():
        with contextlib.suppress(RuntimeError):  # It failed, or was donated meanwhile.
            array.block_until_ready()

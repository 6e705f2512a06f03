"""The errors that callers may want to catch. Other bad input is a `ValueError` or `TypeError`."""

import contextlib
from collections.abc import Iterator


class CacheFull(RuntimeError):
    """A step needs more than the cache has free. Nothing was changed."""


class Unsupported(ValueError):
    """The input is valid, but the backend that was asked for cannot run it."""


@contextlib.contextmanager
def explaining_no_gpu() -> Iterator[None]:
    """Rewords JAX's error for an eager kernel on a CPU. A traced one may yet be bound for a GPU."""
    try:
        yield
    except ValueError as error:
        if "Only interpret mode is supported" not in str(error):
            raise
        raise Unsupported(
            "This backend runs a GPU kernel, and the device is not an NVIDIA GPU. Use "
            "backend='auto', or call it inside jaxattn.testing.interpret_gpu()."
        ) from error

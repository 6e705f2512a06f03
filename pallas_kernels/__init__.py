"""Mosaic GPU kernels for paged attention. Arrays in, arrays out.

`pallas_kernels.attention` holds the kernel. It is left out here so that importing this package
works on every JAX and does not load Pallas.
"""

from pallas_kernels.target import Target, assume_arch, current_target

__all__ = ["Target", "assume_arch", "current_target"]

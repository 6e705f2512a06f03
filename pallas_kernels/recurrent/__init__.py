"""Kernels for recurrent layers. `operands` and `chunks` are plain JAX."""

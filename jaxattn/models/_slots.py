"""The arrays behind a model's adapter slots, which are written in place."""

import functools
from collections.abc import Sequence

import jax
import numpy as np

from jaxattn._support import undo
from jaxattn.nn import Linear, LoraSlots


def slot_shapes(linear: Linear, slots: int, rank: int) -> list[tuple[int, ...]]:
    """Those of `LoraSlots.down` and `up`, after any axis of stacked layers."""
    *stack, inputs, outputs = linear.kernel.shape
    return [(*stack, slots, rank, size) for size in (inputs, outputs)]


@undo.uninterrupted
def write_slot(linears: Sequence[Linear], slot: int, halves: Sequence[np.ndarray]) -> None:
    """Consumes the projections' slots. `halves` has the down and the up weights of each in turn."""

    def installed() -> list[jax.Array]:
        loras = (linear.lora for linear in linears if linear.lora is not None)
        return [half[...] for lora in loras for half in (lora.down, lora.up)]

    def install(arrays: list[jax.Array]) -> None:
        for linear, down, up in zip(linears, arrays[::2], arrays[1::2], strict=True):
            linear.lora = LoraSlots(down, up)

    def take_back() -> None:
        if written:  # A later write of the same call may have consumed those.
            install(_write(installed() if done else written, np.int32(slot), old))

    old, written, done = _read(installed(), np.int32(slot)), list[jax.Array](), False
    undo.record(take_back)
    written += _write(installed(), np.int32(slot), halves)
    install(written)
    done = True


@jax.jit
def _read(arrays: list[jax.Array], slot: np.int32) -> list[jax.Array]:
    return [array[..., slot, :, :] for array in arrays]


@functools.partial(jax.jit, donate_argnums=0)
def _write(
    arrays: list[jax.Array], slot: np.int32, halves: Sequence[jax.Array | np.ndarray]
) -> list[jax.Array]:
    return [
        array.at[..., slot, :, :].set(new.reshape(array.shape[:-3] + array.shape[-2:]))
        for array, new in zip(arrays, halves, strict=True)
    ]

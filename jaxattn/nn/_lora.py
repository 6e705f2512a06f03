"""Low-rank updates to a projection, a different one for each token."""

import jax
import jax.numpy as jnp
from flax import nnx


class LoraSlots(nnx.Module):
    """A fixed number of adapters for one projection. Slot `s` adds `x @ down[s].T @ up[s]`.

    An adapter of a lower rank is padded with zeros, and its scaling is part of `up`.

    Attributes:
        down: `[slots, rank, inputs]`.
        up: `[slots, rank, outputs]`, all finite.
    """

    def __init__(self, down: jax.Array, up: jax.Array) -> None:
        self.down = nnx.LoRAParam(down)
        self.up = nnx.LoRAParam(up)

    def __call__(
        self, x: jax.Array, adapter_slots: jax.Array, precision: jax.lax.PrecisionLike = None
    ) -> jax.Array:
        """The update for `x`, `[..., inputs]`, with the slots in `adapter_slots`, `[...]`.

        It is 0 for slot -1, and NaN for any other that does not exist.
        """
        if adapter_slots.shape != x.shape[:-1]:
            raise ValueError(
                f"adapter_slots has shape {adapter_slots.shape}. Give a slot for each token: "
                f"{x.shape[:-1]}."
            )
        down, up = self.down[...], self.up[...]
        slots = len(down)
        rows, chosen = x.reshape(-1, x.shape[-1]), adapter_slots.reshape(-1, 1)
        if len(rows) < slots:
            # So few tokens read less if each fetches its own adapter.
            down, up = (weights.at[chosen[:, 0]].get(mode="clip") for weights in (down, up))
            low = jnp.einsum("ti,tri->tr", rows, down, precision=precision)
            update = jnp.einsum(
                "tr,tro->to", jnp.where(chosen < 0, 0, low), up, precision=precision
            )
        else:
            # Or XLA would join this product to the projections', and transpose `down` to fit.
            rows = jax.lax.optimization_barrier(rows)
            # The slots side by side are one adapter of rank slots * rank, in which each token keeps
            # its own part. Nothing of slots * tokens * features is ever formed.
            low = jnp.einsum("ti,sri->tsr", rows, down, precision=precision)
            own = chosen == jnp.arange(slots, dtype=chosen.dtype)[None]
            low = jnp.where(own[..., None], low, 0)
            update = jnp.einsum("tsr,sro->to", low, up, precision=precision)
        update = jnp.where((chosen < -1) | (chosen >= slots), jnp.nan, update)
        return update.reshape(*adapter_slots.shape, -1)

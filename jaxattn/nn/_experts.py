"""A mixture's experts, of which each token runs a few."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.typing import DTypeLike

from jaxattn.nn._linear import FREE_ROWS, matmul_precision


def swiglu(gate_up: jax.Array) -> jax.Array:
    gate, up = jnp.split(gate_up, 2, axis=-1)
    return jax.nn.silu(gate) * up


class Experts(nnx.Module):
    """`count` gated MLPs. A step's arithmetic follows the experts chosen, not `count`.

    Args:
        width: Of each one's hidden layer.
        gate: From the first projection's `2 * width` numbers to the second's `width`. By default
            SwiGLU, with the gate in the first half.

    Attributes:
        gate_up_proj: `[count, features, 2 * width]`.
        down_proj: `[count, width, features]`.
    """

    def __init__(
        self,
        features: int,
        *,
        count: int,
        width: int,
        gate: Callable[[jax.Array], jax.Array] | None = None,
        use_bias: bool = False,
        dtype: DTypeLike = jnp.float32,
        rngs: nnx.Rngs,
    ) -> None:
        self.gate = gate or swiglu
        random = jax.nn.initializers.lecun_normal(batch_axis=0)
        self.gate_up_proj = nnx.Param(random(rngs.params(), (count, features, 2 * width), dtype))
        self.down_proj = nnx.Param(random(rngs.params(), (count, width, features), dtype))
        self.gate_up_proj_bias, self.down_proj_bias = (
            nnx.Param(jnp.zeros((count, size), dtype)) if use_bias else None
            for size in (2 * width, features)
        )

    def __call__(self, x: jax.Array, chosen: jax.Array, weights: jax.Array) -> jax.Array:
        """For each token of `x`, `[..., features]`, the weighted sum of its experts' outputs.

        `chosen` is int32 `[..., k]`, and `weights` has the same shape. A token that chooses an
        expert that does not exist gets NaN.
        """
        if chosen.shape != weights.shape or chosen.shape[:-1] != x.shape[:-1]:
            raise ValueError(
                f"chosen has shape {chosen.shape}, and weights {weights.shape}. Give both a row "
                f"for each token of x: {x.shape[:-1]}."
            )
        count = self.down_proj.shape[0]
        exists = (chosen >= 0) & (chosen < count)
        flat = jnp.where(exists, chosen, 0).ravel()
        order = jnp.argsort(flat)
        expert, sizes = flat[order], jnp.bincount(flat, length=count)

        def project(rows: jax.Array, kernels: nnx.Param, biases: nnx.Param | None) -> jax.Array:
            out = ragged_dot(rows, kernels[...], sizes)
            return out if biases is None else out + biases[...][expert]

        rows = x.reshape(-1, x.shape[-1])[order // chosen.shape[-1]]
        hidden = self.gate(project(rows, self.gate_up_proj, self.gate_up_proj_bias))
        out = project(hidden, self.down_proj, self.down_proj_bias)[jnp.argsort(order)]
        shares = jnp.where(exists, weights.astype(jnp.float32), jnp.nan)[..., None]
        return (out.reshape(*chosen.shape, -1).astype(jnp.float32) * shares).sum(-2).astype(x.dtype)


def ragged_dot(rows: jax.Array, kernels: jax.Array, sizes: jax.Array) -> jax.Array:
    """`lax.ragged_dot`, but not where XLA would multiply every row by every kernel for it.

    XLA does that on CPUs and GPUs. It costs nothing only on a GPU, for a few rows that would
    between them read most of the kernels anyway.
    """
    whole: Any = functools.partial(lax.ragged_dot, precision=matmul_precision(rows.dtype))
    if jax.typeof(rows).sharding.mesh.explicit_axes:  # JAX has no rule for its sharding.
        whole = in_tiles
    on_gpu = by_row if len(rows) < len(kernels) else whole if len(rows) <= FREE_ROWS else in_tiles
    return lax.platform_dependent(rows, kernels, sizes, cpu=in_tiles, cuda=on_gpu, default=whole)


def by_row(rows: jax.Array, kernels: jax.Array, sizes: jax.Array) -> jax.Array:
    """In this form a GPU reads each row's kernel where it lies, and gathers no copy."""
    own = kernels.at[_owners(jnp.cumsum(sizes), len(rows))].get(mode="promise_in_bounds")
    products = rows[..., None].astype(jnp.float32) * own.astype(jnp.float32)
    return products.sum(axis=1).astype(rows.dtype)


def in_tiles(rows: jax.Array, kernels: jax.Array, sizes: jax.Array) -> jax.Array:
    """Pads each group to whole tiles, which at most doubles the rows. A tile has one kernel."""
    total, groups = len(rows), len(kernels)
    height = max(total // groups, 1)
    count = (total + groups * (height - 1)) // height
    tiles = -(-sizes // height)
    ends, tile_ends = jnp.cumsum(sizes), jnp.cumsum(tiles)
    padding = (tile_ends - tiles) * height - (ends - sizes)  # Before each group.
    group = _owners(tile_ends, count)
    source = jnp.arange(count * height).reshape(count, height) - padding[group][:, None]
    out = jnp.einsum(
        "tri,tio->tro",
        rows.at[source].get(mode="clip"),
        kernels.at[group].get(mode="promise_in_bounds"),
        precision=matmul_precision(rows.dtype),
    )
    return out.reshape(count * height, -1)[jnp.arange(total) + padding[_owners(ends, total)]]


def _owners(ends: jax.Array, count: int) -> jax.Array:
    """The group of each of `count` places. Those past the end are the last group's."""
    places = jnp.arange(count, dtype=ends.dtype)
    return jnp.searchsorted(ends[:-1], places, side="right", method="compare_all")

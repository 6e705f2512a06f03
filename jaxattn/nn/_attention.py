"""The self-attention layer."""

import functools

import jax
import jax.numpy as jnp
from flax import nnx
from jax.extend.backend import get_default_device
from jax.typing import DTypeLike

import jaxattn as ja
from jaxattn.nn._linear import Linear
from jaxattn.nn._norm import RMSNorm
from jaxattn.nn._rope import Rope


class Attention(nnx.Module):
    """Grouped-query self-attention with its projections. The cache is passed in, never held.

    A window or chunk is set in the layer's `ja.LayerSpec`.

    Args:
        qkv_bias, out_bias: Whether those projections have biases.
        qk_norm_eps: If given, each head's query and key are RMS-normalised before RoPE.
        sinks: Whether each head has a learned logit in its softmax's denominator.
    """

    def __init__(
        self,
        features: int,
        *,
        heads: int,
        kv_heads: int,
        head_dim: int,
        rope: Rope | None,
        qkv_bias: bool = False,
        out_bias: bool = False,
        qk_norm_eps: float | None = None,
        scale: float | None = None,
        soft_cap: float | None = None,
        sinks: bool = False,
        dtype: DTypeLike = jnp.float32,
        rngs: nnx.Rngs,
    ) -> None:
        if kv_heads < 1 or heads % kv_heads:
            raise ValueError(f"heads={heads} must be a multiple of kv_heads={kv_heads}.")
        self.head_dim = head_dim
        self.rope = rope
        self.scale = scale
        self.soft_cap = soft_cap
        projection = functools.partial(Linear, use_bias=qkv_bias, dtype=dtype, rngs=rngs)
        self.q_proj = projection(features, heads * head_dim)
        self.k_proj = projection(features, kv_heads * head_dim)
        self.v_proj = projection(features, kv_heads * head_dim)
        self.o_proj = projection(heads * head_dim, features, use_bias=out_bias)
        self.q_norm, self.k_norm = (
            None if qk_norm_eps is None else RMSNorm(head_dim, eps=qk_norm_eps, dtype=dtype)
            for _ in range(2)
        )
        self.sinks = nnx.Param(jnp.zeros(heads, jnp.float32)) if sinks else None

    def __call__(
        self,
        x: jax.Array,
        cache: ja.KVCache,
        meta: ja.AttentionMetadata,
        *,
        layer: int | jax.Array,
        backend: str = "auto",
        adapter_slots: jax.Array | None = None,
    ) -> tuple[jax.Array, ja.KVCache]:
        """Appends the keys and values of `x` to the cache's `layer`, and attends.

        `x` and the result are `[tokens, features]` with a manager's metadata, and
        `[batch, tokens, features]` with a fixed batch's. `layer` may be traced. `adapter_slots` is
        each token's slot, for those projections that have `LoraSlots`.
        """
        check_tokens(x, meta)
        rows = x.shape[:-1]
        q, k, v = (y.reshape(*rows, -1, self.head_dim) for y in self._project(x, adapter_slots))
        if self.q_norm is not None and self.k_norm is not None:
            q, k = self.q_norm(q), self.k_norm(k)
        if self.rope is not None:
            q, k = self.rope(q, meta.positions), self.rope(k, meta.positions)
        out, cache = ja.attend(
            cache,
            meta,
            q,
            k,
            v,
            layer=layer,
            scale=self.scale,
            soft_cap=self.soft_cap,
            sinks=None if self.sinks is None else self.sinks[...],
            backend=backend,
        )
        return self.o_proj(out.reshape(*rows, -1), adapter_slots=adapter_slots), cache

    def _project(self, x: jax.Array, slots: jax.Array | None) -> list[jax.Array]:
        """Queries, keys and values. On a GPU, XLA makes one product of the three.

        It does so after a mesh has split the weights. Joining them here would move them.
        """
        tokens = x.shape[-2]
        if x.size == x.shape[-1] and get_default_device().platform == "gpu":
            # With one row, XLA would multiply elementwise, and write out as much as the weights.
            x = jnp.pad(x, [(0, 0)] * (x.ndim - 2) + [(0, 1), (0, 0)])
            slots = None if slots is None else jnp.repeat(slots, 2, axis=-1)
        projections = self.q_proj, self.k_proj, self.v_proj
        return [project(x, adapter_slots=slots)[..., :tokens, :] for project in projections]


def check_tokens(x: jax.Array, meta: ja.AttentionMetadata) -> None:
    if x.shape[:-1] != meta.positions.shape:
        raise ValueError(
            f"x has shape {x.shape}, but meta describes tokens of shape "
            f"{meta.positions.shape}. Pad the tokens to that shape."
        )

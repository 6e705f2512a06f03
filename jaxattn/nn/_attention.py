"""The self-attention layer."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.extend.backend import get_default_device
from jax.typing import DTypeLike

import jaxattn as ja
from jaxattn.nn._linear import Linear
from jaxattn.nn._norm import RMSNorm, unit_rms
from jaxattn.nn._rope import Rope
from jaxattn.nn._shared import SharedKeys


class Attention(nnx.Module):
    """Grouped-query self-attention with its projections. The cache is passed in, never held.

    A window or chunk is set in the layer's `ja.LayerSpec`.

    Args:
        qkv_bias, out_bias: Whether those projections have biases.
        qk_norm_eps: If given, each head's query and key are RMS-normalised before RoPE.
        sinks: Whether each head has a learned logit in its softmax's denominator.
        zero_centered_norms: Those norms scale by 1 + their weight.
        v_norm_eps: If given, each head's value is RMS-normalised, with no weight.
        gated: `q_proj` also makes a gate for each head, whose sigmoid multiplies its output.
        keys_as_values: There is no `v_proj`. A value is its key, before any norm and RoPE.
        reads_only: There are no keys or values. It attends to those of the `layer` that it is
            called with, which another layer has written in this step.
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
        zero_centered_norms: bool = False,
        v_norm_eps: float | None = None,
        gated: bool = False,
        keys_as_values: bool = False,
        reads_only: bool = False,
        dtype: DTypeLike = jnp.float32,
        rngs: nnx.Rngs,
    ) -> None:
        if kv_heads < 1 or heads % kv_heads:
            raise ValueError(f"heads={heads} must be a multiple of kv_heads={kv_heads}.")
        self.head_dim = head_dim
        self.rope = rope
        self.scale = scale
        self.soft_cap = soft_cap
        self.v_norm_eps, self.gated = v_norm_eps, gated
        projection = functools.partial(Linear, use_bias=qkv_bias, dtype=dtype, rngs=rngs)
        self.q_proj = projection(features, heads * head_dim * (2 if gated else 1))
        self.k_proj, self.v_proj = (
            None if absent else projection(features, kv_heads * head_dim)
            for absent in (reads_only, reads_only or keys_as_values)
        )
        self.o_proj = projection(heads * head_dim, features, use_bias=out_bias)
        norm = functools.partial(RMSNorm, head_dim, zero_centered=zero_centered_norms, dtype=dtype)
        self.q_norm, self.k_norm = (
            None if qk_norm_eps is None or absent else norm(eps=qk_norm_eps)
            for absent in (False, reads_only)
        )
        self.sinks = nnx.Param(jnp.zeros(heads, jnp.float32)) if sinks else None

    def __call__(
        self,
        x: jax.Array,
        cache: ja.KVCache | SharedKeys | None,
        meta: ja.AttentionMetadata,
        *,
        layer: int | jax.Array,
        backend: str = "auto",
        adapter_slots: jax.Array | None = None,
    ) -> tuple[jax.Array, Any]:
        """Appends the keys and values of `x` to the cache's `layer`, and attends.

        `x` and the result are `[tokens, features]` with a manager's metadata, and
        `[batch, tokens, features]` with a fixed batch's. `layer` may be traced. `adapter_slots` is
        each token's slot, for those projections that have `LoraSlots`.

        To train, pass `cache=None` and a `meta` from `ja.uncached`; or `SharedKeys`, if a layer of
        the model is `reads_only`.
        """
        check_tokens(x, meta)
        rows = x.shape[:-1]
        q, *kv = (y.reshape(*rows, -1, self.head_dim) for y in self._project(x, adapter_slots))
        q, gate = (q[..., ::2, :], q[..., 1::2, :]) if self.gated else (q, None)

        def placed(heads: jax.Array, norm: RMSNorm | None) -> jax.Array:
            heads = heads if norm is None else norm(heads)
            return heads if self.rope is None else self.rope(heads, meta.positions)

        q = placed(q, self.q_norm)
        k: Any = None
        v: Any = None
        if kv:
            k, v = placed(kv[0], self.k_norm), kv[-1]
            v = v if self.v_norm_eps is None else unit_rms(v, self.v_norm_eps).astype(v.dtype)
        shared = cache if isinstance(cache, SharedKeys) else None
        if shared is not None:
            k, v = shared.held[int(layer)] if k is None else (k, v)
            shared = shared.written(layer, k, v) if kv else shared
        out, cache = ja.attend(
            None if isinstance(cache, SharedKeys) else cache,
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
        out = out if gate is None else out * jax.nn.sigmoid(gate)
        return self.o_proj(out.reshape(*rows, -1), adapter_slots=adapter_slots), shared or cache

    def _project(self, x: jax.Array, slots: jax.Array | None) -> list[jax.Array]:
        """Queries, and any keys and values. On a GPU, XLA makes one product of the three.

        It does so after a mesh has split the weights. Joining them here would move them.
        """
        tokens = x.shape[-2]
        if x.size == x.shape[-1] and get_default_device().platform == "gpu":
            # With one row, XLA would multiply elementwise, and write out as much as the weights.
            x = jnp.pad(x, [(0, 0)] * (x.ndim - 2) + [(0, 1), (0, 0)])
            slots = None if slots is None else jnp.repeat(slots, 2, axis=-1)
        projections = (each for each in (self.q_proj, self.k_proj, self.v_proj) if each is not None)
        return [project(x, adapter_slots=slots)[..., :tokens, :] for project in projections]


def check_tokens(x: jax.Array, meta: ja.AttentionMetadata) -> None:
    if x.shape[:-1] != meta.positions.shape:
        raise ValueError(
            f"x has shape {x.shape}, but meta describes tokens of shape "
            f"{meta.positions.shape}. Pad the tokens to that shape."
        )

"""Multi-head latent attention (MLA), as in DeepSeek-V2, V3 and V3.2."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

import jaxattn as ja
from jaxattn.nn._attention import check_tokens
from jaxattn.nn._indexer import Indexer
from jaxattn.nn._linear import FREE_ROWS, Linear, matmul_precision
from jaxattn.nn._norm import RMSNorm
from jaxattn.nn._rope import Rope, YarnScaling


class Projected(NamedTuple):
    """A step's tokens, as `LatentAttention.project` gives them.

    Attributes:
        q_latent: `[..., q_rank]`: the normed low-rank query, which an indexer reads too. With no
            `q_rank` it is the input.
        q_nope: `[..., heads, nope_dim]`.
        q_rope: `[..., heads, rope_dim]`, rotated.
        kv: `[..., 1, kv_rank + rope_dim]`: what is cached, the normed latent and the rotated key.
        sparse_inputs: What the indexer gives, if there is one.
    """

    q_latent: jax.Array
    q_nope: jax.Array
    q_rope: jax.Array
    kv: jax.Array
    sparse_inputs: Mapping[str, jax.Array] | None = None


class LatentAttention(nnx.Module):
    """Self-attention that caches one latent for each token, whatever the number of heads.

    Cached tokens are never expanded. The matrices that would expand them are absorbed: applied to
    the queries and the outputs instead. The attributes have the names of transformers' layer, and
    the default sizes are DeepSeek-V3's.

    Args:
        q_rank: The size of the low-rank query, or `None` for a single projection.
        kv_rank: The size of the latent.
        nope_dim: The part of each query and key that has no position.
        rope_dim: The rotated part, whose key all heads share.
        use_bias: Whether the projections to the latents, and the output's, have biases.
        indexer: Makes the layer sparse, as in V3.2. The cache then needs a `ja.sparse.DSAConfig`.
        max_absorbed: In a step with a higher `meta.max_q_len`, the new tokens attend to each other
            expanded. That takes fewer multiplications from about 340 tokens, at the default sizes.
    """

    def __init__(
        self,
        features: int,
        *,
        heads: int,
        q_rank: int | None = 1536,
        kv_rank: int = 512,
        nope_dim: int = 128,
        rope_dim: int = 64,
        v_dim: int = 128,
        rope: Rope,
        use_bias: bool = False,
        norm_eps: float = 1e-6,
        indexer: Indexer | None = None,
        max_absorbed: int = 256,
        dtype: DTypeLike = jnp.float32,
        rngs: nnx.Rngs,
    ) -> None:
        self.heads, self.q_rank, self.kv_rank = heads, q_rank, kv_rank
        self.nope_dim, self.rope_dim, self.v_dim = nope_dim, rope_dim, v_dim
        self.rope = rope
        self.indexer = nnx.data(indexer)
        self.max_absorbed = max_absorbed
        self.scale = (nope_dim + rope_dim) ** -0.5
        if isinstance(rope.scaling, YarnScaling) and rope.scaling.mscale_all_dim:
            self.scale *= rope.scaling.gain(rope.scaling.mscale_all_dim) ** 2

        projection = functools.partial(Linear, use_bias=False, dtype=dtype, rngs=rngs)
        if q_rank is None:
            self.q_proj = projection(features, heads * (nope_dim + rope_dim))
        else:
            self.q_a_proj = projection(features, q_rank, use_bias=use_bias)
            self.q_a_layernorm = RMSNorm(q_rank, eps=norm_eps, dtype=dtype)
            self.q_b_proj = projection(q_rank, heads * (nope_dim + rope_dim))
        self.kv_a_proj_with_mqa = projection(features, kv_rank + rope_dim, use_bias=use_bias)
        self.kv_a_layernorm = RMSNorm(kv_rank, eps=norm_eps, dtype=dtype)
        self.kv_b_proj = projection(kv_rank, heads * (nope_dim + v_dim))
        self.o_proj = projection(heads * v_dim, features, use_bias=use_bias)

    @property
    def layer_spec(self) -> ja.LayerSpec:
        """What this layer needs in a `CacheSpec`."""
        width = self.kv_rank + self.rope_dim
        return ja.LayerSpec(kv_heads=1, head_dim=width, v_dim=self.kv_rank, latent=True)

    def __call__(
        self,
        x: jax.Array,
        cache: ja.KVCache | None,
        meta: ja.AttentionMetadata,
        *,
        layer: int | jax.Array,
        backend: str = "auto",
        adapter_slots: jax.Array | None = None,
    ) -> tuple[jax.Array, Any]:
        """Appends the latents of `x` to the cache's `layer`, and attends, as `Attention` does.

        Adapters reach every projection but the indexer's and `kv_b_proj`, which is absorbed.
        """
        check_tokens(x, meta)
        # A subclass's halves need not know of adapters.
        slots: Any = {} if adapter_slots is None else {"adapter_slots": adapter_slots}
        new = self.project(x, meta.positions, **slots)
        return self.attend(new, cache, meta, layer=layer, backend=backend, **slots)

    def project(
        self, x: jax.Array, positions: jax.Array, *, adapter_slots: jax.Array | None = None
    ) -> Projected:
        """The first half of a call: what does not need the cache."""
        if self.q_rank is None:
            q_latent, q = x, self.q_proj(x, adapter_slots=adapter_slots)
        else:
            q_latent = self.q_a_layernorm(self.q_a_proj(x, adapter_slots=adapter_slots))
            q = self.q_b_proj(q_latent, adapter_slots=adapter_slots)
        q_nope, q_rope = jnp.split(self._by_head(q), [self.nope_dim], axis=-1)
        both = self.kv_a_proj_with_mqa(x, adapter_slots=adapter_slots)
        latent, k_rope = jnp.split(both[..., None, :], [self.kv_rank], axis=-1)
        kv = jnp.concatenate([self.kv_a_layernorm(latent), self.rope(k_rope, positions)], axis=-1)
        index = None if self.indexer is None else self.indexer(x, q_latent, positions)
        return Projected(q_latent, q_nope, self.rope(q_rope, positions), kv, index)

    def attend(
        self,
        new: Projected,
        cache: ja.KVCache | None,
        meta: ja.AttentionMetadata,
        *,
        layer: int | jax.Array,
        extra: Mapping[str, jax.Array] | None = None,
        backend: str = "auto",
        adapter_slots: jax.Array | None = None,
    ) -> tuple[jax.Array, Any]:
        """The second half of a call. `extra` is for the layer's extra planes, as in `ja.attend`."""
        wanted = "index_q" in getattr(meta.spec.sparse, "input_names", ())
        if wanted != (new.sparse_inputs is not None):
            raise ValueError(
                "An indexer and a dsa cache go together. Pass both LatentAttention(indexer=) and "
                "CacheSpec(sparse=ja.sparse.DSAConfig(...)), or neither."
            )
        if cache is None and not extra and _is_exact(meta):
            out = self._expanded(new, meta, layer, backend)
            return self.o_proj(out.reshape(*out.shape[:-2], -1), adapter_slots=adapter_slots), None
        einsum = functools.partial(jnp.einsum, precision=matmul_precision(new.kv.dtype))
        expand = self._by_head(self.kv_b_proj.kernel[...])
        # XLA copies a weight to split it. For a few tokens, it is cheaper to multiply by all of it.
        few = meta.positions.size <= FREE_ROWS
        to_keys, to_values = (expand, expand) if few else jnp.split(expand, [self.nope_dim], -1)
        zeros = [(0, 0)] * (new.q_nope.ndim - 1) + [(0, to_keys.shape[-1] - self.nope_dim)]
        absorbed = einsum("...hd,chd->...hc", jnp.pad(new.q_nope, zeros), to_keys)
        q = jnp.concatenate([absorbed, new.q_rope], axis=-1)

        expands = meta.max_q_len > self.max_absorbed and _is_plain(meta)
        (latents, lse), cache = ja.attend(
            cache,
            meta,
            q,
            new.kv,
            None,
            layer=layer,
            extra=extra,
            sparse_inputs=new.sparse_inputs,
            mask=ja.Cached() if expands else None,
            scale=self.scale,
            return_lse=True,
            backend=backend,
        )
        out = einsum("...hc,chd->...hd", latents, to_values)[..., -self.v_dim :]
        if expands:
            out, _ = ja.merge_attention((out, lse), self._among_new_tokens(new, meta, backend))
        return self.o_proj(out.reshape(*out.shape[:-2], -1), adapter_slots=adapter_slots), cache

    def _among_new_tokens(
        self, new: Projected, meta: ja.AttentionMetadata, backend: str
    ) -> tuple[jax.Array, jax.Array]:
        return ja.ragged_attention(
            *self._expand(new),
            meta.q_starts,
            mask=ja.Causal(),
            scale=self.scale,
            max_q_len=meta.max_q_len,
            return_lse=True,
            backend=backend,
        )

    def _expanded(
        self, new: Projected, meta: ja.AttentionMetadata, layer: int | jax.Array, backend: str
    ) -> jax.Array:
        """With no cache, every layer like this one is ordinary attention over its expanded keys."""
        q, k, v = self._expand(new)
        sizes: Any = {"kv_heads": self.heads, "head_dim": k.shape[-1], "v_dim": v.shape[-1]}
        layers = [
            dataclasses.replace(x, **sizes, latent=False, heads=None)
            if getattr(x, "latent", False)
            else x
            for x in meta.spec.layers
        ]
        spec = dataclasses.replace(
            meta.spec, layers=layers, max_bytes=None, cross_kv_cache_fraction=None
        )
        meta = dataclasses.replace(meta, spec=spec)
        return ja.attend(None, meta, q, k, v, layer=layer, scale=self.scale, backend=backend)[0]

    def _expand(self, new: Projected) -> tuple[jax.Array, jax.Array, jax.Array]:
        latent, k_rope = jnp.split(new.kv, [self.kv_rank], axis=-1)
        both = self._by_head(self.kv_b_proj(latent[..., 0, :]))
        k_nope, v = jnp.split(both, [self.nope_dim], axis=-1)
        k = jnp.concatenate([k_nope, jnp.broadcast_to(k_rope, new.q_rope.shape)], axis=-1)
        return jnp.concatenate([new.q_nope, new.q_rope], axis=-1), k, v

    def _by_head(self, x: jax.Array) -> jax.Array:
        return x.reshape(*x.shape[:-1], self.heads, -1)


def _is_exact(meta: ja.AttentionMetadata) -> bool:
    """Whether tokens see each other just as they were computed, and in any order of sums."""
    return not meta.batch_invariant and meta.spec.kv_dtype is None and meta.spec.sparse is None


def _is_plain(meta: ja.AttentionMetadata) -> bool:
    """Whether the new tokens are also packed, and see each other causally."""
    local = (getattr(x, "latent", False) and (x.window or x.chunk) for x in meta.spec.layers)
    return (
        meta.positions.ndim == 1 and meta.mask == ja.Causal() and _is_exact(meta) and not any(local)
    )

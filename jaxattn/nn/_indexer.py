"""DeepSeek-V3.2's indexer, whose scores choose the keys of a `LatentAttention`."""

import functools

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from jaxattn.nn._linear import Linear
from jaxattn.nn._rope import Rope


class Indexer(nnx.Module):
    """Makes the `sparse_inputs` of a cache with a `ja.sparse.DSAConfig`.

    The attributes have the names of transformers' indexer, and the default sizes are the model's.

    Args:
        q_rank: The size of the attention layer's low-rank query, or `features` if it has none.
        heads, dim: The config's `index_n_heads` and `index_head_dim`.
        rope_dim: The first channels of each query and key, which are rotated.
        rope: In DeepSeek-V3.2, the attention layer's, except that it is not `interleaved`.
    """

    def __init__(
        self,
        features: int,
        *,
        q_rank: int = 1536,
        heads: int = 64,
        dim: int = 128,
        rope_dim: int = 64,
        rope: Rope,
        dtype: DTypeLike = jnp.float32,
        rngs: nnx.Rngs,
    ) -> None:
        if rope_dim > dim:
            raise ValueError(f"rope_dim={rope_dim} must be at most dim={dim}, of which it is part.")
        self.heads, self.rope_dim, self.rope = heads, rope_dim, rope
        projection = functools.partial(Linear, use_bias=False, dtype=dtype, rngs=rngs)
        self.wq_b = projection(q_rank, heads * dim)
        self.wk = projection(features, dim)
        self.k_norm = nnx.LayerNorm(dim, use_fast_variance=False, param_dtype=dtype, rngs=rngs)
        self.weights_proj = projection(features, heads)

    def __call__(
        self, x: jax.Array, q_latent: jax.Array, positions: jax.Array
    ) -> dict[str, jax.Array]:
        """The model's constant factor on the scores is left out, as it changes no choice."""

        def rotated(heads: jax.Array) -> jax.Array:
            first, rest = jnp.split(heads, [self.rope_dim], axis=-1)
            return jnp.concatenate([self.rope(first, positions), rest], axis=-1)

        q = self.wq_b(q_latent).reshape(*positions.shape, self.heads, -1)
        k = self.k_norm(self.wk(x))[..., None, :]
        return {
            "index_q": rotated(q),
            "index_k": rotated(k)[..., 0, :],
            "index_weights": self.weights_proj(x),
        }

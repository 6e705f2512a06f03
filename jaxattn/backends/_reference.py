"""Attention as its definition reads, one token at a time. Slow, and easy to trust."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxattn._batch import Batch, Pages
from jaxattn._masks import Causal
from jaxattn.backends._base import Backend, Problem


class ReferenceBackend(Backend):
    def run(
        self,
        problem: Problem,
        plan: Any,
        batch: Batch,
        q: jax.Array,
        pages: Pages,
        scale: float | jax.Array,
    ) -> tuple[jax.Array, jax.Array]:
        columns = jnp.arange(pages.table.shape[1])
        key = jnp.arange(columns.size * problem.page_size)

        def every_slot(plane: jax.Array, seq: jax.Array) -> jax.Array:
            """[heads, keys, dim] in float32, with each KV head repeated for its query heads."""
            own = plane.at[pages.ids(seq, columns)].get(mode="clip")
            own = own.swapaxes(0, 1).reshape(problem.kv_heads, key.size, -1)
            return jnp.repeat(own, problem.group, axis=0).astype(jnp.float32)

        def one_token(token: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array]:
            query, seq, position, real = token
            visible = real & (key < batch.kv_lens[seq])
            if isinstance(problem.mask, Causal):
                visible &= key <= position
                if problem.mask.window is not None:
                    visible &= position - key < min(problem.mask.window, key.size)

            k, v = every_slot(pages.k, seq), every_slot(pages.v, seq)
            scores = scale * jnp.einsum("hd,hkd->hk", query, k, precision="highest")
            scores = jnp.where(visible[None], scores, -jnp.inf)
            weights = jnp.where(visible[None], jax.nn.softmax(scores, axis=1), 0.0)
            v = jnp.where(visible[None, :, None], v, 0.0)
            out = jnp.einsum("hk,hkd->hd", weights, v, precision="highest")
            return out.astype(q.dtype), jax.nn.logsumexp(scores, axis=1)

        return lax.map(one_token, (q.astype(jnp.float32), *batch.locate(problem.tokens)))

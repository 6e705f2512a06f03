"""Attention as its definition reads, one token at a time. Slow, and easy to trust."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxattn._core.batch import Batch, Pages
from jaxattn._core.formats import Plane, read
from jaxattn.backends import _reference_backward, _reference_recurrent
from jaxattn.backends._base import Backend, Problem
from jaxattn.backends._recurrence import Inputs, Recurrence, RowsRun, Rule
from pallas_kernels.backward.operands import Backward, Gradients, Wanted
from pallas_kernels.recurrent.operands import States
from pallas_kernels.scoring import Scoring
from pallas_kernels.sight import Sight


class ReferenceBackend(Backend):
    # Skip-softmax allows keys to be left out, and here none is.
    features = frozenset(
        {"alibi", "dense_bias", "relative_bias", "sinks", "soft_cap"}
        | {"custom_mask", "custom_score", "nvfp4"}
        | {"chunk", "sight", "tree", "skip_softmax", "batch_invariant", "fp8", "int8", "latent"}
    )

    def supports_backward(self, problem: Problem) -> str | None:
        return None

    def backward(self, problem: Problem, operands: Backward, wanted: Wanted) -> Gradients:
        return _reference_backward.backward(problem, operands, wanted)

    def recur_rows(self, rule: Rule) -> RowsRun | None:
        return functools.partial(_reference_recurrent.rows, rule)

    def supports_recurrence(self, problem: Recurrence) -> str | None:
        return None

    def recur(
        self, problem: Recurrence, batch: Batch, inputs: Inputs, states: States
    ) -> tuple[jax.Array, jax.Array]:
        return _reference_recurrent.recur(problem, batch, inputs, states)

    def run(
        self,
        problem: Problem,
        plan: Any,
        batch: Batch,
        q: jax.Array,
        pages: Pages,
        scoring: Scoring,
    ) -> tuple[jax.Array, jax.Array]:
        columns = jnp.arange(pages.table.shape[1], dtype=jnp.int32)
        key = jnp.arange(columns.size * problem.page_size, dtype=jnp.int32)

        def every_slot(plane: Plane, seq: jax.Array) -> jax.Array:
            """[heads, keys, dim] in float32, with each KV head repeated for its query heads."""
            own = read(plane, lambda x: x.at[pages.ids(seq, columns)].get(mode="clip"), "float32")
            own = own.swapaxes(0, 1).reshape(problem.kv_heads, key.size, -1)
            return jnp.repeat(own, problem.group, axis=0)

        def one_token(row: tuple[Any, ...]) -> tuple[jax.Array, jax.Array]:
            token, query, seq, real, sight = row
            visible, distance = Sight.look(jax.tree.map(lambda x: x[None], sight), key)
            k = every_slot(pages.k, seq)
            v = k[..., : problem.v_dim] if pages.v is None else every_slot(pages.v, seq)

            logits = scoring.scale * jnp.einsum("hd,hkd->hk", query, k, precision="highest")
            if problem.soft_cap is not None:
                logits = problem.soft_cap * jnp.tanh(logits / problem.soft_cap)
            if scoring.bias is not None:
                place = token[None], key, sight.position[None], distance
                logits = scoring.bias.apply(logits[:, None], *place)[:, 0]
            logits = jnp.where(visible & real, logits, -jnp.inf)
            if scoring.sinks is not None:
                sinks = jnp.where(real, scoring.sinks, -jnp.inf)
                logits = jnp.concatenate([logits, sinks[:, None]], axis=1)

            weights = jnp.where(logits == -jnp.inf, 0.0, jax.nn.softmax(logits, axis=1))
            v = jnp.where((visible & real)[..., None], v, 0.0)
            out = jnp.einsum("hk,hkd->hd", weights[:, : key.size], v, precision="highest")
            return out.astype(q.dtype), jax.nn.logsumexp(logits, axis=1)

        seq, _, real = batch.locate(problem.tokens)
        sight = problem.sight(batch)
        token = jnp.arange(problem.tokens, dtype=jnp.int32)
        return lax.map(one_token, (token, q.astype(jnp.float32), seq, real, sight))

"""The backward pass as JAX derives it from the definition, one query at a time."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxattn.backends._base import Problem
from pallas_kernels.backward.operands import Backward, Gradients, Wanted, padded_rows, take


def backward(problem: Problem, x: Backward, wanted: Wanted) -> Gradients:
    packing, (scale, bias, sinks, _) = x.packing, x.scoring
    q_rows, k_rows = (
        padded_rows(packing.q_rows, len(x.q), 1),
        padded_rows(packing.k_rows, len(x.k), 1),
    )

    def loss(given: Gradients, token: jax.Array) -> jax.Array:
        """It has the gradient that one query adds: `delta` stands for the softmax's sum."""
        sight, row = jax.tree.map(lambda y: y[token][None], packing.sight), q_rows[token]
        key = jnp.arange(len(x.k), dtype=jnp.int32)
        visible = sight.look(key)[0]
        key = jnp.where(visible[0], key, visible.argmax().astype(jnp.int32))  # Others may be NaN.
        k, v = (jnp.repeat(take(y, k_rows[key]), problem.group, axis=1) for y in given[1:3])
        logits = given.scale * jnp.einsum("hd,khd->hk", take(given.q, row), k, precision="highest")
        if problem.soft_cap is not None:
            logits = problem.soft_cap * jnp.tanh(logits / problem.soft_cap)
        if bias is not None:
            place = token[None], key - packing.first_key[token], sight.position, sight.look(key)[1]
            logits = bias.with_floats(given.bias, given.args).apply(logits[:, None], *place)[:, 0]
        logits = jnp.where(visible, logits, -jnp.inf)
        every = logits if sinks is None else jnp.concatenate([logits, sinks[:, None]], axis=1)
        peak = lax.stop_gradient(jnp.maximum(every.max(axis=1), jnp.finfo(jnp.float32).min))[
            :, None
        ]
        total = lax.stop_gradient(jnp.maximum(jnp.exp(every - peak).sum(axis=1, keepdims=True), 1))
        d_out = take(x.d_out, row).astype(jnp.float32)
        d_weights = jnp.einsum("hd,khd->hk", d_out, v, precision="highest")
        weights, delta = jnp.exp(logits - peak) / total, take(x.delta, row)
        if x.d_lse is not None:
            delta = lax.stop_gradient((weights * d_weights).sum(axis=1)) - take(x.d_lse, row)
        return (weights * (d_weights - delta[:, None])).sum()

    def add(total: Gradients, token: jax.Array) -> tuple[Gradients, None]:
        new, sees = jax.grad(loss)(given, token), q_rows[token] < len(x.q)
        return jax.tree.map(lambda a, b: a + jnp.where(sees, b, 0.0), total, new), None

    floats: Any = (bias.values, bias.score_floats) if bias else ()
    given = jax.tree.map(lambda y: jnp.asarray(y, jnp.float32), Gradients(*x[:3], scale, *floats))
    tokens = jnp.arange(len(x.q), dtype=jnp.int32)
    total = lax.scan(add, jax.tree.map(jnp.zeros_like, given), tokens)[0]
    others = (each if want else None for each, want in zip(total[3:], wanted, strict=True))
    return Gradients(*(each.astype(problem.dtype) for each in total[:3]), *others)

"""Recurrent layers as their definitions read, one token at a time."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxattn._core.batch import Batch
from jaxattn.backends._recurrence import Inputs, Recurrence
from pallas_kernels.recurrent.operands import SKIP, Convolved, Gated, States

_Carry = tuple[jax.Array, States]


def recur(
    problem: Recurrence, batch: Batch, inputs: Inputs, states: States
) -> tuple[jax.Array, jax.Array]:
    seqs, _, real = batch.locate(problem.tokens)
    real &= states.reads[seqs] != SKIP
    wide = jax.tree.map(lambda x: jnp.asarray(x, jnp.float32), inputs)

    def one_token(carry: _Carry, token: jax.Array) -> tuple[_Carry, jax.Array]:
        (state, states), seq = carry, seqs[token]
        state = jnp.where(token == batch.q_starts[seq], states.load(seq), state)
        if isinstance(wide, Convolved):
            out, state = _convolve(wide, token, state)
        else:
            out, state = _update(wide, token, state, delta=problem.delta)
        states = states.store(jnp.where(real[token], token, problem.tokens), state)
        return (state, states), jnp.where(real[token], out, 0.0).astype(problem.dtype)

    start = jnp.zeros(problem.shape, jnp.float32), states
    (_, states), out = lax.scan(one_token, start, jnp.arange(problem.tokens, dtype=jnp.int32))
    return out, states.pool


def _update(
    x: Gated, token: jax.Array, state: jax.Array, *, delta: bool
) -> tuple[jax.Array, jax.Array]:
    q, k = (jnp.repeat(y[token], len(state) // y.shape[1], axis=0) for y in (x.q, x.k))
    v, g = x.v[token], x.g[token] if x.a is None else x.g[token] * x.a
    state *= jnp.exp(g)[:, None, None]
    news = v - jnp.einsum("hk,hkv->hv", k, state, precision="highest") if delta else v
    state += k[:, :, None] * (x.beta[token][:, None] * news)[:, None, :]
    out = x.scale * jnp.einsum("hk,hkv->hv", q, state, precision="highest")
    return out if x.d is None else out + x.d[:, None] * v, state


def _convolve(x: Convolved, token: jax.Array, state: jax.Array) -> tuple[jax.Array, jax.Array]:
    window = jnp.concatenate([state, x.x[token][:, None]], axis=1)
    out = (window[:, -len(x.weight) :] * x.weight.T).sum(axis=1)
    return out if x.bias is None else out + x.bias, window[:, 1:]

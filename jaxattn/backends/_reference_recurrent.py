"""Recurrent layers as their definitions read, one token at a time."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxattn._core.batch import Batch
from jaxattn.backends._recurrence import Inputs, Recurrence, Rule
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


def rows(rule: Rule, inputs: Inputs, valid: jax.Array, positions: jax.Array) -> jax.Array:
    """With no cache."""
    by_row = inputs._fields[: 1 if isinstance(inputs, Convolved) else 5]
    wide = jax.tree.map(lambda x: jnp.asarray(x, jnp.float32), inputs)

    def one_row(own: dict[str, jax.Array], valid: jax.Array, positions: jax.Array) -> jax.Array:
        hide = jax.vmap(lambda real, x: jnp.where(real, x, 0.0))
        x = wide._replace(**{name: hide(valid, y) for name, y in own.items()})

        def one_token(before: jax.Array, token: jax.Array) -> tuple[jax.Array, jax.Array]:
            state = jnp.where(positions[token] == 0, 0.0, before)
            if isinstance(x, Convolved):
                out, state = _convolve(x, token, state)
            else:
                out, state = _update(x, token, state, delta=rule == "gated_delta_rule")
            return jnp.where(valid[token], state, before), jnp.where(valid[token], out, 0.0)

        if isinstance(x, Convolved):
            shape: tuple[int, ...] = x.x.shape[1], len(x.weight) - 1
        else:
            shape = x.v.shape[1], x.q.shape[2], x.v.shape[2]
        tokens = jnp.arange(valid.size, dtype=jnp.int32)
        return lax.scan(one_token, jnp.zeros(shape, jnp.float32), tokens)[1]

    out = jax.vmap(one_row)({name: getattr(wide, name) for name in by_row}, valid, positions)
    return out.astype(inputs[0].dtype)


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

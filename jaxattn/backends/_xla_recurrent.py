"""The gated delta rule and Mamba-2 in plain JAX. Cost follows the tokens present.

Sequences with few new tokens go one token at a time. The others go in chunks, as matmuls.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxattn._core.batch import Batch
from jaxattn.backends._recurrence import Inputs, Recurrence, Rule
from pallas_kernels.recurrent import chunks
from pallas_kernels.recurrent.operands import SKIP, Gated, States
from pallas_kernels.schedule import bucket_of, running_total

Result = tuple[jax.Array, States]


def recur(
    problem: Recurrence, batch: Batch, inputs: Gated, states: States
) -> tuple[jax.Array, jax.Array]:
    result = _by_token(problem, batch, inputs, (jnp.zeros_like(inputs.v), states))
    if problem.max_q_len > problem.short:
        result = _by_chunk(problem, batch, inputs, result)
    return result[0], result[1].pool


def rows(rule: Rule, x: Inputs, valid: jax.Array, positions: jax.Array) -> jax.Array:
    """With no cache. The backward pass keeps each chunk's state, and computes the rest again."""
    assert isinstance(x, Gated)
    width, (heads, v_dim) = valid.shape[1], x.v.shape[2:]
    size = min(chunks.CHUNK, width)

    def one_row(own: tuple[jax.Array, ...], valid: jax.Array, positions: jax.Array) -> jax.Array:
        @jax.checkpoint
        def one_chunk(state: jax.Array, chunk: Any) -> tuple[jax.Array, jax.Array]:
            own, valid, begins = chunk
            place = jnp.where(valid, jnp.arange(size, dtype=jnp.int32), size)
            y = _rows(Gated._make((*own, *x[5:])), place)
            y = y._replace(g=jnp.where(begins[:, None], -jnp.inf, y.g))  # It forgets all before.
            out, state = _chunk(y, state, x.v.dtype, delta=rule == "gated_delta_rule")
            return state, out.astype(x.v.dtype)

        def in_chunks(y: jax.Array) -> jax.Array:
            y = jnp.pad(y, [(0, -width % size), *[(0, 0)] * (y.ndim - 1)])
            return y.reshape(-1, size, *y.shape[1:])

        state = jnp.zeros((heads, x.q.shape[-1], v_dim), jnp.float32)
        cut = jax.tree.map(in_chunks, (own, valid, valid & (positions == 0)))
        return lax.collapse(lax.scan(one_chunk, state, cut)[1], 0, 2)[:width]

    return jax.vmap(one_row)(x[:5], valid, positions)


def _by_token(problem: Recurrence, batch: Batch, x: Gated, result: Result) -> Result:
    """A CPU takes one sequence at a time. A GPU takes all, since a loop would wait for the host."""
    counts, on_gpu = jnp.diff(batch.q_starts), problem.gpu is not None
    total = running_total((counts > 0) & (counts <= problem.short) & (result[1].reads != SKIP))
    lanes = min(problem.seqs, problem.tokens) if on_gpu else 1

    def some_seqs(turn: Any, result: Result) -> Result:
        place = turn * lanes + jnp.arange(lanes, dtype=jnp.int32)
        seqs = jnp.minimum(bucket_of(total, place), problem.seqs - 1)
        count = jnp.where(place < total[-1], counts[seqs], 0)

        def one_token(i: Any, carry: tuple[jax.Array, Result]) -> tuple[jax.Array, Result]:
            state, (out, states) = carry
            rows = jnp.where(i < count, batch.q_starts[seqs] + i, problem.tokens)
            new, state = _step(_rows(x, rows), state, delta=problem.delta)
            return state, (_put(out, rows, new), states.store(rows, state))

        start = result[1].load(seqs), result
        if problem.short == 1:
            return one_token(0, start)[1]
        return lax.fori_loop(0, problem.short if on_gpu else count[0], one_token, start)[1]

    return some_seqs(0, result) if on_gpu else lax.fori_loop(0, total[-1], some_seqs, result)


def _by_chunk(problem: Recurrence, batch: Batch, x: Gated, result: Result) -> Result:
    cut = chunks.cut(
        batch.q_starts, result[1], short=problem.short, most_writes=problem.most_writes
    )
    place = jnp.arange(min(chunks.CHUNK, problem.max_q_len), dtype=jnp.int32)

    def one_chunk(index: jax.Array, carry: tuple[jax.Array, Result]) -> tuple[jax.Array, Result]:
        (state, (out, states)), first, count = carry, cut.first[index], cut.tokens[index]
        rows = jnp.where(place < count, first + place, problem.tokens)
        new, state = _chunk(_rows(x, rows), state, problem.dtype, delta=problem.delta)
        return state, (_put(out, rows, new), states.store(first + count - 1, state))

    def one_seq(turn: jax.Array, result: Result) -> Result:
        seq = cut.seqs[turn]
        start = result[1].load(seq), result
        return lax.fori_loop(cut.starts[seq], cut.starts[seq + 1], one_chunk, start)[1]

    return lax.fori_loop(0, cut.seq_count[0], one_seq, result)


def _rows(x: Gated, rows: jax.Array) -> Gated:
    """Some rows in float32, with `a` applied. Those past the end are 0, and change no state."""
    q, k, v, g, beta = (y.at[rows].get(mode="fill", fill_value=0).astype("float32") for y in x[:5])
    if x.a is not None:
        g = jnp.where(rows[:, None] < len(x.g), g * x.a.astype(jnp.float32)[None], 0.0)
    return Gated(q, k, v, g, beta, x.scale, None, x.d)


def _put(out: jax.Array, rows: jax.Array, new: jax.Array) -> jax.Array:
    rows += jnp.where(rows < len(out), 0, jnp.arange(rows.size, dtype=jnp.int32))
    return out.at[rows].set(new.astype(out.dtype), mode="drop", unique_indices=True)


def _finish(x: Gated, out: jax.Array) -> jax.Array:
    out *= jnp.float32(x.scale)
    return out if x.d is None else out + x.d.astype(jnp.float32)[None, :, None] * x.v


def _step(x: Gated, state: jax.Array, *, delta: bool) -> tuple[jax.Array, jax.Array]:
    """One token of each of some sequences. Both products read the state as it was."""
    q, k = (jnp.repeat(y, state.shape[1] // y.shape[1], axis=1) for y in (x.q, x.k))
    decay, both = jnp.exp(x.g)[..., None], jnp.stack([q, k] if delta else [q], axis=2)
    seen = jnp.einsum("shik,shkv->ishv", both, state, precision="highest") * decay[None]
    news = x.beta[..., None] * (x.v - seen[1] if delta else x.v)
    out = seen[0] + (q * k).sum(axis=-1, keepdims=True) * news
    return _finish(x, out), state * decay[..., None] + k[..., None] * news[:, :, None]


def _chunk(x: Gated, state: jax.Array, dtype: Any, *, delta: bool) -> tuple[jax.Array, jax.Array]:
    """Token `i` adds `outer(k[i], news[i])` to the state. Heads come first, then the tokens."""
    product = functools.partial(jnp.einsum, precision="highest" if dtype == jnp.float32 else None)
    q, k, v, g, beta = (y.swapaxes(0, 1) for y in x[:5])
    by_head = functools.partial(jnp.repeat, repeats=len(state) // len(q), axis=0)
    g, beta = jnp.maximum(g, chunks.LEAST_LOG_DECAY), beta[..., None]
    upto = jnp.tri(len(x.g), dtype=jnp.float32)[None]  # [i, j]: whether j <= i
    # Each span has its own sum. A difference of running totals would lose a small decay that
    # follows a strong one.
    between = product("hit,tj->hij", upto * g[:, None], jnp.tril(upto[0], -1), precision="highest")
    decay, so_far = upto * jnp.exp(between), jnp.exp(between[..., :1] + g[:, :1, None])

    news = beta * v
    if delta:  # A token's news depend on those of the tokens before it.
        news -= beta * so_far * product("hik,hkv->hiv", by_head(k), state)
        overlap = beta * decay * by_head(product("gik,gjk->gij", k, k))
        options = {"left_side": True, "lower": True, "unit_diagonal": True}
        news = lax.linalg.triangular_solve(overlap, news, **options)
    out = product("hij,hjv->hiv", decay * by_head(product("gik,gjk->gij", q, k)), news)
    out += so_far * product("hik,hkv->hiv", by_head(q), state)
    added = product("hki,hiv->hkv", by_head(k).swapaxes(1, 2) * decay[:, -1:], news)
    return _finish(x, out.swapaxes(0, 1)), state * so_far[:, -1:] + added

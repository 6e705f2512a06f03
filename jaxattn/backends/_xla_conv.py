"""The causal convolution in plain JAX. No token waits for another, so there is no loop."""

import jax
import jax.numpy as jnp

from jaxattn._core.batch import Batch
from jaxattn.backends._recurrence import Inputs, Recurrence
from pallas_kernels.recurrent.operands import SKIP, Convolved, States
from pallas_kernels.schedule import bucket_of, running_total


def recur(
    problem: Recurrence, batch: Batch, inputs: Convolved, states: States
) -> tuple[jax.Array, jax.Array]:
    (x, weight, bias), kept, tokens = inputs, problem.shape[1], problem.tokens
    seqs, _, real = batch.locate(tokens)
    real &= states.reads[seqs] != SKIP
    row = jnp.arange(tokens, dtype=jnp.int32)
    place = row - batch.q_starts[seqs]

    # The states of the sequences that have tokens.
    total = running_total(jnp.diff(batch.q_starts) > 0)
    present = bucket_of(total, jnp.arange(min(problem.seqs, tokens), dtype=jnp.int32))
    earlier = states.load(jnp.minimum(present, problem.seqs - 1)).swapaxes(1, 2)

    def behind(rows: jax.Array, back: int) -> jax.Array:
        """The inputs that many tokens before these rows."""
        own, stored = x.at[rows - back].get(mode="clip"), kept + place[rows] - back
        before = earlier.at[total[seqs[rows]] - 1, stored].get(mode="clip")
        return jnp.where((place[rows] >= back)[:, None], own.astype(jnp.float32), before)

    taps = weight.astype(jnp.float32)[::-1, None]
    out = x.astype(jnp.float32) * taps[0]
    for back in range(1, len(taps)):
        out += behind(row, back) * taps[back]
    out = out if bias is None else out + bias.astype(jnp.float32)[None]

    writers = bucket_of(running_total(real & (states.writes >= 0)), row[: problem.most_writes])
    rows = jnp.minimum(writers, tokens - 1)
    new = jnp.stack([behind(rows, back) for back in reversed(range(kept))], axis=2)
    out = jnp.where(real[:, None], out, 0.0).astype(problem.dtype)
    return out, states.store(writers, new).pool


def rows(inputs: Inputs, valid: jax.Array, positions: jax.Array) -> jax.Array:
    """With no cache. Each row's valid tokens are moved together, and then shifted."""
    assert isinstance(inputs, Convolved)
    taps = inputs.weight.astype(jnp.float32)[::-1, None]

    def one_row(x: jax.Array, valid: jax.Array, position: jax.Array) -> jax.Array:
        order = jnp.argsort(~valid, stable=True)
        packed = jnp.where(valid[:, None], x, 0).at[order].get(unique_indices=True)
        out = jnp.zeros(x.shape, jnp.float32)
        for back, tap in enumerate(taps):
            earlier = jnp.roll(packed, back, axis=0).astype(jnp.float32)
            out += jnp.where(position[order][:, None] >= back, earlier, 0.0) * tap
        out = out if inputs.bias is None else out + inputs.bias.astype(jnp.float32)[None]
        out = out.astype(x.dtype).at[jnp.argsort(order)].get(unique_indices=True)
        return jnp.where(valid[:, None], out, 0)

    return jax.vmap(one_row)(inputs.x, valid, positions)

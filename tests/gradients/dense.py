"""Attention with the whole score matrix, for JAX to differentiate, and the comparison with it."""

import jax
import jax.numpy as jnp
import numpy as np


def randoms(dtype, *shapes):
    rng = np.random.default_rng(len(shapes))
    return [rng.standard_normal(shape, np.float32).astype(jnp.dtype(dtype)) for shape in shapes]


def plain_attention(q, k, v, bias=0.0, *, visible, soft_cap=None, sinks=None, scale=None):
    """`visible` and `bias` broadcast to `[B, heads, T, S]`. A row that sees nothing gives 0."""
    wide = jnp.promote_types(q.dtype, jnp.float32)
    k, v = (jnp.repeat(x, q.shape[2] // k.shape[2], axis=2) for x in (k, v))
    logits = jnp.einsum("bqhd,bkhd->bhqk", q, k, precision="highest", preferred_element_type=wide)
    logits *= q.shape[-1] ** -0.5 if scale is None else scale
    logits = logits if soft_cap is None else soft_cap * jnp.tanh(logits / soft_cap)
    logits = jnp.where(visible, logits + bias, -jnp.inf)
    sinks = -jnp.inf if sinks is None else sinks[:, None, None]
    logits = jnp.append(logits, jnp.broadcast_to(sinks, (*logits.shape[:3], 1)), axis=3)
    sees = (logits > -jnp.inf).any(axis=3, keepdims=True)
    weights = jnp.where(sees, jax.nn.softmax(jnp.where(sees, logits, 0)), 0)[..., :-1]
    return jnp.einsum("bhqk,bkhd->bqhd", weights.astype(v.dtype), v, precision="highest")


def pull(fn, arrays, d_out):
    """The output, and then the gradient of each of the arrays."""

    def both(arrays, d_out):
        out, back = jax.vjp(fn, *arrays)
        return out, *back(d_out)

    return jax.device_get(jax.jit(both)(arrays, d_out))


def assert_close(got, plain, arrays, d_out):
    """`got` is from `pull`. It may have twice the error that `plain` has in the same dtype."""
    arrays = jax.tree.map(lambda x: np.where(np.isnan(x), np.zeros((), x.dtype), x), arrays)
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        usual = pull(plain, arrays, d_out)
        with jax.enable_x64():
            exact = pull(plain, *jax.tree.map(lambda x: x.astype(np.float64), (arrays, d_out)))
    rounding = max(float(jnp.finfo(d_out.dtype).eps) / 4, 1e-6)
    for own, rounded, want in zip(*map(jax.tree.leaves, (got, usual, exact)), strict=True):
        assert (own.shape, own.dtype) == (rounded.shape, rounded.dtype)
        allowed = 2 * abs(rounded.astype(float) - want).max() + rounding * abs(want).max()
        np.testing.assert_allclose(own.astype(float), want, rtol=0, atol=allowed)


def documents(valid, ids=None):
    """`[B, 1, T, T]`: whether two tokens are of one document, and how far the second is ahead."""
    number, rank = np.zeros((2, *valid.shape), int)
    for row, own in enumerate(valid):
        changes = np.diff((0 * own if ids is None else ids[row])[own], prepend=-1) != 0
        number[row, own], rank[row, own] = changes.cumsum() + 1, np.arange(own.sum())
    same = (number[:, :, None] == number[:, None]) & valid[:, :, None]
    return same[:, None], (rank[:, None] - rank[:, :, None])[:, None]

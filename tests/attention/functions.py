"""Score functions that between them use every operation that a kernel can lower."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

_rng = np.random.default_rng(0)
ARGS = (
    {
        "table": _rng.standard_normal((4, 30, 3), np.float32),
        "flags": _rng.random((30, 30)) < 0.5,
        "ids": _rng.integers(0, 9, 30, np.int32),
        "narrow": _rng.standard_normal(30).astype(jnp.bfloat16),
        "gain": np.float32(0.7),
    },
)
_CONSTANTS = np.float32([0.5, -1, 2])


def soft_cap(s, *_):
    return 50 * jnp.tanh(s / 50)


def floats(s, seq, head, q, k, x):
    size = abs(s) + 1
    total = jnp.exp(-size) + jnp.log(size) + jnp.sqrt(size) + lax.rsqrt(size) + jnp.log1p(size)
    total += jax.nn.sigmoid(s) + jax.nn.relu(s) + jnp.expm1(-size) + jnp.log2(size) + jnp.sign(s)
    total += size**-2 + s**3 / 99 + jnp.square(s) / 9 + jnp.clip(s, -1, 2) + 2.0 ** -(head % 4 + 1)
    return total + jnp.floor(k / 4) - jnp.ceil(q / 8) + jnp.tanh(s * x["gain"]) / x["gain"]


def integers(s, seq, head, q, k, x):
    count = (q - k) // 7 + (k - q) % 5 + abs(q - k) + (q >> 1 ^ k << 1) + (~seq & 3 | head)
    count += jnp.minimum(q, k) - jnp.sign(k - q) + lax.select_n(abs(k) % 3, q, k, seq)
    either = ((q > k) ^ (seq == head)) | ~(k >= 3) & (q != 2)
    return jnp.where(either, s, -s) + (count + either) / 16 + (k % 2).astype(bool)


def tables(s, seq, head, q, k, x):
    table, ids = x["table"], x["ids"]
    total = table[head, k, 1] + table[head][q - k][2] + table[1, ids[k], 0] * x["narrow"][q]
    total += jnp.exp(table)[seq, 2, 1] + table.mean() + jnp.asarray(_CONSTANTS)[k % 3]
    total += jnp.take(ids, k, mode="clip") + table.at[head, q, 0].get(mode="fill", fill_value=2.0)
    total += (table[0, q] * table[1, k]).sum() + (x["narrow"][k] * 2).astype(jnp.float32)
    return jnp.where(x["flags"][q, k] | (ids[q] == ids[k]), s + total / 4, s)


def small(s, seq, head, q, k, x):
    """Each is `s` again, after an argument that is far below a rounding of 1."""
    huge = 1e9 * x["gain"]
    return (
        huge * jnp.tanh(s / huge)
        + 1e6 * jnp.tanh(s / 1e6)
        - 1e8 * (jnp.log1p(s / 1e8) + jnp.expm1(s / 1e8)) / 2
    )


def constant(s, seq, head, q, k, x):
    return x["gain"]


SCORES = {fn.__name__: fn for fn in (soft_cap, floats, integers, tables, small, constant)}

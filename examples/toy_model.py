"""A small decoder with random weights, in plain JAX, for the other examples. It has no cache."""

import jax
import jax.numpy as jnp
import numpy as np

jax.config.update("jax_default_matmul_precision", "highest")  # for the checks, on a GPU

VOCAB, WIDTH, LAYERS, HEADS, KV_HEADS, DIM = 97, 64, 3, 4, 2, 16

rng = np.random.default_rng(0)


def random(*shape):
    return jnp.asarray(rng.normal(size=shape) / np.sqrt(WIDTH), jnp.float32)


embedding, unembedding = 4 * random(VOCAB, WIDTH), random(WIDTH, VOCAB)
layers = {  # stacked, for lax.scan
    "qkv": random(LAYERS, WIDTH, HEADS + 2 * KV_HEADS, DIM),
    "out": random(LAYERS, HEADS, DIM, WIDTH),
}


def project(weights, x, positions):
    """Queries, keys and values, the first two with RoPE."""
    qkv = jnp.einsum("...w,whd->...hd", jax.nn.standardize(x), weights["qkv"])
    qk, v = jnp.split(qkv, [HEADS + KV_HEADS], axis=-2)
    angle = positions[..., None, None] * 100.0 ** -np.linspace(0, 1, DIM // 2)
    (a, b), cos, sin = jnp.split(qk, 2, axis=-1), jnp.cos(angle), jnp.sin(angle)
    qk = jnp.concatenate([a * cos - b * sin, a * sin + b * cos], axis=-1)
    return *jnp.split(qk, [HEADS], axis=-2), v


def mix(weights, x, attended):
    return x + jnp.tanh(jnp.einsum("...hd,hdw->...w", attended, weights["out"]))


@jax.jit
def uncached(tokens):
    """The logits of whole sequences, [batch, tokens], with no cache: what to check against."""

    def layer(x, weights):
        q, k, v = project(weights, x, jnp.arange(tokens.shape[1]))
        return mix(weights, x, jax.nn.dot_product_attention(q, k, v, is_causal=True)), None

    return jax.lax.scan(layer, embedding[tokens], layers)[0] @ unembedding

"""Greedy decoding in plain JAX, with a dense cache. paged_decoder.py moves it to jaxattn."""

import jax
import jax.numpy as jnp
import numpy as np

jax.config.update("jax_default_matmul_precision", "highest")  # for the check, on a GPU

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


def new_cache(batch, max_len):
    shape = (LAYERS, batch, max_len, KV_HEADS, DIM)
    return jnp.zeros(shape), jnp.zeros(shape)


def forward(cache, lens, tokens, valid):
    """Runs the valid tokens, which are padded on the left. Returns the last one's logits."""
    positions = lens[:, None] + valid.cumsum(axis=1) - 1
    rows, max_len = jnp.arange(len(tokens))[:, None], cache[0].shape[2]
    slots = jnp.where(valid, positions, max_len)  # padding is written nowhere
    mask = jnp.arange(max_len) <= positions[:, None, :, None]

    def layer(carry, scanned):
        (x, cache), (index, weights) = carry, scanned
        q, k, v = project(weights, x, positions)
        keys = cache[0].at[index, rows, slots].set(k, mode="drop")
        values = cache[1].at[index, rows, slots].set(v, mode="drop")
        cache = keys, values
        attended = jax.nn.dot_product_attention(q, keys[index], values[index], mask=mask)
        return (mix(weights, x, attended), cache), None

    (x, cache), _ = jax.lax.scan(layer, (embedding[tokens], cache), (jnp.arange(LAYERS), layers))
    return cache, lens + valid.sum(axis=1), x[:, -1] @ unembedding


@jax.jit(static_argnames="steps")
def generate(prompts, valid, steps):
    batch, width = prompts.shape
    state = forward(new_cache(batch, width + steps), jnp.zeros(batch, int), prompts, valid)

    def step(state, _):
        cache, lens, logits = state
        token = logits.argmax(axis=-1)
        return forward(cache, lens, token[:, None], jnp.ones((batch, 1), bool)), token

    return jax.lax.scan(step, state, length=steps)[1].T


prompts = rng.integers(VOCAB, size=(3, 20))
padding = np.array([0, 7, 19])
generated = np.asarray(generate(prompts, np.arange(20) >= padding[:, None], steps=16))
print(generated)

for prompt, skip, new in zip(prompts, padding, generated, strict=True):
    whole = np.concatenate([prompt[skip:], new, prompt[:skip]])  # the padding moves to the end
    best = np.asarray(uncached(whole[None]))[0].argmax(axis=-1)
    np.testing.assert_array_equal(new, best[19 - skip :][:16])

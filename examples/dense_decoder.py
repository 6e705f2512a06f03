"""Greedy decoding in plain JAX, with a dense cache. paged_decoder.py moves it to jaxattn."""

import jax
import jax.numpy as jnp
import numpy as np
import toy_model as toy
from toy_model import DIM, KV_HEADS, LAYERS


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
        q, k, v = toy.project(weights, x, positions)
        keys = cache[0].at[index, rows, slots].set(k, mode="drop")
        values = cache[1].at[index, rows, slots].set(v, mode="drop")
        cache = keys, values
        attended = jax.nn.dot_product_attention(q, keys[index], values[index], mask=mask)
        return (toy.mix(weights, x, attended), cache), None

    (x, cache), _ = jax.lax.scan(
        layer, (toy.embedding[tokens], cache), (jnp.arange(LAYERS), toy.layers)
    )
    return cache, lens + valid.sum(axis=1), x[:, -1] @ toy.unembedding


@jax.jit(static_argnames="steps")
def generate(prompts, valid, steps):
    batch, width = prompts.shape
    state = forward(new_cache(batch, width + steps), jnp.zeros(batch, int), prompts, valid)

    def step(state, _):
        cache, lens, logits = state
        token = logits.argmax(axis=-1)
        return forward(cache, lens, token[:, None], jnp.ones((batch, 1), bool)), token

    return jax.lax.scan(step, state, length=steps)[1].T


prompts = toy.rng.integers(toy.VOCAB, size=(3, 20))
padding = np.array([0, 7, 19])
generated = np.asarray(generate(prompts, np.arange(20) >= padding[:, None], steps=16))
print(generated)

for prompt, skip, new in zip(prompts, padding, generated, strict=True):
    whole = np.concatenate([prompt[skip:], new, prompt[:skip]])  # the padding moves to the end
    best = np.asarray(toy.uncached(whole[None]))[0].argmax(axis=-1)
    np.testing.assert_array_equal(new, best[19 - skip :][:16])

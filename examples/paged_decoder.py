"""dense_decoder.py with a paged cache. Compare them with `diff examples/*_decoder.py`."""

import jax
import jax.numpy as jnp
import numpy as np
import toy_model as toy
from toy_model import DIM, HEADS, KV_HEADS, LAYERS

import jaxattn as ja


def new_cache(batch, max_len):
    layer = ja.LayerSpec(kv_heads=KV_HEADS, head_dim=DIM)
    spec = ja.CacheSpec([layer] * LAYERS, max_seq_len=max_len, dtype=jnp.float32)
    return ja.KVCache.create(spec, batch=batch)


def forward(cache, lens, tokens, valid):
    """Runs the valid tokens, which are padded on the left. Returns the last one's logits."""
    meta = ja.plan(cache, ja.metadata(cache, lens, valid), heads=HEADS)

    def layer(carry, scanned):
        (x, cache), (index, weights) = carry, scanned
        q, k, v = toy.project(weights, x, meta.positions)
        attended, cache = ja.attend(cache, meta, q, k, v, layer=index)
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

"""toy_model.py over a managed cache, for rollout.py and speculative.py."""

import jax
import jax.numpy as jnp
from toy_model import DIM, HEADS, KV_HEADS, LAYERS, embedding, layers, mix, project, unembedding

import jaxattn as ja

spec = ja.CacheSpec([ja.LayerSpec(KV_HEADS, DIM)] * LAYERS, max_seq_len=64, dtype="float32")


def forward(cache, meta, tokens):
    """The logits of one step's packed tokens."""
    meta = ja.plan(cache, meta, heads=HEADS)

    def layer(carry, scanned):
        (x, cache), (index, weights) = carry, scanned
        attended, cache = ja.attend(cache, meta, *project(weights, x, meta.positions), layer=index)
        return (mix(weights, x, attended), cache), None

    (x, cache), _ = jax.lax.scan(layer, (embedding[tokens], cache), (jnp.arange(LAYERS), layers))
    return cache, x @ unembedding

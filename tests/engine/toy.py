"""A model as a user would write it, and its next logits in NumPy, with no cache."""

import jax.numpy as jnp
import numpy as np

import jaxattn as ja
from jaxattn import engine
from jaxattn.engine._runner import pack
from jaxattn.engine._step import Step

VOCAB, DIM = 32, 8


def weights(seed=0):
    rng = np.random.default_rng(seed)
    shapes = {"token": (VOCAB, 3, DIM), "position": (64, 3, DIM), "head": (DIM, VOCAB)}
    return {name: rng.normal(size=shape).astype(np.float32) for name, shape in shapes.items()}


def apply(weights, tokens, cache, meta, rows):
    x = weights["token"][tokens] + weights["position"][meta.positions]
    q, k, v = jnp.split(x, 3, axis=1)
    for layer in range(len(cache.spec.layers)):
        out, cache = ja.attend(cache, meta, q, k, v, layer=layer, backend="reference")
        q += out
    return jnp.dot(q[rows, 0], weights["head"], precision="highest"), cache


def logits(weights, ids, windows=(None,)):
    x = weights["token"][ids].astype(np.float64) + weights["position"][: len(ids)]
    q = x[-1, 0]
    for window in windows:
        _, k, v = x[-(window or len(ids)) :].swapaxes(0, 1)
        p = np.exp(k @ q / DIM**0.5)
        q = q + p @ v / p.sum()
    return q @ weights["head"]


def logprobs(ids, windows=(None,)):
    own = logits(weights(), ids, windows)
    return own - np.logaddexp.reduce(own)


def greedy(weights, prompt, count, windows=(None,)):
    ids = list(prompt)
    for _ in range(count):
        ids.append(int(logits(weights, ids, windows).argmax()))
    return ids[len(prompt) :]


def spec(windows=(None,), **sizes):
    sizes = {"page_size": 4, "max_seq_len": 64, "max_seqs": 4, "max_step_tokens": 8} | sizes
    return ja.CacheSpec([ja.LayerSpec(1, DIM, w) for w in windows], dtype="float32", **sizes)


def serve(spec, apply=apply, **options):
    return engine.Engine(engine.Model(apply, weights(), VOCAB), spec, **options)


def prompts(*lengths):
    return [np.random.default_rng(n).integers(VOCAB, size=n).tolist() for n in lengths]


def finish(served):
    return [token for _ in iter(lambda: served.busy, False) for token in served.step()]


def step_inputs(meta):
    """The last arguments of `Runner.jitted`, for a step of padding."""
    seqs = meta.spec.max_seqs
    return (
        pack(Step(meta, {}, []), min(meta.padded_tokens, seqs), slots=False),
        np.zeros((2, seqs), np.int32),
        None,
    )

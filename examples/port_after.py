"""A Qwen3-style model with a paged cache, which samples and trains. See docs/porting.md."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import jaxattn as ja

jax.config.update("jax_default_matmul_precision", "highest")  # to compare the two, on a GPU

# Qwen3-0.6B's heads, with fewer layers, features and tokens.
LAYERS, FEATURES, HIDDEN, VOCAB, HEADS, KV_HEADS, DIM, MAX_LEN = 2, 256, 512, 500, 16, 8, 128, 64
SPEC = ja.CacheSpec([ja.LayerSpec(KV_HEADS, DIM)] * LAYERS, max_seq_len=MAX_LEN, dtype=jnp.float32)


def new_cache(batch):
    return ja.KVCache.create(SPEC, batch=batch)


def norm(x):
    return x * jax.lax.rsqrt((x * x).mean(axis=-1, keepdims=True) + 1e-6)


def rope(x, positions):
    angle = positions[..., None, None] * 1e6 ** -np.linspace(0, 1, DIM // 2, endpoint=False)
    (a, b), cos, sin = jnp.split(x, 2, axis=-1), jnp.cos(angle), jnp.sin(angle)
    return jnp.concatenate([a * cos - b * sin, a * sin + b * cos], axis=-1)


def forward(params, tokens, valid, cache=None, lens=None):
    """Logits for padded tokens: those after `lens` cached ones, or whole sequences."""
    meta = ja.uncached(SPEC, valid) if cache is None else ja.metadata(cache, lens, valid)
    x = params["embed"][tokens]
    for index, layer in enumerate(params["layers"]):
        q, k, v = (jnp.einsum("btf,fhd->bthd", norm(x), layer[name]) for name in "qkv")
        q, k = rope(norm(q), meta.positions), rope(norm(k), meta.positions)
        out, cache = ja.attend(cache, meta, q, k, v, layer=index)
        x += jnp.einsum("bthd,hdf->btf", out, layer["o"])
        x += (jax.nn.silu(norm(x) @ layer["gate"]) * (norm(x) @ layer["up"])) @ layer["down"]
    return norm(x) @ params["embed"].T, cache


@functools.partial(jax.jit, static_argnames=("n", "steps"))
def sample(params, prompts, valid, key, n, steps):
    """`n` samples of each prompt, which is padded on the left and computed once."""
    lens = jnp.zeros(len(prompts), jnp.int32)
    logits, cache = forward(params, prompts, valid, new_cache(len(prompts)), lens)
    rows = jnp.repeat(jnp.arange(len(prompts)), n)
    cache = ja.take_rows(cache, rows)

    def step(state, key):
        logits, cache, lens = state
        new = jax.random.categorical(key, logits[:, -1])[:, None]
        return (*forward(params, new, jnp.ones(new.shape, bool), cache, lens), lens + 1), new[:, 0]

    state = logits[rows, -1:], cache, valid.sum(axis=1)[rows]
    new = jax.lax.scan(step, state, jax.random.split(key, steps))[1].T
    return jnp.hstack([prompts[rows], new]), jnp.hstack([valid[rows], jnp.ones(new.shape, bool)])


def loss(params, tokens, valid):
    log_probs = jax.nn.log_softmax(forward(params, tokens, valid)[0][:, :-1])
    chosen = jnp.take_along_axis(log_probs, tokens[:, 1:, None], axis=-1)[..., 0]
    return -chosen.mean(where=valid[:, :-1])


rng = np.random.default_rng(0)


def random(*shape):
    return jnp.asarray(rng.normal(size=shape) / np.sqrt(FEATURES), jnp.float32)


shapes = {"q": (FEATURES, HEADS, DIM), "o": (HEADS, DIM, FEATURES), "down": (HIDDEN, FEATURES)}
shapes |= dict.fromkeys("kv", (FEATURES, KV_HEADS, DIM))
shapes |= dict.fromkeys(("gate", "up"), (FEATURES, HIDDEN))
layers = [{name: random(*shape) for name, shape in shapes.items()} for _ in range(LAYERS)]
params = {"embed": random(VOCAB, FEATURES), "layers": layers}
prompts, valid = rng.integers(VOCAB, size=(2, 20)), np.arange(20) >= np.array([[0], [13]])

tokens, valid = jax.device_get(sample(params, prompts, valid, jax.random.key(0), n=3, steps=8))
value, gradients = jax.jit(jax.value_and_grad(loss))(params, tokens, valid)
gradient = np.concatenate([np.ravel(x) for x in jax.tree.leaves(gradients)])
print(tokens[:, -8:], f"loss {value:.4f}, gradient norm {np.linalg.norm(gradient):.4f}", sep="\n")
assert np.isfinite(gradient).all() and len({*map(tuple, tokens)}) == 6

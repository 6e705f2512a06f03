"""An RL rollout: several samples of each prompt and their log-probabilities, in one jitted loop.

Each prompt is computed once. Its samples are forks, which share its pages.
"""

import jax
import jax.numpy as jnp
import numpy as np

import jaxattn as ja

jax.config.update("jax_default_matmul_precision", "highest")  # for the check, on a GPU

SAMPLES, STEPS, END = 4, 24, 0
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


def forward(cache, meta, tokens):
    """The logits of one step's packed tokens."""
    meta = ja.plan(cache, meta, heads=HEADS)

    def layer(carry, scanned):
        (x, cache), (index, weights) = carry, scanned
        attended, cache = ja.attend(cache, meta, *project(weights, x, meta.positions), layer=index)
        return (mix(weights, x, attended), cache), None

    (x, cache), _ = jax.lax.scan(layer, (embedding[tokens], cache), (jnp.arange(LAYERS), layers))
    return cache, x @ unembedding


def padded(values, meta):
    return np.pad(np.asarray(values, int), (0, meta.padded_tokens - len(values)))


@jax.jit(donate_argnums=0)
def sample(cache, meta, tokens, key):
    """Samples STEPS tokens for each row, or up to END, with no host in the loop."""

    def step(state, key):
        cache, meta, tokens = state
        cache, logits = forward(cache, meta, tokens)
        tokens = jax.random.categorical(key, logits)
        log_probs = jax.nn.log_softmax(logits)[jnp.arange(len(tokens)), tokens]
        return (cache, ja.advance(meta, tokens != END), tokens), (tokens, log_probs)

    (cache, meta, _), drawn = jax.lax.scan(
        step, (cache, meta, tokens), jax.random.split(key, STEPS)
    )
    return cache, meta, drawn


spec = ja.CacheSpec([ja.LayerSpec(KV_HEADS, DIM)] * LAYERS, max_seq_len=64, dtype="float32")
cache, manager = ja.KVCache.create(spec), ja.CacheManager(spec)
prompts = [rng.integers(1, VOCAB, size=n).tolist() for n in (37, 18)]

# Prefill all but each prompt's last token. The loop starts with that one.
todo = {}
for p, prompt in enumerate(prompts):
    reused = manager.add((p, 0), prompt)
    todo[p, 0] = prompt[reused:-1]
cache, meta = manager.prepare(cache, {seq: len(tokens) for seq, tokens in todo.items()})
packed = padded(np.concatenate(list(todo.values())), meta)
cache, _ = jax.jit(forward, donate_argnums=0)(cache, meta, packed)

seqs = [(p, s) for p in range(len(prompts)) for s in range(SAMPLES)]
for p, s in seqs:
    if s > 0:
        manager.fork((p, 0), (p, s))

cache, meta = manager.reserve(cache, seqs, steps=STEPS)
last = padded([prompts[p][-1] for p, _ in seqs], meta)
cache, meta, drawn = sample(cache, meta, last, jax.random.key(0))
lengths = manager.commit(meta)  # the steps that each row ran
tokens, log_probs = jax.device_get(drawn)  # [STEPS, rows]
print("lengths:", lengths)

for row, ((p, s), n) in enumerate(zip(seqs, lengths, strict=True)):
    manager.release((p, s))
    prompt, new = prompts[p], tokens[:n, row]
    assert END not in new[:-1] and (n == STEPS or new[-1] == END)
    whole = np.pad([*prompt, *new], (0, spec.max_seq_len - len(prompt) - n))
    forced = np.asarray(jax.nn.log_softmax(uncached(whole[None])))[0, len(prompt) - 1 :]
    np.testing.assert_allclose(log_probs[:n, row], forced[np.arange(n), new], atol=1e-5)
print("every log-probability matches a teacher-forced pass")

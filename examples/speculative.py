"""Speculative decoding: one step checks a tree of drafts, and the cache keeps the accepted path."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxattn as ja

jax.config.update("jax_default_matmul_precision", "highest")  # for the check, on a GPU

PARENTS = [-1, 0, 0, 1, 1, 2, 2]  # the root is the last token, which is not in the cache yet
NEW_TOKENS, MAX_LEN = 24, 64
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


def greedy(text):
    """The next token, by plain greedy decoding."""
    logits = np.asarray(uncached(np.pad(text, (0, MAX_LEN - len(text)))[None]))
    return int(logits[0, len(text) - 1].argmax())


def draft(text):
    """A token for each node. In place of a draft model: the right token, or often a random one."""
    texts = [text]
    for parent in PARENTS[1:]:
        guess = greedy(texts[parent]) if rng.random() < 0.6 else int(rng.integers(VOCAB))
        texts.append([*texts[parent], guess])
    return [text[-1] for text in texts]


def accepted(nodes, best):
    """The path from the root on which each draft is the model's own choice."""
    path = [0]
    for node, parent in enumerate(PARENTS):
        if parent == path[-1] and nodes[node] == best[parent]:
            path.append(node)
    return path


spec = ja.CacheSpec([ja.LayerSpec(KV_HEADS, DIM)] * LAYERS, max_seq_len=MAX_LEN, dtype="float32")
cache, manager = ja.KVCache.create(spec), ja.CacheManager(spec)
step, keep_path = jax.jit(forward, donate_argnums=0), jax.jit(ja.keep_path, donate_argnums=0)
tree = ja.Tree.from_parents(PARENTS)

prompt = rng.integers(VOCAB, size=13).tolist()
manager.add("a", prompt)
cache, meta = manager.prepare(cache, {"a": len(prompt) - 1})
cache, _ = step(cache, meta, padded(prompt[:-1], meta))

text, paths = list(prompt), []
while len(text) < len(prompt) + NEW_TOKENS:
    nodes = draft(text)
    cache, meta = manager.prepare(cache, {"a": len(nodes)})
    meta = ja.with_options(cache, meta, mask=tree)  # this also makes meta.positions the depths
    cache, logits = step(cache, meta, padded(nodes, meta))
    best = np.asarray(logits).argmax(axis=-1).tolist()

    path = accepted(nodes, best)
    cache = keep_path(cache, meta, np.array([path + [-1] * (len(nodes) - len(path))]))
    manager.truncate("a", len(text) - 1 + len(path))
    new = [best[node] for node in path]  # the accepted drafts, and then the next root
    manager.extend("a", new, start=len(text))
    text += new
    paths.append(path)

print(f"{len(text) - len(prompt)} tokens in {len(paths)} steps:", text[len(prompt) :])
assert text[len(prompt) :] == [greedy(text[:n]) for n in range(len(prompt), len(text))]

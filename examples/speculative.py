"""Speculative decoding: one step checks a tree of drafts, and the cache keeps the accepted path."""

import jax
import numpy as np
from toy_model import VOCAB, rng, uncached
from toy_paged import forward, spec

import jaxattn as ja

PARENTS = [-1, 0, 0, 1, 1, 2, 2]  # the root is the last token, which is not in the cache yet
NEW_TOKENS = 24


def greedy(text):
    """The next token, by plain greedy decoding."""
    logits = np.asarray(uncached(np.pad(text, (0, spec.max_seq_len - len(text)))[None]))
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


cache, manager = ja.KVCache.create(spec), ja.CacheManager(spec)
step, keep_path = jax.jit(forward, donate_argnums=0), jax.jit(ja.keep_path, donate_argnums=0)
tree = ja.Tree.from_parents(PARENTS)

prompt = rng.integers(VOCAB, size=13).tolist()
manager.add("a", prompt)
cache, meta = manager.prepare(cache, {"a": len(prompt) - 1})
cache, _ = step(cache, meta, meta.pad(prompt[:-1]))

text, paths = list(prompt), []
while len(text) < len(prompt) + NEW_TOKENS:
    nodes = draft(text)
    cache, meta = manager.prepare(cache, {"a": len(nodes)})
    meta = ja.with_options(cache, meta, mask=tree)  # this also makes meta.positions the depths
    cache, logits = step(cache, meta, meta.pad(nodes))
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

"""Prefills in one process and decodes in another, with the tokens of a single process.

The pages cross as bytes. Here that is a pipe; any transport will do.
"""

import subprocess
import sys

import jax
import numpy as np
from toy_model import VOCAB
from toy_paged import forward, spec

import jaxattn as ja

PROMPT = np.random.default_rng(1).integers(VOCAB, size=41).tolist()
step = jax.jit(forward, donate_argnums=0)


def start():
    return ja.KVCache.create(spec), ja.CacheManager(spec, model_id="toy, seed 0")


def feed(cache, manager, tokens):
    """Runs one step, and returns the most likely next token."""
    cache, meta = manager.prepare(cache, {"request": len(tokens)})
    cache, logits = step(cache, meta, meta.pad(tokens))
    return cache, int(logits[len(tokens) - 1].argmax())


def prefill():
    cache, manager = start()
    manager.add("request", PROMPT)
    cache, _ = feed(cache, manager, PROMPT)
    return manager.export_pages(cache, PROMPT).to_bytes()


def generate(data=None):
    """Returns the number of prompt tokens that it computed itself, and 16 new tokens."""
    cache, manager = start()
    if data is not None:
        cache = manager.import_pages(cache, ja.ExportedPages.from_bytes(data))
    todo = PROMPT[manager.add("request", PROMPT) :]
    cache, token = feed(cache, manager, todo)
    tokens = [token]
    while len(tokens) < 16:
        cache, token = feed(cache, manager, [token])
        tokens.append(token)
    return len(todo), np.array(tokens)


if sys.argv[1:] == ["prefill"]:
    sys.stdout.buffer.write(prefill())
else:
    # Two processes on one GPU need XLA_PYTHON_CLIENT_PREALLOCATE=false.
    data = subprocess.check_output([sys.executable, __file__, "prefill"])
    computed, generated = generate(data)
    print(f"received {len(data)} bytes, and computed {computed} of {len(PROMPT)} prompt tokens")
    print(generated)

    _, alone = generate()
    assert computed == 1
    np.testing.assert_array_equal(generated, alone)
    print("a single process gives the same tokens")

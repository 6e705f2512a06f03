"""A manager with a toy model, whose keys and values follow from all the tokens before them."""

import jax
import numpy as np

import jaxattn as ja
from tests.support import fill_with_nan


@jax.jit
def _step(cache, meta, x):
    outs = []
    for layer in range(len(cache.spec.layers)):
        out, cache = ja.attend(cache, meta, x, x, x, layer=layer, backend="reference")
        outs.append(out[:, 0])
    return outs, cache


class Toy:
    """`feed` runs tokens through the cache, and checks every output against a cold, dense run."""

    def __init__(self, windows=(None,), *, host_pages=0, placement=None, **options):
        layers = [ja.LayerSpec(1, 2, window=window) for window in windows]
        defaults = {"max_seq_len": 1024, "max_seqs": 4, "max_step_tokens": 256, "dtype": "float32"}
        self.spec = spec = ja.CacheSpec(layers, **defaults | options)
        host_bytes = host_pages * sum(pool.page_bytes for pool in spec.pools)
        self.manager = ja.CacheManager(spec, host_bytes=host_bytes)
        self.cache = fill_with_nan(ja.KVCache.create(spec, **placement or {}))
        self.tokens, self.weights = {}, 1.0

    def add(self, name, prompt, **options):
        """Adds and prefills. Returns how many tokens were reused."""
        reused = self.manager.add(name, prompt, **options)
        self.tokens[name] = list(prompt[:reused])
        self.feed(name, prompt[reused:])
        return reused

    def serve(self, prompt, **options):
        reused = self.add("once", prompt, **options)
        self.manager.release("once")
        return reused

    def fork(self, name, new):
        self.manager.fork(name, new)
        self.tokens[new] = self.tokens[name].copy()

    def truncate(self, name, length):
        self.manager.truncate(name, length)
        del self.tokens[name][length:]

    def rows(self, tokens):
        phase = self.weights * np.cumsum(np.array(tokens) + 1.0)
        return np.stack([np.sin(phase), np.cos(3 * phase)], axis=1).astype(np.float32)

    def feed(self, name, tokens):
        for start in range(0, len(tokens), self.spec.max_step_tokens):
            chunk = list(tokens[start : start + self.spec.max_step_tokens])
            self.cache, meta = self.manager.prepare(self.cache, {name: len(chunk)})
            self.tokens[name] += chunk
            x = np.zeros((meta.padded_tokens, 1, 2), np.float32)
            x[: len(chunk), 0] = self.rows(self.tokens[name])[-len(chunk) :]
            outs = self.run(meta, x)
            self.check(name, [np.asarray(out)[len(chunk) - 1] for out in outs])

    def run(self, meta, x):
        outs, self.cache = _step(self.cache, meta, x)
        return outs

    def check(self, name, outs):
        """Each layer's output for the sequence's last token."""
        for out, layer in zip(outs, self.spec.layers, strict=True):
            rows = self.rows(self.tokens[name])[-(layer.window or 0) :]
            weights = np.exp(rows @ rows[-1] / 2**0.5)
            np.testing.assert_allclose(out, weights @ rows / weights.sum(), atol=2e-6)

    def pages(self, pool=0):
        stats = self.manager.stats().pools[pool]
        assert stats.used + stats.cached + stats.free == self.spec.pools[pool].pages
        return stats.used, stats.cached


def text(seed, length):
    return np.random.default_rng(seed).integers(0, 1000, length).tolist()

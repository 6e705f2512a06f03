"""A manager fed with seeded queries, keys and values, and plain attention to compare it with."""

import collections
import functools

import jax
import numpy as np

import jaxattn as ja
from tests.support import able_to_run


@functools.partial(jax.jit, static_argnames=("backend", "batch_invariant"), donate_argnums=0)
def step(cache, meta, q, k, v, backend="xla", **options):
    """Every layer gets the same `q` and `k`, and values that tell it from the others."""

    def one(cache, layer):
        own = v * (layer + 1).astype(v.dtype)
        out, cache = ja.attend(cache, meta, q, k, own, layer=layer, backend=backend, **options)
        return cache, out.astype("float32") / (layer + 1).astype("float32")

    return jax.lax.scan(one, cache, np.arange(len(cache.spec.layers)))


def softmax(x):
    weights = np.exp(x - x.max(axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True)


def attention(q, k, v, keys, bias=None):
    """One token's `[heads, dim]`, where each KV head reads its own list of `keys`."""
    group, rows = len(q) // k.shape[1], []
    for head, query in enumerate(q.astype(float)):
        own = np.asarray(keys[head // group])
        logits = k[own, head // group] @ query / len(query) ** 0.5
        rows.append(softmax(logits + (bias(head, own) if bias else 0)) @ v[own, head // group])
    return np.array(rows)


class Served:
    """`expected(served, name, layer, position)` is what each output is checked against."""

    def __init__(self, spec, expected, *, heads=4, host_pages=0, backend="xla", placement=None):
        self.spec, self.expected, self.heads, self.backend = spec, expected, heads, backend
        host_bytes = host_pages * sum(pool.page_bytes for pool in spec.pools)
        self.manager = ja.CacheManager(spec, host_bytes=host_bytes)
        cache = ja.KVCache.create(spec, **placement or {})
        self.cache = jax.tree.map(
            lambda x: x * np.nan if x.ndim == 4 and x.dtype == spec.dtype else x, cache
        )
        self.tokens, self.prompts, self.options = {}, {}, {}
        self.device = lambda: able_to_run(self.backend)
        self.one_shape = True  # For all steps, which saves compiling.
        self.atol = 2e-5 if spec.dtype == np.float32 else 3e-2

    def qkv(self, name):
        """float32 `[tokens, heads, dim]` each. A token's rows follow from its id alone."""
        layer = self.spec.layers[0]
        sizes = self.heads, layer.kv_heads, layer.kv_heads
        rows = _vocabulary(sum(sizes), layer.head_dim, self.spec.dtype)[self.tokens[name]]
        return np.split(rows, np.cumsum(sizes)[:2], axis=1)

    def add(self, name, tokens, prompt):
        """`tokens` are the prompt's, and then those that will be decoded."""
        self.tokens[name], self.prompts[name] = list(tokens), prompt
        return self.manager.add(name, tokens[:prompt])

    def fork(self, name, new, tokens=None):
        self.manager.fork(name, new)
        self.tokens[new], self.prompts[new] = list(self.tokens[name]), self.prompts[name]
        if tokens is not None:
            self.tokens[new][self.manager.length(name) :] = tokens

    def step(self, **counts):
        """Runs and checks one step. Returns its outputs, `[layers, tokens, heads, dim]`."""
        starts = {name: self.manager.length(name) for name in counts}
        shape = {"pad_to": self.spec.max_step_tokens, "prefill": True} if self.one_shape else {}
        self.cache, meta = self.manager.prepare(self.cache, counts, **shape)
        return self.run(meta, [(n, starts[n] + i) for n in counts for i in range(counts[n])])

    def run(self, meta, places):
        np.testing.assert_array_equal(meta.positions[: len(places)], [at for _, at in places])
        self.counts = collections.Counter(name for name, _ in places)
        rows = {name: self.qkv(name) for name in dict(places)}
        given = [np.array([rows[name][i][at] for name, at in places]) for i in range(3)]
        spare = (0, meta.padded_tokens - len(places)), (0, 0), (0, 0)
        given = [np.pad(x, spare).astype(self.spec.dtype) for x in given]
        with self.device() as self.recording:
            self.cache, outs = step(self.cache, meta, *given, self.backend, **self.options)
            outs = np.asarray(outs)
        for layer, out in enumerate(outs):
            wanted = [self.expected(self, name, layer, at) for name, at in places]
            np.testing.assert_allclose(out[: len(places)], wanted, atol=self.atol)
        np.testing.assert_array_equal(outs[:, len(places) :], 0)
        return outs[:, : len(places)]

    def prefill(self, name, until=None):
        while left := (until or self.prompts[name]) - self.manager.length(name):
            self.step(**{name: min(left, self.spec.max_step_tokens)})

    def decode(self, *names, steps=1):
        return [self.step(**dict.fromkeys(names, 1)) for _ in range(steps)]

    def decode_ahead(self, *names, steps):
        starts = [self.manager.length(name) for name in names]
        self.cache, meta = self.manager.reserve(self.cache, names, steps)
        for i in range(steps):
            self.run(meta, [(name, at + i) for name, at in zip(names, starts, strict=True)])
            meta = ja.advance(meta)
        assert self.manager.commit(meta) == [steps] * len(names)

    def used(self):
        """Each pool's pages in use, once all its pages are accounted for."""
        pools = self.manager.stats().pools
        for stats, pool in zip(pools, self.spec.pools, strict=True):
            assert stats.used + stats.cached + stats.free == pool.pages
        return [stats.used for stats in pools]


@functools.cache
def _vocabulary(heads, dim, dtype):
    rows = np.random.default_rng(0).normal(size=(1000, heads, dim))
    return rows.astype(dtype).astype(np.float32)


def text(seed, length):
    return np.random.default_rng(seed).permutation(1000)[:length].tolist()

"""A toy hybrid model, whose every output is checked against a cold run in float64."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np

import jaxattn as ja
from jaxattn.testing.conformance.recurrent import one_token
from tests.support import fill_with_nan

HEADS, DIM = 4, 2
WIDTH = HEADS * DIM
WEIGHT = np.linspace(-1, 1, 3 * WIDTH, dtype=np.float32).reshape(3, WIDTH)
RATES = -np.linspace(0.001, 0.02, HEADS, dtype=np.float32)
LAYERS = {
    "attention": ja.LayerSpec(HEADS, DIM),
    "window": ja.LayerSpec(HEADS, DIM, window=5),
    "delta": ja.RecurrentSpec(state=(HEADS, DIM, DIM), conv=(3, WIDTH)),
    "mamba": ja.RecurrentSpec(state=(HEADS, DIM, DIM)),
    "custom": ja.RecurrentSpec(custom=(HEADS, DIM)),
}


def spec_of(kinds=("attention", "delta"), **options):
    defaults = {"max_seq_len": 1024, "max_seqs": 4, "max_step_tokens": 256, "dtype": "float32"}
    return ja.CacheSpec([LAYERS[kind] for kind in kinds], **defaults | options)


def _gated(x):
    """Slow decays and small steps, so that an early token still shows."""
    return {"q": x[..., :1, :], "k": x[..., 1:2, :] / 2, "v": x}, (x[..., 0] ** 2 + 0.1) / 16


def _delta(x, convolved):
    vectors, gate = _gated(x)
    return vectors | {"v": convolved.reshape(x.shape), "g": -gate / 16, "beta": gate}


def _mamba(x):
    vectors, gate = _gated(x)
    return {"x": x, "dt": gate, "a": RATES, "b": vectors["k"], "c": vectors["q"], "d": -RATES}


def running_sum(cache, meta, x, layer):
    """A recurrence of one's own."""
    before = ja.read_state(cache, meta, layer=layer)
    if meta.reservation is not None:  # Each row is a sequence.
        after = before + x
        return after, ja.write_state(cache, meta, after, layer=layer)
    if x.ndim == 4:  # A fixed batch, whose padding is 0.
        out = before[:, None] + x.cumsum(axis=1)
        return out, ja.write_state(cache, meta, out[:, -1], layer=layer)
    row = jnp.arange(len(x))
    seq = jnp.searchsorted(meta.q_starts[1:], row, side="right")
    earlier = (seq[:, None] == seq[None]) & (row[:, None] >= row[None])
    out = before[seq] + jnp.einsum("ij,jhd->ihd", earlier.astype(x.dtype), x)
    return out, ja.write_state(cache, meta, out[meta.last_rows], layer=layer)


def mix(cache, meta, x, kind, layer, backend="auto"):
    """`x` is `[..., HEADS, DIM]`, and so is the output."""
    options = {"layer": layer, "backend": backend}
    if kind == LAYERS["delta"]:
        y, cache = ja.causal_conv(cache, meta, x.reshape(*x.shape[:-2], -1), WEIGHT, **options)
        return ja.gated_delta_rule(cache, meta, **_delta(x, y), **options)
    if kind == LAYERS["mamba"]:
        return ja.mamba2(cache, meta, **_mamba(x), **options)
    if kind == LAYERS["custom"]:
        return running_sum(cache, meta, x, layer)
    return ja.attend(cache, meta, x, x, x, layer=layer, backend="reference")


def forward(cache, meta, x, backend="auto"):
    outs = []
    for layer, kind in enumerate(cache.spec.layers):
        out, cache = mix(cache, meta, x, kind, layer, backend)
        outs.append(out)
    return jnp.stack(outs), cache


step = jax.jit(forward, donate_argnums=0, static_argnames="backend")


def embed(tokens):
    phase = (np.array(tokens, float).reshape(-1, 1) + 1) * np.arange(1, WIDTH + 1)
    return np.sin(phase).astype(np.float32).reshape(-1, HEADS, DIM)


def cold(kind, x):
    """A layer's output for each token of a whole sequence."""
    x = np.asarray(x, float)

    def scan(arrays, state):
        outs = []
        for row in range(len(x)):
            out, state = one_token(arrays, row, state)
            outs.append(out)
        return np.array(outs)

    if kind == LAYERS["custom"]:
        return x.cumsum(axis=0)
    if kind == LAYERS["mamba"]:
        return scan(_mamba(x), np.zeros(kind.state))
    if kind == LAYERS["delta"]:
        y = scan({"x": x.reshape(-1, WIDTH), "weight": WEIGHT}, np.zeros((WIDTH, 2)))
        return scan(_delta(x, y), np.zeros(kind.state))
    behind = np.subtract.outer(*[np.arange(len(x))] * 2)
    seen = (behind >= 0) & (behind < (kind.window or len(x)))
    weights = np.exp(np.einsum("ihd,jhd->hij", x, x) / DIM**0.5) * seen
    return np.einsum("hij,jhd->ihd", weights / weights.sum(axis=2, keepdims=True), x)


def assert_last(spec, outs, tokens):
    """`outs` is `[layers, n, ...]`, for the last `n` of `tokens`."""
    for out, kind in zip(np.asarray(outs), spec.layers, strict=True):
        if len(out):
            want = cold(kind, embed(tokens))[-len(out) :]
            np.testing.assert_allclose(out, want, atol=2e-5, rtol=2e-5)


@dataclasses.dataclass
class Toy:
    """A manager and its cache. `feed` runs tokens through them, and checks every output."""

    spec: ja.CacheSpec
    host_bytes: int = 0
    placement: dict = dataclasses.field(default_factory=dict)

    def __post_init__(self):
        self.manager = ja.CacheManager(self.spec, host_bytes=self.host_bytes)
        self.cache, self.tokens = fill_with_nan(ja.KVCache.create(self.spec, **self.placement)), {}

    def add(self, name, prompt, chunk=None, **options):
        """Adds and prefills. Returns how many tokens were reused."""
        reused, chunk = (
            self.manager.add(name, prompt, **options),
            chunk or self.spec.max_step_tokens,
        )
        self.tokens[name] = list(prompt[:reused])
        for start in range(reused, len(prompt), chunk):
            self.feed(**{name: prompt[start : start + chunk]})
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

    def feed(self, **new):
        counts = {name: len(tokens) for name, tokens in new.items()}
        shape = {"pad_to": self.spec.max_step_tokens, "prefill": True}  # It saves compiling.
        self.cache, meta = self.manager.prepare(self.cache, counts, **shape)
        x = meta.pad(embed([token for tokens in new.values() for token in tokens]))
        outs, self.cache = step(self.cache, meta, x)
        outs, starts = np.asarray(outs), np.asarray(meta.q_starts)
        for i, (name, tokens) in enumerate(new.items()):
            self.tokens[name] += tokens
            assert_last(self.spec, outs[:, starts[i] : starts[i + 1]], self.tokens[name])

    def decode_ahead(self, steps, **new):
        """In one `lax.scan`. A row stops when its tokens run out."""
        self.cache, meta = self.manager.reserve(self.cache, list(new), steps)
        x = np.zeros((steps, meta.padded_tokens, HEADS, DIM), np.float32)
        for i, tokens in enumerate(new.values()):
            x[: len(tokens), i] = embed(tokens)
        counts = meta.pad([len(tokens) for tokens in new.values()])
        (self.cache, meta), outs = _scan(self.cache, meta, x, counts)
        assert self.manager.commit(meta) == counts[: len(new)].tolist()
        for i, (name, tokens) in enumerate(new.items()):
            self.tokens[name] += tokens
            own = np.asarray(outs)[: len(tokens), :, i].swapaxes(0, 1)
            assert_last(self.spec, own, self.tokens[name])

    def states(self):
        """The stats of the recurrent pool."""
        [(stats, pool)] = [
            pair
            for pair in zip(self.manager.stats().pools, self.spec.pools, strict=True)
            if pair[1].recurrent
        ]
        assert stats.used + stats.cached + stats.free == pool.pages
        return stats


@functools.partial(jax.jit, donate_argnums=0)
def _scan(cache, meta, x, counts):
    def body(carry, inputs):
        (cache, meta), (i, x) = carry, inputs
        outs, cache = forward(cache, meta, x)
        return (cache, ja.advance(meta, i + 1 < counts)), outs

    return jax.lax.scan(body, (cache, meta), (jnp.arange(len(x)), x))


def text(seed, length):
    return np.random.default_rng(seed).integers(0, 1000, length).tolist()

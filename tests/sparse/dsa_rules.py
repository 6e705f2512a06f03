"""DSA's rules in NumPy, and a loop that checks each step against them."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import jaxattn as ja
from jaxattn.sparse import DSAConfig
from jaxattn.testing import conformance
from tests.support import able_to_run, fill_with_nan

HEADS, DIM, TOPK = 3, 8, 12


def spec_for(dtype="float32", window=None, max_seq_len=128, max_tokens=176, **fields):
    sizes = {"index_n_heads": HEADS, "index_head_dim": DIM, "index_topk": TOPK}
    return ja.CacheSpec(
        [ja.LayerSpec(1, 128, window, v_dim=64, latent=True)] * 2,
        max_seq_len=max_seq_len,
        max_seqs=4,
        max_tokens=max_tokens,
        max_step_tokens=128,
        dtype=dtype,
        sparse=DSAConfig(**sizes | {"indexer_max_chunk_size": 8} | fields),
    )


def sequence(seed, dtype="float32", length=128, heads=HEADS, dim=DIM):
    """The index inputs are small integers, so scores are exact and many are tied."""
    rng = np.random.default_rng(seed)
    shapes = {"index_q": (heads, dim), "index_k": (dim,), "index_weights": (heads,)}
    rows = {name: rng.integers(-3, 4, (length, *shape)) for name, shape in shapes.items()}
    rows |= {"q": rng.normal(size=(length, 4, 128)), "kv": rng.normal(size=(length, 1, 128))}
    return {name: x.astype(jnp.dtype(dtype)) for name, x in rows.items()}


def chosen(rows, topk=TOPK, window=None):
    """bool `[tokens, keys]`."""
    q, k, w = (rows[f"index_{name}"].astype(float) for name in ("q", "k", "weights"))
    allowed = np.zeros((len(q), len(q)), bool)
    for t in range(len(q)):
        scores = w[t] @ np.maximum(q[t] @ k.T, 0)
        seen = range(max(t + 1 - (window or len(q)), 0), t + 1)
        allowed[t, sorted(seen, key=lambda j: -scores[j])[:topk]] = True
    return allowed


@functools.partial(jax.jit, static_argnames=("backend", "batch_invariant"), donate_argnums=0)
def attend(cache, meta, rows, backend="xla", batch_invariant=False):
    q, kv = rows.pop("q"), rows.pop("kv")
    options = {"sparse_inputs": rows, "return_lse": True, "backend": backend}
    return ja.attend(cache, meta, q, kv, None, layer=1, batch_invariant=batch_invariant, **options)


class Run:
    """Steps sequences through a cache, and checks every row against `choose(its sequence)`."""

    batch_invariant = False

    def __init__(self, spec, choose=chosen, backend="xla", device=None, **options):
        self.device = device or functools.partial(able_to_run, backend)
        self.cache, self.manager = ja.KVCache.create(spec), ja.CacheManager(spec, **options)
        self.cache = fill_with_nan(self.cache) if not spec.sparse.fp8 else self.cache
        self.rows, self.choose, self.backend = {}, choose, backend

    def add(self, seq, seed):
        spec = self.manager.spec
        sizes = spec.sparse.heads, spec.sparse.dim
        self.rows[seq] = sequence(seed, spec.dtype, spec.max_seq_len, *sizes)
        return self.manager.add(seq, [seed] * 70)

    def prepare(self, counts):
        spans = {s: slice(n := self.manager.length(s), n + count) for s, count in counts.items()}
        pad_to = 128 * (max(counts.values()) > 1)
        self.cache, meta = self.manager.prepare(self.cache, counts, pad_to=pad_to)
        rows = [{name: x[span] for name, x in self.rows[s].items()} for s, span in spans.items()]
        rows = jax.tree.map(lambda *parts: np.concatenate(parts), *rows)
        whole = meta.padded_tokens
        return spans, meta, {n: np.resize(x, (whole, *x.shape[1:])) for n, x in rows.items()}

    def step(self, counts):
        spans, meta, rows = self.prepare(counts)
        with self.device() as self.recording:
            result, self.cache = attend(self.cache, meta, rows, self.backend, self.batch_invariant)
            *parts, padding = zip(
                *(np.split(np.asarray(x), np.cumsum([*counts.values()])) for x in result),
                strict=True,
            )
        assert not padding[0].any()
        for (seq, span), own in zip(spans.items(), parts, strict=True):
            q, keys = self.rows[seq]["q"][span], self.rows[seq]["kv"][None, None, : span.stop, 0]
            table, ends = np.zeros((1, 1), int), ([span.stop], [0, len(q)])
            given = conformance.Inputs(q, keys, keys[..., :64], table, *ends)
            allowed = self.choose(self.rows[seq])[span, None, : span.stop]
            conformance.compare(own, given, mask=ja.Causal(), allowed=allowed)


def mixed_steps(run):
    for seq in range(3):
        run.add(seq, seq)
    for counts in {0: 70, 1: 7, 2: 40}, {2: 3, 1: 21, 0: 1}, {1: 1, 0: 1, 2: 1}:
        run.step(counts)

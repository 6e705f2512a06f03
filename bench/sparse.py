"""Sparse attention on the CPU: the pages held, and a decode step, after a prompt of 32k tokens.

`python -m bench.sparse [CASE...]` prints the figures.
"""

import functools
import statistics
import sys
import time
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxattn as ja
from bench.case import Row

HEADS, KV_HEADS, DIM = 32, 8, 128
PROMPT, CHUNK = 32 * 1024, 2048
_ROUNDS, _STEPS = 9, 5


@functools.partial(jax.jit, donate_argnums=0)
def _step(cache: ja.KVCache, meta: Any, q: Any, k: Any, v: Any) -> Any:
    return ja.attend(cache, meta, q, k, v, layer=0)


@functools.partial(jax.jit, donate_argnums=0)
def _prefill(cache: ja.KVCache, meta: Any, q: Any, k: Any, v: Any) -> ja.KVCache:
    """With one layer, nothing depends on a prompt's outputs, so XLA leaves out the attention."""
    return ja.attend(cache, meta, q, k, v, layer=0)[1]


class Served:
    """One sequence in one layer, with its prompt read."""

    def __init__(self, sparse: Any, dtype: str, max_seq_len: int) -> None:
        layers = [ja.LayerSpec(KV_HEADS, DIM, heads=HEADS)]
        sizes: Any = {"max_seq_len": max_seq_len, "max_seqs": 1, "max_tokens": PROMPT + CHUNK}
        spec = ja.CacheSpec(layers, **sizes, dtype=dtype, sparse=sparse)
        self.cache, self.manager = ja.KVCache.create(spec), ja.CacheManager(spec)
        self._rng, self._dtype = np.random.default_rng(0), dtype
        self.manager.add(0, np.arange(PROMPT))
        for _ in range(PROMPT // CHUNK):
            self.cache, meta = self.manager.prepare(self.cache, {0: CHUNK})
            self.cache = _prefill(self.cache, meta, *self._inputs(CHUNK))
        self.decode()  # It compiles, and compacts.
        self.pages = self.manager.stats().pools[0].used

    def decode(self) -> float:
        """Seconds for `attend`: writing the token, choosing pages and reading them."""
        self.cache, meta = self.manager.prepare(self.cache, {0: 1})
        given = jax.block_until_ready((self.cache, meta, *self._inputs(1)))
        start = time.perf_counter()
        out, self.cache = jax.block_until_ready(_step(*given))
        elapsed = time.perf_counter() - start
        if not np.isfinite(np.asarray(out, np.float32)).all():
            raise AssertionError("The output is not finite.")
        return elapsed

    def _inputs(self, tokens: int) -> list[jax.Array]:
        shapes = ((tokens, heads, DIM) for heads in (HEADS, KV_HEADS, KV_HEADS))
        return [jnp.asarray(self._rng.standard_normal(s, np.float32), self._dtype) for s in shapes]


def decode(dtype: str) -> list[Row]:
    """Contestants take turns, a few steps at a time. Each figure is a median."""
    rocket, longest = ja.sparse.RocketConfig(), PROMPT + CHUNK
    contestants = {
        "dense": Served(None, dtype, longest),
        "rocket": Served(rocket, dtype, longest),
        "rocket, max_seq_len of 1M": Served(rocket, dtype, 2**20),
        "rocket, nothing evicted": Served(
            ja.sparse.RocketConfig(prompt_budget=longest), dtype, longest
        ),
        "streaming, 4 + 2048": Served(
            ja.sparse.StreamingConfig(sink_tokens=4, window_size=2048), dtype, longest
        ),
    }
    seconds: dict[str, list[float]] = {name: [] for name in contestants}
    for _ in range(_ROUNDS):
        for name, served in contestants.items():
            seconds[name] += [served.decode() for _ in range(_STEPS)]
    times = {name: 1e3 * statistics.median(own) for name, own in seconds.items()}
    figures = {
        ("decode step", "ms"): times,
        ("decode speed", "x dense"): {name: times["dense"] / ms for name, ms in times.items()},
        ("pages held", "x dense"): {
            name: served.pages / contestants["dense"].pages for name, served in contestants.items()
        },
    }
    return [
        {"group": f"sparse: {what} after 32k, {dtype}", "name": name, "value": value, "unit": unit}
        for (what, unit), values in figures.items()
        for name, value in values.items()
    ]


CASES = {f"decode {dtype}": functools.partial(decode, dtype) for dtype in ("bfloat16", "float32")}

if __name__ == "__main__":
    for case in sys.argv[1:] or CASES:
        for row in CASES[case]():
            print(f"{row['group']}: {row['name']}: {row['value']:.3g} {row['unit']}")

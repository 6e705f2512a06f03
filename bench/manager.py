"""The cache manager's host time. Contestants take turns, and each figure is a median of batches."""

import functools
import itertools
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxattn as ja

Rows = list[dict[str, Any]]
K = 1024


class Served:
    """A manager and a cache whose pages are tiny, since only the tables matter here."""

    def __init__(
        self, windows: tuple[int | None, ...] = (None,), *others: Any, **options: Any
    ) -> None:
        layers = [*(ja.LayerSpec(1, 1, window=window) for window in windows), *others]
        options.setdefault("max_step_tokens", 8 * K)
        self.spec = ja.CacheSpec(layers, **options)
        self.cache, self.manager = ja.KVCache.create(self.spec), ja.CacheManager(self.spec)
        self._rng = np.random.default_rng(0)

    def prompt(self, length: int) -> np.ndarray:
        return self._rng.integers(0, 50_000, length)

    def prepare(self, counts: dict[Any, int]) -> float:
        """Seconds in `prepare`. The device's part is waited for outside them."""
        start = time.perf_counter()
        self.cache, meta = self.manager.prepare(self.cache, counts)
        elapsed = time.perf_counter() - start
        jax.block_until_ready(meta.positions)
        return elapsed

    def prefill(self, seq: Any, prompt: np.ndarray, stop: int | None = None) -> None:
        stop = len(prompt) if stop is None else stop
        for done in range(self.manager.add(seq, prompt), stop, self.spec.max_step_tokens):
            self.prepare({seq: min(self.spec.max_step_tokens, stop - done)})


def _race(group: str, runs: dict[str, Callable[[], float]], rounds: int, unit: str = "µs") -> Rows:
    """Each function returns its own seconds."""
    seconds: dict[str, list[float]] = {name: [] for name in runs}
    for _, (name, run) in itertools.product(range(rounds + 1), runs.items()):
        seconds[name].append(run())
    per_second = {"µs": 1e6, "ns": 1e9}[unit]
    return [
        {"group": group, "name": name, "value": statistics.median(s[1:]) * per_second, "unit": unit}
        for name, s in seconds.items()
    ]


def _decode(windows: tuple[int | None, ...], *others: ja.RecurrentSpec) -> Rows:
    """The mean of 80 steps, in which each sequence opens five pages and offers five."""

    def decoder(length: int) -> Callable[[], float]:
        served = Served(windows, *others, max_seq_len=length + K)
        for seq in range(64):  # They pass `length` halfway through the rounds.
            served.prefill(seq, served.prompt(length - 600 + seq))

        def step() -> float:
            for seq in range(64):
                served.manager.extend(seq, [1])
            return served.prepare(dict.fromkeys(range(64), 1))

        return lambda: statistics.mean(step() for _ in range(80))

    pages = [list(range(128 * K // 16)) for _ in range(64)]

    def from_lists() -> float:
        start = time.perf_counter()
        jnp.asarray(np.array(pages, np.int32))
        return time.perf_counter() - start

    runs = {"1k tokens each": decoder(K), "128k tokens each": decoder(128 * K)}
    runs["128k, tables from Python lists"] = from_lists
    pools = f"{len(windows)} pool(s){' and states' * len(others)}"
    return _race(f"manager: prepare a decode step of 64, {pools}", runs, 15)


def _prefill() -> Rows:
    """Timed with the offer of the chunk before, which the same call makes."""

    def chunk_after(context: int) -> float:
        served = Served(max_seq_len=136 * K, max_seqs=1)
        served.prefill(0, served.prompt(context + 8 * K), stop=context)
        return served.prepare({0: 8 * K})

    runs: Any = {f"after {n}k": functools.partial(chunk_after, n * K) for n in (8, 128)}
    return _race("manager: prepare a prefill chunk of 8k", runs, 20)


def _admission() -> Rows:
    served = Served(max_seq_len=128 * K + 1, max_seqs=1)
    served.prefill(0, prompt := served.prompt(128 * K))
    served.manager.release(0)

    def admit(length: int) -> float:
        start = time.perf_counter()
        served.manager.add(0, prompt[:length])
        elapsed = time.perf_counter() - start
        served.manager.release(0)
        return elapsed / length

    runs: Any = {f"{n}k tokens": functools.partial(admit, n * K) for n in (2, 16, 128)}
    return _race("manager: add a wholly cached prompt, per token", runs, 20, unit="ns")


def _eviction() -> Rows:
    def evicting(pages: int) -> Callable[[], float]:
        served = Served(max_seq_len=8 * K, max_seqs=1, max_tokens=16 * pages)
        while served.manager.stats().pools[0].free:
            served.prefill(0, served.prompt(8 * K))
            served.manager.release(0)

        def one_prompt() -> float:
            served.manager.add(0, served.prompt(K))
            elapsed = served.prepare({0: K})
            served.manager.release(0)
            return elapsed

        return one_prompt

    runs = {f"pool of {n}k pages": evicting(n * K) for n in (2, 256)}
    return _race("manager: prepare 1k tokens by evicting 64 pages", runs, 100)


def _window_bytes() -> Rows:
    """Serves 16 sequences of 32k in steps of 2k; it would raise if they did not fit."""
    sizes = {"max_seq_len": 32 * K, "max_seqs": 16, "max_step_tokens": 2 * K}
    mixed, uniform = (Served((window,) * 5 + (None,), **sizes) for window in (K, None))
    for seq in range(16):
        mixed.prefill(seq, mixed.prompt(32 * K))
    size, whole = (sum(x.nbytes for x in jax.tree.leaves(s.cache)) for s in (mixed, uniform))
    group = "manager: five layers of window 1024 to each full one"
    return [{"group": group, "name": "bytes", "value": size / whole, "unit": "x uniform"}]


CASES: dict[str, Callable[[], Rows]] = {
    "decode": functools.partial(_decode, (None,)),
    "decode with a window pool": functools.partial(_decode, (None, K)),
    "decode with recurrent layers": functools.partial(
        _decode, (None,), ja.RecurrentSpec(conv=(2, 1))
    ),
    "prefill": _prefill,
    "admission": _admission,
    "eviction": _eviction,
    "window bytes": _window_bytes,
}

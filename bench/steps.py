"""Steps over a manager's cache, which they update in place: how to make one, and to time one."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxattn as ja
from bench import measure
from bench.case import Skip, turn
from jaxattn._support.compiling import compiler_options
from jaxattn.testing import timing
from jaxattn.testing.timing import Timing, Workload

Step = tuple[ja.KVCache, ja.AttentionMetadata]


def spec_for(workload: Workload, layers: int) -> ja.CacheSpec:
    """Just holds the workload, whose sequences must have one length."""
    [length] = set(workload.kv_lens)
    return ja.CacheSpec(
        [ja.LayerSpec(workload.kv_heads, workload.head_dim, heads=workload.heads)] * layers,
        page_size=workload.page_size,
        max_seq_len=length,
        max_seqs=len(workload.kv_lens),
        max_step_tokens=sum(workload.kv_lens),
        dtype=workload.dtype,
    )


def prepare(workload: Workload, layers: int, k: np.ndarray, v: np.ndarray) -> Step:
    """The workload's step, with its earlier tokens in every layer and its new ones unwritten.

    `k` and `v` are `[seqs, kv_len, kv_heads, dim]`.
    """
    spec = spec_for(workload, layers)
    cache, manager, seqs = ja.KVCache.create(spec), ja.CacheManager(spec), range(spec.max_seqs)
    for seq in seqs:
        manager.add(seq, [seq] * spec.max_seq_len)
    if cached := spec.max_seq_len - workload.q_len:
        cache, meta = manager.prepare(cache, dict.fromkeys(seqs, cached))
        earlier = [rows(meta, x[:, :cached]) for x in (k, v)]
        append = jax.jit(ja.append, donate_argnums=0)
        for layer in range(layers):
            cache = append(cache, meta, *earlier, layer=layer)
    return manager.prepare(cache, dict.fromkeys(seqs, workload.q_len))


def rows(meta: ja.AttentionMetadata, x: np.ndarray) -> jax.Array:
    """`[..., heads, dim]` as a step's padded tokens."""
    x = x.reshape(-1, *x.shape[-2:])
    return jnp.asarray(np.pad(x, [(0, meta.padded_tokens - len(x)), (0, 0), (0, 0)]))


class InPlace:
    """`fn(cache, *args) -> (result, cache)`, compiled as the engine compiles its step."""

    def __init__(self, fn: Callable[..., Any], cache: ja.KVCache, args: Sequence[Any]) -> None:
        jitted = jax.jit(fn, donate_argnums=0, compiler_options=compiler_options())
        try:
            self._compiled = jitted.lower(cache, *args).compile()
        except ja.Unsupported as refusal:
            raise Skip(str(refusal)) from None
        self._args = jax.device_put(args)

    def run(self, cache: ja.KVCache) -> tuple[Any, ja.KVCache]:
        with turn():
            return jax.block_until_ready(self._compiled(cache, *self._args))

    def time(self, cache: ja.KVCache, *, calls: int = 1) -> tuple[Timing, ja.KVCache]:
        """Repeats the one step. It waits for `result`, since the next launch consumes the cache."""

        def launch() -> Any:
            nonlocal cache
            result, cache = self._compiled(cache, *self._args)
            return result

        with turn(quiet=True):
            took = timing.time_launches(
                launch,
                jax.block_until_ready,
                calls=calls,
                seconds=measure.SECONDS,
                ahead=measure.on_gpu(),
            )
        return took, cache

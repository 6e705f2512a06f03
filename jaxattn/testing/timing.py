"""Workloads, their FLOP and byte counts, and how to time them. For `jaxattn check` and `bench`."""

import contextlib
import dataclasses
import functools
import importlib.metadata
import os
import pathlib
import platform
import re
import subprocess
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxattn as ja
from jaxattn.testing.conformance import Inputs
from pallas_kernels import ptxas

_LARGER_THAN_CACHE = 256 * 2**20
_ROWS_CHECKED = 64  # Of each sequence.
_TOLERANCE = 0.02  # bfloat16 gives about 0.004; missing 128 keys in 128k gives 0.03.

Call = tuple[Callable[..., Any], Sequence[Any]]  # A function to jit, and its arguments.


@dataclasses.dataclass(frozen=True)
class Workload:
    """Causal attention in which every sequence has `q_len` new tokens."""

    name: str
    q_len: int
    kv_lens: tuple[int, ...]
    heads: int = 32
    kv_heads: int = 8
    head_dim: int = 128
    page_size: int = 16
    dtype: str = "bfloat16"

    @property
    def phase(self) -> str:
        return "decode" if self.q_len == 1 else "prefill"

    @property
    def tokens(self) -> int:
        return self.q_len * len(self.kv_lens)

    @property
    def flops(self) -> int:
        """Of both matmuls, for the visible pairs of a query and a key only."""
        pairs = sum(self.q_len * n - self.q_len * (self.q_len - 1) // 2 for n in self.kv_lens)
        return 4 * pairs * self.heads * self.head_dim

    @property
    def kv_bytes(self) -> int:
        """Of the live keys and values, each counted once."""
        elements = 2 * sum(self.kv_lens) * self.kv_heads * self.head_dim
        return elements * jnp.dtype(self.dtype).itemsize

    def rate(self, seconds: float) -> tuple[float, str]:
        """The speed and its unit: arithmetic bounds prefill, and memory bounds decode."""
        if self.phase == "decode":
            return self.kv_bytes / seconds / 1e9, "GB/s"
        return self.flops / seconds / 1e12, "TFLOP/s"

    def problem(self) -> ja.backends.Problem:
        return ja.backends.Problem(
            tokens=self.tokens,
            seqs=len(self.kv_lens),
            max_q_len=self.q_len,
            heads=self.heads,
            kv_heads=self.kv_heads,
            head_dim=self.head_dim,
            v_dim=self.head_dim,
            page_size=self.page_size,
            dtype=jnp.dtype(self.dtype),
            mask=ja.Causal(),
        )

    def inputs(self, seed: int = 0) -> Inputs:
        """Random arrays on the default device, with a full pool of shuffled pages."""
        counts = -(-np.array(self.kv_lens) // self.page_size)
        table = np.zeros((len(counts), counts.max()), np.int32)
        used = np.arange(counts.max()) < counts[:, None]
        table[used] = np.random.default_rng(seed).permutation(counts.sum())
        pool = int(counts.sum()), self.kv_heads, self.page_size, self.head_dim
        shapes = (self.tokens, self.heads, self.head_dim), pool, pool
        q, k, v = (_normal(3 * seed + i, shape, self.dtype) for i, shape in enumerate(shapes))
        q_starts = np.arange(len(counts) + 1, dtype=np.int32) * self.q_len
        return Inputs(q, k, v, *jax.device_put((table, np.array(self.kv_lens, np.int32), q_starts)))

    def call(self, given: Inputs, backend: str) -> Call:
        """`paged_attention`, which plans on every call."""
        return functools.partial(ja.paged_attention, max_q_len=self.q_len, backend=backend), given

    def planned_call(self, given: Inputs, backend: str) -> Call:
        """What each layer of a model runs, once the step's plan is made."""
        problem, scoring = self.problem(), ja.backends.Scoring(self.head_dim**-0.5)
        chosen = ja.backends.get(ja.backends.select(backend, problem))
        batch = ja.backends.Batch(given.kv_lens, given.q_starts)
        rows = jax.device_put((np.arange(problem.seqs, dtype=np.int32), np.int32(0)))
        pages = ja.backends.Pages(given.k_pages, given.v_pages, given.page_table, *rows)
        plan = jax.jit(lambda batch: chosen.plan(problem, batch))(batch)

        def run(plan: Any, batch: ja.backends.Batch, q: Any, pages: ja.backends.Pages) -> Any:
            return chosen.run(problem, plan, batch, q, pages, scoring)[0]

        return run, (plan, batch, given.q, pages)

    def verify(self, out: Any, given: Inputs) -> float:
        """Asserts that `out` is finite, and right in a sample of every sequence's rows.

        Returns:
            The largest relative error of one head of one row, against NumPy in float32.
        """
        q, k_pages, v_pages, table = map(np.asarray, given[:4])
        out = np.asarray(out).astype(np.float32).reshape(q.shape)
        if not np.isfinite(out).all():
            raise AssertionError(f"{np.sum(~np.isfinite(out))} of the outputs are not finite.")
        rows = np.unique(np.linspace(0, self.q_len - 1, _ROWS_CHECKED).astype(int))
        group, dim, worst = self.heads // self.kv_heads, self.head_dim, 0.0
        for seq, kv_len in enumerate(self.kv_lens):
            ids = table[seq, : -(-kv_len // self.page_size)]
            visible = np.arange(kv_len) <= np.repeat(kv_len - self.q_len + rows, group)[:, None]
            for head in range(self.kv_heads):
                k, v = (
                    pages[ids, head].reshape(-1, dim)[:kv_len].astype(np.float32)
                    for pages in (k_pages, v_pages)
                )
                own = seq * self.q_len + rows, slice(head * group, (head + 1) * group)
                scores = q[own].reshape(-1, dim).astype(np.float32) @ k.T * dim**-0.5
                weights = np.exp(scores - scores.max(axis=1, keepdims=True)) * visible
                want = weights @ v / weights.sum(axis=1, keepdims=True)
                error = np.linalg.norm(out[own].reshape(-1, dim) - want, axis=1)
                worst = max(worst, float(np.max(error / np.linalg.norm(want, axis=1))))
        if worst > _TOLERANCE:
            raise AssertionError(f"A row is off by {worst:.1%}; {_TOLERANCE:.0%} is allowed.")
        return worst


class Timing(NamedTuple):
    seconds: float  # The median, for one call.
    spread: float  # The interquartile range, as a fraction of the median.
    host_share: float  # Of the time, spent launching. Near 1, the device may have waited for it.


class Repeated:
    """A function compiled to run `calls` times in one launch, as the layers of a model do.

    Each call has parameters of its own and returns its result, so XLA can neither merge nor drop
    any. Arguments that a cache could hold are copied for each call.
    """

    def __init__(self, fn: Callable[..., Any], args: Sequence[Any], *, calls: int = 1) -> None:
        once = jax.jit(fn)
        self.calls, self._args = calls, argument_sets(args, calls)
        each = jax.jit(lambda sets: [once(*own) for own in sets])
        self.compiled = each.lower(self._args).compile()

    def result(self) -> Any:
        """Runs it, and returns the last call's result."""
        return jax.block_until_ready(self.compiled(self._args))[-1]

    def time(self, seconds: float = 0.25) -> Timing:
        return time_launches(
            lambda: self.compiled(self._args),
            jax.block_until_ready,
            calls=self.calls,
            seconds=seconds,
            ahead=jax.default_backend() != "cpu",
        )


def argument_sets(args: Sequence[Any], calls: int) -> list[Sequence[Any]]:
    """`args` for each of `calls` calls: copies, unless they are too large for any cache."""
    if calls == 1 or sum(x.nbytes for x in jax.tree.leaves(args)) >= _LARGER_THAN_CACHE:
        return [args] * calls
    host = jax.device_get(args)
    return [jax.device_put(jax.tree.map(np.array, host)) for _ in range(calls)]


def calls_per_launch(workload: Workload) -> int:
    """Enough that a launch keeps a fast GPU busy for longer than the host takes over the next."""
    if jax.default_backend() == "cpu" or workload.flops > 5e11:
        return 1
    return 4 if workload.kv_bytes >= 2**30 else 8


def time_launches(
    launch: Callable[[], Any],
    wait: Callable[[Any], Any],
    *,
    calls: int,
    seconds: float,
    ahead: bool = True,
) -> Timing:
    """Times the gaps between the ends of launches, for about `seconds`, after a warm-up.

    With `ahead`, each launch is queued before the last one is awaited. The device then never
    idles, and the latency of dispatching and of waiting is not in the result.
    """
    warm_up, fewest = 2, 3
    queue = [launch()] if ahead else []
    ends = [time.perf_counter()]
    launching: list[float] = []
    while len(launching) < warm_up + fewest or ends[-1] - ends[warm_up] < seconds:
        queue.append(launch())
        launching.append(time.perf_counter() - ends[-1])
        wait(queue.pop(0))
        ends.append(time.perf_counter())
    for last in queue:
        wait(last)
    low, median, high = map(float, np.percentile(np.diff(ends)[warm_up:], [25, 50, 75]))
    host = float(np.median(launching[warm_up:]))
    return Timing(median / calls, (high - low) / median, host / median)


def machine() -> dict[str, Any]:
    """The device, the CPU and the versions in use. Nothing in it names a host or a user."""
    device = jax.devices()[0]
    found = {
        "platform": device.platform,
        "device": device.device_kind,
        "devices": jax.device_count(),
        "compute capability": getattr(device, "compute_capability", None),
        "usable device bytes": None,
        "driver": None,
        "ptxas": None,
        "runtime": " ".join(device.client.platform_version.split()),
        "cpu": platform.machine(),
        "cores": len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else None,
        "system": platform.system(),
        "python": platform.python_version(),
    }
    with contextlib.suppress(OSError):
        if model := re.search(r"model name\s*: (.*)", pathlib.Path("/proc/cpuinfo").read_text()):
            found["cpu"] = model[1]
    if device.platform == "gpu":
        found["usable device bytes"] = (device.memory_stats() or {}).get("bytes_limit")
        query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
        with contextlib.suppress(OSError, subprocess.SubprocessError, IndexError):
            found["driver"] = subprocess.check_output(query, text=True, timeout=10).split()[0]
        found["ptxas"] = _describe_ptxas()
    for package in "jaxattn", "jax", "jaxlib", "jax-cuda12-plugin", "jax-cuda13-plugin", "numpy":
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[package] = importlib.metadata.version(package)
    return {key: value for key, value in found.items() if value is not None}


def _describe_ptxas() -> str:
    """The one that assembles the kernels. Its path could name a user."""
    if (used := ptxas.in_use()) is None:
        return "not found"
    origin = "NVIDIA's wheel" if used.path in ptxas.from_wheels("bin/ptxas") else "a CUDA toolkit"
    return f"{used}, from {origin}{', which can miscompile attention' * used.miscompiles}"


@functools.partial(jax.jit, static_argnums=(1, 2))
def _normal(seed: int, shape: tuple[int, ...], dtype: str) -> jax.Array:
    # Drawn in bfloat16, there would be only 128 different values.
    return jax.random.normal(jax.random.key(seed), shape, jnp.float32).astype(dtype)

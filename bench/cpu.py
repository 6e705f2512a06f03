"""The `xla` backend on the CPU, side by side with torch and with plain JAX.

`python -m bench.cpu [CASE...]` prints the figures. Every contestant's output is checked against
float64 before it is timed.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxattn as ja
from bench import cpu_recurrent
from bench.case import Row
from bench.race import OURS, Contestant, race, rows_of, to_torch, torch_or_none
from jaxattn.testing import conformance
from jaxattn.testing.conformance import Inputs

_NO_TORCH = "torch is not installed, so its rows are left out"


class Shape(NamedTuple):
    heads: int
    kv_heads: int
    dim: int


LARGE = Shape(32, 8, 128)
SMALL = Shape(9, 3, 64)  # SmolLM2-135M, which has 30 layers.


def decode(dtype: str) -> list[Row]:
    """One new token for each of 16 sequences of 2,048."""
    dense = _dense(LARGE, dtype, seqs=16, new=1, length=2048)
    paged = _paged(*dense)
    contestants: dict[str, Contestant] = {
        OURS: _ours(paged),
        f"{OURS}, pages of 64": _ours(_paged(*dense, page_size=64)),
        "gather + jax.nn.dot_product_attention": functools.partial(_gather_and_attend, *paged),
    }
    note = _NO_TORCH
    if torch := torch_or_none():
        q, k, v = (to_torch(x) for x in dense)
        packed = q.reshape(16, LARGE.kv_heads, -1, LARGE.dim)
        attention = torch.nn.functional.scaled_dot_product_attention
        contestants["torch sdpa, dense"] = lambda: attention(packed, k, v)
        note = f"torch has a group's heads packed as rows, and {torch.get_num_threads()} threads"
    _check(contestants, paged)
    return rows_of(f"cpu decode 16 x 2k, {dtype}", race(contestants, rounds=25), note)


def prefill(dtype: str) -> list[Row]:
    """One causal sequence of 2,048 new tokens."""
    dense = _dense(LARGE, dtype, seqs=1, new=2048, length=2048)
    paged = _paged(*dense)
    contestants: dict[str, Contestant] = {
        OURS: _ours(paged),
        f"{OURS}, pages of 64": _ours(_paged(*dense, page_size=64)),
    }
    note = _NO_TORCH
    if torch := torch_or_none():
        q, k, v = (to_torch(x) for x in dense)
        q = q.transpose(1, 2).contiguous()
        # Packing the heads as rows would need an explicit mask, with which no block is skipped.
        attention = torch.nn.functional.scaled_dot_product_attention
        contestants["torch sdpa, dense"] = lambda: attention(
            q, k, v, is_causal=True, enable_gqa=True
        ).transpose(1, 2)
        note = f"torch has is_causal, enable_gqa and {torch.get_num_threads()} threads"
    _check(contestants, paged)
    return rows_of(f"cpu causal prefill 2k, {dtype}", race(contestants, rounds=7), note)


def scaling(dtype: str) -> list[Row]:
    """Decode of 4 x 2,048, against ten times the tokens, the pool and the table's width."""
    dense = _dense(LARGE, dtype, seqs=4, new=1, length=2048)
    base = _paged(*dense)
    # Ten copies of each key leave the result the same.
    longer = _paged(dense[0], *(np.tile(x, (1, 1, 10, 1)) for x in dense[1:]))
    wider = np.pad(base.page_table, ((0, 0), (0, 9 * base.page_table.shape[1])))
    contestants: dict[str, Contestant] = {
        "4 x 2k": _ours(base),
        "10 x the tokens": _ours(longer),
        "10 x the pool": _ours(_paged(*dense, spread=10)),
        "10 x the table's width": _ours(base._replace(page_table=jnp.asarray(wider))),
    }
    _check(contestants, base)
    times = race(contestants, rounds=15)
    first = times.pop("4 x 2k")
    ratios = {name: value / first for name, value in times.items()}
    return rows_of(f"cpu decode scaling, {dtype}", ratios, f"of {first:.1f} ms for 4 x 2k", "x")


def memory() -> list[Row]:
    """The temporary buffers of a compiled float32 prefill."""
    sizes = {}
    for tokens in 2048, 8192, 32768:
        q = jax.ShapeDtypeStruct((tokens, LARGE.heads, LARGE.dim), "float32")
        pool = jax.ShapeDtypeStruct((tokens // 16, LARGE.kv_heads, 16, LARGE.dim), "float32")
        indices = (jax.ShapeDtypeStruct(x, "int32") for x in ((1, tokens // 16), (1,), (2,)))
        lowered = _jitted(tokens).lower(q, pool, pool, *indices)
        sizes[f"{tokens} tokens"] = lowered.compile().memory_analysis().temp_size_in_bytes / 1e6
    return rows_of("cpu prefill temporaries, float32", sizes, "besides inputs and output", "MB")


def small_model() -> list[Row]:
    """One sequence's decode step through the 30 attention layers of a 135M model."""

    @jax.jit
    def layers(q: jax.Array, *rest: jax.Array) -> jax.Array:
        def layer(_: None, q: jax.Array) -> tuple[None, jax.Array]:
            return None, _jitted(1)(q, *rest)

        return jax.lax.scan(layer, None, q)[1][-1]

    contestants: dict[str, Contestant] = {}
    for length in 64, 512, 2048:
        given = _paged(*_dense(SMALL, "float32", seqs=1, new=1, length=length))
        table = jnp.asarray(np.pad(given.page_table, ((0, 0), (0, (8192 - length) // 16))))
        stacked = given._replace(q=jnp.stack([given.q] * 30), page_table=table)
        contestants[f"{length} tokens"] = run = functools.partial(layers, *stacked)
        _check({OURS: run}, given)
    times = race(contestants, rounds=15)
    return rows_of("cpu decode, 30 layers of a 135M model", times, "the layers share their pages")


def _on_the_cpu(case: Callable[..., list[Row]], *args: str) -> list[Row]:
    with jax.default_device(jax.devices("cpu")[0]):
        return case(*args)


CASES: dict[str, Callable[[], list[Row]]] = {
    **{
        f"{case.__name__}-{dtype}": functools.partial(_on_the_cpu, case, dtype)
        for case in (decode, prefill, scaling)
        for dtype in ("float32", "bfloat16")
    },
    "memory": functools.partial(_on_the_cpu, memory),
    "small-model": functools.partial(_on_the_cpu, small_model),
    **{
        f"recurrent-{rule}-{dtype}": functools.partial(
            _on_the_cpu, cpu_recurrent.prefill, rule, dtype
        )
        for rule in ("gated_delta_rule", "mamba2")
        for dtype in ("float32", "bfloat16")
    },
    "recurrent-scaling": functools.partial(_on_the_cpu, cpu_recurrent.scaling),
}


def _dense(shape: Shape, dtype: str, *, seqs: int, new: int, length: int) -> list[np.ndarray]:
    """`q` `[seqs, new, heads, dim]`, then `k` and `v` `[seqs, kv_heads, length, dim]`."""
    rng = np.random.default_rng(0)
    kv = seqs, shape.kv_heads, length, shape.dim
    shapes = (seqs, new, shape.heads, shape.dim), kv, kv
    return [rng.standard_normal(x, np.float32).astype(jnp.dtype(dtype)) for x in shapes]


def _paged(
    q: np.ndarray, k: np.ndarray, v: np.ndarray, *, page_size: int = 16, spread: int = 1
) -> Inputs:
    """The same data in shuffled pages, in a pool of `spread` times the size that it needs."""
    seqs, kv_heads, length, dim = k.shape
    pages = spread * seqs * length // page_size
    table = np.random.default_rng(0).permutation(pages)[: pages // spread].reshape(seqs, -1)

    def pool(x: np.ndarray) -> np.ndarray:
        plane = np.ones((pages, kv_heads, page_size, dim), x.dtype)
        plane[table] = x.reshape(seqs, kv_heads, -1, page_size, dim).swapaxes(1, 2)
        return plane

    indices = table, np.full(seqs, length), np.arange(seqs + 1) * q.shape[1]
    arrays = q.reshape(-1, *q.shape[2:]), pool(k), pool(v), *(x.astype(np.int32) for x in indices)
    return Inputs(*map(jnp.asarray, arrays))


@functools.cache
def _jitted(max_q_len: int) -> Any:
    return jax.jit(functools.partial(ja.paged_attention, max_q_len=max_q_len, backend="xla"))


def _ours(given: Inputs) -> Contestant:
    return functools.partial(_jitted(len(given.q) // len(given.kv_lens)), *given)


@jax.jit
def _gather_and_attend(*arrays: jax.Array) -> jax.Array:
    q, k_pages, v_pages, table, kv_lens, _ = arrays
    k, v = (
        plane[table].swapaxes(2, 3).reshape(len(table), -1, plane.shape[1], plane.shape[3])
        for plane in (k_pages, v_pages)
    )
    return jax.nn.dot_product_attention(q[:, None], k, v, key_value_seq_lengths=kv_lens)


def _check(contestants: dict[str, Contestant], given: Inputs) -> None:
    """Compares the last sequence's last rows with float64. It also warms each contestant up."""
    rows = min(len(given.q) // len(given.kv_lens), 160)
    last = given._replace(
        q=given.q[-rows:],
        page_table=given.page_table[-1:],
        kv_lens=given.kv_lens[-1:],
        q_starts=[0, rows],
    )
    want, _ = conformance.attention(last, mask=ja.Causal())
    allowed = np.abs(want).max() * max(2 * float(jnp.finfo(given.q.dtype).eps), 2e-5)
    for name, contestant in contestants.items():
        out = contestant()
        out = np.asarray(out if isinstance(out, jax.Array) else out.float(), np.float32)
        error = np.abs(out.reshape(given.q.shape)[-rows:] - want).max()
        if not error <= allowed:
            raise AssertionError(f"{name} is off by {error:.3g}; {allowed:.3g} is allowed.")


if __name__ == "__main__":
    for chosen in sys.argv[1:] or CASES:
        for row in CASES[chosen]():
            print("{group:40} {name:40} {value:8.2f} {unit}".format(**row), flush=True)

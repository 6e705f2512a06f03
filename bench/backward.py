"""The backward pass as it is compiled. `bench.training` times it."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxattn as ja
from jaxattn.backends._mosaic import MosaicBackend
from jaxattn.testing import CompileReport, KernelReport, compile_for, conformance

# These spare time on XLA's own fusions, and do not reach the kernels.
HASTY = {"xla_backend_optimization_level": 0, "xla_llvm_disable_expensive_passes": True}

Attend = Callable[..., jax.Array]
# tokamax 0.0.18's counts as in `per_tile`, through `compile_both` on JAX 0.12.1. They are with no
# mask, which gives its shortest loops, except at head size 256.
TOKAMAX = {
    ("h100", 64): (247, 316),
    ("h100", 128): (275, 387),
    ("h100", 256): (621, 1285),
    ("a100", 64): (372, 662),
    ("a100", 128): (542, 888),
}


def with_backward(attend: Attend) -> Callable[..., Any]:
    """From `q, k, v` and the output's gradient to the output and theirs."""

    def both(q: jax.Array, k: jax.Array, v: jax.Array, d_out: jax.Array) -> Any:
        out, pull = jax.vjp(attend, q, k, v)
        return out, pull(d_out)

    return both


def ours(backend: str = "mosaic", **options: Any) -> Attend:
    return lambda *qkv: ja.dot_product_attention(*qkv, is_causal=True, backend=backend, **options)


def packed(backend: str = "mosaic") -> Attend:
    """Through `ja.uncached`, with padding and documents that are known only when it runs."""

    def attend(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
        layer = ja.LayerSpec(k.shape[2], k.shape[3], v_dim=v.shape[3])
        spec = ja.CacheSpec([layer], max_seq_len=q.shape[1], dtype=q.dtype)
        meta = ja.uncached(spec, k[..., 0, 0] > -3, jnp.cumsum(k[..., 0, 1] > 3, axis=1))
        return ja.attend(None, meta, q, k, v, layer=0, backend=backend)[0]

    return attend


def shapes(
    tokens: int = 16384,
    heads: int = 32,
    kv_heads: int = 8,
    head_dim: int = 128,
    v_dim: int | None = None,
    dtype: Any = jnp.bfloat16,
) -> list[jax.ShapeDtypeStruct]:
    """Of the arguments of `with_backward`, for one sequence."""
    v_dim = v_dim or head_dim
    sizes = (heads, head_dim), (kv_heads, head_dim), (kv_heads, v_dim), (heads, v_dim)
    return [jax.ShapeDtypeStruct((1, tokens, *size), dtype) for size in sizes]


def compile_both(gpu: str, attend: Attend, **sizes: Any) -> CompileReport:
    return compile_for(gpu, with_backward(attend), *shapes(**sizes))


class _BackwardAlone(MosaicBackend):
    """Its forward pass is nonsense, and takes no time to compile."""

    def plan(self, *_: Any) -> Any:
        return ()

    def run(self, problem: Any, plan: Any, batch: Any, q: jax.Array, *_: Any) -> Any:
        return jnp.resize(q, (*q.shape[:2], problem.v_dim)), q[..., 0].astype(jnp.float32)


def compile_kernels(gpu: str, *variants: dict[str, Any]) -> tuple[KernelReport, ...]:
    """The backward kernels, for 16k tokens and 32 heads. Compiling them together is quicker.

    A variant has `features` of `conformance.FEATURES`, fields of its `Case`, and any `options`
    that replace the case's.
    """

    def one(
        features: Any = (), options: Any = None, dtype: str = "bfloat16", **changes: Any
    ) -> Any:
        usual = conformance.Case("usual", ((2048, 2048),) * 8, group=4, kv_heads=8, head_dim=128)
        case = dataclasses.replace(usual.using(*features), **changes)
        own: Any = conformance.options(case) | {"backend": "backward alone"} | (options or {})
        del own["v_dim"]
        starts: Any = np.arange(0, 16385, 2048)
        ragged: Any = functools.partial(ja.ragged_attention, q_starts=starts, **own)
        attend = with_backward(lambda *qkv: ragged(*(x[0] for x in qkv))[None])
        return attend, shapes(head_dim=case.head_dim, v_dim=case.v_dim, dtype=dtype)

    functions, arguments = zip(*(one(**variant) for variant in variants), strict=True)

    def together(*arrays: Any) -> list[Any]:
        ja.backends.register("backward alone", _BackwardAlone())  # In the process that compiles.
        return [fn(*own) for fn, own in zip(functions, arrays, strict=True)]

    return compile_for(gpu, together, *arguments, compiler_options=HASTY).kernels


def shortest_loop(kernel: KernelReport) -> collections.Counter[str]:
    """The main loop where no mask is needed."""
    return min(kernel.loops, key=lambda loop: loop.total())


def per_tile(kernels: Sequence[KernelReport]) -> tuple[int, int]:
    """Main-loop instructions for 64 queries and 64 keys: towards `q`, and towards `k` and `v`."""
    counts = [0.0, 0.0]
    for kernel in kernels:
        loop = shortest_loop(kernel)
        counts[kernel.name != "backward_q"] += (
            loop.total() * 32 / loop["MUFU"]
        )  # One for each score.
    return round(counts[0]), round(counts[1])

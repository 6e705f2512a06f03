"""What can be measured of the GPU kernels with no GPU: machine code and bytes. None is a timing."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxattn as ja
from jaxattn.testing import GPUS, KernelReport, compile_for, conformance, interpret_gpu
from jaxattn.testing.timing import Call
from pallas_kernels import assume_arch
from pallas_kernels.config import Tuning
from pallas_kernels.tuning import override_tuning

# These spare time on XLA's own fusions, and do not reach the kernels.
_HASTY = {"xla_backend_optimization_level": 0, "xla_llvm_disable_expensive_passes": True}
DECODE_BATCHES = {
    "64 x 4k": [4096] * 64,
    "1 x 128k": [131072],
    "128k among 63 short": [131072, *range(100, 1045, 15)],
}


def compile_kernels(gpu: str, *features: str, **options: Any) -> dict[str, KernelReport]:
    """The kernels of one `large_call`, by phase."""
    found: dict[str, KernelReport] = {}
    for kernel in compile_calls(gpu, [large_call(*features, **options)]):
        phase = kernel.name.split("_")[1]
        found[f"shared {phase}" if phase in found else phase] = kernel
    return found


def compile_calls(gpu: str, calls: Sequence[Call]) -> tuple[KernelReport, ...]:
    """Their distinct kernels. Compiling them together is quicker than one by one."""
    functions, shapes = zip(*calls, strict=True)

    def together(*arrays: Any) -> list[Any]:
        return [fn(*own) for fn, own in zip(functions, arrays, strict=True)]

    return compile_for(gpu, together, *shapes, compiler_options=_HASTY).kernels


def large_call(
    *features: str,
    dtype: str = "bfloat16",
    seqs: int = 8,
    tuning: Tuning | None = None,
    sparse: Any = None,
    **changes: Any,
) -> Call:
    """`mosaic` on a batch of 16k tokens and 8 KV heads, and the shapes of its arguments.

    `features` are those of `conformance.FEATURES`, and `changes` are fields of its `Case`.
    """
    tokens = 16384 // seqs
    usual = conformance.Case("usual", ((tokens, tokens),) * seqs, group=4, kv_heads=8, head_dim=128)
    case = dataclasses.replace(usual.using(*features), **changes)
    small = conformance.inputs(dataclasses.replace(case, seqs=((1, 1),) * seqs), dtype)

    def enlarged(x: Any, size: int) -> Any:
        return jax.ShapeDtypeStruct((size, *x.shape[1:]), x.dtype) if x.ndim > 1 else x

    def attend(*arrays: jax.Array) -> Any:
        with override_tuning(tuning):
            return conformance.call(case, backend="mosaic", sparse=sparse)(*arrays)

    pools = jax.tree.map(lambda x: enlarged(x, 4096), small[1:3])
    table = jax.ShapeDtypeStruct((seqs, 1024), "int32")
    return attend, (enlarged(small.q, 16384), *pools, table, *small[4:])


def decode_traffic(
    kv_lens: list[int], *, sms: int = 132, page_size: int = 16, kv_heads: int = 8
) -> tuple[float, float]:
    """Runs Hopper's decode kernel in the interpreter, and counts every byte that it reads.

    Returns them as a multiple of the live keys and values, and the busiest SM's of the mean.
    """
    seqs, dim = len(kv_lens), 128
    q = np.zeros((seqs, 4 * kv_heads, dim), jnp.bfloat16)
    pages = np.zeros((2, kv_heads, page_size, dim), jnp.bfloat16)
    table = np.zeros((seqs, max(kv_lens) // page_size + 1), np.int32)
    arrays: Any = q, pages, pages, table, np.array(kv_lens), np.arange(seqs + 1)
    with interpret_gpu(timeout=900) as recording, assume_arch("sm_90a", sms=sms):
        ja.paged_attention(*arrays, max_q_len=1, backend="mosaic")
    [launch] = recording.launches
    by_sm = (launch.copied_bytes + launch.loaded_bytes).sum(axis=1)
    live = sum(kv_lens) * kv_heads * 2 * dim * pages.itemsize
    return float(by_sm.sum() / live), float(by_sm.max() / by_sm.mean())


def _row(group: str, name: str, value: float, unit: str) -> dict[str, Any]:
    return {"group": f"offline {group}", "name": name, "value": value, "unit": unit}


def _main_loop(head_dim: int, page_size: int) -> list[dict[str, Any]]:
    kernel = compile_kernels("h100", head_dim=head_dim, page_size=page_size, seqs=1)["prefill"]
    name = f"head size {head_dim}, pages of {page_size}"
    return [
        _row(f"Hopper prefill, {kind} 64 x 128 tile", name, loop.total(), "instructions")
        for kind, loop in zip(("unmasked", "masked"), kernel.loops, strict=True)
    ]


def _resources(gpu: str) -> list[dict[str, Any]]:
    rows = []
    for size in 64, 128, 256:
        for phase, kernel in compile_kernels(gpu, head_dim=size).items():
            name = f"{GPUS[gpu].arch} {phase} {size}"
            rows.append(_row("spills", name, kernel.spill_bytes, "bytes"))
            rows.append(_row("shared memory", name, kernel.smem_bytes / 1024, "KiB"))
    return rows


def _traffic(name: str) -> list[dict[str, Any]]:
    fetched, busiest = decode_traffic(DECODE_BATCHES[name])
    return [
        _row("decode, bytes read", name, fetched, "x live KV"),
        _row("decode, busiest SM", name, busiest, "x mean"),
    ]


CASES: dict[str, Callable[[], list[dict[str, Any]]]] = {
    **{
        f"main loop {size} page {page}": functools.partial(_main_loop, size, page)
        for size, page in ((128, 16), (128, 64), (64, 16))
    },
    **{f"resources {gpu}": functools.partial(_resources, gpu) for gpu in GPUS},
    **{f"decode traffic {name}": functools.partial(_traffic, name) for name in DECODE_BATCHES},
}

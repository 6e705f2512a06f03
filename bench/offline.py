"""What can be measured of the GPU kernels with no GPU: machine code and bytes. None is a timing."""

import dataclasses
import functools
import heapq
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxattn as ja
from bench import backward, blackwell, launches, recurrent
from bench.rows import dsa_traffic, widening
from jaxattn.testing import GPUS, KernelReport, compile_for, conformance, interpret_gpu
from jaxattn.testing.timing import Call
from pallas_kernels import assume_arch, schedule
from pallas_kernels.config import Tuning
from pallas_kernels.sight import Visibility
from pallas_kernels.target import H100
from pallas_kernels.tuning import override_tuning, tuned

DECODE_BATCHES = {
    "64 x 4k": [4096] * 64,
    "1 x 128k": [131072],
    "128k among 63 short": [131072, *range(100, 1045, 15)],
}


def compile_kernels(gpu: str, *features: str, **options: Any) -> dict[str, KernelReport]:
    """The kernels of one `large_call`: "prefill", "decode" and "merge"."""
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

    return compile_for(gpu, together, *shapes, compiler_options=backward.HASTY).kernels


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
    kv_lens: list[int],
    *,
    sms: int = 132,
    page_size: int = 16,
    kv_heads: int = 8,
    kv_dtype: str | None = None,
    arch: str = "sm_90a",
) -> tuple[float, float]:
    """Runs the decode and merge in the interpreter, and counts every byte that they read.

    Returns them as a multiple of the live keys and values, and the busiest SM's of the mean.
    """
    seqs, dim = len(kv_lens), 128
    q = np.zeros((seqs, 4 * kv_heads, dim), jnp.bfloat16)
    shape = 32, kv_heads, page_size, dim  # A step's pages differ, or a gather would count once.
    pages = ja.Quantized.zeros(shape, kv_dtype) if kv_dtype else np.zeros(shape, jnp.bfloat16)
    table = np.resize(np.arange(32, dtype=np.int32), (seqs, max(kv_lens) // page_size + 1))
    arrays: Any = q, pages, pages, table, np.array(kv_lens), np.arange(seqs + 1)
    with interpret_gpu(arch, timeout=900) as recording, assume_arch(arch, sms=sms):
        ja.paged_attention(*arrays, max_q_len=1, backend="mosaic")
    by_sm, merged = ((x.copied_bytes + x.loaded_bytes).sum(axis=1) for x in recording.launches)
    pool = sum(x.nbytes for x in jax.tree.leaves(pages) if x.ndim == 4)
    live = 2 * pool * sum(kv_lens) / (32 * page_size)
    return float((by_sm.sum() + merged.sum()) / live), float(by_sm.max() / by_sm.mean())


def prefill_balance(new: int, cached: int) -> tuple[float, float]:
    """An H100's prefill of one sequence at Llama-3-8B's shapes, in multiples of an even share.

    Returns the steps of the longest block, and of the busiest SM if each takes the next block.
    """
    from pallas_kernels import attention

    sizes = {"kv_heads": 8, "group": 4, "head_dim": 128, "v_dim": 128, "page_size": 16}
    rule, dtype = Visibility(True), jnp.dtype(jnp.bfloat16)
    config = tuned(target=H100, split=False, **sizes, max_q_len=new, dtype=dtype, visibility=rule)
    spans = schedule.Spans(*jnp.array([[0], [0], [new], [cached + new]], jnp.int32))
    plan = jax.jit(lambda spans: attention.plan(config, spans, rule, tokens=new))(spans)
    runs, busy = schedule.Runs(*np.asarray(plan.runs).T), [0] * H100.sms
    steps = (runs.stop - runs.skip)[runs.segments > 0].tolist()
    for each in steps:
        heapq.heapreplace(busy, busy[0] + each)
    share = sum(steps) / H100.sms
    return max(steps) / share, max(busy) / share


def _row(group: str, name: str, value: float, unit: str) -> dict[str, Any]:
    return {"group": f"offline {group}", "name": name, "value": value, "unit": unit}


def _main_loop(head_dim: int, page_size: int) -> list[dict[str, Any]]:
    kernel = compile_kernels("h100", head_dim=head_dim, page_size=page_size, seqs=1)["prefill"]
    name = f"head size {head_dim}, pages of {page_size}"
    return [
        _row(f"Hopper prefill, {kind} 64 x 128 tile", name, loop.total(), "instructions")
        for kind, loop in zip(("unmasked", "masked"), kernel.loops, strict=True)
    ]


def _tensor_loops(head_dim: int) -> list[dict[str, Any]]:
    kernels, name = compile_kernels("b200", head_dim=head_dim), f"head size {head_dim}"
    prefill, decode = (blackwell.step_loops(kernels[phase]) for phase in ("prefill", "decode"))
    tile = "Blackwell prefill, unmasked 128 x 128 tile"
    return [
        _row(f"{tile}, {role}", name, prefill.per_tile(loop), "instructions")
        for role, loop in prefill._asdict().items()
    ] + [
        _row(f"Blackwell decode, a step, {role}", name, loop.cycles, "scheduled cycles")
        for role, loop in decode._asdict().items()
    ]


def _resources(gpu: str) -> list[dict[str, Any]]:
    rows = []
    for size in 64, 128, 256:
        for phase, kernel in compile_kernels(gpu, head_dim=size).items():
            name = f"{GPUS[gpu].arch} {phase} {size}"
            rows.append(_row("spills", name, kernel.spill_bytes, "bytes"))
            rows.append(_row("shared memory", name, kernel.smem_bytes / 1024, "KiB"))
    return rows


def _traffic(name: str, gpu: str) -> list[dict[str, Any]]:
    fetched, busiest = decode_traffic(DECODE_BATCHES[name], sms=GPUS[gpu].sms, arch=GPUS[gpu].arch)
    name = f"{gpu}, {name}"
    return [
        _row("decode, bytes read", name, fetched, "x live KV"),
        _row("decode, busiest SM", name, busiest, "x mean"),
    ]


def _nvfp4_traffic() -> list[dict[str, Any]]:
    fetched, _ = decode_traffic([4096] * 16, kv_dtype="float4_e2m1fn")
    return [_row("decode, bytes read", "16 x 4k, NVFP4", fetched, "x live KV")]


def _widening(feature: str) -> list[dict[str, Any]]:
    decode = compile_kernels("h100", feature, seqs=32, max_q_len=1)["decode"]
    return [_row("decode, widening 8 values", feature, widening(decode), "instructions")]


def _dsa_traffic(heads: int) -> list[dict[str, Any]]:
    return [
        _row(f"DSA decode of 2 x 32k, {name}", f"{heads} heads", value, "")
        for name, value in dsa_traffic(2, 32768, heads).items()
    ]


def _layer(name: str) -> list[dict[str, Any]]:
    cost = launches.layer_cost(launches.STEPS[name])
    return [
        _row("layer, launches", name, cost.launches, "launches"),
        _row("layer, written", name, cost.written / 1e6, "MB"),
        _row("layer, host waits", name, cost.waits, "waits"),
    ]


def _recurrent_layer(name: str) -> list[dict[str, Any]]:
    step = recurrent.STEPS[name]
    cost = recurrent.layer_cost(step)
    rows = [
        _row("recurrent layer, launches", name, cost.launches, "launches"),
        _row("recurrent layer, written", name, cost.written / 1e6, "MB"),
        _row("recurrent layer, host waits", name, cost.waits, "waits"),
    ]
    if "decode" in name:
        rows.append(_row("recurrent decode, bytes read", name, recurrent.traffic(step), "x least"))
    return rows


def _backward(gpu: str, head_dim: int) -> list[dict[str, Any]]:
    kernels = backward.compile_kernels(gpu, {"head_dim": head_dim})
    name = f"{GPUS[gpu].arch}, head size {head_dim}"
    return [
        _row(f"backward 64 x 64 tile, towards {side}", name, count, "instructions")
        for side, count in zip(("q", "k and v"), backward.per_tile(kernels), strict=True)
    ]


def _backward_memory(backend: str) -> list[dict[str, Any]]:
    rows, attend = [], backward.packed(backend)
    for kv_heads in 8, 32:
        temporaries = backward.compile_both(
            "h100", attend, tokens=32768, kv_heads=kv_heads
        ).temp_bytes
        name, ratio = f"{backend}, {kv_heads} KV heads", temporaries / (32768 * 32 * 128 * 2)
        rows.append(_row("both passes over 32k tokens, temporaries", name, ratio, "x bytes of q"))
    return rows


def soft_cap_loops(own: bool) -> dict[str, int]:
    """Hopper's main loops with a cap of 50, built in or as a `CustomScore`, by kernel."""
    cap = ja.CustomScore(lambda score, *_: 50 * jnp.tanh(score / 50))
    options: Any = {"bias": cap} if own else {"soft_cap": 50.0}
    call = functools.partial(ja.paged_attention, backend="mosaic", **options), large_call(seqs=1)[1]
    kernels = (
        *compile_calls("h100", [call]),
        *backward.compile_kernels("h100", {"options": options}),
    )
    return {k.name: backward.shortest_loop(k).total() for k in kernels if k.loops}


def _soft_cap(name: str) -> list[dict[str, Any]]:
    loops = soft_cap_loops(own=name == "CustomScore").items()
    return [_row(f"soft cap, {kernel}", name, count, "instructions") for kernel, count in loops]


def _step(name: str) -> list[dict[str, Any]]:
    from bench.model_launches import step_cost  # Loads Flax, which the rest does without.

    cost, graphs = step_cost(unroll=name == "unrolled")
    rows = [_row("Llama-3-8B decode step, graphs", name, graphs, "CUDA graphs")]
    if name == "unrolled":  # A loop's body would count once.
        rows.append(_row("Llama-3-8B decode step, launches", name, cost.launches, "launches"))
        rows.append(_row("Llama-3-8B decode step, host waits", name, cost.waits, "waits"))
    return rows


def _balance(new: int) -> list[dict[str, Any]]:
    name, (longest, busiest) = f"{new} new after 32k", prefill_balance(new, 32768)
    return [
        _row("prefill, longest block", name, longest, "x even share"),
        _row("prefill, busiest SM", name, busiest, "x even share"),
    ]


CASES: dict[str, Callable[[], list[dict[str, Any]]]] = {
    **{
        f"main loop {size} page {page}": functools.partial(_main_loop, size, page)
        for size, page in ((128, 16), (128, 64), (64, 16))
    },
    **{f"Blackwell loops {n}": functools.partial(_tensor_loops, n) for n in blackwell.TOKAMAX},
    **{f"layer {name}": functools.partial(_layer, name) for name in launches.STEPS},
    **{f"recurrent {name}": functools.partial(_recurrent_layer, name) for name in recurrent.STEPS},
    **{f"step {name}": functools.partial(_step, name) for name in ("unrolled", "scanned")},
    **{f"backward {gpu} {n}": functools.partial(_backward, gpu, n) for gpu, n in backward.TOKAMAX},
    **{f"backward memory {n}": functools.partial(_backward_memory, n) for n in ("mosaic", "xla")},
    **{
        f"soft cap {name}": functools.partial(_soft_cap, name)
        for name in ("built in", "CustomScore")
    },
    **{f"prefill balance {new}": functools.partial(_balance, new) for new in (32, 64, 256)},
    **{f"resources {gpu}": functools.partial(_resources, gpu) for gpu in GPUS},
    **{
        f"decode traffic {gpu} {name}": functools.partial(_traffic, name, gpu)
        for gpu in ("h100", "b200")
        for name in DECODE_BATCHES
    },
    "decode traffic NVFP4": _nvfp4_traffic,
    **{f"DSA traffic {heads}": functools.partial(_dsa_traffic, heads) for heads in (64, 128)},
    **{f"widening {name}": functools.partial(_widening, name) for name in ("fp8", "nvfp4")},
}

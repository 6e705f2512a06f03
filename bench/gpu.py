"""The GPU suite: correctness, speed, other kernels and a sweep, the most valuable first."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator
from functools import partial
from typing import NamedTuple

from bench import append, features, measure, peers, recurrent, sweep, torch_peers, training
from bench.case import Case
from jaxattn.testing import conformance
from jaxattn.testing.conformance.recurrent import RecurrentCase
from jaxattn.testing.timing import Workload

_Cases = Iterator[tuple[str, Case]]


class Sizes(NamedTuple):
    long_prefill: Workload
    short_prefill: Workload
    batch_decode: Workload
    long_decode: Workload
    ragged_decode: Workload
    chat_turn: Workload
    append_decode: Workload  # Short, so that the append is not lost in the time of reading.
    append_layers: int
    copy_bytes: int
    recurrent: tuple[RecurrentCase, ...] = ()
    recurrent_layers: int = 4


FULL = Sizes(
    Workload("prefill 16k", 16384, (16384,)),
    Workload("prefill 2k", 2048, (2048,)),
    Workload("decode 64 x 4k", 1, (4096,) * 64),
    Workload("decode 1 x 128k", 1, (131072,)),
    Workload("decode 128k among 63 x 1k", 1, (1024,) * 31 + (131072,) + (1024,) * 32),
    Workload("prefill 64 after 32k", 64, (32768 + 64,)),
    Workload("decode 64 x 128", 1, (128,) * 64),
    append_layers=32,
    copy_bytes=2**30,
    recurrent=tuple(recurrent.STEPS.values()),
)


def cases(sizes: Sizes) -> dict[str, Case]:
    """A name's first word is its family: the runner puts off a family that keeps hanging."""
    prefills = [sizes.long_prefill, sizes.short_prefill]
    decodes = [sizes.batch_decode, sizes.long_decode, sizes.ragged_decode]
    every = [*prefills, *decodes, sizes.chat_turn]
    # Not the chat turn: the causal mask of JAX's other kernels starts at the first key.
    uniform = [w for w in prefills + decodes if len(set(w.kv_lens)) == 1]
    checks = _conformance(conformance.CASES, "bfloat16")
    recurrent_checks = _conformance(conformance.recurrent.CASES, "bfloat16")
    gradient_checks = _conformance(conformance.gradients.CASES, "bfloat16")
    variants = features.cases(sizes.long_prefill, sizes.batch_decode)
    sweeps = {dim: _sweeps(sizes, dim) for dim in (128, 64, 256)}
    parts: list[Iterable[tuple[str, Case]]] = [
        [("copy bandwidth", partial(measure.copy_bandwidth, sizes.copy_bytes))],
        itertools.islice(checks, 4),
        _ours("mosaic", every, 16, planning=False),
        _peer("cuDNN dense", peers.cudnn_dense, uniform),
        _ours("mosaic", every, 64, planning=False),
        _ours("mosaic", every, 16, planning=True),
        _appends([sizes.append_decode, sizes.short_prefill], sizes.append_layers),
        itertools.islice(recurrent_checks, 2),
        recurrent.cases(sizes.recurrent, sizes.recurrent_layers),
        itertools.islice(gradient_checks, 2),
        training.cases(("jaxattn", "cuDNN"), prefills),
        itertools.islice(variants, 8),
        checks,
        recurrent_checks,
        gradient_checks,
        _conformance(conformance.CASES[:2], "float16"),
        itertools.islice(sweeps[128], 20),
        _peer("cuDNN paged", peers.cudnn_paged, uniform, 16),
        _peer("Pallas Mosaic dense, float16", peers.pallas_mosaic, prefills),
        _peer("Pallas Triton dense", peers.pallas_triton, prefills),
        _peer("Pallas Triton paged", peers.pallas_triton_paged, decodes, 16),
        variants,
        _ours("xla", every, 16, planning=True),
        _peer("tokamax dense", peers.tokamax, uniform),
        training.cases(("tokamax",), prefills),
        _torch_peers(every),
        itertools.islice(sweeps[64], 16),
        itertools.islice(sweeps[256], 16),
        _peer("cuDNN paged", peers.cudnn_paged, uniform, 64),
        itertools.islice(sweeps[128], 28),
        itertools.islice(sweeps[64], 12),
        itertools.islice(sweeps[256], 12),
    ]
    return dict(itertools.chain(*parts))


def _conformance(chosen: Iterable[conformance.Case | RecurrentCase], dtype: str) -> _Cases:
    for case in chosen:
        yield f"conformance {case}, {dtype}", partial(measure.conform, case, dtype)


def _ours(backend: str, workloads: list[Workload], page_size: int, *, planning: bool) -> _Cases:
    name = f"{backend} pages of {page_size}, {'with planning' if planning else 'planned'}"
    prepare = measure.backend(backend, planning=planning)
    calls = 1 if backend == "xla" else None  # Slow enough as it is, and slow to compile.
    for workload in workloads:
        paged = dataclasses.replace(workload, page_size=page_size)
        case = partial(measure.attention, f"jaxattn {name}", prepare, paged, calls=calls)
        yield f"{name}: {workload.name}", case


def _appends(workloads: list[Workload], layers: int) -> _Cases:
    for workload in workloads:
        yield f"append alone and in attend: {workload.name}", partial(append.case, workload, layers)


def _peer(
    name: str, prepare: measure.Prepare, workloads: list[Workload], page_size: int | None = None
) -> _Cases:
    name += f", pages of {page_size}" if page_size else ""
    for workload in workloads:
        paged = dataclasses.replace(workload, page_size=page_size or workload.page_size)
        yield f"{name}: {workload.name}", partial(measure.attention, name, prepare, paged)


def _torch_peers(workloads: list[Workload]) -> _Cases:
    for name, case in (
        ("FlashAttention-3", torch_peers.flash_attention_3),
        ("FlashInfer", torch_peers.flashinfer),
        ("FlashAttention-2", torch_peers.flash_attention_2),
    ):
        for workload in workloads:
            yield f"{name} paged: {workload.name}", partial(case, workload)


def _sweeps(sizes: Sizes, head_dim: int) -> _Cases:
    """Prefill's candidates and decode's, by turns."""
    prefill = dataclasses.replace(sizes.long_prefill, head_dim=head_dim)
    decode = dataclasses.replace(sizes.batch_decode, head_dim=head_dim)
    if head_dim > 128:  # Keeps the pool within a worker's share of memory.
        half = decode.kv_lens[::2]
        decode = dataclasses.replace(decode, name=f"decode {len(half)} x {half[0]}", kv_lens=half)
    for pair in itertools.zip_longest(sweep.cases(prefill).items(), sweep.cases(decode).items()):
        yield from filter(None, pair)


CASES = cases(FULL)

"""A table of what each backend accepts, found by asking it."""

import dataclasses
import textwrap
from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
from jax.extend.backend import get_default_device

from jaxattn._core import checks
from jaxattn._core.formats import FP4, FP8, INT8
from jaxattn._core.masks import Causal, Full
from jaxattn.backends import _registry
from jaxattn.backends._base import Problem
from jaxattn.backends._recurrence import Recurrence
from jaxattn.backends._registry import Choice
from pallas_kernels.functions import Function
from pallas_kernels.scoring import BiasKind
from pallas_kernels.target import SMEM_BYTES, Target, current_target

_USUAL = "causal bfloat16 prefill with 32 query heads, 8 KV heads, head size 128 and pages of 16"


def describe() -> str:
    """What each backend accepts on the default device, and why it refuses the rest."""
    gpu = current_target()
    table, notes = _answers({name: (name, gpu) for name in _registry.names()})
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in table]
    device = f"Device: {get_default_device().device_kind}."
    if gpu is None:
        device += " With no NVIDIA GPU, mosaic runs only inside jaxattn.testing.interpret_gpu()."
    heading = textwrap.fill(f"Each row changes one thing from {_USUAL}.", 90)
    return "\n".join([device, heading, "", *lines, "", *notes]).rstrip()


def markdown() -> str:
    """The table of the docs: the built-in backends, with `mosaic` on each architecture."""
    columns: dict[str, tuple[str, Target | None]] = {n: (n, None) for n in ("reference", "xla")}
    columns |= {arch: ("mosaic", Target(arch, sms=100)) for arch in SMEM_BYTES}
    (head, *rows), notes = _answers(columns)
    lines = ["| " + " | ".join(row) + " |" for row in (head, ["---"] * len(head), *rows)]
    heading = textwrap.fill(f"Each row changes one thing from {_USUAL}.", 100)
    return "\n".join([heading, "", *lines, "", *(f"- {note}" for note in notes)])


def _answers(columns: dict[str, tuple[str, Target | None]]) -> tuple[list[list[str]], list[str]]:
    """A table with a column for each backend and GPU, and its notes."""
    usual = Problem(
        tokens=512,
        seqs=8,
        max_q_len=512,
        heads=32,
        kv_heads=8,
        head_dim=128,
        v_dim=128,
        page_size=16,
        dtype=jnp.dtype(jnp.bfloat16),
        mask=Causal(),
    )
    reasons: dict[str, int] = {}
    table = [["", *columns]]
    problems: dict[str, Problem | Recurrence] = {
        label: dataclasses.replace(usual, **change) for label, change in _variations()
    }
    rows: list[Any] = [
        (*each, Choice.refusal) for each in (problems | dict(_recurrences())).items()
    ]
    for label, change in _backward_variations():
        rows.append(
            (f"gradients, {label}", dataclasses.replace(usual, **change), Choice.backward_refusal)
        )
    for label, problem, refusal in rows:
        table.append([label])
        for name, gpu in columns.values():
            choice, own = _registry.find(name), dataclasses.replace(problem, gpu=gpu)
            if reason := refusal(choice, own):
                answer = f"no ({reasons.setdefault(f'{name}: {reason}', len(reasons) + 1)})"
            else:
                forward = isinstance(own, Problem) and refusal is Choice.refusal
                variant = choice.backend.variant(own) if forward else None
                answer = f"yes, {variant}" if variant else "yes"
            table[-1].append(answer)
    return table, [f"({note}) {reason}" for reason, note in reasons.items()]


def _recurrences() -> Iterator[tuple[str, Recurrence]]:
    step: Any = {"tokens": 512, "seqs": 8, "max_q_len": 512, "max_rollback": 0, "most_writes": 16}
    step["dtype"] = jnp.dtype(jnp.bfloat16)
    delta = Recurrence(rule="gated_delta_rule", shape=(32, 128, 128), **step)
    yield "gated delta rule, 128 x 128", delta
    yield "gated delta rule, float32", dataclasses.replace(delta, dtype=jnp.dtype(jnp.float32))
    for k_dim in 128, 256:
        yield f"Mamba-2, {k_dim} x 64", Recurrence(rule="mamba2", shape=(64, k_dim, 64), **step)
    yield "causal convolution", Recurrence(rule="causal_conv", shape=(8192, 3), **step)


def _backward_variations() -> Iterator[tuple[str, dict[str, Any]]]:
    for size in 64, 96, 128, 256, 512:
        yield f"head size {size}", {"head_dim": size, "v_dim": size}
    yield "keys 192, values 128", {"head_dim": 192}


def _variations() -> Iterator[tuple[str, dict[str, Any]]]:
    yield "prefill", {}
    yield "decode", {"tokens": 8, "max_q_len": 1}
    for dtype in checks.FLOAT_DTYPES:
        yield str(dtype), {"dtype": dtype}
    yield "sliding window", {"mask": Causal(window=1024)}
    yield "full mask", {"mask": Full()}
    yield "chunked attention", {"mask": Causal(chunk=1024)}
    yield "image spans, cascade, chosen pages", {"mask": None}
    yield "tree mask", {"mask": None, "tree": True}
    yield "soft cap", {"soft_cap": 50.0}
    yield "sinks", {"sinks": True}
    yield "ALiBi", {"bias": BiasKind.SLOPE}
    yield "relative bias", {"bias": BiasKind.BY_DISTANCE}
    yield "bias or mask as an array", {"bias": BiasKind.DENSE}
    yield "CustomMask", {"custom_mask": Function((), lambda *place: place[3] > 0).signature}
    yield "CustomScore", {"custom_score": Function((), lambda score, *_: -score).signature}
    yield "fp8 pages", {"kv_dtype": FP8}
    yield "int8 pages", {"kv_dtype": INT8}
    yield "NVFP4 pages", {"kv_dtype": FP4}
    yield "MLA, 512 + 64", {"latent": True, "kv_heads": 1, "head_dim": 576, "v_dim": 512}
    yield "batch-invariant mode", {"batch_invariant": True}
    yield "skip-softmax", {"skip_softmax": True}
    for group in 1, 7, 128:
        yield f"GQA group of {group}", {"heads": 8 * group}
    for size in 64, 72, 80, 96, 256, 512:
        yield f"head size {size}", {"head_dim": size, "v_dim": size}
    yield "keys 192, values 128", {"head_dim": 192}
    for size in 1, 48, 256:
        yield f"pages of {size}", {"page_size": size}

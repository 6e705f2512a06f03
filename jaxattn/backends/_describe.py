"""A table of what each backend accepts, found by asking it."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
from jax.extend.backend import get_default_device

from jaxattn import _checks
from jaxattn._masks import Causal, Full
from jaxattn.backends import _registry
from jaxattn.backends._base import Problem


def describe() -> str:
    """What each backend accepts on the default device, and why it refuses the rest."""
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
    names = _registry.names()
    reasons: dict[str, int] = {}
    table = [["", *names]]
    for label, change in _variations():
        problem = dataclasses.replace(usual, **change)
        table.append([label])
        for name in names:
            if reason := _registry.refusal(_registry.get(name), problem):
                note = reasons.setdefault(f"{name}: {reason}", len(reasons) + 1)
            table[-1].append(f"no ({note})" if reason else "yes")

    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in table]
    device = f"Device: {get_default_device().device_kind}."
    if usual.gpu is None:
        device += " With no NVIDIA GPU, mosaic runs only inside jaxattn.testing.interpret_gpu()."
    return "\n".join(
        [
            device,
            "Each row changes one thing from causal bfloat16 prefill with 32 query heads, 8 KV",
            "heads, head size 128 and pages of 16.",
            "",
            *lines,
            "",
            *(f"({note}) {reason}" for reason, note in reasons.items()),
        ]
    ).rstrip()


def _variations() -> Iterator[tuple[str, dict[str, Any]]]:
    yield "prefill", {}
    yield "decode", {"tokens": 8, "max_q_len": 1}
    for dtype in _checks.FLOAT_DTYPES:
        yield str(dtype), {"dtype": dtype}
    yield "sliding window", {"mask": Causal(window=1024)}
    yield "full mask", {"mask": Full()}
    for group in 1, 7, 128:
        yield f"GQA group of {group}", {"heads": 8 * group}
    for size in 64, 72, 80, 96, 256, 512:
        yield f"head size {size}", {"head_dim": size, "v_dim": size}
    yield "keys 192, values 128", {"head_dim": 192}
    for size in 1, 48, 256:
        yield f"pages of {size}", {"page_size": size}

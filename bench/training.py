"""The GPU suite's timings of attention with no cache, forward and backward, beside others'."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

import jaxattn as ja
from bench import backward, measure, peers
from bench.case import Case, Row, Skip, turn
from jaxattn.testing import timing
from jaxattn.testing.timing import Workload

_BACKWARD_WORK = 2.5  # In forward passes: five products for two, as FlashAttention counts it.
_TOLERANCE = 0.02


def _attend(name: str) -> backward.Attend:
    if name == "cuDNN":
        return functools.partial(
            jax.nn.dot_product_attention, is_causal=True, implementation="cudnn"
        )
    if name == "tokamax":
        return functools.partial(peers.optional("tokamax").dot_product_attention, is_causal=True)
    return backward.ours("mosaic")


def cases(names: Sequence[str], workloads: Sequence[Workload]) -> Iterator[tuple[str, Case]]:
    """For causal prefills of whole sequences."""
    for workload in workloads:
        for name in names:
            yield f"training {name}: {workload.name}", functools.partial(case, name, workload)


def case(name: str, workload: Workload) -> list[Row]:
    q, k, v = peers.dense(workload, measure.fresh_inputs(workload))
    attend, arrays = _attend(name), (q, k, v, q[:, ::-1])
    calls = timing.calls_per_launch(workload)
    try:
        forward = timing.Repeated(attend, arrays[:3], calls=calls)
        both = timing.Repeated(backward.with_backward(attend), arrays, calls=calls)
    except ja.Unsupported as refusal:
        raise Skip(str(refusal)) from None
    from_xla = timing.Repeated(backward.with_backward(backward.ours("xla")), arrays)
    with turn(seconds=60):
        got, wanted = jax.tree.leaves((forward.result(), both.result())), from_xla.result()
    error = max(map(_distance, got, jax.tree.leaves((wanted[0], wanted))))

    rows = []
    for passes, repeated, work in (
        ("forward", forward, 1),
        ("both passes", both, 1 + _BACKWARD_WORK),
    ):
        with turn(quiet=True):
            took = repeated.time(measure.SECONDS)
        note = f"{took.seconds * 1e6:.0f} us"
        row = measure.time_row(f"training, {passes}, {workload.name}", name, took, error, note)
        rows.append(row | {"value": work * workload.flops / took.seconds / 1e12, "unit": "TFLOP/s"})
    return rows


def _distance(got: Any, wanted: Any) -> float:
    """By whole heads, since the first query's gradient is 0."""
    got, wanted = (np.moveaxis(np.asarray(x), 2, 0).reshape(x.shape[2], -1) for x in (got, wanted))
    return measure.distance(got, wanted, _TOLERANCE)

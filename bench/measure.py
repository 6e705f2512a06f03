"""Measurements for the GPU suite. Each checks its result before it times anything."""

import functools
import random
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxattn as ja
from bench.case import Row, Skip, turn
from jaxattn.testing import conformance, timing
from jaxattn.testing.timing import Call, Timing, Workload
from pallas_kernels.target import current_target

Prepare = Callable[[Workload, conformance.Inputs], Call]

SECONDS = 0.25  # Of one timing.
_COPY = "copy bandwidth"


def on_gpu() -> bool:
    return jax.default_backend() == "gpu"


def group_name(title: str) -> str:
    return f"gpu {title}" if on_gpu() else f"NOT A GPU TIMING (simulated on the CPU): {title}"


def need_gpu() -> None:
    if current_target() is None:
        raise Skip("it needs an NVIDIA GPU")


def fresh_inputs(workload: Workload) -> conformance.Inputs:
    """New values each time, or an output left unwritten could hold the last case's right answer."""
    need_gpu()
    return workload.inputs(seed=random.randrange(2**20))


def conform(case: conformance.Case | conformance.recurrent.RecurrentCase, dtype: str) -> list[Row]:
    def compiled_first(fn: Callable[..., Any]) -> Callable[..., Any]:
        def run(*args: Any) -> Any:
            compiled = jax.jit(fn).lower(*args).compile()
            with turn():
                return jax.block_until_ready(compiled(*args))

        return run

    need_gpu()
    try:
        error = conformance.worst(case, backend="mosaic", dtype=dtype, transform=compiled_first)
    except ja.Unsupported as refusal:
        raise Skip(str(refusal)) from None
    row = {"group": group_name("conformance of mosaic"), "name": f"{case}, {dtype}"}
    return [row | {"value": error, "unit": "of the allowed error", "on_gpu": on_gpu()}]


def copy_bandwidth(size: int) -> list[Row]:
    """Bytes read plus bytes written, by the driver's copy and by an elementwise kernel."""
    need_gpu()
    data = jax.jit(lambda: jax.random.bits(jax.random.key(0), (size // 4,), jnp.uint32))()
    rows = []
    for name, fn in ("device-to-device copy", jnp.copy), ("elementwise kernel", jnp.invert):
        repeated = timing.Repeated(fn, [data])
        with turn():
            repeated.result()
        with turn(quiet=True):
            took = repeated.time(SECONDS)
        rate = {"value": 2 * size / took.seconds / 1e9, "unit": "GB/s", "on_gpu": on_gpu()}
        rows.append({"group": group_name(_COPY), "name": name} | rate | took._asdict())
    return rows


def attention(
    name: str, prepare: Prepare, workload: Workload, *, calls: int | None = None, note: str = ""
) -> list[Row]:
    """Times a JAX function whose result is the workload's output, in any shape."""
    given = fresh_inputs(workload)
    try:
        call = prepare(workload, given)
        repeated = timing.Repeated(*call, calls=calls or timing.calls_per_launch(workload))
    except ja.Unsupported as refusal:
        raise Skip(str(refusal)) from None
    with turn():
        out = repeated.result()
    error = workload.verify(out, given)
    with turn(quiet=True):
        took = repeated.time(SECONDS)
    return [timed_row(name, workload, took, error, note)]


def backend(name: str, *, planning: bool) -> Prepare:
    return functools.partial(Workload.call if planning else Workload.planned_call, backend=name)


def timed_row(name: str, workload: Workload, took: Timing, error: float, note: str = "") -> Row:
    value, unit = workload.rate(took.seconds)
    note = _notes(took, f"{took.seconds * 1e6:.0f} us", note)
    row = {"group": group_name(workload.name), "name": name, "value": value, "unit": unit}
    row |= {"note": note, "error": error, "on_gpu": on_gpu()}
    if workload.phase == "decode":
        row["percent_of"] = group_name(_COPY)
    return row | took._asdict()


def time_row(title: str, name: str, took: Timing, error: float, note: str = "") -> Row:
    """For what has no rate: the time itself."""
    row = {"group": group_name(title), "name": name, "value": took.seconds * 1e6, "unit": "us"}
    return row | {"note": _notes(took, note), "error": error, "on_gpu": on_gpu()} | took._asdict()


def distance(ours: jax.Array, from_xla: jax.Array, tolerance: float) -> float:
    """The largest relative error of a row. Asserts that it is within `tolerance`."""
    got, want = (np.asarray(x, np.float32) for x in (ours, from_xla))
    error = float(np.max(np.linalg.norm(got - want, axis=-1) / np.linalg.norm(want, axis=-1)))
    if not error <= tolerance:
        raise AssertionError(f"A row is {error:.1%} from xla's; {tolerance:.0%} is allowed.")
    return error


def _notes(took: Timing, *notes: str) -> str:
    by_host = on_gpu() and took.host_share > 0.8
    return "; ".join(filter(None, [*notes, "may be limited by the host" * by_host]))

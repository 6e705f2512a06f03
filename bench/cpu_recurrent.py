"""Recurrent layers on the CPU: the `xla` backend, side by side with transformers' torch code."""

import dataclasses
import functools
import importlib
import importlib.util
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

import jaxattn as ja
from bench import recurrent as sizes
from bench.case import Row
from bench.race import OURS, Contestant, race, rows_of, to_torch, torch_or_none
from jaxattn.testing.conformance import recurrent
from jaxattn.testing.conformance.recurrent import RecurrentCase

_CHECKED = 100  # Tokens at the start of a prefill, which is more than a chunk.


def prefill(rule: str, dtype: str) -> list[Row]:
    """One sequence of 2,048 tokens. Ours also writes eight snapshots."""
    step = sizes.STEPS[f"{rule}, prefill 2k"]
    ours, arrays = _ours(step, dtype)
    contestants, note = {OURS: ours}, "transformers is not installed, so its row is left out"
    if (torch := torch_or_none()) and importlib.util.find_spec("transformers"):
        own = {name: to_torch(x) for name, x in arrays.items()}
        contestants["transformers, torch"] = functools.partial(_THEIRS[rule], **own)
        note = f"torch has chunks of 64 and {torch.get_num_threads()} threads"
    state, want = np.zeros(step.shape), []
    for row in range(_CHECKED):
        out, state = recurrent.one_token(arrays, row, state)
        want.append(out)
    for name, contestant in contestants.items():
        out = contestant()
        out = np.asarray(out if isinstance(out, jax.Array) else out.float(), float)
        error = np.abs(out[:_CHECKED] - want).max() / np.abs(want).max()
        if not error <= (allowed := 1e-5 if dtype == "float32" else 1e-2):
            raise AssertionError(f"{name} is off by {error:.3g}; {allowed} is allowed.")
    return rows_of(f"cpu {rule} prefill 2k, {dtype}", race(contestants, rounds=5), note)


def scaling() -> list[Row]:
    """Decode of four sequences by the gated delta rule, against more sequences and more room."""
    step = dataclasses.replace(sizes.STEPS["gated_delta_rule, decode 64"], seqs=((1, 1),) * 4)
    contestants = {
        "4 sequences": _ours(step, "float32")[0],
        "10 x the sequences": _ours(dataclasses.replace(step, seqs=step.seqs * 10), "float32")[0],
        "10 x the pool": _ours(
            dataclasses.replace(step, seqs=step.seqs + ((0, 0),) * 85), "float32"
        )[0],
    }
    for contestant in contestants.values():
        contestant()
    times = race(contestants, rounds=15)
    first = times.pop("4 sequences")
    ratios = {name: value / first for name, value in times.items()}
    return rows_of("cpu recurrent decode scaling", ratios, f"of {first:.1f} ms for 4", "x")


def _ours(step: RecurrentCase, dtype: str) -> tuple[Contestant, dict[str, np.ndarray]]:
    cache, meta = recurrent.prepared(step, 1)
    arrays = sizes.padded_inputs(step, meta, np.random.default_rng(0), dtype)
    fn = jax.jit(
        functools.partial(getattr(ja, step.rule), layer=0, backend="xla"), donate_argnums=0
    )
    on_device = jax.device_put(arrays)

    def run() -> jax.Array:
        nonlocal cache
        out, cache = fn(cache, meta, **on_device)
        return out

    return run, arrays


def _modeling(family: str) -> Any:
    return importlib.import_module(f"transformers.models.{family}.modeling_{family}")


def _delta_rule(q: Any, k: Any, v: Any, g: Any, beta: Any) -> Any:
    batch = (x[None] for x in (q, k, v, g, beta))
    return _modeling("qwen3_5").torch_chunk_gated_delta_rule(*batch, output_final_state=True)[0][0]


def _mamba2(x: Any, dt: Any, a: Any, b: Any, c: Any, d: Any) -> Any:
    scan = _modeling("mamba2").mamba2_chunk_scan
    return scan(x[None], dt[None], a, b[None], c[None], 64, d, return_final_states=True)[0][0]


_THEIRS: dict[str, Callable[..., Any]] = {"gated_delta_rule": _delta_rule, "mamba2": _mamba2}

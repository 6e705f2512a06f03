"""Recurrent layers at real models' sizes: timed on a GPU, and counted for one with none."""

import dataclasses
import functools
import math
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxattn as ja
from bench import measure, steps
from bench.case import Case, Row
from bench.launches import Cost, cost_of
from jaxattn.testing import CompileReport, compile_for, interpret_gpu
from jaxattn.testing.conformance import recurrent
from jaxattn.testing.conformance.recurrent import RecurrentCase

_SIZES: dict[str, dict[str, Any]] = {
    "gated_delta_rule": {"shape": (32, 128, 128), "groups": 16},  # Qwen3.5's.
    "mamba2": {"shape": (64, 128, 64), "groups": 1},  # Granite 4.0 H Micro's.
    "causal_conv": {"shape": (4, 8192)},  # Qwen3.5's.
}
_PHASES = {"decode 64": ((1, 1),) * 64, "prefill 2k": ((2048, 0),)}
STEPS = {
    f"{rule}, {phase}": RecurrentCase(phase, rule, seqs, padding=0, **sizes)
    for rule, sizes in _SIZES.items()
    for phase, seqs in _PHASES.items()
}


def cases(chosen: Iterable[RecurrentCase], layers: int) -> Iterator[tuple[str, Case]]:
    for step in chosen:
        yield f"recurrent {step.rule}: {step.name}", functools.partial(timed, step, layers)


def timed(step: RecurrentCase, layers: int) -> list[Row]:
    """A launch goes through `layers` layers. Their outputs and states must agree with `xla`'s."""
    measure.need_gpu()
    rng, (cache, meta) = np.random.default_rng(), recurrent.prepared(step, layers)
    sets = [padded_inputs(step, meta, rng) for _ in range(layers)]
    [(role, pool)] = cache.planes[0].items()
    assert meta.slots is not None
    written = np.asarray(meta.slots.writes)[np.asarray(meta.slots.writes) >= 0]
    results, key = {}, jax.random.key(rng.integers(2**20))
    for backend in "xla", "mosaic":
        planes = ({role: jax.random.normal(key, pool.shape, pool.dtype)},)
        cache = dataclasses.replace(cache, planes=planes)
        run = steps.InPlace(functools.partial(through, step.rule, backend), cache, (meta, sets))
        outs, cache = run.run(cache)
        states = cache.planes[0][role][written].reshape(written.size, -1)
        results[backend] = outs[-1][: tokens_of(step)].reshape(tokens_of(step), -1), states
    pairs = zip(results["mosaic"], results["xla"], strict=True)
    error = max(measure.distance(ours, theirs, 0.02) for ours, theirs in pairs)
    took, _ = run.time(cache, calls=layers)
    rate = f"{sum(least_bytes(step)) / took.seconds / 1e9:.0f} GB/s of inputs, outputs and states"
    return [measure.time_row(f"recurrent {step.name}", step.rule, took, error, rate)]


def through(rule: str, backend: str, cache: ja.KVCache, meta: Any, sets: list[Any]) -> Any:
    outs = list[Any]()
    for layer, own in enumerate(sets):
        # The barrier stands for the model's matmuls, across which XLA would fuse nothing.
        own, outs[-1:] = jax.lax.optimization_barrier((own, outs[-1:]))
        out, cache = getattr(ja, rule)(cache, meta, **own, layer=layer, backend=backend)
        outs.append(out)
    return outs, cache


def padded_inputs(
    step: RecurrentCase,
    meta: ja.AttentionMetadata,
    rng: np.random.Generator,
    dtype: Any = "bfloat16",
) -> dict[str, np.ndarray]:
    return recurrent.inputs(step, rng, meta.padded_tokens, jnp.dtype(dtype))


def tokens_of(step: RecurrentCase) -> int:
    return sum(new for new, _ in step.seqs)


def least_bytes(step: RecurrentCase) -> tuple[int, int]:
    """Those to read and those to write, in bfloat16 with one float32 state for each sequence."""
    make = functools.partial(recurrent.inputs, step, np.random.default_rng(0), dtype=jnp.bfloat16)
    one, two = (sum(x.nbytes for x in make(tokens).values()) for tokens in (1, 2))
    conv, tokens = step.rule == "causal_conv", tokens_of(step)
    states = 4 * len(step.seqs) * math.prod((step.shape[0] - conv, *step.shape[1:]))
    output = 2 * (step.shape[1] if conv else step.shape[0] * step.shape[2])
    return one + (tokens - 1) * (two - one) + states, tokens * output + states


def traffic(step: RecurrentCase, seqs: int = 4) -> float:
    """The bytes that a decode of its first sequences reads in the interpreter, over the least."""
    step = dataclasses.replace(step, seqs=step.seqs[:seqs])
    cache, meta = recurrent.prepared(step, 1)
    sets = [padded_inputs(step, meta, np.random.default_rng(0))]
    with interpret_gpu() as recording:
        jax.block_until_ready(through(step.rule, "mosaic", cache, meta, sets))
    [launch] = recording.launches
    return float((launch.copied_bytes + launch.loaded_bytes).sum() / least_bytes(step)[0])


def compile_layers(
    step: RecurrentCase, layers: int, gpu: str, backend: str = "mosaic", dtype: Any = "bfloat16"
) -> CompileReport:
    small = dataclasses.replace(step, shape=(1,) * len(step.shape))
    cache, meta = recurrent.prepared(small, layers)
    role = "conv" if step.rule == "causal_conv" else "state"
    layer = ja.RecurrentSpec(**{role: step.shape}, dtype=step.state_dtype)
    spec = dataclasses.replace(cache.spec, layers=[layer] * layers, max_snapshots=256)
    sets = [padded_inputs(step, meta, np.random.default_rng(0), dtype)] * layers
    arrays = jax.eval_shape(lambda: ja.KVCache.create(spec)), dataclasses.replace(meta, spec=spec)
    run = functools.partial(through, step.rule, backend)
    return compile_for(gpu, run, *arrays, sets, donate_argnums=0)


def layer_cost(step: RecurrentCase, gpu: str = "h100", backend: str = "mosaic") -> Cost:
    """As in `bench.launches`, but `written` includes the layer's output."""
    few, many = (cost_of(compile_layers(step, n, gpu, backend)) for n in (2, 4))
    each = Cost(*((b - a) / 2 for a, b in zip(few, many, strict=True)))
    return each._replace(launches=math.ceil(each.launches))

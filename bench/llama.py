"""Times a whole decode step of a model with random weights."""

import functools
from typing import Any

import jax
import numpy as np
from flax import nnx

from bench import measure, peers, steps
from bench.case import Row, Skip
from jaxattn.models import Decoder, DecoderConfig
from jaxattn.nn import Rope
from jaxattn.testing.timing import Workload

LLAMA_3_8B = DecoderConfig(
    vocab_size=128256,
    features=4096,
    mlp_features=14336,
    layers=32,
    heads=32,
    kv_heads=8,
    head_dim=128,
    max_positions=8192,
    rope=Rope(500_000),
    norm_eps=1e-5,
)

_TOLERANCE = 0.1
_SPARE_BYTES = 4 * 2**30  # For the earlier tokens' keys and values, and temporaries.


def decode_step(title: str, config: DecoderConfig, workload: Workload) -> list[Row]:
    """From tokens to greedy tokens, with the layers unrolled and in a loop."""
    measure.need_gpu()

    def build(unroll: bool | None = None) -> Decoder:
        return Decoder(config, dtype=workload.dtype, unroll=unroll, rngs=nnx.Rngs(0))

    def step(unroll: bool, backend: str, cache: Any, meta: Any, weights: Any, tokens: Any) -> Any:
        model = jax.tree.unflatten(
            jax.tree.structure(jax.eval_shape(lambda: build(unroll))), weights
        )
        logits, cache = model(tokens, cache, meta, rows=meta.last_rows, backend=backend)
        return (logits, logits.argmax(axis=-1)), cache

    shapes = jax.tree.leaves(jax.eval_shape(build))
    _need_memory(
        sum(x.size * x.dtype.itemsize for x in shapes)
        + steps.spec_for(workload, config.layers).nbytes
    )
    weights = jax.tree.leaves(jax.jit(build)())
    _, k, v = map(np.asarray, peers.dense(workload, measure.fresh_inputs(workload)))
    cache, meta = steps.prepare(workload, config.layers, k, v)
    tokens = meta.pad(np.random.default_rng(0).integers(config.vocab_size, size=workload.tokens))

    def compiled(unroll: bool, backend: str) -> steps.InPlace:
        fn = functools.partial(step, unroll, backend)
        return steps.InPlace(fn, cache, (meta, weights, tokens))

    (want, _), cache = compiled(False, "xla").run(cache)
    found = []
    for name, unroll in ("unrolled", True), ("scanned", False):
        ours = compiled(unroll, "mosaic")
        (got, _), cache = ours.run(cache)
        error = measure.distance(got[: workload.tokens], want[: workload.tokens], _TOLERANCE)
        took, cache = ours.time(cache)
        rate = f"{workload.tokens / took.seconds:.0f} tokens/s"
        found.append(measure.time_row(f"{title}, {workload.name}", name, took, error, rate))
    return found


def _need_memory(nbytes: int) -> None:
    limit = (jax.devices()[0].memory_stats() or {}).get("bytes_limit")
    if limit is not None and limit < (needed := nbytes + _SPARE_BYTES):
        raise Skip(f"it needs {needed / 1e9:.0f} GB on the GPU, and may use {limit / 1e9:.0f}")

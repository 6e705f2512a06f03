"""The engine's whole decode step on a GPU, counted in XLA's output. None is a timing."""

import dataclasses
import re
from typing import Any

import jax
import numpy as np
from flax import nnx

import jaxattn as ja
from bench.launches import Cost, cost_of
from bench.llama import LLAMA_3_8B
from jaxattn._support.compiling import NO_REMATERIALIZATION
from jaxattn.engine import Model
from jaxattn.engine._runner import Runner, pack
from jaxattn.engine._step import Step
from jaxattn.models import Decoder
from jaxattn.testing import compile_for


def step_cost(*, unroll: bool) -> tuple[Cost, int]:
    """Of 64 sequences through Llama-3-8B on an H100, with the number of CUDA graphs launched."""
    tiny = ja.CacheSpec(LLAMA_3_8B.layer_specs, max_seq_len=8192, max_seqs=64, max_tokens=16)
    spec = dataclasses.replace(tiny, max_tokens=2**18)
    _, meta = ja.CacheManager(tiny).prepare(ja.KVCache.create(tiny), {}, pad_to=64)
    inputs = pack(Step(meta, {}, []), 64, slots=False), np.zeros((2, 64), np.int32)

    def step(model: Decoder, *arguments: Any) -> Any:
        runner = Runner(Model.of(model), None, {}, None)
        return runner.jitted(runner.weights, *arguments, None)

    model, cache = jax.eval_shape(
        lambda: (
            Decoder(LLAMA_3_8B, dtype=spec.dtype, unroll=unroll, rngs=nnx.Rngs(0)),
            ja.KVCache.create(spec),
        )
    )
    arguments = model, cache, dataclasses.replace(meta, spec=spec), *inputs
    report = compile_for(
        "h100", step, *arguments, donate_argnums=1, compiler_options=NO_REMATERIALIZATION
    )
    graphs = re.findall(r"^( *)\d+: kCommandBuffer", report.thunks, re.MULTILINE)
    return cost_of(report), sum(LLAMA_3_8B.layers if in_loop else 1 for in_loop in graphs)

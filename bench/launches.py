"""What one layer of `attend` adds to a step on a GPU, counted in XLA's output. None is a timing."""

import dataclasses
import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

import jaxattn as ja
from jaxattn.testing import CompileReport, compile_for

_LLAMA = ja.LayerSpec(8, 128, heads=32)  # Llama-3-8B's.
_DEEPSEEK = ja.LayerSpec(1, 576, v_dim=512, latent=True, heads=128)
_NO_WORK = {"parameter", "constant", "bitcast", "tuple", "get-tuple-element", "opt-barrier"}
_NO_WORK |= {"while", "conditional", "call", "after-all", "add-dependency"}
_RESULT = re.compile(r"^ +(?:ROOT )?%\S+ = (\(.*?\)|\S+) ([a-z-]+)\((.*)$", re.MULTILINE)


class Step(NamedTuple):
    """Over up to 64 sequences of up to 32k tokens."""

    tokens: int
    prefill: bool
    layer: ja.LayerSpec = _LLAMA
    kv_dtype: str | None = None
    sparse: Any = None


STEPS = {
    "decode": Step(64, prefill=False),
    "decode, fp8": Step(64, prefill=False, kv_dtype="float8_e4m3fn"),
    "decode, RocketKV": Step(64, prefill=False, sparse=ja.sparse.RocketConfig()),
    "decode, MLA": Step(64, prefill=False, layer=_DEEPSEEK),
    "decode, NVFP4": Step(64, prefill=False, kv_dtype="float4_e2m1fn"),
    "decode, DSA": Step(64, prefill=False, layer=_DEEPSEEK, sparse=ja.sparse.DSAConfig()),
    "mixed": Step(2048, prefill=True),
    "mixed, MLA": Step(2048, prefill=True, layer=_DEEPSEEK),
    "mixed, DSA": Step(2048, prefill=True, layer=_DEEPSEEK, sparse=ja.sparse.DSAConfig()),
}


class Cost(NamedTuple):
    launches: float  # Kernels and copies. A loop's body and each branch count once.
    written: float  # Bytes, less the layer's output and what is updated in place.
    waits: float  # Loops and branches outside the CUDA graphs, for each of which the host waits.


def cost_of(report: CompileReport) -> Cost:
    """Of a whole program."""
    launches = waits = 0
    graph = None  # The indentation of the command buffer that a line is in.
    for indent, kind in re.findall(r"^( *)\d+: k(\w+)", report.thunks, re.MULTILINE):
        graph = graph if graph is not None and len(indent) > graph else None
        if kind == "CommandBuffer":
            graph = len(indent)
        elif kind in ("While", "Conditional"):
            waits += graph is None
        else:
            launches += kind != "Sequential"
    if not launches:
        raise RuntimeError("This XLA does not list its thunks, so launches cannot be counted.")
    return Cost(launches, sum(_written(report.hlo)), waits)


def layer_cost(step: Step, gpu: str = "h100", backend: str = "mosaic") -> Cost:
    """Half the difference between four layers and two, which leaves out what they share.

    XLA may fuse the shared part differently in the two, so half a launch is rounded up.
    """
    few, many = (cost_of(compile_layers(step, n, gpu, backend)) for n in (2, 4))
    each = Cost(*((b - a) / 2 for a, b in zip(few, many, strict=True)))
    output = step.tokens * (step.layer.heads or 0) * (step.layer.v_dim or step.layer.head_dim) * 2
    return each._replace(launches=math.ceil(each.launches), written=each.written - output)


def compile_layers(step: Step, layers: int, gpu: str, backend: str) -> CompileReport:
    layer, options = step.layer, {"kv_dtype": step.kv_dtype, "sparse": step.sparse}
    tiny = ja.CacheSpec([layer] * layers, max_seq_len=2**15, max_seqs=64, max_tokens=16, **options)
    spec, manager = dataclasses.replace(tiny, max_tokens=2**17), ja.CacheManager(tiny)
    meta = manager.prepare(ja.KVCache.create(tiny), {}, pad_to=step.tokens, prefill=step.prefill)[1]
    q, k = (
        jax.ShapeDtypeStruct((step.tokens, heads, layer.head_dim), jnp.bfloat16)
        for heads in (layer.heads, layer.kv_heads)
    )

    def run(cache: ja.KVCache, meta: ja.AttentionMetadata, inputs: list[Any]) -> Any:
        meta, outs = ja.plan(cache, meta, heads=q.shape[1], backend=backend), list[Any]()
        for index, own in enumerate(inputs):
            # The barrier stands for the model's matmuls, across which XLA would fuse nothing.
            own, outs[-1:] = jax.lax.optimization_barrier((own, outs[-1:]))
            options = {"layer": index, "backend": backend, "sparse_inputs": own[3]}
            out, cache = ja.attend(cache, meta, *own[:3], **options)
            outs.append(out)
        return outs, cache

    cache = jax.eval_shape(lambda: ja.KVCache.create(spec))
    inputs = [(q, k, None if layer.latent else k, _index_inputs(step))] * layers
    return compile_for(
        gpu, run, cache, dataclasses.replace(meta, spec=spec), inputs, donate_argnums=0
    )


def _index_inputs(step: Step) -> dict[str, jax.ShapeDtypeStruct] | None:
    if not isinstance(step.sparse, ja.sparse.DSAConfig):
        return None
    shapes = {"index_q": (64, 128), "index_k": (128,), "index_weights": (64,)}
    return {
        name: jax.ShapeDtypeStruct((step.tokens, *shape), jnp.bfloat16)
        for name, shape in shapes.items()
    }


def _written(hlo: str) -> Iterator[int]:
    """The size of each new array."""
    bodies = dict(re.findall(r"^(?:ENTRY )?%(\S+) [^\n]*\{\n(.*?)^\}", hlo, re.M | re.DOTALL))
    inner = set(re.findall(r"(?:calls|to_apply)=%([\w.-]+)", hlo))
    for name in bodies.keys() - inner:
        for types, opcode, rest in _RESULT.findall(bodies[name]):
            fused = re.search(r"calls=%([\w.-]+)", rest)
            if opcode in _NO_WORK or (fused and re.search(r"ROOT .* scatter\(", bodies[fused[1]])):
                continue
            aliased = re.findall(r"\{(\d*)\}: \(\d+, \{\}\)", rest.partition("backend_config")[0])
            for index, (bits, shape) in enumerate(re.findall(r"[a-z]+(\d*)\w*\[([\d,]*)\]", types)):
                if str(index) not in aliased and "" not in aliased:
                    yield math.prod(map(int, re.findall(r"\d+", shape))) * int(bits or 8) // 8

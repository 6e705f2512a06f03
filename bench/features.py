"""The features and the sparse paths on a GPU: the time of each, once it agrees with `xla`."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxattn as ja
from bench import measure
from bench.case import Case, Row, Skip, turn
from jaxattn.testing import timing
from jaxattn.testing.conformance import Inputs
from jaxattn.testing.timing import Workload

Variant = Callable[[Inputs], tuple[Inputs, dict[str, Any]]]  # New inputs, and options.

_TOLERANCE = 0.02


def cases(prefill: Workload, decode: Workload) -> Iterator[tuple[str, Case]]:
    streaming = ja.sparse.from_dict({"algorithm": "streaming", "window_size": 1024}).lower()
    latent = dataclasses.replace(decode, name=f"{decode.name}, MLA", kv_heads=1, head_dim=576)
    variants: list[tuple[str, Workload, Variant]] = [
        ("plain", decode, _with()),
        ("fp8", decode, functools.partial(_in_8_bits, jnp.float8_e4m3fn)),
        ("sparse, a quarter of the pages", decode, _chosen_pages),
        ("128 heads", dataclasses.replace(latent, heads=4 * decode.heads), _latent),
        ("plain", prefill, _with()),
        ("sparse, skip-softmax", prefill, _one_heavy_key),
        ("sparse, half of the keys", latent, _chosen_keys),
        ("sparse, streaming", decode, _with(sparse=streaming)),
        ("cascade", decode, _shared_prefix),
        ("int8", decode, functools.partial(_in_8_bits, jnp.int8)),
        ("NVFP4", decode, _in_4_bits),
        ("NVFP4", prefill, _in_4_bits),
        ("fp8", prefill, functools.partial(_in_8_bits, jnp.float8_e4m3fn)),
        ("batch-invariant", decode, _with(batch_invariant=True)),
        ("soft cap", prefill, _with(soft_cap=50.0)),
    ]
    length = decode.kv_lens[0]
    rocket = ja.sparse.RocketConfig(prompt_budget=length, topk=length // 64)
    dsa = ja.sparse.DSAConfig(index_topk=length // 2)
    for name, workload, variant in variants:
        yield f"feature {name}: {workload.name}", functools.partial(_time, name, workload, variant)
    for workload, config in (decode, rocket), (latent, dsa):
        name = f"sparse, {config.algorithm} with its selection"
        yield f"feature {name}: {workload.name}", functools.partial(_select, name, workload, config)


def _time(name: str, workload: Workload, variant: Variant) -> list[Row]:
    given, options = variant(measure.fresh_inputs(workload))
    attend = functools.partial(ja.paged_attention, max_q_len=workload.q_len, **options)
    return _against_xla(name, workload, attend, given)


def _select(name: str, workload: Workload, config: Any) -> list[Row]:
    """A decode step that reads a full cache, choosing its keys as it goes."""
    measure.need_gpu()
    seqs, length, dsa = len(workload.kv_lens), workload.kv_lens[0], config.algorithm == "dsa"
    kv_shape, q_shape = ((n, workload.head_dim) for n in (workload.kv_heads, workload.heads))
    layer = ja.LayerSpec(*kv_shape, v_dim=512 if dsa else None, latent=dsa)
    spec = ja.CacheSpec([layer], max_seq_len=length, max_seqs=seqs, sparse=config)
    shapes = {"q": q_shape, "k": kv_shape, "v": kv_shape}
    if dsa:
        heads, dim = config.index_n_heads, config.index_head_dim
        shapes |= {"index_q": (heads, dim), "index_k": (dim,), "index_weights": (heads,)}

    def step(cache: ja.KVCache, tokens: int) -> tuple[Any, ...]:
        cached, valid = jnp.full(seqs, length - tokens), jnp.ones((seqs, tokens), bool)
        keys = jax.random.split(jax.random.key(tokens), len(shapes))
        new = {
            role: jax.random.normal(key, (seqs, tokens, *shape), spec.dtype)
            for key, (role, shape) in zip(keys, shapes.items(), strict=True)
        }
        return ja.metadata(cache, cached, valid), *map(new.pop, "qkv"), new

    @jax.jit
    def filled() -> tuple[Any, ...]:  # The prompts' outputs are unused, and so never computed.
        cache = ja.KVCache.create(spec, batch=seqs)
        meta, q, k, v, inputs = step(cache, length)
        options: Any = {"layer": 0, "sparse_inputs": inputs, "backend": "xla"}
        _, cache = ja.attend(cache, meta, q, k, None if dsa else v, **options)
        meta, q, _, _, inputs = step(cache, 1)
        return cache, meta, q, inputs

    def attend(cache: Any, meta: Any, q: Any, inputs: Any, backend: str) -> Any:
        options: Any = {"layer": 0, "sparse_inputs": inputs, "backend": backend}
        return ja.attend(cache, meta, q, None, None, **options)[0]

    compiled = filled.lower().compile()
    with turn():
        given = jax.block_until_ready(compiled())
    return _against_xla(name, workload, attend, given)


def _against_xla(
    name: str, workload: Workload, attend: Callable[..., Any], given: Any
) -> list[Row]:
    try:
        ours = timing.Repeated(functools.partial(attend, backend="mosaic"), given)
    except ja.Unsupported as refusal:
        raise Skip(str(refusal)) from None
    theirs = timing.Repeated(functools.partial(attend, backend="xla"), given)
    with turn():
        got, want = ours.result(), theirs.result()
    error = measure.distance(got, want, _TOLERANCE)
    with turn(quiet=True):
        took = ours.time(measure.SECONDS)
    row = {"group": measure.group_name(f"features, {workload.name}"), "name": name, "unit": "us"}
    return [row | {"value": took.seconds * 1e6, "error": error, "on_gpu": measure.on_gpu()}]


def _with(**options: Any) -> Variant:
    return lambda given: (given, options)


def _in_8_bits(dtype: Any, given: Inputs) -> tuple[Inputs, dict[str, Any]]:
    @jax.jit
    def narrow(pages: jax.Array) -> ja.Quantized:
        if dtype == jnp.int8:
            values = jnp.clip(jnp.round(pages * 32), -127, 127).astype(dtype)
            return ja.Quantized(values, jnp.full((*pages.shape[:3], 1), 1 / 32, jnp.float32))
        return ja.Quantized(pages.astype(dtype), jnp.ones(pages.shape[1], jnp.float32))

    return given._replace(k_pages=narrow(given.k_pages), v_pages=narrow(given.v_pages)), {}


def _in_4_bits(given: Inputs) -> tuple[Inputs, dict[str, Any]]:
    @jax.jit
    def narrow(pages: jax.Array) -> ja.Quantized:
        count, heads, size, dim = pages.shape
        empty = ja.Quantized.zeros((1, heads, size, dim), jnp.float4_e2m1fn)
        rows = empty.encode(pages.swapaxes(1, 2).reshape(-1, heads, dim))
        return jax.tree.map(
            lambda x: x.reshape(count, size, heads, -1).swapaxes(1, 2) if x.ndim > 1 else x, rows
        )

    return given._replace(k_pages=narrow(given.k_pages), v_pages=narrow(given.v_pages)), {}


def _latent(given: Inputs) -> tuple[Inputs, dict[str, Any]]:
    return given._replace(v_pages=None), {"v_dim": 512}


def _shared_prefix(given: Inputs) -> tuple[Inputs, dict[str, Any]]:
    table = np.array(given.page_table)
    table[:, :-1] = table[0, :-1]
    return given._replace(page_table=jnp.asarray(table)), {"cascade": True}


def _chosen_pages(given: Inputs) -> tuple[Inputs, dict[str, Any]]:
    seqs, width = given.page_table.shape
    every = np.tile(np.arange(width), (seqs, given.k_pages.shape[1], 1))
    columns = np.random.default_rng(0).permuted(every, axis=2)[..., : width // 4]
    return given, {"sparse": ja.sparse.ChosenPages(jnp.asarray(columns))}


def _chosen_keys(given: Inputs) -> tuple[Inputs, dict[str, Any]]:
    every = np.tile(np.arange(int(given.kv_lens[0])), (len(given.q), 1))
    indices = np.random.default_rng(0).permuted(every, axis=1)[:, ::2]
    given, options = _latent(given)
    return given, options | {"sparse": ja.sparse.ChosenKeys(jnp.asarray(indices))}


def _one_heavy_key(given: Inputs) -> tuple[Inputs, dict[str, Any]]:
    """The best case: key 0 outweighs all the others, so every later block is skipped."""
    k_pages = given.k_pages.at[..., 0].set(0).at[given.page_table[:, 0], :, 0, 0].set(20)
    params = ja.sparse.from_dict({"algorithm": "skip_softmax", "threshold_scale_factor": 1.0})
    return given._replace(q=given.q.at[..., 0].set(20), k_pages=k_pages), {"sparse": params.lower()}

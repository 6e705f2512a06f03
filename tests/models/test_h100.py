"""The engine's step, sampling included, of a four-layer SmolLM2 on an H100 with a 12 GB cache."""

import dataclasses
import functools
import json
import re

import jax
import jax.numpy as jnp
import pytest
from flax import nnx

import jaxattn as ja
from jaxattn import engine, testing
from jaxattn.engine._runner import Runner
from jaxattn.models import Checkpoint, Decoder
from tests.engine.toy import step_inputs
from tests.models.checkpoints import SMOL
from tests.support import MATRIX, needs_compiler

pytestmark = needs_compiler

STEPS = {"prefill": {0: 300, 1: 1, 2: 70}, "decode": {0: 1, 1: 1, 2: 1}}


@functools.cache
def setting():
    config = dataclasses.replace(Checkpoint(SMOL).config, layers=4)
    return config, ja.CacheSpec(layers=config.layer_specs, max_seq_len=8192, max_tokens=4_000_000)


def compile_step(counts, *, scan_layers, spoil=None):
    config, spec = setting()
    model = nnx.eval_shape(
        lambda: Decoder(config, dtype=spec.dtype, scan_layers=scan_layers, rngs=nnx.Rngs(0))
    )
    cache = jax.eval_shape(lambda: ja.KVCache.create(spec))
    # `prepare` touches only the page tables, so the pages need not exist.
    tables = jax.tree.map(lambda x: jnp.zeros(x.shape if x.ndim < 4 else (), x.dtype), cache)
    manager = ja.CacheManager(spec)
    for index in counts:
        manager.add(index, [0])
    _, meta = manager.prepare(tables, counts)

    def step(model, cache, meta, inputs):
        runner = Runner(engine.Model.of(model), None, {}, None)
        result = runner.jitted(runner.weights, cache, meta, *inputs)
        return result if spoil is None else (result, spoil(result[1]))

    inputs = step_inputs(meta)
    return testing.compile_for("h100", step, model, cache, meta, inputs, donate_argnums=1)


def copies_pages(report):
    """Whether the step has room for one layer's keys, or returns the pages in new buffers."""
    config, spec = setting()
    one_layer_of_keys = spec.nbytes // config.layers // 2
    return report.temp_bytes >= one_layer_of_keys or report.alias_bytes < spec.nbytes


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "phase", [pytest.param(x, marks=() if x == "decode" else MATRIX) for x in STEPS]
)
@pytest.mark.parametrize(
    "scan_layers",
    [pytest.param(False, marks=pytest.mark.matrix), True],
    ids=["a list", "stacked"],
)
def test_the_step_is_one_graph_and_copies_no_pages(phase, scan_layers):
    report = compile_step(STEPS[phase], scan_layers=scan_layers)
    assert report.kernels and "mosaic_gpu" in report.hlo
    assert re.findall(r"^\d+: (\w+)", report.thunks, re.MULTILINE) == ["kCommandBuffer"]
    assert "kWhile" not in report.thunks
    assert not copies_pages(report)


@pytest.mark.exhaustive
def test_the_check_sees_a_copy_of_one_layer():
    config, _ = setting()

    def spoil(cache):
        keys = max(jax.tree.leaves(cache), key=lambda leaf: leaf.size)
        return jax.lax.optimization_barrier(keys[: len(keys) // config.layers]).max()

    assert copies_pages(compile_step(STEPS["decode"], scan_layers=True, spoil=spoil))


GEMMA4 = {
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "num_kv_shared_layers": 2,
    "num_key_value_heads": 2,
}


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        pytest.param("gemma4_text", GEMMA4, marks=MATRIX),
        ("qwen3_5_text", {}),
        ("deepseek_v32", {}),
        pytest.param("gpt_oss", {"num_local_experts": 32}, marks=MATRIX),
    ],
)
def test_a_newer_familys_decode_is_one_graph_of_kernels(tmp_path, family, settings):
    """Four layers at the family's own sizes. `mosaic` refuses whatever has no kernel."""
    settings = settings | {"model_type": family, "num_hidden_layers": 4, "vocab_size": 512}
    (tmp_path / "config.json").write_text(json.dumps(settings))
    model = Checkpoint(tmp_path).abstract_model(dtype="bfloat16")
    layers, sparse = model.config.layer_specs, model.config.sparse
    spec = ja.CacheSpec(layers, max_seq_len=8192, max_tokens=1_000_000, sparse=sparse)
    cache = jax.eval_shape(lambda: ja.KVCache.create(spec))
    tables = jax.tree.map(lambda x: jnp.zeros(x.shape if x.ndim < 3 else (), x.dtype), cache)
    _, meta = ja.CacheManager(spec).prepare(tables, {}, pad_to=4)

    def step(model, cache, meta):
        return model(meta.positions, cache, meta, backend="mosaic")

    report = testing.compile_for("h100", step, model, cache, meta, donate_argnums=1)
    assert re.findall(r"^\d+: (\w+)", report.thunks, re.MULTILINE) == ["kCommandBuffer"]
    assert not re.search("kWhile|kConditional", report.thunks)
    # DSA has large pieces to merge. A copy of each layer's `kv_b_proj` would add 34 MB.
    assert report.temp_bytes < 2**23 + 2**25 * bool(sparse)
    assert report.alias_bytes >= spec.nbytes

"""However the layers are run, the results are the same. What a GPU is given runs here too."""

import functools
import types

import jax
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxattn as ja
from jaxattn import engine
from jaxattn.models import T5, Adapters, Checkpoint, T5Config
from tests.models.checkpoints import write_tiny
from tests.models.stepping import spec_for
from tests.models.test_adapters import write_adapter
from tests.support import EXHAUSTIVE, MATRIX, mesh_of


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return Checkpoint(write_tiny(tmp_path_factory.mktemp("tiny")))


@pytest.fixture
def trace_for(monkeypatch):
    """Makes the models take a platform's paths. Attention and the compiler stay as they are."""

    def choose(platform):
        device = types.SimpleNamespace(platform=platform)
        for module in "models._fold", "nn._attention":
            monkeypatch.setattr(f"jaxattn.{module}.get_default_device", lambda: device)

    return choose


def logits(model, tokens, slots=None):
    cache = ja.KVCache.create(spec_for(model.config.layer_specs), batch=len(tokens))
    meta = ja.metadata(cache, np.zeros(len(tokens), np.int32), np.ones(tokens.shape, bool))
    return model(tokens, cache, meta, adapter_slots=slots, backend="reference")[0]


@pytest.mark.parametrize(
    ("platform", "unroll", "loops"),
    [("cpu", None, True), ("gpu", None, False), ("cpu", True, False), ("gpu", False, True)],
)
def test_only_a_gpu_unrolls_by_default(checkpoint, trace_for, platform, unroll, loops):
    trace_for(platform)
    model = checkpoint.load_model(unroll=unroll)
    traced = jax.make_jaxpr(lambda model: logits(model, np.int32([[1, 2]])))(model)
    assert any(step.primitive.name == "scan" for step in traced.eqns) == loops


def test_bad_options_are_refused(checkpoint):
    with pytest.raises(ValueError, match="pass scan_layers=True"):
        checkpoint.load_model(scan_layers=False, unroll=False)
    with pytest.raises(TypeError, match="True, False or None; got 2"):
        checkpoint.load_model(unroll=2)


@pytest.mark.strict
@pytest.mark.parametrize(
    ("unroll", "shape"),
    [
        (True, (1, 1)),
        pytest.param(True, (2, 3), marks=EXHAUSTIVE),
        pytest.param(False, (2, 3), marks=EXHAUSTIVE),
        pytest.param(False, (1, 1), marks=MATRIX),
    ],
)
def test_a_gpus_paths_give_the_logits_of_a_scan(checkpoint, trace_for, tmp_path, unroll, shape):
    tokens = np.arange(np.prod(shape), dtype=np.int32).reshape(shape)

    def run(platform, unroll):
        trace_for(platform)
        model = checkpoint.load_model(unroll=unroll)
        adapters = Adapters(model, slots=2, max_rank=2, modules=["v_proj"])
        adapters.load("x", write_adapter(tmp_path))
        step = jax.jit(functools.partial(logits, tokens=tokens))
        return [step(model, slots=np.full_like(tokens, slot)) for slot in (-1, 0)]

    plain, adapted = run("cpu", False)
    assert not np.allclose(plain, adapted, atol=0.1)
    np.testing.assert_allclose(run("gpu", unroll), [plain, adapted], atol=5e-5)


@pytest.mark.exhaustive
def test_an_unrolled_engine_takes_adapters_and_new_weights(checkpoint, trace_for, tmp_path):
    def run(platform):
        trace_for(platform)
        model, compiled, found = checkpoint.load_model(), [], []
        adapters = Adapters.holding(model, {"x": write_adapter(tmp_path)})
        spec = spec_for(model.config.layer_specs, max_step_tokens=1)
        options = {"backend": "reference", "on_compile": compiled.append}
        served = engine.Engine(model, spec, adapters=adapters, **options)
        for _ in range(2):
            for adapter in None, "x":
                sampling = engine.Sampling(max_new_tokens=4)
                [request] = served.generate([[3, 4, 5]], sampling, adapter=adapter)
                found.append(request.samples[0].logprobs)
            kernel = model.layers.self_attn.k_proj.kernel
            kernel[...] = kernel[...][::-1]  # The two layers change places.
            served.set_weights(model)
        assert len(compiled) == 1
        return np.array(found)

    scanned = run("cpu")
    assert len(np.unique(scanned.sum(axis=1).round(2))) == 4
    np.testing.assert_allclose(run("gpu"), scanned, atol=5e-5)


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_unrolled_weights_may_be_split_by_a_mesh(checkpoint, trace_for, kind):
    mesh, tokens = mesh_of((2,), ("model",), (kind,)), np.int32([[1, 2, 3]])
    want = jax.jit(lambda model: logits(model, tokens))(checkpoint.load_model(unroll=False))
    trace_for("gpu")
    model = jax.device_put(checkpoint.load_model(), NamedSharding(mesh, P()))
    if kind == AxisType.Auto:  # With Explicit axes, the projections would have to name theirs.
        kernel = model.layers.mlp.down_proj.kernel
        kernel.set_value(jax.device_put(kernel[...], NamedSharding(mesh, P(None, "model"))))
    with jax.set_mesh(mesh):
        got = jax.jit(lambda model: logits(model, tokens))(model)
    np.testing.assert_allclose(got, want, atol=5e-5)


@pytest.mark.exhaustive
def test_t5_unrolled_gives_the_logits_of_a_scan():
    widths = {"vocab_size": 16, "features": 16, "mlp_features": 24, "heads": 2, "head_dim": 8}
    config = T5Config(**widths, encoder_layers=2, decoder_layers=2)
    sizes = {"page_size": 4, "max_seq_len": 8, "max_encoder_len": 8, "dtype": "float32"}
    spec, tokens = ja.CacheSpec(config.layer_specs, **sizes), np.int32([[5, 6, 7]])

    def run(unroll):
        model = T5(config, unroll=unroll, rngs=nnx.Rngs(0))
        cache = ja.KVCache.create(spec, batch=1)
        encoder = ja.encoder_metadata(cache, tokens > 0)
        cache = model.encode(tokens, cache, encoder, backend="reference")
        meta = ja.metadata(cache, [0], tokens > 0, encoder_lens=encoder.encoder_lens)
        return model(tokens, cache, meta, backend="reference")[0]

    traced = {unroll: jax.jit(run, static_argnums=0).trace(unroll) for unroll in (False, True)}
    loops = [sum(x.primitive.name == "scan" for x in each.jaxpr.eqns) for each in traced.values()]
    assert loops == [3, 0]
    np.testing.assert_allclose(*(each.lower().compile()() for each in traced.values()), atol=5e-5)

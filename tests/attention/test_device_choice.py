"""The backend follows the device that a call runs on, whichever is the default.

With no card, the GPU is one that XLA can lower for but not run on.
"""

import contextlib
import functools
import os
import re
import traceback
import warnings

import jax
import numpy as np
import pytest
from jax.sharding import AxisType

import jaxattn as ja
from jaxattn._ops.dispatch import Dispatch
from jaxattn.backends import _choice
from jaxattn.testing import GPUS, conformance
from jaxattn.testing._topology import target_devices
from pallas_kernels import Target, target
from tests.support import case, fresh_trace, needs_compiler

pytestmark = needs_compiler
CASE = case("given-scale")
A100 = Target("sm_80", GPUS["a100"].sms)


@pytest.fixture
def cpu():
    return jax.devices("cpu")[0]


@pytest.fixture
def gpus(monkeypatch):
    """Two A100s beside the CPU. Hopper would not do: it is Mosaic's guess when it sees no GPU."""
    devices, real = target_devices(GPUS["a100"], 2), target.backends()
    client = type("Client", (), {"local_devices": lambda self: devices})()
    monkeypatch.setattr(target, "backends", lambda: real | {"cuda": client})
    monkeypatch.setattr(_choice, "_warned", set())
    with fresh_trace(object()):
        yield devices


@pytest.fixture
def registered():
    class GpuOnly(ja.backends.Backend):
        def supports(self, problem):
            return None if problem.gpu else "it needs a GPU"

        def run(self, problem, *rest):
            seen.append(problem.gpu)
            return ja.backends.get("reference").run(problem, *rest)

    seen = []
    ja.backends.register("mine", GpuOnly(), auto=True)
    yield seen
    ja.backends.unregister("mine")


def lowered(where, *, backend="auto", dtype="bfloat16", transform=lambda fn: fn):
    if isinstance(where, jax.Device):
        where = jax.sharding.make_single_device_sharding(where)
    given = conformance.inputs(CASE, dtype)
    types = [jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=where) for x in given]
    return jax.jit(transform(conformance.call(CASE, backend=backend))).lower(*types).as_text()


def mapped(fn):
    return lambda q, *rest: jax.vmap(lambda q: fn(q, *rest))(jax.numpy.stack([q, -q]))


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("transform", [jax.jit, mapped])
def test_cpu_arrays_on_a_gpu_host_take_xla_with_no_warning(cpu, gpus, dtype, transform):
    given = conformance.inputs(CASE, dtype)
    arrays = jax.device_put(tuple(given), cpu)
    with jax.default_device(gpus[0]):
        result = jax.jit(transform(conformance.call(CASE, backend="auto")))(*arrays)
    first = result if transform is jax.jit else [x[0] for x in result]
    conformance.compare(first, given, **conformance.options(CASE))


def test_an_eager_step_of_a_cpu_cache_on_a_gpu_host(cpu, gpus):
    spec = ja.CacheSpec([ja.LayerSpec(1, 64)], max_seq_len=32, max_seqs=1)
    with jax.default_device(cpu):
        cache = ja.KVCache.create(spec, batch=1)
        meta = ja.metadata(cache, np.zeros(1, np.int32), np.ones((1, 3), bool))
    x = np.arange(3)[None, :, None, None] + np.zeros((1, 3, 1, 64))
    cache, meta, q, x = jax.device_put((cache, meta, *np.array([0 * x, x], "bfloat16")), cpu)
    with jax.default_device(gpus[0]):
        out, _ = ja.attend(cache, ja.plan(cache, meta, heads=1), q, x, x, layer=0)
    assert np.asarray(out)[0, :, 0, 0].tolist() == [0, 0.5, 1]


@pytest.mark.parametrize("on_mesh", [False, True])
def test_gpu_arrays_under_a_cpu_default_get_that_gpus_kernel(cpu, gpus, on_mesh, monkeypatch):
    from jax.experimental.mosaic.gpu import core

    where = gpus[0]
    if on_mesh:
        where = jax.NamedSharding(jax.sharding.Mesh(gpus, ("x",), (AxisType.Explicit,)), jax.P())

    def spy(*operands, module, **params):
        kernels.append(re.sub(r'dump_basename = "\w+"', "", str(module)))
        return lower(*operands, module=module, **params)

    kernels, lower = [], core._mosaic_gpu_lowering_rule
    monkeypatch.setattr(core, "_mosaic_gpu_lowering_rule", spy)
    for default in cpu, gpus[0]:
        with jax.default_device(default):
            assert "@mosaic_gpu" in lowered(where)
    assert [each.split()[1] for each in kernels] == ["@paged_decode", "@paged_merge"] * 2
    assert kernels[:2] == kernels[2:] and all("arch_major = 8" in each for each in kernels)


@pytest.mark.parametrize("default", ["cpu", "gpu"])
def test_falling_back_warns_where_the_call_runs_on_a_gpu(cpu, gpus, default):
    with jax.default_device(cpu if default == "cpu" else gpus[0]):
        with warnings.catch_warnings(action="error"):
            lowered(cpu, dtype="float32")
        with pytest.warns(UserWarning, match="slower 'xla'.*not float32"):
            assert "mosaic" not in lowered(gpus[0], dtype="float32")


@pytest.mark.parametrize("default", ["cpu", "gpu"])
def test_a_backend_is_asked_about_the_device_that_runs_it(cpu, gpus, registered, default):
    with jax.default_device(cpu if default == "cpu" else gpus[0]):
        lowered(gpus[0], backend="mine")
        assert registered == [A100]
        with pytest.raises(ja.Unsupported, match="'mine' cannot run this: it needs a GPU"):
            lowered(cpu, backend="mine")
        assert "mosaic" not in lowered(gpus[0])


def test_mosaic_by_name_on_a_gpu_host(cpu, gpus):
    attend = functools.partial(conformance.call, backend="mosaic")
    with jax.default_device(gpus[0]):
        with pytest.raises(ja.Unsupported, match="not an NVIDIA GPU"):
            lowered(cpu, backend="mosaic")
        with pytest.raises(ja.Unsupported, match="multiple"):  # At once, though Hopper takes it.
            jax.eval_shape(attend(case("head-80")), *conformance.inputs(case("head-80"), "float16"))


@pytest.mark.parametrize("on_mesh", [False, True])
def test_attend_reaches_the_kernel_in_nine_frames(gpus, on_mesh, monkeypatch):
    from pallas_kernels import attention

    def launch(*_):
        stack = traceback.extract_stack()
        raise LookupError([f.name for f in stack if f.filename.startswith(ours)] + ["launch"])

    ours = tuple(os.path.dirname(module.__file__) + os.sep for module in (ja, attention))
    monkeypatch.setattr(attention, "launch", launch)
    spec = ja.CacheSpec([ja.LayerSpec(2, 64)], max_seq_len=32, max_seqs=1)

    def step(x):
        cache = ja.KVCache.create(spec, batch=1, head_axis="x" if on_mesh else None)
        meta = ja.metadata(cache, np.zeros(1, np.int32), np.ones((1, 3), bool))
        return ja.attend(cache, meta, x, x, x, layer=0)

    mesh = jax.sharding.AbstractMesh((2,), ("x",), (AxisType.Auto,))
    within = jax.sharding.use_abstract_mesh(mesh) if on_mesh else contextlib.nullcontext()
    with jax.default_device(gpus[0]), within, pytest.raises(LookupError) as raised:
        jax.eval_shape(step, np.zeros((1, 3, 2, 64), "bfloat16"))
    [frames] = raised.value.args
    assert frames[0] == "attend" and len(frames) <= 9, frames


@pytest.mark.parametrize("default", ["cpu", "gpu"])
@pytest.mark.exhaustive
def test_the_backward_pass_follows_its_arrays_too(gpus, cpu, default):
    def loss(q, gains):
        bias = ja.CustomScore(lambda score, seq, head, *rest: score * rest[-1][head], (gains,))
        return ja.dot_product_attention(q, q, q, bias, is_causal=True).astype("float32").sum()

    def kernels(device):
        where = jax.sharding.make_single_device_sharding(device)
        shapes = ((1, 64, 2, 64), "bfloat16"), ((2,), "float32")
        types = (jax.ShapeDtypeStruct(*each, sharding=where) for each in shapes)
        return jax.jit(jax.grad(loss, (0, 1))).lower(*types).as_text().count("@mosaic_gpu")

    with jax.default_device(cpu if default == "cpu" else gpus[0]):
        assert (kernels(cpu), kernels(gpus[0])) == (0, 4)


def test_the_other_device_costs_no_trace(gpus, monkeypatch):
    monkeypatch.setattr(Dispatch, "_start_over", lambda *_: pytest.fail("It was traced."))
    with jax.default_device(gpus[0]):
        assert "stablehlo.while" in lowered(gpus[0], backend="xla")


def test_a_recurrent_layer_follows_its_arrays_too(cpu, gpus):
    one = next(c for c in conformance.recurrent.CASES if str(c) == "mamba2/decode")
    texts = []

    def on_the_other_device(fn):
        def run(*arrays):
            where = jax.sharding.make_single_device_sharding(gpus[0])
            types = jax.tree.map(
                lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=where), arrays
            )
            texts.append(jax.jit(fn).lower(*types).as_text())
            arrays = jax.device_put(arrays, cpu)
            with jax.default_device(gpus[0]):
                return jax.jit(fn)(*arrays)

        return run

    with jax.default_device(cpu):
        conformance.recurrent.check(one, backend="auto", transform=on_the_other_device)
    assert "mosaic_gpu" in texts[0]

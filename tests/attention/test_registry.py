import dataclasses
import warnings

import jax.numpy as jnp
import pytest

import jaxattn as ja
from jaxattn.backends import _choice
from jaxattn.testing import conformance
from pallas_kernels import Target
from tests.support import case, needs_interpreter

PROBLEM = ja.backends.Problem(
    tokens=8,
    seqs=2,
    max_q_len=8,
    heads=4,
    kv_heads=2,
    head_dim=64,
    v_dim=64,
    page_size=16,
    dtype=jnp.dtype("bfloat16"),
    mask=ja.Causal(),
    gpu=Target("sm_90a", 132),
)


@dataclasses.dataclass  # Unhashable, as a user's may be.
class DecodeOnly(ja.backends.Backend):
    runs: int = 0

    def supports(self, problem):
        return None if problem.max_q_len == 1 else "it only decodes"

    def plan(self, problem, batch):
        return {"kv_lens": batch.kv_lens}

    def run(self, problem, plan, batch, *rest):
        self.runs += 1
        return ja.backends.get("reference").run(problem, (), batch._replace(**plan), *rest)


@pytest.fixture
def register():
    yield lambda backend, **options: ja.backends.register("mine", backend, **options) or backend
    ja.backends.unregister("mine")


def test_a_registered_backend_runs_by_name_or_gives_its_reason(register):
    mine = register(DecodeOnly())
    conformance.check(case("decode"), backend="mine")
    assert mine.runs == 1
    with pytest.raises(ja.Unsupported, match=r"backend='mine'.*it only decodes"):
        conformance.check(case("mixed"), backend="mine")


def test_auto_prefers_a_backend_that_asked_and_accepts(register):
    register(DecodeOnly(), auto=True)
    problem = dataclasses.replace(PROBLEM, gpu=None)
    assert ja.backends.select("auto", problem) == "xla+mine"
    assert ja.backends.select("auto", dataclasses.replace(problem, soft_cap=5.0)) == "xla"
    assert ja.backends.select("auto", dataclasses.replace(problem, max_q_len=1)) == "mine"


@needs_interpreter
def test_auto_on_a_gpu_takes_mosaic_and_warns_once_when_it_cannot(monkeypatch):
    monkeypatch.setattr(_choice, "_warned", set())
    assert ja.backends.select("auto", PROBLEM) == "mosaic"
    problem = dataclasses.replace(PROBLEM, dtype=jnp.dtype("float32"))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert [ja.backends.select("auto", problem) for _ in range(2)] == ["xla", "xla"]
    [warning] = caught
    assert "not float32" in str(warning.message)


@needs_interpreter
def test_mosaic_refuses_a_gpu_that_it_has_no_kernel_for():
    problem = dataclasses.replace(PROBLEM, gpu=Target("sm_75", 40))
    assert "none for sm_75" in ja.backends.get("mosaic").supports(problem)


def test_the_table_comes_from_the_backends_own_checks(register):
    register(DecodeOnly())
    lines = ja.backends.describe().splitlines()
    assert next(line for line in lines if line.startswith("decode")).endswith("yes")
    note = next(line for line in lines if line.startswith("prefill")).split()[-1]
    assert f"{note} mine: it only decodes" in lines


@pytest.mark.parametrize("name", ["mosaic", "xla", "reference"])
def test_a_built_in_backend_lists_todays_features_and_no_later_one(name):
    features = ja.backends.get(name).features
    assert features == ja.backends.FEATURES
    assert features is not ja.backends.FEATURES


def test_a_backend_that_breaks_the_contract_is_named(register):
    class Wrong(DecodeOnly):
        def run(self, problem, plan, batch, q, pages, scale):
            return q

    mine = register(Wrong())
    with pytest.raises(TypeError, match=r"backend='mine' must return \(out, lse\)"):
        conformance.check(case("decode"), backend="mine")
    mine.supports = lambda problem: False
    with pytest.raises(TypeError, match=r"Wrong\.supports returned False"):
        conformance.check(case("decode"), backend="mine")


def test_bad_registrations_change_nothing():
    for name in "xla", "auto":
        with pytest.raises(ValueError, match="is taken"):
            ja.backends.register(name, DecodeOnly())
    with pytest.raises(TypeError, match="must be an instance"):
        ja.backends.register("mine", DecodeOnly)
    with pytest.raises(ValueError, match="built in"):
        ja.backends.unregister("xla")
    assert ja.backends.names() == ("mosaic", "xla", "reference")

"""Each backend's step against the float64 recurrences."""

import dataclasses

import jax
import jax.numpy as jnp
import pytest

import jaxattn as ja
from jaxattn.testing.conformance import recurrent
from pallas_kernels import assume_arch
from tests.support import every_other_is_quick

pytestmark = pytest.mark.strict
every_rule = pytest.mark.parametrize("rule", ["gated_delta_rule", "mamba2", "causal_conv"])


def case_of(rule, name):
    return next(case for case in recurrent.CASES if (case.rule, case.name) == (rule, name))


@pytest.mark.parametrize("case", every_other_is_quick(recurrent.CASES), ids=str)
def test_xla(case):
    recurrent.check(case, backend="xla", dtype=jnp.float32)


@every_rule
@pytest.mark.parametrize("name", ["mixed", "drafts"])
def test_reference(rule, name):
    recurrent.check(case_of(rule, name), backend="reference", dtype=jnp.float32)


@every_rule
def test_xla_as_it_runs_on_a_gpu_in_16_bits(rule):
    with assume_arch("sm_90a"):
        recurrent.check(case_of(rule, "drafts"), backend="xla", transform=jax.jit)


class Marking(ja.backends.Backend):
    """The reference, with `edit` applied to what it is given."""

    def __init__(self, edit):
        self.edit = edit

    def supports_recurrence(self, problem):
        return None

    def recur(self, problem, batch, inputs, states):
        return ja.backends.get("reference").recur(problem, batch, *self.edit(inputs, states))

    def run(self, *_):
        raise AssertionError


@pytest.fixture
def register():
    yield ja.backends.register
    for name in {"own", "phased"} & {*ja.backends.names()}:
        ja.backends.unregister(name)


@pytest.mark.parametrize(
    "edit",
    [
        lambda x, states: (x._replace(g=x.g * 1.001), states),
        lambda x, states: (x, states._replace(reads=jnp.maximum(states.reads, 0))),
        lambda x, states: (x, states._replace(writes=jnp.roll(states.writes, -1))),
    ],
    ids=["a decay off by 0.1%", "a new sequence reads a slot", "states kept a token early"],
)
def test_the_judge_can_fail(register, edit):
    register("own", Marking(edit))
    with pytest.raises(AssertionError, match=r"off by|NaN"):
        recurrent.check(case_of("gated_delta_rule", "mixed"), backend="own", dtype=jnp.float32)


@every_rule
def test_a_backend_for_each_phase(register, rule):
    register("phased", ja.backends.PerPhase(prefill="xla", decode="reference"))
    recurrent.check(case_of(rule, "mixed"), backend="phased", dtype=jnp.float32)


def test_each_phase_gets_only_its_sequences(register):
    register("own", Marking(lambda x, states: (x._replace(v=x.v * jnp.nan), states)))
    register("phased", ja.backends.PerPhase(prefill="xla", decode="own"))
    mixed = case_of("mamba2", "mixed")
    recurrent.check(dataclasses.replace(mixed, seqs=((9, 0), (2, 4))), backend="phased")
    with pytest.raises(AssertionError, match="NaN"):
        recurrent.check(dataclasses.replace(mixed, seqs=((9, 0), (1, 4))), backend="phased")


@every_rule
def test_with_64_bit_types(rule):
    with jax.enable_x64():
        recurrent.check(case_of(rule, "drafts"), backend="xla", dtype=jnp.float32)

"""`PerPhase`, and the same division of a step by "auto"."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxattn as ja
from jaxattn.testing import conformance
from pallas_kernels import Target
from tests.attention.test_registry import PROBLEM
from tests.support import case, needs_interpreter

ON_CPU = dataclasses.replace(PROBLEM, gpu=None)


class Adds(ja.backends.Backend):
    """Attention plus a number, which shows in the output whose rows were whose."""

    features = ja.backends.get("reference").features

    def __init__(self, number=0, accepts=lambda problem: True):
        self.number, self.accepts, self.problems = number, accepts, []

    def supports(self, problem):
        return None if self.accepts(problem) else "it is the wrong phase"

    def plan(self, problem, batch):
        return batch.kv_lens

    def run(self, problem, plan, batch, *rest):
        self.problems.append(problem)
        batch = batch._replace(kv_lens=plan)
        out, lse = ja.backends.get("reference").run(problem, (), batch, *rest)
        return out + self.number, lse


def decodes(problem):
    return problem.max_q_len == 1


@pytest.fixture
def register():
    def add(name, backend, **options):
        ja.backends.register(name, backend, **options)
        return backend

    before = set(ja.backends.names())
    yield add
    for name in set(ja.backends.names()) - before:
        ja.backends.unregister(name)


def added_to_each_row(counts, *, planned=False, **options):
    """A manager's step on values of 0, so that the output is what the backends add."""
    spec = ja.CacheSpec([ja.LayerSpec(1, 8)], max_seq_len=32, max_seqs=5, dtype="float32")
    cache, manager = ja.KVCache.create(spec), ja.CacheManager(spec)
    for seq, count in enumerate(counts):
        manager.add(seq, [seq] * count)
    cache, meta = manager.prepare(cache, dict(enumerate(counts)))
    if planned:
        meta = ja.plan(cache, meta, heads=1, **options)
    x = jnp.zeros((meta.padded_tokens, 1, 8))
    return ja.attend(cache, meta, x, x, x, layer=0, **options)[0][: sum(counts), 0, 0].tolist()


@pytest.mark.parametrize("planned", [False, True])
def test_each_row_goes_to_its_phases_backend(register, planned):
    register("first", Adds(1))
    second = register("second", Adds(2, decodes))
    register("mixed", ja.backends.PerPhase(prefill="first", decode="second"))
    rows = added_to_each_row([1, 3, 0, 1, 2], planned=planned, backend="mixed")
    assert rows == [2, 1, 1, 1, 2, 1, 1]
    assert [(each.tokens, each.max_q_len) for each in second.problems] == [(5, 1)]
    assert added_to_each_row([1, 1], planned=planned, backend="mixed") == [2, 2]


def test_auto_gives_a_decode_only_backend_the_decode_rows(register):
    mine = register("mine", Adds(2, decodes), auto=True)
    for _ in range(2):
        assert added_to_each_row([3, 1, 2, 1]) == [0, 0, 0, 2, 0, 0, 2]
    assert len(mine.problems) == 1, "The second call compiled again."
    assert added_to_each_row([3, 1], batch_invariant=True) == [0, 0, 0, 0]


def test_auto_gives_a_prefill_only_backend_the_others(register):
    register("mine", Adds(1, lambda problem: not decodes(problem)), auto=True)
    assert ja.backends.select("auto", ON_CPU) == "mine+xla"
    assert added_to_each_row([1, 2]) == [0, 1, 1]


def test_auto_leaves_a_step_whole_for_a_backend_that_takes_both(register):
    register("mine", Adds(), auto=True)
    assert ja.backends.select("auto", ON_CPU) == "mine"


@needs_interpreter
def test_auto_on_a_gpu_keeps_the_kernel_for_prefill(register):
    register("mine", Adds(2, decodes), auto=True)
    problem = dataclasses.replace(PROBLEM, gpu=Target("sm_90a", 132))
    assert ja.backends.select("auto", problem) == "mosaic+mine"


QUICK = {"mixed", "both+tree"}


@pytest.mark.parametrize(
    "each",
    [
        pytest.param(each, id=each.name, marks=() if each.name in QUICK else pytest.mark.exhaustive)
        for each in conformance.CASES
        if each.name.startswith("both+") or each.name == "mixed"
        if not each.batch_invariant
    ],
)
def test_a_divided_step_is_exact(register, each):
    register("mine", Adds(0, decodes))
    register("mixed", ja.backends.PerPhase(prefill="xla", decode="mine"))
    conformance.check(each, backend="mixed")


def test_decode_rows_keep_their_own_rows_of_a_bias_array(register):
    register("mixed", ja.backends.PerPhase(prefill="xla", decode="reference"))
    q, k, v, bias = np.random.default_rng(0).normal(size=(4, 3, 5, 1, 5)).astype(np.float32)
    arrays = q[:, :1], k, v, bias[:, :1].swapaxes(1, 2)
    got = ja.dot_product_attention(*arrays, backend="mixed")
    np.testing.assert_allclose(got, jax.nn.dot_product_attention(*arrays), atol=1e-5)


def test_decode_rows_keep_their_own_skip_threshold(register):
    class Shows(Adds):
        def run(self, problem, plan, batch, q, pages, scoring):
            out, lse = super().run(problem, plan, batch, q, pages, scoring)
            return out + scoring.skip_below[:, None, None], lse

    @dataclasses.dataclass(frozen=True)
    class ByLength(ja.sparse.Params):
        skips = True

        def attend(self, call):
            return call.dense(skip_below=-call.batch.kv_lens.astype(jnp.float32))

    register("mine", Shows(0, decodes), auto=True)
    pages, table = jnp.zeros((1, 1, 16, 8)), np.zeros((3, 1), np.int32)
    arrays = jnp.zeros((4, 1, 8)), pages, pages, table, [5, 7, 9], [0, 2, 3, 4]
    assert ja.paged_attention(*arrays, sparse=ByLength())[:, 0, 0].tolist() == [0, 0, -7, -9]


def test_refusals_name_the_phase(register):
    register("mine", Adds(0, decodes))
    register("mixed", ja.backends.PerPhase(prefill="mine", decode="xla"))
    with pytest.raises(ja.Unsupported, match="prefill backend, 'mine', refuses: it is the wrong"):
        conformance.check(case("mixed"), backend="mixed")
    assert ja.backends.select("mixed", dataclasses.replace(ON_CPU, max_q_len=1)) == "mixed"
    with pytest.raises(ja.Unsupported, match="batch_invariant"):
        ja.backends.select("mixed", dataclasses.replace(ON_CPU, max_q_len=1, batch_invariant=True))


def test_bad_names_are_refused_at_once():
    with pytest.raises(ValueError, match="Did you mean 'mosaic'"):
        ja.backends.PerPhase(prefill="xla", decode="mosiac")
    with pytest.raises(ValueError, match="'auto' divides a step by itself"):
        ja.backends.PerPhase(prefill="auto", decode="xla")
    with pytest.raises(TypeError, match="must be a name"):
        ja.backends.PerPhase(prefill="xla", decode=Adds())

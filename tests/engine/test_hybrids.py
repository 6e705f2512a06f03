"""The engine with recurrent layers, whose state no page holds, and with other new kinds."""

import dataclasses
import functools

import jax
import numpy as np
import pytest
from jax.sharding import AxisType

import jaxattn as ja
from jaxattn import engine
from jaxattn.models import Checkpoint
from tests.models.families import logits_of, save
from tests.models.oracle import load
from tests.support import MATRIX, mesh_of

TEXT = np.random.default_rng(0).integers(3, 256, 200).tolist()
NEW = engine.Sampling(max_new_tokens=9)
SIZES = {"page_size": 4, "max_seq_len": 64, "max_seqs": 3, "max_step_tokens": 16}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Ours and transformers'."""

    @functools.cache
    def both(family="lfm2", **changes):
        folder = save(tmp_path_factory.mktemp(family), family, **changes)
        return Checkpoint(folder).load_model(), load(folder)

    return both


def spec_of(model, **options):
    options = SIZES | {"dtype": "float32", "snapshot_tokens": 8} | options
    return ja.CacheSpec(model.config.layer_specs, **options)


def assert_right(oracle, requests):
    for request in requests:
        for sample in request.samples:
            logits = logits_of(oracle, request.prompt + sample.tokens[:-1])[
                len(request.prompt) - 1 :
            ]
            expected = np.asarray(jax.nn.log_softmax(logits))[range(len(logits)), sample.tokens]
            np.testing.assert_allclose(sample.logprobs, expected, atol=1e-4)


@pytest.mark.parametrize(
    ("family", "host_bytes"),
    [
        pytest.param("lfm2", 2**20, marks=MATRIX),
        ("qwen3_5_text", 0),
        ("granitemoehybrid", 2**20),
    ],
)
@pytest.mark.exhaustive
def test_a_warm_engine_in_a_byte_budget_compiles_nothing(models, family, host_bytes, caplog):
    model, oracle = models(family)
    budget = spec_of(model, max_tokens=64, max_snapshots=4).nbytes
    spec = spec_of(model, max_bytes=budget, max_snapshots=4)
    served = engine.Engine(model, spec, host_bytes=host_bytes)
    served.warm_up(persistent=False)
    prompts = [TEXT[:21], TEXT[:19] + TEXT[50:53], TEXT[60:61], TEXT[70:93], TEXT[:35]]
    with jax.log_compiles():
        sampling = engine.Sampling(max_new_tokens=20, temperature=1.0, seed=0, n=2)
        requests = served.generate(prompts, sampling)
    assert "Compiling" not in caplog.text
    assert served.stats().preemptions and requests[1].reused_tokens == 16
    assert all(pool.used == 0 for pool in served.stats().pools)
    assert_right(oracle, requests)


@pytest.fixture(scope="module")
def served(models):
    model, _ = models()
    return engine.Engine(model, spec_of(model, snapshot_tokens=32))


@pytest.mark.parametrize("stops", [False, True])
def test_a_chats_next_turn_resumes_where_the_last_ended(models, served, stops):
    prompt = TEXT[100:110]
    [trial] = served.generate([prompt], NEW, salt=f"trial {stops}")
    last = max(i for i, token in enumerate(trial.tokens[:-1]) if token not in trial.tokens[:i])
    sampling = dataclasses.replace(NEW, stop_tokens=[trial.tokens[last]] * stops)
    [first] = served.generate([prompt], sampling, salt=str(stops))
    said = prompt + first.tokens
    [second] = served.generate([said + TEXT[:3]], NEW, salt=str(stops))
    assert second.reused_tokens >= len(said) - 1
    assert_right(models()[1], [first, second])


@pytest.mark.parametrize(("shared", "reused", "steps"), [(9, 0, 1), (33, 32, 3)])
def test_a_prompt_waits_for_another_only_if_they_share_a_snapshot(served, shared, reused, steps):
    prompts = TEXT[: shared + 1], TEXT[:shared] + TEXT[-5:]
    first, second = (served.add(prompt, NEW, salt=str(shared)) for prompt in prompts)
    for _ in range(steps):
        served.step()
    assert (first.reused_tokens, second.reused_tokens) == (0, reused)
    while served.busy:
        served.step()


@pytest.mark.exhaustive
def test_a_model_with_no_attention(models):
    model, oracle = models("granitemoehybrid", layer_types=None)
    spec = engine.size_cache(
        model.config, [TEXT[:30]] * 2, NEW, dtype="float32", max_cache_tokens=48
    )
    assert_right(oracle, engine.Engine(model, spec).generate([TEXT[:30], TEXT[5:25]], NEW))


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("family", "kind"),
    [
        ("granitemoehybrid", AxisType.Explicit),
        pytest.param("qwen3_5_text", AxisType.Auto, marks=MATRIX),
        pytest.param("gemma4_text", AxisType.Auto, marks=MATRIX),
        pytest.param("deepseek_v32", AxisType.Explicit, marks=MATRIX),
    ],
)
def test_a_mesh_may_split_the_cache(models, family, kind):
    (model, oracle), mesh = models(family), mesh_of((2,), ("model",), (kind,))
    create = functools.partial(ja.KVCache.create, mesh=mesh, head_axis="model")
    served = engine.Engine(model, spec_of(model, sparse=model.config.sparse), new_cache=create)
    assert_right(oracle, served.generate([TEXT[:29]], NEW))


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", ["qwen3_5_text", pytest.param("gemma4_text", marks=MATRIX)])
def test_rocket_changes_nothing_until_it_has_something_to_drop(models, family):
    model, oracle = models(family)
    sparse = ja.sparse.RocketConfig(prompt_budget=24, window_size=4, kernel_size=3, page_size=2)
    served = engine.Engine(model, spec_of(model, sparse=sparse))
    short, long = served.generate([TEXT[:20], TEXT[30:70]], NEW)
    assert_right(oracle, [short])
    with pytest.raises(AssertionError, match="Not equal"):
        assert_right(oracle, [long])

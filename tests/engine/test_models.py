"""The engine with a tiny `Decoder`: adapters, sizing, and the compilation cache."""

import jax
import numpy as np
import pytest
from jax.experimental.compilation_cache import compilation_cache
from safetensors.numpy import load_file

import jaxattn as ja
from jaxattn import engine
from jaxattn.engine._runner import Runner
from jaxattn.models import Adapters, Checkpoint
from tests.engine import toy
from tests.models.checkpoints import tiny_tensors, write_tiny
from tests.models.test_adapters import write_adapter

PROMPT = list(range(20))
NEW = engine.Sampling(max_new_tokens=8)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return Checkpoint(write_tiny(tmp_path_factory.mktemp("tiny")))


def size(checkpoint, prompts=(PROMPT,) * 3, sampling=NEW, **options):
    return engine.size_cache(checkpoint.config, prompts, sampling, dtype="float32", **options)


def one_step(checkpoint):
    spec = size(checkpoint)
    cache, meta = ja.CacheManager(spec).prepare(ja.KVCache.create(spec), {}, pad_to=4, prefill=True)
    return cache, meta, np.zeros(4, np.int32)


def merged(adapter, folder):
    """The tiny model with an adapter added into its weights."""
    tensors, lora = tiny_tensors(), load_file(adapter / "adapter_model.safetensors")
    for name in (name for name in lora if "lora_A" in name):
        target = name.removeprefix("base_model.model.").replace("lora_A.", "")
        tensors[target] += lora[name.replace("lora_A", "lora_B")] @ lora[name]
    folder.mkdir()
    return Checkpoint(write_tiny(folder, tensors)).load_model()


def test_each_request_has_its_adapter(checkpoint, tmp_path, caplog):
    model, x, y = checkpoint.load_model(), tmp_path / "x", tmp_path / "y"
    adapters = Adapters(model, slots=2, max_rank=2, modules=["v_proj"])
    spec = size(checkpoint, max_step_tokens=4)
    served = engine.Engine(model, spec, adapters=adapters, backend="reference")
    served.warm_up(persistent=False)
    for seed, folder in enumerate([x, y]):
        adapters.load(folder.name, write_adapter(folder, seed, lora_alpha=2))
    others = [merged(folder, folder / "merged") for folder in (x, y)]

    with jax.log_compiles():
        requests = [served.add(PROMPT, NEW, adapter=name) for name in ("x", "y", None)]
        served.step()
        for change in lambda: adapters.load("x", y), lambda: adapters.unload("x"):
            with pytest.raises(ValueError, match="'x' is in use by 1 request"):
                change()
        mixed = [[token.id for token in served.stream(request)] for request in requests]
        adapters.load("x", y)
        assert served.generate([PROMPT], NEW, adapter="x")[0].tokens == mixed[1]
        for other, tokens in zip(others, mixed, strict=False):
            served.set_weights(other)
            assert served.generate([PROMPT], NEW)[0].tokens == tokens
    assert len(set(map(tuple, mixed))) == 3 and not caplog.records
    with pytest.raises(ValueError, match="No adapter is loaded as 'z'"):
        served.add(PROMPT, adapter="z")
    with pytest.raises(ValueError, match="another model"):
        engine.Engine(others[0], spec, adapters=adapters)


@pytest.mark.parametrize(
    ("prompts", "options", "message"),
    [
        ([], {}, "prompts is empty"),
        ([[1], []], {}, "prompt 2 has no tokens"),
        ([[256]], {}, "token id 256"),
        ([[1] * 129], {}, "129 tokens, past the limit of 128"),
        ([[1] * 122], {}, "lower max_new_tokens to 7"),
        ([[1]], {"max_cache_tokens": 15}, "Raise it to 16"),
        ([[1], [1] * 41], {"max_cache_tokens": 47}, "too small for prompt 2 .* Raise it to 48"),
    ],
)
def test_prompts_that_cannot_run_are_refused(checkpoint, prompts, options, message):
    with pytest.raises(ValueError, match=message):
        size(checkpoint, prompts, **options)


def test_the_step_donates_the_cache_and_rounds_nothing_to_tf32(checkpoint):
    runner = Runner(engine.Model.of(checkpoint.load_model(), backend="xla"), None, {}, None)
    cache, meta, _ = one_step(checkpoint)
    lowered = runner.jitted.lower(runner.weights, cache, meta, *toy.step_inputs(meta))
    assert all(leaf.donated for leaf in jax.tree.leaves(lowered.args_info[0][1]))
    products = [line for line in lowered.as_text().splitlines() if "dot_general" in line]
    assert products
    assert [line for line in products if "[HIGHEST, HIGHEST]" not in line] == []


def test_tokens_must_be_padded(checkpoint):
    cache, meta, tokens = one_step(checkpoint)
    with pytest.raises(ValueError, match="Pad the tokens"):
        checkpoint.load_model()(tokens[:3], cache, meta, backend="xla")


def test_warm_up_reports_progress_and_fills_the_compilation_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    settings = {"jax_compilation_cache_dir": None, "jax_persistent_cache_min_compile_time_secs": 0}
    before = {name: getattr(jax.config, name) for name in settings}
    served, reports = toy.serve(toy.spec(max_step_tokens=1)), []
    try:
        compilation_cache.reset_cache()
        for name, value in settings.items():
            jax.config.update(name, value)
        served.warm_up(lambda *report: reports.append(report))
        jax.config.update("jax_compilation_cache_dir", str(tmp_path / "mine"))
        assert engine.use_compilation_cache() == str(tmp_path / "mine")
    finally:
        for name, value in before.items():
            jax.config.update(name, value)
        compilation_cache.reset_cache()
    assert reports == [(0, 2, "1-token decode step"), (1, 2, "page copies")]
    assert list((tmp_path / "jaxattn").glob("jit_step-*"))

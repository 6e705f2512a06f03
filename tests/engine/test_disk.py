"""The engine's prefix cache outlives it."""

import shutil

import pytest

from jaxattn import engine
from jaxattn.engine import Sampling
from tests.engine import toy

[PROMPT], NEW = toy.prompts(33), Sampling(max_new_tokens=4)


def serve(folder, model_id="first", seed=0):
    model = engine.Model(toy.apply, toy.weights(seed), toy.VOCAB)
    return engine.Engine(model, toy.spec(), model_id=model_id, disk_path=folder, disk_bytes=2**22)


def reused(served, seed=0):
    [request] = served.generate([PROMPT], NEW)
    assert request.tokens == toy.greedy(toy.weights(seed), PROMPT, 4)
    return request.reused_tokens


def test_another_engine_finds_the_pages_of_the_same_weights_only(tmp_path):
    first = serve(tmp_path)
    first.add(PROMPT, NEW)
    toy.finish(first)
    served = serve(tmp_path)
    assert reused(served) == 32
    served.free_cache()
    assert reused(served) == 32

    served.set_weights(toy.weights(1))
    assert reused(served, 1) == 0
    served.free_cache()
    assert reused(served, 1) == 0
    served.set_weights(toy.weights(1), model_id="second")
    assert reused(served, 1) == 0
    served.free_cache()
    assert reused(served, 1) == 32
    served.set_weights(toy.weights(), model_id="first")
    assert reused(served) == 32


def test_an_engine_outlives_its_folder(tmp_path, caplog):
    served = serve(folder := tmp_path / "pages")
    shutil.rmtree(folder)
    folder.touch()
    served.free_cache()
    assert reused(served) == 0 and "not used for now" in caplog.text
    folder.unlink()
    for wanted in 0, 32:
        served.free_cache()
        assert reused(served) == wanted


def test_a_disk_tier_needs_a_name_for_the_weights(tmp_path):
    with pytest.raises(ValueError, match="model_id"):
        serve(tmp_path, None)

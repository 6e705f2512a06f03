"""The engine gives its memory back between rollouts."""

import gc
import weakref

import jax
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from jaxattn import engine
from jaxattn.engine import Sampling
from tests.engine import toy
from tests.interrupts import persistently
from tests.support import EXHAUSTIVE, mesh_of

PROMPTS, NEW = toy.prompts(3, 11), Sampling(max_new_tokens=5)
WANTED = [toy.greedy(toy.weights(), prompt, 5) for prompt in PROMPTS]


def live_bytes():
    return sum(array.nbytes for array in jax.live_arrays())


@pytest.mark.parametrize(
    "place", ["device", *(pytest.param(x, marks=EXHAUSTIVE) for x in ("anywhere", "mesh"))]
)
def test_the_memory_comes_back_and_the_next_step_compiles_nothing(place, caplog):
    weights, spec = toy.weights(), toy.spec(max_tokens=2**14, max_seqs=2)
    if place == "device":
        weights = jax.device_put(weights, jax.devices()[0])
    elif place == "mesh":
        mesh = mesh_of((2,), ("x",), (AxisType.Auto,))
        weights = jax.device_put(weights, NamedSharding(mesh, PartitionSpec()))
    served = engine.Engine(engine.Model(toy.apply, weights, toy.VOCAB), spec, host_bytes=2**20)
    if place == "mesh":
        served.warm_up(persistent=False)
    served.generate(PROMPTS, NEW)
    gc.collect()
    before, stats = live_bytes(), served.stats()
    tier = weakref.ref(
        next(iter(served._ledger.scheduler.manager._groups.transfers[0]._host.values()))
    )
    served.free_cache()
    served.free_cache()
    served.set_weights(weights)
    assert served.step() == [] and live_bytes() <= before - spec.nbytes and tier() is None
    assert served.stats().new_tokens == stats.new_tokens and not served.stats().pools[0].cached
    with jax.log_compiles():
        assert [request.tokens for request in served.generate(PROMPTS, NEW)] == WANTED
    assert "Compiling" not in caplog.text


def test_it_needs_an_idle_engine_and_is_all_or_nothing():
    served = toy.serve(toy.spec())
    request = served.add(PROMPTS[1], NEW)
    served.step()
    with pytest.raises(ValueError, match="free_cache needs an idle engine"):
        served.free_cache()
    toy.finish(served)
    assert request.tokens == WANTED[1]

    def works():
        return served.generate(PROMPTS[1:], NEW)[0].tokens

    persistently(served.free_cache, works, every=29)
    assert works() == WANTED[1]

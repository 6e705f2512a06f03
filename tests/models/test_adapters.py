"""Slots, reuse keys and bad adapters. Nothing here needs torch."""

import concurrent.futures
import functools
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from flax import nnx

import jaxattn as ja
from jaxattn.models import Adapters, Checkpoint, CheckpointError
from jaxattn.nn import LoraSlots
from tests.interrupts import Failed, persistently, state_of
from tests.models.checkpoints import write_tiny
from tests.models.stepping import spec_for
from tests.support import MATRIX

CONFIG = {"peft_type": "LORA", "r": 2, "lora_alpha": 4, "target_modules": ["v_proj"]}
TENSOR = "base_model.model.model.layers.{}.self_attn.v_proj.lora_{}.weight"
PROMPT = list(range(13))


def write_adapter(folder, seed=0, changes=None, **settings):
    rng = np.random.default_rng(seed)
    tensors = {
        TENSOR.format(layer, half): rng.normal(0, 0.3, shape).astype(np.float32)
        for layer in range(2)
        for half, shape in (("A", (2, 32)), ("B", (16, 2)))
    }
    tensors = {name: t for name, t in (tensors | (changes or {})).items() if t is not None}
    folder.mkdir(exist_ok=True)
    (folder / "adapter_config.json").write_text(json.dumps(CONFIG | settings))
    safetensors.numpy.save_file(tensors, folder / "adapter_model.safetensors")
    return folder


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return Checkpoint(write_tiny(tmp_path_factory.mktemp("tiny")))


@pytest.fixture
def model(checkpoint):
    return checkpoint.load_model()


@pytest.fixture
def adapters(model):
    return Adapters(model, slots=2, max_rank=2, modules=["v_proj"])


@jax.jit
def step(model, tokens, cache, meta, slots):
    return model(tokens, cache, meta, rows=meta.last_rows, adapter_slots=slots, backend="reference")


class Server:
    def __init__(self, model):
        spec = spec_for(model.config.layer_specs, dtype=model.dtype)
        self.model, self.cache, self.manager = model, ja.KVCache.create(spec), ja.CacheManager(spec)

    def run(self, slot=-1, key=None, *, step=step, **options):
        """How many tokens of the prompt were reused, and its last logits."""
        reused = self.manager.add("a", PROMPT, adapter=key, **options)
        cache, meta = self.manager.prepare(self.cache, {"a": len(PROMPT) - reused})
        tokens = np.resize(np.int32(PROMPT[reused:]), meta.padded_tokens)
        logits, self.cache = step(self.model, tokens, cache, meta, np.full_like(tokens, slot))
        self.manager.release("a")
        return reused, np.asarray(logits[0])


def test_a_prompt_shares_pages_only_under_one_adapter(model, adapters, tmp_path):
    x, y = (adapters.load(name, write_adapter(tmp_path, seed)) for seed, name in enumerate("xy"))
    server = Server(model)
    cold = [server.run(*x), server.run(*y), server.run(), server.run(salt=x.key)]
    assert [reused for reused, _ in cold] == [0] * 4
    assert not np.allclose(cold[0][1], cold[1][1], atol=0.1)
    reused, logits = server.run(*x)
    assert reused == 12
    np.testing.assert_allclose(logits, cold[0][1], atol=5e-5)


def test_a_replaced_adapter_equals_a_cold_run_and_compiles_nothing(
    model, adapters, tmp_path, caplog
):
    server = Server(model)
    _, plain = server.run()
    with jax.log_compiles():
        old = adapters.load("x", write_adapter(tmp_path))
        _, before = server.run(*old)
        new = adapters.load("x", write_adapter(tmp_path, seed=1))
        reused, after = server.run(*new)
        adapters.unload("x")
        _, emptied = server.run(new.slot, max_reuse=0)
        assert "Compiling" not in caplog.text
        jax.jit(lambda: 0)()
        assert "Compiling" in caplog.text
    assert (new.slot, reused) == (old.slot, 0)
    assert not np.allclose(after, before, atol=0.1)
    np.testing.assert_array_equal(after, Server(model).run(*adapters.load("y", tmp_path))[1])
    np.testing.assert_array_equal(emptied, plain)


def test_the_key_follows_the_content(adapters, tmp_path):
    key = adapters.load("x", write_adapter(tmp_path / "x")).key
    assert adapters.load("y", write_adapter(tmp_path / "y", lora_dropout=0.1)).key == key
    assert adapters.load("y", write_adapter(tmp_path / "y", lora_alpha=5)).key != key


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_configs_saved_on_windows(adapters, tmp_path, encoding):
    expected = adapters.load("x", write_adapter(tmp_path))
    text = json.dumps(CONFIG, indent=2)
    (tmp_path / "adapter_config.json").write_text(text, encoding, newline="\r\n")
    assert adapters.load("x", tmp_path) == expected


def test_slots_run_out_and_come_back(adapters, tmp_path):
    write_adapter(tmp_path)
    assert [adapters.load(name, tmp_path).slot for name in "xy"] == [0, 1]
    with pytest.raises(ValueError, match="No slot is free for 'z'"):
        adapters.load("z", tmp_path)
    adapters.unload("x")
    assert adapters.load("z", tmp_path).slot == 0
    with pytest.raises(KeyError, match=r"'x'.*\['y', 'z'\]"):
        adapters.unload("x")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"peft_type": "IA3"}, 'peft_type="IA3"'),
        ({"peft_type": None}, "peft_type=null"),
        ({"task_type": "SEQ_CLS"}, "SEQ_CLS"),
        ({"alora_invocation_tokens": [0]}, "alora_invocation_tokens"),
        ({"use_next_years_variant": True}, "use_next_years_variant=true"),
        ({"r": 1}, r"shape \(2, 32\), not \(1, 32\)"),
        ({"lora_alpha": "4"}, 'lora_alpha="4"'),
        ({"rank_pattern": {"(": 2}}, "rank_pattern.*regular expressions"),
        ({"alpha_pattern": {"v_proj": None}}, "alpha_pattern.v_proj=null"),
        ({"target_modules": [1]}, "target_modules"),
        ({"target_modules": ["v_proj", "q_proj"]}, "lacks .*q_proj"),
        ({"layers_to_transform": 0}, r"layers\.1.*outside its target_modules"),
        ({"layers_to_transform": 0, "layers_pattern": ""}, r"layers\.1.*outside its target"),
        ({"changes": {TENSOR.format(1, "B"): None}}, "lacks .*lora_B"),
        ({"changes": {TENSOR.format(2, "A"): np.ones((2, 32))}}, r"no place for .*layers\.2"),
        ({"changes": {TENSOR.format(1, "B"): np.ones((32, 2))}}, "trained on this model"),
        ({"changes": {TENSOR.format(1, "B"): np.full((16, 2), np.inf)}}, "infinite in float32"),
    ],
)
def test_a_bad_adapter_is_refused_and_changes_nothing(model, adapters, tmp_path, options, message):
    good = adapters.load("x", write_adapter(tmp_path))
    before = jax.tree.map(np.array, jax.tree.leaves(model))
    with pytest.raises(CheckpointError, match=message):
        adapters.load("x", write_adapter(tmp_path, seed=1, **options))
    assert dict(adapters) == {"x": good}
    assert all(map(np.array_equal, before, jax.tree.leaves(model)))


def test_settings_with_no_effect(adapters, tmp_path):
    plain = adapters.load("x", write_adapter(tmp_path))
    idle = {"bias": "all", "loftq_config": {"loftq_bits": 4}, "init_lora_weights": "Gaussian"}
    assert adapters.load("x", write_adapter(tmp_path, **idle)) == plain


def test_folders_that_hold_no_adapter(adapters, tmp_path):
    with pytest.raises(CheckpointError, match=r"no adapter_config\.json"):
        adapters.load("x", tmp_path)
    (write_adapter(tmp_path) / "adapter_model.safetensors").rename(tmp_path / "adapter_model.bin")
    with pytest.raises(CheckpointError, match="never loaded"):
        adapters.load("x", tmp_path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_rank": 1}, "rank 2, past max_rank=1"),
        ({"modules": ["q_proj"]}, r"adapts \['v_proj'\]"),
        ({"modules": "v_proj"}, "modules must be a list"),
        ({"slots": 0}, "slots must be"),
    ],
)
def test_slots_that_do_not_fit(model, tmp_path, options, message):
    with pytest.raises(ValueError, match=message):
        Adapters(model, **{"slots": 2, "max_rank": 2} | options).load("x", write_adapter(tmp_path))


def test_wrong_slots_in_a_call(checkpoint, model, adapters):
    with pytest.raises(ValueError, match="has no slots"):
        Server(checkpoint.load_model()).run()
    with pytest.raises(ValueError, match="slots already"):
        Adapters(model, slots=1, max_rank=1)
    for slot in (2, -2):
        assert np.isnan(Server(model).run(slot)[1]).all()
        with pytest.raises(ValueError, match=f"slot {slot}. Use 0 to 1"):
            Server(model).run(slot, step=step.__wrapped__)
    with pytest.raises(ValueError, match="a slot for each token"):
        Server(model).run(step=lambda *args: step(*args[:-1], np.int32([0])))
    with pytest.raises(TypeError, match="int32 array"):
        Server(model).run(step=lambda *args: step(*args[:-1], args[-1] > 0))


def test_memory_does_not_grow_as_slots_by_tokens_by_features():
    slots, rank, tokens, features = 32, 8, 512, 2048
    weights = jax.ShapeDtypeStruct((slots, rank, features), jnp.float32)
    x = jax.ShapeDtypeStruct((tokens, features), jnp.float32)
    update = jax.jit(lambda down, up, *args: LoraSlots(down, up)(*args))
    compiled = update.lower(weights, weights, x, np.zeros(tokens, np.int32)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes <= 2 * 4 * x.size


@pytest.mark.strict
def test_narrow_dtypes(checkpoint, tmp_path):
    model = checkpoint.load_model(dtype="float16")
    adapters = Adapters.holding(model, {"x": write_adapter(tmp_path)})
    with pytest.raises(CheckpointError, match="infinite in float16"):
        adapters.load("x", write_adapter(tmp_path / "large", lora_alpha=1e7))
    wide = checkpoint.load_model()
    Adapters.holding(wide, {"x": tmp_path})
    np.testing.assert_allclose(Server(model).run(0)[1], Server(wide).run(0)[1], atol=0.05)


def slot_of(model, slot):
    return state_of([x[:, slot] for x in jax.tree.leaves(nnx.state(model, nnx.LoRAParam))])


def test_threads_that_load_at_once_get_a_slot_each(model, tmp_path):
    adapters = Adapters(model, slots=4, max_rank=2, modules=["v_proj"])
    folders = [write_adapter(tmp_path / str(seed), seed) for seed in range(5)]
    with concurrent.futures.ThreadPoolExecutor(5) as pool:
        loads = [pool.submit(adapters.load, *each) for each in zip("abcde", folders, strict=True)]
    assert ["No slot is free" in str(load.exception()) for load in loads].count(True) == 1
    assert sorted(adapter.slot for adapter in adapters.values()) == [0, 1, 2, 3]
    for name, adapter in [*adapters.items()]:
        before = slot_of(model, adapter.slot)
        assert adapters.load(name, folders["abcde".index(name)]) == adapter
        assert slot_of(model, adapter.slot) == before


@pytest.mark.parametrize(
    ("error", "every"),
    [
        (Failed, 17),
        pytest.param(KeyboardInterrupt, 5, marks=pytest.mark.exhaustive),
        pytest.param(KeyboardInterrupt, 1, marks=MATRIX),
    ],
)
def test_a_call_that_is_interrupted_has_changed_nothing(model, tmp_path, error, every):
    def attempt(call, state, every=every):
        return persistently(call, state, error=error, every=every)

    adapters = attempt(
        lambda: Adapters(model, slots=2, max_rank=2, modules=["v_proj"]),
        lambda: (model.slot_count, slot_of(model, 0)),
    )

    def state():
        with adapters.arrays() as arrays:
            return dict(adapters), state_of([arrays, adapters._pins]), slot_of(model, 0)

    for seed in range(2):  # The second replaces the first.
        folder = write_adapter(tmp_path, seed)
        adapter = attempt(functools.partial(adapters.load, "x", folder), state)
    attempt(lambda: adapters.pin("x"), state, 1)
    attempt(lambda: adapters.unpin(adapter), state, 1)
    attempt(lambda: adapters.unload("x"), state)
    assert not adapters and slot_of(model, 0) == slot_of(model, 1)


def test_holding_that_fails_at_its_last_adapter_leaves_the_model_as_it_was(
    model, tmp_path, monkeypatch
):
    sources = {name: write_adapter(tmp_path / name, seed) for seed, name in enumerate("xy")}
    keys = iter(["the first"])
    with monkeypatch.context() as patch, pytest.raises(StopIteration):
        patch.setattr("jaxattn.models._adapters._key", lambda _: next(keys))
        Adapters.holding(model, sources)
    assert (model.slot_count, slot_of(model, 0)) == (0, [])
    assert [*Adapters.holding(model, sources)] == ["x", "y"]

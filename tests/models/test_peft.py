"""Adapters that PEFT saved give PEFT's logits, all in one batch."""

import functools

import jax
import numpy as np
import pytest

from jaxattn.models import Adapters, Checkpoint, CheckpointError
from tests.models.oracle import load, random_model, torch
from tests.models.stepping import spec_for, through_fixed_batch, through_manager

peft = pytest.importorskip("peft")

CONFIGS = {
    "everywhere": {"r": 4, "lora_alpha": 6, "target_modules": "all-linear", "use_rslora": True},
    "patterns": {
        "r": 2,
        "target_modules": ["q_proj", "v_proj", "mlp.down_proj"],
        "layers_to_transform": [0, 2],
        "layers_pattern": "layers",
        "rank_pattern": {"v_proj": 5, r"^model.layers.2.mlp.down_proj": 1},
        "alpha_pattern": {r"0\.self_attn\..*": 3, "q_proj": 1},
    },
    "regex": {
        "r": 3,
        "target_modules": r".*\.[12]\..*(k|o|gate)_proj",
        "exclude_modules": ["1.self_attn.o_proj"],
        "lora_dropout": 0.5,
    },
}
USED = ("patterns", None, "everywhere", "regex")  # by each sequence
# The last step has fewer tokens than there are slots, so each fetches its own adapter.
STEPS = ({0: 5, 1: 8, 2: 3}, {3: 8, 2: 5, 0: 3}, {1: 1, 3: 1, 0: 1, 2: 1})


def save_adapter(base, folder, **options):
    torch.manual_seed(len(options))
    model = peft.get_peft_model(load(base), peft.LoraConfig(task_type="CAUSAL_LM", **options))
    for name, parameter in model.named_parameters():
        if "lora_" in name:
            torch.nn.init.normal_(parameter, std=0.1)
    model.save_pretrained(folder, save_embedding_layers=False)
    return folder


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    random_model("qwen2").save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def case(base, tmp_path_factory):
    """The adapters' folders, and one text's logits under each of `USED`."""
    folders = {n: save_adapter(base, tmp_path_factory.mktemp(n), **c) for n, c in CONFIGS.items()}
    tokens, logits = torch.randint(100, (1, 9), dtype=torch.int32), []
    for name in USED:
        model = peft.PeftModel.from_pretrained(load(base), folders[name]) if name else load(base)
        with torch.no_grad():
            logits.append(model(tokens).logits[0].numpy())
    assert all(np.abs(logits[i] - logits[1]).max() > 0.05 for i in (0, 2, 3))
    return folders, tokens[0].numpy(), np.concatenate(logits)


def with_slots(tokens, adapters):
    slots = [adapters[name].slot if name else -1 for name in USED]
    return [np.stack([tokens, np.full_like(tokens, slot)], axis=1) for slot in slots]


def call(model, inputs, cache, meta):
    return model(inputs[..., 0], cache, meta, adapter_slots=inputs[..., 1], backend="reference")


@pytest.mark.strict
def test_a_mixed_batch_through_the_manager(base, case):
    folders, tokens, expected = case
    model = Checkpoint(base).load_model()
    adapters = Adapters(model, slots=5, max_rank=6)
    adapters.load("patterns", folders["everywhere"])  # None of it may stay in the slot.
    for name, folder in folders.items():
        adapters.load(name, folder)
    step, spec = functools.partial(jax.jit(call), model), spec_for(model.config.layer_specs)
    logits = through_manager(step, spec, with_slots(tokens, adapters), STEPS)
    np.testing.assert_allclose(logits, expected, atol=5e-5)


def test_a_fixed_batch_with_unrolled_layers(base, case):
    folders, tokens, expected = case
    model = Checkpoint(base).load_model(scan_layers=False)
    adapters = Adapters.holding(model, folders)
    assert (adapters.slots, adapters.max_rank) == (3, 5)
    step, spec = functools.partial(call, model), spec_for(model.config.layer_specs)
    logits = through_fixed_batch(step, spec, with_slots(tokens, adapters), widths=(9,))
    np.testing.assert_allclose(logits, expected, atol=5e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"use_dora": True}, "use_dora=true"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"bias": "all"}, r"no place for .*\.bias"),
        ({"lora_bias": True}, "lora_bias=true"),
        ({"init_lora_weights": "pissa"}, 'init_lora_weights="pissa"'),
        ({"trainable_token_indices": [1]}, "trainable_token_indices"),
        ({"target_modules": ["q_proj", "lm_head"]}, "no place for .*lm_head"),
        ({"target_modules": ["q_proj", "embed_tokens"]}, "no place for .*embed_tokens"),
    ],
)
def test_variants_are_refused_by_name(base, tmp_path, options, message):
    save_adapter(base, tmp_path, **{"target_modules": ["q_proj"]} | options)
    with pytest.raises(CheckpointError, match=message):
        Adapters.holding(Checkpoint(base).load_model(), {"a": tmp_path})

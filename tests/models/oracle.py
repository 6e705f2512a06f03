"""Random models of transformers. Importing this skips a test file where there is no torch."""

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

SIZES = {
    "vocab_size": 100,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}


def randomise(module):
    """Weights so large that biases, norms, sinks and caps all matter."""
    torch.manual_seed(0)
    for name, parameter in module.named_parameters():
        torch.nn.init.normal_(parameter, mean=float("norm" in name or "sinks" in name), std=0.2)
    return module


def random_model(model_type, **settings):
    config = transformers.AutoConfig.for_model(model_type, **SIZES | settings)
    return randomise(transformers.AutoModelForCausalLM.from_config(config))


def load(folder, **changes):
    """With eager attention, as the fused one has no soft cap."""
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", **changes
    )

"""How transformers saves a T5: its config.json, and the names of its tensors."""

import dataclasses
from collections.abc import Collection

from jaxattn.models._activations import HF_ACTIVATIONS
from jaxattn.models._architecture import Architecture
from jaxattn.models._settings import MAX_LAYERS, Settings
from jaxattn.models._t5 import T5, T5Config
from jaxattn.models._weights import HEAD, Layout

_DEFAULTS = {
    "vocab_size": 32128,
    "d_model": 512,
    "d_kv": 64,
    "d_ff": 2048,
    "num_layers": 6,
    "num_heads": 8,
    "eos_token_id": 1,
}
_EMBEDDINGS = "shared.weight", "encoder.embed_tokens.weight", "decoder.embed_tokens.weight"
# The first checkpoints have this table, which no version of the model reads.
_UNUSED = "decoder.block.0.layer.1.EncDecAttention.relative_attention_bias.weight"


def _parse(settings: Settings) -> T5Config:
    settings.require({"is_encoder_decoder": [True], "per_layer_config": ()})
    kinds = [f"{gate}{name}" for gate in ("", "gated-") for name in HF_ACTIVATIONS]
    settings.require({"feed_forward_proj": kinds, "dense_act_fn": [*HF_ACTIVATIONS]})
    kind = settings.read("feed_forward_proj", str, "a name", "relu")
    named = "gelu_new" if kind == "gated-gelu" else kind.removeprefix("gated-")
    tied = settings.flag("tie_word_embeddings", True)
    layers = settings.count("num_layers", most=MAX_LAYERS)
    buckets = settings.count("relative_attention_num_buckets", 32)
    max_distance = settings.count("relative_attention_max_distance", 128, most=2**16)
    if buckets < 4:
        raise settings.invalid("relative_attention_num_buckets", "at least 4")
    if max_distance <= buckets // 2:
        raise settings.invalid("relative_attention_max_distance", "more than half the buckets")
    # Where transformers has saved what it derives from the other settings, it reads that back.
    return T5Config(
        vocab_size=settings.count("vocab_size"),
        features=settings.count("d_model"),
        mlp_features=settings.count("d_ff"),
        encoder_layers=layers,
        decoder_layers=settings.count("num_decoder_layers", layers, most=MAX_LAYERS),
        heads=settings.count("num_heads"),
        head_dim=settings.count("d_kv"),
        buckets=buckets,
        max_distance=max_distance,
        activation=HF_ACTIVATIONS[settings.read("dense_act_fn", str, "a name", named)],
        gated=settings.flag("is_gated_act", kind.startswith("gated-")),
        norm_eps=settings.number("layer_norm_epsilon", 1e-6, zero=True),
        scale_outputs=settings.flag("scale_decoder_outputs", tied),
        tie_embeddings=tied,
    )


def _for_tensors(config: T5Config, names: Collection[str]) -> T5Config:
    """transformers 5 saves every T5 as tied, and uses a head of its own wherever one is stored."""
    own_head = HEAD in names and any(name in names for name in _EMBEDDINGS)
    return dataclasses.replace(config, tie_embeddings=False) if own_head else config


def _layout(model: T5) -> Layout:
    def module_name(path: tuple[str, ...]) -> str:
        if path[1:] == ("relative_attention_bias",):
            return f"{path[0]}.block.0.layer.0.SelfAttention.{path[1]}"
        if "block" not in path:
            return ".".join(path)
        tower, index, sublayer, part = path[0], "{}" if model.scan_layers else path[2], *path[-2:]
        number, module = {
            "attention": (0, "SelfAttention"),
            "cross": (1, "EncDecAttention"),
            "mlp": (2 if tower == "decoder" else 1, "DenseReluDense"),
        }[sublayer]
        name = part if part == "layer_norm" else f"{module}.{part}"
        return f"{tower}.block.{index}.layer.{number}.{name}"

    tied = (*_EMBEDDINGS, HEAD) if model.config.tie_embeddings else _EMBEDDINGS
    return Layout(module_name, tied, ignored=_UNUSED.__eq__)


T5_ARCHITECTURE = Architecture(
    ("T5ForConditionalGeneration", "T5WithLMHeadModel"),
    _DEFAULTS,
    _parse,
    T5,
    _layout,
    _for_tensors,
)

"""Where a `Decoder`'s parameters are in a Hugging Face checkpoint."""

import functools
import re

from flax import nnx

from jaxattn.models._architecture import Architecture
from jaxattn.models._config import DecoderConfig, blocks_of
from jaxattn.models._decoder import Decoder
from jaxattn.models._fold import Stacks
from jaxattn.models._weights import HEAD, Form, Layout
from jaxattn.nn import Linear

# Where a multimodal model keeps its text model, and the parts of it that are not loaded.
TEXT_MODEL = re.compile(r"(model\.)?language_model\.(model\.)?")
TOWERS = re.compile(
    r"(^|\.)(vision_tower|audio_tower|visual|multi_modal_projector|embed_vision|embed_audio)\."
)
# RoPE's frequencies, which the config determines, and heads that draft further tokens.
_UNUSED = re.compile(r"\.inv_freq$|^mtp\.")
_LAYER = re.compile(r"model\.layers\.(\d+)\.(.*)")
_NO_ADAPTERS = {"indexer", "kv_b_proj"}


def layout(model: Decoder) -> Layout:
    config = model.config

    def layers(path: tuple[str, ...]) -> list[int] | None:
        return model.layers.layers_in(int(path[2])) if path[1:2] == ("stacks",) else None

    def module_name(path: tuple[str, ...]) -> str:
        if model.scan_layers and path[:1] == ("layers",):
            path = ("layers", "{}", *path[3 if isinstance(model.layers, Stacks) else 1 :])
        return ".".join(path if path[:1] == ("lm_head",) else ("model", *path))

    return Layout(
        module_name,
        ("model.embed_tokens.weight", HEAD) if config.tie_embeddings else (),
        functools.partial(_ignored, config),
        prefix="model.",
        layers=layers,
        forms=functools.partial(_forms, config),
        standard_name=_standard_name,
    )


def projections_of(model: Decoder) -> dict[tuple[str, ...], Linear]:
    """Those that take adapters, by their names in checkpoints: one for each layer, if stacked."""
    where, found = layout(model), {}
    for steps, module in nnx.iter_graph(model.layers):
        path = ("layers", *map(str, steps))
        if isinstance(module, Linear) and _NO_ADAPTERS.isdisjoint(path):
            name = _spellings(model.config, f"{where.module_name(path)}.weight")[0]
            layers = where.layers(path) or range(model.config.layers if model.scan_layers else 1)
            found[tuple(map(name.removesuffix(".weight").format, layers))] = module
    return found


def _standard_name(name: str) -> str:
    if (found := TEXT_MODEL.match(name)) is None:
        return name
    rest = name[found.end() :]
    return rest if rest == HEAD else f"model.{rest}"


def _ignored(config: DecoderConfig, name: str) -> bool:
    if TOWERS.search(name) or _UNUSED.search(name):
        return True
    if (found := _LAYER.fullmatch(name)) is None:
        return False
    layer, rest = int(found[1]), found[2]
    if layer >= config.layers:
        return layer < config.layers + config.storage.unused_layers
    # Gemma 4's checkpoints keep these for the layers that read another's keys and values.
    return blocks_of(config)[layer][0].reads is not None and bool(
        re.match(r"self_attn\.[kv]_", rest)
    )


def _spellings(config: DecoderConfig, name: str) -> list[str]:
    """A tensor's names in this family's checkpoints, by each renaming that fits it."""
    dotted = f".{name}."
    fitting = [(f".{ours}.", f".{theirs}.") for ours, theirs in config.storage.names]
    return [dotted.replace(*pair)[1:-1] for pair in fitting if pair[0] in dotted] or [name]


def _forms(config: DecoderConfig, plain: Form) -> list[Form]:
    [name], shape = plain.names, plain.shape
    names, part = _spellings(config, name), name.rpartition(".experts.")[2]
    if re.search(r"\.conv(1d)?\.weight$", name):
        return [Form((name,), (shape[0], 1, shape[1]), True) for name in names]
    if part not in ("gate_up_proj", "down_proj") or config.storage.inputs_first:
        return [plain._replace(names=(name,)) for name in names]
    # Experts are stored in one tensor, or each as an MLP of its own.
    count, inputs, outputs = shape
    halves = ("gate_proj", "up_proj") if part == "gate_up_proj" else (part,)
    owner = name.removesuffix(part)
    apart = tuple(f"{owner}{expert}.{half}.weight" for expert in range(count) for half in halves)
    return [
        *(Form((name,), (count, outputs, inputs), True) for name in names),
        Form(apart, (outputs // len(halves), inputs), True),
    ]


family = functools.partial(Architecture, build=Decoder, layout=layout)

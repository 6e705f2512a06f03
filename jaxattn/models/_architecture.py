"""What `Checkpoint` needs to know about a kind of model."""

import dataclasses
from collections.abc import Callable, Collection, Mapping
from typing import Generic, TypeVar

from jaxattn.models._settings import Settings
from jaxattn.models._weights import Layout, Model

Config = TypeVar("Config")


@dataclasses.dataclass(frozen=True)
class Wrapper:
    """A multimodal `model_type`, of which only the text model is loaded.

    Attributes:
        text: That model's type, whose settings are under `text_config`.
        tied: The default of the wrapper's `tie_word_embeddings`, which is the one that counts.
        unapplied: Settings of the text model that transformers' wrapper leaves out.
    """

    text: str
    class_name: str
    tied: bool = True
    unapplied: tuple[str, ...] = ()


@dataclasses.dataclass(frozen=True)
class Architecture(Generic[Config, Model]):
    """One `model_type` of config.json.

    Attributes:
        classes: The classes of transformers that `architectures` may name.
        defaults: What transformers takes for absent keys, `eos_token_id` included.
        parse: Gives the model's config. Refuses whatever is not implemented.
        build: `(config, *, dtype, scan_layers, unroll, rngs)` to a model with random weights.
        layout: Says where that model's parameters are in the checkpoint.
        for_tensors: Corrects a config, given the names of the checkpoint's tensors.
    """

    classes: tuple[str, ...]
    defaults: Mapping[str, object]
    parse: Callable[[Settings], Config]
    build: Callable[..., Model]
    layout: Callable[[Model], Layout]
    for_tensors: Callable[[Config, Collection[str]], Config] = lambda config, _: config

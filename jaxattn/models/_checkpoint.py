"""A Hugging Face checkpoint: its config, tokenizer and weights."""

import contextlib
import os
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from jaxattn.models._architecture import Architecture
from jaxattn.models._errors import IS_AN_ADAPTER, CheckpointError
from jaxattn.models._files import ADAPTER_CONFIG, Files
from jaxattn.models._generation import warn_of_unapplied
from jaxattn.models._hf_decoder import DECODERS
from jaxattn.models._hf_t5 import T5_ARCHITECTURE
from jaxattn.models._settings import Settings
from jaxattn.models._t5 import T5Config
from jaxattn.models._tensors import open_tensors
from jaxattn.models._tokenizer import load_tokenizer
from jaxattn.models._weights import fill

# By config.json's model_type.
_ARCHITECTURES: dict[str, Architecture] = {**DECODERS, "t5": T5_ARCHITECTURE}
# Settings that no architecture implements.
_NOT_IMPLEMENTED = ("per_layer_config", "quantization_config", "quantization", "auto_map")


class Checkpoint:
    """A model in a folder or on the Hugging Face Hub. Opening it reads only its configs.

    Nothing is unpickled, and no code from the checkpoint runs. Of generation_config.json only the
    start and end tokens are used. Any other setting that would change the tokens gives a warning.

    Attributes:
        config: The model's sizes and options.
        end_tokens: The ids that end a text.
        start_token: The id that an encoder-decoder's output starts from; otherwise `None`.
        has_adapter: Whether a PEFT adapter is stored beside the weights.
    """

    def __init__(self, name_or_folder: str | os.PathLike[str]) -> None:
        self._files = Files(name_or_folder)
        self.has_adapter = False
        with contextlib.suppress(CheckpointError):  # The Hub is out of reach, and none is cached.
            self.has_adapter = self._files.find(ADAPTER_CONFIG) is not None
        settings = self._files.read_json("config.json")
        if settings is None:
            fix = "Give a folder that transformers' save_pretrained wrote."
            fix = IS_AN_ADAPTER if self.has_adapter else fix
            raise CheckpointError(f"{self._files.source} has no config.json. {fix}")
        self._architecture = _find_architecture(Settings(settings))
        self._settings = Settings(settings).with_defaults(self._architecture.defaults)
        self.config = self._architecture.parse(self._settings)
        file = "generation_config.json"
        generation = Settings(self._files.read_json(file) or {}, file)
        self.end_tokens = _end_tokens(
            generation if generation.has("eos_token_id") else self._settings
        )
        warn_of_unapplied(generation if generation.values else self._settings)
        self.start_token = None
        if isinstance(self.config, T5Config):
            self.start_token = _start_token([generation, self._settings], self.config.vocab_size)

    def load_model(
        self,
        *,
        dtype: DTypeLike = jnp.float32,
        scan_layers: bool = True,
        unroll: bool | None = None,
        base_only: bool = False,
        progress: Callable[[int, int], None] | None = None,
    ) -> Any:
        """Loads the weights onto the default device, calling `progress(parameters, total)`.

        transformers applies an adapter that is stored beside the weights, and this does not. So
        with `has_adapter` it must be told `base_only=True`. `scan_layers` and `unroll` are those
        of `Decoder`.
        """
        if dtype is None or jnp.dtype(dtype) not in (jnp.float32, jnp.bfloat16, jnp.float16):
            raise ValueError(f"dtype must be float32, bfloat16 or float16; got {dtype}.")
        with open_tensors(self._files) as readers:
            if self.has_adapter and not base_only:
                raise CheckpointError(
                    f"{self._files.source} has an adapter beside its weights, which transformers "
                    "would apply. Pass base_only=True, and add it with Adapters if you want it."
                )
            config = self._architecture.for_tensors(self.config, readers)
            abstract = self._abstract(config, dtype, scan_layers=scan_layers, unroll=unroll)
            return fill(abstract, self._architecture.layout(abstract), readers, progress)

    def abstract_model(self, *, dtype: DTypeLike = jnp.float32) -> Any:
        """The model with shapes in place of weights, for `jax.eval_shape`. It reads no file."""
        return self._abstract(self.config, dtype)

    def _abstract(self, config: object, dtype: DTypeLike, **options: bool | None) -> Any:
        build = self._architecture.build
        return nnx.eval_shape(lambda: build(config, dtype=dtype, rngs=nnx.Rngs(0), **options))

    def load_tokenizer(self) -> Any:
        """The checkpoint's transformers tokenizer."""
        return load_tokenizer(self._files, self._settings)


def _find_architecture(settings: Settings) -> Architecture:
    if not settings.has("model_type"):
        raise CheckpointError('config.json has no model_type. For a Llama, set it to "llama".')
    architecture = _ARCHITECTURES.get(settings.read("model_type", str, "a name"))
    if architecture is None:
        raise settings.not_implemented("model_type", tuple(_ARCHITECTURES))
    settings.require({"architectures": [[name] for name in architecture.classes]})
    settings.require(dict.fromkeys(_NOT_IMPLEMENTED, ()))
    # transformers reads the weights from the file that this names.
    settings.require({"transformers_weights": ["model.safetensors"]})
    return architecture


def _start_token(sources: list[Settings], vocab_size: int) -> int:
    for key in "decoder_start_token_id", "bos_token_id":
        for settings in (settings for settings in sources if settings.has(key)):
            if (token := settings.count(key, zero=True)) >= vocab_size:
                raise settings.invalid(key, "less than vocab_size")
            return token
    return 0


def _end_tokens(settings: Settings) -> frozenset[int]:
    value = settings.get("eos_token_id", [])
    ids = value if isinstance(value, list) else [value]
    if any(type(token) not in (int, float) or token % 1 for token in ids):
        raise settings.invalid("eos_token_id", "a token id or a list of them")
    return frozenset(int(token) for token in ids if token >= 0)  # -1 is written for "never".

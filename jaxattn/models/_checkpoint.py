"""A Hugging Face checkpoint: its config, tokenizer and weights."""

import contextlib
import dataclasses
import json
import os
from collections.abc import Callable, Mapping
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

import jaxattn as ja
from jaxattn.models._architecture import Architecture
from jaxattn.models._config import DecoderConfig, fitted_sparse
from jaxattn.models._errors import IS_AN_ADAPTER, CheckpointError
from jaxattn.models._families import DECODERS, WRAPPERS
from jaxattn.models._files import ADAPTER_CONFIG, Files
from jaxattn.models._generation import warn_of_unapplied
from jaxattn.models._hf_t5 import T5_ARCHITECTURE
from jaxattn.models._settings import Settings
from jaxattn.models._t5 import T5Config
from jaxattn.models._tensors import open_tensors
from jaxattn.models._tokenizer import load_tokenizer
from jaxattn.models._weights import fill

# By config.json's model_type.
_ARCHITECTURES: dict[str, Architecture] = {**DECODERS, "t5": T5_ARCHITECTURE}


class Checkpoint:
    """A model in a folder or on the Hugging Face Hub. Opening it reads only its configs.

    Of a multimodal checkpoint, it is the text model.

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
        self._outer = Settings(settings)
        self._architecture, text = _find_architecture(self._outer)
        self._settings = text.with_defaults(self._architecture.defaults)
        self.config = self._architecture.parse(self._settings)
        file = "generation_config.json"
        generation = Settings(self._files.read_json(file) or {}, file)
        named = (each for each in (generation, self._outer) if each.has("eos_token_id"))
        self.end_tokens = _end_tokens(next(named, self._settings))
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

    def sparse_config(
        self, options: Mapping[str, Any] | str | os.PathLike[str] | None = None
    ) -> ja.sparse.Config | None:
        """The `sparse` of this model's `CacheSpec`. With no `options`, the one it was trained with.

        `options` is what `ja.sparse.from_dict` or `ja.sparse.load` takes. The fields that it leaves
        out come from config.json: DSA's sizes, and skip-softmax's calibration and ignored layers.
        """
        decoder = self.config if isinstance(self.config, DecoderConfig) else None
        if options is None:
            return None if decoder is None else decoder.sparse
        if isinstance(options, ja.sparse.Config):
            raise TypeError(
                f"options is a {type(options).__name__}, which has all its fields already. Give it "
                "to the CacheSpec, or pass a dict of the fields that you choose."
            )
        read: Any = ja.sparse.from_dict if isinstance(options, Mapping) else ja.sparse.load
        values = {**self._outer.values, **self._settings.values}
        layers = {"num_hidden_layers": len(self.config.layer_specs)} if decoder is None else {}
        sparse = read(options, checkpoint=values | layers)
        return sparse if decoder is None else fitted_sparse(decoder, sparse)

    def load_tokenizer(self) -> Any:
        """The checkpoint's transformers tokenizer."""
        return load_tokenizer(self._files, self._outer)


def _find_architecture(settings: Settings) -> tuple[Architecture, Settings]:
    """The text model's architecture, and its settings."""
    if not settings.has("model_type"):
        raise CheckpointError('config.json has no model_type. For a Llama, set it to "llama".')
    name = settings.read("model_type", str, "a name")
    wrapper = WRAPPERS.get(name)
    architecture = _ARCHITECTURES.get(wrapper.text if wrapper else name)
    if architecture is None:
        raise settings.not_implemented("model_type", (*_ARCHITECTURES, *WRAPPERS))
    text = settings.section("text_config") if wrapper else settings
    for each in settings, text:
        _refuse_quantized(each)
        # transformers reads the weights from the file that the last of these names.
        each.require({"auto_map": (), "transformers_weights": ["model.safetensors"]})
    classes = [wrapper.class_name, *architecture.classes] if wrapper else architecture.classes
    settings.require({"architectures": [[name] for name in classes]})
    if wrapper is None:
        return architecture, settings
    text.require({"model_type": [wrapper.text]})
    for key in wrapper.unapplied:
        text.warn_if_set(key, f"transformers leaves it out of {wrapper.class_name} too.")
    key = settings.preferring("tie_embedding", "tie_word_embeddings")
    tied = settings.flag(key, wrapper.tied or text.flag("tie_word_embeddings"))
    decided = dict.fromkeys(("tie_embedding", *wrapper.unapplied)) | {"tie_word_embeddings": tied}
    return architecture, dataclasses.replace(text, values={**text.values, **decided})


def _refuse_quantized(settings: Settings) -> None:
    for key in "quantization_config", "quantization":
        if (given := settings.get(key)) not in (None, {}, []):
            method = given.get("quant_method", given) if isinstance(given, dict) else given
            raise CheckpointError(
                f"{settings.file} has a {settings.prefix}{key} of {json.dumps(method)[:80]}. "
                "Quantized weights are not implemented: use a checkpoint in float32, float16 or "
                "bfloat16."
            )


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

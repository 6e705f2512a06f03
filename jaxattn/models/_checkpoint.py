"""A Hugging Face checkpoint: its config, tokenizer and weights."""

import contextlib
import json
import os
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from jaxattn.models._architecture import Architecture
from jaxattn.models._errors import IS_AN_ADAPTER, CheckpointError, import_extra
from jaxattn.models._files import ADAPTER_CONFIG, Files
from jaxattn.models._hf_decoder import DECODERS
from jaxattn.models._hf_t5 import T5_ARCHITECTURE
from jaxattn.models._settings import Settings
from jaxattn.models._t5 import T5Config
from jaxattn.models._tensors import open_tensors
from jaxattn.models._weights import fill

# By config.json's model_type.
_ARCHITECTURES: dict[str, Architecture] = {**DECODERS, "t5": T5_ARCHITECTURE}
# Settings that no architecture implements.
_NOT_IMPLEMENTED = ("per_layer_config", "quantization_config", "quantization", "auto_map")
_VOCABULARIES = "tokenizer.json", "tokenizer.model", "spiece.model", "vocab.json"
# What transformers may read for a tokenizer.
_TOKENIZER_JSON = (
    *("tokenizer_config.json", "tokenizer.json", "vocab.json"),
    *("special_tokens_map.json", "added_tokens.json", "config.json"),
)


class Checkpoint:
    """A model in a folder or on the Hugging Face Hub. Opening it reads only its configs.

    Nothing is unpickled, and no code from the checkpoint runs.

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
        self.start_token = None
        if isinstance(self.config, T5Config):
            self.start_token = _start_token([generation, self._settings], self.config.vocab_size)

    def load_model(
        self,
        *,
        dtype: DTypeLike = jnp.float32,
        scan_layers: bool = True,
        base_only: bool = False,
        progress: Callable[[int, int], None] | None = None,
    ) -> Any:
        """Loads the weights onto the default device, calling `progress(parameters, total)`.

        transformers applies an adapter that is stored beside the weights, and this does not. So
        with `has_adapter` it must be told `base_only=True`.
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
            abstract = self._abstract(config, dtype, scan_layers)
            return fill(abstract, self._architecture.layout(abstract), readers, progress)

    def abstract_model(self, *, dtype: DTypeLike = jnp.float32) -> Any:
        """The model with shapes in place of weights, for `jax.eval_shape`. It reads no file."""
        return self._abstract(self.config, dtype, scan_layers=True)

    def _abstract(self, config: Any, dtype: DTypeLike, scan_layers: bool) -> Any:
        build = self._architecture.build
        return nnx.eval_shape(
            lambda: build(config, dtype=dtype, scan_layers=scan_layers, rngs=nnx.Rngs(0))
        )

    def load_tokenizer(self) -> Any:
        """The checkpoint's transformers tokenizer."""
        transformers = import_extra("transformers")
        source = self._files.source
        # Given no vocabulary, transformers builds an empty tokenizer rather than fail.
        if not any(map(self._files.find, _VOCABULARIES)):
            raise CheckpointError(
                f"{source} has no tokenizer.json. Save the tokenizer there with save_pretrained."
            )
        # What selects the tokenizer's class. Given these, transformers does not read config.json,
        # which it does less leniently.
        config = transformers.AutoConfig.for_model(
            self._settings.get("model_type"),
            name_or_path=source,
            tokenizer_class=self._settings.get("tokenizer_class"),
        )
        try:
            tokenizer = transformers.AutoTokenizer.from_pretrained(
                source, revision=self._files.revision, config=config, trust_remote_code=False
            )
        except Exception as error:  # The tokenizers library raises plain Exception.
            cause = _tokenizer_fault(self._files, error)
            raise CheckpointError(f"The tokenizer of {source} does not load: {cause}") from error
        # Older versions give a byte-level tokenizer that is labelled as Llama's the wrong rules.
        old = tuple(map(int, transformers.__version__.split(".")[:2])) < (5, 22)
        if old and tokenizer.encode("a b") == tokenizer.encode("ab"):
            raise CheckpointError(
                f"With transformers {transformers.__version__}, the tokenizer of {source} drops "
                "whitespace. Run: pip install 'transformers>=5.22,<5.28'"
            )
        return tokenizer


def _tokenizer_fault(files: Files, error: Exception) -> str:
    """transformers' errors name no file, and advise options and packages that would not help."""
    if "trust_remote_code" in str(error):
        return "tokenizer_config.json has an auto_map, and a checkpoint's code is never run."
    for name in _TOKENIZER_JSON:
        if path := files.find(name):
            files.read_json(name)  # Raises, if it is damaged.
            if (encoding := json.detect_encoding(path.read_bytes())) != "utf-8":
                return f"{name} is in {encoding}. Save it as UTF-8 with no byte-order mark."
    cause = f"{type(error).__name__}: {str(error).rstrip('.')}."
    if files.find("tokenizer.json"):
        return cause
    return (
        f"{cause} There is no tokenizer.json. A .model file needs `pip install sentencepiece "
        "protobuf`, and a vocab.json needs its merges.txt."
    )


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

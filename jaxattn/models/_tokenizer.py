"""Loads a checkpoint's transformers tokenizer, and says which file is at fault if that fails."""

import json
from typing import Any

from jaxattn.models._errors import CheckpointError, import_extra
from jaxattn.models._files import Files
from jaxattn.models._settings import Settings

_VOCABULARIES = "tokenizer.json", "tokenizer.model", "spiece.model", "vocab.json"
# What else transformers may read.
_OPTIONS = "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"
_TEXTS = "chat_template.jinja", "merges.txt"


def load_tokenizer(files: Files, settings: Settings) -> Any:
    transformers, source = import_extra("transformers"), files.source
    # Given no vocabulary, transformers builds an empty tokenizer rather than fail.
    if not any(map(files.find, _VOCABULARIES)):
        raise CheckpointError(
            f"{source} has no tokenizer.json. Save the tokenizer there with save_pretrained."
        )
    # What selects the tokenizer's class. Given these, transformers does not read config.json,
    # which it does less leniently.
    config = transformers.AutoConfig.for_model(
        settings.get("model_type"),
        name_or_path=source,
        tokenizer_class=settings.get("tokenizer_class"),
    )
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            source, revision=files.revision, config=config, trust_remote_code=False
        )
    except Exception as error:  # The tokenizers library raises plain Exception.
        cause = _fault(files, error)
        raise CheckpointError(f"The tokenizer of {source} does not load: {cause}") from error
    # Older versions give a byte-level tokenizer that is labelled as Llama's the wrong rules.
    old = tuple(map(int, transformers.__version__.split(".")[:2])) < (5, 22)
    if old and tokenizer.encode("a b") == tokenizer.encode("ab"):
        raise CheckpointError(
            f"With transformers {transformers.__version__}, the tokenizer of {source} drops "
            "whitespace. Run: pip install 'transformers>=5.22,<5.28'"
        )
    tokenizer.chat_template = _unmarked(tokenizer.chat_template)
    return tokenizer


def _unmarked(template: object) -> object:
    """Without a byte-order mark, which transformers reads as the start of every prompt."""
    if isinstance(template, dict):
        return {name: _unmarked(each) for name, each in template.items()}
    if isinstance(template, str) and "\0" in template:
        raise CheckpointError(
            "chat_template.jinja has NUL bytes, as UTF-16 files do. Save it as UTF-8."
        )
    return template.lstrip("\ufeff") if isinstance(template, str) else template


def _fault(files: Files, error: Exception) -> str:
    """transformers' errors name no file, and advise options and packages that would not help."""
    if "trust_remote_code" in str(error):
        return "tokenizer_config.json has an auto_map, and a checkpoint's code is never run."
    names = *_OPTIONS, *_VOCABULARIES, *_TEXTS, "config.json"
    found = {name: path for name in names if (path := files.find(name))}
    for name, path in found.items():
        if name.endswith(".json"):
            files.read_json(name)  # Raises, if it is damaged.
            if (encoding := json.detect_encoding(path.read_bytes())) != "utf-8":
                return f"{name} is in {encoding}. Save it as UTF-8 with no byte-order mark."
        elif name in _TEXTS:
            try:
                path.read_text("utf-8")
            except UnicodeDecodeError:
                return f"{name} is not in UTF-8. Save it as that."
    cause = f"{type(error).__name__}: {str(error).rstrip('.')}."
    if "tokenizer.json" not in found:
        read = ", ".join(name for name in found if name not in ("config.json", _TEXTS[0]))
        return (
            f"{cause} It was read from {read}, as there is no tokenizer.json. A .model file needs "
            "`pip install sentencepiece protobuf`, and a vocab.json needs its merges.txt."
        )
    try:
        import_extra("tokenizers").Tokenizer.from_file(str(found["tokenizer.json"]))
    except Exception as invalid:
        return f"tokenizer.json is not a tokenizer ({invalid}). Download or save it again."
    options = " or ".join(name for name in _OPTIONS if name in found) or "tokenizer.json"
    return f"{cause} Look for the cause in {options}."

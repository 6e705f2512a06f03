"""What `--draft` names."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jaxattn as ja


def with_room(spec: ja.CacheSpec, draft_tokens: int) -> ja.CacheSpec:
    """`spec`, with steps that take every sequence's guesses."""
    tokens = spec.max_seqs * (min(draft_tokens, spec.max_seq_len) + 1)
    most = max(spec.max_step_tokens, 1 << (tokens - 1).bit_length())
    return dataclasses.replace(spec, max_step_tokens=most)


def draft_loader(name: str | None, tokenizer: Any, spec: ja.CacheSpec) -> Callable[[], Any]:
    """Checks a draft, and returns a function that loads its weights."""
    from jaxattn import engine, models

    if name is not None and not spec.recomputable:
        raise ValueError("it would change the tokens under this --sparse. Leave one of them out.")
    if name is None or name == "ngram":
        return lambda: name and engine.NgramDraft()
    checkpoint = models.Checkpoint(name)
    config = checkpoint.config
    if not isinstance(config, models.DecoderConfig) or spec.max_encoder_len:
        raise ValueError("with an encoder-decoder on either side, it can only be ngram.")
    ours, theirs = tokenizer.get_vocab(), checkpoint.load_tokenizer().get_vocab()
    smaller, larger = sorted([ours, theirs], key=len)
    if not smaller.items() <= larger.items():
        raise ValueError(f"{name} has another vocabulary. Use a model of the same family.")
    own = dataclasses.replace(
        spec,
        layers=config.layer_specs,
        max_seq_len=min(spec.max_seq_len, config.max_positions),
        kv_dtype=None,
        sparse=config.sparse,
    )
    return lambda: engine.ModelDraft(checkpoint.load_model(dtype=spec.dtype), own)

"""How much cache a prompt needs."""

import itertools
from collections.abc import Sequence, Sized
from typing import Any

import numpy as np

import jaxattn as ja
from jaxattn.engine._sampling import Sampling, whole
from jaxattn.models import DecoderConfig, T5Config


def pages_held(spec: ja.CacheSpec, pool: ja.PoolSpec, tokens: int, chunk: int) -> int:
    """The most pages of `pool` that `tokens` tokens take, if they are read `chunk` at a time."""
    in_sight = pool.window + spec.max_rollback + min(chunk, spec.max_step_tokens) - 1
    return min(spec.pages_for(tokens), pool.sink_pages + spec.pages_for(in_sight - 1) + 1)


def capacity(spec: ja.CacheSpec, *, cross: bool) -> int:
    """The longest sequence, or encoder input, that the cache holds when it has no other."""
    longest = (spec.max_encoder_len or 0) if cross else spec.max_seq_len
    pools = (pool for pool in spec.pools if (pool.cross if cross else pool.self_attention))
    short = (pool for pool in pools if pages_held(spec, pool, longest, 1) > pool.pages)
    return min([longest, *(pool.pages * spec.page_size for pool in short)])


def checked_prompt(
    name: str, prompt: object, new_tokens: int, vocab_size: int, limit: int, encoder_limit: int
) -> list[int]:
    """Refuses a prompt that could not run to its end. The last new token is never cached."""
    most = encoder_limit or limit
    if (
        isinstance(prompt, Sized)
        and getattr(prompt, "ndim", 1) != 0
        and not isinstance(prompt, str)
        and len(prompt) > most
    ):
        raise ValueError(f"{name} has {len(prompt)} tokens, past the limit of {most}. Shorten it.")
    ids = np.asarray(prompt)
    if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
        raise TypeError(f"{name} must be a flat list of token ids, such as tokenizer.encode(text).")
    if not ids.size:
        raise ValueError(f"{name} has no tokens. Give it some text.")
    if (unknown := ids[(ids < 0) | (ids >= vocab_size)]).size:
        raise ValueError(
            f"{name} has token id {unknown[0]}, outside the model's vocabulary of {vocab_size}. "
            "Use the tokenizer that belongs to the model."
        )
    if new_tokens > (room := limit if encoder_limit else limit - ids.size + 1):
        raise ValueError(
            f"{name} has {ids.size} tokens, and {new_tokens} more would pass the limit of {limit}. "
            f"Shorten it, or lower max_new_tokens to {room}."
        )
    return ids.tolist()


def size_cache(
    config: DecoderConfig | T5Config,
    prompts: Sequence[Sequence[int]],
    sampling: Sampling,
    *,
    max_cache_tokens: int | None = None,
    max_seqs: int = 64,
    max_step_tokens: int = 512,
    page_size: int = 16,
    **options: Any,
) -> ja.CacheSpec:
    """A cache that runs `max_seqs` samples of these prompts at once, up to `max_cache_tokens`.

    `options`, such as `dtype`, go to the `CacheSpec`, whose `sparse` is by default the model's own.
    Raises `ValueError` for a prompt that the model or that cache could never take.
    """
    if not len(prompts):
        raise ValueError("prompts is empty. Give at least one.")
    encoded = isinstance(config, T5Config)
    new, limit = sampling.max_new_tokens, config.max_positions
    max_seqs, page_size = whole("max_seqs", max_seqs, 1), whole("page_size", page_size, 1)
    for number, prompt in enumerate(prompts, 1):
        checked_prompt(f"prompt {number}", prompt, new, config.vocab_size, limit, encoded * limit)
    lengths = [max(len(prompt), new) if encoded else len(prompt) + new - 1 for prompt in prompts]
    held = [-(-length // page_size) * page_size for length in lengths]
    samples = (length for length in sorted(held, reverse=True) for _ in range(sampling.n))
    at_once = [*itertools.islice(samples, max_seqs)]
    # Sizes are rounded up, so that similar prompts find their steps in the compilation cache.
    total, longest = _rounded(sum(at_once)), min(_rounded(max(held)), limit)
    if max_cache_tokens is not None:
        total = min(total, whole("max_cache_tokens", max_cache_tokens, 1) // page_size * page_size)
    read = max(sum(map(len, prompts)), len(at_once), 16)
    if isinstance(config, DecoderConfig) and options.get("sparse") is None:
        options["sparse"] = config.sparse
    spec = ja.CacheSpec(
        layers=config.layer_specs,
        page_size=page_size,
        max_seq_len=longest,
        max_encoder_len=longest if encoded else None,
        max_seqs=len(at_once),
        max_tokens=max(total, 1),
        max_step_tokens=min(max_step_tokens, 1 << (read - 1).bit_length()),
        **options,
    )
    if not total or min(capacity(spec, cross=cross) for cross in {False, encoded}) < max(lengths):
        raise ValueError(
            f"max_cache_tokens is {max_cache_tokens}, too small for prompt "
            f"{held.index(max(held)) + 1} and its new tokens. Raise it to {max(held)}, or lower "
            "max_new_tokens."
        )
    return spec


def _rounded(tokens: int) -> int:
    """The next multiple of 256 or, if that is more, of about an eighth of `tokens`."""
    unit = max(256, 1 << max(tokens.bit_length() - 4, 0))
    return -(-tokens // unit) * unit

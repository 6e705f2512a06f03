"""How much cache a set of prompts needs."""

from collections.abc import Sequence

from jax.typing import DTypeLike

import jaxattn as ja
from jaxattn.models import DecoderConfig, T5Config


def tokens_held(prompt: Sequence[int], max_new_tokens: int, page_size: int, encoded: bool) -> int:
    """The most that a prompt takes of any pool, in whole pages. An `encoded` one has its own."""
    # The last new token is never cached.
    tokens = max(len(prompt), max_new_tokens) if encoded else len(prompt) + max_new_tokens - 1
    return -(-tokens // page_size) * page_size


def check_prompts(
    prompts: Sequence[Sequence[int]], max_new_tokens: int, limit: int, encoded: bool
) -> None:
    """Refuses prompts that are empty, or that would run past `limit` positions."""
    if max_new_tokens < 1:
        raise ValueError(f"max_new_tokens must be at least 1; got {max_new_tokens}.")
    if not len(prompts):
        raise ValueError("prompts is empty. Give at least one.")
    for number, prompt in enumerate(prompts, 1):
        if not len(prompt):
            raise ValueError(f"prompt {number} has no tokens. Give it some text.")
        if len(prompt) > limit:
            raise ValueError(
                f"prompt {number} has {len(prompt)} tokens, past the limit of {limit}. Shorten it."
            )
        if max_new_tokens > (room := limit if encoded else limit - len(prompt) + 1):
            raise ValueError(
                f"prompt {number} has {len(prompt)} tokens, and {max_new_tokens} more would pass "
                f"the limit of {limit}. Shorten it, or lower max_new_tokens to {room}."
            )


def size_cache(
    config: DecoderConfig | T5Config,
    prompts: Sequence[Sequence[int]],
    *,
    max_new_tokens: int,
    dtype: DTypeLike,
    max_cache_tokens: int | None = None,
    max_seqs: int = 64,
    max_step_tokens: int = 512,
    page_size: int = 16,
) -> ja.CacheSpec:
    """The smallest cache that runs `max_seqs` of the prompts at once, up to `max_cache_tokens`.

    Raises `ValueError` for a prompt that the model or that cache could never take.
    """
    encoded = isinstance(config, T5Config)
    check_prompts(prompts, max_new_tokens, config.max_positions, encoded)
    for number, prompt in enumerate(prompts, 1):
        if unknown := [token for token in prompt if not 0 <= token < config.vocab_size]:
            raise ValueError(
                f"prompt {number} has token id {unknown[0]}, outside the model's vocabulary of "
                f"{config.vocab_size}. Use the tokenizer that belongs to the model."
            )
    held = [tokens_held(prompt, max_new_tokens, page_size, encoded) for prompt in prompts]
    capacity, longest = sum(sorted(held)[-max_seqs:]), max(held)
    if max_cache_tokens is not None:
        if max_cache_tokens < longest:
            raise ValueError(
                f"max_cache_tokens is {max_cache_tokens}, too small for prompt "
                f"{held.index(longest) + 1} and its new tokens. Raise it to {longest}, or lower "
                "max_new_tokens."
            )
        capacity = min(capacity, max_cache_tokens // page_size * page_size)
    return ja.CacheSpec(
        layers=config.layer_specs,
        page_size=page_size,
        max_seq_len=longest,
        max_encoder_len=longest if encoded else None,
        max_seqs=min(max_seqs, len(prompts), capacity // min(held)),
        max_tokens=capacity,
        max_step_tokens=max_step_tokens,
        dtype=dtype,
    )

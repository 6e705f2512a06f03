"""The generation loop."""

import collections
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np

import jaxattn as ja
from jaxattn.engine._sizing import check_prompts, tokens_held
from jaxattn.engine._step import GreedyStep


class Token(NamedTuple):
    """A new token of the prompt at index `prompt`. `last` marks that prompt's final one."""

    prompt: int
    id: int
    last: bool


def generate(
    step: GreedyStep,
    spec: ja.CacheSpec,
    prompts: Sequence[Sequence[int]],
    *,
    max_new_tokens: int,
    end_tokens: Collection[int] = (),
    start_token: int | None = None,
) -> Iterator[Token]:
    """Yields the prompts' new tokens as they are produced, a final end token included.

    Prompts start in order, each when the cache has room for all that it may come to hold, so none
    is ever interrupted. A step decodes every running prompt that it can, and fills the rest of
    `spec.max_step_tokens` with chunks of those still being read.

    With cross layers the prompts go to the encoder, and the decoder starts from `start_token`.
    """
    encoded = spec.max_encoder_len is not None
    if encoded != (start_token is not None):
        raise ValueError("start_token is needed with cross layers, and only with them.")
    pages = [max(pool.pages for pool in spec.pools if pool.cross == c) for c in {False, encoded}]
    capacity = min(pages) * spec.page_size
    limit = min(spec.max_seq_len, spec.max_encoder_len or capacity, capacity)
    check_prompts(prompts, max_new_tokens, limit, encoded)
    held = [tokens_held(prompt, max_new_tokens, spec.page_size, encoded) for prompt in prompts]
    cache, manager = ja.KVCache.create(spec), ja.CacheManager(spec)
    waiting = collections.deque(range(len(prompts)))
    unread: dict[int, Sequence[int]] = {}  # of each running prompt, oldest first
    produced = [0] * len(prompts)

    while waiting or unread:
        to_encode = {}
        while (
            waiting
            and len(unread) < spec.max_seqs
            and sum(held[index] for index in (*unread, waiting[0])) <= capacity
        ):
            index = waiting.popleft()
            if start_token is None:
                unread[index] = prompts[index][manager.add(index, prompts[index]) :]
            else:
                unread[index], to_encode[index] = [start_token], prompts[index]
                manager.add(index, [start_token], encoder_tokens=prompts[index])
        for group in _groups(to_encode, spec.encoder_buckets[-1]):
            cache, meta = manager.prepare_encoder(cache, group)
            cache = step.encode(cache, meta, _pack(meta, [prompts[index] for index in group]))

        counts = _share(unread, spec.max_step_tokens)
        cache, meta = manager.prepare(cache, counts)
        tokens = _pack(meta, [unread[index][:count] for index, count in counts.items()])
        next_tokens, cache = step(cache, meta, tokens)

        for (index, count), token in zip(counts.items(), next_tokens.tolist(), strict=False):
            if count < len(unread[index]):
                unread[index] = unread[index][count:]
                continue
            produced[index] += 1
            last = token in end_tokens or produced[index] == max_new_tokens
            unread[index] = [token]
            if last:
                del unread[index]
                manager.release(index)
            yield Token(index, token, last)


def _pack(meta: ja.AttentionMetadata, parts: Sequence[Sequence[int]]) -> np.ndarray:
    packed = [token for part in parts for token in part]
    tokens = np.zeros(meta.padded_tokens, np.int32)
    tokens[: len(packed)] = packed
    return tokens


def _groups(inputs: dict[int, Sequence[int]], budget: int) -> list[list[int]]:
    """Divides whole inputs, in order, among steps of at most `budget` tokens."""
    groups: list[list[int]] = []
    room = 0
    for index, tokens in inputs.items():
        if len(tokens) > room:
            groups.append([])
            room = budget
        groups[-1].append(index)
        room -= len(tokens)
    return groups


def _share(unread: dict[int, Sequence[int]], budget: int) -> dict[int, int]:
    """Shares out the budget, oldest first, which puts those that decode before those that read."""
    counts = {}
    for index, tokens in unread.items():
        if budget:
            counts[index] = min(len(tokens), budget)
            budget -= counts[index]
    return counts

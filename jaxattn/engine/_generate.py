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
) -> Iterator[Token]:
    """Yields the prompts' new tokens as they are produced, a final end token included.

    Prompts start in order, each when the cache has room for all that it may come to hold, so none
    is ever interrupted. A step decodes every running prompt that it can, and fills the rest of
    `spec.max_step_tokens` with chunks of those still being read.
    """
    capacity = max(pool.pages for pool in spec.pools) * spec.page_size
    check_prompts(prompts, max_new_tokens, min(spec.max_seq_len, capacity))
    held = [tokens_held(prompt, max_new_tokens, spec.page_size) for prompt in prompts]
    cache, manager = ja.KVCache.create(spec), ja.CacheManager(spec)
    waiting = collections.deque(range(len(prompts)))
    unread: dict[int, Sequence[int]] = {}  # of each running prompt, oldest first
    produced = [0] * len(prompts)

    while waiting or unread:
        while (
            waiting
            and len(unread) < spec.max_seqs
            and sum(held[index] for index in (*unread, waiting[0])) <= capacity
        ):
            index = waiting.popleft()
            unread[index] = prompts[index][manager.add(index, prompts[index]) :]

        counts = _share(unread, spec.max_step_tokens)
        cache, meta = manager.prepare(cache, counts)
        packed = [token for index, count in counts.items() for token in unread[index][:count]]
        tokens = np.zeros(meta.padded_tokens, np.int32)
        tokens[: len(packed)] = packed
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


def _share(unread: dict[int, Sequence[int]], budget: int) -> dict[int, int]:
    """Shares out the budget, oldest first, which puts those that decode before those that read."""
    counts = {}
    for index, tokens in unread.items():
        if budget:
            counts[index] = min(len(tokens), budget)
            budget -= counts[index]
    return counts

"""Finds the prompts that should wait, because another is about to write pages that they can use."""

import collections
from collections.abc import Hashable

import numpy as np

import jaxattn as ja
from jaxattn.engine._requests import Request


class NextPages:
    """The next page that each running prompt will finish or, with recurrent layers, snapshot.

    It is filled anew for each step, so that nothing waits for a prompt that has been cancelled or
    preempted, or has failed.
    """

    def __init__(self, spec: ja.CacheSpec) -> None:
        recurrent = any(pool.recurrent for pool in spec.pools)
        self._unit = spec.snapshot_tokens if recurrent else spec.page_size
        self._shares = not recurrent or spec.max_snapshots != 0
        self._by_end: dict[int, set[Hashable]] = collections.defaultdict(set)
        own = (i for pool in spec.pools if pool.self_attention for i in pool.layers)
        params = (spec.sparse and spec.sparse.for_layer(i, spec.layers[i], spec) for i in own)
        self._keeps = {each.keeps() for each in params if each is not None}

    def clear(self) -> None:
        self._by_end.clear()

    def add(self, request: Request, prompt: np.ndarray, cached: int) -> None:
        """Notes a running sequence that has read `cached` tokens."""
        if self._shares and (end := cached - cached % self._unit + self._unit) <= len(prompt):
            self._by_end[end].add(_name(request, prompt[:end]))

    def wanted_by(self, request: Request, prompt: np.ndarray, max_reuse: int) -> bool:
        """Whether a prompt that is yet to start could reuse one of them."""
        # Its last token is always computed, and more if it will be compacted.
        size = len(prompt)
        tails = (k.prompt_tail for k in self._keeps if k.prompt_budget and size > k.prompt_budget)
        reusable = min(size - max(tails, default=1), max_reuse)
        return any(
            end <= reusable and _name(request, prompt[:end]) in names
            for end, names in self._by_end.items()
        )


def _name(request: Request, ids: np.ndarray) -> Hashable:
    """An encoder's input is no part of it, since that decoder's prompt is only the start token."""
    return request.adapter and request.adapter.key, request.salt, ids.tobytes()

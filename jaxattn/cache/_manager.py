"""Hands pages to sequences as they come, grow and go. Runs on the host, never in a trace."""

import collections
import dataclasses
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxattn import _checks
from jaxattn._errors import CacheFull
from jaxattn.cache._pytrees import AttentionMetadata, KVCache, check_cache
from jaxattn.cache._spec import CacheSpec
from jaxattn.cache._step import send_step
from pallas_kernels.schedule import cdiv


@dataclasses.dataclass(eq=False)
class _Sequence:
    row: int
    pages: list[collections.deque[int]]  # For each pool, the pages held, up to the newest.
    length: int = 0


class CacheManager:
    """Shares a cache's pages among sequences. A call that raises has changed nothing."""

    def __init__(self, spec: CacheSpec) -> None:
        if not isinstance(spec, CacheSpec):
            raise TypeError(f"spec must be a ja.CacheSpec, got {type(spec).__name__}.")
        self.spec = spec
        self._sequences: dict[Hashable, _Sequence] = {}
        self._free_rows = list(reversed(range(spec.max_seqs)))
        self._free_pages = [list(reversed(range(pool.pages))) for pool in spec.pools]
        self._last_step: list[_Sequence] = []

    def add(
        self,
        seq_id: Hashable,
        tokens: Sequence[int] | np.ndarray,
        *,
        adapter: Hashable = None,
        salt: Hashable = None,
        max_reuse: int | None = None,
    ) -> int:
        """Admits a sequence, and returns how many of its prompt's `tokens` are cached already.

        That is always 0: no pages are shared between sequences. `adapter`, `salt` and `max_reuse`
        restrict sharing, so every value of them is honoured. Pages are taken by `prepare`.
        """
        if seq_id in self._sequences:
            raise ValueError(f"seq_id={seq_id!r} is in use. Release it first, or pick another.")
        if max_reuse is not None:
            _checks.count("max_reuse", max_reuse, least=0)
        prompt = np.asarray(tokens)
        if prompt.ndim != 1 or (prompt.size and prompt.dtype.kind not in "iu"):
            raise TypeError("tokens must be a flat list of integer token ids.")
        if prompt.size > self.spec.max_seq_len:
            raise ValueError(
                f"tokens has {prompt.size} ids, past max_seq_len={self.spec.max_seq_len}. "
                "Shorten the prompt, or raise max_seq_len."
            )
        if not self._free_rows:
            raise CacheFull(
                f"The cache holds max_seqs={self.spec.max_seqs} sequences already. "
                "Release one, or raise max_seqs."
            )
        pages: list[collections.deque[int]] = [collections.deque() for _ in self.spec.pools]
        self._sequences[seq_id] = _Sequence(self._free_rows.pop(), pages)
        return 0

    def prepare(
        self, cache: KVCache, new_tokens: Mapping[Any, int]
    ) -> tuple[KVCache, AttentionMetadata]:
        """Makes room for each sequence's number of new tokens, and describes the step.

        The rows of `q`, `k` and `v` are those tokens in the order given, padded to
        `meta.padded_tokens`. Run the step through every layer before the next `prepare`.
        `cache` is consumed: use the one returned.

        Raises:
            CacheFull: There are too few free pages. `cache` is still good.
        """
        self._check_cache(cache)
        step = self._check_step(new_tokens)
        self._free_stale_pages()
        page_size = self.spec.page_size
        slots = [
            (seq, column)
            for seq, count in step
            for column in range(cdiv(seq.length, page_size), cdiv(seq.length + count, page_size))
        ]
        free = min(map(len, self._free_pages))
        if len(slots) > free:
            raise CacheFull(
                f"The step needs {len(slots)} more pages of {page_size} tokens, and {free} are "
                "free. Release a sequence, ask for fewer tokens, or raise max_tokens."
            )

        rows, columns = [seq.row for seq, _ in slots], [column for _, column in slots]
        taken = [pool[len(pool) - len(slots) :][::-1] for pool in self._free_pages]
        result = send_step(
            cache,
            np.array([seq.row for seq, _ in step]),
            np.array([seq.length + count for seq, count in step]),
            np.array([count for _, count in step]),
            [np.array([rows, columns, pages]) for pages in taken],
        )
        for pool, free_pages in enumerate(self._free_pages):
            for seq, _ in slots:
                seq.pages[pool].append(free_pages.pop())
        for seq, count in step:
            seq.length += count
        self._last_step = [seq for seq, _ in step]
        return result

    def release(self, seq_id: Hashable) -> None:
        """Forgets a sequence and frees its pages."""
        seq = self._find(seq_id)
        del self._sequences[seq_id]
        self._free_rows.append(seq.row)
        for free, held in zip(self._free_pages, seq.pages, strict=True):
            free.extend(reversed(held))
            held.clear()

    def _find(self, seq_id: Hashable) -> _Sequence:
        if seq_id not in self._sequences:
            raise ValueError(
                f"seq_id={seq_id!r} is unknown: it was never added, or was released already. "
                "Call manager.add first."
            )
        return self._sequences[seq_id]

    def _check_cache(self, cache: KVCache) -> None:
        check_cache(cache)
        if cache.batch is not None:
            raise ValueError("cache is for a fixed batch. Make it with ja.KVCache.create(spec).")
        if cache.spec != self.spec:
            raise ValueError("cache was made from another spec. Use KVCache.create(manager.spec).")
        if not _checks.known(*cache.tables):
            raise TypeError("prepare runs on the host. Call it outside jit, and pass meta in.")
        arrays = [*cache.tables, *(a for planes in cache.planes for a in planes.values())]
        if any(array.is_deleted() for array in arrays):
            raise ValueError(
                "cache was consumed by an earlier prepare or step. Use the one that it returned."
            )

    def _check_step(self, new_tokens: Mapping[Any, int]) -> list[tuple[_Sequence, int]]:
        if not isinstance(new_tokens, Mapping):
            raise TypeError("new_tokens must map each seq_id to its number of new tokens.")
        step = []
        for seq_id, value in new_tokens.items():
            seq = self._find(seq_id)
            count = _checks.count(f"new_tokens[{seq_id!r}]", value, least=0)
            if seq.length + count > self.spec.max_seq_len:
                raise ValueError(
                    f"new_tokens[{seq_id!r}]={count} takes the sequence to {seq.length + count} "
                    f"tokens, past max_seq_len={self.spec.max_seq_len}. Stop it, or raise that."
                )
            step.append((seq, count))
        total = sum(count for _, count in step)
        if total > self.spec.max_step_tokens:
            raise ValueError(
                f"new_tokens asks for {total} tokens, past max_step_tokens="
                f"{self.spec.max_step_tokens}. Prefill in smaller chunks, or raise that."
            )
        return step

    def _free_stale_pages(self) -> None:
        """Takes back the pages that the last step left behind every later query's window."""
        spec = self.spec
        for index, (pool, free) in enumerate(zip(spec.pools, self._free_pages, strict=True)):
            for seq in self._last_step if pool.window < spec.max_seq_len else ():
                stale = max(seq.length - spec.max_rollback + 1 - pool.window, 0) // spec.page_size
                while len(seq.pages[index]) > cdiv(seq.length, spec.page_size) - stale:
                    free.append(seq.pages[index].popleft())
        self._last_step = []

"""Decides which sequences take part in each step. It needs no result of the step before."""

import collections
import contextlib
import functools
import itertools

import numpy as np

import jaxattn as ja
from jaxattn.engine._room import has_room, pages_owed
from jaxattn.engine._sharing import NextPages
from jaxattn.engine._step import Sequence, Span, Step, Widths, spans_of


class Scheduler:
    """First come, first served. When pages run out, the newest sequence gives way."""

    def __init__(self, manager: ja.CacheManager, widths: Widths, *, hosted: bool) -> None:
        self.manager, self.widths = manager, widths
        self.spec = spec = manager.spec
        self.drafting = widths.chosen > spec.max_seqs
        self.waiting: collections.OrderedDict[Sequence, None] = collections.OrderedDict()
        self.running: dict[Sequence, None] = {}  # Oldest first.
        self.suspended: dict[Sequence, None] = {}  # They are also waiting.
        # Their last step is running. They keep their pages if there is room, in case it fails.
        self.finishing: dict[Sequence, None] = {}
        self.prefill_buckets = [n for n in spec.buckets if n >= min(16, spec.max_step_tokens)]
        self.preemptions = 0
        # The manager takes ids fastest in batches, but needs them before they leave a window.
        narrow = any(pool.window < 8 * spec.page_size for pool in spec.pools if pool.self_attention)
        self.tell_every = spec.page_size * (1 if narrow else 4)
        self._next_pages = NextPages(spec)
        self._hosted = hosted
        self._undoes_whole_steps = any(
            getattr(layer, "custom", None) is not None for layer in spec.layers
        )
        self._full = False  # The first in line did not fit, and no page has come free since.
        self._repeats = 0  # For how many more steps the same sequences will just decode.
        self._repeated: tuple[dict[Sequence, int], list[int]] = {}, []  # Their counts and tokens.

    def add(self, samples: list[Sequence]) -> None:
        """Takes a request's samples. If none may be computed again, each must wait for its room."""
        if self.spec.recomputable:
            samples[0].forks, samples = samples[:0:-1], samples[:1]
        self.waiting.update(dict.fromkeys(samples))
        self._repeats = 0

    def holds(self, seq: Sequence) -> bool:
        return seq in self.running or seq in self.suspended or seq in self.finishing

    def tell(self, seq: Sequence) -> None:
        """Gives the manager the new ids. Call it after each `tell_every` tokens."""
        if seq.told < seq.known and self.holds(seq):
            self.manager.extend(seq, seq.ids(seq.told, seq.known), start=seq.told)
            seq.told = seq.known

    def reject(self, span: Span) -> None:
        """Takes back the rest of a draft, before the token that differs from it is known."""
        seq = span.seq
        seq.cached = span.position if self._undoes_whole_steps else seq.known
        self.manager.truncate(seq, seq.cached)
        seq.size, seq.told = seq.known + 1, min(seq.told, seq.cached)

    def remove(self, seq: Sequence, *, reusable: bool = True) -> None:
        self._release(seq, reusable)
        self.waiting.pop(seq, None)
        self._full, self._repeats, self._repeated = False, 0, ({}, [])

    def prepare(self, cache: ja.KVCache) -> tuple[ja.KVCache, Step | None]:
        """Consumes `cache`. Launch the step, an encoder's or a decoder's, before the next call."""
        if self._repeats:
            with contextlib.suppress(ja.CacheFull):
                return self._repeat(cache)
            self._repeats = 0
        for seq in [seq for seq in self.running if seq.size == seq.limit]:
            self.manager.suspend(seq)
            self.finishing[seq], self._full = self.running.pop(seq), False
        self._fork()
        if self.waiting and len(self.running) < self.spec.max_seqs:
            self._admit()
        budget, before = self.spec.max_step_tokens, len(self.running)
        while self.running:
            try:
                return self._encoder_step(cache) or self._decoder_step(cache, budget)
            except ja.CacheFull:
                if self._drop_drafts() or self._release_finishing():
                    continue
                if not self._give_way() and not (budget := budget // 2):
                    raise
                # Each try takes time for every sequence, so of very many, several go at once.
                for _ in range(min((before - len(self.running)) // 16, len(self.running) // 16)):
                    self._give_way()
                self._full = True
        return cache, None

    def _repeat(self, cache: ja.KVCache) -> tuple[ja.KVCache, Step]:
        counts, tokens = self._repeated
        cache, meta = self.manager.prepare(cache, counts)
        for seq in counts:
            seq.cached += 1
            seq.size += 1
        self._repeats -= 1
        return cache, Step(meta, counts, tokens)

    def _admit(self) -> None:
        budget = self.spec.max_step_tokens - sum(seq.unread for seq in self.running)
        if budget <= 0 or (self._full and self.running):
            return
        self._show_pages()
        promised = collections.Counter[int]()  # By pool, the pages that are yet to be taken.
        passed = False  # Whether any stays in line for another's pages. Each keeps a row free.
        for seq in [*itertools.islice(self.waiting, self.spec.max_seqs - len(self.running))]:
            if not (resumed := seq in self.suspended):
                if self._next_pages.wanted_by(seq.request, seq.prompt, seq.max_reuse):
                    passed = True
                    continue
                self._start(seq)
            for each in [seq] if promised else [*self.running, seq]:
                promised.update(dict(enumerate(pages_owed(self.spec, each))))
            fits = functools.partial(has_room, self.manager, seq, resumed, promised)
            if self.running and not (fits() or (self._release_finishing() and fits())):
                self._full = not passed
                if not resumed:
                    self.manager.release(seq)
                return
            if resumed:
                self.manager.resume(seq)
                del self.suspended[seq]
            self.running[seq] = self.waiting.pop(seq)
            if seq.request.reused_tokens is None:
                seq.request.reused_tokens = seq.cached
            if (budget := budget - seq.unread) <= 0 or self._full:
                return
            self._note_next_page(seq)

    def _show_pages(self) -> None:
        """Lets the prompts that start find the pages that are written, and those that soon are."""
        page_size = self.spec.page_size
        for seq in *self.running, *self.suspended, *self.finishing:
            if seq.told // page_size < seq.known // page_size:
                self.tell(seq)
        self._next_pages.clear()
        for seq in self.running:
            self._note_next_page(seq)

    def _note_next_page(self, seq: Sequence) -> None:
        if not seq.retrying:  # If a second try works, the whole prefix cache is dropped.
            self._next_pages.add(seq.request, seq.prompt, seq.cached)

    def _start(self, seq: Sequence) -> None:
        request, seq.encoded = seq.request, self.spec.max_encoder_len is None
        new = request.samples[seq.number].tokens
        seq.cached = self.manager.add(
            seq,
            np.append(seq.prompt, new) if new else seq.prompt,
            max_reuse=seq.max_reuse,
            encoder_tokens=None if seq.encoded else request.prompt,
            adapter=request.adapter and request.adapter.key,
            salt=request.salt,
        )
        seq.unproven, seq.told = seq.cached > 0, seq.known

    def _fork(self) -> None:
        for seq in [seq for seq in self.running if seq.forks and seq.encoded and not seq.unread]:
            forks, seq.forks = seq.forks, []
            while forks and len(self.running) < self.spec.max_seqs:
                self.manager.fork(seq, fork := forks.pop())
                fork.cached, fork.unproven, self.running[fork] = seq.cached, seq.unproven, None
            if forks:  # They will find the prompt among the reusable pages.
                self._put_back(first := forks.pop())
                first.forks = forks

    def _encoder_step(self, cache: ja.KVCache) -> tuple[ja.KVCache, Step] | None:
        counts, tokens = {}, list[int]()
        for seq in self.running if self.spec.max_encoder_len else ():
            prompt = seq.request.prompt
            if not seq.encoded and len(tokens) + len(prompt) <= self.spec.encoder_buckets[-1]:
                counts[seq] = len(prompt)
                tokens += prompt
        if not counts:
            return None
        cache, meta = self.manager.prepare_encoder(cache, list(counts))
        for seq in counts:
            seq.encoded = True
        return cache, Step(meta, counts, tokens)

    def _decoder_step(self, cache: ja.KVCache, budget: int) -> tuple[ja.KVCache, Step]:
        self._fork()
        counts = self._counts(budget)
        scored = {s: n for s in counts if s.request._scores and (n := counts[s] - s.unscored) > 0}
        drafts = self._drafts(counts, budget) if self.drafting and not scored else {}
        counts |= {seq: 1 + len(draft) for seq, draft in drafts.items()}
        prefill = max(counts.values()) > 1 or bool(scored)
        pad_to = prefill * self.prefill_buckets[0]
        cache, meta = self.manager.prepare(cache, counts, pad_to=pad_to, prefill=bool(scored))
        self._full &= not prefill  # Reading a prompt may free pages, as behind a window.
        tokens: list[int] = []
        for row, (seq, count) in enumerate(counts.items()):
            if seq.cached < seq.known:
                tokens += [*seq.ids(seq.cached, seq.cached + count), *drafts.get(seq, ())]
            else:
                tokens.append(~(seq.row or 0))
            seq.cached, seq.draft = seq.cached + count, ()
            if seq.cached >= seq.size:
                seq.row, seq.size = row, seq.cached + 1
            else:
                seq.row = None
        if scored or drafts or any(seq.request._uses_logits for seq in counts):
            wanted = {seq: int(seq.row is not None) + len(drafts.get(seq, ())) for seq in counts}
            width = self.widths.scored if scored else self.widths.chosen if drafts else 0
            spans = spans_of(counts, wanted | scored, named=bool(width))
            return cache, Step(meta, counts, tokens, spans, min(width, meta.padded_tokens))
        none_can_start = not self.waiting or self._full or len(counts) == self.spec.max_seqs
        if not (prefill or self.drafting) and none_can_start and len(counts) == len(self.running):
            self._repeats = min([0 if seq.row is None else seq.limit - seq.size for seq in counts])
            self._repeated = counts, [~row for row in range(len(counts))]
        return cache, Step(meta, counts, tokens)

    def _counts(self, budget: int) -> dict[Sequence, int]:
        """Shares out a step's tokens, and its rows of logits. Decoding comes first."""
        unread = {seq: seq.unread for seq in self.running}
        if len(unread) <= budget and set(unread.values()) == {1}:
            return unread
        counts, budget = {}, self._trimmed(min(budget, sum(unread.values())))
        rows = self.widths.scored - sum(not seq.request._scores for seq in unread)
        for seq in sorted(unread, key=lambda seq: unread[seq] > 1):
            count = min(unread[seq], budget)
            if seq.request._scores:
                count = min(count, seq.unscored + rows)
                rows -= max(count - seq.unscored, 0)
            if count:
                counts[seq] = count
                budget -= count
        return counts

    def _drafts(self, counts: dict[Sequence, int], budget: int) -> dict[Sequence, list[int]]:
        """As much of each as the step has room for, after its other tokens."""
        drafts, left = {}, budget - sum(counts.values())
        for seq in counts:
            if seq.unread == 1 and (draft := [*seq.draft[:left]]):
                drafts[seq], left = draft, left - len(draft)
        return drafts

    def _drop_drafts(self) -> bool:
        drafted = [seq for seq in self.running if seq.draft]
        for seq in drafted:
            seq.draft = ()
        return bool(drafted)

    def _trimmed(self, tokens: int) -> int:
        """Leaves the end of a prompt for the next step, if this one would be much padding."""
        below = max(n for n in (0, *self.spec.buckets) if n <= tokens)
        padding = min(n for n in self.spec.buckets if n >= tokens) - tokens
        return below if padding > max(32, below // 2) and below > len(self.running) else tokens

    def _give_way(self) -> bool:
        """Preempts one sequence, unless a single one has the whole cache."""
        if len(self.running) > 1:
            seq = next(reversed(self.running))
            if self._hosted or not self.spec.recomputable:
                self.manager.suspend(seq)
                self.suspended[seq] = self.running.pop(seq)
            else:
                self._release(seq)
            self._put_back(seq)
            self.preemptions += 1
            return True
        for seq in self.suspended:  # The host tier is full.
            if (
                self.spec.recomputable
                or seq.size + seq.request.sampling.max_new_tokens == seq.limit
            ):
                self._release(seq)
                return True
        return False

    def _put_back(self, seq: Sequence) -> None:
        self.waiting[seq] = None
        self.waiting.move_to_end(seq, last=False)

    def _release_finishing(self) -> bool:
        finishing = [*self.finishing]
        for seq in finishing:
            self._release(seq)
        return bool(finishing)

    def _release(self, seq: Sequence, reusable: bool = True) -> None:
        self.tell(seq)
        for holders in self.running, self.suspended, self.finishing:
            if seq in holders:
                del holders[seq]
                self.manager.release(seq, reusable=reusable)

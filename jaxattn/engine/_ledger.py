"""Follows each request from when it is added until it ends, and keeps the totals."""

import collections
import dataclasses
import itertools
import time
from collections.abc import Iterable

import numpy as np

import jaxattn as ja
from jaxattn._support import undo
from jaxattn.engine._drafts import Drafter
from jaxattn.engine._requests import Finish, Request, Sample, drop_undelivered
from jaxattn.engine._sampler import draw_of, noise_key
from jaxattn.engine._scheduler import Scheduler
from jaxattn.engine._step import Sequence, Widths
from jaxattn.engine._storage import Storage
from jaxattn.engine._text import Reader
from jaxattn.models import Adapters

_POOL_TOTALS = "evictions", "offloads", "restores"


@dataclasses.dataclass(frozen=True)
class Stats(ja.CacheStats):
    """The pools' pages now, and totals over the requests that have had a token.

    Attributes:
        drafted_tokens: The guesses of `Engine(draft=)` that a step has checked.
        accepted_tokens: Those of them that were right.
    """

    new_tokens: int
    preemptions: int
    drafted_tokens: int = 0
    accepted_tokens: int = 0


class Ledger:
    """Any thread may `add` and `cancel`. The other methods that change it need the engine's lock.

    Args:
        start: The decoder's prompt if requests' prompts go to an encoder, and otherwise empty.
    """

    def __init__(
        self,
        storage: Storage,
        widths: Widths,
        adapters: Adapters | None,
        start: Iterable[int],
        reader: Reader | None,
    ) -> None:
        self._storage, self._widths, self._reader = storage, widths, reader
        self._adapters, self._start = adapters, [*start]
        self.scheduler = self._new_scheduler()
        self.requests: dict[Request, dict[Sequence, None]] = {}  # Those that are not done.
        self._poisoned = False  # Whether bad pages may be on offer, among the others.
        self._inbox: collections.deque[tuple[Request, bool]] = collections.deque()  # Is it new?
        self.totals, self.new_tokens = collections.Counter[str](), 0
        self._earlier = self.scheduler.manager.stats().pools  # As of the last `start_anew`.

    @property
    def busy(self) -> bool:
        return bool(self._inbox or self.requests)

    def __contains__(self, request: Request) -> bool:
        return request in self.requests

    def is_live(self, seq: Sequence) -> bool:
        return seq in self.requests.get(seq.request, ())

    def wanted(self) -> int:
        """How many requests are neither done nor cancelled."""
        return len(self.requests.keys() - self._cancelled())

    def add(self, requests: list[Request]) -> None:
        for request in requests:
            undo.keep(self.requests, request)
            self.requests[request] = {}
        self._inbox += [(request, True) for request in requests]  # Last: a step may take them.

    def cancel(self, request: Request) -> None:
        if request in self.requests:
            self._inbox.append((request, False))

    def stats(self) -> Stats:
        pools = tuple(
            dataclasses.replace(now, **{n: getattr(now, n) + getattr(old, n) for n in _POOL_TOTALS})
            for now, old in zip(self.scheduler.manager.stats().pools, self._earlier, strict=True)
        )
        prompt, reused, new = self.totals["prompt"], self.totals["reused"], self.new_tokens
        preemptions = self.totals["preemptions"] + self.scheduler.preemptions
        drafts = self.totals["drafted"], self.totals["accepted"]
        return Stats(pools, prompt, reused, new, preemptions, *drafts)  # type: ignore[call-arg]

    def start_anew(self) -> None:
        """Ends every request and forgets every page, from any state. The totals stay."""
        self._replace_scheduler()
        cancelled = self._cancelled()
        for request in list(self.requests):
            drop_undelivered(request)
            self._end(request, "cancelled" if request in cancelled else "error")
        self.read_inbox()

    def forget_pages(self) -> None:
        """For when no request has started. Another thread may have just added one."""
        waiting = self.scheduler.waiting
        self._replace_scheduler()
        self.scheduler.waiting = waiting

    def read_inbox(self) -> None:
        while self._inbox:
            request, new = self._inbox[0]
            if not new:
                self._end(request, "cancelled")
            elif request in self.requests:
                self._schedule(request, range(request.sampling.n))
            self._inbox.popleft()

    def guess(self, drafter: Drafter, most: int, vocab_size: int) -> None:
        """Gives each decoding sequence a draft. It ends at an id that the model does not have."""
        running, wanted = self.scheduler.running, {}
        room = self.scheduler.spec.max_step_tokens - sum(seq.unread for seq in running)
        for seq in running:
            count = min(most, room, seq.limit - seq.size - 1)
            if count > 0 and len(seq.prompt) <= seq.cached == seq.known - 1:
                wanted[seq], room = count, room - count
        for seq, ids in drafter._guess(wanted).items():
            if isinstance(ids, Exception):
                self.abort(seq.request, ids)
            else:
                seq.draft = [*itertools.takewhile(range(vocab_size).__contains__, ids)]

    def has_stop(self, seq: Sequence) -> bool:
        """Whether its newest token completes a stop string, or cannot be read."""
        assert self._reader is not None
        request = seq.request
        try:
            tokens = request.samples[seq.number].tokens
            return self._reader.has_stop(tokens, request.sampling.stop_strings)
        except Exception as error:
            request.error = error
            return True

    def note_first(self, seq: Sequence) -> None:
        """For a sequence's first finite logits."""
        request, seq.unproven = seq.request, False
        if request.first_token_seconds is None:
            request.first_token_seconds = time.perf_counter() - request.added_at
            self.totals.update(prompt=len(request.prompt), reused=request.reused_tokens or 0)
        if seq.retrying:  # So its first try reused bad pages.
            self._poisoned = True
            for other in self.requests[request]:
                other.retrying = False

    def drop_bad_pages(self) -> None:
        if self._poisoned:
            self.scheduler.manager.drop_reusable(model_id=self._storage.model_id)
            self._poisoned = False

    def finish(self, seq: Sequence, finish: Finish) -> None:
        request = seq.request
        self._add_text(request, sample := request.samples[seq.number])
        if len(self.requests[request]) == 1 or request.error is not None:
            self._end(request, finish)
        else:
            self.scheduler.remove(seq)
            sample.finish = finish
            del self.requests[request][seq]

    def abort(self, request: Request, error: Exception) -> None:
        """Ends a request for which a function of the user's has raised."""
        if request in self.requests:
            request.error = error
            self._end(request, "error")

    def _replace_scheduler(self) -> None:
        stats, self.scheduler = self.stats(), self._new_scheduler()
        self._earlier, self.totals["preemptions"] = stats.pools, stats.preemptions

    def _new_scheduler(self) -> Scheduler:
        manager = self._storage.new_manager()
        return Scheduler(manager, self._widths, hosted=self._storage.host_bytes > 0)

    def _add_text(self, request: Request, sample: Sample) -> None:
        if self._reader and sample.text is None and not request._scores:
            try:
                sample.text = self._reader.text(sample.tokens, request.sampling.stop_strings)
            except Exception as error:
                request.error = request.error or error

    def _schedule(self, request: Request, numbers: Iterable[int], retrying: bool = False) -> None:
        """Starts samples that have the same tokens so far."""
        prompt = np.array(request.prompt[:-1] if request._scores else self._start or request.prompt)
        key = noise_key(request.sampling.seed or 0, request.prompt)
        limit = len(prompt) + request.sampling.max_new_tokens
        samples = []
        for number in numbers:
            draw = request._draw or draw_of(request.sampling, key, number, len(prompt) - 1)
            size = len(prompt) + len(request.samples[number].tokens)
            samples.append(seq := Sequence(request, number, draw, prompt, limit, size, size, size))
            seq.retrying, self.requests[request][seq] = retrying, None
        self.scheduler.add(samples)

    def fail(self, seq: Sequence) -> None:
        """Ends a request whose logits are NaN, or starts it again if another may be to blame.

        A page can be reused before its writer's logits are known, and they may never be.
        """
        request, live = seq.request, self.requests[seq.request]
        self._poisoned |= not self.scheduler.holds(seq)
        if not seq.unproven:
            for other in live:
                self.scheduler.remove(other, reusable=False)
            self._end(request, "error")
            return
        unstarted = [other for other in live if not request.samples[other.number].tokens]
        again = unstarted if seq in unstarted else [seq]
        for other in again:
            self.scheduler.remove(other, reusable=False)
            del live[other]
        if request.first_token_seconds is None:
            request.reused_tokens = None
        self._schedule(request, [other.number for other in again], retrying=True)

    def _end(self, request: Request, finish: Finish) -> None:
        if request in self.requests:
            for seq in self.requests[request]:
                self.scheduler.remove(seq)
            for sample in request.samples if self._reader else ():
                self._add_text(request, sample)
            self._close(request, finish if request.error is None else "error")

    @undo.atomic
    def _close(self, request: Request, finish: Finish) -> None:
        """If this is interrupted it is called again, and must not unpin twice."""
        if self._adapters is not None and request.adapter is not None:
            self._adapters.unpin(request.adapter)
        for sample in request.samples:
            sample.finish = sample.finish or finish
        del self.requests[request]

    def _cancelled(self) -> set[Request]:
        return {request for request, new in [*self._inbox] if not new}

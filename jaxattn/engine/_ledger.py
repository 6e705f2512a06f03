"""Follows each request from when it is added until it ends, and keeps the totals."""

import collections
import dataclasses
import functools
import time
from collections.abc import Iterable

import numpy as np

import jaxattn as ja
from jaxattn._support import undo
from jaxattn.engine._requests import Finish, Request, Token, drop_undelivered
from jaxattn.engine._sampling import draw_of, noise_key
from jaxattn.engine._scheduler import Scheduler, Sequence
from jaxattn.models import Adapters

_POOL_TOTALS = "evictions", "offloads", "restores"
_token = functools.partial(tuple.__new__, Token)  # `Token(...)` would run Python code.


@dataclasses.dataclass(frozen=True)
class Stats(ja.CacheStats):
    """The pools' pages now, and totals over the requests that have had a token."""

    new_tokens: int
    preemptions: int


class Ledger:
    """Any thread may `add` and `cancel`. The other methods that change it need the engine's lock.

    Args:
        start: The decoder's prompt if requests' prompts go to an encoder, and otherwise empty.
    """

    def __init__(
        self, spec: ja.CacheSpec, host_bytes: int, adapters: Adapters | None, start: Iterable[int]
    ) -> None:
        self.scheduler, self._host_bytes = Scheduler(spec, host_bytes), host_bytes
        self._adapters, self._start = adapters, [*start]
        self._requests: dict[Request, dict[Sequence, None]] = {}  # Those that are not done.
        self._inbox: collections.deque[tuple[Request, bool]] = collections.deque()  # Is it new?
        self._totals, self._new_tokens = collections.Counter[str](), 0
        self._earlier = self.scheduler.manager.stats().pools  # As of the last `start_anew`.

    @property
    def busy(self) -> bool:
        return bool(self._inbox or self._requests)

    def __contains__(self, request: Request) -> bool:
        return request in self._requests

    def wanted(self) -> int:
        """How many requests are neither done nor cancelled."""
        return len(self._requests.keys() - self._cancelled())

    def add(self, requests: list[Request]) -> None:
        for request in requests:
            undo.keep(self._requests, request)
            self._requests[request] = {}
        self._inbox += [(request, True) for request in requests]  # Last: a step may take them.

    def cancel(self, request: Request) -> None:
        if request in self._requests:
            self._inbox.append((request, False))

    def stats(self) -> Stats:
        pools = tuple(
            dataclasses.replace(now, **{n: getattr(now, n) + getattr(old, n) for n in _POOL_TOTALS})
            for now, old in zip(self.scheduler.manager.stats().pools, self._earlier, strict=True)
        )
        prompt, reused, new = self._totals["prompt"], self._totals["reused"], self._new_tokens
        preemptions = self._totals["preemptions"] + self.scheduler.preemptions
        return Stats(pools, prompt, reused, new, preemptions)  # type: ignore[call-arg]

    def start_anew(self) -> None:
        """Ends every request and forgets every page, from any state. The totals stay."""
        stats = self.stats()
        self._earlier, self._totals["preemptions"] = stats.pools, stats.preemptions
        self.scheduler = Scheduler(self.scheduler.spec, self._host_bytes)
        cancelled = self._cancelled()
        for request in list(self._requests):
            drop_undelivered(request)
            self._end(request, "cancelled" if request in cancelled else "error")
        self.read_inbox()

    def read_inbox(self) -> None:
        while self._inbox:
            request, new = self._inbox[0]
            if not new:
                self._end(request, "cancelled")
            elif request in self._requests:
                self._schedule(request, range(request.sampling.n))
            self._inbox.popleft()

    def collect(
        self, chosen: list[tuple[int, Sequence]], ids: list[int], logprobs: list[float]
    ) -> list[Token]:
        """Delivers a step's tokens. The usual one takes no call: this is much of a step's time."""
        tokens: list[Token] = []
        poisoned = False  # Whether bad pages may be on offer, among the others.
        tell_every, requests = self.scheduler.tell_every, self._requests
        for row, seq in chosen:
            request, token, logprob = seq.request, ids[row], logprobs[row]
            if seq not in requests.get(request, ()):  # It ended while this step ran.
                continue
            if logprob != logprob:  # NaN
                poisoned |= not self.scheduler.holds(seq)
                self._fail(seq)
                continue
            if seq.unproven or seq.max_reuse == 0 or request.first_token_seconds is None:
                poisoned |= self._note_first(seq)
            sample = request.samples[seq.number]
            stop = token in (request.sampling.stop_tokens or ())
            sample.logprobs.append(logprob)
            sample.tokens.append(token)
            request._order.append(seq.number)  # Last, for a thread that is streaming.
            self._new_tokens += 1
            seq.known += 1
            if last := stop or seq.known == seq.limit:
                self._finish(seq, "stop" if stop else "length")
            elif not seq.known % tell_every:
                self.scheduler.tell(seq)
            tokens.append(_token((request, seq.number, token, logprob, last)))
        if poisoned:
            self.scheduler.manager.drop_reusable()
        return tokens

    def _note_first(self, seq: Sequence) -> bool:
        """For a sequence's first finite logits. Returns whether its first try reused bad pages."""
        request, seq.unproven = seq.request, False
        if request.first_token_seconds is None:
            request.first_token_seconds = time.perf_counter() - request.added_at
            self._totals.update(prompt=len(request.prompt), reused=request.reused_tokens or 0)
        if retried := seq.max_reuse == 0:
            for other in self._requests[request]:
                other.max_reuse = None
        return retried

    def _finish(self, seq: Sequence, finish: Finish) -> None:
        request = seq.request
        if len(self._requests[request]) == 1:
            self._end(request, finish)
        else:
            self.scheduler.remove(seq)
            request.samples[seq.number].finish = finish
            del self._requests[request][seq]

    def _schedule(
        self, request: Request, numbers: Iterable[int], max_reuse: int | None = None
    ) -> None:
        """Starts samples that have the same tokens so far."""
        prompt = np.array(self._start or request.prompt)
        key = noise_key(request.sampling.seed or 0, request.prompt)
        limit = len(prompt) + request.sampling.max_new_tokens
        samples = []
        for number in numbers:
            draw = draw_of(request.sampling, key, number, len(prompt) - 1)
            size = len(prompt) + len(request.samples[number].tokens)
            samples.append(seq := Sequence(request, number, draw, prompt, limit, size, size, size))
            seq.max_reuse, self._requests[request][seq] = max_reuse, None
        self.scheduler.add(samples)

    def _fail(self, seq: Sequence) -> None:
        """Ends a request whose logits are NaN, or starts it again if another may be to blame.

        A page can be reused before its writer's logits are known, and they may never be.
        """
        request, live = seq.request, self._requests[seq.request]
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
        self._schedule(request, [other.number for other in again], max_reuse=0)

    def _end(self, request: Request, finish: Finish) -> None:
        if request in self._requests:
            for seq in self._requests[request]:
                self.scheduler.remove(seq)
            self._close(request, finish)

    @undo.atomic
    def _close(self, request: Request, finish: Finish) -> None:
        """If this is interrupted it is called again, and must not unpin twice."""
        if self._adapters is not None and request.adapter is not None:
            self._adapters.unpin(request.adapter)
        for sample in request.samples:
            sample.finish = sample.finish or finish
        del self._requests[request]

    def _cancelled(self) -> set[Request]:
        return {request for request, new in [*self._inbox] if not new}

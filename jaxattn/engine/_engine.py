"""Takes requests, and keeps one step on the device while it prepares the next."""

import collections
import contextlib
import dataclasses
import math
import secrets
import threading
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

import jax
import numpy as np
from flax import nnx

import jaxattn as ja
from jaxattn import _undo
from jaxattn.engine._compilation import use_compilation_cache
from jaxattn.engine._model import Model, weights_of
from jaxattn.engine._requests import (
    Finish,
    Reader,
    Request,
    Sample,
    Token,
    add_token,
    check_finished,
    check_request,
)
from jaxattn.engine._runner import Runner, describe, is_deleted
from jaxattn.engine._sampling import Sampling, noise_key, token_set, whole
from jaxattn.engine._scheduler import Scheduler, Sequence, Step
from jaxattn.engine._sizing import capacity, checked_prompt
from jaxattn.models import Adapters

_GREEDY = Sampling()
_POOL_TOTALS = "evictions", "offloads", "restores"


@dataclasses.dataclass(frozen=True)
class Stats(ja.CacheStats):
    """The pools' pages now, and totals over the requests that have had a token."""

    new_tokens: int
    preemptions: int


class Engine:
    """Runs requests together over one cache. Every method may be called from any thread.

    It starts no thread: `step`, `stream` and `generate` do the work. `add` and `cancel` never wait
    for a step, and take effect at the next one.

    Args:
        model: A `Decoder`, a `T5` or a `Model`.
        end_tokens: The stop tokens of requests that name none.
        start_token: With cross layers, the decoder's first token. Prompts go to the encoder.
        adapters: The model's LoRA adapters, which requests choose by name.
        host_bytes: The manager's host tier. With one, preempted sequences are suspended.
        cascade, batch_invariant: For `ja.with_options`.
        new_cache: Makes the cache from `spec`.
        on_compile: Called with a step's description when it is about to be compiled.

    Attributes:
        spec: That of its cache.
    """

    def __init__(
        self,
        model: Model | nnx.Module,
        spec: ja.CacheSpec,
        *,
        end_tokens: Collection[int] = (),
        start_token: int | None = None,
        adapters: Adapters | None = None,
        host_bytes: int = 0,
        backend: str = "auto",
        cascade: bool = False,
        batch_invariant: bool = False,
        new_cache: Callable[[ja.CacheSpec], ja.KVCache] = ja.KVCache.create,
        on_compile: Callable[[str], None] | None = None,
    ) -> None:
        self._scheduler = Scheduler(spec, host_bytes)
        if adapters is not None and adapters.model is not model:
            raise ValueError("adapters belongs to another model. Pass Adapters(model, ...).")
        if not isinstance(model, Model):
            model = Model.of(model, backend=backend, adapters=adapters)
        elif backend != "auto":
            raise ValueError("backend cannot reach a Model's functions. Pass it to ja.attend.")
        if len({spec.max_encoder_len is None, model.encode is None, start_token is None}) > 1:
            raise ValueError(
                "Cross layers, an encoder and start_token go together. Pass all three."
            )
        if cascade and batch_invariant:
            raise ValueError("cascade=True cannot go with batch_invariant=True. Drop one of them.")
        self.spec, self._vocab_size = spec, whole("vocab_size", model.vocab_size, 1)
        self._end_tokens = token_set("end_tokens", end_tokens)
        self._start = token_set("start_token", {start_token} - {None}, self._vocab_size)
        self._limits = capacity(spec, cross=False), capacity(spec, cross=True)
        self._adapters, self._host_bytes, self._new_cache = adapters, host_bytes, new_cache
        options = {"cascade": cascade, "batch_invariant": batch_invariant}
        self._runner = Runner(model, adapters, options, on_compile)
        self._runner.cache = new_cache(spec)
        self._lock = threading.RLock()
        self._requests: dict[Request, dict[Sequence, None]] = {}  # Those that are not done.
        self._inbox: collections.deque[tuple[Request, bool]] = collections.deque()  # Is it new?
        self._in_flight: tuple[list[tuple[int, Sequence]], Any] | None = None
        self._totals: collections.Counter[Any] = collections.Counter()

    @property
    def busy(self) -> bool:
        """Whether `step` has anything left to do."""
        return bool(self._inbox or self._requests)

    @_undo.atomic
    def add(
        self,
        prompt: Iterable[int],
        sampling: Sampling = _GREEDY,
        *,
        adapter: str | None = None,
        salt: str | bytes | None = None,
    ) -> Request:
        """Queues a prompt of token ids, or refuses it at once if it could never fit the cache.

        Requests share pages only where their `salt` is equal.
        """
        [request] = self._queue([self._request(prompt, sampling, adapter=adapter, salt=salt)])
        return request

    def _request(
        self,
        prompt: Iterable[int],
        sampling: Sampling,
        *,
        adapter: str | None = None,
        salt: str | bytes | None = None,
    ) -> Request:
        if not isinstance(sampling, Sampling):
            raise TypeError(f"sampling must be an engine.Sampling; got {type(sampling).__name__}.")
        if not isinstance(salt, str | bytes | None):
            raise TypeError(f"salt must be a str or bytes; got {type(salt).__name__}.")
        ids = checked_prompt(
            "prompt", prompt, sampling.max_new_tokens, self._vocab_size, *self._limits
        )
        seed, stop = sampling.seed, sampling.stop_tokens
        sampling = dataclasses.replace(
            sampling,
            seed=secrets.randbits(64) if seed is None else seed,
            stop_tokens=self._end_tokens if stop is None else stop,
        )
        request = Request(ids, sampling, [Sample() for _ in range(sampling.n)], salt=salt)
        if adapter is not None:
            if self._adapters is None:
                raise ValueError(f"adapter={adapter!r} needs Engine(adapters=). Pass them.")
            request.adapter = self._adapters.pin(adapter)
        return request

    def _queue(self, requests: list[Request]) -> list[Request]:
        for request in requests:
            _undo.keep(self._requests, request)
            self._requests[request] = {}
        self._inbox += [(request, True) for request in requests]  # Last: a step may take them.
        return requests

    def cancel(self, request: Request) -> None:
        """Ends a request at the next step. It keeps the tokens that it has."""
        check_request("cancel", request)
        if request in self._requests:
            self._inbox.append((request, False))

    def step(self) -> list[Token]:
        """Launches a step, and returns the tokens of the one before.

        If this raises, even for Ctrl-C, every request ends with "error" and the cache starts anew.
        """
        with self._lock, self._recovering():
            self._read_inbox()
            launched = None
            while launched is None:
                cache, step = self._scheduler.prepare(self._live_cache())
                if step is None:
                    break
                if (results := self._runner.launch(cache, step)) is not None:
                    launched = [(s.row, s) for s in step.counts if s.row is not None], results
            earlier, self._in_flight = self._in_flight, launched
            return [] if earlier is None else self._collect(*earlier)

    def stream(self, request: Request) -> Iterator[Token]:
        """Yields a request's tokens from its first, taking steps if no other thread does."""
        check_request("stream", request)
        if request not in self._requests and not request.done:
            raise ValueError("request belongs to another Engine. Stream it from that one.")
        reader = Reader(request)
        while not request.done:
            yield from reader.new_tokens()
            self._work_for(request)
        yield from reader.new_tokens()
        check_finished([request])

    def generate(
        self, prompts: Iterable[Iterable[int]], sampling: Sampling = _GREEDY, **options: Any
    ) -> list[Request]:
        """Adds each prompt, with `add`'s `options`, and runs until all are done.

        If one fails, the others still finish, and the `RuntimeError` has them all as `requests`.
        """
        given, requests = list(prompts), list[Request]()

        @_undo.atomic
        def add_all() -> None:
            requests.extend(self._request(prompt, sampling, **options) for prompt in given)
            self._queue(requests)

        try:
            add_all()
            for request in requests:
                while not request.done:
                    self._work_for(request)
        finally:
            for request in requests:
                self.cancel(request)
        check_finished(requests)
        return requests

    def set_weights(self, weights: Any) -> None:
        """Swaps in a module's weights, or a tree like `Model.weights`, and drops reusable pages."""
        with self._lock:
            self._check_idle("set_weights")
            if isinstance(weights, nnx.Module):
                weights = weights_of(weights, self._adapters)
            self._swap_weights(weights)

    def warm_up(
        self, progress: Callable[[int, int, str], None] | None = None, *, persistent: bool = True
    ) -> None:
        """Compiles all that requests can need, calling `progress(done, total, what)` before each.

        With `persistent`, it calls `use_compilation_cache` first.
        """
        spec = self.spec
        most = min(n for n in spec.buckets if n >= min(spec.max_seqs, spec.max_step_tokens))
        shapes = [(n, "decode") for n in spec.buckets if n <= most]
        shapes += [(n, "prefill") for n in self._scheduler.prefill_buckets if n > 1]
        shapes += [(n, "encoder") for n in spec.encoder_buckets if self._start]
        with self._lock:
            self._check_idle("warm_up")
            if persistent:
                use_compilation_cache()
            report = progress or (lambda *_: None)
            try:
                # The first runs twice: weights that are tied to a device tie the cache to it too.
                for done, (tokens, kind) in enumerate([shapes[0], *shapes], -1):
                    cache, meta = self._prepare_empty(tokens, kind)
                    if done:
                        report(max(done, 0), len(shapes) + 1, describe(meta))
                    self._runner.launch(cache, Step(meta, {}, []))
                report(len(shapes), len(shapes) + 1, "page copies")
                self._runner.cache = self._scheduler.manager.warm_up(self._live_cache())
                jax.block_until_ready(self._runner.cache)
            except BaseException as error:
                # Empty steps write to no page that is on offer, so a cache that is left is good.
                if isinstance(error, jax.errors.JaxRuntimeError) or is_deleted(self._runner.cache):
                    self._start_anew()
                raise

    def stats(self) -> Stats:
        with self._lock:
            prompt, reused, new, earlier = map(
                self._totals.__getitem__, ("prompt", "reused", "new", "preemptions")
            )
            pools = tuple(
                dataclasses.replace(
                    pool, **{n: getattr(pool, n) + self._totals[i, n] for n in _POOL_TOTALS}
                )
                for i, pool in enumerate(self._scheduler.manager.stats().pools)
            )
            preemptions = earlier + self._scheduler.preemptions
            return Stats(pools, prompt, reused, new, preemptions)  # type: ignore[call-arg]

    def _work_for(self, request: Request) -> None:
        """Takes a step, or waits briefly for the thread that is taking one."""
        if self._lock.acquire(timeout=0.005):
            try:
                if not request.done:
                    self.step()
            finally:
                self._lock.release()

    def _live_cache(self) -> ja.KVCache:
        self._runner.cache = self._runner.cache or self._new_cache(self.spec)
        return self._runner.cache

    @_undo.atomic
    def _swap_weights(self, weights: Any) -> None:
        self._runner.set_weights(weights)
        self._scheduler.manager.drop_reusable()

    @_undo.atomic
    def _prepare_empty(self, tokens: int, kind: str) -> tuple[ja.KVCache, ja.AttentionMetadata]:
        manager, cache = self._scheduler.manager, self._live_cache()
        _undo.keep_attributes(self._runner)
        if kind == "encoder":
            manager.add(kind, [], encoder_tokens=[0])
            cache, meta = manager.prepare_encoder(cache, [kind], pad_to=tokens)
            manager.release(kind)
        else:
            cache, meta = manager.prepare(cache, {}, pad_to=tokens, prefill=kind == "prefill")
        self._runner.cache = cache
        return cache, meta

    def _check_idle(self, name: str) -> None:
        cancelled = {request for request, new in [*self._inbox] if not new}
        if left := self._requests.keys() - cancelled:
            raise ValueError(
                f"{name} needs an idle engine, and {len(left)} request(s) are not done. "
                "Finish or cancel them first."
            )
        if self._inbox:
            with self._recovering():
                self._read_inbox()

    def _read_inbox(self) -> None:
        while self._inbox:
            request, new = self._inbox[0]
            if not new:
                self._end(request, "cancelled")
            elif request in self._requests:
                self._schedule(request, range(request.sampling.n))
            self._inbox.popleft()

    def _schedule(
        self, request: Request, numbers: Iterable[int], max_reuse: int | None = None
    ) -> None:
        """Starts samples that have the same tokens so far."""
        prompt = np.array([*self._start] or request.prompt)
        key = noise_key(request.sampling.seed or 0, request.prompt)
        limit = len(prompt) + request.sampling.max_new_tokens
        samples = [
            Sequence(request, n, key, prompt, limit, len(prompt) + len(request.samples[n].tokens))
            for n in numbers
        ]
        for seq in samples:
            seq.max_reuse, self._requests[request][seq] = max_reuse, None
        self._scheduler.add(samples)

    def _collect(self, chosen: list[tuple[int, Sequence]], results: Any) -> list[Token]:
        ids, logprobs = (array.tolist() for array in results)
        tokens, poisoned = [], False  # Whether bad pages may be on offer, among the others.
        for row, seq in chosen:
            request = seq.request
            if seq not in self._requests.get(request, ()):  # It ended while this step ran.
                continue
            if math.isnan(logprobs[row]):
                poisoned |= not self._scheduler.holds(seq)
                self._fail(seq)
                continue
            if request.first_token_seconds is None:
                request.first_token_seconds = time.perf_counter() - request.added_at
                self._totals.update(prompt=len(request.prompt), reused=request.reused_tokens or 0)
            if seq.max_reuse == 0:  # So the fault was in the pages that it had reused.
                poisoned = True
                for other in self._requests[request]:
                    other.max_reuse = None
            seq.unproven = False
            self._totals["new"] += 1
            self._scheduler.tell(seq, ids[row])
            finish = add_token(request, seq.number, ids[row], logprobs[row])
            tokens.append(Token(request, seq.number, ids[row], logprobs[row], finish is not None))
            if finish and len(self._requests[request]) == 1:
                self._end(request, finish)
            elif finish:
                self._scheduler.remove(seq)
                request.samples[seq.number].finish = finish
                del self._requests[request][seq]
        if poisoned:
            self._scheduler.manager.drop_reusable()
        return tokens

    def _fail(self, seq: Sequence) -> None:
        """Ends a request whose logits are NaN, or starts it again if another may be to blame.

        A page can be reused before its writer's logits are known, and they may never be.
        """
        request, live = seq.request, self._requests[seq.request]
        if not seq.unproven:
            for other in live:
                self._scheduler.remove(other, reusable=False)
            self._end(request, "error")
            return
        unstarted = [other for other in live if not request.samples[other.number].tokens]
        again = unstarted if seq in unstarted else [seq]
        for other in again:
            self._scheduler.remove(other, reusable=False)
            del live[other]
        if request.first_token_seconds is None:
            request.reused_tokens = None
        self._schedule(request, [other.number for other in again], max_reuse=0)

    def _end(self, request: Request, finish: Finish) -> None:
        if request in self._requests:
            for seq in self._requests[request]:
                self._scheduler.remove(seq)
            self._close(request, finish)

    @_undo.atomic
    def _close(self, request: Request, finish: Finish) -> None:
        """If this is interrupted it is called again, and must not unpin twice."""
        if self._adapters is not None and request.adapter is not None:
            self._adapters.unpin(request.adapter)
        for sample in request.samples:
            sample.finish = sample.finish or finish
        del self._requests[request]

    @contextlib.contextmanager
    def _recovering(self) -> Iterator[None]:
        """A step that was prepared and did not run would leave pages that pass for written."""
        try:
            yield
        except BaseException:
            self._start_anew()
            raise

    @_undo.uninterrupted
    def _start_anew(self) -> None:
        stats = self.stats()
        self._totals["preemptions"] = stats.preemptions
        for index, pool in enumerate(stats.pools):
            for name in _POOL_TOTALS:
                self._totals[index, name] = getattr(pool, name)
        self._in_flight, self._scheduler = None, Scheduler(self.spec, self._host_bytes)
        self._runner.forget()
        cancelled = {request for request, new in [*self._inbox] if not new}
        for request in list(self._requests):
            self._end(request, "cancelled" if request in cancelled else "error")
        self._read_inbox()

"""Takes requests, and keeps one step on the device while it prepares the next."""

import dataclasses
import secrets
import threading
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, TypeVar

import jax
from flax import nnx

import jaxattn as ja
from jaxattn._support import undo
from jaxattn.engine._compilation import use_compilation_cache
from jaxattn.engine._ledger import Ledger, Stats
from jaxattn.engine._model import Model, weights_of
from jaxattn.engine._requests import Request, Sample, Token, check_finished, check_request, follow
from jaxattn.engine._runner import Runner, describe, is_deleted, read
from jaxattn.engine._sampling import Sampling, token_set, whole
from jaxattn.engine._scheduler import Sequence, Step
from jaxattn.engine._sizing import capacity, checked_prompt
from jaxattn.models import Adapters

T = TypeVar("T")
_GREEDY = Sampling()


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
        if not isinstance(spec, ja.CacheSpec):
            raise TypeError(f"spec must be a ja.CacheSpec, got {type(spec).__name__}.")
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
        self._adapters, self._new_cache = adapters, new_cache
        self._ledger = Ledger(spec, host_bytes, adapters, self._start)
        options = {"cascade": cascade, "batch_invariant": batch_invariant}
        self._runner = Runner(model, adapters, options, on_compile)
        self._runner.cache = new_cache(spec)
        self._lock = threading.RLock()
        self._in_flight: tuple[list[tuple[int, Sequence]], jax.Array] | None = None

    @property
    def busy(self) -> bool:
        """Whether `step` has anything left to do."""
        return self._ledger.busy

    @undo.atomic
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
        self._ledger.add([request := self._request(prompt, sampling, adapter=adapter, salt=salt)])
        return request

    def cancel(self, request: Request) -> None:
        """Ends a request at the next step. It keeps the tokens that it has."""
        check_request("cancel", request)
        self._ledger.cancel(request)

    def step(self) -> list[Token]:
        """Launches a step, and returns the tokens of the one before.

        If this raises, even for Ctrl-C, every request ends with "error" and the cache starts anew.
        """
        with self._lock:
            return self._recovering(self._step)

    def stream(self, request: Request) -> Iterator[Token]:
        """Yields a request's tokens from its first, taking steps if no other thread does."""
        check_request("stream", request)
        if request not in self._ledger and not request.done:
            raise ValueError("request belongs to another Engine. Stream it from that one.")
        yield from follow(request, self._work_for)
        check_finished([request])

    def generate(
        self, prompts: Iterable[Iterable[int]], sampling: Sampling = _GREEDY, **options: Any
    ) -> list[Request]:
        """Adds each prompt, with `add`'s `options`, and runs until all are done.

        If one fails, the others still finish, and the `RuntimeError` has them all as `requests`.
        """
        given, requests = list(prompts), list[Request]()

        @undo.atomic
        def add_all() -> None:
            requests.extend(self._request(prompt, sampling, **options) for prompt in given)
            self._ledger.add(requests)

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

    def set_weights(self, weights: object) -> None:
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
        shapes += [(n, "prefill") for n in self._ledger.scheduler.prefill_buckets if n > 1]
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
                self._runner.cache = self._ledger.scheduler.manager.warm_up(self._live_cache())
                jax.block_until_ready(self._runner.cache)
            except BaseException as error:
                # Empty steps write to no page that is on offer, so a cache that is left is good.
                if isinstance(error, jax.errors.JaxRuntimeError) or is_deleted(self._runner.cache):
                    self._start_anew()
                raise

    def stats(self) -> Stats:
        with self._lock:
            return self._ledger.stats()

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

    def _step(self) -> list[Token]:
        self._ledger.read_inbox()
        launched = None
        while launched is None:
            cache, step = self._ledger.scheduler.prepare(self._live_cache())
            if step is None:
                break
            if (results := self._runner.launch(cache, step)) is not None:
                launched = [(s.row, s) for s in step.counts if s.row is not None], results
        earlier, self._in_flight = self._in_flight, launched
        return [] if earlier is None else self._ledger.collect(earlier[0], *read(earlier[1]))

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

    @undo.atomic
    def _swap_weights(self, weights: object) -> None:
        self._runner.set_weights(weights)
        self._ledger.scheduler.manager.drop_reusable()

    @undo.atomic
    def _prepare_empty(self, tokens: int, kind: str) -> tuple[ja.KVCache, ja.AttentionMetadata]:
        manager, cache = self._ledger.scheduler.manager, self._live_cache()
        undo.keep_attributes(self._runner)
        if kind == "encoder":
            manager.add(kind, [], encoder_tokens=[0])
            cache, meta = manager.prepare_encoder(cache, [kind], pad_to=tokens)
            manager.release(kind)
        else:
            cache, meta = manager.prepare(cache, {}, pad_to=tokens, prefill=kind == "prefill")
        self._runner.cache = cache
        return cache, meta

    def _check_idle(self, name: str) -> None:
        if left := self._ledger.wanted():
            raise ValueError(
                f"{name} needs an idle engine, and {left} request(s) are not done. "
                "Finish or cancel them first."
            )
        if self._ledger.busy:
            self._recovering(self._ledger.read_inbox)

    def _recovering(self, work: Callable[[], T]) -> T:
        """A step that was prepared and did not run would leave pages that pass for written.

        This is no `contextmanager`: Ctrl-C can abandon its generator, which then cleans up later.
        """
        try:
            return work()
        except BaseException:
            self._start_anew()
            raise

    @undo.uninterrupted
    def _start_anew(self) -> None:
        self._in_flight = None
        self._runner.forget()
        self._ledger.start_anew()

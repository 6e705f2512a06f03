"""Takes requests, and keeps one step on the device while it prepares the next."""

import os
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from flax import nnx

import jaxattn as ja
from jaxattn._support import undo
from jaxattn.engine._compilation import use_compilation_cache
from jaxattn.engine._delivery import Delivery
from jaxattn.engine._drafts import Draft, Drafter, with_rollback
from jaxattn.engine._intake import Intake, for_each
from jaxattn.engine._ledger import Ledger, Stats
from jaxattn.engine._model import Model, weights_of
from jaxattn.engine._requests import Request, Token, check_finished, check_request, follow
from jaxattn.engine._runner import Launched, Runner, describe, is_deleted
from jaxattn.engine._sampling import Sampling, token_set, whole
from jaxattn.engine._step import Widths
from jaxattn.engine._storage import Storage
from jaxattn.engine._text import Detokenize, Reader
from jaxattn.engine._warm_up import empty_step, shapes_of
from jaxattn.models import Adapters

T = TypeVar("T")
_GREEDY = Sampling()


class Engine:
    """Runs requests together over one cache. Every method may be called from any thread.

    It has no thread to run steps: `step`, `stream`, `generate` and `score` do the work. `add` and
    `cancel` never wait for a step, and take effect at the next one.

    Args:
        model: A `Decoder`, a `T5` or a `Model`.
        end_tokens: The stop tokens of requests that name none.
        start_token: With cross layers, the decoder's first token. Prompts go to the encoder.
        adapters: The model's LoRA adapters, which requests choose by name.
        host_bytes: The manager's host tier. With one, preempted sequences are suspended.
        cascade, batch_invariant: For `ja.with_options`.
        new_cache: Makes the cache from `spec`.
        on_compile: Called with a step's description when it is about to be compiled.
        detokenize: `ids -> str`, for a sample's new tokens. Stop strings and `Sample.text` need it.
        draft: For speculation: an `NgramDraft`, a `ModelDraft`, or `(ids, n) -> at most n ids` that
            may follow a prompt and its sample so far. It changes no token, rounding aside.
        draft_tokens: The most to guess for a sequence in a step.
        model_id, disk_path, disk_bytes: The manager's disk tier. Reusable pages go there whenever
            the engine falls idle, too.

    Attributes:
        spec: That of its cache. With a draft, `max_rollback` is raised if the layers need that.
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
        detokenize: Detokenize | None = None,
        draft: Draft | None = None,
        draft_tokens: int = 4,
        model_id: str | None = None,
        disk_path: str | os.PathLike[str] | None = None,
        disk_bytes: int = 0,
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
        for name, given in ("detokenize", detokenize), ("draft", draft):
            if given is not None and not callable(given):
                raise TypeError(f"{name} must be a function, got {type(given).__name__}.")
        ahead = min(whole("draft_tokens", draft_tokens, 1), spec.max_step_tokens - 1)
        self._draft_tokens = ahead = 0 if draft is None else ahead
        self._drafter = draft if draft is None or isinstance(draft, Drafter) else Drafter(draft)
        self.spec = spec = spec if draft is None else with_rollback(spec, ahead)
        vocab_size = whole("vocab_size", model.vocab_size, 1)
        start = token_set("start_token", {start_token} - {None}, vocab_size)
        reader = None if detokenize is None else Reader(detokenize)
        self._intake = Intake(spec, vocab_size, end_tokens, adapters, has_text=bool(reader))
        self._adapters = adapters
        self._storage = Storage(spec, host_bytes, model_id, disk_path, disk_bytes)
        widths = Widths.of(spec, vocab_size, ahead)
        self._ledger = Ledger(self._storage, widths, adapters, start, reader)
        options = {"cascade": cascade, "batch_invariant": batch_invariant}
        self._runner = Runner(model, adapters, options, on_compile, lambda: new_cache(spec), ahead)
        self._runner.live_cache()
        self._lock, self._stepping = threading.RLock(), False
        self._in_flight: Launched | None = None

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
        self._ledger.add(
            [request := self._intake.sampled(prompt, sampling, adapter=adapter, salt=salt)]
        )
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
        self._await_disk()
        check_finished([request])

    def generate(
        self,
        prompts: Iterable[Iterable[int]],
        sampling: Sampling | Sequence[Sampling] = _GREEDY,
        **options: Any,
    ) -> list[Request]:
        """Adds each prompt, with `add`'s `options`, and runs until all are done.

        `sampling` may be a list, with one for each prompt. If a request fails, the others still
        finish, and the `RuntimeError` has them all as `requests`.
        """
        given = for_each("sampling", sampling, prompts)
        return self._run(self._intake.sampled(*each, **options) for each in given)

    def score(
        self,
        prompts: Iterable[Iterable[int]],
        adapter: str | None = None,
        salt: str | bytes | None = None,
        *,
        start: int | Sequence[int] = 1,
    ) -> list[np.ndarray]:
        """Each prompt's log-probability of each of its tokens from `start` on, given those before.

        Each is float32 `[len(prompt) - start]`. They share steps with any other requests.

        Args:
            start: For all prompts or for each. To score a continuation, pass its context's length.
                Only tokens before that can be reused, so choices then read their context once.
        """
        given = for_each("start", start, prompts)
        requests = self._run(self._intake.scored(*each, adapter, salt) for each in given)
        return [request._scores.values for request in requests if request._scores]

    def set_weights(self, weights: object, *, model_id: str | None = None) -> None:
        """Swaps in a module's weights, or a tree like `Model.weights`, and drops reusable pages.

        The disk tier goes on under `model_id`, the new weights' name. With none, it is not used.
        """
        with self._lock:
            self._check_idle("set_weights")
            if isinstance(weights, nnx.Module):
                weights = weights_of(weights, self._adapters)
            self._swap_weights(weights, model_id)

    def free_cache(self) -> None:
        """Gives back the cache's memory, and the host tier's, as for a training step.

        The engine must be idle. Its next step makes an empty cache, and compiles nothing for that.
        """
        with self._lock:
            self._check_idle("free_cache")
            self._await_disk()
            self._free_cache()

    def warm_up(
        self,
        progress: Callable[[int, int, str], None] | None = None,
        *,
        persistent: bool = True,
        score: bool = False,
    ) -> None:
        """Compiles all that requests can need, calling `progress(done, total, what)` before each.

        With `persistent`, it calls `use_compilation_cache` first. With `score`, it compiles the
        steps of that method too.
        """
        runner, report = self._runner, progress or (lambda *_: None)
        with self._lock:
            self._check_idle("warm_up")
            manager = self._ledger.scheduler.manager
            shapes = shapes_of(self._ledger.scheduler, score=score)
            if persistent:
                use_compilation_cache()
            try:
                # The first runs twice: weights that are tied to devices tie the cache to them too.
                for done, shape in enumerate([shapes[0], *shapes], -1):
                    step = empty_step(manager, runner, shape)
                    if done:
                        report(max(done, 0), len(shapes) + 1, describe(step.meta, step.width))
                    runner.launch(runner.live_cache(), step, warming=done >= 0)
                report(len(shapes), len(shapes) + 1, "page copies")
                runner.cache = jax.block_until_ready(manager.warm_up(runner.live_cache()))
            except BaseException as error:
                if isinstance(error, jax.errors.JaxRuntimeError) or is_deleted(runner.cache):
                    self._start_anew()
                raise
            if self._drafter:
                self._drafter._warm_up()

    def stats(self) -> Stats:
        with self._lock:
            return self._ledger.stats()

    def _run(self, made: Iterable[Request]) -> list[Request]:
        requests = list[Request]()

        @undo.atomic
        def add_all() -> None:
            requests.extend(made)
            self._ledger.add([request for request in requests if not request.done])

        try:
            add_all()
            for request in requests:
                while not request.done:
                    self._work_for(request)
        finally:
            for request in requests:
                self.cancel(request)
        self._await_disk()
        check_finished(requests)
        return requests

    def _step(self) -> list[Token]:
        ledger, runner, tokens = self._ledger, self._runner, []
        ledger.read_inbox()
        earlier, self._in_flight = self._in_flight, None
        # Drafts and processors need the last tokens on the host, so the device has to wait.
        if earlier is not None and (self._drafter or earlier.logits is not None):
            tokens, earlier = Delivery(ledger, runner.options, earlier).tokens(), None
        if self._drafter:
            ledger.guess(self._drafter, self._draft_tokens, self._intake.vocab_size)
        while ledger.busy and self._in_flight is None:
            cache, step = ledger.scheduler.prepare(runner.live_cache())
            if step is None:
                break
            self._in_flight = runner.launch(cache, step)
        if earlier is not None:
            tokens = Delivery(ledger, runner.options, earlier).tokens()
        if self._storage.on_disk and not ledger.busy and runner.cache is not None:
            ledger.scheduler.manager.flush(runner.cache, wait=False)
        return tokens

    def _work_for(self, request: Request) -> None:
        """Takes a step, or waits briefly for the thread that is taking one."""
        if self._lock.acquire(timeout=0.005):
            try:
                if not request.done:
                    self.step()
            finally:
                self._lock.release()

    def _await_disk(self) -> None:
        if self._storage.on_disk:
            with self._lock:
                if not self.busy and self._runner.cache is not None:
                    self._ledger.scheduler.manager.flush(self._runner.cache)

    @undo.atomic
    def _swap_weights(self, weights: object, model_id: str | None) -> None:
        self._runner.set_weights(weights)
        self._ledger.scheduler.manager.drop_reusable(model_id=model_id)
        undo.keep_attributes(self._storage)
        self._storage.model_id = model_id

    @undo.uninterrupted
    def _free_cache(self) -> None:
        self._ledger.forget_pages()
        self._in_flight = None
        self._runner.free()
        if self._drafter:
            self._drafter._free_cache()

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
        if self._stepping:
            raise RuntimeError("A function that the engine calls cannot make it take a step.")
        try:
            self._stepping = True
            result, self._stepping = work(), False
        except BaseException:
            self._start_anew()
            raise
        return result

    @undo.uninterrupted
    def _start_anew(self) -> None:
        self._in_flight, self._stepping = None, False
        self._runner.forget()
        self._ledger.start_anew()

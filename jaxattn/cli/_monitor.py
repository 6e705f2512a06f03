"""Runs an engine to the end, and sums up how it went."""

import statistics
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

from jaxattn.cli._status import Status

if TYPE_CHECKING:
    from jaxattn.engine import Engine, Request


class Monitor:
    def __init__(self, status: Status) -> None:
        self._status, self._compiled = status, False
        self._seconds = self._compiling = self._fullest = 0.0

    def on_compile(self, what: str) -> None:
        self._compiled = True
        self._status.show(f"Compiling a {what}")

    def tokens(
        self, engine: "Engine", requests: list["Request"]
    ) -> Iterator[tuple[int, int, bool]]:
        """Yields `(sample, id, last)`, with the samples of all requests numbered in order."""
        first = {request: i * len(request.samples) for i, request in enumerate(requests)}
        while engine.busy:
            start, self._compiled = time.perf_counter(), False
            tokens = engine.step()
            self._seconds += (seconds := time.perf_counter() - start)
            self._compiling += seconds * self._compiled
            for pool in engine.stats().pools:
                self._fullest = max(
                    self._fullest, pool.used / (pool.used + pool.cached + pool.free)
                )
            for token in tokens:
                yield first[token.request] + token.sample, token.id, token.last
        for number, request in enumerate(requests, 1):
            if request.error is not None:
                raise request.error
            if any(sample.finish == "error" for sample in request.samples):
                raise ValueError(
                    f"the model's logits for prompt {number} were NaN or infinite. Check its "
                    "weights, or try --dtype float32 with no --kv-dtype."
                )

    def summary(self, engine: "Engine", requests: list["Request"]) -> str:
        stats = engine.stats()
        wait = statistics.median(request.first_token_seconds or 0 for request in requests)
        lines = [
            f"Generated {stats.new_tokens} tokens in {self._seconds:.2f} s: "
            f"{stats.new_tokens / self._seconds:.1f} tokens/s, "
            f"{'median ' * (len(requests) > 1)}time to first token {wait:.2f} s.",
            f"Cache: at most {self._fullest:.0%} of {engine.spec.nbytes / 2**20:.1f} MiB in use, "
            f"hit rate {stats.hit_rate:.0%}, {stats.preemptions} preemptions.",
        ]
        if stats.drafted_tokens:
            lines.append(f"Draft: {stats.accepted_tokens} of {stats.drafted_tokens} accepted.")
        if self._compiling:
            lines.append(f"Compiling took about {self._compiling:.1f} s of that; see --warm-up.")
        return "\n".join(lines)

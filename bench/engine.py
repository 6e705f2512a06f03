"""The engine against transformers' `generate`: SmolLM2-135M-Instruct, greedy, in float32.

Neither side stops at an end token, compiling is not timed, and the tokens of both are compared.
Other cases time speculation, a restart, and the host's part in a step.
"""

import functools
import math
import statistics
import tempfile
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

import jaxattn as ja
from bench.case import Row, Skip
from jaxattn import engine, models

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LARGER, SMALLER = (16, 32, 64), (8, 4, 2, 1)  # Batch sizes, each way until one is no faster.
Work = list[tuple[list[int], int]]  # Each request's prompt, and its number of new tokens.


PASSAGE = (
    "The lighthouse at the end of the harbour wall was built in 1871, after three ships were lost "
    "in a single winter. Its first keeper rowed out every evening with a can of oil and a loaf of "
    "bread. When the lamp was changed to electricity, the town kept the old brass burner, and it "
    "now stands in the window of the post office, where children press their noses to the glass."
)


@functools.cache
def _model() -> Any:
    try:
        return models.Checkpoint(MODEL).load_model(dtype="float32", scan_layers=False)
    except (models.CheckpointError, ImportError) as error:
        raise Skip(str(error)) from error


def _new_engine(**options: Any) -> engine.Engine:
    sizes: Any = {"max_seq_len": 2304, "max_tokens": 16384, "max_step_tokens": 256}
    spec = ja.CacheSpec(_model().config.layer_specs, dtype=_model().dtype, **sizes)
    return engine.Engine(_model(), spec, **options)


@functools.cache
def _ours() -> engine.Engine:
    (served := _new_engine()).warm_up(persistent=False)
    return served


@functools.cache
def _theirs() -> Any:
    try:
        import torch
        import transformers

        return transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    except (ImportError, OSError) as error:
        raise Skip(f"it needs torch, transformers and {MODEL}: {error}") from error


def _prompt(rng: np.random.Generator, length: int) -> list[int]:
    return rng.integers(100, 40_000, length).tolist()


def _run_ours(work: Work) -> list[list[int]]:
    served, salt = _ours(), str(time.time_ns())  # Nothing is reused from an earlier run.
    requests = [served.add(ids, engine.Sampling(max_new_tokens=n), salt=salt) for ids, n in work]
    while served.busy:
        served.step()
    return [request.tokens for request in requests]


def _run_theirs(work: Work, batch_size: int, seconds: float = math.inf) -> list[list[int]] | None:
    """Batches prompts of similar lengths, to spare padding. Gives up after `seconds`."""
    import torch

    deadline, results = time.perf_counter() + seconds, {}
    order = sorted(range(len(work)), key=lambda index: len(work[index][0]))
    for start in range(0, len(work), batch_size):
        batch = {index: work[index] for index in order[start : start + batch_size]}
        width = max(len(ids) for ids, _ in batch.values())
        inputs = torch.tensor([[0] * (width - len(ids)) + ids for ids, _ in batch.values()])
        out = _theirs().generate(
            inputs,
            attention_mask=(inputs > 0).long(),
            max_new_tokens=max(new for _, new in batch.values()),
            max_time=min(deadline - time.perf_counter(), 1e6),
            do_sample=False,
            eos_token_id=None,
            pad_token_id=0,
        )
        if time.perf_counter() > deadline:
            return None
        for row, (index, (_, new)) in zip(out.tolist(), batch.items(), strict=True):
            results[index] = row[width : width + new]
    return [results[index] for index in range(len(work))]


def _timed(run: Callable[..., Any], *args: Any) -> tuple[float, Any]:
    start = time.perf_counter()
    result = run(*args)
    return time.perf_counter() - start, result


def _rows(group: str, work: Work, ours: Any, theirs: Any, name: str, note: str = "") -> list[Row]:
    """`ours` and `theirs` are seconds and tokens. Rounding may flip a near tie, but rarely."""
    same = sum(a == b for a, b in zip(ours[1], theirs[1], strict=True))
    if same < 0.9 * len(work):
        raise AssertionError(f"only {same} of {len(work)} requests have transformers' tokens")
    tokens = sum(new for _, new in work)
    verdict = f"{theirs[0] / ours[0]:.2f}x; {same} of {len(work)} with the same tokens"
    return [
        {"group": group, "name": name, "value": tokens / seconds, "unit": "tokens/s", "note": note}
        for name, seconds, note in (("jaxattn", ours[0], verdict), (name, theirs[0], note))
    ]


def _warm_up() -> None:
    for run in functools.partial(_run_theirs, batch_size=1), _run_ours:
        run([([100] * 32, 4)])


def _single_stream() -> list[Row]:
    _warm_up()
    work = [(_prompt(np.random.default_rng(1), 32), 64)]
    rounds = [(_timed(_run_ours, work), _timed(_run_theirs, work, 1)) for _ in range(5)]
    ours, theirs = (sorted(side)[2] for side in zip(*rounds, strict=True))
    return _rows("engine: one stream, 32 tokens in and 64 out", work, ours, theirs, "transformers")


def _mixed() -> list[Row]:
    """Lengths are log-uniform and independent."""
    _warm_up()
    rng = np.random.default_rng(0)
    lengths = np.exp(rng.uniform(np.log([16, 8]), np.log([256, 128]), (64, 2))).round().astype(int)
    work = [(_prompt(rng, prompt), new) for prompt, new in lengths.tolist()]
    ours, best, best_size = _timed(_run_ours, work), (math.inf, None), 0
    tried = []
    for sizes in LARGER, SMALLER:
        for size in sizes:
            tried.append(size)
            if (result := _timed(_run_theirs, work, size, best[0]))[1] is None:
                break
            best, best_size = result, size
        if best_size != LARGER[0]:
            break
    group = "engine: 64 requests, 16 to 256 tokens in and 8 to 128 out"
    note = f"the best of batch sizes {sorted(tried)}"
    return _rows(group, work, ours, best, f"transformers, batch {best_size}", note)


def _cached_prefix() -> list[Row]:
    served, rng = _ours(), np.random.default_rng(2)

    def first_token(prefix: list[int], reused: int) -> float:
        [request] = served.generate([prefix + _prompt(rng, 32)], engine.Sampling(max_new_tokens=2))
        assert request.reused_tokens == reused and request.first_token_seconds
        return request.first_token_seconds

    prefixes = [_prompt(rng, 2048) for _ in range(3)]
    rounds = [(first_token(prefix, 0), first_token(prefix, 2048)) for prefix in prefixes]
    cold, warm = map(statistics.median, zip(*rounds, strict=True))
    row = {"group": "engine: time to first token, 2048 + 32 tokens in", "unit": "ms"}
    return [
        row | {"name": "prefix cached", "value": 1e3 * warm, "note": f"{cold / warm:.1f}x sooner"},
        row | {"name": "nothing cached", "value": 1e3 * cold},
    ]


def _speculation() -> list[Row]:
    """The first round compiles, and the median of three more counts."""
    engines = _new_engine(), _new_engine(draft=engine.NgramDraft())
    tokenizer, rows = models.Checkpoint(MODEL).load_tokenizer(), []
    copying, drawn = f"{PASSAGE}\n\n{PASSAGE}\n\nThe", {"temperature": 1.0, "seed": 0}
    tasks: Any = {"copy a passage": (copying, {}), "write on at temperature 1": (PASSAGE, drawn)}
    for task, (text, options) in tasks.items():
        job = [tokenizer.encode(text)], engine.Sampling(max_new_tokens=72, **options)
        before = engines[1].stats()
        rounds = [[_timed(each.generate, *job) for each in engines] for _ in range(4)]
        if any(plain[0].tokens != drafted[0].tokens for (_, plain), (_, drafted) in rounds):
            raise AssertionError("speculation changed a token")
        slow, fast = (
            statistics.median(s for s, _ in side) for side in zip(*rounds[1:], strict=True)
        )
        after = engines[1].stats()
        accepted = after.accepted_tokens - before.accepted_tokens
        share = accepted / max(after.drafted_tokens - before.drafted_tokens, 1)
        row = {"group": f"engine: {task}, 72 tokens out", "unit": "tokens/s"}
        note = f"{slow / fast:.2f}x; {share:.0%} of its guesses accepted"
        rows += [row | {"name": "NgramDraft", "value": 72 / fast, "note": note}]
        rows += [row | {"name": "no draft", "value": 72 / slow}]
    return rows


def _restart() -> list[Row]:
    """`free_cache` leaves an engine as a restart would, but for its compiled steps."""
    rng = np.random.default_rng(3)
    with tempfile.TemporaryDirectory() as folder:
        served = _new_engine(model_id=MODEL, disk_path=folder, disk_bytes=2**30)

        def first_token(prompt: list[int], reused: int) -> float:
            served.free_cache()
            [request] = served.generate([prompt], engine.Sampling(max_new_tokens=2))
            assert (request.reused_tokens or 0) >= reused and request.first_token_seconds
            return request.first_token_seconds

        prompts = [_prompt(rng, 2048) for _ in range(4)]
        rounds = [(first_token(prompt, 0), first_token(prompt, 2032)) for prompt in prompts]
    cold, warm = map(statistics.median, zip(*rounds[1:], strict=True))
    row = {"group": "engine: time to first token with an empty cache, 2048 tokens in", "unit": "ms"}
    return [
        row | {"name": "on disk", "value": 1e3 * warm, "note": f"{cold / warm:.1f}x sooner"},
        row | {"name": "not on disk", "value": 1e3 * cold},
    ]


class _Timed:
    """A function, and the CPU time that this thread has spent in it."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function, self.seconds = function, 0.0

    def __call__(self, *args: Any, **options: Any) -> Any:
        start = time.thread_time()
        result = self._function(*args, **options)
        self.seconds += time.thread_time() - start
        return result


def _host_time(arrays: int) -> list[Row]:
    """`Engine.step` for 64 decoding sequences, against its own `prepare` and a bare manager's.

    Times are the calling thread's CPU time, which leaves out the device's work and other
    processes'. The engine and the bare manager take turns at rounds of 64 steps, and each figure is
    the mean of its best round. The model only adds up its `arrays` weights, since on a CPU a real
    one would push the engine out of the caches, and JAX's time to launch it goes by their number.
    """
    seqs, steps, rounds = 64, 64, 40

    def apply(weights: Any, tokens: Any, cache: Any, meta: Any, rows: Any) -> Any:
        return tokens[rows, None] * sum(weights), cache

    model = engine.Model(apply, [np.ones((1, 64), np.float32)] * arrays, vocab_size=64)
    spec = ja.CacheSpec([ja.LayerSpec(1, 1)], max_seq_len=4096, max_seqs=seqs)
    served, manager = engine.Engine(model, spec), ja.CacheManager(spec)
    cache = ja.KVCache.create(spec)
    for seq in range(seqs):
        prompt = [seq] * (1 + seq % 16)
        served.add(prompt, engine.Sampling(max_new_tokens=4000, temperature=1, top_p=0.9))
        manager.add(seq, prompt)
        cache, _ = manager.prepare(cache, {seq: len(prompt)})
    while len(served.step()) < seqs:
        pass

    own: Any = served._ledger.scheduler.manager
    step, inside, bare = timers = _Timed(served.step), _Timed(own.prepare), _Timed(manager.prepare)
    own.prepare, totals = inside, [[0.0] * 3]
    for _ in range(rounds):
        for _ in range(steps):
            if len(step()) != seqs:
                raise AssertionError("a sequence has stopped")
        for _ in range(steps):
            for seq in range(seqs):
                manager.extend(seq, [1])
            cache, meta = bare(cache, dict.fromkeys(range(seqs), 1))
            jax.block_until_ready(meta.positions)
        totals.append([timer.seconds for timer in timers])
    whole, *parts = (1e6 * np.diff(totals, axis=0).min(axis=0) / steps).tolist()
    row = {"group": f"engine: host time to decode 64, {arrays} arrays of weights", "unit": "µs"}
    return [row | {"name": "Engine.step", "value": whole}] + [
        row | {"name": name, "value": part, "note": f"the step is {whole / part:.2f}x"}
        for name, part in zip(("prepare, in those steps", "prepare, alone"), parts, strict=True)
    ]


CASES = {
    "single stream": _single_stream,
    "cached prefix": _cached_prefix,
    "64 requests": _mixed,
    "speculation": _speculation,
    "restart": _restart,
    "host time": functools.partial(_host_time, 12),  # As many as Llama-3-8B has, scanned.
    "host time, unrolled": functools.partial(_host_time, 291),
}

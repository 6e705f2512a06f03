"""The engine against transformers' `generate`: SmolLM2-135M-Instruct, greedy, in float32.

Neither side stops at an end token, compiling is not timed, and the tokens of both are compared.
"""

import functools
import math
import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np

import jaxattn as ja
from bench.case import Row, Skip
from jaxattn import engine, models

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LARGER, SMALLER = (16, 32, 64), (8, 4, 2, 1)  # Batch sizes, each way until one is no faster.
Work = list[tuple[list[int], int]]  # Each request's prompt, and its number of new tokens.


@functools.cache
def _ours() -> engine.Engine:
    try:
        model = models.Checkpoint(MODEL).load_model(dtype="float32", scan_layers=False)
    except (models.CheckpointError, ImportError) as error:
        raise Skip(str(error)) from error
    spec = ja.CacheSpec(
        model.config.layer_specs,
        max_seq_len=2304,
        max_tokens=16384,
        max_step_tokens=256,
        dtype=model.dtype,
    )
    served = engine.Engine(model, spec)
    served.warm_up(persistent=False)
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


CASES = {"single stream": _single_stream, "cached prefix": _cached_prefix, "64 requests": _mixed}

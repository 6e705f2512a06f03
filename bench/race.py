"""Times ways to do one job on the CPU, side by side."""

import importlib.util
import random
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from bench.case import Row

Contestant = Callable[[], Any]

OURS = "jaxattn xla"
# Idle threads spin for a while before they sleep, on cores that the next contestant needs.
_PAUSE_SECONDS = 0.02


def race(contestants: dict[str, Contestant], *, rounds: int) -> dict[str, float]:
    """Each one's median in ms. They take turns in random order, so noise falls on all alike."""
    times: dict[str, list[float]] = {name: [] for name in contestants}
    shuffle = random.Random(0).sample
    for _ in range(rounds):
        for name, contestant in shuffle(list(contestants.items()), len(contestants)):
            time.sleep(_PAUSE_SECONDS)
            start = time.perf_counter()
            jax.block_until_ready(contestant())
            times[name].append(1e3 * (time.perf_counter() - start))
    return {name: statistics.median(values) for name, values in times.items()}


def rows_of(group: str, values: dict[str, float], note: str, unit: str = "ms") -> list[Row]:
    return [
        {"group": group, "name": name, "value": value, "unit": unit, "note": note}
        for name, value in values.items()
    ]


def torch_or_none() -> Any:
    return importlib.import_module("torch") if importlib.util.find_spec("torch") else None


def to_torch(x: np.ndarray) -> Any:
    torch = torch_or_none()
    return torch.from_numpy(x.astype(np.float32)).to(getattr(torch, x.dtype.name))

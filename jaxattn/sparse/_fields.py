"""Checks of a config's values. Each returns one form for all the ways to write the same thing."""

import difflib
import math
import numbers
import reprlib
from collections.abc import Collection, Mapping
from typing import Any

from jaxattn._core import checks


def number(name: str, value: Any, *, least: float = 0, most: float = math.inf) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, got {reprlib.repr(value)}.")
    real: Any = value
    if not (least <= real <= most and abs(real) < 1e300):
        bounds = f"at least {least} and finite" if most == math.inf else f"from {least} to {most}"
        raise ValueError(f"{name} must be {bounds}, got {reprlib.repr(value)}.")
    return float(value)


def whole(name: str, value: Any, *, least: int = 1) -> int:
    if number(name, value, least=least, most=checks.MAX_SEQ_LEN) % 1:
        raise ValueError(f"{name} must be a whole number, got {value}.")
    return int(value)


def one_of(name: str, value: Any, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} cannot be {reprlib.repr(value)}. {nearest(value, choices)}")
    return value


def mapping(name: str, value: Any, keys: Collection[str]) -> Mapping[str, Any]:
    """`value`, if it has no keys but these."""
    if not isinstance(value, Mapping):
        raise TypeError(f"{name} must be a mapping of {list(keys)}, got {reprlib.repr(value)}.")
    for key in value:
        if key not in keys:
            raise ValueError(f"{name} has no field {reprlib.repr(key)}. {nearest(key, keys)}")
    return value


def closest(word: Any, choices: Collection[str], cutoff: float = 0.6) -> str | None:
    word = str(word)[:100].strip().lower()
    close = difflib.get_close_matches(word, choices, n=1, cutoff=cutoff)
    return next(iter(close or [c for c in choices if len(word) > 2 and word in c]), None)


def nearest(word: Any, choices: Collection[str]) -> str:
    """A sentence or two on what to write in place of `word`."""
    guess = closest(word, choices)
    return (f"Did you mean {guess!r}? " if guess else "") + f"Choose from: {', '.join(choices)}."

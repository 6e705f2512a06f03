"""Checked reading of the settings in a checkpoint's JSON files."""

import dataclasses
import json
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from jaxattn.models._errors import CheckpointError

T = TypeVar("T")
# Far beyond any model. Lists and tables of these lengths are made before the weights are checked.
MAX_LAYERS, MAX_SIZE = 2**10, 2**24
_MAX_NUMBER = 3e38  # About float32's.


@dataclasses.dataclass(frozen=True)
class Settings:
    """A JSON object. Each reader gives its `default` for a key that is absent or null.

    Attributes:
        file: Where it came from, for errors.
        prefix: The keys that lead to it in that file, for errors.
        subject: What the file describes, for errors.
    """

    values: Mapping[str, object]
    file: str = "config.json"
    prefix: str = ""
    subject: str = "a model"

    def get(self, key: str, default: object = None) -> Any:
        return default if self.values.get(key) is None else self.values[key]

    def with_defaults(self, defaults: Mapping[str, object]) -> "Settings":
        """Fills in the keys that are absent. A null stays, as it often turns a feature off."""
        return dataclasses.replace(self, values={**defaults, **self.values})

    def preferring(self, key: str, other: str) -> str:
        """Of two names for one setting, `key` if it is set."""
        return key if self.has(key) else other

    def renamed(self, **keys: str) -> "Settings":
        """Each keyword takes the value of the key that it is given, where that one is set."""
        found = {key: self.get(other) for key, other in keys.items() if self.has(other)}
        return dataclasses.replace(self, values={**self.values, **found})

    def read(self, key: str, kind: type[T], expected: str, default: T | None = None) -> T:
        value = self.get(key, default)
        if type(value) is not kind:
            raise self.invalid(key, expected)
        return value

    def section(self, key: str) -> "Settings":
        """The object under `key`; empty if there is none."""
        values = self.read(key, dict, "an object", {})
        return dataclasses.replace(self, values=values, prefix=f"{self.prefix}{key}.")

    def flag(self, key: str, default: bool = False) -> bool:
        return self.read(key, bool, "true or false", default)

    def number(self, key: str, default: float | None = None, *, zero: bool = False) -> float:
        """A number that float32 holds, above 0 or, with `zero`, from 0."""
        value = self.get(key, default)
        if type(value) not in (int, float) or not value >= 0 or not (value or zero):
            raise self.invalid(key, "0 or more" if zero else "a positive number")
        if value > _MAX_NUMBER:
            raise self.invalid(key, f"at most {_MAX_NUMBER}")
        return value

    def count(
        self, key: str, default: int | None = None, *, zero: bool = False, most: float = MAX_SIZE
    ) -> int:
        value = self.number(key, default, zero=zero)
        if value > most:
            raise self.invalid(key, f"at most {most}")
        if value != int(value):
            raise self.invalid(key, "a whole number")
        return int(value)

    def length(self, key: str, default: int | None = None) -> int:
        """A number of positions. Nothing is allocated for it, so it may be huge."""
        return self.count(key, default, most=_MAX_NUMBER)

    def optional_number(self, key: str) -> float | None:
        return float(self.number(key)) if self.has(key) else None

    def indices(self, key: str) -> list[int]:
        values = self.read(key, list, "a list of layer numbers", [])
        if any(type(value) is not int for value in values):
            raise self.invalid(key, "a list of layer numbers")
        return values

    def has(self, key: str) -> bool:
        return self.get(key) is not None

    def require(self, implemented: Mapping[str, Sequence[object]]) -> None:
        """Refuses each of these keys unless it is null, empty, or has one of the given values."""
        for key, values in implemented.items():
            if self.get(key) not in (None, {}, [], *values):
                raise self.not_implemented(key, values)

    def warn_if_set(self, key: str, why: str) -> None:
        if self.has(key):
            warnings.warn(f"{self._quote(key)}, which is not applied. {why}", stacklevel=2)

    def invalid(self, key: str, expected: str) -> CheckpointError:
        return CheckpointError(f"{self._quote(key)}, but it must be {expected}.")

    def not_implemented(self, key: str, implemented: Sequence[object] = ()) -> CheckpointError:
        fix = f"with {' or '.join(map(json.dumps, implemented))}" if implemented else "without it"
        return CheckpointError(
            f"{self._quote(key)}, which is not implemented. Use {self.subject} {fix}."
        )

    def _quote(self, key: str) -> str:
        return f"{self.file} has {self.prefix}{key}={json.dumps(self.get(key))}"

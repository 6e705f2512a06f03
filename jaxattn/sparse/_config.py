"""User configs, which are checked when they are made and lowered once."""

import abc
from typing import Any, ClassVar

from jaxattn.sparse._params import Params


class Config(abc.ABC):
    """An algorithm as users describe it. Subclass it as a frozen dataclass."""

    algorithm: ClassVar[str]

    @abc.abstractmethod
    def lower(self) -> Params:
        """The static form, which leaves out whatever has no effect."""


def checked_params(name: str, value: Any) -> Params | None:
    """`value`, where only lowered params belong."""
    if isinstance(value, Config):
        raise TypeError(
            f"{name} takes lowered params, and this {type(value).__name__} is a user config. Lower "
            f"it once, outside jit: {name}=config.lower(), or pass spec.sparse."
        )
    if value is not None and not isinstance(value, Params):
        raise TypeError(
            f"{name} must be ja.sparse.Params, got {type(value).__name__}. From a dict, lower one "
            "with ja.sparse.from_dict(...).lower()."
        )
    try:
        hash(value)
    except TypeError:
        raise TypeError(
            f"{name} is not hashable. Make {type(value).__name__} a frozen dataclass, with tuples "
            "in place of lists."
        ) from None
    return value

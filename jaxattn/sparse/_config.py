"""User configs, which are checked when they are made and lowered once."""

import abc
import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar, TypeVar

from jaxattn.sparse import _fields
from jaxattn.sparse._params import Params
from jaxattn.sparse._unread import warn_of_unread

SECTION = "sparse_attention_config"


class Config(abc.ABC):
    """An algorithm as users describe it. Subclass it as a frozen dataclass.

    Attributes:
        algorithm: Its name, in lower case, for `from_dict`.
    """

    algorithm: ClassVar[str]

    @abc.abstractmethod
    def lower(self) -> Params:
        """The static form, which leaves out whatever has no effect."""

    @classmethod
    def checkpoint_fields(
        cls, checkpoint: Mapping[str, Any], given: Mapping[str, Any]
    ) -> Mapping[str, Any]:
        """Fields from a model's config.json. Those that are `given` replace them."""
        return {}


_C = TypeVar("_C", bound=type[Config])
_REGISTERED: dict[str, Any] = {}


def register(config: _C) -> _C:
    """A class decorator that lets `from_dict` and `load` find a config by its `algorithm`."""
    if not (isinstance(config, type) and issubclass(config, Config)):
        raise TypeError(f"register takes a subclass of ja.sparse.Config, got {config!r}.")
    name, kind = getattr(config, "algorithm", None), config.__name__
    if not dataclasses.is_dataclass(config):
        raise TypeError(f"{kind} must be a dataclass. Put @register above @dataclass(frozen=True).")
    if not isinstance(name, str) or name != name.lower():
        raise TypeError(f"{kind} needs a name in lower case: algorithm = 'my_algorithm'.")
    old = _REGISTERED.get(name, config)
    if (old.__module__, old.__name__) != (config.__module__, kind):  # A notebook may redefine it.
        raise ValueError(f"algorithm={name!r} is taken by {old.__name__}. Choose another name.")
    _REGISTERED[name] = config
    return config


def from_dict(options: Mapping[str, Any], *, checkpoint: Mapping[str, Any] | None = None) -> Config:
    """The config of `options["algorithm"]`, with the other entries as its fields.

    `options` may also be all of TensorRT-LLM's, of which only `sparse_attention_config` is read.
    Other settings that would change the result give a warning. Whatever is wrong is a `ValueError`.

    `checkpoint` is what the model's config.json holds. It supplies the fields that `options` leaves
    out: DSA's sizes, and skip-softmax's calibration, target and dense layers.
    """
    if not isinstance(checkpoint, Mapping | None):
        raise TypeError(
            f"checkpoint must be the dict in a config.json, got {type(checkpoint).__name__}. For a "
            "jaxattn.models.Checkpoint, use its sparse_config."
        )
    if not isinstance(options, Mapping):
        raise TypeError(
            f"options must be a dict, got {type(options).__name__}. For a file or JSON text, use "
            "ja.sparse.load."
        )
    given, beside = (options[SECTION], options) if SECTION in options else (options, {})
    if not isinstance(given, Mapping):
        raise ValueError(f"{SECTION} must have fields, indented under it, such as `algorithm`.")
    if "algorithm" not in given:
        raise ValueError(_no_algorithm(given))
    name = given["algorithm"]
    name = _fields.one_of("algorithm", name.lower() if isinstance(name, str) else name, _REGISTERED)
    names = [field.name for field in dataclasses.fields(_REGISTERED[name]) if field.init]
    fields = {key: value for key, value in given.items() if key != "algorithm"}
    _fields.mapping(name, fields, names)
    if strays := [key for key in names if key in beside]:
        raise ValueError(f"{strays[0]} is beside {SECTION}. Indent it, so that it is inside.")
    try:
        if checkpoint is not None:
            own = {key: value for key, value in fields.items() if value is not None}
            found = _REGISTERED[name].checkpoint_fields(checkpoint, own)
            fields |= {key: x for key, x in found.items() if x is not None and key not in own}
        config = _REGISTERED[name](**fields)
    except TypeError as error:
        raise ValueError(str(error)) from error
    warn_of_unread(beside)
    return config


def _no_algorithm(given: Mapping[str, Any]) -> str:
    if "config_groups" in given:
        return (
            "This is a checkpoint's calibration, which is read from the model's own config.json. "
            'To use it, give the config {"algorithm": "skip_softmax"}, with any target_sparsity.'
        )
    for key in given:
        if meant := _fields.closest(key, ("algorithm", SECTION), cutoff=0.8):
            return f"There is no field {key!r}. Did you mean {meant!r}?"
    return f"There is no `algorithm`, alone or in a {SECTION}. {_fields.nearest('', _REGISTERED)}"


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

"""Sparse attention: user configs, and the static params that they are lowered to."""

from jaxattn.sparse._config import Config, from_dict, register
from jaxattn.sparse._configs import DSAConfig, RocketConfig, SkipSoftmaxConfig, StreamingConfig
from jaxattn.sparse._files import load
from jaxattn.sparse._params import Call, ChosenKeys, ChosenPages, Keeps, Params, StateSpec

__all__ = [
    "Call",
    "ChosenKeys",
    "ChosenPages",
    "Config",
    "DSAConfig",
    "Keeps",
    "Params",
    "RocketConfig",
    "SkipSoftmaxConfig",
    "StateSpec",
    "StreamingConfig",
    "from_dict",
    "load",
    "register",
]

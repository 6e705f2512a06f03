"""Sparse attention: user configs, and the static params that they are lowered to."""

from jaxattn.sparse._config import Config
from jaxattn.sparse._params import Call, ChosenKeys, ChosenPages, Params

__all__ = ["Call", "ChosenKeys", "ChosenPages", "Config", "Params"]

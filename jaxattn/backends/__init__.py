"""Backends compute attention. `register` adds your own."""

from jaxattn._batch import Batch, Pages
from jaxattn.backends._base import Backend, Problem
from jaxattn.backends._describe import describe
from jaxattn.backends._registry import get, names, register, select, unregister

__all__ = [
    "Backend",
    "Batch",
    "Pages",
    "Problem",
    "describe",
    "get",
    "names",
    "register",
    "select",
    "unregister",
]

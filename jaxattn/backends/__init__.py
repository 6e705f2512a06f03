"""Backends compute attention. `register` adds your own."""

from jaxattn._core.batch import Batch, Pages
from jaxattn.backends._base import FEATURES, Backend, Problem
from jaxattn.backends._choice import select
from jaxattn.backends._describe import describe
from jaxattn.backends._per_phase import PerPhase
from jaxattn.backends._registry import get, names, register, unregister
from pallas_kernels.scoring import Scoring
from pallas_kernels.sight import Sight

__all__ = [
    "FEATURES",
    "Backend",
    "Batch",
    "Pages",
    "PerPhase",
    "Problem",
    "Scoring",
    "Sight",
    "describe",
    "get",
    "names",
    "register",
    "select",
    "unregister",
]

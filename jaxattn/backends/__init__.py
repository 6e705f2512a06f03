"""Backends compute attention. `register` adds your own."""

from jaxattn._core.batch import Batch, Pages
from jaxattn.backends._base import FEATURES, Backend, Problem
from jaxattn.backends._choice import select
from jaxattn.backends._describe import describe
from jaxattn.backends._per_phase import PerPhase
from jaxattn.backends._recurrence import Recurrence
from jaxattn.backends._registry import get, names, register, unregister
from pallas_kernels.backward.operands import Backward, Gradients, Wanted
from pallas_kernels.recurrent.operands import Convolved, Gated, States
from pallas_kernels.scoring import Scoring
from pallas_kernels.sight import Sight

__all__ = [
    "FEATURES",
    "Backend",
    "Backward",
    "Batch",
    "Convolved",
    "Gated",
    "Gradients",
    "Pages",
    "PerPhase",
    "Problem",
    "Recurrence",
    "Scoring",
    "Sight",
    "States",
    "Wanted",
    "describe",
    "get",
    "names",
    "register",
    "select",
    "unregister",
]

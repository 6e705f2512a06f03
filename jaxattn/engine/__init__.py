"""A small engine: continuous batching over one paged cache, with sampling on the device."""

from jaxattn._support import versions

versions.check_flax()

from jaxattn.engine._calibration import calibrate
from jaxattn.engine._compilation import use_compilation_cache
from jaxattn.engine._drafts import NgramDraft
from jaxattn.engine._engine import Engine
from jaxattn.engine._ledger import Stats
from jaxattn.engine._model import Model
from jaxattn.engine._model_draft import ModelDraft
from jaxattn.engine._requests import Request, Sample, Token
from jaxattn.engine._sampling import Sampling
from jaxattn.engine._sizing import size_cache

__all__ = [
    "Engine",
    "Model",
    "ModelDraft",
    "NgramDraft",
    "Request",
    "Sample",
    "Sampling",
    "Stats",
    "Token",
    "calibrate",
    "size_cache",
    "use_compilation_cache",
]

"""Real models on the paged cache, and their Hugging Face checkpoints."""

from jaxattn._support import versions

versions.check_flax()

from jaxattn.models._adapters import Adapter, Adapters
from jaxattn.models._checkpoint import Checkpoint
from jaxattn.models._config import DecoderConfig
from jaxattn.models._decoder import Decoder
from jaxattn.models._errors import CheckpointError
from jaxattn.models._t5 import T5, T5Config

__all__ = [
    "T5",
    "Adapter",
    "Adapters",
    "Checkpoint",
    "CheckpointError",
    "Decoder",
    "DecoderConfig",
    "T5Config",
]

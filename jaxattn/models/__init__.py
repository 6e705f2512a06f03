"""Real models on the paged cache, and their Hugging Face checkpoints."""

from jaxattn.models._adapters import Adapter, Adapters
from jaxattn.models._checkpoint import Checkpoint
from jaxattn.models._config import DecoderConfig
from jaxattn.models._decoder import Decoder
from jaxattn.models._errors import CheckpointError

__all__ = ["Adapter", "Adapters", "Checkpoint", "CheckpointError", "Decoder", "DecoderConfig"]

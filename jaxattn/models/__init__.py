"""Real models on the paged cache, and their Hugging Face checkpoints."""

from jaxattn.models._checkpoint import Checkpoint
from jaxattn.models._config import LlamaConfig
from jaxattn.models._errors import CheckpointError
from jaxattn.models._llama import Llama

__all__ = ["Checkpoint", "CheckpointError", "Llama", "LlamaConfig"]

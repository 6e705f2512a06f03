"""Flax NNX layers that attend, or recur, through a `KVCache`."""

from jaxattn._support import versions

versions.check_flax()

from jaxattn.nn._attention import Attention
from jaxattn.nn._experts import Experts
from jaxattn.nn._indexer import Indexer
from jaxattn.nn._latent import LatentAttention
from jaxattn.nn._linear import Linear, matmul_precision
from jaxattn.nn._lora import LoraSlots
from jaxattn.nn._norm import RMSNorm
from jaxattn.nn._recurrent import GatedDeltaNet, Mamba2, ShortConv
from jaxattn.nn._rope import LinearScaling, Llama3Scaling, ProportionalScaling, Rope, YarnScaling
from jaxattn.nn._shared import SharedKeys

__all__ = [
    "Attention",
    "Experts",
    "GatedDeltaNet",
    "Indexer",
    "LatentAttention",
    "Linear",
    "LinearScaling",
    "Llama3Scaling",
    "LoraSlots",
    "Mamba2",
    "ProportionalScaling",
    "RMSNorm",
    "Rope",
    "SharedKeys",
    "ShortConv",
    "YarnScaling",
    "matmul_precision",
]

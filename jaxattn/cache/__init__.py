"""The KV cache: its description, its arrays, and the two sources of a step's metadata."""

from jaxattn.cache._fixed import metadata
from jaxattn.cache._manager import CacheManager
from jaxattn.cache._pytrees import AttentionMetadata, KVCache
from jaxattn.cache._spec import CacheSpec, LayerSpec, PoolSpec

__all__ = [
    "AttentionMetadata",
    "CacheManager",
    "CacheSpec",
    "KVCache",
    "LayerSpec",
    "PoolSpec",
    "metadata",
]

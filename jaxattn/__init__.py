"""Paged attention and KV caches for LLM inference in JAX."""

from jaxattn import backends
from jaxattn._attend import attend, plan
from jaxattn._errors import CacheFull, Unsupported
from jaxattn._masks import Causal, Full
from jaxattn._paged import append_pages, paged_attention
from jaxattn.cache import (
    AttentionMetadata,
    CacheManager,
    CacheSpec,
    CacheStats,
    KVCache,
    LayerSpec,
    PlaneSpec,
    PoolSpec,
    PoolStats,
    advance,
    encoder_metadata,
    keep_path,
    metadata,
)

__all__ = [
    "AttentionMetadata",
    "CacheFull",
    "CacheManager",
    "CacheSpec",
    "CacheStats",
    "Causal",
    "Full",
    "KVCache",
    "LayerSpec",
    "PlaneSpec",
    "PoolSpec",
    "PoolStats",
    "Unsupported",
    "advance",
    "append_pages",
    "attend",
    "backends",
    "encoder_metadata",
    "keep_path",
    "metadata",
    "paged_attention",
    "plan",
]

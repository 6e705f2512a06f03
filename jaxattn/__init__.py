"""Paged attention and KV caches for LLM inference in JAX."""

from jaxattn._support import versions  # noqa: F401

# isort: split
from jaxattn import backends, sparse
from jaxattn._core.biases import Alibi, RelativeBias
from jaxattn._core.checked import checked
from jaxattn._core.custom import CustomMask, CustomScore
from jaxattn._core.errors import CacheFull, Unsupported
from jaxattn._core.formats import Quantized
from jaxattn._core.masks import Cached, Causal, Full, ImageSpans, Tree
from jaxattn._core.merge import merge_attention
from jaxattn._ops.attend import append, attend, plan, with_options
from jaxattn._ops.dot_product import dot_product_attention
from jaxattn._ops.paged import append_pages, paged_attention
from jaxattn._ops.ragged import ragged_attention
from jaxattn._ops.recurrent import causal_conv, gated_delta_rule, mamba2, read_state, write_state
from jaxattn._support.memory import free_bytes
from jaxattn.cache import (
    AttentionMetadata,
    CacheEvent,
    CacheManager,
    CacheSpec,
    CacheStats,
    DataShards,
    ExportedPages,
    KVCache,
    LayerSpec,
    PlaneSpec,
    PoolSpec,
    PoolStats,
    RecurrentSpec,
    advance,
    calibrated,
    encoder_metadata,
    keep_path,
    metadata,
    take_rows,
    uncached,
)

__all__ = [
    "Alibi",
    "AttentionMetadata",
    "CacheEvent",
    "CacheFull",
    "CacheManager",
    "CacheSpec",
    "CacheStats",
    "Cached",
    "Causal",
    "CustomMask",
    "CustomScore",
    "DataShards",
    "ExportedPages",
    "Full",
    "ImageSpans",
    "KVCache",
    "LayerSpec",
    "PlaneSpec",
    "PoolSpec",
    "PoolStats",
    "Quantized",
    "RecurrentSpec",
    "RelativeBias",
    "Tree",
    "Unsupported",
    "advance",
    "append",
    "append_pages",
    "attend",
    "backends",
    "calibrated",
    "causal_conv",
    "checked",
    "dot_product_attention",
    "encoder_metadata",
    "free_bytes",
    "gated_delta_rule",
    "keep_path",
    "mamba2",
    "merge_attention",
    "metadata",
    "paged_attention",
    "plan",
    "ragged_attention",
    "read_state",
    "sparse",
    "take_rows",
    "uncached",
    "with_options",
    "write_state",
]

"""The KV cache: its description, its arrays, and the sources of a step's metadata."""

from jaxattn._core.formats import PlaneSpec
from jaxattn._core.layer_spec import LayerSpec
from jaxattn._core.recurrent_spec import RecurrentSpec
from jaxattn.cache._ahead import advance
from jaxattn.cache._calibration import calibrated
from jaxattn.cache._fixed import encoder_metadata, metadata
from jaxattn.cache._kv_cache import KVCache
from jaxattn.cache._manager.manager import CacheManager
from jaxattn.cache._manager.stats import CacheStats, PoolStats
from jaxattn.cache._manager.store.events import CacheEvent
from jaxattn.cache._manager.store.exported import ExportedPages
from jaxattn.cache._metadata import AttentionMetadata
from jaxattn.cache._paths import keep_path
from jaxattn.cache._pools import PoolSpec
from jaxattn.cache._rows import take_rows
from jaxattn.cache._shards import DataShards
from jaxattn.cache._spec import CacheSpec
from jaxattn.cache._uncached import uncached

__all__ = [
    "AttentionMetadata",
    "CacheEvent",
    "CacheManager",
    "CacheSpec",
    "CacheStats",
    "DataShards",
    "ExportedPages",
    "KVCache",
    "LayerSpec",
    "PlaneSpec",
    "PoolSpec",
    "PoolStats",
    "RecurrentSpec",
    "advance",
    "calibrated",
    "encoder_metadata",
    "keep_path",
    "metadata",
    "take_rows",
    "uncached",
]

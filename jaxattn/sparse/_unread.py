"""Warns of the settings in a TensorRT-LLM options file that change its results, and not ours."""

import reprlib
import warnings
from collections.abc import Mapping
from typing import Any

_KV_DTYPE = "Pass CacheSpec(kv_dtype=), or --kv-dtype."
_EQUIVALENTS = {
    "kv_cache_config.dtype": _KV_DTYPE,
    "kv_cache_config.max_attention_window": "Pass LayerSpec(window=), or use `streaming`.",
    "kv_cache_config.sink_token_length": "Use `streaming`, with its sink_tokens.",
    "kv_cache_dtype": _KV_DTYPE,
    "quant_config.kv_cache_quant_algo": _KV_DTYPE,
    "quant_config.quant_algo": "jaxattn does not quantize weights.",
    "dtype": "Pass load_model(dtype=) and CacheSpec(dtype=), or --dtype.",
    "lora_config.lora_dir": "Use jaxattn.models.Adapters, or --adapter.",
}
SECTIONS = frozenset(path.partition(".")[0] for path in _EQUIVALENTS)


def warn_of_unread(options: Mapping[str, Any]) -> None:
    for path, equivalent in _EQUIVALENTS.items():
        value: Any = options
        for key in path.split("."):
            value = value.get(key) if isinstance(value, Mapping) else getattr(value, key, None)
        if value and value != "auto":
            warnings.warn(
                f"{path}={reprlib.repr(value)} is not applied: only sparse_attention_config is "
                f"read. {equivalent}",
                stacklevel=3,
            )

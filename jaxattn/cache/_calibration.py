"""Finds the scales of fp8 and NVFP4 pages from keys and values that a model has written."""

import dataclasses
import math
import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxattn._core import checks
from jaxattn._core.formats import FORMATS
from jaxattn.cache._kv_cache import KVCache, check_cache
from jaxattn.cache._spec import CacheSpec, checked_kv_dtype


def calibrated(cache: KVCache, kv_dtype: Any, *, headroom: float = 2.0) -> CacheSpec:
    """The cache's spec with this `kv_dtype`, and a `k_scale` and `v_scale` for each KV head.

    Args:
        cache: A new one with no `kv_dtype`, through which your model has then run sample prompts.
        kv_dtype: float8_e4m3fn or float4_e2m1fn.
        headroom: Values of up to this many times the largest one seen will not saturate.
    """
    check_cache(cache)
    spec, kv_dtype = cache.spec, checked_kv_dtype(kv_dtype)
    if spec.kv_dtype is not None or not checks.known(cache.tables[0]):
        raise ValueError("cache must have no kv_dtype, and be given outside jit.")
    if (largest := FORMATS[kv_dtype].largest) is None:
        raise ValueError(f"kv_dtype={kv_dtype} has no scales to calibrate.")
    if not isinstance(headroom, numbers.Real) or not 1 <= float(headroom) < math.inf:
        raise ValueError(f"headroom must be a number of at least 1, got {headroom!r}.")

    layers, shards = list(spec.layers), cache.placement.shards(cache.placement.batch_axis)
    for stack, planes in zip(spec.stacks, cache.planes, strict=False):
        if stack.cross and not FORMATS[kv_dtype].for_cross:
            continue
        for role, name in (("key", "k_scale"), ("value", "v_scale"))[: 2 - stack.latent]:
            peaks = np.asarray(_peaks(planes[role]), np.float64)
            # A head that is on several devices has an entry for each.
            heads = stack.planes[0].heads
            peaks = peaks.reshape(shards, len(stack.layers), -1, heads, peaks.shape[1] // heads)
            for index, peak in zip(stack.layers, peaks.max(axis=(0, 2, 4)), strict=True):
                if not (np.isfinite(peak).all() and peak.any()):
                    fault = "not finite" if peak.any() else "all 0"
                    raise ValueError(
                        f"The {role}s of layer {index} are {fault}. Run sample prompts through a "
                        "new cache, and pass the one that results."
                    )
                scale = np.where(peak > 0, peak, peak.max()) * headroom / largest
                layers[index] = dataclasses.replace(layers[index], **{name: tuple(scale)})
    return dataclasses.replace(spec, layers=layers, kv_dtype=kv_dtype)


@jax.jit
def _peaks(plane: jax.Array) -> jax.Array:
    return jnp.abs(plane).max(axis=(2, 3))

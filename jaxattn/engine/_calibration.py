"""Runs sample prompts to find the scales of a narrow cache."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import numpy as np

import jaxattn as ja
from jaxattn.engine._model import Model


def calibrate(
    model: Any, spec: ja.CacheSpec, prompts: Iterable[Sequence[int]], *, headroom: float = 2.0
) -> ja.CacheSpec:
    """`spec` with the `k_scale` and `v_scale` that its fp8 or NVFP4 pages need for these prompts.

    A few prompts like your real ones are enough. `model` is a decoder, as `Engine` takes it.
    `headroom` is that of `ja.calibrated`, which serves a loop of your own or an encoder-decoder.
    """
    model = model if isinstance(model, Model) else Model.of(model)
    given = [np.asarray(prompt) for prompt in prompts]
    if not given or not all(x.ndim == 1 and x.size and x.dtype.kind in "iu" for x in given):
        raise ValueError("prompts must be one or more lists of token ids, none of them empty.")
    if not all(x.min() >= 0 and x.max() < model.vocab_size for x in given):
        raise ValueError(f"prompts must have ids from 0 to {model.vocab_size - 1}.")
    if spec.max_encoder_len is not None:
        raise ValueError("For an encoder-decoder, run your own steps and call ja.calibrated.")

    unscaled: Any = {"k_scale": 1.0, "v_scale": 1.0}
    layers = [
        dataclasses.replace(x, **unscaled) if isinstance(x, ja.LayerSpec) else x
        for x in spec.layers
    ]
    longest, most = max(map(len, given)), spec.max_step_tokens
    sizes: Any = {"max_seqs": len(given), "max_seq_len": longest, "max_tokens": None}
    plain = dataclasses.replace(spec, layers=layers, kv_dtype=None, max_bytes=None, **sizes)
    cache, manager = ja.KVCache.create(plain), ja.CacheManager(plain)
    apply = jax.jit(model.apply, donate_argnums=2)
    for seq, prompt in enumerate(given):
        manager.add(seq, prompt, max_reuse=0)
        for chunk in np.split(prompt, range(most, len(prompt), most)):
            pad_to = min(longest, most)  # So that one program serves them all.
            cache, meta = manager.prepare(cache, {seq: len(chunk)}, pad_to=pad_to)
            tokens = meta.pad(chunk.astype(np.int32))
            _, cache = apply(model.weights, tokens, cache, meta, meta.last_rows[:1])
    return dataclasses.replace(
        spec, layers=ja.calibrated(cache, spec.kv_dtype, headroom=headroom).layers
    )

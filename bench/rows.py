"""Chosen keys and narrow pages on an H100: bytes read, and instructions. None is a timing."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxattn as ja
from jaxattn.testing import KernelReport, interpret_gpu
from jaxattn.testing._sass import loops_with
from pallas_kernels import assume_arch

_LATENT, _INDEX = 576, 128  # DeepSeek's.


def dsa_traffic(seqs: int, length: int, heads: int, *, fp8: bool = False) -> dict[str, float]:
    """What a decode step reads in the interpreter, as multiples of the least that it could.

    The scores' kernel is held against the index keys, and attention against the chosen rows. Its
    queries are left out, and its lists and tables are not. `fp8` is for the rows too.
    """
    config = ja.sparse.DSAConfig(indexer_k_dtype="fp8" if fp8 else None)
    layer = ja.LayerSpec(1, _LATENT, v_dim=512, latent=True)
    sizes: Any = {"page_size": 64, "max_seq_len": length, "max_seqs": seqs}
    kv_dtype = jnp.float8_e4m3fn if fp8 else None
    spec = ja.CacheSpec([layer], **sizes, kv_dtype=kv_dtype, sparse=config)
    shapes = {"q": (heads, _LATENT), "index_q": (64, _INDEX), "index_weights": (64,)}
    shapes["index_k"] = (_INDEX,)
    inputs = {name: jnp.ones((seqs, 1, *shape), spec.dtype) for name, shape in shapes.items()}
    q = inputs.pop("q")

    def step(cache: ja.KVCache) -> Any:
        meta = ja.metadata(cache, jnp.full(seqs, length - 1), jnp.ones((seqs, 1), bool))
        return ja.attend(
            cache, meta, q, None, None, layer=0, sparse_inputs=inputs, backend="mosaic"
        )

    with interpret_gpu(timeout=900) as recording, assume_arch("sm_90a", sms=132):
        jax.jit(step)(ja.KVCache.create(spec, batch=seqs))
    [scoring] = (each for each in recording.launches if each.name == "index_score")
    attending = recording.launches[-2]
    read = attending.copied_bytes + attending.loaded_bytes
    rest = [x.shape[-2:] != (heads, _LATENT) or x.ndim > 3 for x in attending.inputs]
    pools = [x.ndim > 2 and x.shape[1:3] == (1, 64) for x in scoring.inputs]
    keys = (scoring.copied_bytes + scoring.loaded_bytes)[:, pools].sum()
    return {
        "index keys": float(keys / (seqs * length * (_INDEX + 4 if fp8 else 2 * _INDEX))),
        "chosen rows": float(read[:, rest].sum() / (seqs * 2048 * _LATENT * (1 if fp8 else 2))),
        "SMs at work": float(np.sum(read.sum(axis=1) > 32 * _LATENT)),
    }


def widening(decode: KernelReport) -> float:
    """A thread's instructions for each 8 values, in the loops that make bfloat16 of narrow pages.

    8 values of NVFP4 take four multiplies by their scale, and 8 of fp8 eight moves to float32.
    """
    loops = loops_with(decode.sass, lambda opcode: opcode == "STS")
    own = [loop for loop in loops if loop["F2FP"] and not loop["HGMMA"]]
    eights = sum(loop["HMUL2"] / 4 or loop["HADD2"] / 8 for loop in own)
    return sum(loop.total() for loop in own) / eights

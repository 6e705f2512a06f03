"""Other attention kernels that JAX can call. Each gets its own layout, made before it is timed."""

import functools
import importlib
from typing import Any

import jax
import jax.numpy as jnp

from bench.case import Skip
from jaxattn.testing.conformance import Inputs
from jaxattn.testing.timing import Call, Workload
from pallas_kernels.target import current_target


def optional(module: str) -> Any:
    """The module. One that is absent skips the case; one that is broken fails it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise
        raise Skip(f"{module} is not installed") from None


def dense(workload: Workload, given: Inputs) -> tuple[jax.Array, jax.Array, jax.Array]:
    """q, k and v as `[seqs, tokens, heads, dim]`, for sequences of one length."""
    k, v = (_gather(pages, given.page_table) for pages in (given.k_pages, given.v_pages))
    return given.q.reshape(len(k), workload.q_len, workload.heads, -1), k, v


def cudnn_dense(workload: Workload, given: Inputs) -> Call:
    # The causal mask of a dense kernel starts at the first key, so decode must go without.
    options: dict[str, Any] = {"is_causal": workload.q_len > 1, "implementation": "cudnn"}
    return functools.partial(jax.nn.dot_product_attention, **options), dense(workload, given)


def cudnn_paged(workload: Workload, given: Inputs) -> Call:
    cudnn = optional("jax._src.cudnn.fused_attention_stablehlo")
    seqs = len(workload.kv_lens)
    mask = cudnn.MaskType.PADDING_CAUSAL if workload.q_len > 1 else cudnn.MaskType.PADDING
    q = given.q.reshape(seqs, workload.q_len, workload.heads, -1)
    k, v = (pages.swapaxes(1, 2) for pages in (given.k_pages, given.v_pages))
    q_lens = jnp.full(seqs, workload.q_len, jnp.int32)
    table = given.page_table[:, None, :, None]
    options = {"scale": workload.head_dim**-0.5, "mask_type": mask, "qkv_layout": "BTNH"}
    args = q, k, v, q_lens, given.kv_lens, table, table
    return functools.partial(cudnn.paged_attention, **options), args


def pallas_mosaic(workload: Workload, given: Inputs) -> Call:
    if (target := current_target()) is None or not target.has_wgmma:
        raise Skip("JAX's Mosaic GPU attention needs Hopper")
    ops = optional("jax.experimental.pallas.ops.gpu.attention_mgpu")
    config = ops.TuningConfig(block_q=64, block_kv=128, max_concurrent_steps=2, causal=True)
    q, k, v = dense(workload, given)
    args = [x.astype(jnp.float16) for x in (_scaled(q), k, v)]  # Its buffers are always float16.
    return functools.partial(ops.attention, config=config), args


def pallas_triton(workload: Workload, given: Inputs) -> Call:
    ops = optional("jax.experimental.pallas.ops.gpu.attention")
    q, k, v = dense(workload, given)
    k, v = (jnp.repeat(x, workload.heads // workload.kv_heads, axis=2) for x in (k, v))  # No GQA.
    options = {"segment_ids": None, "sm_scale": workload.head_dim**-0.5, "causal": True}
    return functools.partial(ops.mha, **options), (q, k, v)


def pallas_triton_paged(workload: Workload, given: Inputs) -> Call:
    ops = optional("jax.experimental.pallas.ops.gpu.paged_attention")
    k, v = (pages.swapaxes(0, 1) for pages in (given.k_pages, given.v_pages))
    options = {
        "pages_per_compute_block": max(1, 128 // workload.page_size),
        "k_splits": 4 if len(set(workload.kv_lens)) == 1 < len(workload.kv_lens) else 32,
    }
    args = _scaled(given.q), k, v, given.page_table, given.kv_lens
    return functools.partial(ops.paged_attention, **options), args


def tokamax(workload: Workload, given: Inputs) -> Call:
    attend = optional("tokamax").dot_product_attention
    return functools.partial(attend, is_causal=workload.q_len > 1), dense(workload, given)


@jax.jit
def _gather(pages: jax.Array, table: jax.Array) -> jax.Array:
    return pages[table].swapaxes(2, 3).reshape(len(table), -1, pages.shape[1], pages.shape[3])


def _scaled(q: jax.Array) -> jax.Array:
    """For kernels that take no scale."""
    return (q.astype(jnp.float32) * q.shape[-1] ** -0.5).astype(q.dtype)

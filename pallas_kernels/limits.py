"""Which shapes and parameters the attention kernel cannot be built for, and why."""

from typing import TYPE_CHECKING

import jax.numpy as jnp

from pallas_kernels.target import SMEM_BYTES

if TYPE_CHECKING:
    from pallas_kernels.config import Config

MAX_HEAD_DIM = 256
WIDE_HEAD_DIM = 512  # Gemma 4's, which only Hopper takes.
MAX_SOFT_CAP = 1000
RESERVED_SMEM = 1024  # Barriers and alignment.
_MAX_LATENT = 576, 512  # Of a key, and of the value within it.
_TMEM_COLUMNS = 512


def refusal(config: "Config") -> str | None:
    of_tuning = _tcgen05_refusal if config.tuning.tcgen05 else _tuning_refusal
    return _shape_refusal(config) or of_tuning(config) or _smem_refusal(config)


def _shape_refusal(config: "Config") -> str | None:
    if config.dtype not in (jnp.bfloat16, jnp.float16):
        return f"the tensor cores take bfloat16 or float16, not {config.dtype}"
    # `cp.async` spreads a copy over all 128 threads, which needs at least 16 rows of 64.
    columns, rows = (16, 8) if config.target.has_tma else (64, 16)
    columns = 64 if config.latent else columns * 2 // config.stored_dtype.itemsize
    if config.fetches:
        columns, rows = 64 if config.latent or config.kv_dtype is None else 32, 1
    for size, most in zip((config.head_dim, config.v_dim), _MAX_LATENT, strict=True):
        most = most if config.latent else MAX_HEAD_DIM
        if size % columns or (size > most and not (config.wide and config.target.has_wgmma)):
            also = f", or both {WIDE_HEAD_DIM} on Hopper" * (size > most and not config.latent)
            return f"head sizes must be multiples of {columns} up to {most}{also}, not {size}"
    if config.latent and config.own_columns % 64:
        return f"a latent wider than {MAX_HEAD_DIM} must be a multiple of 128, not {config.v_dim}"
    if config.page_size % rows:
        return f"page_size must be a multiple of {rows}, not {config.page_size}"
    if config.soft_cap is not None and config.soft_cap > MAX_SOFT_CAP:
        return f"a soft_cap above {MAX_SOFT_CAP} would round small logits too much"
    return None


def _tuning_refusal(config: "Config") -> str | None:
    tuning = config.tuning
    sizes = (
        [64, 128, 256]
        if config.target.has_wgmma and not (config.wide and config.widens)
        else [32, 64, 128]
    )
    sizes = [size for size in sizes if size <= 128 or config.kv_dtype is None]
    if tuning.keys not in sizes or tuning.stages < 1 + tuning.overlap:
        return f"{tuning} needs keys in {sizes}, and a stage for each step in flight"
    if not 1 <= tuning.consumers <= 1 + config.target.has_tma:
        return f"{tuning} has too many consumers: a GPU with TMA can have two"
    if tuning.consumers > 1 and config.slot_rows < config.rows and not config.relays:
        return f"{tuning} has too many consumers: decode has too few rows for two"
    if tuning.consumers > 1 and config.too_wide_for_two:
        return f"{tuning} has too many consumers for 8-bit pages of this size"
    if (tuning.q_in_registers or config.relays) and not config.target.has_wgmma:
        return f"{tuning} needs Hopper's matmul"
    if tuning.overlap and (not config.looks_ahead or config.kv_dtype is not None):
        return f"{tuning} needs Hopper's matmul, and 16-bit keys and values of their own"
    return None


def _smem_refusal(config: "Config") -> str | None:
    if (needed := _smem_bytes(config)) > SMEM_BYTES[config.target.arch]:
        return f"it needs {needed // 1024} KiB of shared memory, and the GPU has less"
    return None


def _smem_bytes(config: "Config") -> int:
    tuning, step = config.tuning, config.tuning.keys * sum(config.plane_dims)
    weights = config.relays if config.reads_smem_itself else tuning.consumers
    elements = config.rows * (weights * tuning.keys + config.query_tiles * config.head_dim)
    elements += config.wide_stages * step * config.widens
    in_ring = config.stored_dtype if config.widens else config.dtype
    other = tuning.stages * step * in_ring.itemsize + 1024 * config.relays
    other += 1024 * (config.kv_dtype == jnp.int8)  # One step's scales, padded as Pallas pads.
    return elements * config.dtype.itemsize + other + RESERVED_SMEM


def _tcgen05_refusal(config: "Config") -> str | None:
    tuning = config.tuning
    if not config.target.has_tcgen05:
        return f"{tuning} needs a GPU with tensor memory"
    if config.latent or config.indexed or config.skip_softmax:
        return "the tcgen05 kernel has no MLA, chosen keys or skip-softmax"
    if any(size % 64 or size > MAX_HEAD_DIM for size in config.plane_dims):
        return f"the tcgen05 kernel takes head sizes in multiples of 64 up to {MAX_HEAD_DIM}"
    if tuning.keys not in (64, 128) or tuning.stages < 1:
        return f"{tuning} needs 64 or 128 keys, and a stage"
    if tuning.overlap or tuning.q_in_registers or tuning.blocks_per_sm != 1:
        return f"{tuning} needs an SM for each block, and has none of Hopper's options"
    sums = (_TMEM_COLUMNS - 2 * tuning.keys) // config.v_dim  # Beside two buffers of scores.
    if not 1 <= tuning.consumers <= min(sums, 2 if config.kv_dtype is None else 1):
        return f"{tuning} has too many consumers for tensor memory, or for the registers"
    return None

"""Devices that stand for a GPU: JAX can compile for them, and not run on them."""

import logging
from typing import Any

import jax
from jax.experimental import topologies

from jaxattn.testing._gpus import GPU


def _target_config(gpu: GPU) -> str:
    """XLA's `GpuTargetConfigProto`, as text."""
    major, minor = gpu.capability
    extension = "ACCELERATED_FEATURES" if gpu.arch.endswith("a") else "NONE"
    device = {
        "cuda_compute_capability": (
            f"{{ major: {major} minor: {minor} feature_extension: {extension} }}"
        ),
        "core_count": gpu.sms,
        "device_memory_size": gpu.memory_bytes,
        "memory_bandwidth": gpu.bytes_per_second,
        "shared_memory_per_block_optin": gpu.smem_bytes,
        "shared_memory_per_core": gpu.smem_bytes + 1024,
        "shared_memory_per_block": 48 * 1024,
        "registers_per_block_limit": 2**16,
        "registers_per_core_limit": 2**16,
        "threads_per_warp": 32,
        "threads_per_block_limit": 1024,
        "threads_per_core_limit": 1536 if gpu.arch in ("sm_86", "sm_89", "sm_120a") else 2048,
        "block_dim_limit_x": 2**31 - 1,
        "block_dim_limit_y": 2**16 - 1,
        "block_dim_limit_z": 2**16 - 1,
        # Typical values, which only steer XLA's choice of fusions.
        "clock_rate_ghz": 1.7,
        "fpus_per_core": 128,
        "l2_cache_size": 40 * 2**20,
    }
    fields = " ".join(f"{key}: {value}" for key, value in device.items())
    return (
        f'platform_name: "CUDA" device_description_str: "{gpu.model}" '
        f"gpu_device_info {{ {fields} }}"
    )


def target_devices(gpu: GPU, count: int) -> list[Any]:
    # Loading the plugin logs a traceback when there is no driver, and none is needed.
    logging.disable(logging.ERROR)
    jax.devices()
    logging.disable(logging.NOTSET)
    topology = topologies.get_topology_desc(
        platform="cuda", target_config=_target_config(gpu), topology=f"1x1x{count}"
    )
    return list(topology.devices)

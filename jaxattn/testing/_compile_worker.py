"""The process behind `compile_for`. Its one argument is a folder that holds the job.

jaxlib assembles for the first architecture that it sees, and never dumps a kernel twice, so a
process is good for one compilation.
"""

import contextlib
import importlib
import logging
import os
import pathlib
import pickle
import re
import resource
import sys
import traceback
from typing import Any

import jax
import numpy as np
from jax.experimental import topologies
from jax.sharding import AbstractMesh, Mesh

from jaxattn.testing._failures import CompileError
from jaxattn.testing._gpus import GPU
from jaxattn.testing._reports import CompileReport, KernelReport
from jaxattn.testing._sass import matrix_loops
from jaxattn.testing._transport import loads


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
        "threads_per_core_limit": 1536 if gpu.arch in ("sm_89", "sm_120a") else 2048,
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


def _target_devices(gpu: GPU, count: int) -> list[Any]:
    # Loading the plugin logs a traceback when there is no driver, and none is needed.
    logging.disable(logging.ERROR)
    jax.devices()
    logging.disable(logging.NOTSET)
    topology = topologies.get_topology_desc(
        platform="cuda", target_config=_target_config(gpu), topology=f"1x1x{count}"
    )
    return list(topology.devices)


def _limit(kind: int, value: int) -> None:
    """ptxas inherits the limit, so it ends even if this process is killed first."""
    _, hard = resource.getrlimit(kind)
    resource.setrlimit(kind, (value if hard == resource.RLIM_INFINITY else min(value, hard), hard))


def _compile(folder: pathlib.Path) -> CompileReport:
    gpu, mesh, options, max_cpu_seconds, call = pickle.loads((folder / "job").read_bytes())
    _limit(resource.RLIMIT_CPU, max_cpu_seconds)
    _limit(resource.RLIMIT_CORE, 0)
    for name, value in options.items():
        jax.config.update(name, value)
    devices = _target_devices(gpu, 1 if mesh is None else mesh.size)

    # Importing Mosaic sets this variable, to a root without a disassembler.
    importlib.import_module("jax.experimental.mosaic.gpu")

    os.environ["MOSAIC_GPU_CUDA_ROOT"] = str(folder / "cuda")

    def place(mesh: AbstractMesh) -> Mesh:
        return Mesh(np.reshape(devices, mesh.axis_sizes), mesh.axis_names, mesh.axis_types)

    def on_target(leaf: Any) -> Any:
        if isinstance(leaf, jax.NamedSharding):
            return leaf.update(mesh=place(leaf.mesh.abstract_mesh))
        if isinstance(leaf, jax.ShapeDtypeStruct):
            return leaf.update(sharding=on_target(leaf.sharding or default))
        return leaf

    fn, args, jit_options = loads(call, place)
    default: jax.sharding.Sharding | None = jax.sharding.make_single_device_sharding(devices[0])
    with contextlib.ExitStack() as stack:
        stack.enter_context(jax.default_device(devices[0]))  # Mosaic reads its target from this.
        if mesh is not None:
            default = jax.NamedSharding(mesh, jax.P())
            stack.enter_context(jax.set_mesh(place(mesh)))
        for name in jit_options.keys() & {"in_shardings", "out_shardings"}:
            jit_options[name] = jax.tree.map(on_target, jit_options[name])
        if "in_shardings" in jit_options:
            default = None
        lowered = jax.jit(fn, **jit_options).lower(*jax.tree.map(on_target, args))
    compiled = lowered.compile()
    memory: Any = compiled.memory_analysis()
    return CompileReport(
        hlo=compiled.as_text() or "",
        temp_bytes=memory.temp_size_in_bytes,
        alias_bytes=memory.alias_size_in_bytes,
        argument_bytes=memory.argument_size_in_bytes,
        output_bytes=memory.output_size_in_bytes,
        kernels=_read_dumps(folder / "dumps"),
    )


def _read_dumps(folder: pathlib.Path) -> tuple[KernelReport, ...]:
    """Files are called `<name>_<number>`. Lowering and assembling each count in their own order."""

    def name(path: pathlib.Path) -> str:
        return path.name.partition(".")[0].rpartition("_")[0]

    def in_order(pattern: str) -> list[pathlib.Path]:
        return sorted(folder.glob(pattern), key=lambda p: int(re.findall(r"_(\d+)\.", p.name)[-1]))

    lowered, reports = in_order("*.resources.txt"), []
    for log in in_order("*.ptxas"):
        same_name = [path for path in lowered if name(path) == name(log)]
        reports.append(_read_kernel(log, resources=same_name[0]))
        if len(same_name) > 1:
            lowered.remove(same_name[0])
    return tuple(reports)


def _read_kernel(path: pathlib.Path, *, resources: pathlib.Path) -> KernelReport:
    log, sass = path.read_text(), path.with_suffix(".sass_ctrl").read_text()
    return KernelReport(
        name=path.stem.rpartition("_")[0],
        registers=_number(r"Used (\d+) registers", log),
        spill_bytes=_number(r"(\d+) bytes spill stores", log),
        smem_bytes=_number(r"smem_scratch_bytes=(\d+)", resources.read_text()),
        serialized="serialized" in log,
        loops=matrix_loops(sass),
        sass=sass,
        ptxas_log=log,
    )


def _number(pattern: str, text: str) -> int:
    found = re.search(pattern, text)
    if found is None:
        raise CompileError(f"Expected {pattern!r} in the compiler's output:\n{text[:2000]}")
    return int(found[1])


def _portable(error: Exception) -> Exception:
    """The same exception if it survives pickling, with this process's traceback as a note."""
    trace = "".join(traceback.format_exception(error))
    try:
        copy = pickle.loads(pickle.dumps(error))
    except Exception:
        copy = None
    if copy is None or str(copy) != str(error) or isinstance(error, jax.errors.JaxRuntimeError):
        copy = CompileError(f"{type(error).__name__}: {error}")
    copy.add_note(f"\nIn the compiling process:\n{trace}")
    return copy


def main(folder: pathlib.Path) -> None:
    result: CompileReport | Exception
    try:
        result = _compile(folder)
    except Exception as error:
        result = _portable(error)
    (folder / "result").write_bytes(pickle.dumps(result))


if __name__ == "__main__":
    main(pathlib.Path(sys.argv[1]))

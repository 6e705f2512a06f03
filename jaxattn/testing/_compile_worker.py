"""The process behind `compile_for`. Its one argument is a folder that holds the job.

jaxlib assembles for the first architecture that it sees, and never dumps a kernel twice, so a
process is good for one compilation.
"""

import contextlib
import gc
import os
import pathlib
import pickle
import resource
import shlex
import shutil
import sys
import traceback
from typing import Any

import jax
import numpy as np
from jax.sharding import AbstractMesh, Mesh

from jaxattn.testing._dumps import read_kernels, read_thunks
from jaxattn.testing._failures import CompileError
from jaxattn.testing._reports import CompileReport
from jaxattn.testing._topology import target_devices
from jaxattn.testing._transport import loads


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
    devices = target_devices(gpu, 1 if mesh is None else mesh.size)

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
    compiled = _compile_with_dumps(lowered, folder)
    if wanted := _own_dump_folder(jit_options):
        shutil.copytree(folder / "xla", wanted, dirs_exist_ok=True)
    memory: Any = compiled.memory_analysis()
    return CompileReport(
        hlo=compiled.as_text() or "",
        temp_bytes=memory.temp_size_in_bytes,
        alias_bytes=memory.alias_size_in_bytes,
        argument_bytes=memory.argument_size_in_bytes,
        output_bytes=memory.output_size_in_bytes,
        kernels=read_kernels((folder / "assembly").read_text(), folder / "dumps"),
        thunks=read_thunks(folder / "xla"),
    )


def _own_dump_folder(jit_options: dict[str, Any]) -> str | None:
    """Where the caller has asked for XLA's dumps. XLA writes them to only one folder."""
    flags = dict(flag.partition("=")[::2] for flag in shlex.split(os.environ.get("XLA_FLAGS", "")))
    options = jit_options.get("compiler_options") or {}
    return options.get("xla_dump_to", flags.get("--xla_dump_to"))


def _compile_with_dumps(lowered: Any, folder: pathlib.Path) -> Any:
    """Sends ptxas's logs and the disassemblies to `assembly`, and XLA's dumps to `xla`.

    Mosaic writes its own to stdout or, with a folder for dumps, to files. But then it also prints
    the module after every pass, which is 200 MB and takes longer than compiling.
    """
    del os.environ["MOSAIC_GPU_DUMP_TO"]
    os.environ |= {"MOSAIC_GPU_DUMP_PTXAS": "1", "MOSAIC_GPU_DUMP_SASS_CTRL": "1"}
    with (folder / "assembly").open("wb") as file:
        os.dup2(file.fileno(), sys.stdout.fileno())
    return lowered.compile({"xla_dump_to": str(folder / "xla")})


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
    gc.disable()  # The process is short-lived.
    main(pathlib.Path(sys.argv[1]))

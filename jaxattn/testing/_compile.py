"""`compile_for`: builds machine code for a GPU that need not be present."""

import pathlib
import pickle
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from jaxattn.testing import _toolkit
from jaxattn.testing._failures import CompileError
from jaxattn.testing._gpus import GPUS
from jaxattn.testing._reports import CompileReport

# Settings that change what a function traces to.
_INHERITED_OPTIONS = (
    "jax_default_matmul_precision",
    "jax_enable_x64",
    "jax_numpy_dtype_promotion",
    "jax_numpy_rank_promotion",
)


def compile_for(
    gpu: str,
    fn: Callable[..., Any],
    *args: Any,
    devices: int | Mapping[str, int] = 1,
    max_cpu_seconds: int = 600,
    **jit_options: Any,
) -> CompileReport:
    """Compiles `jax.jit(fn, **jit_options)` for a GPU, in a fresh process, and reports on it.

    For several GPUs, describe shardings on a `jax.sharding.AbstractMesh`: in the arguments, in
    `in_shardings` and `out_shardings`, or in `fn`. Its axes are laid over the target's devices,
    and it is the current mesh while `fn` is traced. Other arguments are replicated.

    Args:
      gpu: A key of `GPUS`.
      fn: Any function that cloudpickle can send, lambdas and closures included.
      *args: Pytrees of arrays or `jax.ShapeDtypeStruct`s. Only their types are used.
      devices: How many GPUs. `{"model": 8}` also names the axes of a mesh, of type Explicit.
      max_cpu_seconds: A limit on each compiling process, since ptxas can loop for ever.
      **jit_options: Passed to `jax.jit`, such as `donate_argnums`.

    Raises:
      CompileError: The compiler crashed. An exception from tracing or lowering keeps its own type.
      ImportError: The `compile` extra is not installed, or its plugin is for another JAX.
    """
    if gpu not in GPUS:
        raise ValueError(f"gpu must be one of {', '.join(GPUS)}, but got {gpu!r}.")
    if not isinstance(max_cpu_seconds, int) or max_cpu_seconds < 1:
        raise ValueError(f"max_cpu_seconds must be a positive integer, not {max_cpu_seconds}.")
    tools = _toolkit.find()
    from jaxattn.testing._transport import dumps

    static = jit_options.get("static_argnums", ())
    static = {i % len(args) for i in ((static,) if isinstance(static, int) else static)}
    args = tuple(x if i in static else jax.tree.map(_type_of, x) for i, x in enumerate(args))
    call, meshes = dumps((fn, args, jit_options))
    options = {name: getattr(jax.config, name) for name in _INHERITED_OPTIONS}
    job = GPUS[gpu], _choose_mesh(devices, meshes), options, max_cpu_seconds, call

    with tempfile.TemporaryDirectory(prefix="jaxattn-compile-") as name:
        folder = pathlib.Path(name)
        (folder / "dumps").mkdir()
        (folder / "job").write_bytes(pickle.dumps(job))
        child = subprocess.run(
            [sys.executable, "-P", "-m", "jaxattn.testing._compile_worker", name],
            env=_toolkit.environment(folder, tools) | {"MOSAIC_GPU_DUMP_TO": str(folder / "dumps")},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )
        if not (folder / "result").exists():
            code = child.returncode
            how = signal.strsignal(-code) if code < 0 else f"exit status {code}"
            raise CompileError(
                f"The compiler for {gpu} died ({how}). Its last output:\n{child.stdout[-4000:]}"
            )
        result = pickle.loads((folder / "result").read_bytes())
    if isinstance(result, Exception):
        raise result
    return result


def _type_of(leaf: Any) -> Any:
    if not isinstance(leaf, jax.Array | np.ndarray | np.generic | jax.ShapeDtypeStruct):
        return leaf
    sharding = getattr(leaf, "sharding", None)
    return jax.ShapeDtypeStruct(
        leaf.shape,
        jax.dtypes.canonicalize_dtype(leaf.dtype, allow_extended_dtype=True),
        sharding=sharding if isinstance(sharding, jax.NamedSharding) else None,
        weak_type=getattr(leaf, "weak_type", False),
    )


def _choose_mesh(
    devices: int | Mapping[str, int], meshes: list[jax.sharding.AbstractMesh]
) -> jax.sharding.AbstractMesh | None:
    """The mesh to make current, or None for one device and no mesh."""
    if isinstance(devices, Mapping):
        types = (jax.sharding.AxisType.Explicit,) * len(devices)
        meshes = [
            jax.sharding.AbstractMesh(tuple(devices.values()), tuple(devices), types),
            *meshes,
        ]
        devices = meshes[0].size
    if devices < 1:
        raise ValueError(f"devices must be at least 1, but got {devices}.")
    for mesh in meshes:
        if mesh.size != devices:
            raise ValueError(
                f"devices is {devices}, but a mesh in the call has shape {dict(mesh.shape)}. "
                f"Pass devices={mesh.size}."
            )
    if not meshes and devices > 1:
        return jax.sharding.AbstractMesh((devices,), ("devices",), (jax.sharding.AxisType.Auto,))
    return meshes[0] if meshes else None

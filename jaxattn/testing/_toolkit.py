"""A CUDA toolkit made of the `compile` extra's wheels, so that the machine's own plays no part."""

import importlib.util
import os
import pathlib
import sys
from collections.abc import Mapping

from jaxattn._support import versions
from pallas_kernels import ptxas

_INSTALL = "Install the `compile` extra (Linux only). In a clone: pip install '.[compile]'"


def find() -> dict[str, pathlib.Path]:
    """Where each part is.

    Raises:
      ImportError: The extra is not installed, or its plugin is for another version of JAX.
    """
    for module in "cloudpickle", "jax_plugins":
        if importlib.util.find_spec(module) is None:
            raise ImportError(f"compile_for cannot import {module}. {_INSTALL}")
    versions.check_plugins()
    tools = {}
    for part in "bin/nvdisasm", "bin/ptxas", "nvvm":
        if not (found := ptxas.from_wheels(part)):
            raise ImportError(f"compile_for cannot find CUDA's {part}. {_INSTALL}")
        tools[part] = found[0]
    return tools


def environment(folder: pathlib.Path, tools: Mapping[str, pathlib.Path]) -> dict[str, str]:
    """For a process that compiles with `tools`, linked under `folder`, and sees no real GPU."""
    root = folder / "cuda"
    (root / "bin").mkdir(parents=True)
    for part, path in tools.items():
        (root / part).symlink_to(path)
    return {
        **os.environ,
        # XLA's fusions and the disassembly go by this. Left to itself, JAX finds the folder of
        # nvdisasm's wheel, sees no ptxas in it, and takes the path "None".
        "CUDA_ROOT": str(root),
        # Mosaic's kernels go by these, for ptxas and for libdevice.
        "PATH": os.pathsep.join([str(root / "bin"), *os.get_exec_path()]),
        "CUDA_HOME": str(root),
        "CUDA_VISIBLE_DEVICES": "",
        "JAX_ENABLE_COMPILATION_CACHE": "false",  # A cached kernel would not be dumped.
        "JAX_PLATFORMS": "cpu",
        "PYTHONPATH": os.pathsep.join(os.path.abspath(path) for path in sys.path),
    }

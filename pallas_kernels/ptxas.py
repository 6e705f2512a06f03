"""Which ptxas assembles the kernels on this machine, and whether it can be trusted."""

import functools
import importlib.util
import os
import pathlib
import re
import subprocess
import sys
import warnings
from collections.abc import Iterator
from typing import NamedTuple

# CUDA 12.8.0 to 12.9.0, on which JAX's own Hopper attention refuses causal masks.
_FIRST_BAD, _FIRST_GOOD = (12, 8, 0), (12, 9, 86)


class Ptxas(NamedTuple):
    path: pathlib.Path
    version: tuple[int, ...]

    def __str__(self) -> str:
        return ".".join(map(str, self.version))

    @property
    def miscompiles(self) -> bool:
        return _FIRST_BAD <= self.version < _FIRST_GOOD


def in_use() -> Ptxas | None:
    """The one that Mosaic GPU finds. It does not ask JAX, and tries NVIDIA's wheel nearly last."""
    for folder in _searched():
        found = _ask(pathlib.Path(folder, "ptxas"))
        if found and found.version >= (11, 8, 0) and found.version != (12, 3, 103):  # As XLA does.
            return found
    return None


@functools.cache
def warn_if_it_miscompiles() -> None:
    """Once in a process, as Mosaic GPU chooses once."""
    if (used := in_use()) is None or not used.miscompiles:
        return
    spare = (_ask(path) for path in from_wheels("bin/ptxas"))
    good = next((each for each in spare if each and each.version >= _FIRST_GOOD), None)
    fix = (
        f"Put {good.path.parent} first on PATH"
        if good
        else "Install 'nvidia-cuda-nvcc-cu12>=12.9.86' and put its bin folder first on PATH"
    )
    warnings.warn(
        f"jaxattn's kernels will be assembled by {used.path}, version {used}. The ptxas of CUDA "
        f"12.8.0 to 12.9.0 can miscompile attention, and so give wrong results. {fix}.",
        RuntimeWarning,
        stacklevel=2,
    )


def from_wheels(part: str) -> list[pathlib.Path]:
    """Where NVIDIA's wheels have put a part of a toolkit, such as "bin/ptxas". CUDA 12's first."""
    roots = _folders("nvidia")
    paths = (root / wheel / part for wheel in ("cuda_nvcc", "cu13") for root in roots)
    return [path for path in paths if path.exists()]


def _searched() -> Iterator[str | pathlib.Path]:
    """The folders of XLA's `FindCudaExecutable` and `CandidateCudaRoots`, in their order."""
    yield "cuda_sdk_lib/bin"
    yield from os.get_exec_path()
    for root in os.environ.get("CUDA_HOME"), "/usr/local/cuda", "/opt/cuda":
        if root:
            yield f"{root}/bin"
    for plugins in _folders("jax_plugins"):
        for plugin, wheel in ("xla_cuda13", "cu13"), ("xla_cuda12", "cuda_nvcc"):
            if (plugins / plugin).exists():
                yield plugins.parent / "nvidia" / wheel / "bin"
    yield f"{sys.prefix}/bin"


def _folders(package: str) -> list[pathlib.Path]:
    spec = importlib.util.find_spec(package)
    return [*map(pathlib.Path, (spec and spec.submodule_search_locations) or ())]


def _ask(path: pathlib.Path) -> Ptxas | None:
    try:
        answer = subprocess.check_output([path.absolute(), "--version"], text=True, timeout=30)
    except (OSError, subprocess.SubprocessError):
        return None
    version = re.search(r"\bV(\d+)\.(\d+)\.(\d+)\b", answer)
    return Ptxas(path, tuple(map(int, version.groups()))) if version else None

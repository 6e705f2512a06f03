"""Reads what Mosaic reports about its kernels, and XLA about the whole program."""

import collections
import pathlib
import re

from jaxattn.testing._failures import CompileError
from jaxattn.testing._reports import KernelReport
from jaxattn.testing._sass import matrix_loops

_LOG = re.compile(r"^ptxas .*?\n\n", re.MULTILINE | re.DOTALL)
# A disassembly opens with `.target` or, for what ptxas 12 built up to Hopper, `.headerflags`.
_OPENING = r"^\t\.(?:target|headerflags)"
_CODE = re.compile(
    rf"{_OPENING}.*?^//-+ \.text\.(\S+) .*?(?={_OPENING}|^ptxas |^nvdisasm |\Z)",
    re.MULTILINE | re.DOTALL,
)


def read_kernels(assembly: str, folder: pathlib.Path) -> tuple[KernelReport, ...]:
    """`assembly` has ptxas's logs and the disassemblies; `folder` has each kernel's resources.

    Those files are called `<name>_<number>`. Lowering and assembling each go in their own order.
    """
    code, resources = collections.defaultdict(list), collections.defaultdict(list)
    for section in _CODE.finditer(assembly):
        code[section[1]].append(section[0])
    numbered = (
        path.name.partition(".")[0].rpartition("_") for path in folder.glob("*.resources.txt")
    )
    for name, _, number in sorted(numbered, key=lambda parts: int(parts[2])):
        resources[name].append((folder / f"{name}_{number}.resources.txt").read_text())

    reports = []
    for log in _LOG.findall(assembly):
        entry = _find(r"Compiling entry function '(.+?)'", log)
        name = entry.removesuffix("_mosaic_gpu_kernel")
        if not code[entry] or not resources[name]:
            raise CompileError(f"Mosaic gave no disassembly or no resources for {entry}:\n{log}")
        # A kernel may be lowered once and assembled several times.
        sass, own = code[entry].pop(0), resources[name]
        lowered = own.pop(0) if len(own) > 1 else own[0]
        report = KernelReport(
            name=name,
            registers=int(_find(r"Used (\d+) registers", log)),
            spill_bytes=int(_find(r"(\d+) bytes spill stores", log)),
            smem_bytes=int(_find(r"smem_scratch_bytes=(\d+)", lowered)),
            serialized="serialized" in log,
            loops=matrix_loops(sass),
            sass=sass,
            ptxas_log=log,
        )
        reports.append(report)
    return tuple(reports)


def read_thunks(folder: pathlib.Path) -> str:
    """From XLA's dumps. The program is the last module, after any that compiling it needed.

    XLA dumps the list again after the passes that make command buffers, if they changed it.
    """
    names = "*.thunk_sequence.txt", "*.thunk_sequence_after_thunk_passes.txt"
    paths = sorted(path for name in names for path in folder.glob(name))
    return paths[-1].read_text() if paths else ""


def _find(pattern: str, text: str) -> str:
    if (found := re.search(pattern, text)) is None:
        raise CompileError(f"Expected {pattern!r} in the compiler's output:\n{text[:2000]}")
    return found[1]

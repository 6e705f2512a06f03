"""Compiles a lowered launch with the real CUDA plugin, and keeps what Mosaic prints on the way.

jaxlib goes on assembling for the first architecture that it sees, so this happens in a process of
its own, which is replaced when another GPU is asked for.
"""

import atexit
import ctypes
import functools
import os
import pathlib
import pickle
import re
import subprocess
import sys
import tempfile
from typing import NamedTuple

from jax._src import compiler
from jax._src.interpreters import mlir
from jax._src.lib import xla_client

from jaxattn.testing import GPUS, CompileError, _toolkit
from jaxattn.testing._topology import target_devices

_DUMPS = {f"MOSAIC_GPU_DUMP_{what}": "1" for what in ("PTX", "PTXAS", "HOST_LLVM")}


class Compiled(NamedTuple):
    ptx: str
    host: str  # LLVM IR.
    registers: int  # For each thread, at launch.
    static_smem: int


class _Process:
    def __init__(self, gpu):
        self.gpu, self._folder = gpu, tempfile.TemporaryDirectory(prefix="jaxattn-ptx-")
        folder = pathlib.Path(self._folder.name)
        self._log = folder / "log"
        with self._log.open("w") as log:
            self._child = subprocess.Popen(
                [sys.executable, __file__, gpu],
                env=_toolkit.environment(folder, _toolkit.find())
                | _DUMPS
                | {"PYTHONSAFEPATH": "1"},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
            )

    def compile(self, module):
        try:
            pickle.dump(module, self._child.stdin)
            self._child.stdin.flush()
            return pickle.load(self._child.stdout)
        except (EOFError, BrokenPipeError):
            last_words = self._log.read_text(errors="replace")[-4000:]
            raise CompileError(f"The compiler for {self.gpu} died:\n{last_words}") from None

    def close(self):
        self._child.kill()
        self._child.communicate()
        self._folder.cleanup()


_running = []
_compiled = {}


def start(gpu):
    """Lets the process load while this one traces."""
    if not (_running and _running[0].gpu == gpu):
        stop()
        _running.append(_Process(gpu))


@atexit.register
def stop():
    while _running:
        _running.pop().close()


def assemble(gpu, module):
    """`module` is the text of a StableHLO module that launches one kernel."""
    key = gpu, re.search(r'kernel_hash = "(.*?)", module', module)[1]
    if key not in _compiled:  # A process prints each kernel only once.
        start(gpu)
        try:
            _compiled[key] = _read(_running[0].compile(module), GPUS[gpu].arch)
        except BaseException:
            stop()  # Or the next kernel could be given this one's answer.
            raise
    return _compiled[key]


def _read(dump, arch):
    if f".target {arch}\n" not in dump:
        raise CompileError(f"Mosaic printed no PTX for {arch}:\n{dump[:2000]}")
    ptx, _, rest = dump[dump.index(".version") :].partition("\nptxas ")
    log, _, host = rest.partition("; ModuleID")
    static_smem = re.search(r"(\d+) bytes smem", log)
    registers = int(re.search(r"Used (\d+) registers", log)[1])
    return Compiled(ptx, host, registers, int(static_smem[1]) if static_smem else 0)


def _serve(gpu):
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    [device] = target_devices(GPUS[gpu], 1)
    compile_module = functools.partial(
        device.client.compile,
        executable_devices=xla_client.DeviceList((device,)),
        compile_options=compiler.get_compile_options(1, 1),
    )
    while sys.stdin.buffer.peek():
        with tempfile.TemporaryFile("w+") as printed, mlir.make_ir_context():
            os.dup2(printed.fileno(), sys.stdout.fileno())
            compile_module(mlir.ir.Module.parse(pickle.load(sys.stdin.buffer)))
            ctypes.CDLL(None).fflush(None)
            printed.seek(0)
            pickle.dump(printed.read(), answers)
        answers.flush()


if __name__ == "__main__":
    _serve(sys.argv[1])

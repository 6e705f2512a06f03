"""A process that imports one suite and runs the cases that it is sent, until one fails."""

import faulthandler
import gc
import importlib
import json
import os
import signal
import sys
import threading
import time
import traceback
from multiprocessing.connection import Connection
from typing import Any

from bench import case


def _run(name: str, action: case.Case) -> dict[str, Any]:
    try:
        rows = json.loads(json.dumps(action(), allow_nan=False, default=lambda x: x.item()))
        for row in rows:
            if not {"group", "name", "value", "unit"} <= row.keys():
                raise ValueError(f"A row needs a group, a name, a value and a unit: {row}")
    except case.Skip as reason:
        return {"status": "skipped", "reason": str(reason)}
    except Exception as error:
        print(f"{name} failed:\n{traceback.format_exc()}", file=sys.stderr)
        return {"status": "failed", "reason": f"{type(error).__name__}: {error}"[:2000]}
    return {"status": "ok", "rows": rows}


def _end_with(parent: int) -> None:
    """A hung kernel must not outlive a runner that was killed."""
    while os.getppid() == parent:
        time.sleep(1)
    os.killpg(os.getpid(), signal.SIGKILL)


def main(module: str, descriptor: str) -> None:
    faulthandler.enable()
    threading.Thread(target=_end_with, args=[os.getppid()], daemon=True).start()
    case.runner = runner = Connection(int(descriptor))
    os.set_inheritable(runner.fileno(), False)  # The runner sees a crash as the pipe's closing.
    cases = importlib.import_module(module).CASES
    runner.send(("ready", list(cases)))
    while True:
        name = runner.recv()
        runner.send(("result", _run(name, cases[name])))
        gc.collect()  # Frees the case's arrays on the device.


if __name__ == "__main__":
    main(*sys.argv[1:])

"""`python -m bench`. This process never imports JAX, so it never holds the GPU."""

import argparse
import datetime
import functools
import json
import math
import pathlib
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from typing import Any

from bench import plots, tunings
from bench.results import Results, figure, save, summary
from bench.runner import Runner, environment
from bench.suites import SUITES, memory_env

_GPU_BUDGET = 440  # Leaves time to end the workers and to draw, inside 8 minutes.
_DESCRIBE = "import json, jaxattn.testing.timing as t; print(json.dumps(t.machine()))"


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m bench", description="Runs what this machine can.")
    add = parser.add_argument
    add(
        "--only",
        action="append",
        metavar="PATTERN",
        help=f"a suite ({', '.join(SUITES)}), text in a case's name, or SUITE/TEXT; may repeat",
    )
    add("--out", type=pathlib.Path, default="bench/out", metavar="DIR", help="default: bench/out")
    add("--budget", type=float, metavar="SECONDS", help=f"default: {_GPU_BUDGET} with a GPU")
    add("--load", type=pathlib.Path, metavar="JSON", help="run nothing; use an earlier run's file")
    add("--apply-tuning", action="store_true", help="store the sweep's winners in pallas_kernels")
    args = parser.parse_args(argv)

    try:
        args.out.mkdir(parents=True, exist_ok=True)
        results = json.loads(args.load.read_text()) if args.load else _run(args)
    except (OSError, ValueError, subprocess.SubprocessError) as error:
        parser.exit(2, f"bench: error: {error}\n")
    if not results["cases"]:
        parser.exit(2, f"bench: error: no case that this machine can run matches {args.only}.\n")

    print(summary(results), flush=True)
    if found := tunings.winners(results):
        for path in [args.out / "tuning.json", *[tunings.STORED] * args.apply_tuning]:
            tunings.write(found, path)
            print(f"Wrote the winners of {len(found)} sweeps to {path}.")
    elif args.apply_tuning:
        print("No tuning was applied, as no sweep ran on a GPU.")
    plots.draw(results, args.out)
    return int(any(outcome["status"] == "failed" for outcome in results["cases"].values()))


def _run(args: argparse.Namespace) -> Results:
    start, machine = time.monotonic(), _describe_machine()
    gpu = machine["platform"] == "gpu"
    budget = args.budget if args.budget is not None else _GPU_BUDGET if gpu else math.inf
    results: Results = {"machine": machine, "cases": {}}
    print(", ".join(f"{key}: {value}" for key, value in machine.items()), flush=True)

    def record(suite: str, case: str, outcome: dict[str, Any]) -> None:
        results["cases"][f"{suite}/{case}"] = outcome
        save(results, args.out / "results.json")
        if "seconds" in outcome:
            rows = outcome.get("rows", ())
            detail = outcome.get("reason") or (figure(rows[0]) if len(rows) == 1 else "")
            line = f"{time.monotonic() - start:4.0f} s  {outcome['status']:7}  {suite}/{case}"
            print(line, " ".join(detail.split())[:200], sep="  ", flush=True)

    with (args.out / "log.txt").open("w") as log:
        for name, suite in SUITES.items():
            if texts := _selection(name, args.only, by_default=suite.gpu == gpu):
                workers = suite.workers(machine)
                Runner(
                    suite.module,
                    functools.partial(record, name),
                    log,
                    wanted=functools.partial(_contains_any, texts),
                    env=suite.env(workers),
                    workers=workers,
                    timeout=suite.timeout,
                    deadline=start + budget,
                ).run()
    return results


def _describe_machine() -> dict[str, Any]:
    env = environment(memory_env(1, preallocate=False))
    command = [sys.executable, "-c", _DESCRIBE]
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=120)
    if done.returncode:
        raise OSError(f"JAX could not start:\n{done.stderr}")
    date = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
    return json.loads(done.stdout.splitlines()[-1]) | {"date": date}


def _selection(suite: str, patterns: list[str] | None, *, by_default: bool) -> list[str]:
    """The texts that select a case of `suite`, if its name contains one."""
    texts = []
    for pattern in patterns or [""]:
        head, _, rest = pattern.partition("/")
        if head == suite:
            texts.append(rest)
        elif head not in SUITES and by_default:
            texts.append(pattern)
    return texts


def _contains_any(texts: list[str], name: str) -> bool:
    return any(text in name for text in texts)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the workers are ended.
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)

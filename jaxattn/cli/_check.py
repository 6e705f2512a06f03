"""`jaxattn check`: conformance and speed on this device, as a report for a bug tracker."""

import argparse
import contextlib
import functools
import getpass
import platform
import re
import time
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, NamedTuple

import jax

import jaxattn as ja
from jaxattn.cli._status import Status

if TYPE_CHECKING:
    from jaxattn.testing.conformance import Case
    from jaxattn.testing.conformance.recurrent import RecurrentCase
    from jaxattn.testing.timing import Workload

# Only a few kernels can be compiled in a minute, so the first cases differ the most.
_FIRST = (
    "mixed",
    "one-long-among-short",
    "gated_delta_rule/128x128",
    "gradients/ragged",
    "window-over-many-tiles",
    "short-drafts",
    "head-256",
    "causal_conv/decode",
    "mamba2/128x64",
    "empty-sequences",
    "full-mask",
    "group-7",
    "page-48",
    "head-80",
    "large-logits",
)
_CONFORMANCE_SHARE = 0.6  # Of the time. The two timings take about the rest.


class _Outcome(NamedTuple):
    name: str
    verdict: str  # "passed", "FAILED" or "refused"
    detail: str


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--backend", default="auto", help="default: the one that auto picks")
    parser.add_argument(
        "--seconds", type=float, default=60, help="about how long to take (default: 60)"
    )


def run(args: argparse.Namespace) -> int:
    from jaxattn.testing import timing

    if not args.seconds > 0:
        raise ValueError(f"--seconds must be positive, not {args.seconds:g}.")
    stop = time.monotonic() + _CONFORMANCE_SHARE * args.seconds
    backend, workloads = args.backend, _workloads()
    if backend == "auto":
        backend = ja.backends.select("auto", workloads[0].problem())
    ja.backends.get(backend)  # Refuses an unknown name.
    machine, status = timing.machine(), Status()

    rank = {name: index for index, name in enumerate(_FIRST)}
    cases = sorted(_every_case(), key=lambda case: rank.get(str(case), len(rank)))
    checked: list[_Outcome] = []
    speeds: list[_Outcome] = []
    try:
        for case in cases:
            status.show(f"Checking {case} on {backend}")
            checked.append(_attempt(str(case), functools.partial(_conform, case, backend)))
            if checked[-1].verdict != "refused" and time.monotonic() > stop:
                break
        ran = any(outcome.verdict != "refused" for outcome in checked)
        for workload in workloads if ran else ():
            status.show(f"Timing {workload.name}")
            speeds.append(_attempt(workload.name, functools.partial(_speed, workload, backend)))
    finally:
        status.clear()

    failed = sum(outcome.verdict == "FAILED" for outcome in checked + speeds)
    verdict = f"{failed} FAILED" if failed else "passed" if ran else "FAILED, as no case could run"
    lines = [f"## jaxattn check of `{backend}`: {verdict}"]
    lines += _table(("Machine", ""), machine.items())
    lines += _table(("Conformance in bfloat16", "Result", "Detail"), checked)
    if skipped := [str(case) for case in cases[len(checked) :]]:
        lines += ["", f"Skipped for lack of time (raise `--seconds`): {', '.join(skipped)}."]
    if speeds:
        lines += _table(("Speed, with 32/8 heads of size 128", "Result", "Detail"), speeds)
    print("\n".join(lines))
    return 0 if ran and not failed else 1


def _every_case() -> list["Case | RecurrentCase"]:
    from jaxattn.testing import conformance

    return [*conformance.CASES, *conformance.recurrent.CASES, *conformance.gradients.CASES]


def _workloads() -> list["Workload"]:
    from jaxattn.testing.timing import Workload

    cpu = jax.default_backend() == "cpu"
    prompt, seqs, context, dtype = (
        (512, 8, 1024, "float32") if cpu else (8192, 32, 4096, "bfloat16")
    )
    return [
        Workload(f"causal prefill of {prompt}, {dtype}", prompt, (prompt,), dtype=dtype),
        Workload(f"decode of {seqs} x {context}, {dtype}", 1, (context,) * seqs, dtype=dtype),
    ]


def _conform(case: "Case | RecurrentCase", backend: str) -> str:
    from jaxattn.testing import conformance

    return f"{conformance.worst(case, backend=backend):.0%} of the allowed error"


def _speed(workload: "Workload", backend: str) -> str:
    from jaxattn.testing import timing

    given = workload.inputs()
    call = workload.planned_call(given, backend)
    repeated = timing.Repeated(*call, calls=timing.calls_per_launch(workload))
    workload.verify(repeated.result(), given)
    seconds = repeated.time().seconds
    rate, unit = workload.rate(seconds)
    return f"{seconds * 1e3:.4g} ms, {rate:.4g} {unit}"


def _attempt(name: str, action: Callable[[], str]) -> _Outcome:
    try:
        return _Outcome(name, "passed", action())
    except ja.Unsupported as error:
        return _Outcome(name, "refused", _anonymous(str(error)))
    except Exception as error:
        return _Outcome(name, "FAILED", _anonymous(f"{type(error).__name__}: {error}"))


def _anonymous(message: str) -> str:
    """One short line for a table, with no folder, host name or user name."""
    message = re.sub(r"(?<![\w.])(?:[A-Za-z]:|~)?(?:[/\\]+[^\s/\\'\"]+)+[/\\]", ".../", message)
    names = [platform.node()]
    with contextlib.suppress(OSError, KeyError):  # A container's user may have no name.
        names.append(getpass.getuser())
    for name in filter(None, names):
        message = re.sub(rf"\b{re.escape(name)}\b", "...", message)
    message = " ".join(message.split()).replace("|", "\\|")
    return message if len(message) <= 300 else message[:297] + "..."


def _table(header: tuple[str, ...], rows: Iterable[Iterable[object]]) -> list[str]:
    rule = ["---"] * len(header)
    return ["", *(f"| {' | '.join(map(str, row))} |" for row in (header, rule, *rows))]

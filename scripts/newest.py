"""Runs the tests on the newest release of every dependency, and says what breaks.

    python scripts/newest.py [PYTEST ARGUMENTS]

It installs into `.venv-newest`, with the upper bounds of pyproject.toml lifted. A part that cannot
be installed beside the newest JAX is reported and left out, where pip would take an older JAX.
"""

import collections
import json
import os
import pathlib
import re
import subprocess
import sys
import tomllib
import venv
from collections.abc import Iterator
from xml.etree import ElementTree

ROOT = pathlib.Path(__file__).resolve().parent.parent
ENV = ROOT / ".venv-newest"
PYTHON = ENV / "bin" / "python"
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = "models", "yaml", "bench", "test", "compile", "oracle"


def unbounded(requirements: list[str]) -> list[str]:
    own = f"{PROJECT['name']}["
    return [re.sub(r",<[\w.]+", "", each) for each in requirements if not each.startswith(own)]


def pip(*arguments: str) -> subprocess.CompletedProcess[str]:
    command = [str(PYTHON), "-m", "pip", "--disable-pip-version-check", *arguments]
    return subprocess.run(command, capture_output=True, text=True)


def versions() -> dict[str, str]:
    listed = json.loads(pip("list", "--format=json").stdout)
    return {each["name"].lower().replace("_", "-"): each["version"] for each in listed}


def install() -> Iterator[str]:
    """Yields what could not be installed."""
    venv.create(ENV, clear=True, with_pip=True)
    for arguments in ["jax"], ["--no-deps", "--editable", str(ROOT)]:
        if (done := pip("install", *arguments)).returncode:
            sys.exit(done.stderr)
    jax = f"jax=={versions()['jax']}"
    parts = {"the library": PROJECT["dependencies"]}
    parts |= {f"the {name} extra": PROJECT["optional-dependencies"][name] for name in EXTRAS}
    for name, requirements in parts.items():
        print(f"Installing {name} beside {jax}", file=sys.stderr, flush=True)
        if (done := pip("install", jax, *unbounded(requirements))).returncode:
            errors = [line for line in done.stderr.splitlines() if line.startswith("ERROR")]
            yield f"{name} does not install: {(errors or [done.stderr])[-1]}"


def failures(report: pathlib.Path) -> Iterator[str]:
    """The tests that failed, or could not be collected, grouped by their error."""
    by_error = collections.defaultdict(list)
    for test in ElementTree.parse(report).iter("testcase"):
        for fault in (*test.iter("failure"), *test.iter("error")):
            raised = re.findall(r"^E +(\S.*)", fault.text or "", re.MULTILINE)
            error = raised[0] if raised else fault.get("message", "").partition("\n")[0]
            by_error[error[:200]].append(test.get("classname") or test.get("name"))
    for error, tests in sorted(by_error.items(), key=lambda item: -len(item[1])):
        yield f"{error}\n    {len(tests)} in {', '.join(sorted(set(tests)))}"


def main(arguments: list[str]) -> int:
    broken, report = list(install()), ENV / "report.xml"
    pytest = ["pytest", "-q", "-n", "2", "-m", "not exhaustive", "--tb=short", "--no-summary"]
    options = ["--continue-on-collection-errors", f"--junit-xml={report}", *arguments]
    environment = os.environ | {"JAX_PLATFORMS": "cpu"}
    done = subprocess.run([PYTHON, "-m", *pytest, *options], cwd=ROOT, env=environment)
    broken += failures(report) if report.exists() else []
    if done.returncode > 1 or (done.returncode and not report.exists()):
        broken.append(f"pytest stopped with status {done.returncode}")

    pins = re.findall(r"^(\S+)==(\S+)", (ROOT / "constraints.txt").read_text(), re.MULTILINE)
    newer = [pair for pair in versions().items() if pair[0] in dict(pins) and pair not in pins]
    print("\nNot in constraints.txt:", ", ".join(map(" ".join, newer)) or "nothing")
    print("What breaks:", *(f"\n- {each}" for each in broken) if broken else ["nothing"])
    return 1 if broken else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))

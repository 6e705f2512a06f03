"""`jaxattn check`."""

import getpass
import pathlib
import platform

import jax
import pytest

import jaxattn as ja
from jaxattn.cli import _check, main
from jaxattn.testing import conformance
from jaxattn.testing.timing import Workload
from tests.support import case


class Wrong(ja.backends.Backend):
    def run(self, problem, plan, batch, q, pages, scoring):
        return ja.backends.get("reference").run(
            problem, plan, batch, q, pages, scoring._replace(scale=0.2)
        )


class Broken(ja.backends.Backend):
    def supports(self, problem):
        return "it only prefills" if problem.max_q_len == 1 else None

    def run(self, *args):
        where = pathlib.Path.home() / "private" / "kernel.py"
        raise RuntimeError(f"{getpass.getuser()}@{platform.node()} |\nFile '{where}'")


class Refusing(Broken):
    def supports(self, problem):
        return "never"


@pytest.fixture
def check(capsys):
    def check(*argv, backend=None):
        if backend:
            ja.backends.register("mine", backend, auto=True)
        try:
            return main(["check", *argv]), *capsys.readouterr()
        finally:
            if backend:
                ja.backends.unregister("mine")

    return check


@pytest.fixture
def small(monkeypatch):
    monkeypatch.setattr(conformance, "CASES", (case("decode"), case("given-scale")))
    workloads = [Workload("prefill", 32, (32,), 2, 1), Workload("decode", 1, (40, 9), 2, 1)]
    monkeypatch.setattr(_check, "_workloads", lambda: workloads)


def test_a_report_on_this_device(check):
    status, out, err = check("--seconds", "0.001")
    assert status == 0, out
    assert out.startswith("## jaxattn check of `") and f"| jax | {jax.__version__} |" in out
    assert "| mixed | passed |" in out and "TFLOP/s" in out and "GB/s" in out
    assert "Skipped for lack of time (raise `--seconds`): one-long-among-short, " in out
    assert "Checking mixed" in err and "Checking" not in out


def test_a_wrong_backend_is_reported_in_every_case(check, small):
    status, out, _ = check("--seconds", "600", backend=Wrong())
    assert status == 1
    assert out.startswith("## jaxattn check of `mine`: 4 FAILED")
    assert "| given-scale | FAILED | AssertionError: out is off by" in out
    assert "GB/s" not in out


def test_an_error_is_one_anonymous_line(check, small):
    status, out, err = check("--backend", "mine", "--seconds", "600", backend=Broken())
    assert status == 1 and "Traceback" not in out + err
    assert "| given-scale | FAILED | RuntimeError: ...@... \\| File '.../kernel.py' |" in out
    assert "| decode | refused |" in out


def test_a_backend_that_runs_nothing_does_not_pass(check, small):
    status, out, _ = check("--backend", "mine", backend=Refusing())
    assert status == 1 and "no case could run" in out


@pytest.mark.parametrize("argv", [("--backend", "xl"), ("--seconds", "0")])
def test_bad_options(check, argv):
    status, out, err = check(*argv)
    assert (status, out) == (1, "") and err.startswith("jaxattn: error:")


def test_the_preferred_cases_exist():
    assert set(_check._FIRST) <= set(map(str, _check._every_case()))

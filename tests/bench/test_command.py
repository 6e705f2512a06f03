"""`python -m bench`: selection, the files that it writes, and its exit status."""

import json
import subprocess
import sys

import pytest

from bench import __main__ as command
from bench import results, tunings
from bench.runner import environment
from bench.suites import SUITES, Suite

MACHINE = {"platform": "cpu", "device": "made up", "cpu": "made up", "date": "never"}


@pytest.fixture
def bench(tmp_path, monkeypatch):
    toy = "tests.bench.toy_suite"
    monkeypatch.setattr(command, "SUITES", {"card": Suite(toy, gpu=True), "toy": Suite(toy)})
    return lambda *argv: command.main([*argv, "--out", str(tmp_path)])


@pytest.fixture
def made_up_machine(monkeypatch):
    monkeypatch.setattr(command, "_describe_machine", lambda: MACHINE)


def saved(folder):
    return json.loads((folder / "results.json").read_text())


def test_a_run_writes_json_and_plots(bench, tmp_path, capsys, monkeypatch):
    pytest.importorskip("matplotlib")
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    assert bench("--only", "first", "--only", "toy/raises") == 1
    found = saved(tmp_path)
    assert {"device", "jax", "cpu", "date"} <= found["machine"].keys()
    assert list(found["cases"]) == ["toy/first", "toy/raises"]
    assert found["cases"]["toy/first"]["rows"][0]["extra"] == [1]
    assert "1 ok, 1 failed, 0 skipped" in capsys.readouterr().out
    assert (tmp_path / "toy.png").read_bytes().startswith(b"\x89PNG")


def test_plots_can_be_drawn_later(bench, made_up_machine, tmp_path, capsys, monkeypatch):
    pytest.importorskip("matplotlib")
    with monkeypatch.context() as without:
        without.setitem(sys.modules, "matplotlib.figure", None)
        assert bench("--only", "card/first", "--only", "skips") == 0
    assert "matplotlib is missing" in capsys.readouterr().out
    assert not list(tmp_path.glob("*.png"))
    assert bench("--load", str(tmp_path / "results.json")) == 0
    assert [path.name for path in tmp_path.glob("*.png")] == ["card.png"]


def test_no_budget_runs_nothing(bench, made_up_machine, tmp_path):
    assert bench("--budget", "0") == 0
    assert [case["status"] for case in saved(tmp_path)["cases"].values()] == ["skipped"]


def test_a_pattern_that_matches_nothing_is_an_error(bench, made_up_machine, capsys):
    with pytest.raises(SystemExit, match="2"):
        bench("--only", "nothing like it")
    assert "no case" in capsys.readouterr().err


def test_the_parent_never_imports_jax():
    code = "import sys, bench.__main__; sys.exit('jax' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], env=environment({}), check=True)


@pytest.mark.parametrize(("gib", "cores", "workers"), [(59, 16, 11), (59, 4, 2), (4, 16, 1)])
def test_workers_fit_the_card_and_the_cores(gib, cores, workers):
    machine = {"usable device bytes": gib * 2**30, "cores": cores}
    assert SUITES["gpu"].workers(machine) == workers
    assert SUITES["cpu"].workers(machine) == SUITES["model"].workers(machine) == 1


def sweep_row(phase, value, keys, *, stored=False, on_gpu=True):
    entry = {"arch": "sm_90a", "phase": phase, "head_dim": 128, "stored": stored}
    row = {"group": phase, "name": str(keys), "value": value, "unit": "made up", "on_gpu": on_gpu}
    return row | {"sweep": entry | {"tuning": {"keys": keys, "stages": 2}}}


def with_rows(*rows):
    return {"machine": MACHINE, "cases": {"card/sweep": {"status": "ok", "rows": list(rows)}}}


def test_winners_are_applied_only_on_request(bench, tmp_path, monkeypatch):
    before, copy = tunings.stored(), tmp_path / "stored.json"
    copy.write_text(tunings.STORED.read_text())
    monkeypatch.setattr(tunings, "STORED", copy)
    rows = [sweep_row("prefill", 100, 128, stored=True), sweep_row("prefill", 105, 64)]
    rows += [sweep_row("decode", 100, 128, stored=True), sweep_row("decode", 100.5, 64)]
    rows += [sweep_row("decode", 999, 32, on_gpu=False)]
    results.save(with_rows(*rows), run := tmp_path / "results.json")

    bench("--load", str(run))
    assert tunings.stored() == before
    bench("--load", str(run), "--apply-tuning")
    before["sm_90a"]["prefill"]["128"] = {"keys": 64, "stages": 2}
    before["sm_90a"]["decode"]["128"] = {"keys": 128, "stages": 2}  # Its rival is within noise.
    assert tunings.stored() == before == json.loads((tmp_path / "tuning.json").read_text())


def test_writing_tunings_keeps_the_format(tmp_path):
    tunings.write([], tmp_path / "tuning.json")
    assert (tmp_path / "tuning.json").read_text() == tunings.STORED.read_text()


def test_a_rate_is_given_as_a_share_of_the_best_copy(tmp_path):
    row = {"name": "", "unit": "GB/s"}
    copies = [row | {"group": "copy", "value": value} for value in (150, 200)]
    decode = row | {"group": "decode", "value": 50, "percent_of": "copy"}
    results.save(with_rows(decode, *copies), tmp_path / "results.json")
    assert saved(tmp_path)["cases"]["card/sweep"]["rows"][0]["percent"] == 25

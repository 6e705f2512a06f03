"""A case that fails, in whatever way, costs only itself."""

import os
import resource
import sys
import time

import pytest

from bench.runner import Runner


@pytest.fixture
def run(tmp_path):
    def run(*prefixes, module="tests.bench.toy_suite", on_record=None, **options):
        outcomes = {}

        def record(name, outcome):
            assert name not in outcomes
            outcomes[name] = outcome
            if on_record:
                on_record(runner)

        with (tmp_path / "log").open("w") as log:
            runner = Runner(
                module,
                record,
                log,
                wanted=lambda name: name.startswith(prefixes),
                env={"TOY_FOLDER": str(tmp_path)},
                **options,
            )
            runner.run()
        return outcomes

    limits = resource.getrlimit(resource.RLIMIT_CORE)
    resource.setrlimit(resource.RLIMIT_CORE, (0, limits[1]))
    yield run
    resource.setrlimit(resource.RLIMIT_CORE, limits)


def statuses(outcomes):
    return {name: outcome["status"] for name, outcome in outcomes.items()}


def test_failures_lose_nothing_else(run, tmp_path):
    expected = dict.fromkeys(["first", "second", "third", "last"], "ok") | {"skips": "skipped"}
    expected |= dict.fromkeys(["raises", "aborts", "malformed", "hangs"], "failed")
    outcomes = run(*expected, timeout=3)
    assert statuses(outcomes) == expected
    assert outcomes["raises"]["reason"] == "RuntimeError: broken"
    assert "status -6" in outcomes["aborts"]["reason"]
    assert "timed out" in outcomes["hangs"]["reason"]
    assert "in raises" in (tmp_path / "log").read_text()
    with pytest.raises(ProcessLookupError):
        os.kill(int((tmp_path / "hung").read_text()), 0)

    # An error may have spoilt the device's state, so its process is not used again.
    first, second, third = (outcomes[n]["rows"][0]["value"] for n in ("first", "second", "third"))
    assert first == second != third


def test_a_family_that_keeps_hanging_goes_last(run):
    outcomes = run("stuck", "last")
    assert list(outcomes) == ["stuck 0", "stuck 1", "stuck 2", "last", "stuck 3"]
    assert outcomes["stuck 0"]["reason"] == "it hung on the device"
    assert outcomes["last"]["status"] == "ok"


def test_turns_never_overlap_and_outlive_a_hung_holder(run):
    outcomes = run("stuck 0", "turn", workers=3)
    assert statuses(outcomes) == {"stuck 0": "failed"} | {f"turn {n}": "ok" for n in range(6)}


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_quiet_turn_suspends_the_others_and_resumes_them(run):
    assert list(statuses(run("quiet", workers=2, timeout=30)).values()) == ["ok", "ok"]


def test_the_budget_ends_a_running_case_and_lists_the_rest(run):
    def nearly_out_of_time(runner):
        runner.deadline = min(runner.deadline, time.monotonic() + 0.3)

    outcomes = run("first", "hangs", "last", on_record=nearly_out_of_time)
    assert statuses(outcomes) == {"first": "ok", "hangs": "skipped", "last": "skipped"}
    assert "budget" in outcomes["last"]["reason"]


def test_a_suite_with_no_time_is_skipped(run):
    assert statuses(run("first", deadline=0)) == {"*": "skipped"}


def test_a_suite_that_cannot_be_imported_fails(run):
    assert statuses(run("first", module="bench.no_such_suite", workers=2)) == {"*": "failed"}

"""Every operation of the manager, in random order, against a plain dense model."""

import dataclasses

import jax
import pytest

import jaxattn as ja
from jaxattn.cache._manager.store.catalog import Catalog
from tests.cache.machine import KINDS, SPEC, Machine, TagAsValue, explore, step
from tests.cache.travel_machine import reached_by_travel, travelling
from tests.support import EXHAUSTIVE, MATRIX


@pytest.fixture(scope="module")
def run_step():
    ja.backends.register("tag", TagAsValue())
    yield jax.jit(step, donate_argnums=0)
    ja.backends.unregister("tag")


@pytest.mark.parametrize(
    ("kind", "hosted", "examples"),
    [("plain", True, 20), ("roomy", False, 10)]
    + [
        pytest.param(kind, hosted, 40, marks=MATRIX if again else EXHAUSTIVE)
        for kind, hosted in [("plain", False), *((kind, kind != "roomy") for kind in KINDS)]
        for again in [kind in ("plain", "roomy")]
    ],
)
def test_against_a_dense_model(run_step, kind, hosted, examples):
    seen, spec = set(), dataclasses.replace(SPEC, **KINDS[kind])
    host_bytes = hosted * spec.nbytes // 2
    reached = {"hit", "partial hit", "truncate refused", "prepare interrupted"}
    reached |= {"promised hit"} if kind == "roomy" else {"evictions", "prepare refused"}
    reached |= {"prepare_encoder interrupted"} if spec.max_encoder_len else set()
    reached |= {"offloads", "restores"} if hosted else set()
    explore(lambda: Machine(spec, host_bytes, run_step, seen), examples, lambda: reached - seen)


@pytest.mark.parametrize(
    ("kind", "hosted", "disk_bytes", "examples"),
    [
        ("plain", True, 2**22, 3),
        pytest.param("plain", False, 70_000, 10, marks=EXHAUSTIVE),
        *(pytest.param(kind, True, 70_000, 8, marks=MATRIX) for kind in [*KINDS][2:]),
    ],
)
def test_with_pages_that_travel(run_step, kind, hosted, disk_bytes, examples):
    seen, spec = set(), dataclasses.replace(SPEC, **KINDS[kind])
    arguments = spec, hosted * spec.nbytes // 2, run_step, seen, disk_bytes
    machine = travelling(Machine)
    explore(lambda: machine(*arguments), examples, lambda: reached_by_travel(hosted) - seen)


def test_a_move_with_no_event_is_noticed(run_step, monkeypatch):
    monkeypatch.setattr(Catalog, "moved", lambda *_: None)
    machine = travelling(Machine)(SPEC, SPEC.nbytes // 2, run_step, set(), 2**17)
    with machine.folder:
        for salt in range(5):
            machine.add(0, 0, [1] * 12, (None, salt, 0), None, 35, "serve")
        with pytest.raises(AssertionError):
            machine.hear_events()
        machine.finish_writes()

"""Removes each barrier, wait and commit from the kernel in turn, and expects a failure.

The calls are found in the source, so a new one is covered as soon as it is written.
"""

import ast
import contextlib
import os
import pathlib
import sys

import numpy as np
import pytest
from jax.experimental.pallas import mosaic_gpu as plgpu

import pallas_kernels
from jaxattn.testing import DeadlockError, RaceError, conformance, interpret_gpu
from jaxattn.testing.conformance import gradients, recurrent
from pallas_kernels.config import Config, Registers, Tuning
from pallas_kernels.tuning import override_tuning
from tests.kernels import backward_proofs
from tests.support import fresh_trace, needs_interpreter

pytestmark = needs_interpreter

KERNELS = pathlib.Path(pallas_kernels.__file__).parent
SYNCHRONISING = (
    "barrier_arrive",
    "barrier_wait",
    "commit_smem",
    "commit_tmem",
    "tcgen05_commit_arrive",
    "wait_gmem_to_smem",
    "wait_load_tmem",
    "wait_smem_to_gmem",
    "wgmma_accumulator_load",
)
# Long enough to go round every ring, and ending inside a page so that values are cleaned.
PREFILL = conformance.Case("prefill", ((40, 700),), head_dim=128)
DECODE = conformance.Case("decode", ((1, 2100),), head_dim=128, max_q_len=1)
# No cleaning, whose commits would stand in for others.
WHOLE = conformance.Case("whole", ((40, 128),), head_dim=128)
SCENES = [("sm_90a", PREFILL), ("sm_90a", DECODE), ("sm_90a", WHOLE)]
SCENES += [("sm_80", PREFILL), ("sm_120a", PREFILL)]
SCENES += [("sm_90a", PREFILL, Tuning(128, 2, consumers=2, overlap=True))]
WIDENED = [("sm_90a", PREFILL.using("fp8")), ("sm_90a", PREFILL.using("nvfp4"))]
# Several items to a block, whose two consumers share their queries.
RELAYED = [("sm_90a", conformance.Case("mla", ((1, 70),) * 7, max_q_len=1).using("latent"))]
# The logits are large enough for peaks to move, and a block has several items.
LEAPING = conformance.Case("leaping", ((1, 500),) * 4, head_dim=128, max_q_len=1, scale=2.0)
TCGEN05 = [("sm_100a", LEAPING), ("sm_100a", conformance.Case("two", ((140, 400),), scale=2.0))]
SCENES += WIDENED + RELAYED + TCGEN05
BACKWARD = [("sm_90a", backward_proofs.USUAL), ("sm_80", backward_proofs.USUAL)]
PRODUCTS = [("sm_90a", recurrent.CASES[0])]
BY_PATH = {
    "backward/": BACKWARD,
    "common/_products": PRODUCTS,
    "paged/_fetching": WIDENED[::-1],
    "paged/_relay": RELAYED,
    "paged/_widening": WIDENED,
}
CHECKS = {
    conformance.Case: conformance.check,
    gradients.GradientCase: gradients.check,
    recurrent.RecurrentCase: recurrent.check,
}


def calls():
    for path in sorted(KERNELS.rglob("*.py")):
        for top in ast.parse(path.read_text()).body:
            if getattr(top, "name", None) == "Turns":  # It only paces the warpgroups.
                continue
            for node in ast.walk(top):
                if isinstance(node, ast.Call) and getattr(node.func, "attr", "") in SYNCHRONISING:
                    yield str(path.relative_to(KERNELS)), node.lineno, node.func.attr


def run(arch, case, tuning=None):
    with interpret_gpu(arch), override_tuning(tuning):
        CHECKS[type(case)](case, backend="mosaic")


def scenes_for(file, name):
    """Those that reach this call."""
    if "blackwell" in file or "tcgen05" in name:
        return TCGEN05
    scenes = next((own for path, own in BY_PATH.items() if file.startswith(path)), SCENES)
    if name == "wait_gmem_to_smem":
        return [scene for scene in scenes if scene[0] == "sm_80"]
    return scenes


@contextlib.contextmanager
def changed(monkeypatch, name, change, *, where):
    """Replaces `plgpu.name` by `change(original)` for callers at `where(file, line)`."""
    original = getattr(plgpu, name)

    def patched(*args, **options):
        caller = sys._getframe(1)
        here = where(os.path.relpath(caller.f_code.co_filename, KERNELS), caller.f_lineno)
        return (change(original) if here else original)(*args, **options)

    with monkeypatch.context() as patch, fresh_trace(object()):
        patch.setattr(plgpu, name, patched)
        yield


def removed(original):
    if original.__name__ == "wgmma_accumulator_load":
        return lambda acc, wait_n: original(acc, wait_n=None)
    return lambda *args, **options: None


@pytest.mark.exhaustive
def test_the_scenes_pass_as_they_stand():
    assert len([*calls()]) >= 15
    for scene in SCENES + BACKWARD + PRODUCTS:
        run(*scene)


@pytest.mark.exhaustive
@pytest.mark.parametrize(("file", "line", "name"), list(calls()))
def test_each_one_is_needed(monkeypatch, file, line, name):
    at_site = changed(monkeypatch, name, removed, where=lambda *site: site == (file, line))
    with at_site, pytest.raises((RaceError, DeadlockError)):  # A timeout would prove nothing.
        for scene in scenes_for(file, name):
            run(*scene)


@pytest.mark.parametrize(
    ("name", "weaker", "scene"),
    [
        ("wait_gmem_to_smem", lambda wait: lambda n: wait(n + 1), SCENES[3]),
        ("wgmma_accumulator_load", lambda load: lambda acc, wait_n: load(acc, wait_n=2), SCENES[5]),
    ],
)
def test_counted_waits_are_as_weak_as_they_can_be(monkeypatch, name, weaker, scene):
    with changed(monkeypatch, name, weaker, where=lambda *_: True), pytest.raises(RaceError):
        run(*scene)


def test_keys_released_while_their_matmul_runs_are_a_race(monkeypatch):
    from pallas_kernels.paged._pipeline import TmaPipeline

    acquire, release = TmaPipeline.acquire, TmaPipeline.release

    def acquire_and_release(self, *args):
        tile = acquire(self, *args)
        release(self, *args)
        return tile

    monkeypatch.setattr(TmaPipeline, "acquire", acquire_and_release)
    monkeypatch.setattr(TmaPipeline, "release", lambda *args: None)
    with fresh_trace(object()), pytest.raises(RaceError):
        run("sm_90a", PREFILL)


def test_registers_are_counted_while_tracing(monkeypatch):
    monkeypatch.setattr(Config, "registers", Registers(240, 40))
    with fresh_trace(object()), pytest.raises(ValueError, match="504 registers"):
        run("sm_90a", PREFILL)


def test_a_copy_s_alignment_is_checked_while_tracing():
    from pallas_kernels.common._rules import rows_for_tma

    with pytest.raises(ValueError, match="aligned to 128 bytes"):
        rows_for_tma(np.zeros((64, 80), np.float16), 1, stride=3, count=3)

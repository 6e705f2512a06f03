"""Times the kernel under each plausible `Tuning`, those nearest to the stored one first."""

import dataclasses
import functools
import itertools
from typing import Any

import jaxattn as ja
from bench import measure, tunings
from bench.case import Case, Row
from jaxattn.testing.timing import Workload
from pallas_kernels.config import Tuning
from pallas_kernels.target import H100, SMEM_BYTES, Target, current_target
from pallas_kernels.tuning import override_tuning

_EITHER = False, True
_SHARED = {"keys": (128, 64, 256, 32), "overlap": _EITHER, "q_in_registers": _EITHER}
_CHOICES: dict[str, dict[str, tuple[Any, ...]]] = {
    "prefill": {"consumers": (2, 1), "stages": (2, 3, 4), **_SHARED},
    "decode": {"blocks_per_sm": (1, 2), "stages": (3, 2, 4, 6), **_SHARED},
}


def cases(workload: Workload) -> dict[str, Case]:
    """An override applies to both phases, so `workload` must be one prompt, or pure decode."""
    title = f"sweep {workload.phase}, head size {workload.head_dim}"
    workload = dataclasses.replace(workload, name=f"{title} ({workload.name})")
    return {
        f"{title}: {_label(tuning)}": functools.partial(_time, workload, tuning)
        for tuning in candidates(workload)
    }


def candidates(workload: Workload) -> list[Tuning]:
    if _arch() not in SMEM_BYTES:
        return []
    stored, choices = _stored(workload), _CHOICES[workload.phase]
    # Where there are two kernels, each one's stored parameters come first.
    firsts = [stored, *([_other_kernel(workload)] if _target().has_tcgen05 else [])]
    grid = (
        dataclasses.replace(first, **dict(zip(choices, values, strict=True)))
        for first in firsts
        for values in itertools.product(*choices.values())
    )

    def distance(tuning: Tuning) -> int:
        [first] = (each for each in firsts if each.tcgen05 == tuning.tcgen05)
        return sum(getattr(tuning, field) != getattr(first, field) for field in choices)

    near = sorted((tuning for tuning in grid if _plausible(workload, tuning)), key=distance)
    return [tuning for tuning in dict.fromkeys([*firsts, *near]) if _accepted(workload, tuning)]


def _plausible(workload: Workload, tuning: Tuning) -> bool:
    """Whether tiles fit in registers, as ptxas can loop if not, and blocks can share an SM."""
    keys, dim = tuning.keys, workload.head_dim
    registers = (keys + dim) / 2 + (keys * tuning.overlap + dim * tuning.q_in_registers) / 4
    in_flight = tuning.blocks_per_sm * tuning.stages * keys * dim * 4
    enough = workload.phase == "prefill" or in_flight >= 64 * 1024
    return (tuning.tcgen05 or registers <= 200) and enough and in_flight < SMEM_BYTES[_arch()]


def _accepted(workload: Workload, tuning: Tuning) -> bool:
    with override_tuning(tuning):
        return ja.backends.get("mosaic").supports(workload.problem()) is None


def _time(workload: Workload, tuning: Tuning) -> list[Row]:
    is_stored = tuning == _stored(workload)
    prepare = measure.backend("mosaic", planning=False)
    with override_tuning(tuning):
        [row] = measure.attention(_label(tuning), prepare, workload, note="stored" * is_stored)
    entry = {"arch": _arch(), "phase": workload.phase, "head_dim": workload.head_dim}
    return [row | {"sweep": entry | {"tuning": _fields(tuning), "stored": is_stored}}]


def _arch() -> str:
    return _target().arch


def _target() -> Target:
    return current_target() or H100


def _stored(workload: Workload, kernel: str = "") -> Tuning:
    return Tuning(**tunings.stored()[_arch()][kernel + workload.phase][str(workload.head_dim)])


def _other_kernel(workload: Workload) -> Tuning:
    """Once `mma` has won a sweep, tcgen05 starts again from parameters that every size takes."""
    return _stored(workload, "mma ") if _stored(workload).tcgen05 else Tuning(64, 2, tcgen05=True)


def _fields(tuning: Tuning) -> dict[str, Any]:
    """Those that differ from their defaults."""
    defaults = {field.name: field.default for field in dataclasses.fields(tuning)}
    return {key: value for key, value in vars(tuning).items() if value != defaults[key]}


def _label(tuning: Tuning) -> str:
    return " ".join(k if v is True else f"{k}={v}" for k, v in _fields(tuning).items())

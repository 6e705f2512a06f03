"""Reads skip-softmax's fields from a checkpoint that NVIDIA's Model Optimizer has calibrated."""

import fnmatch
import reprlib
from collections.abc import Mapping
from typing import Any

from jaxattn.sparse import _fields
from jaxattn.sparse._config import SECTION

_PHASES = "prefill", "decode"
_NAMES = "skip_softmax", "softmax_skip"
_OWNERS = "model.", "", "model.language_model.", "language_model.model."
MOST_LAYERS = 2**16


def calibrated_fields(checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    """Whichever of `calibration`, `target_sparsity` and `dense_layers` its config.json has."""
    section = _object(SECTION, checkpoint.get(SECTION))
    groups = _object(f"{SECTION}.config_groups", section.get("config_groups"))
    own = [
        group
        for group in (_object(f"{SECTION}.config_groups.{key}", groups[key]) for key in groups)
        if group.get("algorithm", group.get("sparse_algo")) in _NAMES
    ]
    if len(own) > 1:
        raise ValueError(f"config.json has {len(own)} skip_softmax groups in {SECTION}. Keep one.")
    places = [*own, section]  # Older exports have these beside the groups.
    curves, target = (
        next((place[key] for place in places if place.get(key) is not None), None)
        for key in ("threshold_scale_factor", "target_sparsity")
    )
    patterns = [pattern for place in places for pattern in _patterns(place.get("ignore"))]
    return {
        "calibration": _by_phase(section if "formula" in section else curves),
        "target_sparsity": target,
        "dense_layers": _matching(patterns, checkpoint) if patterns else None,
    }


def _object(name: str, value: Any) -> Mapping[str, Any]:
    if not isinstance(value, Mapping | None):
        raise ValueError(f"config.json has {name}={reprlib.repr(value)}, but it must be an object.")
    return value or {}


def _patterns(value: Any) -> list[str]:
    if not isinstance(value, list | None) or not all(isinstance(x, str) for x in value or ()):
        raise ValueError(
            f"config.json has ignore={reprlib.repr(value)} in {SECTION}, but it must be a list of "
            'patterns, such as "model.layers.0.*".'
        )
    return value or []


def _by_phase(curves: Any) -> dict[str, Any] | None:
    """A phase with no curve of its own has the one for both."""
    if not isinstance(curves, Mapping):
        return None
    both = curves.get("coefficients") or {key: curves[key] for key in "ab" if key in curves}
    found = {phase: curves.get(phase) or both or None for phase in _PHASES}
    return found | {key: curves[key] for key in curves.keys() & {"formula"}}


def _matching(patterns: list[str], checkpoint: Mapping[str, Any]) -> list[int]:
    name = "num_hidden_layers"
    count = _fields.whole(f"config.json's {name}", checkpoint.get(name))
    if count > MOST_LAYERS:
        raise ValueError(f"config.json has {name}={count}, past the limit of {MOST_LAYERS}.")

    def matches(layer: int) -> bool:
        names = [f"{x}layers.{layer}.{y}" for x in _OWNERS for y in ("self_attn", "attention")]
        return any(fnmatch.fnmatchcase(name, pattern) for name in names for pattern in patterns)

    return [*filter(matches, range(count))]

"""Chooses a kernel's parameters: those of `tuning.json`, cut down to suit its features."""

import contextlib
import dataclasses
import functools
import importlib.resources
import json
import math
from collections.abc import Iterator
from typing import Any

import jax

from pallas_kernels.config import ROWS, Config, Tuning
from pallas_kernels.scoring import BiasKind

_override = jax.make_user_context(default_value=None)


def tuned(**fields: Any) -> Config:
    """The config with these fields, and the stored parameters unless they are overridden."""
    if _override.value:
        return Config(**fields, tuning=_override.value)
    one_tile = fields["split"] and fields["max_q_len"] * fields["group"] <= ROWS
    table, phase = _stored()[fields["target"].arch], "decode" if one_tile else "prefill"
    config = _fitted(table[phase], fields)
    if config.tuning.tcgen05 and config.refusal():
        return _fitted(table[f"mma {phase}"], fields)
    return config


def _fitted(by_size: dict[str, Any], fields: dict[str, Any]) -> Config:
    sizes, size = sorted(map(int, by_size)), max(fields["head_dim"], fields["v_dim"])
    fitting = next((most for most in sizes if most >= size), sizes[-1])
    config = Config(**fields, tuning=Tuning(**by_size[str(fitting)]))
    for applies, most in _limits(config):
        if applies:
            config = _with(
                config, **{k: min(v, getattr(config.tuning, k)) for k, v in most.items()}
            )
    if config.fetches and not config.target.has_tma:  # Nothing is loaded ahead.
        return _with(config, stages=1)
    if not config.widens:
        return config
    # As many 8-bit stages as fit beside the converted ones.
    choices = (_with(config, stages=n) for n in range(2 * config.tuning.stages, 0, -1))
    return max(choices, key=lambda choice: choice.refusal() is None)


@contextlib.contextmanager
def override_tuning(tuning: Tuning | None) -> Iterator[None]:
    """Traces every kernel inside with these parameters; with `None`, the stored ones."""
    with _override(tuning):
        yield


def _limits(config: Config) -> list[tuple[bool, dict[str, Any]]]:
    """The parameters are stored for plain attention. These bound them, each when it applies."""
    by_table = config.bias in (BiasKind.BY_DISTANCE, BiasKind.DENSE)
    looks_up = config.tree or config.reads_tables or by_table
    custom = config.custom_mask or config.custom_score
    computes = config.soft_cap is not None or custom
    narrow = config.kv_dtype is not None
    skips, hopper = config.skip_softmax, config.target.has_wgmma
    tensor = config.tuning.tcgen05
    needs_registers = looks_up or narrow or skips or config.latent or computes
    return [
        # The loader has registers for the ids of eight copies.
        (not config.fetches, {"keys": max(8 * math.gcd(config.page_size, config.tuning.keys), 64)}),
        (needs_registers, {"overlap": False, "q_in_registers": False}),
        # Each score has an address beside it.
        (looks_up, {"keys": 64}),
        # Skip-softmax's branch keeps the scores in registers for longer.
        (skips and hopper and narrow, {"keys": 64}),
        (skips and not hopper and config.v_dim > 64, {"keys": 32}),
        # With `mma`, decode's 64 keys leave a user's function no register.
        (custom and config.split and not (hopper or tensor) and config.v_dim > 64, {"keys": 32}),
        # Converted tiles take shared memory, and their warpgroup takes registers.
        (narrow, {"keys": 128, "blocks_per_sm": 1}),
        (config.too_wide_for_two, {"consumers": 1}),
        # In tensor memory, a second consumer takes a converter's registers and 128 more rows.
        (tensor and (narrow or config.max_q_len * config.group <= config.rows), {"consumers": 1}),
        (tensor and computes, {"keys": 64}),
        # Two converted steps take most of shared memory.
        (tensor and config.widens and config.head_dim > 128, {"keys": 64}),
        # The queries, and 64 keys with their values, fill shared memory. Keys and values have a
        # ring each, so one still loads while the other is multiplied.
        (config.wide, {"stages": 1}),
        (config.wide and config.widens, {"keys": 32}),
    ]


def _with(config: Config, **parameters: Any) -> Config:
    return dataclasses.replace(config, tuning=dataclasses.replace(config.tuning, **parameters))


@functools.cache
def _stored() -> dict[str, Any]:
    """By architecture, then phase, then the largest head size that an entry serves.

    Where a phase has tcgen05, its "mma" entries are for the calls which that kernel refuses.
    """
    return json.loads(importlib.resources.files(__package__).joinpath("tuning.json").read_text())

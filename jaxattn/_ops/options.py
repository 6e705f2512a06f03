"""The options that every attention function takes, checked and gathered into one pytree."""

import dataclasses
import math
import numbers
from typing import Any

import jax
from jax.sharding import PartitionSpec as P

from jaxattn._core import checks
from jaxattn._core.biases import lower_bias
from pallas_kernels.scoring import BiasTable, Scoring

_STATIC = {"static": True}


@jax.tree_util.register_static
class _KnownScale(float):
    """A scale that stays a Python float when it passes into `jit`."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Options:
    scale: Any
    bias: BiasTable | None
    sinks: jax.Array | None
    soft_cap: float | None = dataclasses.field(metadata=_STATIC)
    cascade: bool = dataclasses.field(metadata=_STATIC)
    batch_invariant: bool = dataclasses.field(metadata=_STATIC)

    @classmethod
    def checked(
        cls,
        heads: int,
        head_dim: int,
        *,
        scale: Any = None,
        soft_cap: Any = None,
        sinks: Any = None,
        bias: Any = None,
        cascade: Any = False,
        batch_invariant: Any = False,
    ) -> "Options":
        scale = checks.scale(scale, head_dim)
        check_modes(cascade=cascade, batch_invariant=batch_invariant)
        return cls(
            scale=_KnownScale(scale) if isinstance(scale, float) else scale,
            bias=lower_bias(bias, heads),
            sinks=None if sinks is None else checks.per_head("sinks", sinks, heads),
            soft_cap=None if soft_cap is None else _soft_cap(soft_cap),
            cascade=bool(cascade),
            batch_invariant=bool(batch_invariant),
        )

    @property
    def scoring(self) -> Scoring:
        scale = float(self.scale) if isinstance(self.scale, float) else self.scale
        return Scoring(scale, self.bias, self.sinks)

    def specs(self, head_axis: Any) -> "Options":
        """How its arrays are split among devices: by query head, if they have such an axis."""
        by_head = jax.tree.map(lambda x: P(head_axis) if x.ndim and len(x) > 1 else P(), self)
        if self.bias is None or self.bias.rows is None:
            return by_head
        return dataclasses.replace(by_head, bias=dataclasses.replace(by_head.bias, rows=P()))


def check_modes(*, cascade: Any, batch_invariant: Any) -> None:
    if checks.flag("cascade", cascade) & checks.flag("batch_invariant", batch_invariant):
        raise ValueError(
            "cascade=True splits a sequence's keys by what shares its batch, so it cannot go with "
            "batch_invariant=True. Drop one of them."
        )


def _soft_cap(value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"soft_cap must be a static Python number, got {value!r}.")
    if not 0 < float(value) < math.inf:
        raise ValueError(f"soft_cap must be positive and finite, got {value}. For none, pass None.")
    return float(value)

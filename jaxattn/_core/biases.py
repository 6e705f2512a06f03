"""Biases: what is added to a logit, after the soft cap."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxattn._core import checks
from jaxattn._core.custom import CustomMask, CustomScore, lower_function
from pallas_kernels.functions import Functions
from pallas_kernels.scoring import BiasKind, BiasTable

_MAX_DISTANCE = 2**16


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Alibi:
    """Adds `slopes[head] * (key position - query position)`. `slopes` is `[heads]`."""

    slopes: jax.Array

    @classmethod
    def standard(cls, heads: int) -> "Alibi":
        """The slopes of the ALiBi paper, as BLOOM and Falcon have them."""
        whole = 1 << checks.count("heads", heads).bit_length() - 1
        steps = np.append(np.arange(1, whole + 1), np.arange(heads - whole) + 0.5)
        return cls(jnp.asarray(2 ** (-8 * steps / whole), jnp.float32))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class RelativeBias:
    """T5's bias: adds `table[head, bucket(key position - query position)]`.

    Half of the buckets are for exact distances, and half grow logarithmically up to
    `max_distance`. With `bidirectional`, as in an encoder, earlier and later keys each get half of
    the table; otherwise every later key is in bucket 0.
    """

    table: jax.Array
    max_distance: int = dataclasses.field(default=128, metadata={"static": True})
    bidirectional: bool = dataclasses.field(default=False, metadata={"static": True})

    def buckets(self) -> np.ndarray:
        """The bucket of each distance from `-max_distance` to `max_distance`."""
        distance = np.arange(-self.max_distance, self.max_distance + 1)
        count = self.table.shape[1] // (1 + self.bidirectional)
        far = np.abs(distance) if self.bidirectional else np.maximum(-distance, 0)
        exact = count // 2
        # In float32, as the models were trained: the rounding decides some buckets' edges.
        growth = np.log(np.maximum(far, exact).astype(np.float32) / np.float32(exact))
        growth = growth / np.float32(math.log(self.max_distance / exact)) * (count - exact)
        bucket = np.where(far < exact, far, np.minimum(exact + growth.astype(int), count - 1))
        return bucket + count * (self.bidirectional & (distance > 0))


Bias = Alibi | RelativeBias | CustomScore


def lower_bias(bias: Any, heads: int, mask: object = None) -> BiasTable | None:
    """The form in which backends read a bias, with the function of a `CustomMask`."""
    functions = Functions(
        mask=lower_function(mask) if isinstance(mask, CustomMask) else None,
        score=lower_function(bias) if isinstance(bias, CustomScore) else None,
    )
    table = None if functions.score else _table(bias, heads)
    if not (functions.mask or functions.score):
        return table
    return dataclasses.replace(table or BiasTable(None, kind=None), functions=functions)


def _table(bias: Any, heads: int) -> BiasTable | None:
    if bias is None:
        return None
    if isinstance(bias, Alibi):
        return BiasTable(checks.per_head("bias.slopes", bias.slopes, heads), kind=BiasKind.SLOPE)
    if not isinstance(bias, RelativeBias):
        raise TypeError(
            "bias must be ja.Alibi or ja.RelativeBias, or a ja.CustomScore; got "
            f"{type(bias).__name__}. Only ja.dot_product_attention takes an array."
        )
    table = checks.per_head("bias.table", bias.table, heads, "heads, buckets")
    exact = table.shape[1] // (2 + 2 * bias.bidirectional)
    if not 0 < exact < checks.count("bias.max_distance", bias.max_distance) <= _MAX_DISTANCE:
        raise ValueError(
            f"bias.table has {table.shape[1]} buckets, {exact} of them for exact distances. There "
            f"must be some, and max_distance={bias.max_distance} must lie between that number "
            f"and {_MAX_DISTANCE}."
        )
    return BiasTable(table[:, bias.buckets()], kind=BiasKind.BY_DISTANCE)

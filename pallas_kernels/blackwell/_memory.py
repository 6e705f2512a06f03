"""What a consumer and the warp that issues its matmuls share: tensor memory, and its barriers.

A block has two buffers of scores. Two consumers have one each, and one's softmax hides behind the
other's matmuls. A lone consumer takes both in turn. A step's weights overwrite its scores.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common._tiles import Ref, rem
from pallas_kernels.config import Config

_BUFFERS = 2


def columns(ref: Ref, index: jax.Array, count: int) -> Ref:
    return ref.at[:, pl.ds(index * count, count)]


class TensorMemory:
    """One consumer's part. Each barrier is named for what has happened when it completes.

    Attributes:
        ahead: How many steps' scores may exist at once.
        total: The weighted sum of the values.
        queried: The consumer has put an item's queries in shared memory.
        weighed: It has stored a step's weights, and the step's values are there.
        summed: Those have been added to `total`. With one buffer, only an item's last step tells
            so: the others are followed by the next one's scores.
    """

    def __init__(self, config: Config, scratch: dict[str, Any], consumer: jax.Array) -> None:
        self._keys, self._scratch, self._consumer = config.tuning.keys, scratch, consumer
        self.ahead = _BUFFERS // config.tuning.consumers
        self.total = columns(scratch["totals"], consumer, config.v_dim)
        self.queried, self.weighed, self.summed = (
            scratch[name].at[consumer] for name in ("queried", "weighed", "summed")
        )

    @classmethod
    def scratch_types(cls, config: Config) -> dict[str, Any]:
        rows, keys, consumers = config.rows, config.tuning.keys, config.tuning.consumers
        each = plgpu.Barrier(num_barriers=consumers, orders_tensor_core=True)
        return {
            "buffers": plgpu.RefUnion(
                plgpu.TMEM((rows, _BUFFERS * keys), jnp.float32),
                plgpu.TMEM((rows, 2 * _BUFFERS * keys), config.dtype, packed=True),
            ),
            "totals": plgpu.TMEM((rows, consumers * config.v_dim), jnp.float32),
            "scored": plgpu.Barrier(num_barriers=_BUFFERS, orders_tensor_core=True),
        } | dict.fromkeys(("queried", "weighed", "summed"), each)

    def scores(self, step: jax.Array) -> Ref:
        return columns(self._scratch["buffers"][0], self._buffer(step), self._keys)

    def weights(self, step: jax.Array) -> Ref:
        return columns(self._scratch["buffers"][1], 2 * self._buffer(step), self._keys)

    def scored(self, step: jax.Array) -> Ref:
        """The barrier for `scores`."""
        return self._scratch["scored"].at[self._buffer(step)]

    def _buffer(self, step: jax.Array) -> jax.Array:
        return self._consumer if self.ahead == 1 else rem(step, _BUFFERS)

"""How a layer reads another's keys and values when there is no cache."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp

import jaxattn as ja


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class SharedKeys:
    """With a `meta` from `ja.uncached`, it goes from layer to layer in place of the cache.

    It keeps the keys and values of a few layers, for an `Attention` that is `reads_only`.
    """

    held: dict[int, tuple[jax.Array, jax.Array]]

    @classmethod
    def of(cls, meta: ja.AttentionMetadata, layers: Iterable[int]) -> "SharedKeys":
        """With room for these layers."""

        def zeros(layer: ja.LayerSpec) -> Any:
            dims = layer.head_dim, layer.v_dim or layer.head_dim
            shapes = ((*meta.positions.shape, layer.kv_heads, dim) for dim in dims)
            return tuple(jnp.zeros(shape, meta.spec.dtype) for shape in shapes)

        return cls({index: zeros(meta.spec.layers[index]) for index in layers})

    def written(self, layer: int | jax.Array, k: jax.Array, v: jax.Array) -> "SharedKeys":
        """With these in place of the layer's, if it is one that is kept."""

        def own(index: int, old: tuple[jax.Array, jax.Array]) -> Any:
            if (k.shape, v.shape) != (old[0].shape, old[1].shape):
                return old
            return jax.tree.map(lambda new, old: jnp.where(layer == index, new, old), (k, v), old)

        return SharedKeys({index: own(index, old) for index, old in self.held.items()})

"""Runs per-device code under the caller's mesh.

Under plain `jit` XLA would gather a sharded pool to run a kernel on it, and Explicit axes refuse
most gathers and scatters. So attention always runs inside `shard_map`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
from jax import lax
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec

from jaxattn._core.varying import varying_as

T = TypeVar("T")


class Placement(NamedTuple):
    """A mesh, and its axes that split KV heads and a fixed batch's rows. The others replicate."""

    mesh: Mesh | AbstractMesh | None = None
    head_axis: str | None = None
    batch_axis: str | None = None

    def following(self, *arrays: Any) -> "Placement":
        """Adopts the mesh of the context or of `arrays`, or none inside a `shard_map`."""
        ambient = jax.sharding.get_abstract_mesh()
        if not ambient.empty:
            free = set(ambient.axis_names) - set(ambient.manual_axes)
            axes = (axis if axis in free else None for axis in (self.head_axis, self.batch_axis))
            return Placement(ambient if free else None, *axes)
        for mesh in map(_mesh_of, () if isinstance(self.mesh, Mesh) else arrays):
            if mesh is not None:
                return self._replace(mesh=mesh)
        return self

    def shards(self, axis: str | None) -> int:
        return 1 if self.mesh is None or axis is None else self.mesh.shape[axis]

    def own_heads(self, heads: int) -> int:
        """How many of a plane's heads one device stores."""
        return max(heads // self.shards(self.head_axis), 1)

    def own_share(self, x: jax.Array, axis: int) -> jax.Array:
        """Inside `run`: this device's part of all the heads. With too few, neighbours share one."""
        if self.head_axis is None:
            return x
        heads, shards = x.shape[axis], self.shards(self.head_axis)
        first = lax.axis_index(self.head_axis) * heads // shards
        return lax.dynamic_slice_in_dim(x, first, self.own_heads(heads), axis)

    def run(
        self, fn: Callable[..., T], args: tuple[object, ...], in_specs: object, out_specs: object
    ) -> T:
        """`fn` on each device's shard. The specs are prefixes of the arguments and the result."""
        return self.bind(fn, args, in_specs, out_specs)()

    def bind(
        self, fn: Callable[..., T], args: tuple[object, ...], in_specs: object, out_specs: object
    ) -> Callable[[], T]:
        """`run`, ready to call. That leaves no frame of ours between the caller and `fn`."""
        if self.mesh is None:
            return varying_as(args, fn)
        free = frozenset(self.mesh.axis_names) - frozenset(self.mesh.manual_axes)
        mapped = jax.shard_map(
            fn,
            mesh=self.mesh,
            in_specs=in_specs,
            out_specs=out_specs,
            axis_names=free,
            check_vma=False,
        )
        return varying_as(jax.tree.map(self.reshard, in_specs, args), mapped)

    def reshard(self, spec: PartitionSpec, tree: T) -> T:
        """Moves arrays to `spec` along Explicit axes. Along Auto axes XLA does that by itself."""
        if self.mesh is None or AxisType.Explicit not in self.mesh.axis_types:
            return tree
        explicit = self.mesh.explicit_axes
        kept = (axis if isinstance(axis, tuple) or axis in explicit else None for axis in spec)
        sharding = NamedSharding(self.mesh, PartitionSpec(*kept))
        return jax.tree.map(lambda x: jax.sharding.reshard(x, sharding), tree)


def spec_of(array: Any) -> PartitionSpec:
    """How an array is split along Explicit axes."""
    return jax.typeof(array).sharding.spec


def _mesh_of(array: Any) -> Mesh | AbstractMesh | None:
    typed = jax.typeof(array) if isinstance(array, jax.core.Tracer) else array
    sharding = getattr(typed, "sharding", None)
    return sharding.mesh if isinstance(sharding, NamedSharding) and sharding.mesh.size else None

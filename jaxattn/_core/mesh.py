"""Runs per-device code under the caller's mesh.

Under plain `jit` XLA would gather a sharded pool to run a kernel on it, and Explicit axes refuse
most gathers and scatters. So attention always runs inside `shard_map`.
"""

import math
from collections.abc import Callable, Collection
from typing import Any, NamedTuple, TypeVar

import jax
from jax import lax
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec

from jaxattn._core.varying import varying_as

T = TypeVar("T")
Axis = str | tuple[str, ...] | None  # Several mesh axes act as one, the first outermost.


class Placement(NamedTuple):
    """A mesh, and its axes that split KV heads and a fixed batch's rows. The others replicate."""

    mesh: Mesh | AbstractMesh | None = None
    head_axis: Axis = None
    batch_axis: Axis = None

    def following(self, *arrays: Any) -> "Placement":
        """Adopts the mesh of the context or of `arrays`, or none inside a `shard_map`."""
        ambient = jax.sharding.get_abstract_mesh()
        if not ambient.empty:
            free = set(ambient.axis_names) - set(ambient.manual_axes)
            axes = (_among(axis, free) for axis in (self.head_axis, self.batch_axis))
            return Placement(ambient if free else None, *axes)
        for mesh in map(_mesh_of, () if isinstance(self.mesh, Mesh) else arrays):
            if mesh is not None:
                return self._replace(mesh=mesh)
        return self

    def shards(self, axis: Axis) -> int:
        return 1 if self.mesh is None else math.prod(self.mesh.shape[n] for n in names_of(axis))

    def stored_rows(self, batch: int) -> int:
        """A fixed batch's rows, with the spare ones that make its shards equal."""
        return batch + -batch % self.shards(self.batch_axis)

    def check_axes(self, fix: str) -> None:
        """Checks that the mesh has the axes, and that none is named twice."""
        known = () if self.mesh is None else self.mesh.axis_names
        for name, axis in ("head_axis", self.head_axis), ("batch_axis", self.batch_axis):
            if not set(names_of(axis)) <= set(known):
                raise ValueError(f"{name}={axis!r} is not among the mesh's axes {known}. {fix}")
        if len(set(both := names_of(self.head_axis) + names_of(self.batch_axis))) < len(both):
            raise ValueError("head_axis and batch_axis must be different axes of the mesh.")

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
        if self.mesh is None or _all_taken_by_vmap(self.mesh):
            return varying_as(args, fn)
        # By default it takes every axis that is neither manual already nor taken by a `vmap`.
        mapped = jax.shard_map(
            fn, mesh=self.mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False
        )
        return varying_as(jax.tree.map(self.reshard, in_specs, args), mapped)

    def reshard(self, spec: PartitionSpec, tree: T) -> T:
        """Moves arrays to `spec` along Explicit axes. Along Auto axes XLA does that by itself."""
        if self.mesh is None or AxisType.Explicit not in self.mesh.axis_types:
            return tree
        kept = (_among(axis, self.mesh.explicit_axes) for axis in spec)
        sharding = NamedSharding(self.mesh, PartitionSpec(*kept))
        return jax.tree.map(lambda x: jax.sharding.reshard(x, sharding), tree)


def checked_axis(name: str, axis: object) -> Axis:
    """A user's axis in its one normal form, which is a `PartitionSpec`'s."""
    listed = axis if isinstance(axis, tuple | list) else () if axis is None else (axis,)
    if not all(isinstance(each, str) for each in listed):
        raise TypeError(f"{name} must name an axis of the mesh, or be a tuple of names: {axis!r}.")
    return _among(tuple(listed), listed)


def names_of(axis: Axis) -> tuple[str, ...]:
    return (axis,) if isinstance(axis, str) else axis or ()


def _among(axis: Axis, allowed: Collection[object]) -> Axis:
    kept = tuple(name for name in names_of(axis) if name in allowed)
    return kept[0] if len(kept) == 1 else kept or None


def spec_of(array: Any) -> PartitionSpec:
    """How an array is split along Explicit axes."""
    return jax.typeof(array).sharding.spec


def _all_taken_by_vmap(mesh: Mesh | AbstractMesh) -> bool:
    """Only `shard_map` can tell, by refusing a mesh that has no axis left."""
    if AxisType.Auto in mesh.axis_types:
        return False
    try:
        jax.eval_shape(jax.shard_map(lambda: (), mesh=mesh, in_specs=(), out_specs=()))
    except ValueError as error:
        return "at least one mesh axis" in str(error)
    return False


def _mesh_of(array: Any) -> Mesh | AbstractMesh | None:
    typed = jax.typeof(array) if isinstance(array, jax.core.Tracer) else array
    sharding = getattr(typed, "sharding", None)
    return sharding.mesh if isinstance(sharding, NamedSharding) and sharding.mesh.size else None

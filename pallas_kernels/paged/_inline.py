"""Two operations that Pallas lacks, written in Mosaic GPU's own terms.

Each has a `numpy_equivalent`, which is what an interpreter runs in its place.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu import utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, memref

from pallas_kernels.paged._tiles import Layout, Ref

_READ_ONLY = plgpu.RefType(write=False) if hasattr(plgpu.RefType, "write") else plgpu.RefType()


def gather(ref: Ref, *indices: jax.Array, layout: Layout) -> jax.Array:
    """`ref[indices]` for an untiled `ref`, element by element. The indices must be in range."""
    shape = jnp.broadcast_shapes(*(jnp.shape(index) for index in indices))
    indices = tuple(plgpu.layout_cast(jnp.broadcast_to(i, shape), layout) for i in indices)
    signed = True if jnp.issubdtype(ref.dtype, jnp.integer) else None

    def gather_elements(_: Any, source: Any, *arrays: Any) -> Any:
        elements = zip(*map(_elements, arrays), strict=True)

        def load(*_: Any) -> Any:
            return memref.load(
                source, [arith.index_castui(ir.IndexType.get(), i) for i in next(elements)]
            )

        return arrays[0].foreach(load, create_array=True, is_signed=signed)

    def in_numpy(source: np.ndarray, *arrays: np.ndarray) -> np.ndarray:
        np.ravel_multi_index(arrays, source.shape)  # Raises, where a negative index would wrap.
        return source[arrays]

    gather_elements.numpy_equivalent = in_numpy  # type: ignore[attr-defined]
    result = plgpu.ShapeDtypeStruct(shape, ref.dtype, layout=layout)
    types = _READ_ONLY, *[layout] * len(indices)
    return plgpu.inline_mgpu(arg_types=types, return_type=result)(gather_elements)(ref, *indices)


def any_row(flags: jax.Array, layout: Layout) -> jax.Array:
    """Whether any of a warpgroup's flags is set. All four warps get the same answer."""

    def vote(_: Any, array: Any) -> Any:
        i32, (own, *others) = ir.IntegerType.get_signless(32), _elements(array)
        for other in others:
            own = arith.ori(own, other)
        barrier = utils.warpgroup_barrier_idx(sync=False)
        code = (
            "{ .reg .pred p; setp.ne.b32 p, $1, 0; bar.red.or.pred p, $2, 128, p; "
            "selp.b32 $0, 1, 0, p; }"
        )
        found = utils.inline_ptx(
            code, own, barrier, result_types=i32, has_side_effects=True, convergent=True
        )
        return mgpu.FragmentedArray.splat(found, (), is_signed=True)

    vote.numpy_equivalent = np.any  # type: ignore[attr-defined]
    result = plgpu.ShapeDtypeStruct((), jnp.dtype("int32"), layout=plgpu.Layout.WG_SPLAT(()))
    inlined = plgpu.inline_mgpu(arg_types=(layout,), return_type=result)(vote)
    return inlined(plgpu.layout_cast(flags.astype(jnp.int32), layout)) != 0


def _elements(array: Any) -> list[Any]:
    """The scalars that a thread holds."""
    found: list[Any] = []
    array.foreach(lambda value, _: found.append(value))
    return found

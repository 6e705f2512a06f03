"""Operations that Pallas lacks, written in Mosaic GPU's own terms.

Each has a `numpy_equivalent`, which is what an interpreter runs in its place.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu import utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, memref, vector

from pallas_kernels.common._tiles import Layout, Ref

READ_ONLY = plgpu.RefType(write=False) if hasattr(plgpu.RefType, "write") else plgpu.RefType()


def gather(ref: Ref, *indices: jax.Array, layout: Layout, in_runs: bool = False) -> jax.Array:
    """`ref[indices]` for an untiled `ref`. The indices must be in range.

    `in_runs` promises that the elements of each of the layout's vectors lie side by side in global
    memory, aligned to their total size. Each vector is then one load.
    """
    shape = jnp.broadcast_shapes(*(jnp.shape(index) for index in indices))
    integer = jnp.issubdtype(ref.dtype, jnp.integer)
    signed = jnp.issubdtype(ref.dtype, jnp.signedinteger) if integer else None

    def gather_elements(_: Any, source: Any, *arrays: Any) -> Any:
        places = list(zip(*map(_elements, arrays), strict=True))

        def load(place: Sequence[ir.Value]) -> Any:
            return memref.load(source, [arith.index_castui(ir.IndexType.get(), i) for i in place])

        def load_runs(length: int) -> Iterator[ir.Value]:
            kind = ir.VectorType.get((length,), source.type.element_type)
            for place in places[::length]:
                run = llvm.load(kind, address(source, place), alignment=utils.bytewidth(kind))
                yield from (vector.extract(run, [], [i]) for i in range(length))

        values = (
            load_runs(len(places) // arrays[0].registers.size) if in_runs else map(load, places)
        )
        return arrays[0].foreach(lambda *_: next(values), create_array=True, is_signed=signed)

    in_numpy(gather_elements, lambda source, *arrays: source[arrays])
    result = plgpu.ShapeDtypeStruct(shape, ref.dtype, layout=layout)
    inlined = plgpu.inline_mgpu(arg_types=(READ_ONLY, *[layout] * len(indices)), return_type=result)
    return inlined(gather_elements)(ref, *laid_out(indices, shape, layout))


def scatter(
    ref: Ref,
    indices: Sequence[jax.Array],
    values: jax.Array,
    mask: jax.Array,
    *,
    layout: Layout,
    in_runs: bool = False,
    after_reads: bool = False,
) -> None:
    """`ref[indices] = values` in global memory, where `mask` is set. The rest is as for `gather`.

    A store is 16 bits, or whole 32-bit words. Pass `after_reads` if another warp of the warpgroup
    has read what is overwritten.
    """

    def scatter_elements(_: Any, target: Any, own: Any, wanted: Any, *arrays: Any) -> None:
        if after_reads:
            utils.warpgroup_barrier()
        parts = list(own.registers.flat) if in_runs else _elements(own)
        places = list(zip(*map(_elements, (wanted, *arrays)), strict=True))
        size = utils.bytewidth(parts[0].type)
        word, count = ir.IntegerType.get_signless(8 * min(size, 4)), max(size // 4, 1)
        listed = ", ".join(f"${i + 1}" for i in range(count))
        kind, listed = (
            (f"v{count}.b32", f"{{{listed}}}") if count > 1 else (f"b{word.width}", listed)
        )
        code = f"st.global.{kind} [$0], {listed};"
        for part, (flag, *place) in zip(parts, places[:: len(places) // len(parts)], strict=True):
            packed = llvm.bitcast(ir.VectorType.get((count,), word), part)
            words = (vector.extract(packed, [], [i]) for i in range(count))
            utils.inline_ptx(code, address(target, place), *words, predicate=flag)

    def assign(target: Any, own: np.ndarray, wanted: np.ndarray, *arrays: np.ndarray) -> None:
        target[tuple(index[wanted] for index in arrays)] = own[wanted]

    in_numpy(scatter_elements, assign)
    arrays = laid_out((values, mask, *indices), values.shape, layout)
    inlined = plgpu.inline_mgpu(arg_types=(plgpu.RefType(), *[layout] * len(arrays)))
    inlined(scatter_elements)(ref, *arrays)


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


def as_left_operand(tile: jax.Array) -> jax.Array:
    """A 16-bit tile of 64 rows, from the layout of an `mma`'s result to that of its left operand.

    Each thread holds the same elements in both, in the same order, so this is no instruction.
    """
    before, after = plgpu.Layout.MMA_ACC(tile.dtype), plgpu.Layout.MMA_LHS(tile.dtype)

    def rename(_: Any, array: Any) -> Any:
        layout = after.to_mgpu()
        registers = _in_order(array).reshape(layout.registers_shape(tile.shape))
        return mgpu.FragmentedArray(_registers=registers, _layout=layout, _is_signed=None)

    rename.numpy_equivalent = np.asarray  # type: ignore[attr-defined]
    result = plgpu.ShapeDtypeStruct(tile.shape, tile.dtype, layout=after)
    return plgpu.inline_mgpu(arg_types=(before,), return_type=result)(rename)(tile)


def _in_order(array: Any) -> np.ndarray:
    return array.registers.ravel()


def in_numpy(inlined: Any, equivalent: Callable[..., Any]) -> None:
    inlined.numpy_equivalent, inlined.by_element = equivalent, True


def laid_out(arrays: Sequence[jax.Array], shape: Sequence[int], layout: Layout) -> list[jax.Array]:
    return [plgpu.layout_cast(jnp.broadcast_to(x, shape), layout) for x in arrays]


def address(ref: Any, place: Sequence[ir.Value]) -> ir.Value:
    """In 64 bits, since a pool may have more than 2**31 elements."""
    i64, (strides, _) = ir.IntegerType.get_signless(64), ref.type.get_strides_and_offset()
    pairs = zip(place, strides, strict=True)
    terms = (arith.muli(arith.extui(i64, i), utils.c(stride, i64)) for i, stride in pairs)
    offset = functools.reduce(arith.addi, terms)
    return utils.getelementptr(utils.memref_ptr(ref), [offset], ref.type.element_type)


def firsts(array: Any) -> list[Any]:
    """The first scalar of each vector that a thread holds."""
    every = _elements(array)
    return every[:: len(every) // array.registers.size]


def _elements(array: Any) -> list[Any]:
    """The scalars that a thread holds."""
    found: list[Any] = []
    array.foreach(lambda value, _: found.append(value))
    return found

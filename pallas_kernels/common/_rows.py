"""Moves rows from anywhere in a pool, and widens them. The inline parts are like `_inline`'s."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu import utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, vector

from pallas_kernels.common._inline import READ_ONLY, address, firsts, in_numpy, laid_out
from pallas_kernels.common._tiles import Layout, Ref, iota, tiled_smem
from pallas_kernels.target import Target

_RUN = 8  # Elements of 16 bits in a thread's 16 bytes.
_E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], np.float32)


def copy_rows(tile: Ref, source: Ref, used: jax.Array, *place: jax.Array, layout: Layout) -> None:
    """`tile[i] = source[place[i]]` where `used`, and else 0. The bytes pass through no register.

    `tile` is from `tiled_smem`, of 16-bit elements in rows of some multiple of 64. The other arrays
    are for its first 64 columns, and the last of `place` counts those.
    """
    strips = tile.shape[1] // 64

    def copy(_: Any, target: Any, pool: Any, row: Any, wanted: Any, *arrays: Any) -> None:
        i32 = ir.IntegerType.get_signless(32)
        base = llvm.ptrtoint(i32, utils.memref_ptr(target))

        def op(fn: Callable[..., ir.Value], x: ir.Value, n: int) -> ir.Value:
            return fn(x, utils.c(n, i32))

        utils.warpgroup_barrier()  # Another warp may still be reading the tile.
        for down, flag, *where in zip(*map(firsts, (row, wanted, *arrays)), strict=True):
            # Eight rows of 128 bytes lie together, and a row's runs are swizzled by its number.
            inner = op(arith.andi, down, 7)
            run = arith.xori(op(arith.shrui, where[-1], 3), inner)
            eights = op(arith.muli, op(arith.shrui, down, 3), 1024 * strips)
            within = arith.addi(op(arith.shli, inner, 7), op(arith.shli, run, 4))
            into = arith.addi(base, arith.addi(eights, within))
            size = arith.select(flag, utils.c(16, i32), utils.c(0, i32))
            for strip in range(strips):
                code = f"cp.async.cg.shared.global [$0+{1024 * strip}], [$1+{128 * strip}], 16, $2;"
                utils.inline_ptx(code, into, address(pool, where), size)
        utils.inline_ptx("cp.async.commit_group; cp.async.wait_group 0;")
        utils.warpgroup_barrier()

    def assign(target: Any, pool: Any, row: np.ndarray, wanted: np.ndarray, *arrays: Any) -> None:
        *lead, column = arrays
        for first in range(0, 64 * strips, 64):
            values = np.zeros(row.shape, tile.dtype)
            values[wanted] = pool[*(x[wanted] for x in (*lead, column + first))]
            target[row, column + first] = values

    in_numpy(copy, assign)
    arrays = laid_out((iota(used.shape, 0, layout), used, *place), used.shape, layout)
    target = plgpu.RefType(transforms=tuple(tiled_smem(tile.shape, tile.dtype).transforms))
    plgpu.inline_mgpu(arg_types=(target, READ_ONLY, *[layout] * len(arrays)))(copy)(
        tile, source, *arrays
    )


def widen_fp4(source: Ref, *place: jax.Array, layout: Layout) -> Callable[[jax.Array], jax.Array]:
    """Loads the E2M1 values at `place` of a uint8 `source`, whose last index counts half bytes.

    Returns a function that multiplies them by 16-bit scales, which are alike within a thread's run.
    """
    shape, i32 = place[0].shape, jnp.dtype(jnp.int32)

    def load(_: Any, pool: Any, *arrays: Any) -> Any:
        word = ir.IntegerType.get_signless(32)

        def one(where: Any) -> ir.Value:
            byte = arith.shrui(where[-1], utils.c(1, word))
            loaded = llvm.load(word, address(pool, [*where[:-1], byte]), alignment=4)
            return vector.broadcast(ir.VectorType.get((_RUN,), word), loaded)

        return _like(arrays[0], list(map(one, zip(*map(firsts, arrays), strict=True))), True)

    def nibbles(pool: Any, *arrays: np.ndarray) -> np.ndarray:
        return pool[*arrays[:-1], arrays[-1] >> 1] >> 4 * (arrays[-1] & 1) & 15

    in_numpy(load, nibbles)
    types = (READ_ONLY, *[layout] * len(place))
    inlined = plgpu.inline_mgpu(
        arg_types=types, return_type=plgpu.ShapeDtypeStruct(shape, i32, layout=layout)
    )
    words = inlined(load)(source, *laid_out(place, shape, layout))

    def times(scales: jax.Array) -> jax.Array:
        def widen(_: Any, words: Any, factors: Any) -> Any:
            word, kind = ir.IntegerType.get_signless(32), factors.registers.flat[0].type
            four = ir.VectorType.get((4,), word)

            def one(packed: ir.Value, scale: ir.Value) -> ir.Value:
                pair = llvm.bitcast(
                    word, vector.broadcast(ir.VectorType.get((2,), scale.type), scale)
                )
                pairs = utils.inline_ptx(
                    _widening(scales.dtype), packed, pair, result_types=[word] * 4
                )
                return llvm.bitcast(kind, vector.from_elements(four, pairs))

            return _like(factors, list(map(one, firsts(words), firsts(factors))), None)

        def look_up(codes: np.ndarray, factors: np.ndarray) -> np.ndarray:
            return np.append(_E2M1, -_E2M1)[codes] * factors.astype(np.float32)

        widen.numpy_equivalent = look_up  # type: ignore[attr-defined]
        result = plgpu.ShapeDtypeStruct(shape, scales.dtype, layout=layout)
        return plgpu.inline_mgpu(arg_types=(layout, layout), return_type=result)(widen)(
            words, scales
        )

    return times


def from_fp8(target: Target, bits: jax.Array, dtype: np.dtype) -> jax.Array:
    """From uint8 to a 16-bit `dtype`, exactly."""
    if target.has_fp8:  # The instruction gives only float16.
        half = lax.bitcast_convert_type(bits, jnp.float8_e4m3fn).astype("float16")
        return half if dtype == jnp.float16 else half.astype("float32").astype(dtype)
    # Moved to the same fields of a float32, the bits are off only by the exponents' biases.
    word = bits.astype("int32")
    moved = lax.bitcast_convert_type((word & 0x80) << 24 | (word & 0x7F) << 20, jnp.float32)
    return jnp.where(word & 0x7F == 0x7F, jnp.nan, moved * 2.0 ** (127 - 7)).astype(dtype)


def _widening(dtype: np.dtype) -> str:
    """From eight codes in $4 and a pair of scales in $5 to four pairs.

    `prmt` looks four magnitudes up at once, in a table of eight bytes. Each byte of a value has its
    own table, and the codes' top bits become the signs.
    """
    low, high = _E2M1.astype(dtype).view(np.uint8).reshape(8, 2).T.copy().view(np.uint32).tolist()
    kind = "bf16x2" if dtype == jnp.bfloat16 else "f16x2"
    lines = [".reg .b32 sizes, evens, lows, highs, signs, pair, zero"]
    lines += ["and.b32 sizes, $4, 0x77777777", "shl.b32 evens, $4, 4", "mov.b32 zero, 0x80008000"]
    for half, sign_bytes in enumerate((0x5140, 0x7362)):
        lines += ["shr.u32 sizes, sizes, 16"] * half
        lines += [
            f"prmt.b32 lows, {low[0]}, {low[1]}, sizes" if any(low) else "mov.b32 lows, 0",
            f"prmt.b32 highs, {high[0]}, {high[1]}, sizes",
            f"prmt.b32 signs, evens, $4, {sign_bytes}",
            "and.b32 signs, signs, 0x80808080",
            "or.b32 highs, highs, signs",
        ]
        for index, pair_bytes in enumerate((0x5140, 0x7362)):
            lines += [f"prmt.b32 pair, lows, highs, {pair_bytes}"]
            lines += [f"fma.rn.{kind} ${2 * half + index}, pair, $5, zero"]  # sm_80 has no `mul`.
    return "{ " + "; ".join(lines) + "; }"


def _like(array: Any, registers: list[ir.Value], signed: bool | None) -> Any:
    assert ir.VectorType(array.registers.flat[0].type).shape == [_RUN]
    held = np.empty(len(registers), object)
    held[:] = registers
    held = held.reshape(array.registers.shape)
    return mgpu.FragmentedArray(_registers=held, _layout=array.layout, _is_signed=signed)

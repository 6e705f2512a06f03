"""Small kernels for testing the tools. Each takes the name of one safeguard to leave out."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

needs_interpreter = pytest.mark.skipif(
    jax.__version_info__ < (0, 12), reason="interpret_gpu needs JAX 0.12"
)

N = 64
STAGES = 2
TILED = (plgpu.TilingTransform((8, 64)), plgpu.SwizzleTransform(128))


def tile(*leading):
    return plgpu.SMEM((*leading, N, N), jnp.bfloat16, transforms=TILED)


def integers(*shape, dtype=jnp.bfloat16):
    """Small whole numbers, whose sums and products are exact."""
    return np.random.default_rng(shape).integers(-3, 4, shape).astype(dtype)


def launch(body, out, *scratch, warpgroups=1, blocks=1):
    """`out` is anything with the output's shape and dtype."""
    return plgpu.kernel(
        body,
        out_type=jax.ShapeDtypeStruct(out.shape, out.dtype),
        scratch_types=scratch,
        grid=(blocks,),
        grid_names=("block",),
        num_threads=warpgroups,
        thread_name="warpgroup",
    )


def pipelined_matmul(a, b, *, without=None):
    """a[i] @ b.sum(0) for i in 0, 1: one warpgroup loads the tiles of b, and two multiply."""
    steps = b.shape[0]

    def body(a_ref, b_ref, out_ref, b_smem, full, empty):
        warpgroup = lax.axis_index("warpgroup")

        @pl.when(warpgroup == 2)
        def load():
            @pl.loop(0, steps)
            def _(i):
                slot = lax.rem(i, STAGES)
                if without != "wait for empty":
                    pl.when(i >= STAGES)(lambda: plgpu.barrier_wait(empty.at[slot]))
                plgpu.copy_gmem_to_smem(b_ref.at[i], b_smem.at[slot], full.at[slot])

        @pl.when(warpgroup < 2)
        def multiply():
            rows = plgpu.load(a_ref.at[warpgroup], layout=plgpu.Layout.WGMMA, optimized=False)

            def accumulate(acc):
                @pl.loop(0, steps)
                def _(i):
                    slot = lax.rem(i, STAGES)
                    if without != "wait for full":
                        plgpu.barrier_wait(full.at[slot])
                    plgpu.wgmma(acc, rows, b_smem.at[slot])
                    if without != "wgmma_wait":
                        plgpu.wgmma_wait(2 if without == "a strong wgmma_wait" else 1)
                    if without != "release":
                        previous = lax.rem(i + STAGES - 1, STAGES)
                        pl.when(i > 0)(lambda: plgpu.barrier_arrive(empty.at[previous]))

                return acc[...]

            out_ref[warpgroup] = pl.run_scoped(accumulate, plgpu.ACC((N, N), jnp.float32))

    return launch(
        body,
        jax.ShapeDtypeStruct(a.shape, jnp.float32),
        tile(STAGES),
        plgpu.Barrier(num_barriers=STAGES),
        plgpu.Barrier(num_arrivals=2, num_barriers=STAGES),
        warpgroups=3,
    )(a, b)


def ampere_matmul(a, b, *, in_flight=1):
    """a @ b.sum(0) with cp.async and mma, one tile ahead."""
    steps, dtype = b.shape[0], a.dtype

    def body(a_ref, b_ref, out_ref, b_smem):
        def fetch(i):
            source, target = b_ref.at[jnp.minimum(i, steps - 1)], b_smem.at[lax.rem(i, STAGES)]
            plgpu.copy_gmem_to_smem(source, target, oob_mode=plgpu.OOBFillMode.PROMISE_IN_BOUNDS)

        def step(i, acc):
            fetch(i + 1)
            plgpu.wait_gmem_to_smem(in_flight)
            right = plgpu.load(b_smem.at[lax.rem(i, STAGES)], layout=plgpu.Layout.MMA_RHS(dtype))
            return plgpu.mma(acc, left, right)

        fetch(0)
        left = plgpu.load(a_ref, layout=plgpu.Layout.MMA_LHS(dtype), optimized=False)
        zeros = plgpu.layout_cast(jnp.zeros((N, N), jnp.float32), plgpu.Layout.MMA_ACC(dtype))
        out_ref[...] = lax.fori_loop(0, steps, step, zeros)

    return launch(body, jax.ShapeDtypeStruct((N, N), jnp.float32), tile(STAGES))(a, b)


def matmul_reference(a, b):
    return np.asarray(a, np.float64) @ np.asarray(b, np.float64).sum(0)

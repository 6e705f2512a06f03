"""Small tcgen05 kernels for testing the tools. Each takes the name of a safeguard to leave out."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from tests.testing.tiny_kernels import STAGES, TILED, N, integers

M = 128
NATIVE = plgpu.Layout.TCGEN05_TMEM_NATIVE
Q, K, V = integers(M, N), integers(5, N, N), np.sign(integers(5, N, N)[::-1])
CHAINED = sum(np.float64(Q) @ np.float64(k).T @ np.float64(v) for k, v in zip(K, V, strict=True))


def smem(*shape):
    return plgpu.SMEM(shape, jnp.bfloat16, transforms=TILED)


def signal(**options):
    return plgpu.Barrier(orders_tensor_core=True, **options)


def launch(body, out, *scratch, warpgroups=1, **options):
    return plgpu.kernel(
        body,
        out_type=jax.ShapeDtypeStruct(out.shape, jnp.float32),
        scratch_types=scratch,
        num_threads=warpgroups,
        thread_name="warpgroup",
        compiler_params=plgpu.CompilerParams(
            lowering_semantics=plgpu.LoweringSemantics.Lane, **options
        ),
    )


def chained_matmuls(q, k, v, *, without=None, reenter=False):
    """The sum of q @ k[i].T @ v[i], laid out as attention is.

    Three warps load keys, load values and issue matmuls. Another warpgroup rounds each first
    product, and stores it over itself for the second. With `reenter`, each step is a warp mesh.
    """
    steps = len(k)

    def unless(safeguard, function, *arguments):
        if without != safeguard:
            function(*arguments)

    def body(q_ref, k_ref, v_ref, out_ref, q_smem, rings, tmem, acc, barriers):
        scores, weights = tmem
        q_full, full, empty, scored, rounded, done = barriers

        def load(i, side, source):
            slot = lax.rem(i, STAGES)
            if without != "wait for empty":
                pl.when(i >= STAGES)(lambda: plgpu.barrier_wait(empty[side].at[slot]))
            plgpu.copy_gmem_to_smem(source.at[i], rings[side].at[slot], full[side].at[slot])

        def multiply(i):
            slot = lax.rem(i, STAGES)
            keys, values = (ring.at[slot] for ring in rings)
            unless("wait for keys", plgpu.barrier_wait, full[0].at[slot])
            plgpu.tcgen05_mma(scores, q_smem, keys.T, empty[0].at[slot], accumulate=False)
            unless("commit of scores", plgpu.tcgen05_commit_arrive, scored)
            plgpu.barrier_wait(full[1].at[slot])
            unless("wait for weights", plgpu.barrier_wait, rounded)
            plgpu.tcgen05_mma(acc, weights, values, empty[1].at[slot], accumulate=i > 0)
            pl.when(i == steps - 1)(lambda: plgpu.tcgen05_commit_arrive(done))

        def step(warp, i):
            pl.when(warp == 0)(lambda: load(i, 0, k_ref))
            pl.when(warp == 1)(lambda: load(i, 1, v_ref))
            pl.when(warp == 2)(lambda: multiply(i))

        @pl.when(lax.axis_index("warpgroup") == 0)
        def issue():
            plgpu.copy_gmem_to_smem(q_ref, q_smem, q_full)
            plgpu.barrier_wait(q_full)
            if reenter:
                pl.loop(0, steps)(lambda i: plgpu.warp_map(lambda warp: step(warp, i)))
            else:
                plgpu.warp_map(lambda warp: pl.loop(0, steps)(lambda i: step(warp, i)))

        @pl.when(lax.axis_index("warpgroup") == 1)
        def round_scores():
            @pl.loop(0, steps)
            def _(i):
                unless("wait for scores", plgpu.barrier_wait, scored)
                x = plgpu.async_load_tmem(scores, layout=NATIVE)
                unless("wait_load_tmem", plgpu.wait_load_tmem)
                plgpu.async_store_tmem(weights, x.astype(jnp.bfloat16))
                unless("commit_tmem", plgpu.commit_tmem)
                plgpu.barrier_arrive(rounded)

            unless("wait for the sum", plgpu.barrier_wait, done)
            plgpu.store(out_ref, plgpu.async_load_tmem(acc), optimized=False)

    wide, narrow = plgpu.TMEM((M, N), jnp.float32), plgpu.TMEM((M, N), jnp.bfloat16, packed=True)
    barriers = (
        plgpu.Barrier(),
        [plgpu.Barrier(num_barriers=STAGES)] * 2,
        [signal(num_barriers=STAGES)] * 2,
        signal(),
        plgpu.Barrier(orders_tensor_core=without != "orders_tensor_core"),
        signal(),
    )
    scratch = smem(M, N), [smem(STAGES, N, N)] * 2, plgpu.RefUnion(wide, narrow), wide, barriers
    return launch(body, q, *scratch, warpgroups=2)(q, k, v)

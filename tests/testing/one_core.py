"""Interprets a three-warpgroup kernel on one core, with JAX started before the tools are loaded."""

import functools
import os


def main():
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})

    import jax
    import numpy as np
    import pytest

    jax.config.update("jax_num_cpu_devices", 4)
    mesh = jax.make_mesh((4,), ("x",))

    from jaxattn.testing import RaceError, interpret_gpu
    from tests.testing.tiny_kernels import N, integers, matmul_reference, pipelined_matmul

    # JAX hands arrays of this size to its thread pool.
    a, b = integers(2, N, N), integers(4, 48, N, N)
    expected = np.stack([matmul_reference(a, part) for part in b])
    sharded = jax.device_put(b, jax.NamedSharding(mesh, jax.P("x")))

    @jax.jit
    def scanned(b):
        return jax.lax.scan(lambda _, part: (None, pipelined_matmul(a, part)), None, b)[1]

    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=jax.P("x"), out_specs=jax.P(), check_vma=False)
    def summed(b):
        return jax.lax.psum(pipelined_matmul(a, b[0]), "x")

    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=jax.P("x"), out_specs=jax.P(), check_vma=False)
    def one_device_fails(b):
        racy = functools.partial(pipelined_matmul, without="wgmma_wait")
        out = jax.lax.cond(jax.lax.axis_index("x") == 2, racy, pipelined_matmul, a, b[0])
        return jax.lax.psum(out, "x")

    with pytest.raises(RaceError), interpret_gpu():
        one_device_fails(sharded)
    with interpret_gpu() as recording:
        eager = pipelined_matmul(a, b[0])
        results = [(scanned(b), summed(sharded)) for _ in range(3)]
    assert len(recording.launches) == 1 + 3 * (4 + 4)
    np.testing.assert_array_equal(eager, expected[0])
    for parts, total in results:
        np.testing.assert_array_equal(parts, expected)
        np.testing.assert_array_equal(total, expected.sum(0))
    print("done")


if __name__ == "__main__":
    main()

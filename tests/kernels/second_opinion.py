"""Runs a GPU's prefill, decode and merge in JAX's own interpreter, and prints their errors.

That cannot run inline MLIR, so our gather and scatter become loops of plain loads and stores. Nor
does it know dependent launches. And it takes members of a union to overlap everywhere, so here
they are apart.
"""

import sys

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxattn.testing import conformance
from pallas_kernels import assume_arch
from pallas_kernels.blackwell import _consumer
from pallas_kernels.paged import _merging, _queries

CASE = conformance.Case("both phases", ((1, 600), (40, 430)), head_dim=128, page_size=64)


def one_by_one(ref, indices, shape, in_runs):
    """The first index of each access, and its shape. Here runs join to rows, or parts of rows."""
    flat = jnp.stack([jnp.broadcast_to(index, shape).ravel() for index in indices], axis=1)
    width = 64 if shape[-1] == 64 else ref.shape[-1]
    return (flat[::width], (width,)) if in_runs else (flat, ())


def at(place, each):
    return (*place[:-1], pl.ds(place[-1], *each)) if each else (*place,)


def gather(ref, *indices, layout, in_runs=False):
    shape = jnp.broadcast_shapes(*map(jnp.shape, indices))
    places, each = one_by_one(ref, indices, shape, in_runs)
    empty = jnp.zeros((len(places), *each), ref.dtype)
    found = lax.fori_loop(0, len(places), lambda i, x: x.at[i].set(ref[at(places[i], each)]), empty)
    return found.reshape(shape)


def scatter(ref, indices, values, mask, *, layout, in_runs=False, after_reads=False):
    places, each = one_by_one(ref, indices, values.shape, in_runs)
    wanted = jnp.broadcast_to(mask, values.shape).reshape(len(places), -1)[:, 0]

    @pl.loop(0, len(places))
    def store(i):
        @pl.when(wanted[i])
        def write():
            ref[at(places[i], each)] = values.reshape(len(places), *each)[i]


if __name__ == "__main__":
    for module in _merging, _queries:
        module.gather, module.scatter = gather, scatter
    _consumer.any_row = lambda flags, layout: flags.any()
    plgpu.RefUnion = lambda *members: members
    plgpu.griddepcontrol_wait = plgpu.griddepcontrol_launch_dependents = lambda: None
    params = plgpu.InterpretGPUParams(detect_races=True)
    with plgpu.force_gpu_interpret_mode(params), assume_arch(sys.argv[1]):
        print(conformance.check(CASE, backend="mosaic"))

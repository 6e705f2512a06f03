"""What several test files share."""

import contextlib
import dataclasses
import fcntl
import itertools
import math
import mmap

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxattn as ja
from jaxattn.testing import _toolkit, conformance, interpret_gpu

BACKENDS = "reference", "xla", "mosaic"
FEATURE_PAIRS = [
    pair
    for pair in itertools.combinations(conformance.FEATURES, 2)
    if conformance.can_combine(*pair)
]
EXHAUSTIVE = [pytest.mark.exhaustive]
MATRIX = [*EXHAUSTIVE, pytest.mark.matrix]
REPEATS = ("b300", "sm_103a")  # It runs the B200's kernels, so its tests are in the matrix.
fresh_trace = jax.make_user_context(None)  # Under a new value, nothing comes from JAX's caches.

needs_interpreter = pytest.mark.skipif(
    jax.__version_info__ < (0, 12), reason="the interpreter needs JAX 0.12"
)
old_xla_copies = pytest.mark.xfail(
    jax.__version_info__ < (0, 11), reason="on the CPU, JAX 0.10 copies a pool to update it"
)


def _why_not_compile():
    if jax.__version_info__ < (0, 11, 2):
        return "the kernels need JAX 0.11.2"
    try:
        _toolkit.find()
    except ImportError as error:
        return str(error)
    return ""


needs_compiler = pytest.mark.skipif(bool(reason := _why_not_compile()), reason=reason)


def marks_for(gpu, usual=()):
    """The marks of a test that runs on each GPU or architecture."""
    return MATRIX if gpu in REPEATS else usual


def marks_for_mma(gpu):
    """For a kernel that is the same on every GPU but Hopper. The A100 stands for those in CI."""
    return EXHAUSTIVE if gpu in ("h100", "a100") else MATRIX


def every_other_is_quick(values):
    return [pytest.param(x, marks=EXHAUSTIVE if i % 2 else ()) for i, x in enumerate(values)]


def mesh_of(shape, names, types=None):
    """A mesh of the default platform's devices. Skips the test if there are too few."""
    if jax.device_count() < (size := math.prod(shape)):
        pytest.skip(f"needs {size} devices")
    return jax.make_mesh(shape, names, types)


def fake_ptxas(folder, version):
    """A program that answers anything with its version."""
    folder.mkdir(parents=True)
    (path := folder / "ptxas").write_text(f"#!/bin/sh\necho 'Cuda compilation tools, V{version}'")
    path.chmod(0o755)
    return path


def able_to_run(backend):
    """The kernels run on a real GPU if there is one, else in the interpreter."""
    if backend != "mosaic" or jax.default_backend() == "gpu":
        return contextlib.nullcontext()
    if jax.__version_info__ < (0, 12):
        pytest.skip("the interpreter needs JAX 0.12")
    return interpret_gpu()


def run_ptx(gpu, **conditions):
    """See `tests.ptx.card`, which imports only where the interpreter does."""
    from tests.ptx import card

    return card.run_ptx(gpu, **conditions)


def case(name):
    return next(case for case in conformance.CASES if case.name == name)


def assert_attends(result, q, k, v, *, window=None):
    """`result` is `(out, lse)` for the last `len(q)` of one sequence's dense `k` and `v`."""
    q, k, v = map(np.asarray, (q, k, v))
    pages = k.swapaxes(0, 1)[None], v.swapaxes(0, 1)[None]
    given = conformance.Inputs(q, *pages, np.zeros((1, 1), int), [len(k)], [0, len(q)])
    conformance.compare(result, given, mask=ja.Causal(window))


def after_zeros(last, pages):
    """A pool that ends in `last`. On a CPU, the pages before take no memory."""
    memory = mmap.mmap(-1, pages * last[0].nbytes, mmap.MAP_PRIVATE)
    pool = np.frombuffer(memory, last.dtype).reshape(pages, *last.shape[1:])
    pool[-len(last) :] = last
    return jax.device_put(pool)


@contextlib.contextmanager
def one_worker_at_a_time():
    with open(__file__) as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


@one_worker_at_a_time()
def check_last_pages_of_a_huge_pool(backend, **options):
    """Its keys have more than 2**31 elements, and so more than 2**32 bytes."""
    small = dataclasses.replace(case("given-scale"), seqs=((1, 9), (40, 40)), page_size=256)
    given = conformance.inputs(dataclasses.replace(small, head_dim=128, v_dim=64), "bfloat16")
    pages = 2**31 // (256 * 128) + 2
    table = np.array([[pages - 2], [pages - 1]], np.int32)
    k, v = (
        np.concatenate([x[given.page_table[i, 0], :, :n] for i, n in enumerate((9, 40))], axis=1)
        for x in (given.k_pages, given.v_pages)
    )
    empty = (jnp.zeros((pages, 1, 256, x.shape[2]), "bfloat16") for x in (k, v))
    append = jax.jit(ja.append_pages, donate_argnums=(2, 3))
    pool = append(k.swapaxes(0, 1), v.swapaxes(0, 1), *empty, table, given.kv_lens, np.r_[0, 9, 49])
    pool = [np.asarray(x[-2:]) for x in pool]  # Frees 6 GiB, since a simulated launch copies them.
    pool = [after_zeros(x, pages) for x in pool]
    assert pool[0].size > 2**31
    arrays = given.q, *pool, table, *given[4:]
    result = ja.paged_attention(*arrays, **options, return_lse=True, backend=backend)
    conformance.compare(result, given, mask=ja.Causal())


def as_nvfp4(x, scale=1.0):
    """What `[tokens, kv_heads, dim]` stands for once it is stored."""
    blocks = np.float32(x).reshape(*x.shape[:2], -1, 16)
    scale = np.float32(scale).reshape(-1, 1, 1)
    wanted = np.abs(blocks).max(axis=3, keepdims=True) / 6 / scale
    step = np.minimum(wanted, 448).astype(jnp.float8_e4m3fn).astype(np.float32) * scale
    codes = np.clip(blocks / np.where(step > 0, step, np.inf), -6, 6).astype(jnp.float4_e2m1fn)
    return (codes.astype(np.float32) * step).reshape(x.shape)


def fill_with_nan(cache):
    """So that a read of any slot that was never written shows."""

    def filled(x):
        if x.dtype == np.uint8:
            return x | 0x7F  # The bits of fp8's NaN.
        return x * float("nan") if jnp.issubdtype(x.dtype, jnp.floating) else x

    return dataclasses.replace(
        cache,
        planes=jax.tree.map(filled, cache.planes),
        tables=jax.tree.map(jnp.copy, cache.tables),
    )

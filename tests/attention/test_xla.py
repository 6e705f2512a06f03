"""What is particular to `xla`: the edges of its tiles, its memory, and its schedule for a GPU."""

import contextlib
import functools
import math

import jax
import numpy as np
import pytest

import jaxattn as ja
from jaxattn.testing import conformance
from pallas_kernels import assume_arch

pytestmark = pytest.mark.strict

DEVICES = {"cpu": contextlib.nullcontext, "gpu": lambda: assume_arch("sm_90a")}
# Around the tiles of queries, steps and strides of both schedules.
COUNTS = 0, 1, 1, 1, 2, 127, 128, 129, 257
LENGTHS = 0, 1, 127, 128, 129, 511, 512, 513, 640, 1023, 1024, 1025, 1700

on_the_cpu = pytest.mark.skipif(jax.default_backend() != "cpu", reason="reads XLA:CPU's buffers")


def padded(given, *, tokens, pages, columns):
    """The same batch in larger arrays, so that many batches share one compilation."""

    def grow(x, size, axis, fill):
        widths = [(0, size - n if i == axis else 0) for i, n in enumerate(x.shape)]
        return np.pad(x, widths, constant_values=fill)

    return given._replace(
        q=grow(given.q, tokens, 0, np.nan),
        k_pages=grow(given.k_pages, pages, 0, np.nan),
        v_pages=grow(given.v_pages, pages, 0, np.nan),
        page_table=grow(given.page_table, columns, 1, 2**30),
    )


@pytest.mark.parametrize(
    ("device", "mask", "max_q_len", "page_size", "dtype"),
    [
        ("cpu", ja.Causal(), 257, 16, "float32"),
        ("cpu", ja.Causal(window=700), 257, 24, "bfloat16"),
        ("cpu", ja.Causal(window=640), 8, 16, "float32"),
        ("cpu", ja.Causal(), 8, 64, "bfloat16"),
        ("cpu", ja.Full(), 8, 16, "float32"),
        ("gpu", ja.Causal(), 257, 16, "bfloat16"),
        ("gpu", ja.Causal(window=700), 1, 24, "float32"),
    ],
    ids=str,
)
@pytest.mark.exhaustive
def test_random_ragged_batches(device, mask, max_q_len, page_size, dtype):
    rng = np.random.default_rng(0)
    options = {"mask": mask, "max_q_len": max_q_len, "return_lse": True, "backend": "xla"}
    attend = jax.jit(functools.partial(ja.paged_attention, **options))
    seqs, columns = 5, max(LENGTHS) // page_size + 2
    for trial in range(4):
        counts = np.minimum(rng.choice(COUNTS, seqs), max_q_len)
        case = conformance.Case(
            f"trial-{trial}",
            tuple(zip(counts, rng.choice(LENGTHS, seqs), strict=True)),
            mask=mask,
            kv_heads=16,
            group=1,
            head_dim=128,  # With this many channels, a stride of decode is 512 of them.
            v_dim=16,
            page_size=page_size,
            padding=(trial, 0),
        )
        given = conformance.inputs(case, dtype)
        given = padded(given, tokens=seqs * max_q_len + 4, pages=seqs * columns, columns=columns)
        with DEVICES[device]():
            conformance.compare(attend(*given), given, mask=mask)


def shapes(*, tokens, seqs, pages, columns, dtype="bfloat16"):
    pool = jax.ShapeDtypeStruct((pages, 8, 16, 128), dtype)
    indices = (jax.ShapeDtypeStruct(x, "int32") for x in ((seqs, columns), (seqs,), (seqs + 1,)))
    return jax.ShapeDtypeStruct((tokens, 32, 128), dtype), pool, pool, *indices


def temporary_bytes(**sizes):
    attend = jax.jit(functools.partial(ja.paged_attention, backend="xla"))
    return attend.lower(*shapes(**sizes)).compile().memory_analysis().temp_size_in_bytes


@on_the_cpu
@pytest.mark.parametrize("device", DEVICES)
def test_prefill_memory_grows_at_most_linearly(device):
    with DEVICES[device]():
        short, long = (
            temporary_bytes(tokens=n, seqs=1, pages=n // 16, columns=n // 16) for n in (4096, 65536)
        )
    assert long <= 16 * short


@on_the_cpu
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_memory_ignores_the_pool_and_the_width_of_the_table(dtype):
    small, large = (
        temporary_bytes(tokens=64, seqs=8, pages=8 * n, columns=n, dtype=dtype) for n in (256, 2560)
    )
    assert large <= 1.01 * small


def products(jaxpr):
    for equation in jaxpr.eqns:
        if equation.primitive.name == "dot_general":
            yield equation.outvars[0].aval.shape
        for param in equation.params.values():
            inner = getattr(param, "jaxpr", param)
            if hasattr(inner, "eqns"):
                yield from products(inner)


@pytest.mark.parametrize(("tokens", "rows"), [(1, 64), (4096, 1024)], ids=["decode", "prefill"])
def test_a_gpu_gets_many_tiles_at_once_even_from_one_sequence(tokens, rows):
    with assume_arch("sm_90a"):
        attend = functools.partial(ja.paged_attention, backend="xla")
        traced = jax.make_jaxpr(attend)(*shapes(tokens=tokens, seqs=1, pages=8192, columns=8192))
    sizes = [math.prod(shape) for shape in products(traced.jaxpr)]
    assert len(sizes) == 2
    assert min(sizes) >= rows * 32 * 128

"""What several test files share."""

import contextlib
import itertools

import jax
import numpy as np
import pytest

import jaxattn as ja
from jaxattn.testing import conformance, interpret_gpu

BACKENDS = "reference", "xla", "mosaic"
FEATURE_PAIRS = [
    pair
    for pair in itertools.combinations(conformance.FEATURES, 2)
    if conformance.can_combine(*pair)
]
fresh_trace = jax.make_user_context(None)  # Under a new value, nothing comes from JAX's caches.

needs_interpreter = pytest.mark.skipif(
    jax.__version_info__ < (0, 12), reason="the interpreter needs JAX 0.12"
)
old_xla_copies = pytest.mark.xfail(
    jax.__version_info__ < (0, 11), reason="on the CPU, JAX 0.10 copies a pool to update it"
)


def able_to_run(backend):
    """The kernels run on a real GPU if there is one, else in the interpreter."""
    if backend != "mosaic" or jax.default_backend() == "gpu":
        return contextlib.nullcontext()
    if jax.__version_info__ < (0, 12):
        pytest.skip("the interpreter needs JAX 0.12")
    return interpret_gpu()


def case(name):
    return next(case for case in conformance.CASES if case.name == name)


def assert_attends(result, q, k, v, *, window=None):
    """`result` is `(out, lse)` for the last `len(q)` of one sequence's dense `k` and `v`."""
    q, k, v = map(np.asarray, (q, k, v))
    pages = k.swapaxes(0, 1)[None], v.swapaxes(0, 1)[None]
    given = conformance.Inputs(q, *pages, np.zeros((1, 1), int), [len(k)], [0, len(q)])
    conformance.compare(result, given, mask=ja.Causal(window))


def fill_with_nan(cache):
    """So that a read of any slot that was never written shows."""
    return jax.tree.map(lambda x: x if x.dtype == np.int32 else x * float("nan"), cache)

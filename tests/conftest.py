import contextlib
import gc
import os
import shutil

# Before JAX starts. With no driver, its CUDA plugin would log a traceback in every process.
if not shutil.which("nvidia-smi"):
    os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # Its idle threads spin, beside other tests.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax
import pytest

if "JAX_NUM_CPU_DEVICES" not in os.environ:  # With 1, the tests are those of a host with one GPU.
    jax.config.update("jax_num_cpu_devices", 4)
gc.set_threshold(100_000)  # Tracing makes many objects, and few cycles.


@pytest.fixture(autouse=True)
def _compile_hastily(request):
    """Most tests spend longer in LLVM than in what it builds. XLA's own passes still run."""
    hasty = jax.default_backend() == "cpu" and not request.node.get_closest_marker("optimised")
    jax.config.update("jax_disable_most_optimizations", hasty)


@pytest.fixture(autouse=True)
def _strict_promotion(request):
    with contextlib.ExitStack() as stack:
        if request.node.get_closest_marker("strict"):
            stack.enter_context(jax.numpy_rank_promotion("raise"))
            stack.enter_context(jax.numpy_dtype_promotion("strict"))
        yield


@pytest.fixture(autouse=True, scope="module")
def _drop_compiled_code():
    """Thousands of executables would exhaust the process's memory maps."""
    yield
    jax.clear_caches()

"""Every path through the kernel compiles, with no spills and inside the card's shared memory."""

import jax
import pytest

import jaxattn as ja
from bench.offline import compile_kernels
from jaxattn.testing import GPUS
from pallas_kernels.config import Tuning

pytestmark = pytest.mark.skipif(jax.__version_info__ < (0, 11, 2), reason="needs JAX 0.11.2")

WINDOW = ja.Causal(window=1000)
OTHER_SHAPES = [
    ("h100", {"mask": WINDOW, "page_size": 256, "dtype": "float16", "group": 1}),
    ("h100", {"mask": ja.Full(), "page_size": 48, "group": 7}),
    ("h100", {"head_dim": 64, "group": 3, "page_size": 24}),
    ("h100", {"head_dim": 80, "group": 3}),
    ("h100", {"head_dim": 96, "group": 71}),
    ("h100", {"head_dim": 16, "group": 16}),
    ("h100", {"head_dim": 192, "v_dim": 128}),
    ("h100", {"head_dim": 256, "mask": WINDOW}),
    ("h100", {"max_q_len": 4, "group": 5}),
    ("h100", {"seqs": 1, "tuning": Tuning(128, 2, 2, overlap=True, q_in_registers=True)}),
    ("a100", {"mask": WINDOW, "page_size": 256, "dtype": "float16", "group": 7}),
    ("b200", {"mask": WINDOW, "head_dim": 80, "group": 3}),
]


def assert_fits(gpu, kernels):
    assert kernels
    for kernel in kernels.values():
        assert (kernel.spill_bytes, kernel.serialized) == (0, False), kernel.name
        assert kernel.smem_bytes <= GPUS[gpu].smem_bytes - 1024
        if "USETMAXREG" in kernel.sass:  # The warpgroups can share only what the launch took.
            assert kernel.registers * 3 == 504


@pytest.mark.parametrize("page_size", [16, pytest.param(64, marks=pytest.mark.exhaustive)])
def test_hopper_main_loop(page_size):
    kernels = compile_kernels("h100", page_size=page_size)
    assert_fits("h100", kernels)
    unmasked, _ = kernels["prefill"].loops
    assert unmasked["HGMMA"] == 16 and unmasked.total() <= 477
    assert all("UTMALDG" in kernels[phase].sass for phase in ("prefill", "decode"))


@pytest.mark.exhaustive
@pytest.mark.parametrize("head_dim", [64, 128, 256])
@pytest.mark.parametrize("gpu", GPUS)
def test_every_generation(gpu, head_dim):
    kernels = compile_kernels(gpu, head_dim=head_dim)
    assert kernels.keys() == {"prefill", "decode"}
    assert_fits(gpu, kernels)


@pytest.mark.exhaustive
@pytest.mark.parametrize(("gpu", "options"), OTHER_SHAPES, ids=str)
def test_other_shapes(gpu, options):
    assert_fits(gpu, compile_kernels(gpu, **options))

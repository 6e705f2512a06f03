"""Every path through the kernel compiles, with no spills and inside the card's shared memory."""

import re

import jax
import pytest

import jaxattn as ja
from bench.offline import compile_kernels
from jaxattn.testing import GPUS, conformance
from pallas_kernels.config import Tuning
from tests.support import FEATURE_PAIRS, fresh_trace

pytestmark = pytest.mark.skipif(jax.__version_info__ < (0, 11, 2), reason="needs JAX 0.11.2")

DECODE = {"seqs": 32, "max_q_len": 1}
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
    ("h100", {"head_dim": 64, "group": 8, "sinks": True, "mask": ja.Causal(128)}),  # GPT-OSS
    ("h100", {"head_dim": 256, "group": 2, "soft_cap": 50.0, "mask": WINDOW}),  # Gemma 2
    ("h100", {"head_dim": 256, "group": 2, "special": "spans", "kv_dtype": "float8_e4m3fn"}),
    ("h100", {"head_dim": 64, "group": 1, "mask": ja.Full(), "bias": "bidirectional"}),
    ("h100", {"head_dim": 96, "kv_dtype": "int8", "dtype": "float16", "page_size": 64}),
    ("h100", conformance.FEATURES["latent"] | DECODE | {"group": 128, "page_size": 64}),
    ("a100", {"mask": WINDOW, "page_size": 256, "dtype": "float16", "group": 7}),
    ("b200", {"mask": WINDOW, "head_dim": 80, "group": 3}),
]


def assert_fits(gpu, kernels):
    assert kernels
    for kernel in kernels.values():
        assert (kernel.spill_bytes, kernel.serialized) == (0, False), kernel.name
        assert kernel.smem_bytes <= GPUS[gpu].smem_bytes - 1024
        if asked := re.findall(r"USETMAXREG\S* (?:UP\d, )?0x(\w+)", kernel.sass):
            # The warpgroups can share only what the launch took.
            *helpers, computing = sorted(int(count, 16) for count in asked)
            warpgroups = {168: 3, 128: 4}[kernel.registers]
            consumers = warpgroups - len(helpers)
            assert consumers * computing + sum(helpers) == warpgroups * kernel.registers
        # Without an instruction for it, fp8 is converted through float32's subnormals.
        assert not re.search(r"FMUL\.FTZ .*1\.3292\d+e\+36", kernel.sass)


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


def same_kernels(features):
    """The features that stand for these. All masks with per-row bounds are one to the kernel."""
    names = {"spans" if name == "cached" else name for name in features}
    if names & {"spans", "tree", "cascade"}:
        names -= {"window", "chunk"} | ({"spans"} if names & {"tree", "cascade"} else set())
    return tuple(sorted(names))


def test_features_that_stand_for_others_do_have_their_kernels(monkeypatch):
    from pallas_kernels import attention

    def kernels(features):
        seen, original = set(), attention.launch

        def launch(config, operands, out_type):
            seen.add((config, operands.sinks is None))
            return original(config, operands, out_type)

        one = conformance.BOTH_PHASES.using(*features)
        with monkeypatch.context() as patch, fresh_trace(object()):
            patch.setattr(attention, "launch", launch)
            jax.eval_shape(
                conformance.call(one, backend="mosaic"), *conformance.inputs(one, "float16")
            )
        return seen

    assert kernels(["cached", "window"]) == kernels(["cascade", "chunk"]) == kernels(["spans"])
    assert kernels(["window"]) != kernels(["chunk"])


def combinations():
    alone = {same_kernels([name]) for name in conformance.FEATURES}
    for gpu in GPUS:
        pairs = set(map(same_kernels, FEATURE_PAIRS)) if gpu == "h100" else set()
        for features in sorted(alone | pairs):
            yield pytest.param(gpu, features, id=f"{gpu}-{'+'.join(features)}")


@pytest.mark.exhaustive
@pytest.mark.parametrize(("gpu", "features"), list(combinations()))
def test_features(gpu, features):
    # Only in decode does a shared prefix have a kernel of its own.
    changes = DECODE if "cascade" in features else {}
    if "latent" in features and GPUS[gpu].smem_bytes < 2**17:
        with pytest.raises(ja.Unsupported, match="shared memory"):
            compile_kernels(gpu, *features, **changes)
    else:
        assert_fits(gpu, compile_kernels(gpu, *features, **changes))

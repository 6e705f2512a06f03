"""Every path through the kernel compiles, with no spills and inside the card's shared memory."""

import itertools
import re

import jax
import pytest

import jaxattn as ja
from bench.launches import STEPS, Step, compile_layers
from bench.offline import compile_calls, compile_kernels, large_call
from jaxattn.testing import GPUS, conformance
from pallas_kernels import assume_arch
from pallas_kernels.config import Tuning
from tests.support import FEATURE_PAIRS, MATRIX, REPEATS, fresh_trace, needs_compiler

pytestmark = needs_compiler

DECODE = {"seqs": 32, "max_q_len": 1}
WINDOW = ja.Causal(window=1000)
WIDE_BOUNDS = ja.sparse.RocketConfig(kt_cache_dtype="bfloat16")
WIDE = {"head_dim": 512, "group": 8, "kv_heads": 2}
WARPGROUPS = {168: 3, 128: 4}  # By the registers that a thread has at launch.
LARGE = "a100", "h100", "b200"  # CI compiles for the others in `test_features`.
SMALL = [gpu for gpu in GPUS if GPUS[gpu].smem_bytes < 2**17]
ODD_SHAPES = [  # They are in the matrix.
    ("h100", {"mask": WINDOW, "page_size": 256, "dtype": "float16", "group": 1}),
    ("h100", {"mask": ja.Full(), "page_size": 48, "group": 7}),
    ("h100", {"head_dim": 64, "group": 3, "page_size": 24}),
    ("h100", {"head_dim": 96, "group": 71}),
    ("h100", {"head_dim": 16, "group": 16}),
    ("h100", {"head_dim": 256, "mask": WINDOW}),
    ("h100", {"seqs": 1, "tuning": Tuning(128, 2, 2, overlap=True, q_in_registers=True)}),
    ("h100", {"head_dim": 96, "kv_dtype": "int8", "dtype": "float16", "page_size": 64}),
    ("a100", {"mask": WINDOW, "page_size": 256, "dtype": "float16", "group": 7}),
    ("h100", {"head_dim": 80, "group": 3}),
    ("h100", {"max_q_len": 4, "group": 5}),
]
OTHER_SHAPES = [
    *ODD_SHAPES,
    ("h100", {"head_dim": 192, "v_dim": 128}),
    ("h100", {"head_dim": 64, "group": 8, "sinks": True, "mask": ja.Causal(128)}),  # GPT-OSS
    ("h100", {"head_dim": 256, "group": 2, "soft_cap": 50.0, "mask": WINDOW}),  # Gemma 2
    ("h100", {"head_dim": 256, "group": 2, "special": "spans", "kv_dtype": "float8_e4m3fn"}),
    ("h100", WIDE),  # Gemma 4
    ("h100", WIDE | {"kv_dtype": "float8_e4m3fn"}),
    ("h100", {"head_dim": 64, "group": 1, "mask": ja.Full(), "bias": "bidirectional"}),
    ("h100", conformance.FEATURES["latent"] | DECODE | {"group": 128, "page_size": 64}),
    ("b200", {"mask": WINDOW, "head_dim": 80, "group": 3}),
    ("b200", {"head_dim": 256, "group": 2, "soft_cap": 50.0, "mask": WINDOW}),
    ("b200", {"head_dim": 64, "group": 8, "sinks": True, "kv_dtype": "float8_e4m3fn"}),
    ("b200", {"head_dim": 192, "v_dim": 128, "kv_dtype": "float4_e2m1fn", "dtype": "float16"}),
]


def assert_shared_out(asked, at_launch):
    """The warpgroups share what the launch took. Equal requests may be one instruction."""
    warpgroups = WARPGROUPS[at_launch]
    repeats = itertools.combinations_with_replacement(asked, warpgroups - len(asked))
    left = {warpgroups * at_launch - sum(asked) - sum(more) for more in repeats}
    # A thread can have 256 at most, and two equal helpers cannot split the last 8.
    assert 0 in left or (8 in left and 256 in asked), asked


@pytest.mark.parametrize(
    ("asked", "at_launch"), [([240, 40], 168), ([224, 40], 168), ([208, 136, 64], 128)]
)
def test_too_many_registers_or_too_few_are_noticed(asked, at_launch):
    with pytest.raises(AssertionError):
        assert_shared_out(asked, at_launch)


def assert_fits(gpu, kernels):
    assert kernels
    for kernel in kernels:
        assert (kernel.spill_bytes, kernel.serialized) == (0, False), kernel.name
        assert kernel.smem_bytes <= GPUS[gpu].smem_bytes - 1024
        if asked := re.findall(r"USETMAXREG\S* (?:UP\d, )?0x(\w+)", kernel.sass):
            assert_shared_out([int(count, 16) for count in asked], kernel.registers)
            if "UTCHMMA" in kernel.sass:  # At most two consumers.
                assert WARPGROUPS[kernel.registers] - (len(asked) - 1) <= 2
        # Without an instruction for it, fp8 is converted through float32's subnormals.
        assert not re.search(r"FMUL\.FTZ .*1\.3292\d+e\+36", kernel.sass)


@pytest.mark.exhaustive
@pytest.mark.parametrize("page_size", [16, pytest.param(64, marks=MATRIX)])
def test_hopper_main_loop(page_size):
    kernels = compile_kernels("h100", page_size=page_size)
    assert_fits("h100", kernels.values())
    unmasked, _ = kernels["prefill"].loops
    assert unmasked["HGMMA"] == 16 and unmasked.total() <= 460
    assert all("UTMALDG" in kernels[phase].sass for phase in ("prefill", "decode"))


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "gpu", [pytest.param(gpu, marks=() if gpu in LARGE else MATRIX) for gpu in GPUS]
)
def test_every_generation(gpu):
    kernels = compile_calls(gpu, [large_call(head_dim=size) for size in (64, 128, 256)])
    names = sorted(kernel.name.removeprefix("paged_") for kernel in kernels)
    assert names == sorted(["decode", "merge", "prefill"] * 3)
    assert_fits(gpu, kernels)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("gpu", "layer", "options"),
    [
        ("h100", ja.LayerSpec(8, 256, heads=16), {"kv_dtype": "int8"}),
        pytest.param("a10", ja.LayerSpec(2, 128, heads=32), {"sparse": WIDE_BOUNDS}, marks=MATRIX),
        pytest.param("b200", ja.LayerSpec(4, 128, heads=28), {}, marks=MATRIX),
        pytest.param("l4", ja.LayerSpec(8, 128, heads=32), {"kv_dtype": "int8"}, marks=MATRIX),
    ],
    ids=["h100", "a10", "b200", "l4"],
)
def test_the_append_and_rocket(gpu, layer, options):
    step = Step(512, True, layer, **{"sparse": ja.sparse.RocketConfig()} | options)
    kernels = compile_layers(step, 1, gpu, "mosaic").kernels
    assert len({kernel.name for kernel in kernels}) == 5
    assert_fits(gpu, kernels)
    assert not any("ATOM" in kernel.sass for kernel in kernels)


@pytest.mark.parametrize(
    ("gpu", "kv_dtype"),
    [
        pytest.param("h100", "float8_e4m3fn", marks=pytest.mark.exhaustive),
        *(pytest.param(gpu, None, marks=MATRIX) for gpu in GPUS if gpu not in SMALL),
    ],
)
def test_dsa(gpu, kv_dtype):
    sparse = ja.sparse.DSAConfig(indexer_k_dtype=kv_dtype and "fp8")
    step = STEPS["decode, DSA"]._replace(kv_dtype=kv_dtype, sparse=sparse)
    kernels = compile_layers(step, 1, gpu, "mosaic").kernels
    assert {"index_score", "index_select"} < {kernel.name for kernel in kernels}
    assert_fits(gpu, kernels)


def in_groups(calls, size=8):
    """`(gpu, features, options, in CI)`s as tests of a few each, which compile faster together."""
    for gpu, usual in itertools.product(GPUS, (True, False)):
        own = [call[1:3] for call in calls if (call[0], call[3]) == (gpu, usual)]
        for start in range(0, len(own), size):
            name, marks = (f"{gpu}-{start}", ()) if usual else (f"{gpu}-more-{start}", MATRIX)
            yield pytest.param(gpu, own[start : start + size], id=name, marks=marks)


def assert_all_fit(gpu, calls):
    try:
        assert_fits(gpu, compile_calls(gpu, [large_call(*f, **options) for f, options in calls]))
    except AssertionError as error:
        for call in calls if len(calls) > 1 else ():  # Finds which one it is.
            assert_all_fit(gpu, [call])
        error.add_note(f"In {calls}")
        raise


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("gpu", "calls"), [*in_groups([(g, (), o, (g, o) not in ODD_SHAPES) for g, o in OTHER_SHAPES])]
)
def test_other_shapes(gpu, calls):
    assert_all_fit(gpu, calls)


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

        def launch(config, operands, outputs):
            seen.add((config, operands.sinks is None))
            return original(config, operands, outputs)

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
    """CI takes each feature on Hopper and on one other card. `OTHER_SHAPES` has models' pairs."""
    alone = sorted({same_kernels([name]) for name in conformance.FEATURES})
    others = itertools.cycle(gpu for gpu in GPUS if gpu not in ("h100", *REPEATS))
    second = {features: next(others) for features in alone} | {("latent",): "b200"}
    for gpu in GPUS:
        pairs = set(map(same_kernels, FEATURE_PAIRS)) if gpu in ("h100", "b200") else set()
        for features in sorted({*alone, *pairs}):
            if "latent" not in features or gpu not in SMALL:
                # Only in decode does a shared prefix have a kernel of its own.
                options = DECODE if "cascade" in features else {}
                yield (
                    gpu,
                    features,
                    options,
                    features in alone and gpu in ("h100", second[features]),
                )


@pytest.mark.exhaustive
@pytest.mark.parametrize(("gpu", "calls"), [*in_groups([*combinations()])])
def test_features(gpu, calls):
    assert_all_fit(gpu, calls)


def wide_features():
    for features in sorted({same_kernels([name]) for name in conformance.FEATURES} - {("latent",)}):
        yield "h100", features, WIDE | (DECODE if "cascade" in features else {}), False


@pytest.mark.parametrize(("gpu", "calls"), [*in_groups([*wide_features()])])
def test_features_at_head_size_512(gpu, calls):
    assert_all_fit(gpu, calls)


@pytest.mark.parametrize("gpu", SMALL)
def test_a_latent_is_refused_where_shared_memory_is_small(gpu):
    attend, shapes = large_call("latent")
    with assume_arch(GPUS[gpu].arch), pytest.raises(ja.Unsupported, match="shared memory"):
        jax.eval_shape(attend, *shapes)


@pytest.mark.exhaustive
@pytest.mark.matrix
def test_a_kernel_that_spills_is_found_in_its_group():
    spills = (), {"seqs": 1, "head_dim": 256, "tuning": Tuning(128, 1, 2, q_in_registers=True)}
    with pytest.raises(AssertionError) as failure:
        assert_all_fit("h100", [((), DECODE), spills])
    assert failure.value.__notes__ == [f"In {[spills]}"]

"""The backward kernels' third proof. `test_ptx` runs them with each GPU's other tests."""

import dataclasses
import functools
import re

import jax
import numpy as np
import pytest

import jaxattn as ja
from jaxattn.testing import RaceError
from jaxattn.testing.conformance import gradients
from tests.gradients.dense import assert_close, plain_attention, pull, randoms
from tests.support import fresh_trace, run_ptx

# Long enough for the rings to wrap, and for steps that need no mask.
USUAL = gradients.GradientCase("usual", ((200, 400), (3, 0), (14, 4)), padding=(2, 3), head_dim=128)
SMALL = dataclasses.replace(USUAL, head_dim=64, seqs=((140, 200), (7, 30)))
PATHS = {
    "head 128": (USUAL, "bfloat16"),
    "look-ups": (SMALL.using("tree", "relative_bias", "soft_cap"), "float16"),
    "functions": (SMALL.using("custom_mask", "custom_score"), "bfloat16"),
    "keys 192": (dataclasses.replace(SMALL, head_dim=192, v_dim=128), "bfloat16"),
}
ON_HOPPER = {
    "head 256": (dataclasses.replace(SMALL, head_dim=256), "bfloat16"),
    "head 80": (dataclasses.replace(SMALL.using("alibi"), head_dim=80), "float16"),
}
WRONG = AssertionError, "off by|NaN"
FAULTS = {
    "h100": {
        "halves swapped": (r"(bf16x2\.f32\s+\S+) (\S+), (\S+);", r"\1 \3, \2;", *WRONG),
        "no wait for the second product": (
            r"(wgmma\.wait_group\S*)\s+0;",
            r"\1 1;",
            RaceError,
            None,
        ),
    },
    "a100": {"a lax wait": (r"(cp\.async\.wait_group)\s+\d+", r"\1 99", RaceError, "cp.async")},
}


def check_path(gpu, case, dtype):
    """No bit may depend on the order of the warps, or on memory that nothing wrote."""
    results = []

    def keeping(fn):
        fn = jit.setdefault("once", jax.jit(fn))
        return lambda *arguments: (results.append(fn(*arguments)), results[-1])[1]

    jit = {}
    for conditions in {}, {"fill": 0x7B00, "seed": 1}:
        with run_ptx(gpu, **conditions) as recording:
            gradients.check(case, backend="mosaic", dtype=dtype, transform=keeping)
    first, second = ([np.asarray(x).tobytes() for x in jax.tree.leaves(r)] for r in results)
    assert first == second
    assert {"backward_q"} < {x.name for x in recording.launches if "backward" in x.name}


def check_fault(gpu, pattern, replacement, error, message):
    def edit(text):
        return re.sub(pattern, replacement, text) if "backward_kv" in text else text

    with pytest.raises(error, match=message), run_ptx(gpu, edit=edit):
        gradients.check(USUAL, backend="mosaic")


def check_in_place(gpu):
    """Whole tiles are read where they lie. The bias is an array, and hides some keys."""
    q, k, v, d_out = randoms("bfloat16", (2, 64, 2, 64), *[(2, 64, 1, 64)] * 2, (2, 64, 2, 64))
    bias = np.where(np.eye(64, k=-3), -np.inf, randoms("float32", (2, 1, 64, 64))[0])
    attend = functools.partial(ja.dot_product_attention, bias=bias, is_causal=True)
    with run_ptx(gpu):
        got = pull(functools.partial(attend, backend="mosaic"), (q, k, v), d_out)
    plain = functools.partial(plain_attention, visible=np.tri(64, dtype=bool), bias=bias)
    assert_close(got, plain, (q, k, v), d_out)


def check_relayout(gpu):
    """The interpreter takes `as_left_operand` on trust."""
    from pallas_kernels.common import _inline

    with pytest.MonkeyPatch.context() as patch, fresh_trace(object()):
        patch.setattr(_inline, "_in_order", lambda array: array.registers.T.ravel())
        with pytest.raises(AssertionError, match=r"off by|Padding"), run_ptx(gpu):
            gradients.check(SMALL, backend="mosaic")


def from_ptx(gpu):
    """By name: a function of the GPU, and its other arguments."""
    paths = PATHS if gpu in FAULTS else {"head 128": PATHS["head 128"]}
    checks = {name: (check_path, *path) for name, path in paths.items()}
    checks |= {name: (check_fault, *fault) for name, fault in FAULTS.get(gpu, {}).items()}
    if gpu == "h100":
        checks |= {name: (check_path, *path) for name, path in ON_HOPPER.items()}
        checks["in place"] = (check_in_place,)
    if gpu == "a100":
        checks["relayout"] = (check_relayout,)
    return {f"backward {name}": check for name, check in checks.items()}

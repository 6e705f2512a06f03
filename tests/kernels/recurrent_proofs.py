"""The recurrent kernels' third proof. `test_ptx` runs them with each GPU's other tests."""

import dataclasses
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxattn as ja
from jaxattn.testing import RaceError
from jaxattn.testing.conformance import recurrent
from tests.support import run_ptx

BY_NAME = {str(case): case for case in recurrent.CASES}
# Qwen3.5's head, with a chunk that a snapshot cuts short, drafts, and a new sequence.
DELTA = dataclasses.replace(
    BY_NAME["gated_delta_rule/128x128"],
    seqs=((70, 5), (1, 5), (2, 0)),
    snapshot_tokens=72,
    max_rollback=1,
)
# Rows and columns that are padded, and a state of 16 bits.
NARROW = dataclasses.replace(BY_NAME["mamba2/16-bit-state"], shape=(2, 48, 32), groups=1)
CONV = dataclasses.replace(
    BY_NAME["causal_conv/decode"], seqs=((3, 1), (1, 0)), max_rollback=3, padding=0
)
PATHS = {
    "delta": (DELTA, "bfloat16"),
    "narrow mamba": (NARROW, "float16"),
    "float32 decode": (BY_NAME["gated_delta_rule/decode"], "float32"),
    "conv drafts": (CONV, "bfloat16"),
    "conv decode": (
        dataclasses.replace(BY_NAME["causal_conv/decode"], state_dtype="bfloat16"),
        "float32",
    ),
}
WRONG = AssertionError, "off by|NaN"
FAULTS = {
    "h100": {
        "sums over other lanes": (
            "decode",
            r"(bfly\.b32\s+\S+ \S+) 16,",
            r"\1 1,",
            (AssertionError, RaceError),
            None,
        ),
        "no proxy fence": ("within", r"fence\.proxy\.async\S*;", "", RaceError, "proxy fence"),
        "no barrier among warps": ("across", r"bar\.sync\s+\S+, 128;", "", RaceError, None),
    },
    "a100": {"keys not transposed": ("across", r"\.x4\.trans", ".x4", *WRONG)},
}


def check_path(gpu, case, dtype):
    """Right kernels read memory that nothing wrote, so no bit may depend on what it holds."""
    results = []

    def keeping(fn):
        return lambda *arguments: (results.append(fn(*arguments)), results[-1])[1]

    for conditions in {}, {"fill": 0x7B00, "seed": 1}:
        with run_ptx(gpu, sms=1, **conditions) as recording:
            recurrent.check(case, backend="mosaic", dtype=dtype, transform=keeping)
    first, second = ([np.asarray(x).tobytes() for x in jax.tree.leaves(r)] for r in results)
    assert first == second
    names = ["conv"] if case.rule == "causal_conv" else ["decode"]
    names += ["within", "across"] * (max(case.seqs)[0] > 4)
    assert [launch.name for launch in recording.launches] == [f"recurrent_{n}" for n in names]


def check_fault(gpu, kernel, pattern, replacement, error, message):
    def edit(text):
        return re.sub(pattern, replacement, text) if f"recurrent_{kernel}" in text else text

    with pytest.raises(error, match=message), run_ptx(gpu, sms=1, edit=edit):
        recurrent.check(DELTA, backend="mosaic")


def check_in_place(device):
    """A fixed batch writes the slot that it reads. The last layer's index is not in the cache."""
    layer = ja.RecurrentSpec(state=(1, 16, 32), conv=(3, 32))
    spec, rng = ja.CacheSpec([layer] * 2, max_seq_len=128, max_seqs=2), np.random.default_rng(0)
    x = rng.standard_normal((2, 72, 32)).astype(jnp.bfloat16)
    weight, gates = rng.standard_normal((3, 32), np.float32), rng.random((2, 72, 1), np.float32)

    def run(backend):
        def step(cache, lens, x, gates):
            meta = ja.metadata(cache, lens, jnp.ones(x.shape[:2], bool))

            def one(cache, index):
                options = {"layer": index, "backend": backend}
                v, cache = ja.causal_conv(cache, meta, x, weight, **options)
                k = x[:, :, None, :16] / 4
                arrays = k, k, v[:, :, None], -gates / 8, gates
                return ja.gated_delta_rule(cache, meta, *arrays, **options)[::-1]

            return jax.lax.scan(one, cache, jnp.array([1, 2]))

        cache, outs = ja.KVCache.create(spec, batch=2), []
        for start, end in (0, 1), (1, 71), (71, 72):
            arrays = np.full(2, start, np.int32), x[:, start:end], gates[:, start:end]
            cache, out = jax.jit(step)(cache, *arrays)
            outs.append(np.asarray(out, float))
        return np.concatenate(outs, axis=2), cache.planes[0]

    with device():
        (out, outside), planes = run("mosaic")
    (want, _), wanted = run("reference")
    assert np.isnan(outside).all()
    np.testing.assert_allclose(out, want, atol=0.015 * np.abs(want).max())
    for role, states in wanted.items():
        np.testing.assert_allclose(planes[role], states, atol=0.01 * np.abs(states).max())


def from_ptx(gpu):
    """By name: a function of the GPU, and its other arguments."""
    every = gpu in FAULTS
    checks = {name: (check_path, *path) for name, path in PATHS.items() if every or name == "delta"}
    checks |= {name: (check_fault, *fault) for name, fault in FAULTS.get(gpu, {}).items()}
    if gpu == "h100":
        checks["in place"] = (lambda gpu: check_in_place(lambda: run_ptx(gpu)),)
    return {f"recurrent {name}": check for name, check in checks.items()}

"""Scenes for DSA's kernels and chosen keys, on `device()`: the interpreter or the PTX runner."""

import dataclasses
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxattn as ja
from jaxattn.testing import GPUS, KernelError, RaceError, conformance
from pallas_kernels import attention
from pallas_kernels.indexed import launch
from pallas_kernels.indexed.operands import Tokens
from pallas_kernels.target import H100
from tests.sparse import dsa_rules
from tests.support import run_ptx


def check_best_keys(device, target=H100, *, fp8=False, heads=5, dim=64, length=700, best=100):
    """Scores are small integers, so that they are exact, and most are tied."""
    rng, page = np.random.default_rng(0), 24
    columns = -(-length // page)
    keys = rng.integers(-2, 3, (2, columns * page, dim)).astype(float)
    keys[0, length - 1 :] = keys[1, :40] = keys[1, 300:] = np.nan  # Nobody sees these.
    gains = 2.0 ** rng.integers(-1, 2, keys.shape[:2]) if fp8 else np.ones(keys.shape[:2])
    # Three of one sequence, one with no keys, two of another with a window, and a short one.
    rows, start = np.int32([0, 0, 0, 0, 1, 1, 0]), np.int32([0, 0, 0, 0, 40, 130, 0])
    stop = np.int32([length - 3, length - 2, length - 1, 0, 299, 300, 9])
    q = rng.integers(-2, 3, (len(rows), heads, dim)).astype(float)
    weights = rng.integers(-2, 3, q.shape[:2]).astype(float)
    q[1] = 0  # Every key ties, some at 0 and some at -0.

    table = rng.permutation(2 * columns).astype(np.int32).reshape(2, columns)
    order = np.argsort(table.ravel())
    plane = keys.reshape(-1, 1, page, dim)[order]
    plane = plane.astype(jnp.float8_e4m3fn).view(np.uint8) if fp8 else plane.astype("bfloat16")
    scales = (gains.reshape(-1, 1, page)[order].astype(np.float32),) * fp8
    paged = attention.Paged((plane,), table, (), np.int32(0), scales)
    tokens = Tokens(q.astype("bfloat16"), weights.astype(np.float32), rows, start, stop)
    with device() as recording:
        run = functools.partial(launch.best_keys, target, best=best, max_q_len=3)
        listed = np.asarray(jax.jit(run)(paged, tokens))
    for token, own in enumerate(listed):
        seen = np.arange(start[token], stop[token])
        logits = np.maximum(q[token] @ keys[rows[token], seen].T, 0)
        scores = weights[token] @ logits * gains[rows[token], seen]
        want = np.sort(seen[np.argsort(-scores, kind="stable")[:best]])
        np.testing.assert_array_equal(np.sort(own[: len(want)]), want, f"token {token}: off by")
    return recording


def check_layer(device, *, batch_invariant=False, window=None, **fields):
    """Long and short sequences together, in a step with prefill and then in one without."""
    spec = dsa_rules.spec_for("bfloat16", window, index_head_dim=64, **fields)
    choose = functools.partial(dsa_rules.chosen, window=window)
    run = dsa_rules.Run(spec, choose, "mosaic", device)
    run.batch_invariant = batch_invariant
    for seq in range(3):
        run.add(seq, seq)
    for counts in {0: 20, 1: 7, 2: 12}, {1: 1, 0: 1, 2: 1}:
        run.step(counts)
        assert {"index_score", "index_select"} < {each.name for each in run.recording.launches}


def check_chosen_keys(device, *features, dtype="bfloat16"):
    """One list is long enough to be split, one is empty, and the rest end within a step."""
    one = conformance.Case("listed", ((1, 900), (2, 70), (1, 5)), kv_heads=1, padding=(1, 0))
    one = dataclasses.replace(one, group=16, head_dim=128).using(*features)
    given, options = conformance.inputs(one, dtype), conformance.options(one)
    indices = np.random.default_rng(0).integers(0, 900, (len(given.q), 600))
    indices[4] = -1
    listed = (np.arange(1024)[:, None] == indices[:, None]).any(axis=2)[:, None]
    with device() as recording:
        sparse = ja.sparse.ChosenKeys(jnp.asarray(indices))
        result = jax.device_get(
            ja.paged_attention(*given, **options, sparse=sparse, return_lse=True, backend="mosaic")
        )
    conformance.compare(result, given, allowed=listed, **options)
    return recording


FAULTS = {
    "rows not swizzled": ("paged_decode", r"(cp\.async\.cg\S+ \[\S+)\+0\]", r"\1+16]", None),
    "no wait for rows": ("paged_decode", r"cp\.async\.wait_group 0;", "", RaceError),
    "no wait for index keys": ("index_score", r"cp\.async\.wait_group 0;", "", RaceError),
    "no barrier in the running total": ("index_select", r"bar\.sync\s+\S+, 128;", "", KernelError),
}


def _target(gpu):
    return dataclasses.replace(H100, arch=GPUS[gpu].arch, sms=2)


def check_fault(gpu, kernel, pattern, replacement, error):
    def edit(text):
        return re.sub(pattern, replacement, text) if kernel in text else text

    device = functools.partial(run_ptx, gpu, sms=2, edit=edit)
    with pytest.raises(error or (AssertionError, RaceError)):
        if kernel.startswith("index"):
            check_best_keys(device, _target(gpu))
        else:
            check_chosen_keys(device)


def _indexer(gpu, **options):
    for conditions in {}, {"fill": 0x7B00, "seed": 1}:
        device = functools.partial(run_ptx, gpu, sms=2, **conditions)
        check_best_keys(device, _target(gpu), **options)


def _on(scene, *arguments):
    return lambda gpu: scene(functools.partial(run_ptx, gpu, sms=3), *arguments)


def from_ptx(gpu):
    """By name: a function of the GPU, and its other arguments."""
    if gpu not in ("h100", "a100"):
        return {}
    checks = {
        "indexer": (functools.partial(_indexer, fp8=gpu == "a100"),),
        "chosen keys": (_on(check_chosen_keys, *["latent"] * (gpu == "h100")),),
    }
    if gpu == "h100":
        checks["indexer with fp8"] = (functools.partial(_indexer, fp8=True, heads=64, dim=128),)
        checks["chosen fp8 keys"] = (_on(check_chosen_keys, "latent", "fp8"),)
        checks |= {name: (check_fault, *fault) for name, fault in FAULTS.items()}
    return {f"indexed {name}": check for name, check in checks.items()}

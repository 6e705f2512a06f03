"""Lists of pages or keys, passed straight to `paged_attention`."""

import dataclasses

import numpy as np
import pytest

import jaxattn as ja
from jaxattn.testing import conformance, interpret_gpu
from tests.support import BACKENDS, able_to_run, case, needs_interpreter

pytestmark = pytest.mark.strict

BATCH = dataclasses.replace(conformance.BOTH_PHASES, head_dim=64)


def judged(one, backend, sparse, allowed):
    """`allowed` is bool `[tokens, kv_heads, keys]`."""
    given, options = conformance.inputs(one, "bfloat16"), conformance.options(one)
    with able_to_run(backend):
        result = ja.paged_attention(
            *given,
            **options,
            sparse=sparse,
            max_q_len=one.max_q_len,
            return_lse=True,
            backend=backend,
        )
    conformance.compare(result, given, allowed=allowed, **options)


def variants(*others):
    yield from ((backend, ()) for backend in BACKENDS)
    for features in others:
        yield from (pytest.param(b, features, marks=pytest.mark.exhaustive) for b in BACKENDS[1:])


def seq_of_each_row(one):
    rows = np.repeat(np.arange(len(one.seqs)), [count for count, _ in one.seqs])
    return np.pad(rows, one.padding)


@pytest.mark.parametrize(
    ("backend", "features"),
    list(variants(("window", "sinks", "int8"), ("spans", "latent", "fp8"), ("latent", "nvfp4"))),
)
def test_pages_for_each_kv_head(backend, features):
    one = BATCH.using(*features)
    columns = np.random.default_rng(0).integers(-3, 33, (len(one.seqs), one.kv_heads, 14))
    listed = (np.arange(512)[:, None] // 16 == columns[:, :, None]).any(axis=3)
    judged(one, backend, ja.sparse.ChosenPages(columns), listed[seq_of_each_row(one)])


@pytest.mark.parametrize(
    ("backend", "features"), list(variants(("window", "sinks", "int8"), ("tree", "latent", "fp8")))
)
def test_keys_for_each_token(backend, features):
    one = BATCH.using(*features)
    indices = np.random.default_rng(0).integers(-20, 470, (len(seq_of_each_row(one)), 150))
    listed = (np.arange(512)[:, None] == indices[:, None]).any(axis=2)
    judged(one, backend, ja.sparse.ChosenKeys(indices), np.stack([listed] * one.kv_heads, axis=1))


@pytest.mark.parametrize("feature", ["fp8", pytest.param("nvfp4", marks=pytest.mark.exhaustive)])
def test_heads_keep_their_own_scales(feature):
    one = case("decode").using(feature)
    given = conformance.inputs(one, "float32")
    every = ja.sparse.ChosenPages(np.broadcast_to(np.arange(20), (4, 2, 20)))
    result = ja.paged_attention(*given, sparse=every, max_q_len=1, return_lse=True)
    conformance.compare(result, given, mask=ja.Causal())


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_top_16_pages_of_2_equal_dense(backend):
    one = conformance.Case("two pages", ((1, 30), (1, 17)), kv_heads=2, max_q_len=1)
    columns = np.broadcast_to(np.arange(16)[::-1], (2, 2, 16))
    judged(one, backend, ja.sparse.ChosenPages(columns), None)


@needs_interpreter
def test_only_the_chosen_pages_are_read():
    one = conformance.Case("long", ((1, 4096),), kv_heads=2, max_q_len=1)
    chosen = ja.sparse.ChosenPages(np.int32([[[3, 77, 255], [0, 255, -1]]]))
    with interpret_gpu() as recording:
        ja.paged_attention(*conformance.inputs(one, "bfloat16"), sparse=chosen, backend="mosaic")
    assert recording.launches[0].copied_bytes.sum() == 5 * 16 * 64 * 2 * 2


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        (
            {"sparse": ja.sparse.ChosenPages(np.zeros((4, 1, 3), int))},
            ValueError,
            r"beginning \(4, 2\)",
        ),
        ({"sparse": ja.sparse.ChosenKeys(np.zeros((6, 3)))}, TypeError, "must hold integers"),
        ({"sparse": {"algorithm": "streaming"}}, TypeError, r"from_dict\(...\).lower\(\)"),
        ({"bias": ja.Alibi.standard(8)}, ja.Unsupported, "lose their positions"),
        ({"cascade": True}, ValueError, "cascade cannot go with sparse"),
    ],
)
def test_bad_input(options, error, message):
    chosen = {"sparse": ja.sparse.ChosenPages(np.zeros((4, 2, 3), int))}
    with pytest.raises(error, match=message):
        ja.paged_attention(*conformance.inputs(case("decode"), "float32"), **chosen | options)

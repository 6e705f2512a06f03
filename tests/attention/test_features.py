"""What conformance, one case at a time, does not show of the features."""

import contextlib
import dataclasses
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxattn as ja
from jaxattn.testing import conformance, interpret_gpu
from pallas_kernels import assume_arch
from tests.support import BACKENDS, FEATURE_PAIRS, MATRIX, able_to_run, case, needs_interpreter

pytestmark = pytest.mark.strict


def covering(size=4):
    """A few sets of features, such that every pair that can be combined is in one of them."""
    sets = [
        features
        for features in itertools.combinations(conformance.FEATURES, size)
        if set(itertools.combinations(features, 2)) <= set(FEATURE_PAIRS)
    ]
    left = set(FEATURE_PAIRS)
    while left:
        best = max(sets, key=lambda each: len(left.intersection(itertools.combinations(each, 2))))
        assert left.intersection(itertools.combinations(best, 2))
        left -= set(itertools.combinations(best, 2))
        yield best


@pytest.mark.exhaustive
@pytest.mark.parametrize("backend", ["xla", "mosaic"])
@pytest.mark.parametrize(
    "features",
    [*covering(), *(pytest.param(pair, marks=MATRIX) for pair in FEATURE_PAIRS)],
    ids="+".join,
)
def test_every_pair(backend, features):
    with able_to_run(backend):
        conformance.check(conformance.BOTH_PHASES.using(*features), backend=backend)


@pytest.mark.parametrize(
    "feature",
    ["window", "chunk", "spans", "tree", "cached", "soft_cap", "sinks", "alibi", "relative_bias"],
)
def test_the_judge_notices_a_feature_that_is_left_out(feature):
    given = conformance.inputs(conformance.BOTH_PHASES, "float32")
    out, lse = (x.astype("float32") for x in conformance.attention(given, mask=ja.Causal()))
    conformance.compare((out, lse), given, mask=ja.Causal())
    with pytest.raises(AssertionError):
        wanted = conformance.options(conformance.BOTH_PHASES.using(feature))
        conformance.compare((out, lse), given, **wanted)


def test_a_backend_is_refused_the_features_that_it_does_not_list():
    class Plain(ja.backends.Backend):
        features = frozenset({"sinks"})

        def run(self, *arguments):
            return ja.backends.get("reference").run(*arguments)

    ja.backends.register("plain", Plain())
    try:
        for feature in conformance.FEATURES.keys() - {"window", "sinks"}:
            with pytest.raises(ja.Unsupported, match="`features` lack"):
                conformance.check(case("decode").using(feature), backend="plain")
        conformance.check(case("decode").using("sinks"), backend="plain")
    finally:
        ja.backends.unregister("plain")


def test_a_tree_from_parents():
    chain = ja.Tree.from_parents(np.arange(-1, 8)).visible
    np.testing.assert_array_equal(chain, np.tri(9))
    trees = ja.Tree.from_parents([[-1, 0, 0, 2], [-1, -1, 1, 0]]).visible
    ancestors = [[np.flatnonzero(row).tolist() for row in tree] for tree in np.asarray(trees)]
    assert ancestors == [[[0], [0, 1], [0, 2], [0, 2, 3]], [[0], [1], [1, 2], [0, 3]]]
    with pytest.raises(ValueError, match="must name an earlier token"):
        ja.Tree.from_parents([-1, 1])


def test_standard_slopes():
    np.testing.assert_allclose(ja.Alibi.standard(4).slopes, [2**-2, 2**-4, 2**-6, 2**-8])
    np.testing.assert_allclose(ja.Alibi.standard(6).slopes[4:], [2**-1, 2**-3])


@pytest.mark.parametrize("bidirectional", [False, True])
@pytest.mark.parametrize(("buckets", "most"), [(32, 128), (64, 256), (16, 100)])
def test_buckets_are_those_of_transformers(bidirectional, buckets, most):
    torch = pytest.importorskip("torch")
    from transformers.models.t5.modeling_t5 import T5Attention

    distance = torch.arange(-most, most + 1)
    want = T5Attention._relative_position_bucket(distance, bidirectional, buckets, most)
    got = ja.RelativeBias(np.zeros((1, buckets)), most, bidirectional).buckets()
    np.testing.assert_array_equal(got, want)


def test_parts_merge_to_the_whole_and_an_empty_one_is_neutral():
    given = conformance.inputs(dataclasses.replace(case("mixed"), padding=(0, 0)), "float32")
    earlier = ja.paged_attention(*given, mask=ja.Cached(), return_lse=True)
    seq = np.repeat(np.arange(4), np.diff(given.q_starts))
    key = np.arange(len(seq)) + (given.kv_lens - given.q_starts[1:])[seq]
    k, v = (x[given.page_table[seq, key // 16], :, key % 16] for x in given[1:3])
    own = ja.ragged_attention(given.q, k, v, given.q_starts, mask=ja.Causal(), return_lse=True)
    empty = np.full_like(own[0], np.nan), np.full_like(own[1], -np.inf)
    conformance.compare(ja.merge_attention(earlier, empty, own), given, mask=ja.Causal())

    out, lse = ja.merge_attention(empty, empty)
    assert (out == 0).all() and (lse == -np.inf).all()
    with pytest.raises(TypeError, match="return_lse=True"):
        ja.merge_attention(own[0], earlier[0])
    with pytest.raises(ValueError, match="lse of part 1 has shape"):
        ja.merge_attention(own, (own[0], own[1][1:]))


@needs_interpreter
def test_a_prefix_that_32_sequences_share_is_read_once():
    one = case("32-share-a-prefix")
    given = conformance.inputs(one, "bfloat16")

    def keys_read(**options):
        with interpret_gpu() as recording:
            ja.paged_attention(*given, max_q_len=1, backend="mosaic", **options)
        return sum(x.copied_bytes[:, 1].sum() for x in recording.launches) // (2 * one.head_dim)

    own = sum(-(-(kv_len - 512) // 16) * 16 for _, kv_len in one.seqs)
    assert (keys_read(cascade=True), keys_read()) == (512 + own, 32 * 512 + own)


def test_cascade_keeps_long_prefixes_apart_from_a_short_common_one():
    from jaxattn._ops.cascade import shared_lengths

    table = np.arange(7 * 40, dtype=np.int32).reshape(7, 40)
    table[:6, :2], table[:3, :30], table[3:6, 2:25] = table[0, :2], table[0, :30], table[3, 2:25]
    pages = ja.backends.Pages.of(np.zeros((1, 1, 16, 1)), None, jnp.asarray(table))
    batch = ja.backends.Batch(jnp.full(7, 600, "int32"), jnp.arange(8, dtype="int32"))
    group, lengths = shared_lengths(batch, pages)
    assert (group.tolist(), lengths[:3].tolist()) == ([0, 0, 0, 1, 1, 1, 2], [480, 400, 0])


def _in_pages(rng, sequences, page_size=16):
    """Each sequence's `(k, v)` in shuffled pages."""
    columns = 1100 // page_size + 1
    table = rng.permutation(len(sequences) * columns).reshape(-1, columns).astype(np.int32)
    planes = np.zeros((2, table.size, 2, page_size, 64), jnp.bfloat16)
    for row, kv in zip(table, sequences, strict=True):
        key = np.arange(len(kv))
        planes[:, row[key // page_size], :, key % page_size] = kv
    return *planes, table


SCHEDULES = [(name, None) for name in BACKENDS] + [("xla", "sm_90a")]


@pytest.mark.optimised
@pytest.mark.parametrize(("backend", "arch"), SCHEDULES)
@pytest.mark.parametrize("features", [False, pytest.param(True, marks=pytest.mark.exhaustive)])
def test_batch_invariant_rows_are_bitwise_equal(backend, arch, features):
    rng = np.random.default_rng(0)
    q = rng.standard_normal((1100, 6, 64)).astype(jnp.bfloat16)
    long, short = (rng.standard_normal((n, 2, 2, 64)).astype(jnp.bfloat16) for n in (1100, 90))
    options = {"return_lse": True, "backend": backend}
    if features:
        options |= {"mask": ja.Causal(700), "soft_cap": 5.0, "bias": ja.Alibi.standard(6)}
        options |= {"sinks": np.ones(6, np.float32)}

    def last_rows(count, others=(), padding=0, **changes):
        """The bits of the long sequence's last `count` rows, after `others`' new tokens."""
        starts = np.cumsum([0, *others, count])
        queries = np.concatenate([q[: starts[-2]], q[-count:], q[:padding]])
        pool = _in_pages(rng, [short] * len(others) + [long])
        lengths = [90] * len(others) + [1100]
        result = ja.paged_attention(queries, *pool, lengths, starts, **options, **changes)
        return [np.asarray(x)[starts[-2] : starts[-1]].view(np.uint8) for x in result]

    with able_to_run(backend), assume_arch(arch) if arch else contextlib.nullcontext():
        whole = last_rows(150, batch_invariant=True)
        for count, others, changes in [
            (1, (), {"max_q_len": 1}),
            (1, (1, 1, 1), {"max_q_len": 1}),
            (37, (1, 50), {"padding": 40}),
        ]:
            part = last_rows(count, others, batch_invariant=True, **changes)
            for got, want in zip(part, whole, strict=True):
                np.testing.assert_array_equal(got, want[-count:])
        if backend == "mosaic":  # The test can fail: without the mode, split keys round otherwise.
            assert (last_rows(1, max_q_len=1)[1] != whole[1][-1:]).any()


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "int8"])
def test_8_bit_pages_store_what_is_appended(dtype):
    rng = np.random.default_rng(0)
    k, v = rng.standard_normal((2, 40, 2, 64), np.float32)
    k[3], k[4, 0, 0] = 0, 1e4
    scales = ([0.25, 0.1], 0.5) if dtype != "int8" else (None, None)
    empty = (ja.Quantized.zeros((3, 2, 16, 64), dtype, scale) for scale in scales)
    where = np.int32([[2, 0, 1]]), np.int32([40]), np.int32([0, 40])
    pages = jax.jit(ja.append_pages, donate_argnums=(2, 3))(k, v, *empty, *where)

    stored = np.asarray(pages[0].decode())[[2, 0, 1]].swapaxes(1, 2).reshape(48, 2, 64)[:40]
    if dtype == "int8":
        assert (np.abs(stored - k) <= np.abs(k).max(axis=2, keepdims=True) / 253).all()
    else:  # Three bits of mantissa, and saturation in place of NaN.
        np.testing.assert_allclose(stored, k.clip(max=448 * 0.25), rtol=2**-4, atol=0.25 * 2**-10)
    given = conformance.Inputs(rng.standard_normal((40, 4, 64), np.float32), *pages, *where)
    conformance.compare(ja.paged_attention(*given, return_lse=True), given, mask=ja.Causal())


def test_a_latent_is_appended_with_no_values():
    k = np.random.default_rng(0).standard_normal((5, 1, 12), np.float32)
    where = [[0]], [5], [0, 5]
    pages, none = ja.append_pages(k, None, np.zeros((1, 1, 8, 12), np.float32), None, *where)
    out = ja.paged_attention(0 * k, pages, none, *where, v_dim=8)
    np.testing.assert_allclose(out[-1], k[..., :8].mean(axis=0), rtol=1e-5)


@needs_interpreter
def test_a_latent_is_loaded_once_for_keys_and_values():
    one = conformance.Case("mla", ((1, 1024),), group=64, max_q_len=1).using("latent")
    with interpret_gpu() as recording:
        conformance.check(one, backend="mosaic")
    assert recording.launches[0].copied_bytes.sum() == 1024 * 576 * 2

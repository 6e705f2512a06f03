"""DSA against its rules in NumPy, and what it costs."""

import functools

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

import jaxattn as ja
from jaxattn.sparse import DSAConfig, _dsa
from jaxattn.testing import compile_for, conformance
from tests.support import (
    able_to_run,
    fill_with_nan,
    mesh_of,
    needs_compiler,
    old_xla_copies,
)

pytestmark = pytest.mark.strict

HEADS, DIM, TOPK = 3, 8, 12
exhaustive = functools.partial(pytest.param, marks=pytest.mark.exhaustive)


@pytest.fixture(autouse=True)
def small_rounds(request, monkeypatch):
    """Blocks of 16 keys, three to a round, so that tiles share rounds and also span them."""
    if "h100" not in request.node.name:
        monkeypatch.setattr(_dsa, "_BLOCK", 16)
        monkeypatch.setattr(_dsa, "_ROUNDS", {"default": (TOPK + 48, 2**20)})


def spec_for(dtype="float32", window=None, max_seq_len=128, max_tokens=176, **fields):
    sizes = {"index_n_heads": HEADS, "index_head_dim": DIM, "index_topk": TOPK}
    return ja.CacheSpec(
        [ja.LayerSpec(1, 128, window, v_dim=64, latent=True)] * 2,
        max_seq_len=max_seq_len,
        max_seqs=4,
        max_tokens=max_tokens,
        max_step_tokens=128,
        dtype=dtype,
        sparse=DSAConfig(**sizes | {"indexer_max_chunk_size": 8} | fields),
    )


def sequence(seed, dtype="float32", length=128):
    """The index inputs are small integers, so scores are exact and many are tied."""
    rng = np.random.default_rng(seed)
    shapes = {"index_q": (HEADS, DIM), "index_k": (DIM,), "index_weights": (HEADS,)}
    rows = {name: rng.integers(-3, 4, (length, *shape)) for name, shape in shapes.items()}
    rows |= {"q": rng.normal(size=(length, 4, 128)), "kv": rng.normal(size=(length, 1, 128))}
    return {name: x.astype(jnp.dtype(dtype)) for name, x in rows.items()}


def chosen(rows, topk=TOPK, window=None):
    """bool `[tokens, keys]`."""
    q, k, w = (rows[f"index_{name}"].astype(float) for name in ("q", "k", "weights"))
    allowed = np.zeros((len(q), len(q)), bool)
    for t in range(len(q)):
        scores = w[t] @ np.maximum(q[t] @ k.T, 0)
        seen = range(max(t + 1 - (window or len(q)), 0), t + 1)
        allowed[t, sorted(seen, key=lambda j: -scores[j])[:topk]] = True
    return allowed


@functools.partial(jax.jit, static_argnames="backend", donate_argnums=0)
def attend(cache, meta, rows, backend="xla"):
    q, kv = rows.pop("q"), rows.pop("kv")
    options = {"sparse_inputs": rows, "return_lse": True, "backend": backend}
    return ja.attend(cache, meta, q, kv, None, layer=1, **options)


class Run:
    """Steps sequences through a cache, and checks every row against `choose(its sequence)`."""

    def __init__(self, spec, choose=chosen, backend="xla", **options):
        self.cache, self.manager = ja.KVCache.create(spec), ja.CacheManager(spec, **options)
        self.cache = fill_with_nan(self.cache) if not spec.sparse.fp8 else self.cache
        self.rows, self.choose, self.backend = {}, choose, backend

    def add(self, seq, seed):
        self.rows[seq] = sequence(seed, self.manager.spec.dtype)
        return self.manager.add(seq, [seed] * 70)

    def prepare(self, counts):
        spans = {s: slice(n := self.manager.length(s), n + count) for s, count in counts.items()}
        pad_to = 128 * (max(counts.values()) > 1)
        self.cache, meta = self.manager.prepare(self.cache, counts, pad_to=pad_to)
        rows = [{name: x[span] for name, x in self.rows[s].items()} for s, span in spans.items()]
        rows = jax.tree.map(lambda *parts: np.concatenate(parts), *rows)
        whole = meta.padded_tokens
        return spans, meta, {n: np.resize(x, (whole, *x.shape[1:])) for n, x in rows.items()}

    def step(self, counts):
        spans, meta, rows = self.prepare(counts)
        with able_to_run(self.backend):
            result, self.cache = attend(self.cache, meta, rows, self.backend)
            *parts, padding = zip(
                *(np.split(np.asarray(x), np.cumsum([*counts.values()])) for x in result),
                strict=True,
            )
        assert not padding[0].any()
        for (seq, span), own in zip(spans.items(), parts, strict=True):
            q, keys = self.rows[seq]["q"][span], self.rows[seq]["kv"][None, None, : span.stop, 0]
            table, ends = np.zeros((1, 1), int), ([span.stop], [0, len(q)])
            given = conformance.Inputs(q, keys, keys[..., :64], table, *ends)
            allowed = self.choose(self.rows[seq])[span, None, : span.stop]
            conformance.compare(own, given, mask=ja.Causal(), allowed=allowed)


def mixed_steps(run):
    for seq in range(3):
        run.add(seq, seq)
    for counts in {0: 70, 1: 7, 2: 40}, {2: 3, 1: 21, 0: 1}, {1: 1, 0: 1, 2: 1}:
        run.step(counts)


@pytest.mark.parametrize(
    ("backend", "dtype"), [("xla", "float32"), exhaustive("mosaic", "bfloat16")]
)
def test_a_small_budget_follows_the_rules(backend, dtype):
    mixed_steps(Run(spec_for(dtype), backend=backend))


@pytest.mark.exhaustive
def test_a_budget_of_several_blocks():
    spec = spec_for(index_topk=37, skip_indexer_for_short_seqs=False)
    mixed_steps(Run(spec, functools.partial(chosen, topk=37)))


@pytest.mark.exhaustive
def test_on_a_head_axis():
    run, mesh = Run(spec_for()), mesh_of((2,), ("model",), (jax.sharding.AxisType.Auto,))
    with jax.set_mesh(mesh):
        run.cache = ja.KVCache.create(run.manager.spec, head_axis="model")
        mixed_steps(run)


def test_the_check_tells_one_key_more():
    with pytest.raises(AssertionError):
        mixed_steps(Run(spec_for(), functools.partial(chosen, topk=TOPK + 1)))


@pytest.mark.parametrize("skip", [False, exhaustive(True)])
def test_a_budget_that_covers_everything_is_dense(skip):
    spec = spec_for(index_topk=500, skip_indexer_for_short_seqs=skip)
    run = Run(spec, lambda rows: np.tri(128, dtype=bool))
    run.add(0, 0)
    run.step({0: 100})


def test_the_batch_changes_no_choice():
    run = Run(spec_for())
    run.add("alone", 0)
    for count in 9, 61, 1, 1:
        run.step({"alone": count})


def test_fork_reuse_and_suspend_keep_the_index_keys():
    run = Run(spec_for(), host_bytes=2**22)
    run.add(0, 0)
    run.step({0: 70})
    assert run.add("again", 0) == 69
    run.manager.fork(0, "fork")
    run.rows["fork"] = jax.tree.map(
        lambda old, new: np.concatenate([old[:70], new[70:]]), run.rows[0], sequence(1)
    )
    run.step({"fork": 9, "again": 8, 0: 5})
    for seq in "fork", "again", 0:
        run.manager.suspend(seq)
    run.add("large", 2)
    run.step({"large": 128})
    assert run.manager.stats().pools[0].offloads > 0
    run.manager.release("large")
    for seq in "fork", 0:
        run.manager.resume(seq)
    run.step({0: 1, "fork": 1})


@pytest.mark.exhaustive
def test_a_window_and_fp8_index_keys():
    def choose(rows):
        k = rows["index_k"]
        scale = np.abs(k).max(axis=1, keepdims=True) / 448
        stored = (k / scale).astype(ml_dtypes.float8_e4m3fn).astype(np.float32) * scale
        return chosen(rows | {"index_k": stored}, window=30)

    run = Run(spec_for(window=30, indexer_k_dtype="fp8"), choose)
    run.add(0, 0)
    rng = np.random.default_rng(0)
    for name in "index_q", "index_k":  # No near ties, which rounding could settle either way.
        run.rows[0][name] = rng.normal(size=run.rows[0][name].shape).astype(np.float32)
    assert (choose(run.rows[0]) != chosen(run.rows[0], window=30))[:120].any()
    run.step({0: 70})
    run.step({0: 50})


def test_decode_needs_only_the_chosen_rows():
    run = Run(spec_for())
    run.add(0, 0)
    run.step({0: 70})
    [planes] = run.cache.planes
    needed = run.rows[0]["kv"][chosen(run.rows[0])[70], 0, 0]
    keep = np.isin(planes["key"][..., :1], needed)
    assert TOPK - 1 <= keep.sum() <= TOPK
    planes["key"] = jnp.where(keep, planes["key"], jnp.nan)
    run.step({0: 1})


@old_xla_copies
@pytest.mark.parametrize("dtype", ["float32", exhaustive("bfloat16")])
def test_decode_takes_no_room_for_the_pool_or_the_table(dtype):
    spec = spec_for(dtype, max_seq_len=2**20, max_tokens=2**20)
    meta, cache = described(spec, {0: 1})
    rows = sequence(0, dtype, meta.padded_tokens)
    memory = attend.lower(cache, meta, rows).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 4 * spec.max_seq_len  # Less than one row of scores.


def described(spec, counts):
    """A step's metadata, and the shape of a cache whose pages need not exist."""
    cache, manager = jax.eval_shape(lambda: ja.KVCache.create(spec)), ja.CacheManager(spec)
    tables = jax.tree.map(lambda x: jnp.zeros(x.shape if x.ndim < 4 else (), x.dtype), cache)
    for seq in counts:
        manager.add(seq, [0])
    return manager.prepare(tables, counts)[1], cache


def test_inputs_must_fit_the_config():
    meta, cache = described(spec_for(index_n_heads=5), {0: 1})
    with pytest.raises(ValueError, match=r"index_q.*index_n_heads=5"):
        attend.trace(cache, meta, sequence(0, length=meta.padded_tokens))
    with pytest.raises(ValueError, match="needs latent"):
        ja.CacheSpec([ja.LayerSpec(2, 64)], max_seq_len=64, sparse=DSAConfig())


@needs_compiler
@pytest.mark.exhaustive
@pytest.mark.parametrize(("count", "most"), [(8192, 2e9), (1, 2e8)], ids=["prefill", "decode"])
def test_deepseek_sizes_on_an_h100(count, most):
    pytest.importorskip("jax_plugins", reason="needs the `compile` extra")
    layers = [ja.LayerSpec(1, 576, v_dim=512, latent=True)] * 4
    sizes = {"page_size": 64, "max_seq_len": 2**17, "max_seqs": 8, "max_step_tokens": 8192}
    spec = ja.CacheSpec(layers, **sizes, sparse=DSAConfig())
    meta, cache = described(spec, {0: count})
    shapes = {"q": (128, 576), "kv": (1, 576), "index_q": (64, 128)}
    shapes |= {"index_k": (128,), "index_weights": (64,)}
    rows = {
        name: jax.ShapeDtypeStruct((meta.padded_tokens, *shape), spec.dtype)
        for name, shape in shapes.items()
    }

    def step(cache, meta, rows):
        q, kv = rows.pop("q"), rows.pop("kv")
        return ja.attend(cache, meta, q, kv, None, layer=1, sparse_inputs=rows, backend="mosaic")

    report = compile_for("h100", step, cache, meta, rows, donate_argnums=0)
    print(f"temporaries: {report.temp_bytes / 1e9:.2f} GB")
    assert report.temp_bytes < most
    assert report.alias_bytes >= spec.nbytes
    assert report.kernels
    assert not any(kernel.spill_bytes for kernel in report.kernels)

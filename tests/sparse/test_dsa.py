"""DSA against its rules in NumPy, and what it costs."""

import functools

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

import jaxattn as ja
from jaxattn.sparse import DSAConfig, _dsa
from jaxattn.testing import compile_for
from tests.sparse.dsa_rules import TOPK, Run, attend, chosen, mixed_steps, sequence, spec_for
from tests.support import (
    mesh_of,
    needs_compiler,
    old_xla_copies,
)

pytestmark = pytest.mark.strict

exhaustive = functools.partial(pytest.param, marks=pytest.mark.exhaustive)


@pytest.fixture(autouse=True)
def small_rounds(request, monkeypatch):
    """Blocks of 16 keys, three to a round, so that tiles share rounds and also span them."""
    if "h100" not in request.node.name:
        monkeypatch.setattr(_dsa, "_BLOCK", 16)
        monkeypatch.setattr(_dsa, "_ROUNDS", {"default": (TOPK + 48, 2**20)})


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
@pytest.mark.parametrize(
    ("count", "most"),
    [pytest.param(8192, 2e9, marks=pytest.mark.matrix), (1, 2e8)],
    ids=["prefill", "decode"],
)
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

"""`take_rows`, on one device and on meshes whose axes need not divide the batch."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

import jaxattn as ja
from tests.recurrent import toy
from tests.support import EXHAUSTIVE, fill_with_nan, mesh_of

KINDS = "attention", "window", "attention", "delta", "custom"
LENS = np.int32([40, 3, 21])
X = toy.embed(range(3 * 41)).reshape(3, 41, toy.HEADS, toy.DIM)


def prefill(spec, **where):
    cache, valid = (
        fill_with_nan(ja.KVCache.create(spec, batch=3, **where)),
        np.arange(40) < LENS[:, None],
    )
    meta = ja.metadata(cache, 0 * LENS, valid)
    assert meta.positions.shape == valid.shape and meta.last_rows.tolist() == [39, 42, 100]
    return toy.step(cache, meta, X[:, :40] * valid[..., None, None])[1]


@jax.jit
def decode(cache, rows):
    """Each new row has a token of its own."""
    cache = ja.take_rows(cache, rows)
    meta = ja.metadata(cache, jnp.asarray(LENS)[rows], np.ones((len(rows), 1), bool))
    return toy.forward(cache, meta, toy.embed(range(len(rows)))[:, None])[0][:, :, 0]


@pytest.mark.parametrize(
    ("kind", "where"),
    [
        (None, {}),
        (AxisType.Explicit, {"batch_axis": ("a", "b")}),
        pytest.param(AxisType.Auto, {"batch_axis": "a", "head_axis": "b"}, marks=EXHAUSTIVE),
        pytest.param(AxisType.Explicit, {"head_axis": ["b", "a"]}, marks=EXHAUSTIVE),
    ],
    ids=str,
)
@pytest.mark.exhaustive
def test_each_row_goes_on_from_its_source(kind, where):
    # XLA fails to partition the toy's own `cumsum` over four devices.
    kinds = KINDS[:-1] if isinstance(where.get("head_axis"), list) else KINDS
    spec, rows = toy.spec_of(kinds, max_seq_len=64, max_seqs=8, max_step_tokens=40), [2, 0, 0, 1, 2]
    mesh = kind and mesh_of((2, 2), ("a", "b"), (kind,) * 2)
    with jax.set_mesh(mesh) if mesh else contextlib.nullcontext():
        cache = prefill(spec, **where)
        out = np.asarray(decode(cache, np.int32(rows)))
    for new, old in enumerate(rows):
        tokens = np.concatenate([X[old, : LENS[old]], toy.embed([new])])
        wanted = [toy.cold(layer, tokens)[-1] for layer in spec.layers]
        np.testing.assert_allclose(out[:, new], wanted, atol=2e-5)
    if where == {"batch_axis": ("a", "b")}:  # A device holds one row, not all three.
        assert {len(shard.data) for shard in cache.tables[0].addressable_shards} == {1}


@pytest.mark.parametrize("kv_dtype", [None, pytest.param("float8_e4m3fn", marks=EXHAUSTIVE)])
def test_inside_jit_a_row_that_does_not_exist_is_nan(kv_dtype):
    cache = prefill(toy.spec_of(("attention",), max_seq_len=64, kv_dtype=kv_dtype))
    out = np.asarray(decode(cache, np.int32([-1, 1, 3])))
    assert np.isnan(out[0]).all(axis=(1, 2)).tolist() == [True, False, True]


@pytest.mark.parametrize("batch", [3, 4])
def test_inside_a_shard_map_rows_are_the_devices_own(batch):
    with jax.set_mesh(mesh_of((2,), ("a",))):
        cache = ja.KVCache.create(
            toy.spec_of(("attention",), max_seqs=8), batch=batch, batch_axis="a"
        )
        take = jax.shard_map(
            lambda x: ja.take_rows(x, [0, 1, 1]), in_specs=jax.P("a"), out_specs=jax.P("a")
        )
        taken = jax.eval_shape(take, cache)
    assert taken.batch == len(taken.tables[0]) == 6


def test_mistakes():
    spec = toy.spec_of(("attention",), max_seq_len=64)
    cache = ja.KVCache.create(spec, batch=3)
    uneven = ja.KVCache.create(spec, batch=3, mesh=mesh_of((2,), ("a",)), batch_axis="a")
    for error, message, call in [
        (ValueError, r"in \[0, 3\)", lambda: ja.take_rows(cache, [0, 3])),
        (ValueError, "max_seqs=4", lambda: ja.take_rows(cache, [0] * 5)),
        (ValueError, "at least 1", lambda: ja.take_rows(cache, np.zeros(0, int))),
        (TypeError, "integers", lambda: ja.take_rows(cache, [0.0])),
        (ValueError, "manager.fork", lambda: ja.take_rows(ja.KVCache.create(spec), [0])),
        (ValueError, "batch=3", lambda: ja.metadata(uneven, [0] * 4, np.ones((4, 1), bool))),
        (TypeError, "tuple of names", lambda: ja.KVCache.create(spec, head_axis=(0, 1))),
    ]:
        with pytest.raises(error, match=message):
            call()

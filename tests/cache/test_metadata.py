"""The metadata's helpers for laying out a step's tokens."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxattn as ja

pytestmark = pytest.mark.strict

SPEC = ja.CacheSpec([ja.LayerSpec(1, 8)], max_seq_len=32, max_seqs=4)
VALID = np.array([[0, 1, 1], [0, 0, 0], [1, 0, 1], [1, 1, 1]], bool)


def managed():
    manager = ja.CacheManager(SPEC)
    manager.add("a", [1, 2, 3])
    return manager, *manager.prepare(ja.KVCache.create(SPEC), {"a": 3})


def fixed(**placement):
    return ja.metadata(ja.KVCache.create(SPEC, batch=4, **placement), np.zeros(4, int), VALID)


def test_pad_keeps_host_values_on_the_host():
    *_, meta = managed()
    np.testing.assert_array_equal(meta.pad([7, 8, 9]), np.int32([7, 8, 9, 0]), strict=True)
    np.testing.assert_array_equal(meta.pad([], -1), np.int32([-1] * 4), strict=True)
    rows = meta.pad(np.ones((3, 2), np.float16))
    assert isinstance(rows, np.ndarray) and rows.dtype == np.float16
    assert rows.tolist() == [[1, 1]] * 3 + [[0, 0]]
    assert jax.jit(lambda meta, x: meta.pad(x, 5))(meta, jnp.arange(3)).tolist() == [0, 1, 2, 5]


def test_pack_puts_valid_tokens_end_to_end():
    meta, x = fixed(), np.arange(24).reshape(4, 3, 2)
    packed = jax.jit(lambda meta: meta.pack(x))(meta)
    np.testing.assert_array_equal(packed[: VALID.sum()], x[VALID])
    assert meta.q_starts.tolist() == [0, 2, 2, 4, 7]
    np.testing.assert_array_equal(meta.unpack(packed), x)

    *_, meta = managed()
    assert meta.pack(x) is x and meta.unpack(x) is x


def test_active_follows_the_rows_that_stop():
    manager, cache, _ = managed()
    manager.fork("a", "b")
    _, meta = manager.reserve(cache, ["a", "b"], steps=2)
    assert meta.active.tolist() == [True, True, False, False]
    assert ja.advance(meta, np.arange(4) > 0).active.tolist() == [False, True, False, False]
    with pytest.raises(ValueError, match="row i of q"):
        _ = meta.q_starts


def test_misuse_is_refused():
    *_, meta = managed()
    split = fixed(
        mesh=jax.make_mesh((2,), ("data",), devices=jax.devices("cpu")[:2]), batch_axis="data"
    )
    for misuse, error, message in [
        (lambda: meta.pad([1] * 5), ValueError, "at most 4"),
        (lambda: meta.pad(1), ValueError, "a row for each"),
        (lambda: meta.pad([2**40]), ValueError, "int32"),
        (lambda: meta.active, ValueError, "manager.reserve"),
        (lambda: fixed().pad([1]), ValueError, "fixed batch"),
        (lambda: fixed().pack(np.ones((3, 4))), ValueError, r"must be \(4, 3\)"),
        (lambda: fixed().unpack(np.ones((4, 3))), ValueError, r"must be \(12, 3\)"),
        (lambda: split.pack(VALID), ja.Unsupported, "batch_axis"),
        (lambda: split.q_starts, ja.Unsupported, "batch_axis"),
    ]:
        with pytest.raises(error, match=message):
            misuse()

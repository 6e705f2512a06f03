import jax
import numpy as np
import pytest

import jaxattn as ja


def spec(windows=(None,), **options):
    layers = [ja.LayerSpec(kv_heads=2, head_dim=8, window=window) for window in windows]
    return ja.CacheSpec(layers=layers, **{"max_seq_len": 512, "max_seqs": 4} | options)


def test_layers_share_a_pool_by_effective_window():
    pools = spec([512, 64, 32768, None, 64]).pools
    assert [(pool.window, pool.layers) for pool in pools] == [(512, (0, 2, 3)), (64, (1, 4))]


def test_a_window_pool_holds_only_what_its_sequences_can_use():
    full, window = spec([None, 64], max_seq_len=8192, max_step_tokens=256, max_rollback=16).pools
    assert (full.pages * 16, window.pages * 16) == (4 * 8192, 4 * (64 + 16 + 32) + 256)


@pytest.mark.parametrize("max_bytes", [2048, 100_000, 1_000_000])
def test_max_bytes_is_filled_but_never_passed(max_bytes):
    sized = spec([None, 16], max_bytes=max_bytes, max_step_tokens=16)
    allocated = sum(x.nbytes for x in jax.tree.leaves(ja.KVCache.create(sized).planes))
    assert max_bytes - 2048 < allocated == sized.nbytes <= max_bytes


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"windows": []}, ValueError, "layers must be a list"),
        ({"windows": [0]}, ValueError, "window must be at least 1"),
        ({"page_size": 0}, ValueError, "page_size must be at least 1"),
        ({"max_seq_len": 1e3}, TypeError, "max_seq_len must be an int"),
        ({"max_seq_len": 2**40}, ValueError, "max_seq_len=.* past the limit"),
        ({"max_tokens": 2**60}, ValueError, "Lower max_tokens"),
        ({"max_tokens": 64, "max_bytes": 9999}, ValueError, "Pass only one"),
        ({"max_bytes": 100}, ValueError, "max_bytes=100 holds no page"),
        ({"dtype": "int8"}, TypeError, "dtype must be float32"),
        ({"sparse": {"algorithm": "rocket"}}, ja.Unsupported, "sparse"),
    ],
)
def test_a_bad_spec_is_refused(options, error, message):
    with pytest.raises(error, match=message):
        spec(**options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch": 5}, "batch=5 is more than max_seqs=4"),
        ({"batch": 2}, "need max_tokens=1024"),
        ({"head_axis": "model"}, "head_axis='model' is not among the mesh's axes"),
        ({"batch_axis": "data"}, "batch_axis splits a fixed batch"),
    ],
)
def test_create_refuses(options, message):
    with pytest.raises(ValueError, match=message):
        ja.KVCache.create(spec(max_tokens=600), **options)


def test_printing_shows_pools_pages_and_bytes():
    assert str(spec([None, 64, None], max_step_tokens=128)).splitlines() == [
        "CacheSpec: 3 layers in bfloat16, 4 sequences of up to 512 tokens, "
        "294912 bytes (288.0 KiB)",
        "  pool 0 (full): 128 pages of 16 tokens, 262144 bytes (256.0 KiB), layers [0, 2]",
        "  pool 1 (window 64): 32 pages of 16 tokens, 32768 bytes (32.0 KiB), layers [1]",
    ]


def test_a_backend_that_demands_one_pool():
    class OnePool(type(ja.backends.get("reference"))):
        single_pool = True

    def attend(windows):
        cache = ja.KVCache.create(spec(windows, dtype="float32"), batch=1)
        meta = ja.metadata(cache, [0], np.ones((1, 1), bool))
        x = np.ones((1, 1, 2, 8), np.float32)
        return ja.attend(cache, meta, x, x, 3 * x, layer=0, backend="one pool")[0]

    ja.backends.register("one pool", OnePool())
    try:
        assert (attend([32768, None, 32768]) == 3).all()
        with pytest.raises(ja.Unsupported, match=r"layers \[0, 2\] keep 64 .* \[1\] keep 512"):
            attend([64, None, 64])
    finally:
        ja.backends.unregister("one pool")


def test_extra_planes_are_counted_checked_and_written():
    with pytest.raises(ValueError, match="repeats a role"):
        ja.LayerSpec(2, 8, extra=[ja.PlaneSpec("key", 1, 1)])
    layer = ja.LayerSpec(2, 8, extra=[ja.PlaneSpec("scale", 2, 1, "int8")])
    sized = ja.CacheSpec([layer], max_seq_len=16, max_seqs=1, dtype="float32")
    assert sized.nbytes == 16 * (2 * 2 * 8 * 4 + 2)

    cache = ja.KVCache.create(sized, batch=1)
    meta = ja.metadata(cache, [3], np.array([[False, True]]))
    x, scale = np.ones((1, 2, 2, 8), np.float32), np.int8([[[[1], [2]], [[3], [4]]]])
    for extra, error, message in [
        (None, ValueError, r"must have the layer's roles \['scale'\]"),
        ({"scale": scale[:, :, :1]}, ValueError, r"extra\['scale'\] has shape"),
        ({"scale": scale.astype("int32")}, TypeError, r"extra\['scale'\] has dtype"),
    ]:
        with pytest.raises(error, match=message):
            ja.attend(cache, meta, x, x, x, layer=0, extra=extra)
    _, cache = ja.attend(cache, meta, x, x, x, layer=0, extra={"scale": scale})
    assert cache.planes[0]["scale"][0, :, 2:5, 0].tolist() == [[0, 3, 0], [0, 4, 0]]

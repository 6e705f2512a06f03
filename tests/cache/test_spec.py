import jax
import numpy as np
import pytest

import jaxattn as ja
from tests.support import mesh_of


def spec(windows=(None,), **options):
    layers = [ja.LayerSpec(kv_heads=2, head_dim=8, window=window) for window in windows]
    return ja.CacheSpec(layers=layers, **{"max_seq_len": 512, "max_seqs": 4} | options)


def test_layers_share_a_pool_by_effective_window():
    pools = spec([512, 64, 32768, None, 64]).pools
    assert [(pool.window, pool.layers) for pool in pools] == [(512, (0, 2, 3)), (64, (1, 4))]


@pytest.mark.parametrize(
    ("windows", "max_tokens", "idle"),
    [([64], None, 0), ([None, 64], None, 7), ([None, 64], 6 * 8192, 10 + 4), ([64], 6 * 8192, 4)],
)
def test_a_window_pool_holds_its_sequences_windows_and_some_idle_ones(windows, max_tokens, idle):
    """A fortieth of the full pool's bytes, and two for each longest sequence past `max_seqs`."""
    sizes = {"max_seq_len": 8192, "max_step_tokens": 256, "max_rollback": 16}
    *full, window = spec(windows, max_tokens=max_tokens, **sizes).pools
    assert all(pool.pages * 16 == (max_tokens or 4 * 8192) for pool in full)
    assert window.pages * 16 == (4 + idle) * (64 + 16 + 32) + 256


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
        ({"sparse": {"algorithm": "rocket"}}, TypeError, "sparse.from_dict"),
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
        ({"batch_axis": "data"}, "batch_axis='data' is not among the mesh's axes"),
    ],
)
def test_create_refuses(options, message):
    with pytest.raises(ValueError, match=message):
        ja.KVCache.create(spec(max_tokens=600), **options)


def test_printing_shows_pools_pages_and_bytes():
    assert str(spec([None, 64, None], max_step_tokens=128)).splitlines() == [
        "CacheSpec: 3 layers in bfloat16, 4 sequences of up to 512 tokens, "
        "301056 bytes (294.0 KiB)",
        "  pool 0 (full): 128 pages of 16 tokens, 262144 bytes (256.0 KiB), layers [0, 2]",
        "  pool 1 (window 64): 38 pages of 16 tokens, 38912 bytes (38.0 KiB), layers [1]",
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


def layered(*layers, **options):
    layers = [ja.LayerSpec(**{"kv_heads": 2, "head_dim": 128} | layer) for layer in layers]
    return ja.CacheSpec(layers, **{"max_seq_len": 512, "max_seqs": 4} | options)


def test_chunks_share_a_pool_with_windows_but_not_a_stack():
    masks = [(64, None), (None, 64), (99, 64), (64, 99), (None, 512), (None, None)]
    sized = layered(*({"window": window, "chunk": chunk} for window, chunk in masks))
    assert [(pool.window, pool.layers) for pool in sized.pools] == [
        (64, (0, 1, 2, 3)),
        (512, (4, 5)),
    ]
    assert [(s.layers, s.window, s.chunk) for s in sized.stacks] == [
        ((0,), 64, None),
        ((1, 2), None, 64),
        ((3,), 64, 99),
        ((4, 5), None, None),
    ]


@pytest.mark.parametrize(
    ("kv_dtype", "dtypes", "share"),
    [
        ("float8_e4m3fn", {"key": "uint8"}, 0.5),
        ("int8", {"key": "int8", "key_scale": "float32"}, 132 / 256),
    ],
)
def test_8_bit_planes(kv_dtype, dtypes, share):
    assert layered({}, kv_dtype=kv_dtype).nbytes == share * layered({}).nbytes
    index = ja.PlaneSpec("index", 1, 4)
    [stack] = layered({"latent": True, "v_dim": 96, "extra": [index]}, kv_dtype=kv_dtype).stacks
    assert {p.role: p.dtype.name for p in stack.planes} == dtypes | {"index": "bfloat16"}
    assert (stack.v_dim, [plane.role for plane in stack.extra]) == (96, ["index"])


@pytest.mark.parametrize("split", [False, True])
def test_fp8_scales_follow_their_layers_and_heads(split):
    sized = layered({"k_scale": [2, 3]}, {"v_scale": np.float32(0.5)}, kv_dtype="float8_e4m3fn")
    where = {"mesh": mesh_of((2,), ("x",)), "head_axis": "x"} if split else {}
    cache, _ = ja.CacheManager(sized).prepare(ja.KVCache.create(sized, **where), {})
    [scales] = cache.scales
    assert scales.tolist() == [[[2, 3], [1, 1]], [[1, 1], [0.5, 0.5]]]
    assert scales.addressable_shards[0].data.shape == (2, 2, 1 if split else 2)


@pytest.mark.parametrize(
    ("options", "pages"),
    [
        ({}, [4 * 32, 4 * 7]),
        ({"max_tokens": 160}, [10, 10]),
        ({"max_tokens": 160, "cross_kv_cache_fraction": 0.25}, [15, 5]),
        ({"max_bytes": 20 * 2**14}, [10, 10]),
        ({"max_bytes": 20 * 2**14, "cross_kv_cache_fraction": 0.8}, [4, 16]),
    ],
)
def test_the_cross_pool_comes_last_and_shares_the_budget(options, pages):
    sized = layered({"cross": True}, {}, max_encoder_len=100, **options)
    assert [(pool.pages, pool.cross) for pool in sized.pools] == [
        (pages[0], False),
        (pages[1], True),
    ]
    assert [table.shape for table in ja.KVCache.create(sized).tables] == [(4, 32), (4, 7)]


CROSS = {"max_encoder_len": 8, "max_tokens": 16}


@pytest.mark.parametrize(
    ("layer", "options", "message"),
    [
        ({"chunk": 0}, {}, "chunk must be at least 1"),
        ({"latent": True, "v_dim": 129}, {}, "v_dim=129 is more than head_dim"),
        ({"latent": True, "v_scale": 2}, {}, "Leave v_scale out"),
        ({"latent": "no"}, {}, "latent must be True or False"),
        ({"extra": [ja.PlaneSpec("key_scale", 1, 1)]}, {}, "repeats a role"),
        ({"k_scale": 2}, {"kv_dtype": "int8"}, "are for kv_dtype=jnp.float8_e4m3fn"),
        ({"k_scale": [1, 2, 3]}, {}, "kv_heads=2 of them"),
        ({"k_scale": "2"}, {}, "k_scale must be a number"),
        ({"v_scale": [1, np.nan]}, {}, "v_scale must be positive"),
        ({}, {"kv_dtype": "fp8"}, "kv_dtype must be jnp.float8_e4m3fn or jnp.int8"),
        ({}, {"kv_dtype": "float8_e5m2"}, "kv_dtype must be"),
        ({}, {"dtype": "float8_e4m3fn"}, "pass kv_dtype="),
        ({"cross": True}, {}, "need max_encoder_len"),
        ({"cross": True, "window": 4}, CROSS, "sees every key"),
        ({}, CROSS, "max_encoder_len needs a"),
        ({"cross": True}, CROSS | {"cross_kv_cache_fraction": 1}, "between 0 and 1"),
        ({"cross": True}, CROSS | {"cross_kv_cache_fraction": 0.1}, "0.1 holds no page"),
        ({"cross": True}, {"max_encoder_len": 8, "cross_kv_cache_fraction": 0.5}, "Pass one"),
    ],
)
def test_bad_layers_and_storage_are_refused(layer, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        layered({}, layer, **options)

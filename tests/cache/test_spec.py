import jax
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

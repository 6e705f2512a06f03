"""Fork, truncate, suspend and resume, the host tier, and window pools."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxattn as ja
from jaxattn.cache._manager.transfers import Transfers, _gather, _scatter
from tests.cache.toy import Toy, text
from tests.support import old_xla_copies


def test_forks_share_pages_until_they_write():
    toy = Toy((None, 20))
    toy.add("a", text(0, 40))
    for name in "bcd":
        toy.fork("a", name)
    assert toy.pages() == (3, 0)
    for name in "dcba" * 2:
        toy.feed(name, text(ord(name), 3))
    assert toy.pages() == (6, 0)


def test_forks_in_one_step_copy_all_but_one_page():
    toy = Toy(max_tokens=3 * 16)
    toy.add("a", text(0, 5))
    for name in "bc":
        toy.fork("a", name)
    toy.manager.prepare(toy.cache, dict.fromkeys("abc", 1))
    assert toy.pages() == (3, 0)


def test_drafts_rejected_across_a_page_edge_in_a_window_pool():
    toy = Toy((None, 18), max_rollback=6)
    toy.add("a", text(0, 46))
    toy.feed("a", text(1, 6))
    toy.pages()  # The step now counts as written, and stale pages are given back.
    with pytest.raises(ValueError, match="max_rollback=6"):
        toy.truncate("a", 30)
    toy.truncate("a", 46)
    toy.feed("a", text(2, 1))
    assert (toy.pages(0)[0], toy.pages(1)[0]) == (3, 2)


def test_a_window_pool_gives_pages_back_during_a_long_prefill():
    toy = Toy((None, 32), max_step_tokens=64)
    toy.manager.add("a", text(0, 1000))
    toy.tokens["a"] = []
    for done in range(64, 1000, 64):
        toy.feed("a", text(0, 1000)[done - 64 : done])
        assert (toy.pages(0)[0], toy.pages(1)[0]) == (done // 16, 2)


def test_five_window_layers_to_each_full_one_serve_16_sequences_of_32k():
    def spec(window):
        layers = [ja.LayerSpec(1, 1, window=w) for w in [window] * 5 + [None]]
        return ja.CacheSpec(layers, max_seq_len=32768, max_seqs=16, max_step_tokens=2048)

    cache, manager = ja.KVCache.create(spec(1024)), ja.CacheManager(spec(1024))
    assert sum(x.nbytes for x in jax.tree.leaves(cache.planes)) <= 0.22 * spec(None).nbytes
    for seq in range(16):
        manager.add(seq, text(seq, 32768))
    for _, seq in np.ndindex(16, 16):
        cache, _ = manager.prepare(cache, {seq: 2048})
    assert [pool.used for pool in manager.stats().pools] == [16 * 64, 16 * 2048]


@pytest.fixture(params=["landed", "in flight"])
def transfers(request, monkeypatch):
    """Whether a page has reached the host when it is wanted again depends on timing."""
    land = Transfers._land

    def land_all(self):
        jax.block_until_ready([sent.copy for sent in self._in_flight])
        land(self)

    chosen = land_all if request.param == "landed" else lambda self: None
    monkeypatch.setattr(Transfers, "_land", chosen)


@pytest.mark.usefixtures("transfers")
def test_a_page_offloaded_and_reused_at_once_keeps_both_contents():
    toy = Toy(max_tokens=48, host_pages=6)
    assert [toy.serve(text(seed, 48)) for seed in (0, 1, 2, 0, 1, 2, 1)] == [0] * 3 + [47] * 4
    [pool] = toy.manager.stats().pools
    assert (pool.offloads, pool.restores, pool.on_host) == (18, 12, 6)


def test_pages_leave_through_pinned_memory_and_nothing_reads_one_that_is_under_way(monkeypatch):
    class UnderWay:
        def is_ready(self):
            return False

        def __array__(self, *_, **__):
            raise AssertionError("This would wait.")

    def device_put(arrays, shardings):
        kinds.extend(each.memory_kind for each in jax.tree.leaves(shardings))
        return jax.tree.map(lambda _: UnderWay(), arrays)

    toy, kinds = Toy(max_tokens=48, host_pages=6), []
    monkeypatch.setattr(jax, "device_put", device_put)
    assert [toy.serve(text(seed, 48)) for seed in (0, 1, 0)] == [0, 0, 47]
    assert set(kinds) == {"pinned_host"}


def test_a_full_host_tier_keeps_the_higher_priority():
    toy = Toy(max_tokens=32, host_pages=2)
    for seed, priority in enumerate((90, 10, 10)):
        toy.serve(text(seed, 32), priority=priority)
    assert [toy.manager.add(seed, text(seed, 32)) for seed in range(2)] == [31, 0]


@pytest.mark.usefixtures("transfers")
@pytest.mark.parametrize("on_mesh", [False, True])
def test_suspended_sequences_swap_through_a_full_host_tier(on_mesh):
    mesh = jax.make_mesh((jax.device_count(), 1), ("data", "model"))
    with jax.set_mesh(mesh) if on_mesh else contextlib.nullcontext():
        placement = {"head_axis": "model"} if on_mesh else None
        toy = Toy(max_seqs=1, max_tokens=48, host_pages=3, placement=placement)
        for name in "ab":
            toy.add(name, text(ord(name), 35))
            toy.manager.suspend(name)
        for name in "abab":
            toy.manager.resume(name)
            toy.feed(name, [1, 2])
            toy.manager.suspend(name)
    assert toy.manager.stats().pools[0].restores == 12


def test_a_suspended_sequence_is_never_dropped():
    toy = Toy(max_tokens=64, host_pages=1)
    toy.add("a", text(0, 48))
    toy.manager.suspend("a")
    with pytest.raises(ja.CacheFull):
        toy.add("b", text(1, 48))
    toy.feed("b", text(1, 32))
    toy.manager.release("b")
    toy.manager.resume("a")
    toy.feed("a", [1])


def test_a_row_with_more_pages_than_one_upload_holds():
    spec = ja.CacheSpec([ja.LayerSpec(1, 1)], page_size=1, max_seq_len=10_000, max_seqs=2)
    cache, manager = ja.KVCache.create(spec), ja.CacheManager(spec)
    manager.add("a", [0])
    for _ in range(9):
        cache, _ = manager.prepare(cache, {"a": 1000})
    manager.fork("a", "b")
    cache, _ = manager.prepare(cache, {"b": 1})
    a, b = np.asarray(cache.tables[0])
    assert (a[:9000] == b[:9000]).all() and len(set(b[:9001])) == 9001


@old_xla_copies
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int8"])
def test_moving_pages_does_not_copy_the_pool(dtype):
    plane = jax.ShapeDtypeStruct((2 * 4096, 2, 16, 64), dtype)
    parcel, pages = jax.ShapeDtypeStruct((4, 2, 2, 16, 64), dtype), jnp.arange(4)
    where = ja.KVCache.create(Toy().spec).placement, 4096
    for lowered in (
        _gather.lower(*where, plane, pages),
        _scatter.lower(*where, plane, pages, parcel),
    ):
        assert lowered.compile().memory_analysis().temp_size_in_bytes < 2**20

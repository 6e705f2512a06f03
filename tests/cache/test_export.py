"""`export_pages` and `import_pages`."""

import dataclasses
import functools
import hashlib
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

import jaxattn as ja
from jaxattn.cache._manager import transfers
from jaxattn.cache._manager.store.layout import Layout
from tests.cache.stored import Stored
from tests.cache.toy import text
from tests.recurrent import toy as recurrent
from tests.support import EXHAUSTIVE, fill_with_nan, mesh_of

PROMPT = text(0, 22)
LAYER = ja.LayerSpec(2, 16)
SIZES = {"page_size": 4, "max_seq_len": 64, "max_seqs": 2, "max_step_tokens": 32}
ROCKET = ja.sparse.RocketConfig(window_size=2, prompt_budget=64, page_size=2, topk=4, topr=8)
DSA = ja.sparse.DSAConfig(index_n_heads=2, index_head_dim=16, index_topk=8)
LATENT = ja.LayerSpec(1, 16, v_dim=8, latent=True)
PLANES = {
    "bfloat16": {},
    "fp8": {"layers": [dataclasses.replace(LAYER, k_scale=0.5)], "kv_dtype": jnp.float8_e4m3fn},
    "int8": {"kv_dtype": jnp.int8},
    "nvfp4": {"kv_dtype": jnp.float4_e2m1fn},
    "latent": {"layers": [LATENT]},
    "extra": {"layers": [ja.LayerSpec(2, 16, extra=[ja.PlaneSpec("a/b", 1, 3, jnp.int32)])]},
    "windows": {"layers": [LAYER, ja.LayerSpec(2, 16, window=7), ja.LayerSpec(2, 16, chunk=8)]},
    "sinks": {"sparse": ja.sparse.StreamingConfig(sink_tokens=3, window_size=5)},
    "rocket": {"sparse": ROCKET},
    "evicting rocket": {"sparse": dataclasses.replace(ROCKET, prompt_budget=12)},
    "dsa": {"layers": [LATENT], "sparse": DSA},
}


def spec_of(layers=(LAYER,), **options):
    return ja.CacheSpec(layers, **SIZES | options)


@functools.partial(jax.jit, donate_argnums=0)
def step(cache, meta, ids):
    outs = []
    for index, layer in enumerate(cache.spec.layers):
        phase = (ids + 3 * meta.positions + index)[:, None, None] * jnp.arange(1, 17)[None, None]
        q = jnp.sin(phase + jnp.arange(4)[None, :, None]).astype(cache.spec.dtype)
        k, options = q[:, : layer.kv_heads], {"layer": index, "backend": "xla"}
        if layer.extra:
            options["extra"] = {"a/b": phase[..., :3].astype(jnp.int32)}
        if cache.spec.sparse == DSA.lower():
            inputs = {"index_q": q[:, :2], "index_k": q[:, 0], "index_weights": q[:, :2, 0]}
            options["sparse_inputs"] = inputs
        out, cache = ja.attend(cache, meta, q, k, None if layer.latent else -k, **options)
        outs.append(out[meta.last_rows[0]])
    return outs, cache


class Worker:
    def __init__(self, spec, placement=None, **options):
        self.cache = fill_with_nan(ja.KVCache.create(spec, **placement or {}))
        self.manager = ja.CacheManager(spec, model_id="m", **options)

    def serve(self, prompt):
        """How much was reused, and the outputs for the last token and for two more."""
        reused, outs = self.manager.add("a", prompt), []
        for ids in prompt[reused:], [5], [6]:
            shape = {"pad_to": 32, "prefill": True}
            self.cache, meta = self.manager.prepare(self.cache, {"a": len(ids)}, **shape)
            out, self.cache = step(self.cache, meta, meta.pad(np.array(ids)))
            outs += [np.asarray(each, np.float32) for each in out]
        self.manager.release("a")
        return reused, outs


def assert_travels(spec, folder, first=None, second=None, atol=0):
    disk = {"disk_path": folder, "disk_bytes": 2**22}
    source = Worker(spec, first, **disk)
    source.serve(PROMPT)
    data = source.manager.export_pages(source.cache, PROMPT).to_bytes()
    source.manager.flush(source.cache)
    reused, expected = source.serve(PROMPT)
    assert reused >= 20 and np.isfinite(expected[0]).all()

    importer = Worker(spec, second)
    importer.cache = importer.manager.import_pages(
        importer.cache, ja.ExportedPages.from_bytes(data)
    )
    for worker in importer, Worker(spec, second, **disk):
        again, outs = worker.serve(PROMPT)
        assert again == reused
        for out, want in zip(outs, expected, strict=True):
            np.testing.assert_allclose(out, want, rtol=0, atol=atol)


@pytest.mark.parametrize(
    "kind", [pytest.param(kind, marks=() if kind == "nvfp4" else EXHAUSTIVE) for kind in PLANES]
)
def test_every_kind_of_plane_gives_the_same_bits_after_an_import_or_a_restart(kind, tmp_path):
    assert_travels(spec_of(**PLANES[kind]), tmp_path)


@pytest.mark.exhaustive
@pytest.mark.parametrize("devices", [(4, 1), (2, 4)])
def test_from_one_mesh_to_another(devices, tmp_path):
    """On four devices each head is stored twice."""
    first, second = (
        {"mesh": mesh_of((n,), ("model",), (jax.sharding.AxisType.Auto,)), "head_axis": "model"}
        for n in devices
    )
    assert_travels(spec_of(dtype="float32"), tmp_path, first, second, atol=1e-6)


def test_into_and_out_of_a_data_shard(tmp_path):
    source = Stored()
    source.serve(PROMPT)
    pages, mesh = source.export(PROMPT), mesh_of((2,), ("data",))
    shards = ja.DataShards(ja.KVCache.create(source.spec, mesh=mesh, batch_axis="data"))
    managers = [Stored().manager, Stored(tmp_path).manager]
    shards.import_pages(1, managers[1], pages)
    assert shards.export_pages(0, managers[0], PROMPT).length == 0
    assert shards.export_pages(1, managers[1], PROMPT).to_bytes() == pages.to_bytes()
    shards.flush(1, managers[1])
    assert Stored(tmp_path).serve(PROMPT) == 21
    for index, manager in enumerate(managers):
        shards.prepare(index, manager, {})
    with pytest.raises(ValueError, match="not among the local shards to prepare"):
        shards.flush(1, managers[1])
    assert shards.join()[0].spec == source.spec


@pytest.mark.parametrize(
    "kinds", [("mamba",), pytest.param(("window", "delta", "custom"), marks=EXHAUSTIVE)]
)
def test_recurrent_state_serves_the_prompt_and_a_longer_one(kinds, tmp_path):
    spec = recurrent.spec_of(kinds, **SIZES, snapshot_tokens=7)
    disk = {"disk_path": tmp_path, "disk_bytes": 2**22}

    def started(**options):
        toy = recurrent.Toy(spec)
        toy.manager = ja.CacheManager(spec, model_id="m", **options)
        return toy

    source, target = started(**disk), started()
    source.add("a", PROMPT, chunk=7)
    source.manager.release("a")
    pages = source.manager.export_pages(source.cache, PROMPT)
    source.manager.flush(source.cache)
    target.cache = target.manager.import_pages(target.cache, pages)
    assert pages.length == 22
    for toy in target, started(**disk):
        assert [toy.serve([*PROMPT, 1]), toy.serve(PROMPT)] == [22, 21]


def test_cross_layers_need_the_same_input():
    spec = spec_of([LAYER, dataclasses.replace(LAYER, cross=True)], max_encoder_len=8)
    source, target = Worker(spec), Worker(spec)
    source.manager.add("a", PROMPT, encoder_tokens=[1, 2])
    cache, _ = source.manager.prepare_encoder(source.cache, ["a"])
    cache, _ = source.manager.prepare(cache, {"a": 22})
    with pytest.raises(ValueError, match="encoder_tokens="):
        source.manager.export_pages(cache, PROMPT)
    assert source.manager.export_pages(cache, PROMPT, encoder_tokens=[1]).length == 0
    pages = source.manager.export_pages(cache, PROMPT, encoder_tokens=[1, 2])
    target.manager.import_pages(target.cache, pages)
    assert [target.manager.add(n, PROMPT, encoder_tokens=[1, n]) for n in (2, 3)] == [21, 0]


def test_it_is_the_longest_prefix_under_the_same_labels_from_any_tier(tmp_path):
    source, target = Stored(tmp_path, host_bytes=256), Stored(sizes={"max_seq_len": 32})
    source.serve(PROMPT, adapter="a", salt=7)
    whole = source.export(PROMPT, adapter="a", salt=7).to_bytes()
    assert source.export(PROMPT, adapter="a").length == 0
    source.serve(text(1, 44))
    source.finish_writes()
    [pool] = source.manager.stats().pools
    assert (pool.on_host, pool.evictions) == (4, 5)
    assert source.export(PROMPT, adapter="a", salt=7).to_bytes() == whole
    assert source.manager.stats().pools == (pool,)

    pages = source.export([*PROMPT[:18], 1, 2], adapter="a", salt=7)
    target.bring_in(source.export([]))
    for _ in range(2):
        target.bring_in(pages)
        assert (pages.length, target.pages()) == (18, (0, 5))
    assert target.would_reuse(PROMPT) == 0
    assert target.would_reuse(PROMPT, adapter="a", salt=7) == 18


def test_each_pool_takes_one_gather_however_many_pages(monkeypatch):
    spec = spec_of(max_seq_len=1024, max_step_tokens=1024)
    cache, manager, sizes = ja.KVCache.create(spec), ja.CacheManager(spec), []
    manager.add("a", range(600))
    cache, _ = manager.prepare(cache, {"a": 600})
    gather = transfers._gather
    monkeypatch.setattr(transfers, "_gather", lambda *a: sizes.append(a[3].size) or gather(*a))
    assert manager.export_pages(cache, range(600)).length == 600
    assert sizes == [160]


def test_no_byte_of_an_unused_slot_leaves(tmp_path):
    """The last page has a longer prompt's tokens in one toy, and NaN in the other."""
    tidy, untidy = Stored(), Stored(tmp_path)
    tidy.serve(PROMPT)
    untidy.add("a", PROMPT)
    untidy.feed("a", secret := [77, 78])
    assert untidy.export(PROMPT).to_bytes() == tidy.export(PROMPT).to_bytes()
    assert untidy.export(PROMPT[:21]).to_bytes() == tidy.export(PROMPT[:21]).to_bytes()
    untidy.flush()
    rows, [file] = untidy.rows(PROMPT + secret), tmp_path.iterdir()
    assert [row.tobytes() in file.read_bytes() for row in rows[-3:]] == [True, False, False]


def test_an_import_that_does_not_fit_changes_nothing_and_one_that_does_has_its_priority():
    source, toy = Stored(), Stored()
    source.serve(PROMPT)
    toy.add("a", text(1, 28))
    before = toy.manager.stats()
    with pytest.raises(ja.CacheFull, match="6 more pages in pool 0, and 5"):
        toy.bring_in(source.export(PROMPT))
    assert toy.manager.stats() == before
    toy.manager.release("a")
    toy.bring_in(source.export(PROMPT), priority=90)
    toy.serve(text(2, 24))
    toy.serve(text(3, 24))
    assert toy.serve(PROMPT) == 21


def test_other_weights_are_refused():
    toy = Stored()
    toy.serve(PROMPT)
    pages = toy.export(PROMPT)
    for model_id in "other", None:
        with pytest.raises(ValueError, match="other weights"):
            Stored(model_id=model_id).bring_in(pages)
    for options in {}, {"model_id": "new"}:
        toy.manager.drop_reusable(**options)
        with pytest.raises(ValueError, match="other weights"):
            toy.bring_in(pages)
    toy.manager.drop_reusable(model_id="toy")
    toy.bring_in(pages)
    assert toy.serve(PROMPT) == 21

    nameless = Stored(model_id=None)
    nameless.bring_in(pages := nameless.export(PROMPT))
    nameless.manager.drop_reusable()
    with pytest.raises(ValueError, match="other weights"):
        nameless.bring_in(pages)


def test_other_mistakes_are_named():
    toy = Stored()
    toy.serve(PROMPT)
    pages = toy.export(PROMPT)
    with pytest.raises(ValueError, match="another layout"):
        Stored(windows=(5,)).bring_in(pages)
    with pytest.raises(ValueError, match="past max_seq_len=16"):
        Stored(sizes={"max_seq_len": 16}).bring_in(pages)
    with pytest.raises(ValueError, match="priority must be at most"):
        toy.bring_in(pages, priority=101)
    with pytest.raises(TypeError, match="from_bytes"):
        toy.bring_in(pages.to_bytes())
    with pytest.raises(TypeError, match="bytes of to_bytes"):
        ja.ExportedPages.from_bytes("pages.safetensors")


def test_the_layout_has_all_that_changes_a_page_and_nothing_else():
    def with_layer(**changes):
        return {"layers": [dataclasses.replace(LAYER, **changes)]}

    fp8, state = {"kv_dtype": jnp.float8_e4m3fn}, ja.RecurrentSpec(state=(2, 4, 4))
    different = [
        *PLANES.values(),
        fp8,
        fp8 | with_layer(v_scale=0.5),
        fp8 | with_layer(v_scale=(0.5, 1)),
        *(with_layer(**{name: 8}) for name in ("kv_heads", "head_dim", "v_dim", "window", "chunk")),
        with_layer(window=9),
        {"layers": [LAYER] * 2},
        {"layers": [LAYER, state]},
        {"layers": [state, LAYER]},
        {"layers": [LAYER, dataclasses.replace(state, dtype="float16")]},
        {"page_size": 8},
        {"dtype": "float16"},
        {"sparse": dataclasses.replace(ROCKET, topk=5)},
        *({"sparse": ja.sparse.SkipSoftmaxConfig(threshold_scale_factor=f)} for f in (1, 1.5)),
    ]
    assert len({Layout(spec_of(**each)).digest for each in different}) == len(different)
    same = [{}, {"max_bytes": 2**16}, with_layer(heads=4), with_layer(window=64)]
    sizes = "max_seq_len", "max_seqs", "max_tokens", "max_step_tokens", "max_rollback"
    same += [{name: 40} for name in (*sizes, "snapshot_tokens", "max_snapshots")]
    assert len({Layout(spec_of(**each)).digest for each in same}) == 1


def test_sparse_params_may_gain_a_field_with_a_default_and_must_be_comparable():
    def digest(*fields, **values):
        members = {"namespace": {"attend": lambda _, call: call.dense()}, "frozen": True}
        own = dataclasses.make_dataclass("Own", fields, bases=(ja.sparse.Params,), **members)
        return Layout(spec_of(sparse=own(**values))).digest

    assert digest("a", a=1) == digest("a", ("b", int, 0), a=1.0)
    assert digest("a", a=1) != digest("a", ("b", int, 0), a=1, b=2)
    assert digest("a", a=jnp.float16) != digest("a", a=np.dtype("float32"))
    with pytest.raises(ValueError, match="sparse holds a function"):
        digest("a", a=digest)


@pytest.fixture(scope="module")
def data():
    toy = Stored()
    toy.serve(PROMPT[:6])
    return toy.export(PROMPT).to_bytes()


def test_every_flipped_or_cut_byte_is_refused(data):
    assert ja.ExportedPages.from_bytes(memoryview(data)).length == 6
    for i in range(len(data)):
        for bad in data[:i], data[:i] + bytes([data[i] ^ 1 << i % 8]) + data[i + 1 :]:
            with pytest.raises(ValueError, match="damaged"):
                ja.ExportedPages.from_bytes(bad)


def checksummed(data):
    return data[:-32] + hashlib.sha256(data[:-32]).digest()


def rewritten(data, **changes):
    tensors = safetensors.numpy.load(data) | changes
    return checksummed(safetensors.numpy.save({k: v for k, v in tensors.items() if v is not None}))


def test_an_unknown_version_is_refused(data):
    header = json.loads(safetensors.numpy.load(data)["header"].tobytes()) | {"version": 2}
    later = rewritten(data, header=np.frombuffer(json.dumps(header).encode(), np.uint8))
    with pytest.raises(ValueError, match="format version 2"):
        ja.ExportedPages.from_bytes(later)


def test_a_right_checksum_does_not_excuse_a_wrong_header(data):
    size = int.from_bytes(data[:8], "little")
    header = json.loads(data[8 : 8 + size])
    header["tokens"] |= {"shape": [2**40], "data_offsets": [0, 2**43]}
    huge, page = json.dumps(header).encode(), np.zeros(32, np.uint8)
    toy = Stored()
    for bad in (
        checksummed((2**60).to_bytes(8, "little") + data[8:]),
        checksummed(len(huge).to_bytes(8, "little") + huge + data[8 + size :]),
        rewritten(data, header=np.frombuffer(b"[" * 10**5, np.uint8)),
        rewritten(data, header=np.frombuffer(b"[]", np.uint8)),
        rewritten(data, tokens=None),
        rewritten(data, tokens=np.zeros(6, np.int32)),
        rewritten(data, **{"0/4/0.key": None}),
        rewritten(data, **{"0/4/0.key": page[1:]}),
        rewritten(data, **{"0/7/0.key": page}),
        rewritten(data, **{"1/4/0.key": page}),
    ):
        with pytest.raises(ValueError, match="damaged"):
            toy.bring_in(ja.ExportedPages.from_bytes(bad))
    toy.bring_in(ja.ExportedPages.from_bytes(rewritten(data)))
    assert toy.serve(PROMPT) == 6

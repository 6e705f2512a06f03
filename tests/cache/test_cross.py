"""The cross pool, with a toy decoder whose keys follow from its input and its earlier tokens."""

import dataclasses
import functools
import zlib

import jax
import numpy as np
import pytest

import jaxattn as ja
from tests.support import fill_with_nan, mesh_of

LAYERS = [ja.LayerSpec(2, 2, cross=True), ja.LayerSpec(2, 2), ja.LayerSpec(2, 2, cross=True)]
SIZES = {"page_size": 4, "max_seq_len": 12, "max_seqs": 3, "max_step_tokens": 4, "dtype": "float32"}
SPEC = ja.CacheSpec(LAYERS, max_encoder_len=16, max_tokens=24, **SIZES)


@jax.jit
def encode(cache, meta, x):
    for layer in 0, 2:
        cache = ja.append(cache, meta, x, x + layer, layer=layer)
    return cache


@jax.jit
def decode(cache, meta, x):
    attend = functools.partial(ja.attend, backend="reference")
    own, cache = attend(cache, meta, x, x, x + 1, layer=1)
    first, last = (attend(cache, meta, x, None, None, layer=i)[0] for i in (0, 2))
    return (first, own, last), cache


def rows(*label, count):
    """Row `i` does not depend on `count`."""
    rng = np.random.default_rng(zlib.crc32(repr(label).encode()))
    return rng.normal(size=(count, 2, 2)).astype(np.float32)


def check(outs, index, own, encoded):
    for layer, keys in enumerate([encoded, own, encoded]):
        weights = np.exp((keys * own[-1]).sum(-1, keepdims=True) / 2**0.5)
        want = (weights * (keys + layer)).sum(0) / weights.sum(0)
        np.testing.assert_allclose(np.asarray(outs[layer])[index], want, atol=1e-5)


def padded(meta, parts):
    x = np.concatenate(parts)
    return np.pad(x, ((0, meta.padded_tokens - len(x)), (0, 0), (0, 0)))


class Served:
    """Every decoder prompt is the same, so only the encoder's input tells their pages apart."""

    def __init__(self, host_bytes=0, **where):
        self.manager = ja.CacheManager(SPEC, host_bytes=host_bytes)
        self.cache, self.inputs = fill_with_nan(ja.KVCache.create(SPEC, **where)), {}

    def add(self, name, tokens):
        reused = self.manager.add(name, [0] * 6, encoder_tokens=tokens)
        self.inputs[name] = tokens
        return reused

    def fork(self, name, new):
        self.manager.fork(name, new)
        self.inputs[new] = self.inputs[name]

    def encoded(self, name):
        return rows(self.inputs[name], count=len(self.inputs[name]))

    def encode(self, names):
        self.cache, meta = self.manager.prepare_encoder(self.cache, names)
        lengths = [len(self.inputs[name]) for name in names]
        assert np.diff(meta.batch.q_starts)[: len(names)].tolist() == lengths
        self.cache = encode(self.cache, meta, padded(meta, [*map(self.encoded, names)]))

    def run(self, meta, names, lengths, count):
        own = [rows("own", self.inputs[n], count=c) for n, c in zip(names, lengths, strict=True)]
        outs, self.cache = decode(self.cache, meta, padded(meta, [x[-count:] for x in own]))
        for i, name in enumerate(names):
            check(outs, (i + 1) * count - 1, own[i], self.encoded(name))

    def decode(self, names, count=2):
        self.cache, meta = self.manager.prepare(self.cache, dict.fromkeys(names, count))
        self.run(meta, names, [*map(self.manager.length, names)], count)

    def decode_ahead(self, names):
        self.cache, meta = self.manager.reserve(self.cache, names, 2)
        for step in 1, 2:
            self.run(meta, names, [self.manager.length(name) + step for name in names], 1)
            meta = ja.advance(meta)
        self.manager.commit(meta)


@pytest.mark.parametrize("host_bytes", [0, SPEC.nbytes])
def test_random_calls_against_a_dense_model(host_bytes):
    served, rng, seen = Served(host_bytes), np.random.default_rng(0), set()
    manager, inputs = served.manager, [[1] * 5, [2] * 5, [1], [3] * 16, [1] * 8]

    def state():
        return manager.stats(), [manager.length(name) for name in served.inputs]

    def release(name):
        manager.release(name)
        del served.inputs[name]

    for new in range(2500):
        names = rng.permutation([*served.inputs] or [-1]).tolist()[: rng.integers(1, 3)]
        calls = [
            (served.add, new, inputs[rng.integers(5)]),
            (served.fork, names[0], new),
            (served.decode_ahead, names),
            (manager.suspend, names[0]),
            (manager.resume, names[0]),
            (release, names[0]),
            *[(served.encode, names), (served.decode, names)] * 2,
        ]
        (call, *arguments), before = calls[rng.integers(len(calls))], state()
        try:
            seen.add((call.__name__, "reused" if call(*arguments) else "ran"))
        except (ja.CacheFull, ValueError) as error:
            assert state() == before
            seen.add((call.__name__, "cross full" if "in pool 1" in str(error) else "refused"))
    assert seen >= {(call.__name__, way) for call, *_ in calls for way in ("ran", "refused")}
    assert seen >= {("add", "reused"), ("encode", "cross full")}
    assert bool(manager.stats().pools[1].restores) == bool(host_bytes)
    for name in [*served.inputs]:
        release(name)
    cross = manager.stats().pools[1]
    assert (cross.free, cross.on_host) == (SPEC.pools[1].pages, 0)


def test_a_step_whose_cross_pages_cannot_come_back_changes_nothing():
    served = Served(SPEC.nbytes)
    for name, token in ("a", 1), ("b", 2):
        served.add(name, [token] * 16)
    served.encode(["a"])
    served.manager.suspend("a")
    served.encode(["b"])
    served.manager.resume("a")
    before = served.manager.stats()
    assert before.pools[1].on_host == 2
    with pytest.raises(ja.CacheFull, match=r"pool 1.* cross_kv_cache_fraction"):
        served.decode(["b", "a"])
    assert served.manager.stats() == before
    for name, other in "ab", "ba":
        served.manager.suspend(other)
        served.decode([name])
        served.manager.resume(other)


def test_forks_share_cross_pages_under_a_mesh():
    with jax.set_mesh(mesh_of((2,), ("model",))):
        served = Served(head_axis="model")
        served.add("a", [1] * 9)
        served.encode(["a"])
        served.fork("a", "b")
        served.decode(["a", "b"])
    for name, used in ("a", 3), ("b", 0):
        served.manager.release(name)
        assert served.manager.stats().pools[1].used == used


def test_the_encoders_input_is_in_the_reuse_key():
    served = Served()
    manager = served.manager

    def reused(**options):
        count = manager.add("x", [0] * 6, **options)
        served.cache, _ = manager.prepare_encoder(served.cache, ["x"])
        served.cache, _ = manager.prepare(served.cache, {"x": min(6 - count, 4)})
        manager.release("x")
        return count

    inputs = [([3], None), ([3, 0], None), ([3], "a"), (3, "a"), (3, "b"), (4, "a")]
    assert [reused(encoder_tokens=x, salt=salt) for x, salt in inputs] == [0] * 6
    assert reused(encoder_tokens=3, salt="b") == 4


def test_an_input_encoded_with_old_weights_offers_nothing():
    served = Served()
    served.add("a", [1])
    served.encode(["a"])
    served.manager.drop_reusable()
    served.decode(["a"], 4)
    assert served.add("b", [1]) == 0


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda s: s.add("c", None), "Pass the encoder's input"),
        (lambda s: s.add("c", 3), "Pass salt="),
        (lambda s: s.add("c", []), "has 0 tokens"),
        (lambda s: s.add("c", [1] * 17), "max_encoder_len=16"),
        (lambda s: s.add("c", "text"), "encoder_tokens must be a flat list"),
        (lambda s: s.decode(["a"]), "'a' has not been encoded"),
        (lambda s: s.decode_ahead(["a"]), "'a' has not been encoded"),
        (lambda s: s.encode(["a", "b"]), "18 encoder tokens, and a step takes 16"),
        (lambda s: s.encode(["a", "a"]), "each only once"),
        (lambda s: s.encode("a"), "must be a list"),
        (lambda s: [s.encode(["a"]), s.encode(["a"])], "'a' is encoded already"),
    ],
)
def test_bad_calls_are_refused(call, message):
    served = Served()
    for name in "ab":
        served.add(name, [1] * 9)
    with pytest.raises((ValueError, TypeError), match=message):
        call(served)


def test_a_plain_decoder_refuses_an_encoders_input():
    spec = ja.CacheSpec([LAYERS[1]], **SIZES)
    manager, fixed, valid = ja.CacheManager(spec), ja.KVCache.create(spec, batch=1), np.bool([[1]])
    for call in (
        lambda: manager.add("a", [0], encoder_tokens=[1]),
        lambda: manager.prepare_encoder(ja.KVCache.create(spec), ["a"]),
        lambda: ja.encoder_metadata(fixed, valid),
        lambda: ja.metadata(fixed, [0], valid, encoder_lens=[1]),
    ):
        with pytest.raises(ValueError, match="cross=True"):
            call()


FIXED = dataclasses.replace(SPEC, max_tokens=None, max_seqs=4)


def test_a_fixed_batch_split_by_rows():
    x, q = rows("x", count=4 * 18).reshape(4, 18, 2, 2), rows("q", count=4)[:, None]
    column = np.arange(18)
    valid = np.array([column < 16, column >= 13, column < 0, column < 17])
    with jax.set_mesh(mesh_of((2,), ("data",))):
        cache = fill_with_nan(ja.KVCache.create(FIXED, batch=4, batch_axis="data"))
        encoder = jax.jit(ja.encoder_metadata)(cache, valid)
        cache = encode(cache, encoder, x)
        step = np.zeros(4, int), np.ones((4, 1), bool)
        meta = jax.jit(ja.metadata)(cache, *step, encoder_lens=encoder.encoder_lens)
        outs = np.array(decode(cache, meta, q)[0])[:, :, 0]
    for row in 0, 1:
        check(outs, row, q[row], x[row, valid[row]])
    assert np.isnan(outs[:, 2:]).all()  # No input, and too long a one.


def test_a_fixed_batch_refuses_bad_lengths():
    cache, valid = ja.KVCache.create(FIXED, batch=2), np.ones((2, 1), bool)
    for lens, message in (None, "Pass encoder_lens="), ([1, 0], "row 1"), ([17, 1], "row 0"):
        with pytest.raises(ValueError, match=message):
            ja.metadata(cache, [0, 0], valid, encoder_lens=lens)
    with pytest.raises(ValueError, match="input of 17 tokens"):
        ja.encoder_metadata(cache, np.ones((2, 17), bool))
    with pytest.raises(ValueError, match="rows of a fixed batch own"):
        ja.KVCache.create(dataclasses.replace(SPEC, cross_kv_cache_fraction=0.5), batch=1)

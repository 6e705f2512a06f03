"""After `keep_path`, the cache is as if only the path had been written."""

import contextlib
import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxattn as ja
from tests.cache.toy import Toy, text
from tests.support import mesh_of, old_xla_copies

pytestmark = pytest.mark.strict
keep_path = jax.jit(ja.keep_path, donate_argnums=0)


def test_a_managed_step_across_page_edges_and_windows():
    toy = Toy((None, 6, None), page_size=4, max_seq_len=64, max_step_tokens=16)
    toy.add("a", text(0, 11))
    toy.add("b", text(1, 6))
    for turn, paths in enumerate([{"b": [0, 2, 3, 7], "a": [0, 6]}, {"a": [1, 4, 5], "b": [0]}]):
        cached = {name: len(toy.tokens[name]) for name in paths}
        toy.cache, meta = toy.manager.prepare(toy.cache, dict.fromkeys(paths, 8))
        x, padded = np.full((2, 8, 2), 9, np.float32), np.full((2, 5), -1)
        for i, (name, path) in enumerate(paths.items()):
            toy.tokens[name] += text(10 * turn + i + 2, len(path))
            x[i, path], padded[i, : len(path)] = toy.rows(toy.tokens[name])[cached[name] :], path
        toy.run(meta, x.reshape(16, 1, 2))
        toy.cache = keep_path(toy.cache, meta, padded)
        for name in paths:
            toy.manager.truncate(name, len(toy.tokens[name]))
            toy.manager.extend(name, toy.tokens[name][cached[name] :], start=cached[name])
        for name in paths:
            toy.feed(name, [turn])
            toy.manager.extend(name, [turn])
    for name in "ab":  # The moved tokens are found under their own ids, and hold the right keys.
        toy.manager.release(name)
        assert toy.serve([*toy.tokens[name], 5]) == len(toy.tokens[name])
    assert toy.pages(0)[0] == toy.pages(1)[0] == 0


def filled(kv_dtype, **where):
    """A fixed batch with every kind of plane, full of random bits, and a step of it."""
    layers = [
        ja.LayerSpec(2, 3, extra=[ja.PlaneSpec("index", 2, 1)]),
        *[ja.LayerSpec(2, 3, window=3, latent=True)] * 2,
        ja.LayerSpec(2, 3, cross=True),
    ]
    sizes = {"page_size": 2, "max_seq_len": 24, "max_step_tokens": 5, "max_encoder_len": 24}
    spec = ja.CacheSpec(layers, kv_dtype=kv_dtype, dtype="float32", **sizes)
    cache, rng = ja.KVCache.create(spec, batch=4, **where), np.random.default_rng(0)
    planes = jax.tree.map(
        lambda x: jax.device_put(rng.integers(0, 100, x.shape).astype(x.dtype), x.sharding),
        cache.planes,
    )
    valid = np.array([[1, 1, 1, 1, 1], [0, 0, 1, 1, 1], [0, 0, 0, 0, 0], [1, 1, 1, 1, 0]], bool)
    meta = ja.metadata(cache, CACHED, valid, encoder_lens=[1, 1, 1, 1])
    return dataclasses.replace(cache, planes=planes), meta


CACHED = [7, 0, 3, 19]  # The window layers' ring of 10 slots wraps inside the first and the last.
PATHS = np.array([[0, 3, 4], [1, 2, -1], [-1, -1, -1], [3, 0, 1]])


def by_position(cache, shards=1):
    """Each stack's planes as `[layers, rows, positions, heads, dim]`."""

    def dense(stack, plane):
        table = np.asarray(cache.tables[stack.pool]).reshape(shards, 4 // shards, -1)
        plane = np.asarray(plane).reshape(shards, len(stack.layers), -1, *plane.shape[1:])
        pages = np.concatenate([own[:, ids] for own, ids in zip(plane, table, strict=True)], axis=1)
        return pages.swapaxes(3, 4).reshape(len(stack.layers), 4, 24, 2, -1)

    return [
        {role: dense(stack, plane) for role, plane in planes.items()}
        for stack, planes in zip(cache.spec.stacks, cache.planes, strict=True)
    ]


@pytest.mark.parametrize(
    ("kv_dtype", "axes"), [("int8", None), ("float8_e4m3fn", "Explicit"), (None, "Auto")]
)
def test_every_plane_of_a_fixed_batch_moves_and_nothing_else(kv_dtype, axes):
    context, where = contextlib.nullcontext(), {}
    if axes:
        types = (getattr(jax.sharding.AxisType, axes),) * 2
        context = jax.set_mesh(mesh_of((2, 2), ("data", "model"), types))
        where = {"batch_axis": "data", "head_axis": "model"}
    with context:
        cache, meta = filled(kv_dtype, **where)
        want = by_position(cache, 2 if axes else 1)
        got = by_position(ja.keep_path(cache, meta, PATHS), 2 if axes else 1)
    for planes, ring in zip(want, (24, 10), strict=False):  # The cross layer stays as it is.
        for plane in planes.values():
            before = plane.copy()
            for row, place in np.argwhere(PATHS >= 0):
                slots = slice((CACHED[row] + place) % ring, None, ring)
                plane[:, row, slots] = before[:, row, CACHED[row] + PATHS[row, place], None]
    jax.tree.map(np.testing.assert_array_equal, got, want)


@pytest.mark.parametrize(
    ("path", "error", "message"),
    [
        ([[0], [3], [-1], [0]], ValueError, r"path\[1\] is \[3\], for a sequence with 3 new"),
        ([[-1, 1], *[[-1, -1]] * 3], ValueError, r"path\[0\]"),
        ([[1, 1], *[[-1, -1]] * 3], ValueError, "distinct"),
        ([[0]], ValueError, "path has 1 rows, but meta has 4"),
        ([0, 1, 2, 3], ValueError, r"path must be \[seqs, n\]"),
        ([[0.0]] * 4, TypeError, "path must hold integers"),
    ],
)
def test_a_bad_path_is_refused(path, error, message):
    with pytest.raises(error, match=message):
        ja.keep_path(*filled("int8"), path)


@pytest.mark.parametrize(("kv_dtype", "role"), [("int8", "key_scale"), ("float8_e4m3fn", "key")])
def test_a_bad_path_inside_jit_leaves_nan(kv_dtype, role):
    path = np.array([[0, 5], [-1, 2], [0, 1], [-2, -1]])
    keys = by_position(keep_path(*filled(kv_dtype), path))[0][role][0, :, :, 0, 0]
    keys = keys.view(jnp.float8_e4m3fn) if role == "key" else keys
    assert np.argwhere(np.isnan(keys)).tolist() == [[0, 8], [1, 0], [3, 19]]


@old_xla_copies
def test_the_pool_is_not_copied():
    spec = ja.CacheSpec([ja.LayerSpec(2, 64)] * 2, max_seq_len=4096, dtype="float32")
    cache = jax.eval_shape(lambda: ja.KVCache.create(spec, batch=2))
    meta = jax.eval_shape(ja.metadata, cache, np.zeros(2, np.int32), np.ones((2, 8), bool))
    memory = keep_path.lower(cache, meta, np.zeros((2, 4), np.int32)).compile().memory_analysis()
    assert memory.temp_size_in_bytes < memory.alias_size_in_bytes / 100

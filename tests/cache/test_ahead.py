"""Decoding in reserved pages, with no host in the loop."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxattn as ja
from tests.cache.toy import Toy, text
from tests.support import able_to_run, assert_attends

STEPS, STOPS = 20, np.array([20, 3, 11, 0])


def started():
    toy = Toy((None, 12))
    toy.add("a", text(0, 30))
    toy.add("b", text(1, 16))
    toy.fork("a", "c")
    return toy


def body(state, x):
    cache, meta, step = state
    planned, outs = ja.plan(cache, meta, heads=1), []
    for layer in range(2):
        out, cache = ja.attend(cache, planned, x, x, x, layer=layer)
        outs.append(out[:, 0])
    return (cache, ja.advance(planned, step + 1 < STOPS), step + 1), jnp.stack(outs, axis=1)


def scanned(cache, meta, xs):
    (cache, meta, _), outs = lax.scan(body, (cache, meta, 0), xs)
    return cache, meta, outs


def while_any_is_active(cache, meta, xs):
    def one(state):
        inner, out = body(state[0], xs[state[0][2]])
        return inner, state[1].at[state[0][2]].set(out)

    start = (cache, meta, 0), jnp.zeros((STEPS, 4, 2, 2))
    (cache, meta, _), outs = lax.while_loop(lambda s: s[0][1].reservation.active.any(), one, start)
    return cache, meta, outs


@pytest.mark.parametrize(
    ("loop", "on_mesh"), [(scanned, False), (while_any_is_active, False), (scanned, True)]
)
def test_sequences_finish_early_and_go_on_afterwards(loop, on_mesh):
    mesh = jax.make_mesh((jax.device_count(),), ("x",))
    with jax.set_mesh(mesh) if on_mesh else contextlib.nullcontext():
        toy, xs = started(), np.zeros((STEPS, 4, 1, 2), np.float32)
        new = {name: text(ord(name), STEPS) for name in "abc"}
        for row, name in enumerate(new):
            xs[:, row, 0] = toy.rows(toy.tokens[name] + new[name])[-STEPS:]
        cache, meta = toy.manager.reserve(toy.cache, list(new), STEPS)
        toy.cache, meta, outs = jax.jit(loop, donate_argnums=0)(cache, meta, xs)
        assert toy.manager.commit(meta) == [20, 3, 11]
        outs = np.asarray(outs)

        for row, name in enumerate(new):
            for step in range(STOPS[row]):
                toy.tokens[name].append(new[name][step])
                toy.check(name, outs[step, row])
            assert not outs[STOPS[row] :, row].any()
            toy.feed(name, [5])
        assert toy.pages() == (1 + 3 + 2 + 2, 0)  # Pages that were not needed are back.
        toy.manager.extend("c", new["c"][:11])
        toy.manager.release("c")
        assert toy.serve([*text(0, 30), *new["c"]]) == 41


def test_through_the_kernel():
    spec = ja.CacheSpec([ja.LayerSpec(1, 64)], max_seq_len=64, max_seqs=2)
    manager, xs = ja.CacheManager(spec), np.random.default_rng(0).normal(size=(3, 2, 1, 64))
    xs = xs.astype(jnp.bfloat16)
    manager.add("a", [1]), manager.add("b", [1])

    def step(state, x):
        result, cache = ja.attend(*state, x, x, x, layer=0, return_lse=True, backend="mosaic")
        return (cache, ja.advance(state[1], jnp.array([False, True]))), result

    with able_to_run("mosaic"):
        _, result = lax.scan(step, manager.reserve(ja.KVCache.create(spec), ["a", "b"], 3), xs)
        assert_attends([np.asarray(x)[:, 1] for x in result], *[xs[:, 1]] * 3)


def test_a_step_past_the_reservation_gives_nan_and_writes_nothing():
    toy = started()
    cache, meta = toy.manager.reserve(toy.cache, ["a", "b", "c"], 5)
    _, meta, outs = jax.jit(scanned)(cache, meta, np.ones((7, 4, 1, 2), np.float32))
    assert np.isnan(outs[:, :, 0, 0]).sum(axis=0).tolist() == [2, 0, 2, 0]
    assert toy.manager.commit(meta) == [5, 3, 5]


def test_reserved_pages_are_never_offered():
    toy = Toy()
    toy.add("a", text(0, 16))
    toy.cache, _ = toy.manager.reserve(toy.cache, ["a"], 32)
    toy.manager.extend("a", text(1, 32))
    toy.manager.release("a")
    assert toy.pages() == (0, 1)


def test_misuse_is_refused():
    toy = started()
    manager = toy.manager
    with pytest.raises(ValueError, match="nothing to commit"):
        manager.commit(None)
    cache, plain = manager.prepare(toy.cache, {})
    cache, old = manager.reserve(cache, ["b"], 4)
    manager.commit(old)
    cache, meta = manager.reserve(cache, ["a"], 4)
    for call, error, message in [
        (lambda: manager.prepare(cache, {"a": 1}), ValueError, "commit first"),
        (lambda: manager.fork("a", "z"), ValueError, "commit first"),
        (lambda: manager.reserve(cache, ["b"], 1), ValueError, "open already"),
        (lambda: manager.commit(old), ValueError, "another reservation"),
        (lambda: manager.commit(plain), TypeError, "must come from manager.reserve"),
        (lambda: jax.jit(manager.commit)(meta), TypeError, "runs on the host"),
        (lambda: ja.advance(plain), TypeError, "must come from manager.reserve"),
        (lambda: ja.advance(meta, np.ones(2, bool)), ValueError, "active has shape"),
    ]:
        with pytest.raises(error, match=message):
            call()
    assert manager.commit(ja.advance(meta)) == [1]


def test_commit_reports_every_row_though_some_were_released():
    toy = started()
    toy.cache, old = toy.manager.reserve(toy.cache, ["a", "b"], 4)
    toy.manager.commit(old)
    toy.cache, meta = toy.manager.reserve(toy.cache, ["a", "b"], 4)
    toy.manager.release("a")
    toy.manager.add("a", [1])
    with pytest.raises(ValueError, match="another reservation"):
        toy.manager.commit(old)
    assert toy.manager.commit(ja.advance(ja.advance(meta, np.arange(4) == 1))) == [1, 2]
    assert (toy.manager.length("a"), toy.manager.length("b")) == (0, 18)


def test_a_split_cache_works_outside_the_context_of_its_mesh():
    with jax.set_mesh(jax.make_mesh((jax.device_count(), 1), ("data", "model"))):
        toy = Toy(placement={"head_axis": "model"})
    toy.add("a", text(0, 5))
    toy.cache, meta = toy.manager.reserve(toy.cache, ["a"], 2)
    assert ja.advance(meta).positions.tolist() == [6]

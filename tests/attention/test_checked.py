"""The checked mode catches what only values show, and limits are enforced before allocating."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxattn as ja
from jaxattn.testing import conformance
from tests.support import case

PAGES, NEW = np.ones((4, 1, 16, 8), np.float32), np.ones((5, 1, 8), np.float32)
GOOD = {"page_table": [[0, 1], [2, -9]], "kv_lens": [20, 3], "q_starts": [0, 4, 5]}
FAILURE = ValueError, jax.errors.JaxRuntimeError


def read(**where):
    return ja.paged_attention(NEW, PAGES, PAGES, **where, max_q_len=4, backend="reference")


def write(**where):
    return ja.append_pages(NEW, NEW, PAGES, PAGES, **where)


CALLS = {
    (fn, eager): fn if eager else jax.jit(fn) for fn in (read, write) for eager in (True, False)
}


@pytest.mark.parametrize("eager", [True, False], ids=["eager", "jit"])
@pytest.mark.parametrize(
    ("fn", "changes", "message"),
    [
        (read, {"page_table": [[4, 1], [2, 3]]}, r"page_table\[0, 0\] is 4"),
        (write, {"page_table": [[0, 1], [-1, 3]]}, r"page_table\[1, 0\] is -1"),
        (read, {"kv_lens": [33, 3]}, "kv_lens must lie in"),
        (write, {"kv_lens": [20, -1]}, "kv_lens must lie in"),
        (read, {"q_starts": [0, 4, 3]}, "q_starts must be sorted"),
        (read, {"q_starts": [0, 0, 5]}, "max_q_len=4"),
        (write, {"page_table": [[0, 1], [1, 3]]}, "Sequences 0 and 1 both write slot 2 of page 1"),
    ],
)
def test_mistakes(fn, eager, changes, message):
    good, bad = ({k: np.int32(v) for k, v in x.items()} for x in (GOOD, GOOD | changes))
    if not eager:  # Compiled without the mode first, so that a stale trace would show.
        assert np.asarray(jax.tree.leaves(CALLS[fn, eager](**bad))[0]).size
    with ja.checked():
        jax.block_until_ready(CALLS[fn, eager](**good))
        with pytest.raises(ValueError if eager else FAILURE, match=message):
            jax.block_until_ready(CALLS[fn, eager](**bad))


@pytest.mark.parametrize("name", ["window-5", "empty-sequences", "9-queries-over-4-keys"])
def test_junk_in_unused_entries_passes(name):
    with ja.checked():
        conformance.check(case(name), backend="reference", transform=jax.jit)


def test_mistakes_with_a_cache_or_with_none():
    spec = ja.CacheSpec([ja.LayerSpec(1, 8)] * 2, max_seq_len=32, dtype="float32")
    cache, x = ja.KVCache.create(spec, batch=2), np.ones((2, 1, 1, 8), np.float32)

    @jax.jit
    def step(cache, lens, layer):
        meta = ja.metadata(cache, lens, jnp.ones((2, 1), bool))
        return ja.attend(cache, meta, x, x, x, layer=layer, backend="reference")[0]

    def with_table(table):
        return dataclasses.replace(cache, tables=(jnp.array(table, "int32"),))

    with ja.checked():
        assert (step(cache, np.int32([0, 0]), 1) == 1).all()
        for given, lens, layer, message in [
            (cache, [0, 0], 2, r"layer is not among .* \[0, 1\]"),
            (cache, [32, 0], 0, "outgrown max_seq_len"),
            (with_table([[0, 1], [4, 3]]), [0, 0], 0, "not among the 4 pages"),
            (with_table([[0, 1], [0, 3]]), [5, 5], 0, "both write slot 5"),
        ]:
            with pytest.raises(FAILURE, match=message):
                step(given, np.int32(lens), layer).block_until_ready()
        with pytest.raises(FAILURE, match="q_starts must be sorted"):
            jax.jit(ja.ragged_attention)(NEW, NEW, NEW, np.int32([0, 4, 3])).block_until_ready()


def test_input_past_a_limit_is_refused_before_it_is_allocated():
    with pytest.raises(ValueError, match=r"would take 327680\.0 GiB"):
        ja.KVCache.create(ja.CacheSpec([ja.LayerSpec(512, 512)] * 5, max_seq_len=2**20))
    q = jax.ShapeDtypeStruct((2**26, 32, 8), "float32")
    with pytest.raises(ValueError, match=r"past the limit of 2\*\*30"):
        jax.eval_shape(lambda q: ja.paged_attention(q, PAGES, PAGES, **GOOD), q)

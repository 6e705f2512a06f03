"""A GPU has no atomic store under 32 bits, so there a scatter that may collide is a loop."""

import re

import jax
import jax.numpy as jnp
import pytest

import jaxattn as ja


def narrow_scatters(fn, *args):
    """For each scatter of 8 or 16 bits, whether it promises unique indices."""
    text = jax.jit(fn).trace(*args).lower(lowering_platforms=("cuda",)).as_text()
    found = re.findall(r"unique_indices = (\w+)\}> \(\{\s+\^bb0\(%\w+: tensor<\D+(\d+)", text)
    return [unique == "true" for unique, bits in found if int(bits) < 32]


@pytest.mark.parametrize(
    "options",
    [
        *({"kv_dtype": each} for each in (None, "int8", "float8_e4m3fn", "float4_e2m1fn")),
        {"sparse": ja.sparse.RocketConfig()},
    ],
    ids=["bfloat16", "int8", "fp8", "nvfp4", "rocket"],
)
def test_a_step_writes_with_plain_stores(options):
    spec = ja.CacheSpec([ja.LayerSpec(2, 16, heads=4)], max_seq_len=4096, max_seqs=2, **options)
    cache, meta = ja.CacheManager(spec).prepare(
        ja.KVCache.create(spec), {}, pad_to=32, prefill=True
    )
    q, kv = (jnp.ones((32, heads, 16), spec.dtype) for heads in (4, 2))
    found = narrow_scatters(lambda *x: ja.attend(*x, layer=0), cache, meta, q, kv, kv)
    assert len(found) >= 2 and all(found)


def test_a_scatter_that_promises_nothing_is_found():
    x, index = jnp.ones(4, jnp.bfloat16), jnp.arange(2)
    assert narrow_scatters(lambda x, index: x.at[index].set(2), x, index) == [False]
